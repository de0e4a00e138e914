import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from avdialog import Dialog, UserError
from avdialog.config.settings import DatasetSettings, StreamSettings
from avdialog.data.arrays import align
from avdialog.data.features import Features, Problems
from tests.helpers import QUICK, RunsCode, read, spec_of, split_of

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/features/s").mkdir(parents=True)
    return Path("data/features/s")


def rows_of(video="v", for_test=False, **stream):
    features, problems = Features({"s": StreamSettings(width=4, **stream)}, DatasetSettings(), for_test), Problems()
    ((rows, *_),) = features.read(Dialog(video, ()), problems)
    if len(problems):
        raise UserError(features.describe(problems, 1))
    assert rows.dtype == np.float32
    return rows.tolist()


@pytest.mark.parametrize(
    "array",
    [
        *(ROWS.astype(kind) for kind in ("f2", "f8", "u1", ">f4")),
        np.asfortranarray(ROWS),
        ROWS[None],
        ROWS[:, None],
        ROWS[..., None],
    ],
)
def test_any_dtype_order_or_spare_axis(folder, array):
    np.save(folder / "v.npy", array)
    assert rows_of() == ROWS.tolist()


@pytest.mark.parametrize("array", [ROWS[0], ROWS[:1]])
def test_a_single_row(folder, array):
    np.save(folder / "v.npy", array)
    assert rows_of() == ROWS[:1].tolist()


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: np.savez_compressed(folder / "v.npz", anything=ROWS),
        lambda folder: torch.save(torch.tensor(ROWS).bfloat16().requires_grad_(), folder / "v.pt"),
        lambda folder: torch.save({"features": torch.tensor(ROWS)}, folder / "v.pt"),
        lambda folder: h5py.File("data/features/s.h5", "w").create_dataset("v", data=ROWS).file.close(),
        lambda folder: np.save(folder.rename("data/features/s_testset") / "v.npy", ROWS),
        lambda folder: np.save(folder.rename("data/features/s_all") / "v.npy", ROWS),
    ],
)
@pytest.mark.parametrize("for_test", [False, True])
def test_any_container_or_usual_folder(folder, save, for_test):
    save(folder)
    assert rows_of(for_test=for_test) == ROWS.tolist()


def test_named_folders_patterns_keys_and_numeric_ids(folder):
    elsewhere = folder.rename("my [features]")
    np.savez(elsewhere / "00607_rgb.npz", rgb=ROWS, other=ROWS + 1)
    np.save(elsewhere / "00607_flow.npy", ROWS + 2)
    assert rows_of("607", path="my [features]/", pattern="{video}_rgb", key="rgb") == ROWS.tolist()
    assert rows_of("00607", path="my [features]", pattern="{video}_flow.npy") == (ROWS + 2).tolist()
    with pytest.raises(UserError, match="holds the arrays rgb, other"):
        rows_of("607", path="my [features]", pattern="{video}_rgb")


def claim_terabytes(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)})


def cut_short(path):
    np.save(path, ROWS)
    path.write_bytes(path.read_bytes()[:-5])


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: np.save(path, ROWS[:, :2]), "width 2; the stream s has 4"),
        (lambda path: np.save(path, ROWS.T), "transposed"),
        (lambda path: np.save(path, np.zeros((2, 3, 4))), r"shape \(2, 3, 4\)"),
        (lambda path: np.save(path, np.where(ROWS == 5, np.nan, ROWS)), "row 1 is not finite"),
        (lambda path: np.save(path, ROWS.astype("f8") * 1e300), "not finite"),
        (lambda path: np.save(path, np.array([RunsCode()])), "pickled objects"),
        (lambda path: torch.save(RunsCode(), path.with_suffix(".pt")), "more than tensors"),
        (lambda path: path.write_text("<html>Not found</html>"), "not an array"),
        (lambda path: (np.save(path, ROWS), np.savez(path.with_suffix(".npz"), ROWS)), "two files"),
        (claim_terabytes, "past the limit"),
        (cut_short, "cut short"),
    ],
)
def test_broken_features_are_refused_even_for_an_optional_stream(folder, save, message):
    save(folder / "v.npy")
    with pytest.raises(UserError, match=message) as refusal:
        rows_of(optional=True)
    assert "features/s/v." in str(refusal.value) and not Path("ran").exists()


