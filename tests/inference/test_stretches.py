"""A pretrained or served model is given a question's stretch of the video's file, and nothing after it."""

import base64
import io
import json
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image

import avdialog
from avdialog import Dialog, Turn, load_settings
from avdialog.inference.loaders import FileLoader
from avdialog.tasks import get_task
from tests.hearing_models import tiny_hearing_model, use_tiny_tower
from tests.helpers import read
from tests.media import tiny_llava, tiny_whisper, tone, write_sound, write_video
from tests.mock_server import parts_of
from tests.twin_videos import PARTING, noise, write_lossless, write_twins
from tests.video_models import tiny_video_model

RATE = 16000
TABLE = ["dataset.reader=table", "dataset.test=test.jsonl"]
QUICK = ["decode.max_length=2", "extract.transcript=null"]
UP_TO_THE_PARTING = [{"time": 0}, {"time": PARTING}, {"start": 1, "end": PARTING}, {"time": PARTING, "end": 5}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(*rows):
    rows = [{"question": f"What is number {number}?", "answer": "a"} | row for number, row in enumerate(rows)]
    Path("test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def evaluate(cli, server, *overrides):
    where = ["--url", server.url, "--videos", "videos", "--out", "out", "--no-meteor", "--no-report"]
    return cli("evaluate", "--pretrained", "mock", *where, *TABLE, *overrides)


def questions_of(*overrides):
    settings = load_settings("pretrained", [*TABLE, *overrides])
    return FileLoader(settings, Path("videos"), can_hear=True).split(get_task(settings.dataset, "test")).questions


def ask(assistant, video, **times):
    dialog = Dialog("v", (Turn("What is it?", **times),))
    assistant.answerer.answer([assistant.answerer.loader.open(video, dialog).question(dialog)])


def inputs_of(assistant, video, **times):
    """Every tensor that any part of the model, of its tower or of its transcriber is given."""
    tensors = []

    def keep(module, inputs):
        tensors.extend(each.clone() for each in inputs if isinstance(each, torch.Tensor))

    with torch.nn.modules.module.register_module_forward_pre_hook(keep):
        ask(assistant, video, **times)
    assert tensors
    return tensors


def are_equal(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


def test_a_server_is_sent_nothing_after_a_questions_time(server):
    assistant = avdialog.load_pretrained("mock", ["pretrained.fps=2"], url=server.url)
    twins = write_twins()
    for times in [*UP_TO_THE_PARTING, {"time": PARTING + 0.05}]:
        for video in twins:
            ask(assistant, video, **times)
        assert (server.requests[-2] == server.requests[-1]) == (times in UP_TO_THE_PARTING)


def local_model(kind, monkeypatch):
    if kind == "llava":
        monkeypatch.setattr("avdialog.extract.sound.WINDOW_TOKENS", 2)
        return [tiny_llava(), ["decode.max_length=2", f"extract.transcript.model={tiny_whisper('talks', 'hello')}"]]
    if kind in ("gemma3n", "qwen2_5_omni", "qwen3_omni"):
        if kind != "gemma3n":
            pytest.importorskip("torchvision")
        use_tiny_tower(monkeypatch)
        return [str(tiny_hearing_model(kind, Path(kind).absolute())), QUICK]
    _, tower, _ = tiny_video_model(kind)
    return [kind, [*QUICK, tower, "extract.video.kind=tower"]]


@pytest.mark.parametrize(
    "kind",
    [
        "llava",
        "gemma3n",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen2_5_omni", "qwen3_omni")),
        "smolvlm",
        "qwen2_5_vl",
        "qwen3_vl",
    ],
)
def test_a_local_model_is_given_nothing_after_a_questions_time(kind, monkeypatch):
    model = local_model(kind, monkeypatch)
    assistants = [avdialog.load_pretrained(*model) for _ in range(2)]  # so that neither has the other's caches
    twins = write_twins()
    for times in [*UP_TO_THE_PARTING[:3], {"time": PARTING + 0.05}]:
        short, long = (inputs_of(assistant, video, **times) for assistant, video in zip(assistants, twins, strict=True))
        assert are_equal(short, long) == (times in UP_TO_THE_PARTING)


def test_a_model_is_told_which_seconds_it_has(cli, server):
    write_video("videos/a.mp4", times=[0, 99.9])
    write_table(*({"video": "a"} | times for times in ({"time": "1:30"}, {"start": 5, "end": 7.5}, {})))
    evaluate(cli, server, "input.window=20", "pretrained.requests=1")
    texts = {"0": "from 1:10 to 1:30, which is now.\n", "1": "from 0:05 to 0:07.5.\n"}
    for request in server.requests:
        (text,) = parts_of(request, "text")
        number = text.partition("number ")[2][0]
        assert f"This is the video {texts[number]}" in text if number in texts else "This is the video" not in text
    assert len(server.requests) == 3


def test_a_rate_gives_the_frames_up_to_their_cap():
    frames, sound = noise(6, seed=0)
    write_lossless("videos/a.mkv", frames, sound)
    write_table(*({"video": "a"} | times for times in ({"time": 2}, {"time": 5}, {"start": 1, "end": 3}, {})))
    shown = [question.media.frames(4) for question in questions_of("pretrained.fps=1", "input.window=4")]
    for ours, numbers in zip(shown, [[9, 19], [19, 29, 39, 49], [15, 25], [7, 22, 37, 52]], strict=True):
        assert_array_equal(ours, frames[numbers])


def test_a_backbone_takes_the_rate_too():
    tiny_video_model("qwen2_vl")
    assistant = avdialog.load_pretrained("qwen2_vl", [*QUICK, "pretrained.frames=6", "pretrained.fps=2"])
    opened = assistant.answerer.loader.open(write_video("a.mp4"), Dialog("a", ()))
    (early,) = opened.question(Dialog("a", (Turn("What?", time=1),))).media.streams()
    assert 3 * len(early) == len(opened.whole.streams()[0])


def test_a_picture_with_a_sound_file_lasts_as_long_as_that(cli, server):
    Path("videos").mkdir()
    Image.new("RGB", (32, 32), "red").save("videos/p.png")
    write_sound("videos/s.wav", np.concatenate([tone(100, 8000, 300), tone(100, 8000, 900)])[None], rate=8000)
    write_table({"image": "p.png", "audio": "s.wav", "start": 100, "end": 190})
    evaluate(cli, server)
    (request,) = server.requests
    with wave.open(io.BytesIO(base64.b64decode(parts_of(request, "input_audio")[0]["data"]))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    assert len(samples) == 90 * RATE and np.abs(np.fft.rfft(samples[:RATE])).argmax() == 900
    assert len(parts_of(request, "image_url")) == 4 and "sparse" not in read("out/scores.json")["signature"]


def test_a_time_far_past_the_end_is_refused_before_the_model_is_asked(cli, server):
    write_video("videos/a.mp4")
    write_table({"video": "a", "time": 4}, {"video": "a", "time": "2:00"})
    assert "2:00, lies far past" in evaluate(cli.refuses, server) and not server.keys


def test_too_few_frames_are_warned_of_and_marked(cli, server):
    video = write_video("videos/a.mp4", times=[0, 599.9])
    write_table({"video": "a"}, {"video": "a", "time": 300}, {"video": "a", "time": 30})
    assert "For 2 of the 3 questions" in evaluate(cli, server, "pretrained.frames=2").err
    assert "sparse-frames:2" in read("out/scores.json")["signature"]
    chat = avdialog.load_pretrained("mock", ["pretrained.frames=2"], url=server.url).open(video)
    assert any("sees only 2 frames of 10:00 minutes" in warning for warning in chat.warnings)


def test_a_hearing_models_limits_go_by_the_stretch_and_it_hears_the_present(monkeypatch):
    assistant = avdialog.load_pretrained(*local_model("gemma3n", monkeypatch))
    answerer = assistant.answerer
    answerer.most_seconds = 30
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 50 * RATE)).astype(np.float32)
    video = write_video("videos/a.mkv", sound=sound, rate=RATE)
    write_table(*({"video": "a", "time": time} for time in (20, 40, 40, 50)))
    answerer.loader.videos = Path("videos")
    asked = answerer.loader.split(get_task(load_settings("pretrained", TABLE).dataset, "test"))
    assert answerer.caveats(asked) == ["sound-cut-at-30s:2"]
    assert [bool(answerer.limits(question.media)) for question in asked.questions] == [False, True, True, True]
    inputs_of(assistant, video, time=45)  # which leaves the frames' encoding, for both that follow
    assert are_equal(inputs_of(assistant, video, time=45), inputs_of(assistant, video, time=45, start=15))


def test_another_video_gives_the_same_seconds_or_as_many_as_it_has():
    (frames, sound), (other_frames, other_sound) = noise(8, seed=0), noise(3, seed=1)
    write_lossless("videos/a.mkv", frames, sound)
    write_lossless("videos/b.mkv", other_frames, other_sound)
    times = [{"time": 2}, {"time": 7}, {"start": 2, "time": 8}]
    write_table(*({"video": "a"} | each for each in times), {"video": "b", "time": 1})
    *own, other = (question.media for question in questions_of("input.window=2"))
    for media, numbers in zip(own, [[9, 19], [19, 29], [29, 29]], strict=True):
        swapped = media.replaced(["picture", "sound"], other)
        assert_array_equal(swapped.frames(2), other_frames[numbers])
        assert swapped.stretch() == media.stretch() and len(swapped.sound(RATE)) == len(media.sound(RATE))
        assert not np.array_equal(swapped.sound(RATE), media.sound(RATE))
        blind = media.replaced(["picture"], None)
        assert not blind.frames(2) and np.array_equal(blind.sound(RATE), media.sound(RATE))


def write_two_videos():
    for name, seconds in (("a", 12), ("b", 5)):
        write_video(
            f"videos/{name}.mp4", times=np.arange(10 * seconds) / 10, sound=tone(seconds, RATE)[None], rate=RATE
        )


def test_a_video_is_decoded_once_for_all_its_questions_and_once_for_each_blind_test(cli, server, decoded):
    write_two_videos()
    write_table(*({"video": "a", "time": time} for time in (9, 3, 12, 4, 7, 8)), {"video": "b", "time": 5})
    evaluate(cli, server, "input.window=4")
    assert len(server.requests) == 7 and max(decoded.values()) == 1

    *own, other = (question.media for question in questions_of("input.window=4"))
    swapped = [media.replaced(["picture", "sound"], other) for media in own]
    decoded.clear()
    for media in sorted(swapped, key=lambda media: media.stretch().end):
        assert len(media.frames(4)) == 4 and media.sound(RATE).any()
    assert max(decoded.values()) == 1


def test_dialogs_that_take_turns_get_what_they_would_alone():
    write_two_videos()
    write_table(*({"video": video, "time": time} for time in (2, 5, 3, 4.5) for video in "ab"))
    in_turns = [(question.media.frames(4), question.media.sound(RATE)) for question in questions_of("input.window=2")]
    for index, (frames, sound) in enumerate(in_turns):
        alone = questions_of("input.window=2")[index].media
        assert frames == alone.frames(4) and np.array_equal(sound, alone.sound(RATE))
