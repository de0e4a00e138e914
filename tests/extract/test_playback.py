"""A stretch is read as a video of its own: nothing after it shows, in whichever order, and the file is decoded once."""

from pathlib import Path

import av
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from avdialog.config.settings import ExtractorSettings
from avdialog.data.arrays import row_indices
from avdialog.data.extracted import read_record, recorded_video
from avdialog.dialog.time import Stretch
from avdialog.extract import pictures, playback
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction
from avdialog.extract.playback import Playback, VideoStretch
from tests.media import tiny_encoder, tiny_whisper, tone, write_video
from tests.models.test_omni import tiny_omni
from tests.twin_videos import PARTING, noise, write_lossless, write_twins
from tests.video_models import tiny_video_model

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")

RATE = 16000
UP_TO_THE_PARTING = [Stretch(0, 0, True), Stretch(0, PARTING, True), Stretch(1.3, PARTING), Stretch(PARTING, PARTING)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def played(path):
    return Playback(VideoFile(path))


def read(player, stretch, frames=5):
    video = VideoStretch(player, stretch)
    return np.stack(list(video.pictures(video.frame_times(frames)))), np.concatenate([[], *video.sound(RATE)])


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert_array_equal(ours, theirs)


def extraction_of(kind, model, **more):
    if kind == "speech":
        tiny_whisper(model, "hello")
    elif kind == "tower":
        tiny_video_model(model)
    elif kind == "audio_tower":
        tiny_omni()
    else:
        tiny_encoder(model)
    settings = ExtractorSettings(kind=kind, model=model, size=32, frames=4, points=2, precision="float32", **more)
    return Extraction({"x": settings}, torch.device("cpu"))


def spy_on_inputs(extraction):
    inputs = []
    extractor = extraction.load("x")
    encode = extractor.encode
    extractor.encode = lambda batch: inputs.extend(batch) or encode(batch)
    return inputs


@pytest.mark.parametrize("sound_at", [0, 0.06])  # a gap that a whole video's sound does without
def test_no_pixel_or_sample_tells_what_follows(sound_at):
    short, long = map(played, write_twins(sound_at=sound_at))
    for stretch in UP_TO_THE_PARTING:
        assert_same(read(short, stretch), read(long, stretch))
    later = Stretch(0, PARTING + 0.02, True)
    for ours, theirs in zip(read(short, later), read(long, later), strict=True):
        assert not np.array_equal(ours, theirs)


def test_a_stretch_has_its_own_frames_and_samples():
    frames, sound = noise(4, seed=0)
    path = write_lossless("a.mkv", frames, sound)
    shown, heard = read(played(path), Stretch(1, 3, ends_now=True), frames=2)
    assert_array_equal(shown, frames[[19, 29]])
    whole = np.concatenate(list(VideoFile(path).sound(RATE)))
    assert_array_equal(heard, np.pad(whole[RATE : 3 * RATE - 160], (0, 160)))
    assert_array_equal(read(played(path), Stretch(1, 3), frames=2)[0], frames[[15, 25]])
    assert_same(read(played(path), Stretch(0, 0, True), frames=1), [frames[:1], []])


def test_tracks_that_begin_late_or_end_early_tell_nothing_of_it():
    frames, sound = noise(1, seed=0)
    shown, heard = read(played(write_lossless("a.mkv", frames, sound, pictures_at=2)), Stretch(0, 2, True))
    assert not shown.any() and len(heard) == 2 * RATE and heard[:RATE].any() and not heard[RATE + 50 :].any()


def test_a_still_picture_and_a_video_with_no_sound_have_stretches_too():
    Image.new("RGB", (8, 8), "white").save("a.png")
    shown, heard = read(played(Path("a.png")), Stretch(0, 0.04, True))
    assert shown.min() == 255 and not len(heard)
    assert not len(read(played(write_video("a.mp4")), Stretch(1, 2))[1])


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("frames", "dinov2"),
        ("differences", "dinov2"),
        ("clips", "videomae"),
        ("objects", "sam"),
        ("sound", "whisper"),
        ("sound", "wav2vec2"),
        ("speech", "talks"),
        ("tower", "smolvlm"),
        ("audio_tower", "omni"),
    ],
)
def test_no_extractor_is_given_what_follows(kind, model, monkeypatch):
    monkeypatch.setattr(pictures, "LEAST_QUALITY", -10)  # random weights are sure of nothing
    monkeypatch.setattr(pictures, "LEAST_STABILITY", 0)
    monkeypatch.setattr("avdialog.extract.sound.WINDOW_TOKENS", 2)
    results = []
    for path in write_twins():
        extraction = extraction_of(kind, model)
        inputs = spy_on_inputs(extraction)
        made = [each["x"] for each in extraction.extract_stretches(["x"], played(path), UP_TO_THE_PARTING)]
        parts = [part for each in inputs for part in (each if isinstance(each, tuple) else [each])]
        results.append(
            [*parts, *(rows for rows, _ in made), [str(record.times) + str(record.text) for _, record in made]]
        )
        assert [record.seconds for _, record in made] == [0, 3, 1.7, 0]
        rows, record = made[2]
        assert (len(rows) or record.text) and all(0 <= time < 1.71 for time in record.times or [])
    assert_same(*results)


