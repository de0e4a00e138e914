"""Each input of a store changes in turn: nothing stale is read, and the data's ids follow its content alone."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

from avdialog import UserError, load_settings
from avdialog.data.extracted import Origin, write_extracted
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.inference.stream_loader import StreamLoader
from avdialog.migrate import data_ids_up_to_date
from avdialog.models.build import ModelSpec
from avdialog.runs.run import Run
from avdialog.tasks import get_task
from avdialog.training.examples import TrainingSources
from tests.helpers import ROOT, made_up_record, read, write

LOOK = Origin(kind="frames", model="encoder", weights="1")
SPEECH = Origin(kind="speech", model="whisper", weights="1")
ROW = {
    "video": "a",
    "question": "what ?",
    "answer": "red",
    "options": ["red", "blue"],
    "type": "colour",
    "span": [0, 1],
}
SETTINGS = [
    *("streams=null", "streams.look.width=2", "streams.plain.width=2", "input.rows=2", "train.spans=true"),
    "dataset={reader = table, train = rows.json, test = rows.json, val = null, features = features}",
    "dataset={transcripts = true, durations = seconds.csv, transform = rewrite.dialog, allow_overlap = true}",
    *("dataset.columns.span=span", "extract.look=null", "streams.look.optional=true"),
]


def write_rows(**changes):
    write("rows.json", [ROW | changes, ROW | {"video": "b"}])


def write_look(value=1, origin=LOOK, source="1-aa-x", seconds=3, times=(0.5, 1.5, 2.5), video="a"):
    record = made_up_record(origin, source, seconds, times)
    write_extracted(Path(f"features/look/{video}.npz"), np.full((3, 2), value, "f4"), record)


def write_transcript(text="hello", origin=SPEECH, source="1-aa-x", video="a"):
    write_extracted(
        Path(f"features/transcript/{video}.json"), np.empty(0), made_up_record(origin, source, 3, text=text)
    )


def write_plain(value=1, row=0, video="a"):
    """Another program's file. It keeps its size and its time."""
    path = Path(f"features/plain/{video}.npy")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = np.ones((3, 2), "f4")
    rows[row] = value
    np.save(path, rows)
    os.utime(path, (1e9, 1e9))


def write_transform(changes):
    code = f"from dataclasses import replace\ndef dialog(given): return replace(given, {changes})\n"
    Path("rewrite.py").write_text(code)
    sys.modules.pop("rewrite", None)


def write_durations(seconds):
    Path("seconds.csv").write_text(f"a,3\nb,{seconds}\n")


@pytest.fixture(autouse=True)
def files(workspace, monkeypatch):
    """The video `a` has a stream that `extract` made, and `b` has none, so that its length comes from a table."""
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_rows()
    write_look()
    write_transform("")
    write_durations(3)
    for video in "ab":
        write_plain(video=video)
        write_transcript(video=video)


def ids(*overrides):
    """Those of an evaluation's data and of a run's."""
    settings = load_settings("mixer", [*SETTINGS, *overrides])
    reader = StreamLoader(SimpleNamespace(origins={"look": LOOK}, is_export=False, folder="run"), settings)
    reader.spec = ModelSpec(settings)
    data = TrainingSources(settings).open(reader.spec.layout)
    return reader.split(get_task(settings.dataset, "test")).fingerprint, data.plan(StepSampler(data.training, settings))


def store(*overrides):
    return Source(load_settings("mixer", [*SETTINGS, *overrides]), "train").store()


