"""Compare a GPU's float32 values with the CPU's, then benchmark it at bart-large's size: make gpu-check"""

import sys
import tempfile
from pathlib import Path

import torch

from avdialog import load_settings
from avdialog.data.preprocess import Source
from avdialog.evaluation.answerer import ModelAnswerer
from avdialog.evaluation.datasets import open_split
from avdialog.evaluation.exam import Exam
from avdialog.models.build import Blueprint
from avdialog.models.losses import count, means, weighted_sum
from benchmarks import speed
from benchmarks.workload import hardware, random_backbone, write_workload

# Rounding can flip a near tie in the choice of nodes, so these are looser than float32 alone would need.
TOLERANCES = {
    "gen_loss": 1e-3,
    "elbo_local": 1e-5,
    "elbo_global": 1e-5,
    "gradient, relative": 1e-2,
    "answers that differ": 1,
}


def differences(device: str, size: str) -> dict[str, float]:
    """Between the CPU and `device`, on random weights and made-up dialogs."""
    with tempfile.TemporaryDirectory() as name:
        settings = load_settings(
            "mixer", write_workload(Path(name), 2, made_up=True)[0] + random_backbone(Path(name), size)
        )
        blueprint = Blueprint(settings)
        dataset = open_split(Source(settings, settings.dataset, "train"), blueprint)
        model, questions = blueprint.build(), Exam.of(dataset, settings).questions[::5]
        batch = blueprint.layout.collate([dataset.example(index) for index in range(0, 20, 5)])
        results = []
        for where in (torch.device("cpu"), torch.device(device)):
            losses = means(model.to(where)(batch.to(where))[0], *count([batch]))
            gradients = torch.autograd.grad(weighted_sum(losses, settings.loss_weights), list(model.parameters()))
            gradient = torch.cat([part.flatten().cpu() for part in gradients])
            results.append((losses, gradient, ModelAnswerer(model, settings.decode, 0).answer(questions)))
    (losses, gradient, answers), (other_losses, other_gradient, other_answers) = results
    return {name: abs(loss.item() - other_losses[name].item()) for name, loss in losses.items()} | {
        "gradient, relative": float((gradient - other_gradient).norm() / gradient.norm()),
        "answers that differ": sum(ours != theirs for ours, theirs in zip(answers, other_answers, strict=True)),
    }


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU.")
    print(hardware("cuda"))
    found = differences("cuda", "large")
    for name, value in found.items():
        print(f"{name}: {value:.2g} (at most {TOLERANCES[name]:g})")
    if not all(value <= TOLERANCES[name] for name, value in found.items()):
        sys.exit("The GPU's values differ from the CPU's.")
    torch.cuda.empty_cache()
    speed.main(["--random", "large", "--device", "cuda"])


if __name__ == "__main__":
    main()
