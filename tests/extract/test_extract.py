import re
from pathlib import Path

import numpy as np
import pytest
import torch

from avdialog.data.extracted import read_record
from avdialog.extract import pictures
from tests.media import grey, tiny_encoder, tiny_whisper, tone, write_video

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only(kind, model, *more):
    """The arguments that extract one stream, `x`, with a tiny model."""
    chosen = [f"kind={kind}", f"model={tiny_encoder(model)}", "size=32", *more]
    return ["--out", "out", "--streams", "x", *(f"extract.x.{setting}" for setting in chosen)]


def extracted(video):
    path = Path(f"out/x/{video}.npz")
    return np.load(path)["rows"], read_record(path)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *[("frames", model) for model in ("dinov2", "vit", "siglip")],
        *[("clips", model) for model in ("videomae", "vjepa2")],
        *[("sound", model) for model in ("whisper", "ast", "wav2vec2")],
        ("differences", "dinov2"),
    ],
)
def test_each_architecture_gives_a_row_for_each_second_in_any_batch(cli, kind, model):
    sound = np.concatenate([tone(1, 48000, hertz) for hertz in (200, 900, 3000)])[None]
    write_video("in/long.mkv", draw=lambda time: grey(time * (1 + time) * 3), sound=sound)
    write_video("in/short.mkv", times=[0], sound=tone(0.01, 48000)[None])
    cli("extract", "in", *only(kind, model, "frames=4", "batch_size=2"))
    rows, record = extracted("long")
    width = 32 if kind == "differences" else 16
    assert rows.shape == (3, width) and len(np.unique(rows, axis=0)) == 3 and extracted("short")[0].shape == (1, width)
    assert (record.times, record.seconds, record.origin.model) == ([0.5, 1.5, 2.5], 3, model)
    Path("out").rename("batched")
    cli("extract", "in/long.mkv", *only(kind, model, "frames=4", "batch_size=1"))
    np.testing.assert_allclose(extracted("long")[0], rows, atol=1e-5)


def test_sound_rows_follow_time_across_whispers_windows(cli):
    sound = tone(65, 8000)[None]
    for name in ("even", "beep"):
        write_video(f"in/{name}.mkv", times=[0, 64.9], sound=sound, rate=8000)
        sound[0, 41 * 8000 : 42 * 8000] = tone(1, 8000, 2000)
    cli("extract", "in", *only("sound", "whisper"))
    change = np.abs(extracted("beep")[0] - extracted("even")[0]).sum(1)
    assert len(change) == 65 and change.argmax() == 41


@pytest.mark.parametrize(("detector_says", "heard"), [("hello", {"hello"}), (None, set())])
def test_a_whole_whisper_tells_a_distilled_one_where_nobody_speaks(cli, detector_says, heard):
    write_video("in/hum.mkv", times=[0], sound=tone(1, 48000)[None])
    models = f"model={tiny_whisper('distilled', 'hello', 2)}", f"speech_detector={tiny_whisper('whole', detector_says)}"
    cli("extract", "in", "--out", "out", "--streams", "transcript", *(f"extract.transcript.{each}" for each in models))
    assert set(read_record(Path("out/transcript/hum.json")).text.split()) == heard


def test_objects_are_pooled_under_distinct_masks(cli, monkeypatch):
    masks = torch.zeros(3, 8, 8, dtype=torch.bool)
    masks[0, :4], masks[1, :4, :7], masks[2, 4:] = True, True, True
    kept = pictures.distinct(masks, torch.tensor([0.9, 0.95, 0.92]))
    assert torch.equal(kept, masks[[1, 2]])
    assert pictures.pool(kept, torch.tensor([[[1.0, 1], [3, 5]]])).tolist() == [[1], [4]]
    assert len(pictures.distinct(torch.eye(64, dtype=torch.bool).view(64, 8, 8), torch.ones(64))) == 36

    monkeypatch.setattr(pictures, "LEAST_STABILITY", 0)  # random weights are sure of nothing
    for name, quality in (("none", torch.inf), ("some", -torch.inf)):
        monkeypatch.setattr(pictures, "LEAST_QUALITY", quality)
        cli("extract", write_video(f"{name}.mp4"), *only("objects", "sam", "points=3"))
    rows, record = extracted("some")
    assert len(rows) and rows.shape[1] == 16 and np.isfinite(rows).all() and record.times is None
    assert not len(extracted("none")[0])


def test_it_goes_on_past_a_broken_file_and_skips_what_is_done(cli):
    write_video("in/a.mp4")
    Path("in/b.mp4").write_text("not a video")
    write_video("in/c.mp4", sound=tone(3, 48000)[None])
    arguments = "extract", "in", *only("sound", "whisper")
    assert "1 of 3 videos failed:\n  in/b.mp4 is damaged" in cli.refuses(*arguments)
    assert [len(extracted(name)[0]) for name in "ac"] == [0, 3]

    written = Path("out/x/c.npz").stat().st_mtime_ns
    write_video("in/b.mp4")
    assert cli(*arguments).out == "out: 1 extracted, 2 done before, 0 failed.\nx is empty for 1 of them.\n"
    write_video("in/a.mp4", sound=tone(3, 48000)[None])
    assert "made again" in cli(*arguments).err and len(extracted("a")[0]) == 3
    assert re.search(
        r"seconds = 2.0, weights = \w+\). Give another --out", cli.refuses(*arguments, "extract.x.seconds=2")
    )
    assert Path("out/x/c.npz").stat().st_mtime_ns == written


def test_it_clears_its_own_half_written_files_and_no_other_jobs(cli):
    ours, theirs = Path("out/x/.a.npz.1.partial"), Path("out/x/.b.npz.2.partial")
    ours.parent.mkdir(parents=True)
    ours.touch(), theirs.touch()
    cli("extract", write_video("a.mp4", times=[0]), *only("frames", "dinov2"))
    assert not ours.exists() and theirs.exists()


def test_shards_cover_a_folder_once(cli):
    for name in "abcde":
        write_video(f"in/{name}.mp4", times=[0])
    arguments = only("frames", "dinov2")
    said = [cli("extract", "in", "--shard", f"{index}/2", *arguments).out for index in range(2)]
    assert said == [f"out: {count} extracted, 0 done before, 0 failed.\n" for count in (3, 2)]


@pytest.mark.parametrize(
    ("kind", "model", "more", "message"),
    [
        ("frames", "whisper", [], "whisper model, which an extractor of kind frames cannot use"),
        ("clips", "dinov2", [], "dinov2 model, which"),
        ("objects", "dinov2", [], "dinov2 model, which"),
        ("clips", "videomae", [], "extract.x failed on a.mp4"),
        ("speech", "whisper", [], "extract.transcript, and no other"),
        ("frames", "dinov2", ["extract.x=null"], "There is no extractor named x."),
        ("frames", "dinov2", ["--streams", "sound"], "--streams is given twice"),
        ("frames", "dinov2", ["absent.mp4"], "absent.mp4 does not exist"),
    ],
)
def test_mistakes_are_named(cli, kind, model, more, message):
    assert message in cli.refuses("extract", write_video("a.mp4"), *only(kind, model), *more)
    assert not Path("out").exists()


def test_a_video_with_a_very_long_name(cli):
    cli("extract", write_video("x" * 240 + ".mp4", times=[0]), *only("frames", "dinov2"))
    assert len(extracted("x" * 240)[0]) == 1
