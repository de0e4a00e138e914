"""A video file's pictures and sound as a player shows them, read a little at a time. A still picture is one frame."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from avdialog.data.arrays import row_indices
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError, import_extra
from avdialog.extract.cursor import PictureCursor
from avdialog.extract.player import (
    GAP_SECONDS,
    Downmix,
    close_jumps,
    edit_list_ends,
    packets,
    scan_segments,
    seconds_of,
)
from avdialog.files.text import refuse_lfs_pointer
from avdialog.files.videos import is_picture, video_id

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

MAX_SECONDS = 24 * 3600
DEFAULT_FRAME_RATE = 25  # FFmpeg's, for a file that states none
SILENCE = 1e-3  # the peak amplitude up to which sound is silent: a muted track may hold a codec's faint noise
SOUND_EARLY_SECONDS = 0.005  # causal sound is given at most so much before its time, as timestamps are rounded

# No playlists, which would make the decoder open other files and addresses.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif"
_SOUND_FORMATS = "wav,w64,aiff,caf,au,flac,wv,ape,tta,mp3,aac,ac3,eac3,amr"
_SKIPPABLE = ("h264",)  # the codecs whose decoders can skip a frame without touching any other


def import_av() -> ModuleType:
    return import_extra("av", "video", "Reading and writing videos")


class Video(ABC):
    """What an extractor reads: a whole file, or one stretch of it, whose seconds then count from its own start."""

    path: Path
    seconds: float
    has_pictures: bool
    ends_now = False  # whether a question is asked at its end
    most_rows: int | None = None  # that a model reads of a stream, if no others are to be made

    @abstractmethod
    def pictures(self, times: Iterable[float]) -> Iterator["Image"]:
        """What a player shows at each of `times`, which are in order."""

    @abstractmethod
    def sound(self, rate: int) -> Iterator[np.ndarray]:
        """Mono samples from the start, in short pieces, with silence in any gap. No pieces if there is no sound."""

    def file_id(self) -> str:
        return video_id(self.path)

    def frame_times(self, most: int, fps: float | None = None) -> np.ndarray:
        """The times of the few frames that stand for all of it."""
        return Stretch(0, self.seconds, self.ends_now).frame_times(most, fps)

    def even_times(self, count: int) -> np.ndarray:
        """The middles of `count` equal parts, which cover the video."""
        return (np.arange(count) + 0.5) / count * self.seconds

    def row_count(self, step: float) -> int:
        """How many equal parts of about `step` seconds cover the video."""
        return max(1, round(self.seconds / step))

    def kept_rows(self, count: int) -> np.ndarray:
        """The numbers of those among so many rows that are to be made."""
        return row_indices(count, min(count, self.most_rows or count))

    def row_times(self, step: float) -> np.ndarray:
        """The middles of the parts of about `step` seconds whose rows are to be made."""
        count = self.row_count(step)
        return self.even_times(count)[self.kept_rows(count)]


class VideoFile(Video):
    """A video, a still picture, or with `or_sound`, sound alone. A file that cannot be read is refused when opened."""

    def __init__(self, path: Path, or_sound: bool = False) -> None:
        self.path = path
        self.reader = _StillReader(path) if is_picture(path.name) else VideoReader(path)
        self.seconds = self.reader.seconds
        self.has_pictures = self.reader.has_pictures
        if not or_sound:
            self.check_pictures()

    def pictures(self, times: Iterable[float], skip_to: float = 0) -> Iterator["Image"]:
        """`skip_to` seeks first: quick, but in some formats inexact."""
        return self.reader.pictures(times, skip_to)

    def sound(self, rate: int, is_causal: bool = False) -> Iterator[np.ndarray]:
        """Sound that `is_causal` may be cut anywhere: no sample tells of more than a few milliseconds after it."""
        return self.reader.sound(rate, is_causal)

    def check_pictures(self) -> None:
        if not self.has_pictures:
            raise UserError(f"{self.path} has no pictures, only sound.")

    def check_sound(self) -> None:
        """Refuse a video whose sound cannot be decoded, where nobody would be there to learn that it is no silence."""
        if isinstance(self.reader, VideoReader) and self.reader.has_only_unreadable_sound():
            raise UserError(
                f"{self.path}: its sound cannot be decoded. Convert the file, or to take it as silent, remove the "
                "track, as `ffmpeg -i IN -an -c copy OUT` does."
            )

    def has_sound(self) -> bool:
        """Whether anything can be heard. A muted video often keeps a track, of silence."""
        return not all(map(is_silent, self.sound(rate=16000)))


def is_silent(samples: np.ndarray) -> bool:
    return bool(np.abs(samples).max(initial=0) <= SILENCE)


class _StillReader:
    """A still picture, read by Pillow, as a video of one frame with no sound."""

    seconds = 1 / DEFAULT_FRAME_RATE
    has_pictures = True

    def __init__(self, path: Path) -> None:
        from avdialog.extract.still import read_picture

        self._picture = read_picture(path)

    def pictures(self, times: Iterable[float], skip_to: float) -> Iterator["Image"]:
        for _ in times:
            yield self._picture

    def sound(self, rate: int, is_causal: bool) -> Iterator[np.ndarray]:
        return iter([])


class TimedFrame(NamedTuple):
    """A decoded frame, and the second from which it is shown."""

    time: float
    frame: Any


class VideoReader:
    """A video or a sound file, read by FFmpeg. Each pass over it opens the file anew."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.av = import_av()
        with self.open() as container:
            video_stream = self._video_stream(container)
            self._start = (container.start_time or 0) / self.av.time_base
            frame_rate = video_stream and (video_stream.guessed_rate or video_stream.average_rate)
            self._frame_seconds = 1 / float(frame_rate or DEFAULT_FRAME_RATE)

            segments = scan_segments(container, self._start, self._frame_seconds)
            played_streams = {stream.index for stream in (video_stream, *container.streams.audio) if stream}
            played = [segment for segment in segments if segment.stream in played_streams]
            close_jumps(played)
            self._shifts = {(segment.stream, segment.first_packet): segment.shift for segment in played}
            self._is_joined = any(segment.shift for segment in played)
            # Only in these are a packet's timestamps surely those of the frame that it holds.
            self._frame_starts = None  # if frames can be skipped
            self._key_starts = np.empty(0)  # of the frames that a seek finds exactly
            if video_stream and container.format.name.startswith(("mov", "matroska")):
                of_pictures = [segment for segment in played if segment.stream == video_stream.index]
                self._key_starts = np.sort(np.concatenate([[], *(segment.key_starts for segment in of_pictures)]))
                if video_stream.codec_context.name in _SKIPPABLE:
                    self._frame_starts = np.sort(np.concatenate([[], *(segment.starts for segment in of_pictures)]))

            self._edit_list_ends = edit_list_ends(container, played, self._start)
            self._stream_ends = {segment.stream: segment.end for segment in played} | self._edit_list_ends
            self.seconds = max(self._stream_ends.values(), default=0)
            if self.seconds <= 0:
                raise UserError(f"{path} has no pictures and no sound.")
            self.has_pictures = video_stream is not None and video_stream.index in self._stream_ends
            self._check_length(container, last_end=max(segment.end for segment in segments))

    def pictures(self, times: Iterable[float], skip_to: float) -> Iterator["Image"]:
        times = list(times)
        with closing(PictureCursor(self, seeks=False)) as cursor, self.naming_faults():
            cursor.expect(times)
            if skip_to and not self._is_joined:  # after a join, one timestamp may occur in several places
                cursor.go_to(self.seconds, seek=skip_to)
            for time in times:
                yield cursor.shown_at(time).picture

    @property
    def can_seek(self) -> bool:
        return len(self._key_starts) > 0

    def key_frame_before(self, time: float) -> float | None:
        """The start of the last frame up to `time` that a seek finds exactly, if there is one."""
        count = np.searchsorted(self._key_starts, time, side="right")
        return float(self._key_starts[count - 1]) if count else None

    def starts_of_shown(self, times: list[float]) -> set[float]:
        """When the frames start that are shown at these times. Empty if no frame is ever skipped."""
        if self._frame_starts is None:
            return set()
        shown = np.searchsorted(self._frame_starts, times, side="right") - 1
        # The one before each too: it may be its first field, or have to stand in for it.
        needed = np.concatenate([shown, shown - 1]).clip(0)
        return set(self._frame_starts[needed].tolist())

    def sound(self, rate: int, is_causal: bool) -> Iterator[np.ndarray]:
        track = self._sound_track
        if track is None:
            return
        most_samples = round(self._edit_list_ends.get(track, MAX_SECONDS) * rate)
        position = 0  # in samples
        shortest_gap = SOUND_EARLY_SECONDS if is_causal else GAP_SECONDS
        with self.open() as container:
            frames = self._decode(container, container.streams[track])
            # A resampler takes one format, and a recording may change its format midway.
            for (channels, *_), same_format in itertools.groupby(frames, _sound_format):
                downmix = Downmix(channels, rate, is_causal)
                for frame in itertools.chain(same_format, [None]):  # None flushes the resampler
                    for silence in self._silence_before(frame, position, rate, shortest_gap):
                        position += len(silence)
                        yield silence
                    for piece in downmix(frame):
                        if position < most_samples:
                            yield piece[: most_samples - position]
                        position += len(piece)

    def _silence_before(self, frame: Any, position: int, rate: int, seconds: float) -> Iterator[np.ndarray]:
        """Pieces of so many `seconds` of silence, for the gap from the sample at `position` to the frame."""
        if frame is None or frame.time is None:
            return
        frame_start = min(frame.time - self._start, self.seconds) * rate
        piece_samples = seconds * rate
        for _ in range(int((frame_start - position) / piece_samples)):
            yield np.zeros(round(piece_samples), np.float32)

    def has_only_unreadable_sound(self) -> bool:
        tracks = self._sound_tracks()
        return bool(tracks) and not any(map(self._can_decode, tracks))

    def _sound_tracks(self) -> list[int]:
        """The indices of the sound tracks, the best first."""
        with self.open() as container:
            best = container.streams.best("audio")
            best_first = sorted(container.streams.audio, key=lambda stream: stream is not best)
            return [stream.index for stream in best_first if stream.index in self._stream_ends]

    @cached_property
    def _sound_track(self) -> int | None:
        """The index of the best sound track that can be decoded."""
        tracks = self._sound_tracks()
        for track in tracks:
            if self._can_decode(track):
                if track != tracks[0]:
                    log.warning("%s: its sound track cannot be decoded, so another is used.", self.path)
                return track
        if tracks:
            log.warning("%s: its sound track cannot be decoded, so it is read with no sound.", self.path)
        return None

    def _can_decode(self, track: int) -> bool:
        """Whether most of the track's first packets can be decoded. One is no proof, as noise sometimes decodes."""
        tried = 0
        decoded = 0
        with self.open() as container:
            for packet in itertools.islice(container.demux(container.streams[track]), 100):
                tried += 1
                with suppress(self.av.FFmpegError):
                    packet.decode()
                    decoded += 1
        return decoded > tried / 2

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The file as FFmpeg's container."""
        with self.naming_faults(), self.path.open("rb") as file:
            if not file.peek():
                raise UserError(f"{self.path} is empty.")
            refuse_lfs_pointer(self.path)
            options = {"format_whitelist": f"{_FORMATS},{_SOUND_FORMATS}"}
            with self.av.open(file, container_options=options, metadata_errors="ignore") as container:
                yield container

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        ffmpeg_error = self.av.FFmpegError  # a file that is open as Python exits is closed after `av` is emptied
        try:
            yield
        except ffmpeg_error as error:
            problem = "is damaged, or is not a video or sound in a format that avdialog reads"
            raise UserError(f"{self.path} {problem}: {error.strerror}.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _video_stream(self, container: Any) -> Any:
        """None if the file has only sound."""
        stream = container.streams.best("video")
        if stream is None or stream.disposition & self.av.stream.Disposition.attached_pic:  # a song's cover
            return None
        if stream.codec_context is None:
            raise UserError(f"{self.path} has pictures in a codec that FFmpeg cannot decode.")
        return stream

    def _check_length(self, container: Any, last_end: float) -> None:
        """Refuse a file whose packets end well before its stated length, or that is too long."""
        stated = 0
        is_estimated = container.format.name in _SOUND_FORMATS.split(",")  # such as an mp3's, from its first bit rate
        if container.duration and not (self._is_joined or is_estimated):
            stated = container.duration / self.av.time_base
        if last_end + max(self._start, 0) < 0.9 * stated - 1:
            raise UserError(f"{self.path} is cut short: it states {stated:.1f} s and holds {self.seconds:.1f} s.")
        if self.seconds > MAX_SECONDS:
            raise UserError(f"{self.path} lasts {self.seconds / 3600:.0f} hours; the limit is {MAX_SECONDS // 3600}.")

    def _decode(self, container: Any, stream: Any, needed: set[float] | None = None) -> Iterator[Any]:
        """The stream's frames, timed across any joins. It goes past damaged sound, and a few damaged pictures.

        With the starts of the frames that are `needed`, any other is skipped if no frame is predicted from it.
        """
        damaged = 0
        shift = 0
        for number, packet in enumerate(packets(container, stream)):
            if (stream.index, number) in self._shifts:  # a segment begins here
                shift = round(self._shifts[stream.index, number] / stream.time_base)
            if packet.pts is not None:
                packet.pts += shift
            if packet.dts is not None:
                packet.dts += shift
            if needed is not None:
                is_needed = packet.pts is None or seconds_of(packet.pts, packet.time_base) - self._start in needed
                stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            try:
                frames = packet.decode()
            except self.av.FFmpegError:
                damaged += 1
                if stream.type == "video" and damaged > max(5, number / 10):
                    raise
                if damaged == 1:
                    log.warning("%s: some of its %s is damaged, and is left out.", self.path, stream.type)
                continue
            yield from frames

    def timed_frames(self, container: Any, needed: set[float], seek: float | None) -> Iterator[TimedFrame]:
        """The frames from the start, or from the key frame before `seek`. Some that are not `needed` are skipped."""
        stream = container.streams.best("video")
        if seek is not None:
            container.seek(round((self._start + seek) / stream.time_base), stream=stream)
        time = -self._frame_seconds
        for frame in self._decode(container, stream, None if self._frame_starts is None else needed):
            timestamp = frame.best_effort_timestamp  # not `pts`, which in AVI is in decoding order
            if timestamp is None:
                time += self._frame_seconds
            else:
                time = seconds_of(timestamp, stream.time_base) - self._start
            yield TimedFrame(time, frame)


def _sound_format(frame: Any) -> tuple[int, str, str, int]:
    return frame.layout.nb_channels, frame.layout.name, frame.format.name, frame.rate
