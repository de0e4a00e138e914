"""The benchmarks and the GPU's checks run. Nothing here looks at a time."""

import json
from functools import partial

import pytest
import torch

from avdialog import Run
from avdialog.data.sampler import StepSampler
from avdialog.models import attention
from benchmarks import gpu_check, speed
from benchmarks.gpu import large_model, recipe
from benchmarks.gpu.rows import Row, Setup
from tests.helpers import QUICK, chat_backbone, logged, split_of
from tests.models.test_flat import plain_varlen_attention

pytestmark = pytest.mark.slow

CPU = Setup("cpu")
VARLEN = "the varlen kernel against padding"


def test_the_speed_benchmark_reports_its_ratios_and_batch_sizes(capsys):
    speed.main(["--random", "tiny", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert results["ratios"].keys() == {"train_vs_tuned", "answer_vs_tuned", "memory"}
    assert "steps of 48 in batches of 16; answers in batches of 32" in speed.describe(results)


# Compiling is tested apart, as generating C++ takes minutes on two cores.
NOT_HERE = {"compile", "compile in bfloat16", "CUDA graphs", "no waiting for the host", VARLEN}


@pytest.mark.parametrize("name", sorted(gpu_check.CHECKS.keys() - NOT_HERE))
def test_the_gpu_checks_pass_on_the_cpu(name):
    (row,) = gpu_check.run_here(name, CPU)
    assert row.result == "ok", row.details


def test_the_check_of_the_varlen_kernel_tells_a_right_one_from_a_wrong_one(monkeypatch):
    def result(kernel):
        monkeypatch.setattr(attention, "varlen_attn", kernel)
        (row,) = gpu_check.run_here(VARLEN, CPU)
        return row.result

    def never_causal(*arguments, scale, window_size):
        return plain_varlen_attention(*arguments, scale, (-1, -1))

    def leaving_the_last_row(*arguments, **options):
        output = plain_varlen_attention(*arguments, **options)
        return torch.cat([output[:-1], torch.empty_like(output[-1:])])

    assert result(plain_varlen_attention) == "not run"
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda query: True)
    assert list(map(result, (plain_varlen_attention, never_causal, leaving_the_last_row))) == ["ok", "FAILED", "FAILED"]


def test_the_gpu_check_measures_in_order_and_writes_its_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # the batches are rounded as for compiling, and no C++ is generated
    parts = [word for name in ("compiled", "7b", "recipe") for word in ("--only", name)]
    code = gpu_check.main(["--device", "cpu", "--out", str(tmp_path / "table.md"), *parts])
    assert code == 0, capsys.readouterr().out + (tmp_path / "table.log").read_text()
    table = (tmp_path / "table.md").read_text()
    assert "python -m benchmarks.gpu_check --device cpu" in table and f"torch {torch.__version__}" in table
    rows = [line for line in table.splitlines() if line.startswith("|")][2:]
    for row, word in zip(rows, ["train.py", "evaluate.py", "LoRA", "stock", "compiled"], strict=True):
        assert word in row.split("|")[1] and float(row.split("|")[2].split()[0].replace(",", "")) >= 0


def test_a_part_that_fails_or_hangs_loses_no_row(tmp_path, monkeypatch):
    def half_done(setup):
        yield Row("first", "1")
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setitem(gpu_check.PARTS, "recipe", half_done)
    first, failure = gpu_check.run_here("recipe", CPU)
    assert first == Row("first", "1") and failure.result == "FAILED" and "out of memory" in failure.details

    too_soon = ["--device", "cpu", "--seconds", "0.1", "--only", "7b", "--only", "T5"]
    assert gpu_check.main([*too_soon, "--out", str(tmp_path / "table.md")]) == 1
    assert (tmp_path / "table.md").read_text().count("stopped after") == 2


def test_the_stock_model_halves_and_then_recomputes_as_ours_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = large_model.Stock(large_model.write_workload(True, ["cpu=true"]), batch_size=2)
    loss = stock._loss

    def short_of_memory(batch):
        if not stock.model.is_activation_checkpointing:
            raise torch.OutOfMemoryError
        return loss(batch)

    stock._loss = short_of_memory
    stock.tokens_per_second(3)
    assert "batches of 1; layers computed twice" in stock.describe()
    assert all(weight.any() for weight in stock.weights)  # half of the adapters' matrices start at 0


@pytest.mark.parametrize(("printed", "share"), [("87", 0.87), ("[N/A]", None)])
def test_the_busy_share_is_read_from_the_drivers_tool(tmp_path, monkeypatch, printed, share):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{printed}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert recipe.gpu_busy("GPU-0") == share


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
