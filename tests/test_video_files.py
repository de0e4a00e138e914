from pathlib import Path

import av
import numpy as np
import pytest

from avdialog import UserError
from avdialog.extract.sound import in_windows
from avdialog.extract.video import VideoFile
from avdialog.files.videos import find_videos
from tests.media import CODECS, tone, write_video


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def greys(video, times):
    return [np.asarray(picture).mean() for picture in video.pictures(times)]


def samples(video):
    return np.concatenate(list(video.sound(16000)))


def hertz(sound):
    return np.abs(np.fft.rfft(sound)).argmax() * 16000 / len(sound)


@pytest.mark.parametrize("suffix", CODECS)
def test_every_container_gives_the_same_pictures_and_sound(suffix):
    video = VideoFile(write_video(f"a b:é{suffix.upper()}", sound=tone(3, 48000)[None]))
    assert video.seconds == pytest.approx(3, abs=0.25)
    assert greys(video, video.row_times(1)) == pytest.approx([20, 60, 100], abs=4)
    assert len(samples(video)) == pytest.approx(48000, abs=4000) and hertz(samples(video)) == pytest.approx(440, abs=2)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (96000, 6)])
def test_any_rate_and_channels_become_one_channel(rate, channels):
    sound = np.zeros((channels, 3 * rate), np.float32)
    sound[min(1, channels - 1)] = tone(3, rate)  # not in the first channel
    heard = samples(VideoFile(write_video("a.mkv", sound=sound, rate=rate)))
    assert len(heard) == pytest.approx(48000, abs=50) and hertz(heard) == pytest.approx(440, abs=1)


def test_sound_that_starts_late_keeps_its_place():
    heard = samples(VideoFile(write_video("a.mkv", sound=tone(1, 48000)[None], sound_at=2)))
    assert np.flatnonzero(np.abs(heard) > 0.1)[0] / 16000 == pytest.approx(2, abs=0.11)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_variable_frame_rate_is_sampled_by_time(suffix):
    video = VideoFile(write_video(f"a{suffix}", times=[*np.arange(10) / 10, 1, 4, 4.8, 4.9]))
    assert greys(video, video.row_times(1)) == pytest.approx([20, 60, 60, 60, 180], abs=4)


def test_a_recording_that_states_no_length():
    assert VideoFile(write_video("a.webm", live="1")).seconds == pytest.approx(3, abs=0.11)


@pytest.mark.parametrize(("rotation", "size", "corner"), [(-90, (48, 64), (0, -1)), (180, (64, 48), (-1, -1))])
def test_a_phones_video_is_turned_upright(rotation, size, corner):
    marked = np.zeros((48, 64, 3), np.uint8)
    marked[:16, :16] = 255
    (picture,) = VideoFile(write_video("a.mov", draw=lambda _: marked, rotation=rotation)).pictures([1])
    assert picture.size == size and np.asarray(picture)[corner].min() > 200


def test_wide_pixels_are_made_square():
    assert next(VideoFile(write_video("a.mp4", aspect=2)).pictures([0])).size == (128, 48)


def test_one_frame_is_one_row():
    video = VideoFile(write_video("a.mp4", times=[0]))
    assert greys(video, video.row_times(1)) == pytest.approx([20], abs=4) and list(video.sound(16000)) == []


def test_what_is_not_a_whole_video_is_refused_by_name():
    noise = np.random.default_rng(0).integers(0, 255, (100, 48, 64, 3), np.uint8)
    whole = write_video("whole.mp4", np.arange(100) / 10, lambda t: noise[round(t * 10)], movflags="faststart")
    content = whole.read_bytes()
    for name, data, cause in [
        ("empty.mp4", b"", "is empty"),
        ("text.mp4", b"hello" * 100, "not a video"),
        ("half.mp4", content[: len(content) // 2], "cut short"),
        ("list.mp4", b"ffconcat version 1.0\nfile whole.mp4\n", "not a video"),  # it must not open other files
    ]:
        Path(name).write_bytes(data)
        with pytest.raises(UserError, match=f"{name} .*{cause}"):
            VideoFile(Path(name))
    with pytest.raises(UserError, match="has no pictures"):
        VideoFile(write_video("sound.mp4", times=[], sound=tone(1, 48000)[None]))


def test_a_damaged_packet_of_sound_leaves_a_gap(caplog):
    path = write_video("a.mp4", sound=tone(3, 48000)[None])
    with av.open(str(path)) as container:
        packet = list(container.demux(audio=0))[50]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + 40] = b"\xff" * 8 + bytes(range(32))
    path.write_bytes(content)
    heard = samples(VideoFile(path))
    assert "some of its audio is damaged" in caplog.text and len(heard) == pytest.approx(48000, abs=1700)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_skipping_ahead_shows_the_same_picture(suffix):
    video = VideoFile(write_video(f"a{suffix}", times=np.arange(600) / 10))
    assert list(video.pictures([43.5], skip_to=42)) == list(video.pictures([43.5]))


def test_videos_are_found_at_any_depth_and_names_must_differ():
    for name in ("in/a.MP4", "in/deep/b.v2.webm", "in/._a.mp4", "in/notes.txt", "other/a.avi"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert list(find_videos([Path("in"), Path("in/a.MP4").resolve()])) == ["a", "b.v2"]
    Path("in/deep/loop").symlink_to("..")
    assert list(find_videos([Path("in/deep")])) == ["b.v2", "a"]
    with pytest.raises(UserError, match="have one name"):
        find_videos([Path("in"), Path("other")])


def test_windows_lose_no_sample_and_end_in_a_pause():
    sound = np.ones(2500, np.float32)
    sound[880:920] = 0
    windows = list(in_windows(np.array_split(sound, 7), 1000, pause=20))
    assert np.array_equal(np.concatenate(windows), sound) and 880 < len(windows[0]) < 920
    assert [len(window) for window in in_windows([sound], 1000)] == [1000, 1000, 500]
