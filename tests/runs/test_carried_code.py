"""An export carries the code that its run was trained with, and keeps it apart from all other code."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

import avdialog
from avdialog import Run, UserError
from tests.config.notebooks import Notebook
from tests.helpers import QUICK, ROOT, read, write

pytestmark = pytest.mark.usefixtures("workspace")

TINY = [*QUICK, "train.max_steps=1", "train.samples=0", "dataset.max_val_examples=2"]
CONNECTOR = """
import torch
import gains.table
from offset import OFFSET

class Connector(torch.nn.Linear):
    def __init__(self, features, width):
        super().__init__(features, width)

    def forward(self, rows):
        return super().forward(rows) * gains.table.GAIN + OFFSET
"""
MODULE = """
from torch import nn

class Shift(nn.Linear):
    def __init__(self, width, by=1):
        super().__init__(width, width)
        self.by = by

    def forward(self, hidden, batch):
        return hidden + self.by * super().forward(hidden)
"""
IMPORTED = ("connector", "gains", "offset", "reading")


def forget_modules():
    for name in [name for name in sys.modules if name.partition(".")[0] in IMPORTED]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_modules()


def write_code(offset):
    Path("gains").mkdir(exist_ok=True)
    Path("gains/table.py").write_text("from .base import GAIN\n")
    Path("gains/base.py").write_text("GAIN = 0\n")
    Path("offset.py").write_text(f"OFFSET = {offset}\n")
    Path("connector.py").write_text(CONNECTOR)
    forget_modules()


def train(tag, connector="connector.Connector", **more):
    return avdialog.train(avdialog.load_settings("mixer", [*TINY, {"streams.sam.projection": connector}, more]), tag)


def offset_of(run):
    """What the connector adds, in the model as it is loaded."""
    connector = run.load().projections[2].module
    return connector(torch.ones(1, 1, connector.in_features)).mean().item()


def test_exports_and_the_users_own_files_of_one_name_keep_apart(caplog):
    for offset in (1, 2):
        write_code(offset)
        train(f"by{offset}")
    write_code(3)
    own = importlib.import_module("connector")
    first = Run(avdialog.export("models/by1", "first")).trust_code()
    second = Run(avdialog.export("models/by2", "second")).trust_code()
    caplog.clear()
    assert [offset_of(first), offset_of(second), offset_of(first)] == [1, 2, 1]
    assert "has changed" not in caplog.text and not list(Path("first").rglob("*.pyc"))
    assert sys.modules["connector"] is own and sys.modules["offset"].OFFSET == 3 == offset_of(Run("models/by1"))

    edited = Run(shutil.copytree("first", "edited")).trust_code()
    next(Path("edited").glob("*/offset.py")).write_text("OFFSET = 4\n")
    caplog.clear()
    assert [offset_of(edited), offset_of(first)] == [4, 1] and caplog.text.count("has changed") == 1


@pytest.mark.slow
def test_an_export_answers_elsewhere_and_is_trained_further(cli, workspace, tmp_path, monkeypatch):
    write_code(1)
    Path("reading.py").write_text("def same(dialog):\n    return dialog\n")
    run = train("a", **{"dataset.transform": "reading.same"})
    folder, _ = avdialog.evaluate(run, split="val", meteor=False, report=False)
    answers = read(folder / "answers.json")
    shared = avdialog.export(run, tmp_path / "shared")
    assert "gains/base.py`" in (shared / "README.md").read_text()
    for name in ("connector.py", "offset.py", "reading.py"):
        Path(name).unlink()
    forget_modules()
    assert "Or export models/a, which has a copy" in cli.refuses("evaluate", "--run", "models/a")

    cli("evaluate", "--run", shared, "--trust-code", "--split", "val", "--no-meteor", "--no-report", "--out", "out")
    assert read("out/answers.json") == answers and "code-changed" not in read("out/scores.json")["signature"]
    cli("train", "--continue-from", shared, "--trust-code", "--tag", "b")
    shutil.rmtree(shared)
    assert "--trust-code" in cli.refuses("evaluate", "--run", "models/b")
    again = avdialog.export("models/b", tmp_path / "again")

    # From the hub, whose cache has links in place of files, and only those that were asked for.
    def download(name, patterns):
        from huggingface_hub.utils import filter_repo_objects

        names = [file.relative_to(again).as_posix() for file in again.rglob("*") if file.is_file()]
        for file in filter_repo_objects(names, allow_patterns=patterns):
            (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
            if not (tmp_path / "cache" / file).exists():
                (tmp_path / "cache" / file).symlink_to(again / file)
        return tmp_path / "cache"

    monkeypatch.setattr("avdialog.runs.run.download_folder", download)
    monkeypatch.chdir(tmp_path)
    features = workspace / "data/features"
    with pytest.raises(UserError, match="trust_code=True"):
        avdialog.load_run("someone/model", features=features)
    assert avdialog.load_run("someone/model", features=features, trust_code=True).open("TE0000").ask("what ?").text
    assert offset_of(Run("someone/model").trust_code()) == 1


def test_a_run_with_no_copy_is_exported_only_with_unchanged_code():
    write_code(1)
    run = train("a")
    shutil.rmtree(run.folder / "code")  # as in an earlier release
    assert offset_of(Run(avdialog.export(run, "unchanged")).trust_code()) == 1
    write_code(2)
    with pytest.raises(UserError, match="has changed since, and must be put back"):
        avdialog.export(run, "changed")
    assert not Path("changed").exists()


def test_files_that_were_copied_into_an_export_by_hand_are_found_and_carried_on():
    write_code(1)
    avdialog.export(train("a"), "old")
    (package,) = Path("old").glob("code_*")
    for file in list(package.iterdir()):
        shutil.move(file, "old")
    record = read("old/run.json")
    record["settings"]["streams"]["sam"]["projection"] = "connector.Connector"
    write("old/run.json", record)
    write_code(2)
    assert offset_of(Run("old").trust_code()) == 1
    avdialog.export("old", "new", trust_code=True)
    assert Path("new", package.name, "offset.py").read_text() == "OFFSET = 1\n"


def test_a_file_that_python_has_not_read_again_is_not_taken_for_what_runs():
    write_code(1)
    train("a")
    Path("offset.py").write_text("OFFSET = 2\n")
    with pytest.raises(UserError, match=r"offset\.py has changed since Python imported it"):
        train("b")


def test_a_notebooks_class_trains_and_is_exported(monkeypatch, caplog):
    write_code(1)
    monkeypatch.syspath_prepend(Path.cwd())
    notebook = Notebook(monkeypatch)
    notebook(CONNECTOR.replace("from offset import OFFSET", "OFFSET = 5"))
    first = train(None, notebook.names["Connector"])
    assert train(None, "__main__.Connector").folder == first.folder
    notebook("OFFSET = torch.tensor(6.0)")
    with pytest.raises(UserError, match=r"is finished, and the code of streams\.sam\.projection has changed"):
        train(first.name, "__main__.Connector")
    second = train(None, "__main__.Connector")
    assert second.record.experiment != first.record.experiment and "cannot be exported" in caplog.text
    with pytest.raises(UserError, match=r"it uses the variable OFFSET\. Make that an option"):
        avdialog.export(second, "second")

    Notebook(monkeypatch)
    shutil.rmtree("gains")
    forget_modules()
    caplog.clear()
    assert offset_of(Run(avdialog.export(first.folder, "first")).trust_code()) == 5
    assert "has changed" not in caplog.text


def test_a_module_is_carried_with_its_options_and_layers(monkeypatch):
    notebook = Notebook(monkeypatch)
    notebook(MODULE)
    memory = {"path": notebook.names["Shift"], "layers": [0, -1], "by": 3}
    run = avdialog.train(avdialog.load_settings("mixer", [*TINY, {"modules.shift": memory}]), "a")
    _, trained = avdialog.evaluate(run, split="val", meteor=False, report=False)

    Notebook(monkeypatch)
    shared = avdialog.export("models/a", "shared")
    _, exported = avdialog.evaluate(shared, split="val", meteor=False, report=False, trust_code=True)
    assert (exported["gen_loss"], exported["signature"]) == (trained["gen_loss"], trained["signature"])


@pytest.mark.slow
def test_an_export_with_a_family_is_trained_further_once_that_very_folder_is_trusted(cli):
    shutil.copy(ROOT / "tests/models/own_models.py", "reading.py")
    own = [*TINY, "backbone.family=reading.Recurrent", "mixer.kind=none"]
    avdialog.export(avdialog.train(avdialog.load_settings("mixer", own), "a"), "shared")
    shutil.copytree("shared", "copy")
    assert "--trust-code" in cli.refuses("train", "--continue-from", "shared")
    continued = Run("shared").trust_code().continued_settings()
    assert avdialog.train(continued, "b").settings.train.init_from == Path("shared")

    with pytest.raises(UserError, match="copy names code to import"):
        avdialog.train(avdialog.change_settings(continued, {"train.init_from": "copy"}), "c")
    assert "New weights: none" in cli("train", "--tag", "c", *own, "train.init_from=copy", "--trust-code").err
