"""A run's folder cannot vouch for the code that it names."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import read, write

IDEA = """
from pathlib import Path
import os
import torch

Path("imported").touch()

def first(hidden, batch, attention, k):
    return batch.starts[..., None] + torch.arange(k, device=hidden.device)
"""
EVALUATE = "evaluate", "--split", "val", "--no-meteor", "--no-report", "dataset.max_val_examples=2"


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("handed", "idea")]:
        del sys.modules[name]


def naming(run, folder, selector):
    """A copy of the run whose settings name a selector."""
    shutil.copytree(run, folder, dirs_exist_ok=True)
    description = read(Path(folder, "run.json"))
    description["settings"]["mixer"]["selector"] = selector
    write(Path(folder, "run.json"), description)
    return folder


@pytest.mark.parametrize("folder", ["handed", "handed/models/m"])
def test_code_that_came_with_a_run_is_imported_only_with_trust(cli, trained, folder):
    naming(trained, folder, "handed.idea.first")
    Path("handed/idea.py").write_text(IDEA)
    for command in (
        [*EVALUATE, "--run", folder],
        ["chat", "--run", folder, "--features", "data/features", "--video", "VA0000", "--question", "what ?"],
        ["extract", "data", "--run", folder],
        ["train", "--continue-from", folder],
    ):
        assert "--trust-code" in cli.refuses(*command)
    cli("export", "--run", folder, "--out", "shared")
    cli("runs", folder)
    cli("train", "--tag", "child", f"train.init_from={folder}", "train.max_steps=1", "wandb.mode=disabled")
    assert not Path("imported").exists()
    cli(*EVALUATE, "--run", folder, "--trust-code")
    assert Path("imported").exists()


def test_a_namesake_of_the_folder_elsewhere_does_not_vouch_for_it(cli, trained, tmp_path):
    (tmp_path / "checkout/handed").mkdir(parents=True)
    sys.path.insert(0, str(tmp_path / "checkout"))
    Path(naming(trained, "handed/m", "handed.m.idea.first"), "idea.py").write_text(IDEA)
    assert "--trust-code" in cli.refuses(*EVALUATE, "--run", "handed/m")
    assert not Path("imported").exists()


@pytest.mark.parametrize("selector", ["os.getcwd", "numpy.zeros", "builtins.print", "avdialog.score", "idea.os.getcwd"])
def test_a_run_cannot_call_a_library_unasked(cli, trained, selector):
    Path("idea.py").write_text(IDEA)
    assert "--trust-code" in cli.refuses(*EVALUATE, "--run", naming(trained, "handed", selector))


def test_the_users_own_code_needs_no_flag_wherever_the_run_has_moved(cli, trained, tmp_path):
    Path("idea.py").write_text(IDEA)
    cli(*EVALUATE, "--run", naming(trained, tmp_path / "elsewhere", "idea.first"))


def test_an_evaluation_cannot_name_code_to_score_it_again(cli, trained):
    cli(*EVALUATE, "--out", "handed")
    Path("handed/idea.py").write_text(IDEA)
    Path("handed/details.json").unlink()
    scores = read("handed/scores.json")
    scores["references"] |= {"reader": "handed.idea.first", "own_task": False}
    write("handed/scores.json", scores)
    assert "a task of your own" in cli.refuses("compare", "handed", "--no-meteor")
    assert not Path("imported").exists()
