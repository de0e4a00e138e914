"""Conversations about files that lack something: sound, pictures, or time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import avdialog
from avdialog import UserError
from avdialog.extract.decode import VideoFile
from tests.hearing_models import tiny_hearing_model, use_tiny_tower
from tests.helpers import read
from tests.inference.test_chat import TINY, filmed, filmed_once  # noqa: F401
from tests.media import tiny_whisper, tone, write_sound, write_video

pytestmark = pytest.mark.usefixtures("filmed")

SILENCE = np.zeros((1, 3 * 48000), np.float32)
SOUND = tone(3, 48000)[None]
DEAF = ["extract.transcript=null", "decode.max_length=4"]
NO_PICTURES = "song.wav is sound with no pictures, so any answer about what can be seen is a guess."


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".mov"])
def test_a_track_of_silence_is_no_sound_and_one_quiet_moment_is(suffix):
    dither = np.random.default_rng(0).choice([-1, 0, 1], SILENCE.shape).astype(np.float32) / 32768
    late_and_quiet = np.concatenate([SILENCE, SOUND[:, :4800] / 50], 1)
    for sound, is_heard in [(SILENCE, False), (dither, False), (late_and_quiet, True)]:
        assert VideoFile(write_video(f"a{suffix}", sound=sound)).has_sound() == is_heard


def test_every_model_says_once_that_a_muted_clip_has_no_sound(cli):
    cli("extract", write_video("muted.mp4", sound=SILENCE), *TINY)
    said = ["muted has no sound, so any answer about that is a guess."]
    assert avdialog.load_run("models/mixer").open("muted.mp4").warnings == said
    assert avdialog.load_run("models/mixer", features="data/features").open("muted").warnings == said
    assert avdialog.load_pretrained("llava", DEAF).open("muted.mp4").warnings == said
    assert cli("chat", "--video", "muted.mp4", "--question", "What can you hear?").err.count(said[0]) == 1
    assert len(avdialog.load_run("models/mixer").open(write_video("no_track.mp4")).warnings) == 1
    assert not avdialog.load_run("models/mixer").open(write_video("loud.mp4", sound=SOUND)).warnings


@pytest.mark.parametrize("suffix", [".wav", ".mp3", ".flac", ".ogg", ".m4a", ".aac", ".aiff"])
def test_a_sound_file_is_read_whole(suffix):
    path = write_sound(f"song{suffix}", SOUND)
    file = VideoFile(path, or_sound=True)
    samples = np.concatenate(list(file.sound(16000)))
    assert file.seconds == pytest.approx(3, abs=0.1) and len(samples) == pytest.approx(48000, abs=1600)
    assert samples.std() == pytest.approx(SOUND.std(), rel=0.1)
    with pytest.raises(UserError, match="has no pictures, only sound"):
        VideoFile(path)


def test_a_run_answers_a_sound_file_as_it_does_a_video_without_its_pictures():
    assistant = avdialog.load_run("models/mixer")
    chat = assistant.open(write_sound("song.wav", SOUND))
    blind = assistant.open(write_video("video.mov", sound=SOUND))
    seeing = blind._about.question

    def without_pictures(dialog):
        question = seeing(dialog)
        return replace(question, media=question.media.replaced(["appearance", "motion"], None))

    blind._about = blind._about._replace(question=without_pictures)
    assert chat.warnings == [NO_PICTURES] and chat.ask("What?") == blind.ask("What?")
    with pytest.raises(UserError, match=r"hush\.wav has no pictures and no sound"):
        assistant.open(write_sound("hush.wav", SILENCE))


def test_a_run_that_does_not_listen_says_so():
    deaf = avdialog.load_run("models/mixer", ["dataset.streams=[appearance, motion]"])
    assert "hears nothing" in deaf.open("new_clip.mp4").warnings[0]
    with pytest.raises(UserError, match="is sound with no pictures, and this model hears nothing"):
        deaf.open(write_sound("song.wav", SOUND))


def test_a_pretrained_model_takes_a_sound_file_if_it_gets_any_of_it(monkeypatch):
    song = write_sound("song.wav", SOUND)
    with pytest.raises(UserError, match="hears nothing"):
        avdialog.load_pretrained("llava", DEAF).open(song)
    with pytest.raises(UserError, match="no speech, and this model hears only speech"):
        avdialog.load_pretrained("llava", [f"extract.transcript.model={tiny_whisper('mute', None)}"]).open(song)

    use_tiny_tower(monkeypatch)
    hearing = avdialog.load_pretrained(str(tiny_hearing_model("gemma3n", Path("gemma").resolve())), DEAF)
    reading = avdialog.load_pretrained("llava", [f"extract.transcript.model={tiny_whisper('talks', 'hello')}", DEAF[1]])
    for assistant in (hearing, reading):
        chat = assistant.open(song)
        media = chat._about.whole
        assert chat.warnings[0] == NO_PICTURES and chat.ask("What?").text
        assert not media.frames(4) and (len(media.sound(16000)) == 48000 or "hello" in media.transcript())
    longer = write_sound("long.wav", tone(hearing.answerer.most_seconds + 1, 8000)[None], rate=8000)
    assert "does not hear the rest" in hearing.open(longer).warnings[-1]


def test_a_still_picture_has_no_time_span(cli):
    Path("data/videos/TE0000.mp4").unlink()
    for path in Path("data/features").glob("*/TE0000.*"):
        path.unlink()
    Image.new("RGB", (64, 48), "red").save("data/videos/TE0000.png")
    for still in ("data/videos/TE0000.png", write_video("one_frame.mp4", times=[0])):
        assert "attended" not in cli("chat", "--video", still, "--question", "What?").err

    cli("extract", "data/videos", *TINY)
    cli("evaluate", "--no-meteor", "--out", "out", "--picture", "TE0000")
    asked = read("out/details.json")["asked"]
    assert all((span is None) == (video == "TE0000") for video, _, _, span, *_ in asked)
    page = Path("out/report.html").read_text()
    assert "This is a still picture." in page and "0.0 s" not in page.partition("to-questions")[0]
