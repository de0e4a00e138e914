from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from avdialog import UserError
from avdialog.extract.decode import VideoFile
from avdialog.extract.sound import in_windows
from avdialog.files.videos import find_videos
from tests.media import CODECS, grey, tiny_encoder, tone, trim, write_video
from tests.mock_server import MockServer


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def greys(video, times):
    return [np.asarray(picture).mean() for picture in video.pictures(times)]


def samples(video):
    return np.concatenate(list(video.sound(16000)))


def hertz(sound):
    return np.abs(np.fft.rfft(sound)).argmax() * 16000 / len(sound)


def pitches(sound, times):
    return [hertz(sound[round(time * 16000) - 2000 :][:4000]) for time in times]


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


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])  # integer and float samples
@pytest.mark.parametrize(
    ("gains", "level"),
    [([1], 1), ([1, 1], 1), ([1] * 6, 1), ([1, 0], 0.5), ([1, -1], 1), ([1, -0.8], 0.9), ([1, -1, 0, 0, 1, -1], 0.707)],
)
def test_channels_neither_add_up_nor_cancel(suffix, gains, level):
    heard = samples(VideoFile(write_video(f"a{suffix}", sound=np.float32(gains)[:, None] * tone(3, 48000))))
    assert heard[:48000].std() == pytest.approx(level * tone(3, 16000).std(), rel=0.03)


def test_unrelated_channels_are_averaged():
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 48000)).astype(np.float32)
    assert samples(VideoFile(write_video("a.mkv", sound=sound, rate=16000))) == pytest.approx(sound.mean(0), abs=1e-4)


def test_channels_that_fall_into_opposite_phase_are_still_heard():
    sound = np.stack([tone(8, 16000)] * 2)
    sound[1, 32000:] *= -1
    heard = samples(VideoFile(write_video("a.mkv", sound=sound, rate=16000)))
    assert heard[:32000] == pytest.approx(sound[0, :32000], abs=1e-4)
    assert heard[-32000:] == pytest.approx(sound[0, -32000:], abs=1e-4)


def test_sound_that_starts_late_keeps_its_place():
    heard = samples(VideoFile(write_video("a.mkv", sound=tone(1, 48000)[None], sound_at=2)))
    assert np.flatnonzero(np.abs(heard) > 0.1)[0] / 16000 == pytest.approx(2, abs=0.11)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_variable_frame_rate_is_sampled_by_time(suffix):
    video = VideoFile(write_video(f"a{suffix}", times=[*np.arange(10) / 10, 1, 4, 4.8, 4.9]))
    assert greys(video, video.row_times(1)) == pytest.approx([20, 60, 60, 60, 180], abs=4)


def test_a_recording_that_states_no_length():
    assert VideoFile(write_video("a.webm", live="1")).seconds == pytest.approx(3, abs=0.11)


@pytest.mark.parametrize("x", [1, -1])
@pytest.mark.parametrize("y", [1, -1])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_display_matrix_is_applied(x, y, transposed):
    stored = np.kron([[0, 80], [160, 240]], np.ones((24, 32))).astype(np.uint8)
    matrix = (0, y, x, 0) if transposed else (x, 0, 0, y)  # (p, q) is shown at (ap + cq, bp + dq)
    (picture,) = VideoFile(write_video("a.mov", draw=lambda _: np.dstack([stored] * 3), matrix=matrix)).pictures([1])
    shown = (stored.T if transposed else stored)[::y, ::x]
    assert np.asarray(picture)[..., 1] == pytest.approx(shown, abs=12)


def pq(light):
    power = (light * 203 / 10000) ** 0.1593
    return ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438


def hlg(light):
    light = light * 203 / 1000
    scene = light * (light @ [0.2627, 0.678, 0.0593])[..., None] ** (1 / 1.2 - 1)
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.1788 * np.log(np.maximum(12 * scene, 1) - 0.2847) + 0.5599)