def test_alignment():
    streams = [np.arange(n)[:, None] for n in (10, 0, 4, 100)]
    assert [rows[:, 0].tolist() for rows in align(streams, 6, "shortest")] == [
        [0, 3, 6, 9],
        [],
        [0, 1, 2, 3],
        [0, 33, 66, 99],
    ]
    assert [len(rows) for rows in align(streams, 6, "per_stream")] == [6, 0, 4, 6]


@pytest.mark.parametrize("command", ["preprocess", "train", "check"])
def test_all_missing_and_broken_files_are_reported_at_once(workspace, cli, command):
    Path("data/features/sam/TR0001.npy").unlink()
    Path("data/features/vggish/TR0002.npy").write_bytes(b"")
    np.save("data/features/vggish/TR0003.npy", np.zeros((0, 16)))
    cut_short(Path("data/features/i3d_rgb/TR0004.npy"))
    message = cli.refuses(command)
    assert (
        "sam: 1 of 12 videos" in message
        and "vggish: 2 of 12 videos" in message
        and "TR0004.npy is cut short" in message
    )
    assert not list(Path("models").glob("*/")) and not list(Path("processed").glob("*/*/"))


def test_an_optional_stream_is_masked_not_made_up(workspace):
    Path("data/features/vggish/VA0000.npy").unlink()
    dataset = split_of(spec_of("streams.vggish.optional=true"))
    assert [len(rows) > 0 for rows in dataset.example(0).streams] == [True, True, True, False]
    assert all(len(rows) for rows in dataset.example(len(dataset) - 1).streams)


def test_mixer_official_runs_on_the_organisers_layout(workspace, cli):
    for folder in Path("data/features").glob("sam*"):
        shutil.rmtree(folder)
    Path("data/features/vggish/TR0000.npy").unlink()
    Path("data/features/vggish_testset/TE0000.npy").write_bytes(b"")
    package = Path("data/raw/dstc7avsd_eval/data")
    package.mkdir(parents=True)
    shutil.move("data/raw/test_set4DSTC7-AVSD_multiref.json", package)
    assert (
        "vggish is masked for 1 of 12"
        in cli("train", "--model", "mixer_official", "--tag", "o", *QUICK, "train.max_steps=2").err
    )
    cli("evaluate", "--no-meteor")
    assert read("models/o/dstc7/scores.json")["signature"].startswith("dstc7|n:14|refs:6")


@pytest.mark.parametrize("command", [["train", *QUICK, "train.max_steps=1"], ["check", "--no-measure"], ["preprocess"]])
def test_sound_that_was_never_extracted_is_no_silence(cli, workspace, command):
    extracted = "streams.vggish.optional=true", "extract.vggish={kind = sound, model = any}"
    file = Path("data/features/vggish/TR0001.npy")
    file.unlink()
    assert "vggish was never extracted from 1 of 12 videos (TR0001)" in cli.refuses(*command, *extracted)
    np.save(file, np.empty((0, 16), np.float32))  # as for a silent video
    cli(*command, *extracted)


def test_a_test_set_whose_sound_is_not_there_is_not_scored_as_silent(cli, trained):
    evaluate = "evaluate", "--no-meteor", "--no-report", "streams.vggish.optional=true"
    shutil.rmtree("data/features/vggish_testset")
    assert "None of the 14 videos has a file of vggish" in cli.refuses(*evaluate)
    assert "|no-vggish|" in cli(*evaluate, "dataset.streams=[i3d_rgb, i3d_flow, sam]").out
    chat = "chat", "--features", "data/features", "--video", "TE0000", "--question", "what ?"
    extracted = "streams.vggish.optional=true", "extract.vggish={kind = sound, model = any}"
    assert "was never extracted" in cli.refuses(*chat, *extracted)


def test_a_video_with_no_features_at_all_is_refused(cli, workspace):
    Path("data/features/vggish/TR0001.npy").unlink()
    only_sound = "streams={i3d_rgb = null, i3d_flow = null, sam = null, vggish.optional = true}"
    assert "1 of 12 videos have no features at all" in cli.refuses("train", only_sound)
