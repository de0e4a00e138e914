"""Check a GPU and measure it, in ten minutes and with no download: make gpu-check

Each check runs in a process of its own, on synthetic data and random weights, and is stopped at its time limit.
"""

import argparse
import json
import operator
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import avdialog
from avdialog.config.settings import ExtractorSettings, Settings
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.demo import clips
from avdialog.demo.setup import make_demo_workspace
from avdialog.errors import Interrupted
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.files.videos import find_videos
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model, total_loss
from avdialog.report.render import Table, render
from avdialog.runs.run import read_metrics
from avdialog.runs.weights import read_tensors
from avdialog.runtime.devices import start_accelerator
from avdialog.training.step import Trainer
from benchmarks import speed
from benchmarks.operations import count_step
from benchmarks.splits import open_split
from benchmarks.workload import hardware, random_backbone, random_llama, random_t5, write_workload
from tests.video_models import tiny_video_model

PROFILE = Path("gpu-profile.json.gz")


def expect(holds: object, finding: str) -> str:
    if not holds:
        raise AssertionError(finding)
    return finding


def tiny(device: str, *overrides: str) -> Settings:
    """Four steps of a tiny BART with the mixer, on the workload in the current folder."""
    short = [
        "dataset.val=null",
        "train.effective_batch=8",
        "train.max_steps=4",
        "train.precision=float32",
        "input.rows=8",
    ]
    files = json.loads(Path("overrides.json").read_text())
    return avdialog.load_settings(
        "mixer_base", [*files, *short, f"cpu={device == 'cpu'}", "wandb.mode=disabled", *overrides]
    )


def losses(settings: Settings, tag: str) -> np.ndarray:
    return np.array([record["loss"] for record in read_metrics(avdialog.train(settings, tag).folder)])


def same_losses(device: str, tolerance: float, *overrides: str) -> str:
    plain = ["mixer.dropout=0", *(f"backbone.config.{kind}dropout=0.0" for kind in ("", "attention_", "activation_"))]
    difference = np.abs(
        losses(tiny(device, *plain, *overrides), "changed") - losses(tiny(device, *plain), "plain")
    ).max()
    return expect(
        difference <= tolerance, f"losses differ by {difference:.1g} from plain float32 (at most {tolerance:g})"
    )


def against_the_cpu(device: str) -> str:
    settings = tiny(device)
    spec = ModelSpec(settings)
    dataset = open_split(Source(settings, "train"), spec.layout)
    model, questions = spec.build(), questions_of(dataset, settings).questions[::5]
    batch, results = spec.layout.collate([dataset.example(index) for index in range(0, 20, 5)]), []
    for where in (torch.device("cpu"), torch.device(device)):
        loss = total_loss({name: each.sum() for name, each in model.to(where)(batch.to(where)).losses.items()}, {})
        gradient = torch.cat([part.flatten().cpu() for part in torch.autograd.grad(loss, list(model.parameters()))])
        results.append((gradient, Generator(model, settings).answer(questions)))
    (gradient, answers), (other_gradient, other_answers) = results
    error = (gradient - other_gradient).norm() / gradient.norm()
    differing = sum(map(operator.ne, answers, other_answers))
    # Rounding can flip a near tie in the choice of nodes, so this is looser than float32 alone would need.
    return expect(
        error < 1e-2 and differing <= 1, f"gradient off by {error:.1g} of its norm; {differing} answers differ"
    )


def no_waiting(device: str) -> str:
    settings = tiny(device, "train.precision=auto")
    if device == "cpu":
        waits = count_step(settings).waits
        return expect(not waits, f"{waits.total()} operations would wait")
    spec = ModelSpec(settings)
    sampler = StepSampler([open_split(Source(settings, "train"), spec.layout)], settings)
    trainer = Trainer(spec.build(), settings, sampler, start_accelerator(settings.cpu))
    for step, batches in enumerate(sampler.load_from(0, trainer.device)):
        torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first makes the optimiser's state
        trainer.step(batches, step)
        torch.cuda.set_sync_debug_mode("default")
    return "no step synchronises"