@pytest.mark.parametrize(("transfer", "encode"), [(16, pq), (18, hlg)])
@pytest.mark.slow
def test_hdr_has_the_colours_of_the_sdr_it_was_made_from(transfer, encode):
    colours = np.array([[[60, 60, 60], [220, 220, 220], [190, 110, 80], [80, 130, 180]]])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    signal = encode((colours / 255) ** 2.4 @ to_bt2020.T)  # white is at 203 nits
    stored = (255 * signal).round().astype(np.uint8).repeat(48, 0).repeat(16, 1)
    (picture,) = VideoFile(write_video("a.mp4", draw=lambda _: stored, transfer=transfer)).pictures([1])
    assert np.asarray(picture)[24, 8::16] == pytest.approx(colours[0], abs=12)


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
@pytest.mark.parametrize(("start", "seconds"), [(0, 2), (2, 3), (1, 2), (1.05, 1.93)])
def test_an_edit_list_trims_picture_and_sound(suffix, start, seconds):
    sound = np.concatenate([tone(1, 48000, 200 * second + 200) for second in range(5)])
    video = VideoFile(trim(write_video(f"a{suffix}", np.arange(50) / 10, sound=sound[None]), start, seconds))
    heard, kept = samples(video), np.arange(round(start), round(start + seconds))
    assert video.seconds == pytest.approx(seconds, abs=0.001)
    assert len(heard) == pytest.approx(seconds * 16000, abs=16 if suffix == ".mp4" else 342)  # PCM's packets stay whole
    assert greys(video, video.row_times(1)) == pytest.approx(20 + 40 * kept, abs=4)
    assert pitches(heard, video.row_times(1)) == pytest.approx(200 + 200 * kept, abs=5)


def joined(suffix, starts, sounds):
    """Recordings of two seconds, whose timestamps begin at `starts`, written one after another into one file."""
    parts = [
        write_video(
            f"part{suffix}",
            np.arange(20) / 10,
            lambda time, part=part: grey(time + 2 * part),
            tone(seconds, 48000, 300 * part + 300)[None] if seconds else None,
            output_ts_offset=str(start),
        ).read_bytes()
        for part, (start, seconds) in enumerate(zip(starts, sounds, strict=True))
    ]
    Path(f"a{suffix}").write_bytes(b"".join(parts))
    return VideoFile(Path(f"a{suffix}"))


WRAP = 2**33 / 90000  # an MPEG timestamp has 33 bits


@pytest.mark.parametrize("suffix", [".ts", ".mpg"])
@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 600, 30000), (900, 500, 501), (WRAP - 1, 50, WRAP - 1)])
@pytest.mark.parametrize("sounds", [(2, 2, 2), (1.2, 1.2, 2), (2, 0, 2), (0, 0, 0)])
def test_joined_recordings_play_one_after_another(suffix, starts, sounds):
    video, times = joined(suffix, starts, sounds), np.arange(6) + 0.6
    assert video.seconds == pytest.approx(6, abs=0.2)
    assert greys(video, times) == pytest.approx([20, 60, 100, 140, 180, 220], abs=4)
    assert list(video.pictures([4.6], skip_to=4)) == list(video.pictures([4.6]))
    if any(sounds):
        assert pitches(samples(video), times[::2]) == pytest.approx([300, 600 * bool(sounds[1]), 900], abs=5)


def test_sound_whose_timestamps_jump_alone_goes_on_with_the_picture():
    write_video("whole.ts", np.arange(60) / 10, sound=tone(6, 48000)[None])
    with av.open("whole.ts") as source, av.open("a.ts", "w", container_options={"max_interleave_delta": "1"}) as target:
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in filter(lambda packet: packet.size, source.demux()):
            if packet.stream.type == "audio" and packet.pts * packet.time_base > 3:
                packet.pts = packet.dts = packet.pts + 500 * 90000
            packet.stream = streams[packet.stream.index]
            target.mux_one(packet)
    video, whole = VideoFile(Path("a.ts")), VideoFile(Path("whole.ts"))
    assert video.seconds == pytest.approx(whole.seconds, abs=0.01) and np.array_equal(samples(video), samples(whole))


def test_a_long_still_under_sound_is_not_a_join():
    video = VideoFile(write_video("a.ts", [0, 0.1, 0.2, 0.3, 14, 14.1, 14.2], sound=tone(15, 8000)[None], rate=8000))
    assert video.seconds == pytest.approx(15, abs=0.3)
    assert greys(video, [13, 14.5]) == pytest.approx([20, 140], abs=4)


@pytest.mark.parametrize(
    ("delays", "seconds", "shown"),
    [
        ([0], 0.1, [20] * 4),
        ([1500], 1.5, [20] * 4),
        ([0] * 4, 0.4, [20, 60, 100, 140]),
        ([300, 600, 700], 1.6, [20, 60, 100, 100]),
    ],
)
def test_a_gif_shows_each_frame_for_its_delay(delays, seconds, shown):
    first, *rest = (Image.fromarray(grey(index)) for index in range(len(delays)))
    first.save("a.gif", save_all=True, append_images=rest, duration=delays if rest else delays[0], loop=0)
    video = VideoFile(Path("a.gif"))
    assert video.seconds == pytest.approx(seconds) and list(video.sound(16000)) == []
    assert greys(video, video.even_times(4)) == shown


