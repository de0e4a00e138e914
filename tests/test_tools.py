"""The benchmarks and the GPU's checks run. Nothing here looks at a time."""

import json
from functools import partial

import pytest
import torch

from avdialog import Run
from avdialog.data.sampler import StepSampler
from benchmarks import gpu_check, speed
from tests.helpers import QUICK, chat_backbone, logged, split_of

pytestmark = pytest.mark.slow


def test_the_speed_benchmark_reports_its_ratios_and_batch_sizes(capsys):
    speed.main(["--random", "tiny", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert results["ratios"].keys() == {"train_vs_tuned", "answer_vs_tuned", "memory"}
    assert "steps of 48 in batches of 16; answers in batches of 32" in speed.describe(results)


# Compiling is tested apart, as generating C++ takes minutes on two cores.
@pytest.mark.parametrize(
    "name", sorted(gpu_check.CHECKS.keys() - {"compile", "CUDA graphs", "no waiting for the host"})
)
def test_the_gpu_checks_pass_on_the_cpu(name):
    try:
        assert gpu_check.run_here(name, "cpu")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", ["bart", "llama"])
def test_compiling_makes_a_few_whole_graphs_and_the_same_losses(workspace, cli, monkeypatch, family):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=counting)
    )  # with fullgraph, a break is an error
    three_layers = (
        ["backbone.config.encoder_layers=3"] if family == "bart" else chat_backbone("llama", num_hidden_layers=3)
    )
    settings = [*QUICK, *three_layers, "train.max_steps=12", "dataset.max_val_examples=4"]
    for compiled in ("false", "true"):
        cli("train", "--tag", compiled, *settings, f"train.compile={compiled}")
    assert [record["loss"] for record in logged("true")] == pytest.approx(
        [r["loss"] for r in logged("false")], abs=1e-2
    )

    spec = Run("models/true").model_spec()
    sampler = StepSampler([split_of(spec, "train")], spec.settings)
    shapes = {
        (batch.ids.shape, batch.labels.shape, len(batch.inputs.places), len(batch.answers.places))
        for step in range(len(sampler))
        for batch in sampler[step]
    }
    # For each shape: each class of layer, the watched one, tracking at first and later, and write-back.
    # The mixer: last or not.
    assert len(shapes) <= 2 and len(graphs) == len(shapes) * ((2 if family == "bart" else 1) + 4) + 2
