"""A video backbone's prompt for a stretch states the whole video's times, and has the frames that a rate gives."""

import re

import numpy as np
import pytest
import torch

from avdialog import Dialog, Turn, UserError
from avdialog.data.extracted import Origin, check_towers
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import make_question
from avdialog.dialog.time import Stretch
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction
from tests.helpers import spec_of
from tests.media import write_video
from tests.video_models import FAMILIES, tiny_video_model

TOKENS_OF_A_MOMENT = 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec_with(family, *overrides, frames=4):
    return spec_of(*tiny_video_model(family, frames), "streams.sound=null", *overrides, preset="smolvlm")


def example_of(spec, stretch, moments, rows=None):
    if rows is None:
        rows = np.zeros((moments * TOKENS_OF_A_MOMENT, spec.settings.streams["video"].width), np.float32)
    question = make_question(Dialog("v", (Turn("What is it?"),)), StreamMedia({"video": rows}, stretch))
    return spec.layout.example(question)


def text_of(spec, example):
    return spec.vocabulary.tokenizer.decode(example.ids)


def test_stated_times_are_the_whole_videos_and_none_lies_after_the_stretch():
    spec = spec_with("smolvlm")
    text = text_of(spec, example_of(spec, Stretch(60, 100, ends_now=True), moments=4))
    assert re.findall(r"\d+:\d\d(?::\d\d)?", text) == ["0:01:40", "01:09", "01:19", "01:29", "01:39"]
    spec = spec_with("qwen3_vl")
    assert re.findall(r"<([\d.]+) seconds>", text_of(spec, example_of(spec, Stretch(60, 100), 2))) == ["70.0", "90.0"]


def test_positions_in_time_go_by_the_stretchs_length():
    spec = spec_with("qwen2_5_vl")
    late, early, long = (example_of(spec, Stretch(*ends), 2).rotary for ends in ((60, 70), (0, 10), (0, 70)))
    assert np.array_equal(late, early) and long[0].max() > early[0].max()


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_rate_a_video_is_read_as_with_that_count(family):
    paths = {1: write_video("1.mp4", times=[0]), 3: write_video("3.mp4"), 4: write_video("9.mp4", times=[0, 8.9])}
    by_rate = spec_with(family, "extract.video.fps=1", "extract.video.precision=float32")
    extraction = Extraction(by_rate.settings.extractors, torch.device("cpu"))
    all_made = list(extraction.extract_videos([(path, ["video"]) for path in paths.values()]))  # in one batch
    for (count, path), made in zip(paths.items(), all_made, strict=True):
        by_count = spec_with(family, "extract.video.precision=float32", frames=count)
        expected, _ = Extraction(by_count.settings.extractors, torch.device("cpu")).extract("video", VideoFile(path))
        rows, record = made["video"]
        np.testing.assert_allclose(rows, expected, atol=2e-3)
        ours, theirs = (example_of(spec, Stretch(0, record.seconds), 0, rows) for spec in (by_rate, by_count))
        assert ours.ids == theirs.ids and np.array_equal(ours.rotary, theirs.rotary)


def test_a_rate_is_part_of_the_origin_only_where_there_is_one():
    spec = spec_with("smolvlm", "extract.video.fps=2")
    origin = Extraction(spec.settings.extractors, torch.device("cpu")).origin("video")
    check_towers({"video": origin}, spec.settings)
    without = Origin(**origin.as_json() | {"fps": None})
    assert origin.without_place()["fps"] == 2 and "fps" not in without.without_place() | without.as_json()
    with pytest.raises(UserError, match=r"settings ask for .*fps = 2"):
        check_towers({"video": without}, spec.settings)


def test_the_span_head_is_told_each_examples_number_of_moments():
    spec = spec_of(
        *tiny_video_model("qwen2_vl", frames=8), "extract.video.fps=1", "streams.sound=null", preset="smolvlm"
    )
    examples = [example_of(spec, Stretch(0, seconds), moments) for seconds, moments in ((3, 2), (60, 4))]
    assert spec.layout.collate(examples).moments == ({0: 2}, {0: 4})