def resuming(device: str) -> str:
    settings = tiny(device, "train.deterministic=true", "train.precision=auto")

    def stopping_step(trainer: Trainer, batches: Any, step: int, take: Any = Trainer.step) -> Any:
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(trainer, batches, step)

    with patch.object(Trainer, "step", stopping_step), suppress(Interrupted):
        avdialog.train(settings, "stopped")
    resumed, unbroken = (read_tensors(avdialog.train(settings, tag).path("last")) for tag in ("stopped", "unbroken"))
    differing = sum(not torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    return expect(not differing, f"{differing} tensors differ from an unbroken run's")


def learns_and_answers(device: str, *overrides: str) -> str:
    faster = "optim.lr=1e-2", "optim.backbone_lr=1e-2", "train.max_steps=12", "train.precision=auto"
    settings = tiny(device, *faster, "train.effective_batch=2", "dataset.holdout=1", *overrides)
    first, *_, last = losses(settings, "run")
    _, summary = avdialog.evaluate("models/run", split="val", meteor=False)
    return expect(last < first and summary, f"the loss falls from {first:.2f} to {last:.2f}, and it answers")


def nf4(device: str) -> str:
    overrides = random_llama(Path())
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("llama")).save_pretrained("llama")
    small = "backbone.pretrained=true", "backbone.lora.rank=4", "backbone.quantize=nf4"
    return learns_and_answers(device, *overrides, *small, "train.checkpoint_activations=true")


def video_backbone(device: str) -> str:
    """From video files to answers, through a tower and a language model that share each video's prompt."""
    make_demo_workspace(Path("clips"), video=True, train=4, val=2, test=2)
    with chdir("clips"):
        short = "streams.sound=null", "extract.sound=null", "train.epochs=12", "optim.lr=1e-2", "wandb.mode=disabled"
        settings = avdialog.load_settings(
            "smolvlm", [*tiny_video_model("qwen2_5_vl"), *short, f"cpu={device == 'cpu'}"]
        )
        videos = find_videos([Path("data/videos")])
        extract_to_files(Extraction(settings.extractors, torch.device(device)), videos, settings.dataset.features)
        first, *_, last = losses(settings, "run")
        _, summary = avdialog.evaluate("models/run", split="val", meteor=False)
    return expect(last < first and summary, f"the loss falls from {first:.2f} to {last:.2f}, and it answers")


def out_of_memory(device: str) -> str:
    """A batch of more than two asks the device for far more memory than it has."""
    settings = tiny(device, "train.batch_size=auto")

    def greedy(model: Model, batch: Any, forward: Any = Model.forward) -> Any:
        if len(batch) > 2:
            torch.empty(1 << 48, dtype=torch.uint8, device=device)
        return forward(model, batch)

    with patch.object(Model, "forward", greedy):
        run = avdialog.train(settings, "run")
    size = run.progress().batch_size
    return expect(size == 2 and run.state == "finished", f"it went on in batches of {size}")


def extraction(device: str) -> str:
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)).save_pretrained("encoder")
    Path("encoder/preprocessor_config.json").write_text("{}")
    clips.write_clip(Path("clip.mp4"), clips.NEW_FACTS, np.random.default_rng(0))
    rows = []
    for where, precision in [("cpu", "float32"), (device, "float32"), (device, "auto")]:
        settings = {"frames": ExtractorSettings(kind="frames", model="encoder", precision=precision)}
        rows.append(Extraction(settings, torch.device(where)).extract("frames", VideoFile(Path("clip.mp4")))[0])
    difference = np.abs(rows[0] - rows[1]).max()
    error = np.linalg.norm(rows[0] - rows[2]) / np.linalg.norm(rows[0])
    return expect(
        difference < 1e-2 and error < 0.05,
        f"rows differ by {difference:.1g} from the CPU's, and in the device's own precision by {error:.1%}",
    )