def panning_video(name, seconds=12):
    """With B-frames, a key frame every two seconds, and sound whose decoder has a memory."""
    scene = np.random.default_rng(0).integers(256, size=(4, 30, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    codecs = {".webm": ("libvpx", "libopus"), ".avi": ("mpeg4", "libmp3lame")}
    picture_codec, sound_codec = codecs.get(Path(name).suffix, ("libx264", "aac"))
    options = {"g": "20", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
    with av.open(name, "w") as container:
        picture = container.add_stream(picture_codec, 10, options, width=32, height=32)
        track = container.add_stream(sound_codec, 24000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(seconds, 24000)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 24000, 0
        packets = [*track.encode(frame), *track.encode()]
        for index in range(10 * seconds):
            packets += picture.encode(av.VideoFrame.from_ndarray(scene[:, index : index + 32].copy(), "rgb24"))
        container.mux(sorted([*packets, *picture.encode()], key=lambda packet: packet.dts * packet.time_base))
    return Path(name)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.ts", "a.avi"])
@pytest.mark.parametrize("has_room", [True, False])
def test_the_order_of_stretches_changes_nothing(name, has_room, monkeypatch):
    if not has_room:
        monkeypatch.setattr(playback, "MOST_PICTURE_BYTES", 10000)
        monkeypatch.setattr(playback, "MOST_SOUND_BYTES", 2 * 4 * RATE)
    file = VideoFile(panning_video(name))
    stretches = [Stretch(max(0, end - 2.5), end, True) for end in (0.3, 2, 3.9, 4.1, 6.05, 11, 12)]
    expected = {}
    for stretch in stretches:
        expected[stretch] = np.stack(list(file.pictures(stretch.frame_times(5)))), read(Playback(file), stretch)[1]

    player = Playback(file)
    for stretch in stretches[::2]:
        VideoStretch(player, stretch).plan(Stretch(0, stretch.seconds, True).frame_times(5))
    for index in [*range(7), 5, 0, 6, 3, 2, 2, 4, 1]:
        assert_same(read(player, stretches[index]), expected[stretches[index]])
        if index == 3:
            player.pause()


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_stretches_that_overlap_are_decoded_once_and_encoded_once_in_full_batches(name, decoded):
    kinds = {"x": ("frames", "dinov2"), "y": ("differences", "dinov2"), "z": ("sound", "wav2vec2")}
    settings = {
        name: ExtractorSettings(kind=kind, model=tiny_encoder(model), size=32, batch_size=5)
        for name, (kind, model) in kinds.items()
    }
    extraction = Extraction(settings, torch.device("cpu"))
    sizes = []
    extraction.load("x").encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    stretches = [Stretch(max(0, end - 4), end, True) for end in range(1, 13)]
    player = played(panning_video(name))
    together = list(extraction.extract_stretches(list(kinds), player, stretches))
    assert max(decoded.values()) == 1 and sizes == [5, 5, 2]

    (alone,) = Extraction(settings, torch.device("cpu")).extract_stretches(list(kinds), player, stretches[6:7])
    for name, (rows, record) in alone.items():
        assert_allclose(together[6][name][0], rows, atol=1e-5)
        assert together[6][name][1] == record and record.times == [0.5, 1.5, 2.5, 3.5]


def test_a_seek_passes_over_the_pictures_before_a_stretch(decoded):
    read(played(panning_video("a.mp4")), Stretch(10.5, 12))
    assert sum(count for (_, kind, _), count in decoded.items() if kind == "video") <= 25


@pytest.mark.parametrize(("kind", "model"), [("differences", "dinov2"), ("sound", "whisper"), ("sound", "wav2vec2")])
def test_only_the_rows_that_resampling_keeps_are_made(kind, model):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 95 * 8000)).astype(np.float32)
    player = played(write_video("a.mov", times=np.arange(190) / 2, sound=sound, rate=8000))
    stretch = [Stretch(1, 94.5, True)]
    (whole,) = extraction_of(kind, model, seconds=3).extract_stretches(["x"], player, stretch)
    extraction = extraction_of(kind, model, seconds=3)
    inputs = spy_on_inputs(extraction)
    (few,) = extraction.extract_stretches(["x"], player, stretch, most_rows=3)
    kept = row_indices(31, 3)
    assert len(whole["x"][0]) == 31 and len(inputs) <= 3
    assert_allclose(few["x"][0], whole["x"][0][kept], atol=1e-5)
    assert few["x"][1].times == [whole["x"][1].times[row] for row in kept]


def test_features_note_where_their_video_has_moved(cli):
    write_video("in/a.mkv", sound=tone(1, 48000)[None])
    settings = [
        f"extract.appearance.model={tiny_encoder('dinov2')}",
        f"extract.transcript.model={tiny_whisper('w', None)}",
    ]
    arguments = ["--out", "out", "--streams", "appearance,transcript", *settings]
    cli("extract", "in", *arguments)
    rows = np.load("out/appearance/a.npz")["rows"]
    Path("in").rename("moved")
    cli("extract", "moved", *arguments)
    assert_array_equal(np.load("out/appearance/a.npz")["rows"], rows)
    for path in map(Path, ["out/appearance/a.npz", "out/transcript/a.json"]):
        assert recorded_video(path, read_record(path)) == Path("moved/a.mkv").resolve()