def test_skipping_ahead_in_a_gif_keeps_what_earlier_frames_drew():
    frames = [Image.fromarray(np.tril(np.full((40, 40), 200, np.uint8), index - 20)) for index in range(40)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=500)
    (picture,) = VideoFile(Path("a.gif")).pictures([15.2], skip_to=15)
    assert np.array_equal(picture.convert("L"), frames[30])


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
        ("pointer.mp4", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        ("codec.mp4", content.replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzz"), "codec that FFmpeg cannot decode"),
        ("half.mp4", content[: len(content) // 2], "cut short"),
        ("list.mp4", b"ffconcat version 1.0\nfile whole.mp4\n", "not a video"),  # it must not open other files
    ]:
        Path(name).write_bytes(data)
        with pytest.raises(UserError, match=f"{name} .*{cause}"):
            VideoFile(Path(name))
    with pytest.raises(UserError, match="has no pictures"):
        VideoFile(write_video("sound.mp4", times=[], sound=tone(1, 48000)[None]))


def damage_sound(path, which=slice(None)):
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(audio=0) if packet.size]
    content = bytearray(path.read_bytes())
    for packet in packets[which]:
        content[packet.pos : packet.pos + packet.size] = (b"\xff" * 8 + bytes(range(256)) * 8)[: packet.size]
    path.write_bytes(content)


def rename_sound_codec(path):
    path.write_bytes(path.read_bytes().replace(b"mp4a", b"zzzz", 1).replace(b"esds", b"zzzz", 1))


@pytest.mark.parametrize("spoil", [damage_sound, rename_sound_codec])
@pytest.mark.parametrize(("tracks", "outcome"), [(1, "it is read with no sound"), (2, "another is used")])
def test_sound_that_cannot_be_decoded_is_left_out_with_a_warning(spoil, tracks, outcome, caplog):
    path = write_video("a.mp4", sound=[tone(3, 48000, pitch)[None] for pitch in (440, 880)[:tracks]])
    spoil(path)
    video = VideoFile(path)
    assert greys(video, video.row_times(1)) == pytest.approx([20, 60, 100], abs=4)
    if tracks == 1:
        assert list(video.sound(16000)) == []
    else:
        assert hertz(samples(video)) == pytest.approx(880, abs=2)
    assert caplog.messages == [f"a.mp4: its sound track cannot be decoded, so {outcome}."]


def test_sound_that_cannot_be_decoded_is_never_extracted_or_scored_as_silence(cli):
    rename_sound_codec(write_video("a.mp4", sound=tone(3, 48000)[None]))
    ears = f"extract.sound.model={tiny_encoder('whisper')}", "streams.sound.width=16"
    assert "cannot be decoded" in cli.refuses("extract", "a.mp4", "--model", "mixer_clips", "--streams", "sound", *ears)
    assert not list(Path().rglob("*.npz"))
    Path("test.json").write_text('[{"video": "a", "question": "what?", "answer": "a tone"}]')
    with MockServer() as server:
        served = "evaluate", "--pretrained", "m", "--url", server.url, "--videos", ".", "--no-meteor"
        table = "dataset.reader=table", "dataset.test=test.json"
        assert "cannot be decoded" in cli.refuses(*served, *table)
        cli(*served, *table, "pretrained.sound=none")


@pytest.mark.parametrize("packets", [slice(50, 51), slice(70, 120)])
def test_damaged_packets_of_sound_leave_a_gap(packets, caplog):
    path = write_video("a.mp4", sound=tone(3, 48000)[None])
    damage_sound(path, packets)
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


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "tif"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_a_still_picture_is_one_frame_turned_as_a_viewer_shows_it(tmp_path, suffix, mode):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # turned clockwise
    picture = Image.fromarray(pixels).convert("RGB" if suffix == "jpg" and mode != "L" else mode)
    picture.save(path := tmp_path / f"scene %d.{suffix}", exif=exif)
    video = VideoFile(path)
    (shown,) = video.pictures(video.row_times(1))
    expected = pixels if suffix == "bmp" else np.rot90(pixels, -1)  # a BMP holds no orientation
    assert np.abs(np.asarray(shown, float) - expected).mean() < 3 and not list(video.sound(16000))


def test_a_folder_gives_its_pictures_only_if_it_has_no_videos(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert find_videos([tmp_path]) == {"a": tmp_path / "a.png"}
    write_video(tmp_path / "a.mp4")
    assert find_videos([tmp_path]) == {"a": tmp_path / "a.mp4"}