def recipe(device: str, profile: str, *overrides: str) -> str:
    results = speed.benchmark(
        device, "large" if device == "cuda" else "tiny", overrides, Path(profile) if profile else None
    )
    rates, ratios = results["examples_per_second"], results["ratios"]
    return (
        f"{results['precision']}, batches of {results['batch_sizes']['train']}: "
        f"trains {rates['train_ours']['median']:.0f} examples/s "
        f"({ratios['train_vs_tuned']:.2f} × tuned), answers {rates['answer_ours']['median']:.0f}/s "
        f"({ratios['answer_vs_tuned']:.2f} × tuned), peak {results['peak_training_megabytes']['ours'] / 1e3:.1f} GB"
    )


# The checks run side by side, and then the measurements one by one.
CHECKS: dict[str, Callable[[str], str]] = {
    "float32 against the CPU": against_the_cpu,
    "no waiting for the host": no_waiting,
    "resuming, with deterministic kernels": resuming,
    "float16": lambda device: same_losses(device, 0.1, "train.precision=float16"),
    "compile": lambda device: same_losses(device, 1e-2, "train.compile=true"),
    "CUDA graphs": lambda device: same_losses(
        device, 1e-2, "train.compile=true", "train.cuda_graphs=true", "train.batch_size=4"
    ),
    "LoRA": lambda device: learns_and_answers(device, "backbone.lora.rank=4"),
    "a causal backbone in one pass": lambda device: learns_and_answers(device, *random_llama(Path())),
    "T5": lambda device: learns_and_answers(device, *random_t5(Path())),
    "a video backbone": video_backbone,
    "NF4": nf4,
    "activation checkpointing": lambda device: same_losses(device, 1e-2, "train.checkpoint_activations=true"),
    "running out of memory": out_of_memory,
    "extraction": extraction,
}
MEASUREMENTS: dict[str, Callable[[str], str]] = {
    "the published recipe": lambda device: recipe(device, os.environ["AVDIALOG_PROFILE"]),
    "the same, compiled": lambda device: recipe(device, "", "train.compile=true"),
}
CHECK_SECONDS, ALL_SECONDS = 180, 580


def run_here(name: str, device: str) -> str:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        files = write_workload(Path(folder), 4, made_up=True)[0] + random_backbone(Path(folder), "tiny")
        Path("overrides.json").write_text(json.dumps(files))
        return (CHECKS | MEASUREMENTS)[name](device)


def run_apart(name: str, device: str, seconds: float) -> list[str]:
    """A row of the table."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", device, "--only", name]
    environment = os.environ | {
        "AVDIALOG_PROFILE": str(PROFILE.resolve()),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return [name, "not finished", f"stopped after {seconds:.0f} s; run it alone with --only"]
    last_line = ((errors if process.returncode else out).strip().splitlines() or [""])[-1]
    return [name, "FAILED" if process.returncode else "ok", last_line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="`cpu` tries the checks themselves")
    parser.add_argument("--only", choices=[*CHECKS, *MEASUREMENTS], help="run one, with its output and no time limit")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU.")
    if args.only:
        os.environ.setdefault("AVDIALOG_PROFILE", str(PROFILE.resolve()))
        print(run_here(args.only, args.device))
        return
    end = time.monotonic() + ALL_SECONDS
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        rows = list(pool.map(lambda name: run_apart(name, args.device, CHECK_SECONDS), CHECKS))
    rows += [run_apart(name, args.device, max(1, end - time.monotonic())) for name in MEASUREMENTS]
    print(f"{hardware(args.device)}; synthetic data and random weights\n")
    print(render(Table(["check", "outcome", "finding"], rows), "markdown"))
    if PROFILE.exists():
        print(f"\n{PROFILE} is a profile of two steps of the recipe, for Perfetto or chrome://tracing.")
    sys.exit(any(outcome != "ok" for _, outcome, _ in rows))


if __name__ == "__main__":
    main()
