"""The benchmarks run, and the mixer trains compiled. Nothing here looks at a time."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from avdialog.files.lines import read_lines
from benchmarks import gpu_check, speed
from tests.helpers import QUICK

pytestmark = pytest.mark.slow


def test_the_speed_benchmark_reports_its_ratios(capsys):
    speed.main(["--random", "tiny", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert {"train_float32", "answer_float32", "memory", "memory_checkpointed"} <= results["ratios"].keys()
    assert "mixer_float32" in speed.describe(results)


def test_the_gpu_check_finds_no_difference_between_the_cpu_and_itself():
    assert gpu_check.differences("cpu", "tiny") == dict.fromkeys(gpu_check.TOLERANCES, 0)


def test_a_compiled_mixer_trains_to_the_same_losses(workspace, cli, monkeypatch):
    # Both passes are traced whole; generating C++ for them would take many minutes on two cores.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    losses = []
    for compiled in ("false", "true"):
        cli(
            "train",
            "--tag",
            compiled,
            *QUICK,
            "train.max_steps=2",
            "avsd_val=null",
            f"train.compile={compiled}",
            "gnns_every=9",
        )
        losses.append([record["loss"] for record in read_lines(Path(f"models/{compiled}/metrics.jsonl"))])
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
