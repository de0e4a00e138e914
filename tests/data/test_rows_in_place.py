"""A video model's tokens and the rows of stretches are on disk once: a store reads them where they were extracted."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from avdialog import Run, UserError, load_settings
from avdialog.data.extracted import Origin, read_record, write_extracted
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.extract.stretches import KeptStretches, open_store
from avdialog.migrate import data_ids_up_to_date
from avdialog.training.examples import TrainingSources
from tests.helpers import ROOT, made_up_record, write

TOKENS = Path("features/video/a.npz")
TOWER = Origin(kind="tower", model="tiny", frames=2, size=256, pool=1)
SOUND = Origin(kind="sound", model="whisper", seconds=1)
SETTINGS = ["backbone.name=tiny", "streams={video.width = 4, sound.width = 2}", "input.rows=3"]
SETTINGS += ["dataset={train = dialogs.json, val = null, features = features}"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_up(rng, sound_rows=5):
    return {
        "video": (rng.normal(size=(8, 4)).astype(np.float16), made_up_record(TOWER, "1-aa-x", 5)),
        "sound": (rng.normal(size=(sound_rows, 2)).astype(np.float32), made_up_record(SOUND, "1-aa-x", 5)),
    }


def write_split(videos="ab", **times):
    rng = np.random.default_rng()  # never the same rows, so that none are remembered from another test
    for video in videos:
        for name, (rows, record) in made_up(rng).items():
            write_extracted(Path(f"features/{name}/{video}.npz"), rows, record.model_copy(update={"source": video}))
    turn = {"question": "what ?", "answer": "this ."} | times
    write("dialogs.json", {"dialogs": [{"image_id": video, "dialog": [turn]} for video in videos]})


def store_of(*overrides):
    return open_store(Source(load_settings("smolvlm", [*SETTINGS, *overrides]), "train"))


def bytes_of(store):
    return [(store.folder / f"{name}.f32").stat().st_size for name in store.widths]


def change(path):
    write_extracted(path, np.load(path)["rows"] + 1, read_record(path))


def test_tokens_are_not_copied_and_are_read_as_float32():
    write_split()
    store = store_of()
    assert bytes_of(store) == [0, 2 * 3 * 2 * 4]
    rows = np.concatenate([store.rows(video)[0] for video in "ab"])
    extracted = np.concatenate([np.load(f"features/video/{video}.npz")["rows"] for video in "ab"])
    assert extracted.dtype == np.float16 and rows.dtype == np.float32 and np.array_equal(rows, extracted)
    assert np.array_equal(pickle.loads(pickle.dumps(store)).rows("b")[0], extracted[8:])


def test_some_columns_of_the_tokens_are_copied():
    write_split()
    store = store_of("streams.video={width = 2, columns = [1, 3]}")
    assert np.array_equal(store.rows("a")[0], np.load(TOKENS)["rows"][:, 1:3])


@pytest.mark.parametrize(
    ("harm", "message"),
    [(change, "has changed"), (Path.unlink, "is gone"), (lambda path: path.write_bytes(b"PK.."), "is damaged")],
)
def test_an_open_store_refuses_tokens_that_are_no_longer_the_same(harm, message):
    write_split()
    store = store_of()
    harm(TOKENS)
    rows = store.rows("a")[0]
    assert len(rows) == 8
    with pytest.raises(UserError, match=f"a.npz {message}"):
        np.asarray(rows)


def test_an_open_store_goes_on_with_the_same_tokens_in_a_new_file():
    write_split()
    store, rows = store_of(), np.load(TOKENS)["rows"]
    write_extracted(TOKENS, rows, read_record(TOKENS).model_copy(update={"file": "the/video/has/moved.mp4"}))
    assert np.array_equal(store.rows("a")[0], rows)
    assert store_of().manifest.features == store.manifest.features


def test_changed_tokens_rebuild_the_store_which_no_worker_of_the_old_one_opens():
    write_split()
    before = store_of()
    change(TOKENS)
    after = store_of()
    assert np.array_equal(after.rows("a")[0], np.load(TOKENS)["rows"])
    assert after.manifest.features != before.manifest.features
    with pytest.raises(UserError, match="rebuilt from other features"):
        pickle.loads(pickle.dumps(before))


def test_rows_keep_no_file_open():
    write_split()
    store = store_of()
    rows = [store.rows(video)[0] for video in "ab"]
    assert np.concatenate(rows).shape == (16, 4)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".npz")]


def test_a_blind_test_reads_no_tokens_before_it_asks():
    write_split()
    store = store_of()
    shutil.rmtree("features")
    swapped = store.media("a").replaced(["video"], store.media("b"))
    assert len(swapped.streams()[0]) == 8


@pytest.fixture
def stretches(monkeypatch):
    """The files of a stretch of one video, which is extracted with other rounding each time."""

    def made(_, video, stretches):
        return [made_up(np.random.default_rng(), sound_rows=3) for _ in stretches]

    monkeypatch.setattr(KeptStretches, "_made", made)
    write_split("a", time=3)
    store = store_of()
    ((tokens, sound),) = store.extents.values()
    assert bytes_of(store) == [0, 0]
    return Path(tokens.file), Path(sound.file)


def test_a_stretch_that_was_deleted_is_made_again_and_its_other_streams_stay(stretches):
    tokens, sound = stretches
    before = sound.read_bytes()
    tokens.unlink()
    store = store_of()
    (clip,) = store.extents
    assert all(map(np.array_equal, store.rows(clip), [np.load(file)["rows"] for file in stretches]))
    assert sound.read_bytes() == before


def test_a_store_finds_its_stretches_after_their_folder_has_moved(stretches):
    Path("processed").rename("elsewhere")
    store = store_of("processed=elsewhere/avsd")
    (clip,) = store.extents
    assert np.array_equal(store.rows(clip)[0], np.load(Path("elsewhere", *stretches[0].parts[1:]))["rows"])


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0.dev0"])
def test_the_ids_that_a_run_made_of_copied_tokens_still_hold(release, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / release / "video", "stored"))
    run = Run("models/finished")

    def is_same_data():
        data = TrainingSources(run.settings, resuming=True).open(run.model_spec().layout)
        sampler = StepSampler(data.training, run.settings)
        recorded = data_ids_up_to_date(run.record.plan, run.record.validation, data, sampler)
        return recorded == (data.plan(sampler), data.validation_id())

    assert is_same_data()
    change(Path("data/features/video/TR0001.npz"))
    assert not is_same_data()
