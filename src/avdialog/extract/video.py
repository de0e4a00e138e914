"""A video file's pictures and sound, read a little at a time."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from avdialog.errors import UserError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

MAX_SECONDS = 24 * 3600
LONGEST_SIDE = 1024  # larger pictures are scaled down as they are decoded

# No playlists, which would make the decoder open other files and addresses.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg"
_GAP_SECONDS = 0.1  # a shorter jump in the sound's timestamps is rounding


def import_av() -> ModuleType:
    return import_extra("av", "video", "Reading and writing videos")


class VideoFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._av = import_av()
        with self._open() as container:
            picture = container.streams.best("video")
            if picture is None or picture.disposition & self._av.stream.Disposition.attached_pic:
                raise UserError(f"{path} has no pictures.")
            self._start = (container.start_time or 0) / self._av.time_base
            self._frame_seconds = 1 / float(picture.guessed_rate or picture.average_rate or 25)
            self.seconds = self._measure(container, picture)

    def row_times(self, step: float) -> np.ndarray:
        """The middles of equal stretches of about `step` seconds, which cover the video."""
        return self.even_times(max(1, round(self.seconds / step)))

    def even_times(self, count: int) -> np.ndarray:
        return (np.arange(count) + 0.5) / count * self.seconds

    def pictures(self, times: Iterable[float], skip_to: float = 0) -> Iterator["Image"]:
        """What a player shows at each of `times`, which must not fall. `skip_to` is quick, but may be inexact."""
        with self._open() as container:
            stream = container.streams.best("video")
            stream.thread_type = "AUTO"
            if skip_to:
                with suppress(self._av.FFmpegError):  # a file with no index is read from its start
                    container.seek(int((self._start + skip_to) / stream.time_base), stream=stream)
            frames = self._timed_frames(self._decode(container, stream), stream.time_base)
            shown, upcoming = next(frames, None), next(frames, None)
            if shown is None:
                raise UserError(f"{self.path} has no picture that can be decoded.")
            picture = None
            for time in times:
                while upcoming and upcoming[0] <= time:
                    shown, upcoming, picture = upcoming, next(frames, None), None
                picture = picture or _upright(shown[1], float(stream.sample_aspect_ratio or 1))
                yield picture

    def sound(self, rate: int) -> Iterator[np.ndarray]:
        """Mono samples from the video's start, in short pieces, with silence in any gap. None if it has no sound."""
        with self._open() as container:
            stream = container.streams.best("audio")
            frames = self._decode(container, stream) if stream else ()
            given = 0
            # A resampler takes one kind of input, and a recording may change it midway.
            for _, alike in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
                resampler = self._av.AudioResampler("flt", "mono", rate)
                for frame in itertools.chain(alike, [None]):
                    if frame is not None and frame.time is not None:
                        gap = min(frame.time - self._start, self.seconds) * rate - given
                        for _ in range(int(gap / (_GAP_SECONDS * rate))):
                            given += round(_GAP_SECONDS * rate)
                            yield np.zeros(round(_GAP_SECONDS * rate), np.float32)
                    for piece in resampler.resample(frame):
                        given += piece.samples
                        yield piece.to_ndarray()[0]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                if not file.peek(1):
                    raise UserError(f"{self.path} is empty.")
                options = {"format_whitelist": _FORMATS}
                with self._av.open(file, container_options=options, metadata_errors="ignore") as container:
                    yield container
        except self._av.FFmpegError as error:
            raise UserError(f"{self.path} is damaged, or is not a video: {error.strerror}.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _decode(self, container: Any, stream: Any) -> Iterator[Any]:
        """As a player does, it goes past a few damaged packets."""
        damaged = 0
        for count, packet in enumerate(container.demux(stream), 1):
            try:
                frames = packet.decode()
            except self._av.FFmpegError:
                frames, damaged = [], damaged + 1
                if damaged > max(5, count / 10):
                    raise
                if damaged == 1:
                    log.warning("%s: some of its %s is damaged, and is left out.", self.path, stream.type)
            yield from frames

    def _measure(self, container: Any, picture: Any) -> float:
        """From the packets, as a browser's recording states no length, and a file cut short states too much."""
        last: dict[int, tuple[float, float]] = {}  # by stream: the start and length of the packet that is played last
        for packet in container.demux():
            stamp = packet.dts if packet.pts is None else packet.pts
            if packet.size and stamp is not None:
                lasts = float(packet.duration * packet.time_base) if packet.duration else self._frame_seconds
                timing = float(stamp * packet.time_base) - self._start, lasts
                last[packet.stream.index] = max(timing, last.get(packet.stream.index, timing))
        played = [stream.index for stream in (picture, *container.streams.audio)]
        seconds = max((sum(last[index]) for index in played if index in last), default=0)
        if picture.index not in last or seconds <= 0:
            raise UserError(f"{self.path} has no pictures.")
        stated = (container.duration or 0) / self._av.time_base
        if max(map(sum, last.values())) + max(self._start, 0) < 0.9 * stated - 1:
            raise UserError(f"{self.path} is cut short: it states {stated:.1f} s and holds {seconds:.1f} s.")
        if seconds > MAX_SECONDS:
            raise UserError(f"{self.path} lasts {seconds / 3600:.0f} hours; the limit is {MAX_SECONDS // 3600}.")
        return seconds

    def _timed_frames(self, frames: Iterable[Any], time_base: Fraction) -> Iterator[tuple[float, Any]]:
        time = -self._frame_seconds
        for frame in frames:
            stamp = frame.best_effort_timestamp  # AVI's own are in decoding order
            time = time + self._frame_seconds if stamp is None else float(stamp * time_base) - self._start
            yield time, frame


def _upright(frame: Any, pixel_aspect: float) -> "Image":
    """With square pixels, and turned as a phone recorded it."""
    width, height = frame.width * pixel_aspect, frame.height
    scale = min(1, LONGEST_SIDE / max(width, height))
    picture = frame.to_image(width=max(1, round(width * scale)), height=max(1, round(height * scale)))
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
