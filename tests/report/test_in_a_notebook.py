"""What a notebook's user sees: whole tables, plain names, and few bars. Nothing here trains."""

import sys
from pathlib import Path

import pytest

import avdialog
from avdialog import Run
from avdialog.files.hub import load_weights
from avdialog.lists import as_list
from avdialog.progress import progress_bar
from avdialog.scoring.scored import Metric
from tests.report.test_labels import evaluated, printed, run_with


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("path", "label"), [("__main__.FadingMemory", "FadingMemory"), ("code_0123456789ab.ideas.Memory", "ideas.Memory")]
)
def test_only_the_row_with_a_module_names_it(path, label):
    runs = [run_with(f"modules.memory={value}") for value in ("null", path)]
    for run in runs:
        evaluated(run)
    rows, notes = printed(*runs)
    assert [row[0] for row in rows[1:3]] == ["mixer", f"mixer (memory={label})"]
    assert path.partition(".")[0] not in runs[1].name + notes


def test_a_table_or_comparison_is_shown_with_its_notes():
    folder = evaluated(run_with("seed=1"))
    for made in (avdialog.table([folder]), avdialog.compare([folder], meteor=False)):
        assert str(made) == repr(made) and str(made).startswith(made.render())
        assert "Signature: " in str(made) and "Signature: " not in made.render()


def test_one_value_stands_for_a_list_of_it():
    run = Run(evaluated(run_with("seed=1")).parent)
    expected = str(avdialog.table([run], on=["val"], metrics=["Exact"]))
    for place in (run, run.folder, "models"):
        assert str(avdialog.table(place, on="val", metrics="Exact")) == expected
    assert list(avdialog.table(systems={"ours": run}, latex_names="ours").rows) == ["ours"]
    assert list(avdialog.compare({"ours": str(run.folder)}, meteor=False).results["systems"]) == ["ours"]
    assert str(avdialog.compare(run, meteor=False)) == str(avdialog.compare([run], meteor=False))
    assert avdialog.list_runs(run) == avdialog.list_runs([run])
    judge = Metric(dict)
    assert as_list(judge) == as_list((judge,)) == [judge]


def test_outside_a_terminal_a_bar_that_was_drawn_ends_full(capsys):
    list(progress_bar("Unseen", "step", range(3)))
    list(progress_bar("Answering", "question", range(3), at_once=True))
    drawn = capsys.readouterr().err
    assert "3/3" in drawn.split("\r")[-1] and "Unseen" not in drawn


def test_the_librarys_bar_is_hidden_only_while_we_load(capsys, monkeypatch):
    from tqdm import tqdm
    from transformers.utils import logging

    class Model:
        @staticmethod
        def from_pretrained(name, **options):
            list(logging.tqdm(range(2), desc="Loading weights", file=sys.stderr))
            return Model(), {"missing_keys": []}

    monkeypatch.setattr(logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.tqdm_lib, "tqdm", tqdm)
    load_weights(Model, str(Path.cwd()))
    assert "Loading weights" not in capsys.readouterr().err
    Model.from_pretrained("theirs")
    assert "Loading weights" in capsys.readouterr().err