CHANGES = {
    "question": lambda: write_rows(question="which ?"),
    "answer": lambda: write_rows(answer="blue"),
    "option": lambda: write_rows(options=["red", "green"]),
    "span": lambda: write_rows(span=[1, 2]),
    "transform": lambda: write_transform("turns=(given.turns[0]._replace(question='which ?'),)"),
    "transcript": lambda: write_transcript("goodbye"),
    "duration in a table": lambda: write_durations(4),
    "recorded duration": lambda: write_look(seconds=4),
    "recorded times": lambda: write_look(times=(0, 1, 2)),
    "extracted rows": lambda: write_look(2),
    "rows of the same size and time": lambda: write_plain(2),
    "a stream is gone": lambda: Path("features/look/a.npz").write_bytes(b""),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_input_gives_other_ids_and_the_store_that_a_fresh_start_would(change):
    before = ids()
    change()
    after = ids()
    assert before[0] != after[0] and before[1] != after[1]
    assert after == ids("processed=fresh")
    assert store().manifest.checksums == store("processed=fresh").manifest.checksums


def test_moving_copying_and_touching_change_no_id():
    before = ids()
    shutil.copytree("features", "copy", copy_function=shutil.copyfile)
    Path("rows.json").rename("moved.json")
    write_look(origin=LOOK.at("elsewhere/renamed"))
    moved = "dataset={train = moved.json, test = moved.json}"
    assert ids(moved) == ids(moved, "dataset.features=copy") == before


def test_backbones_share_a_store_and_an_evaluations_data():
    evaluated, _ = ids()
    folders = set(Path("processed").rglob("store-*"))
    shutil.copytree("backbone", "other")
    words = read("other/vocab.json")
    words["a"], words["b"] = words["b"], words["a"]
    write("other/vocab.json", words)
    assert ids("backbone.name=other", 'streams.look.token="<seen>"')[0] == evaluated
    assert set(Path("processed").rglob("store-*")) == folders
    assert ids("input.rows=3")[0] == evaluated


def test_features_that_a_reader_carries_are_told_by_their_content():
    for value in (1, 2):
        source = Source(load_settings("mixer", SETTINGS), "train")
        source.task.features["a"] = partial(dict, plain=[[value, 0]])
        assert source.store().rows("a")[1].tolist() == [[value, 0]]


def write_second_stream(source):
    for video in "ab":
        Path(f"features/plain/{video}.npy").unlink()
        record = made_up_record(LOOK, source, 3)
        write_extracted(Path(f"features/plain/{video}.npz"), np.ones((3, 2), "f4"), record)


OTHER_WEIGHTS = {"weights": "2"}
MIXTURES = {
    "two versions of one": [lambda: write_transcript(source="1-aa-y"), lambda: write_look(source="1-aa-y")],
    "mixes two kinds": [
        lambda: write_look(origin=LOOK.model_copy(update=OTHER_WEIGHTS), video="b"),
        lambda: write_transcript(origin=SPEECH.model_copy(update=OTHER_WEIGHTS)),
    ],
    "run was trained on": [lambda: write_look(origin=LOOK.model_copy(update=OTHER_WEIGHTS))],
}


@pytest.mark.parametrize(("message", "change"), [(message, each) for message in MIXTURES for each in MIXTURES[message]])
def test_other_versions_and_other_weights_are_refused_although_a_store_is_there(message, change):
    ids()
    change()
    with pytest.raises(UserError, match=message):
        ids()


def test_streams_of_two_versions_of_a_video_are_refused():
    write_second_stream("1-aa-y")
    with pytest.raises(UserError, match="two versions of one"):
        store("dataset.transcripts=false")


def test_unknown_weights_match_any_but_join_no_two():
    write("rows.json", [ROW | {"video": video} for video in "abc"])
    write_plain(video="c")
    write_transcript(video="c")
    write_look(origin=LOOK.model_copy(update={"weights": None}), source="1-aa")
    write_look(video="b")
    write_look(video="c", origin=LOOK.model_copy(update={"weights": None}))
    assert store().origins["look"] == LOOK
    write_look(video="c", origin=LOOK.model_copy(update=OTHER_WEIGHTS))
    with pytest.raises(UserError, match="mixes two kinds"):
        store()


STOPPED = sorted(ROOT.glob("tests/stored/0.[123].0/models/*stopped"))


@pytest.fixture(params=STOPPED, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def stopped(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param.parents[1], tmp_path / "stored"))
    monkeypatch.syspath_prepend(Path.cwd())
    return Run(f"models/{request.param.name}")


def has_its_data(run):
    data = TrainingSources(run.settings, resuming=True).open(ModelSpec(run.settings).layout)
    sampler = StepSampler(data.training, run.settings)
    (metadata,) = safe_open(run.path("last"), "np").metadata().values()
    recorded = json.loads(metadata)["progress"]["plan"]
    return data_ids_up_to_date(recorded, None, data, sampler) == (data.plan(sampler), None)


@pytest.mark.parametrize("keeps_store", [True, False])
def test_a_released_run_knows_its_data_and_no_other(stopped, keeps_store):
    if not keeps_store:
        shutil.rmtree("processed")
    assert has_its_data(stopped)
    dialogs = stopped.settings.dataset.train
    text = dialogs.read_text()
    dialogs.write_text(text.replace("what", "which"))
    assert not has_its_data(stopped)
    dialogs.write_text(text)
    np.save("data/features/sam/TR0000.npy", np.load("data/features/sam/TR0000.npy") + 1)
    assert not has_its_data(stopped)


def test_its_old_store_vouches_for_equal_dialogs_that_pickle_otherwise(stopped, monkeypatch):
    monkeypatch.setattr("avdialog.migrate.pickle", SimpleNamespace(dumps=lambda *_, **__: b"other bytes"))
    assert has_its_data(stopped)
