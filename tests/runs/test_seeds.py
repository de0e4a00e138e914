"""Runs are seeds only if all else that shaped them is the same. Nothing here trains."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from avdialog import Run, UserError, change_settings
from avdialog.config.plugins import code_fingerprint
from avdialog.report.paper_rows import group_by_seed, is_copy, why_not_seeds
from avdialog.runs.run import write_with_experiment
from tests.helpers import ROOT, read, write

STORED = ROOT / "tests/stored"
CALLBACKS = ["callbacks.mean=null", "callbacks.a=own.A", "callbacks.b=own.B"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(name, *overrides, backbone=None, **entries):
    """A finished run with these settings and entries, and with these files in its copy of the backbone."""
    folder = shutil.copytree(STORED / "0.3.0/models/finished", Path(name))
    for file, text in (backbone or {}).items():
        (folder / "backbone" / file).write_text(text)
    record = Run(folder).record.model_copy(update=entries)
    record.settings = change_settings(record.settings, overrides)
    write_with_experiment(folder, record)
    return Run(folder)


def config_with(**values):
    return {"config.json": json.dumps(read(STORED / "0.3.0/models/finished/backbone/config.json") | values)}


@pytest.mark.parametrize(
    ("overrides", "entries", "reason"),
    [
        (["optim.lr=0.5"], {}, "optim.lr"),
        (["train.batch_size=2"], {}, "train.batch_size"),
        (["losses.probe.hidden=9"], {}, "losses.probe.hidden"),
        ([], {"plan": "other"}, "training data"),
        ([], {"validation": "other"}, "validation data"),
        ([], {"origins": {}}, "features"),
        ([], {"backbone_checksum": "other"}, "backbone's weights"),
        ([], {"backbone_dtype": "bfloat16"}, "backbone's type"),
        ([], {"parent": "other"}, "first weights"),
        ([], {"code": {"losses.probe": "other"}}, "plugins' code"),
        ([], {"processes": 2}, "number of processes"),
        ([], {"backbone": config_with(activation_function="relu")}, "activation_function"),
        ([], {"backbone": {"tokenizer.json": "{}"}}, "the tokenizer"),
        ([], {"backbone": {"chat_template.jinja": "{{ messages }}"}}, "the chat template"),
    ],
)
def test_each_input_makes_another_experiment_and_is_named(overrides, entries, reason):
    first, second = made("a", "seed=1"), made("b", "seed=2", *overrides, **entries)
    assert first.record.experiment != second.record.experiment
    assert reason in why_not_seeds(first, second)


def test_the_order_of_callbacks_counts():
    first, second = made("a", "seed=1", *CALLBACKS), made("b", "seed=2", *reversed(CALLBACKS))
    assert "the order of their plugins" in why_not_seeds(first, second)


def test_what_shapes_no_weights_does_not_count():
    unshaping = "train.log_every=1", "dataset.dstc=8", "runs=elsewhere"
    other = made("b", "seed=2", *unshaping, backbone=config_with(transformers_version="9"), git_commit="other")
    assert why_not_seeds(made("a", "seed=1"), other) is None


def test_a_group_has_each_seed_once():
    runs = [made("a", "seed=1"), made("again", "seed=1"), made("b", "seed=2"), made("c", "seed=3", "optim.lr=0.5")]
    assert [[run.name for run in group] for group in group_by_seed(runs)] == [["a", "b"], ["again"], ["c"]]


def stored_with_seed(folder, name, seed):
    copy = shutil.copytree(STORED / folder, Path(name))
    record = read(copy / "run.json")
    record["settings"]["seed"] = seed
    write(copy / "run.json", record)
    return Run(copy)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_stored_runs_are_seeds_if_they_got_equally_far(release):
    first = stored_with_seed(f"{release}/models/finished", "a", 1)
    assert why_not_seeds(first, stored_with_seed(f"{release}/models/finished", "b", 2)) is None
    assert "progress" in why_not_seeds(first, stored_with_seed(f"{release}/models/stopped", "c", 3))


def test_stored_exports_are_seeds_only_if_they_left_out_the_same():
    first, second = (stored_with_seed("0.3.0/video/exported", str(seed), seed) for seed in (1, 2))
    assert why_not_seeds(first, second) is None
    write("2/run.json", read("2/run.json") | {"training_plugins": "other"})
    assert "what an export leaves out" in why_not_seeds(first, Run("2"))


def test_a_copy_has_the_same_weights():
    first, second = (stored_with_seed("0.2.0/video/exported", name, 1) for name in "ab")
    third = stored_with_seed("0.2.0/video/exported", "c", 1)
    weights = third.path("best").read_bytes()
    third.path("best").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    assert is_copy(first, second) and not is_copy(first, third)


def test_a_damaged_record_is_refused_by_its_entry():
    record = read(made("a").folder / "run.json")
    del record["origins"]
    write("a/run.json", record)
    with pytest.raises(UserError, match=r"a/run.json is damaged. origins"):
        Run("a")


PLUGIN = {
    "own/__init__.py": "",
    "own/idea.py": "import flat\nfrom math import sin as wave\nfrom .near import A\ndef f():\n    import own.late\n",
    "own/near.py": "from own import far\nA = 1\n",
    "own/far.py": "import own.near\n",
    "own/late.py": "",
    "own/unused.py": "",
    "flat.py": "",
}


@pytest.fixture
def plugin_files(monkeypatch):
    Path("own").mkdir()
    for name, text in PLUGIN.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("own", "flat")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", PLUGIN)
def test_a_plugins_fingerprint_covers_the_files_that_it_imports(plugin_files, name):
    before = code_fingerprint("own.idea.f")
    Path(name).write_bytes(f"# a comment\n\n{PLUGIN[name]}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert code_fingerprint("own.idea:f") == before
    Path(name).write_text(PLUGIN[name] + "B = 2\n")
    assert (code_fingerprint("own.idea.f") == before) == (name == "own/unused.py")
