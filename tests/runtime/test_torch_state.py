"""A program that uses avdialog finds torch as it left it."""

import json
import subprocess
import sys

import pytest
import torch

import avdialog
from tests.helpers import QUICK, logged
from tests.runtime import torch_state as script
from tests.runtime.torch_state import torch_state

ONE_STEP = [*QUICK, "train.max_steps=1", "dataset.max_val_examples=2"]


class NotesDeterminism(avdialog.Callback):
    def __init__(self, fails=False):
        self.fails = fails

    def on_step(self, state, metrics):
        metrics["deterministic"] = int(torch.are_deterministic_algorithms_enabled())
        if self.fails:
            raise avdialog.UserError("It failed on purpose.")


DETERMINISTIC = [*ONE_STEP, "train.deterministic=true", f"callbacks.notes={__name__}.NotesDeterminism"]


@pytest.fixture(autouse=True)
def spare_the_other_tests():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_importing_changes_nothing():
    result = subprocess.run([sys.executable, script.__file__], stdout=subprocess.PIPE, check=True)
    before, after = json.loads(result.stdout)
    assert after == before


def test_training_and_evaluating_change_nothing(workspace, cli):
    before = torch_state()
    cli("train", "--tag", "a", *ONE_STEP, "train.precision=bfloat16")
    assert torch_state() == before
    cli("evaluate", "--split", "val", "--no-meteor")
    assert torch_state() == before


@pytest.mark.parametrize("users_own", [False, True])
def test_deterministic_algorithms_are_on_only_while_it_trains(workspace, cli, users_own):
    torch.use_deterministic_algorithms(users_own, warn_only=users_own)
    before = torch_state()
    cli("train", "--tag", "a", *DETERMINISTIC)
    assert logged("a")[0]["deterministic"] == 1
    assert torch_state() == before


def test_deterministic_algorithms_are_off_again_after_an_error(workspace, cli):
    before = torch_state()
    assert "on purpose" in cli.refuses("train", "--tag", "a", *DETERMINISTIC, "callbacks.notes.fails=true")
    assert torch_state() == before
