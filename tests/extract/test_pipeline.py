"""One decoding serves all streams, batches span videos, and the features are those of each video alone."""

import threading
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from avdialog import UserError
from avdialog.config.settings import ExtractorSettings
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction
from avdialog.extract.inputs import MOST_WAITING, running_ahead
from tests.media import tiny_encoder, tone
from tests.video_models import FAMILIES, tiny_video_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def moving_video(name, seconds, sound=True):
    """With B-frames, so that some frames can be skipped."""
    scene = np.random.default_rng(seconds).integers(256, size=(6, 60, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(name, "w") as container:
        picture = container.add_stream("libx264", 25, {"x264-params": "b-adapt=0:scenecut=0"}, width=64, height=48)
        if sound:
            track = container.add_stream("aac", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.float32(tone(seconds, 16000)).reshape(1, -1), "fltp", "mono")
            frame.sample_rate = 16000
            container.mux([*track.encode(frame), *track.encode()])
        for index in range(25 * seconds):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(scene[:, index : index + 64].copy(), "rgb24")))
        container.mux(picture.encode())
    return Path(name)


def extractors(**more):
    kinds = {"frames": "dinov2", "differences": "dinov2", "sound": "whisper"}
    settings = {
        kind: ExtractorSettings(kind=kind, model=tiny_encoder(model), size=32, batch_size=4, **more)
        for kind, model in kinds.items()
    }
    settings["raw"] = ExtractorSettings(kind="sound", model=tiny_encoder("wav2vec2"), seconds=0.7, **more)
    return settings


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_skipping_frames_changes_no_picture(name):
    video = VideoFile(moving_video(name, 4, sound=False))
    with av.open(name) as container:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    for times in (video.even_times(3), video.even_times(17), [0, 1, 3.96, 4]):
        for time, picture in zip(times, video.pictures(times), strict=True):
            shown = [pixels for start, pixels in frames if start - frames[0][0] <= time][-1]
            assert np.array_equal(picture, shown)


def test_batches_span_videos_which_are_decoded_once_and_a_broken_one_stops_no_other(monkeypatch):
    paths = [moving_video(f"{seconds}.mp4", seconds, sound=seconds != 2) for seconds in (3, 2, 5)]
    paths.insert(1, Path("broken.mp4"))
    paths[1].write_text("no video")
    extraction = Extraction(extractors(precision="float32"), CPU)
    names = list(extraction.settings)
    good = paths[:1] + paths[2:]
    alone = [{name: extraction.extract(name, VideoFile(path)) for name in names} for path in good]

    passes = []
    sizes = []
    for method in ("pictures", "sound"):
        read = getattr(VideoFile, method)
        monkeypatch.setattr(VideoFile, method, lambda *given, read=read: passes.append(1) or read(*given))
    extraction.load("frames").encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    together = list(extraction.extract_videos([(path, names) for path in paths], workers=2))
    assert isinstance(together.pop(1), UserError)
    assert sizes == [4, 4, 2] and len(passes) == 2 * len(good)
    for expected, made in zip(alone, together, strict=True):
        for name in names:
            assert_allclose(made[name][0], expected[name][0], atol=1e-5)
            assert made[name][1] == expected[name][1]


def test_half_precision_changes_only_rounding_and_no_origin():
    video = VideoFile(moving_video("a.mp4", 3))
    whole, half = (Extraction(extractors(precision=precision), CPU) for precision in ("float32", "bfloat16"))
    for name in whole.settings:
        rows, record = whole.extract(name, video)
        rounded, same_record = half.extract(name, video)
        assert same_record == record and rounded.dtype == np.float32
        assert 0 < np.linalg.norm(rounded - rows) < 0.1 * np.linalg.norm(rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_gives_each_video_of_a_batch_its_own_tokens(family):
    tiny_video_model(family)
    tower = ExtractorSettings(kind="tower", model=family, size=32, frames=2, precision="float32")
    extraction = Extraction({"video": tower}, CPU)
    paths = [moving_video(f"{seconds}.mp4", seconds, sound=False) for seconds in (1, 2)]
    for path, made in zip(paths, list(extraction.extract_videos([(path, ["video"]) for path in paths])), strict=True):
        assert_allclose(made["video"][0], extraction.extract("video", VideoFile(path))[0], atol=2e-3, rtol=2e-3)


def test_workers_run_only_so_far_ahead_and_end_with_their_reader():
    made = []
    is_full = threading.Event()

    def endless():
        while True:
            made.append(1)
            if len(made) > MOST_WAITING:
                is_full.set()
            yield 1

    threads = threading.active_count()
    with running_ahead([endless()], workers=1) as sources:
        next(next(sources))
        assert is_full.wait(60)
    assert len(made) <= MOST_WAITING + 3 and threading.active_count() == threads
