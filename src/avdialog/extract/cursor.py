"""A place in a video's pictures, which moves forward by decoding, and back or far forward by seeking."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from avdialog.errors import UserError
from avdialog.extract.player import displayed

if TYPE_CHECKING:
    from PIL.Image import Image

    from avdialog.extract.decode import TimedFrame, VideoReader

WORTH_A_SEEK = 1  # seconds; less is as quickly decoded


class Shown(NamedTuple):
    """A picture, and the second from which it is shown."""

    start: float
    picture: "Image"


class PictureCursor:
    """Gives the picture that a player shows at any time. It is the same, whatever was asked for before."""

    def __init__(self, reader: "VideoReader", seeks: bool) -> None:
        self.reader = reader
        self.seeks = seeks  # or else it decodes all that lies before a picture
        self.time = -math.inf  # the latest that was asked for
        self._needed: set[float] = set()  # the starts of the frames that the decoder must not skip
        self._opened = ExitStack()
        self._container: Any = None
        self._frames: Iterator[TimedFrame] = iter([])
        self._current: TimedFrame | None = None
        self._upcoming: TimedFrame | None = None
        self._shown: Shown | None = None  # of `_current`, converted only when it is asked for

    def expect(self, times: Iterable[float]) -> None:
        """Name times before they are asked for. The frames of others may be skipped."""
        starts = self.reader.starts_of_shown(list(times))
        if not starts <= self._needed:
            self._needed |= starts
            self._current = None  # the decoder works ahead, and may have skipped one already

    def shown_at(self, time: float) -> Shown:
        try:
            with self.reader.naming_faults():
                if self._current is None or time < self.time or self._is_far_ahead(time):
                    self.go_to(time, seek=self.reader.key_frame_before(time) if self.seeks else None)
                self.time = time
                return self._play_until(time)
        except BaseException:  # Ctrl-C too, which ends the decoding
            self.close()
            raise

    def go_to(self, time: float, seek: float | None) -> None:
        """Begin to decode at the key frame before `seek`, if that reaches `time`, and else at the start."""
        self._current = None
        if seek is not None:
            with suppress(self.reader.av.FFmpegError):  # as for a file with no index
                self._begin(seek)
        if self._current is None or self._current.time > time:
            self.close()
            self._begin(None)
        if self._current is None:
            raise UserError(f"{self.reader.path} has no picture that can be decoded.")

    def close(self) -> None:
        """Free the file and the decoder's memory, until the next picture is asked for."""
        self._frames = iter([])
        self._container = self._current = self._upcoming = self._shown = None
        self._opened.close()

    def _is_far_ahead(self, time: float) -> bool:
        if not (self.seeks and self._upcoming):
            return False
        key_frame = self.reader.key_frame_before(time)
        return key_frame is not None and key_frame > self._upcoming.time + WORTH_A_SEEK

    def _begin(self, seek: float | None) -> None:
        if self._container is None:
            self._container = self._opened.enter_context(self.reader.open())
            self._container.streams.best("video").thread_type = "AUTO"
            self._reformatter = self.reader.av.video.reformatter.VideoReformatter()
        self._frames = self.reader.timed_frames(self._container, self._needed, seek)
        self._shown = None
        self._current, self._upcoming = next(self._frames, None), next(self._frames, None)

    def _play_until(self, time: float) -> Shown:
        while self._upcoming and self._upcoming.time <= time:
            self._current = self._upcoming
            self._upcoming = next(self._frames, None)
            self._shown = None
        if self._shown is None:
            assert self._current is not None
            pixel_aspect = float(self._container.streams.best("video").sample_aspect_ratio or 1)
            self._shown = Shown(self._current.time, displayed(self._current.frame, pixel_aspect, self._reformatter))
        return self._shown
