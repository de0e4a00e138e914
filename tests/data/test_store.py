import errno
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from avdialog import UserError, load_settings
from avdialog.data import store
from avdialog.files.formats import read_pickle
from tests.helpers import TRAIN_FILE, RunsCode, read, spec_of, split_of, write

pytestmark = pytest.mark.usefixtures("workspace")


def store_of(*overrides):
    return store.Source(load_settings("mixer", overrides), "train").store()


def test_features_are_stored_once_already_resampled():
    store = store_of("input.alignment=per_stream")
    original = np.load("data/features/i3d_rgb/TR0003.npy")
    assert np.array_equal(store.rows("TR0003")[0], original[np.round(np.linspace(0, len(original) - 1, 8)).astype(int)])
    assert store.extents["TR0003"][0][2] == len(original)
    assert (store.folder / "i3d_rgb.f32").stat().st_size == 12 * 8 * 32 * 4


def test_only_shaping_settings_make_another_store():
    first = store_of().folder
    written = (first / "manifest.json").stat().st_mtime_ns
    assert store_of("n_history=0", "caption_drop_rate=0.5", "dataset.holdout=2").folder == first
    assert len({first, store_of("vis_feat_length=3").folder, store_of("input.alignment=per_stream").folder}) == 3
    assert (first / "manifest.json").stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["dialogs.pkl", "sam.f32", "manifest.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], None]
)
def test_a_damaged_store_is_rebuilt(name, damage):
    path = store_of().folder / name
    whole = path.read_bytes()
    path.write_bytes(damage(whole)) if damage else path.unlink()
    store_of()
    assert path.read_bytes() == whole


def test_a_store_from_a_newer_release_is_refused_and_kept():
    manifest = store_of().folder / "manifest.json"
    write(manifest, read(manifest) | {"version": 99})
    with pytest.raises(UserError, match="store format 99"):
        store_of()
    assert read(manifest)["version"] == 99


def test_a_pickle_cannot_run_code():
    Path("bad.pkl").write_bytes(pickle.dumps({"dialogs": RunsCode()}))
    with pytest.raises(UserError, match="not allowed"):
        read_pickle(Path("bad.pkl"))
    assert not Path("ran").exists()


def test_a_full_disk_leaves_no_store(cli, monkeypatch):
    def fill(folder, *_):
        folder.mkdir()
        (folder / "sam.f32").write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("avdialog.data.store.write_store", fill)
    assert "No space left" in cli.refuses("preprocess")
    assert not list(Path("processed/avsd").glob("*/"))


def test_of_two_commands_at_once_one_writes_and_the_other_waits(monkeypatch):
    spec, writes, write_store = spec_of(), [], store.write_store
    monkeypatch.setattr("avdialog.data.store.write_store", lambda *arguments: writes.append(write_store(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        sizes = list(pool.map(lambda _: len(split_of(spec, "train")), range(3)))
    assert sizes == [96] * 3 and len(writes) == 1


def test_the_published_flags_write_beside_the_users_features_and_remove_nothing(cli):
    before = set(Path("data/features").rglob("*"))
    cli(
        "preprocess",
        "--split",
        "val",
        "--model",
        "mixer",
        "--add_state_tokens",
        "True",
        "--log_dir",
        "data/features/",
        "--log_dataset",
    )
    assert before < set(Path("data/features").rglob("*")) and len(list(Path("data/features").glob("store-*"))) == 1


@pytest.mark.parametrize("command", ["preprocess", "train", "check"])
def test_with_no_data_the_message_says_where_to_get_it(cli, command):
    shutil.rmtree("data")
    message = cli.refuses(command)
    assert "DSTC7-Audio-Visual-Scene-Aware-Dialog" in message and "avdialog demo" in message


def test_holding_out_is_by_video_and_ignores_the_seed():
    def videos(split, seed):
        dataset = split_of(spec_of("dataset.holdout=0.25", f"seed={seed}"), split)
        return {dataset.store.dialogs[dialog].video for dialog, _ in dataset.turns}

    assert len(videos("val", 1)) == 3 and videos("val", 1) == videos("val", 2)
    assert len(videos("train", 1) | videos("val", 1)) == 12 and not videos("train", 1) & videos("val", 1)


def test_a_test_file_cannot_be_trained_on(cli):
    assert "Never train" in cli.refuses("train", "avsd_train=data/raw/test_set4DSTC7-AVSD.json")


@pytest.mark.slow
def test_check_reports_shapes_cuts_disk_and_overlap(cli):
    report = cli("check", "input.max_length=60").out
    assert "96 turns of 12 videos" in report and "rows of 32" in report and "will be cut" in report and "Disk" in report
    assert not list(Path("processed").glob("*/"))
    content = read(TRAIN_FILE)
    content["dialogs"][0]["image_id"] = "TE0003"
    write(TRAIN_FILE, content)
    assert "also in the training data: TE0003" in cli.refuses("check")
