"""Reading one video for many questions, each of which is given its own stretch and nothing after it."""

import itertools
import math
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from avdialog.dialog.time import JUST_BEFORE, Stretch
from avdialog.extract.cursor import PictureCursor, Shown
from avdialog.extract.decode import SOUND_EARLY_SECONDS, Video, VideoFile, VideoReader
from avdialog.extract.player import GAP_SECONDS
from avdialog.extract.sound import in_windows

if TYPE_CHECKING:
    from PIL.Image import Image

# What is kept for later stretches. Any more is decoded again.
MOST_PICTURE_BYTES = 256 << 20
MOST_SOUND_BYTES = 256 << 20  # 70 minutes at 16 kHz
SOUND_KEPT_SECONDS = 60  # before a stretch, for a small step back

# A stretch ends with so much silence, as its last samples may be early, and a resampler looks up to 2 ms ahead.
MUTED_SECONDS = SOUND_EARLY_SECONDS + 0.005


class VideoStretch(Video):
    """A stretch as a video of its own. Whatever reads it cannot tell what follows, nor whether anything does."""

    def __init__(self, playback: "Playback", stretch: Stretch, most_rows: int | None = None) -> None:
        self._playback = playback
        self._stretch = stretch
        self.path = playback.file.path
        self.has_pictures = playback.file.has_pictures
        self.seconds = stretch.seconds
        self.ends_now = stretch.ends_now
        self.most_rows = most_rows

    def file_id(self) -> str:
        return self._playback.file_id

    def plan(self, times: Iterable[float]) -> None:
        """Say that its sound and its pictures at `times` will be read, so that they are kept when others pass them."""
        self._playback.plan(self._stretch, self._in_file(times))

    def pictures(self, times: Iterable[float]) -> Iterator["Image"]:
        for start, picture in self._playback.pictures(self._stretch, self._in_file(times)):
            # In a file whose pictures begin later than its sound, the first one may still be to come.
            yield picture if start < max(self._stretch.end, GAP_SECONDS) else picture.point(lambda _: 0)

    def sound(self, rate: int) -> Iterator[np.ndarray]:
        """As many samples as the stretch is long, even if the sound track ends before it."""
        first = round(self._stretch.start * rate)
        end = first + round(self.seconds * rate)
        muted = end - round(MUTED_SECONDS * rate)
        for second in range(first // rate, math.ceil(end / rate) if first < end else 0):
            heard = self._playback.second_of_sound(self._stretch, rate, second)
            if heard is None:
                return
            offset = second * rate
            heard = heard[: max(0, muted - offset)]
            piece = np.zeros(rate, np.float32)
            piece[: len(heard)] = heard
            yield piece[max(0, first - offset) : end - offset]

    def _in_file(self, times: Iterable[float]) -> list[float]:
        last = max(0, self._stretch.end - JUST_BEFORE)
        return [min(round(self._stretch.start + float(time), 6), last) for time in times]


class Playback:
    """One video, read forward once for stretches that come in order of their ends. Any other order is only slower."""

    def __init__(self, file: VideoFile) -> None:
        self.file = file
        reader = file.reader
        self._cursor = PictureCursor(reader, seeks=True) if isinstance(reader, VideoReader) else None
        self._tracks: dict[int, _SoundTrack] = {}  # by rate
        self._kept: dict[float, Shown] = {}  # by the time that is wanted
        self._kept_bytes = 0
        self._reading = threading.Lock()

        # The plan.
        self._stretches: set[Stretch] = set()
        self._last_wanted_by: dict[float, Stretch] = {}  # for the time of each picture
        self._times: list[float] = []  # those, in order
        self._latest: Stretch | None = None  # that was read
        self._sound_from = 0.0  # the earliest second that it, or any stretch after it, needs

    @cached_property
    def file_id(self) -> str:
        return self.file.file_id()

    @property
    def sound_bytes(self) -> int:
        return sum(track.bytes for track in self._tracks.values())

    def plan(self, stretch: Stretch, times: list[float]) -> None:
        with self._reading:
            self._stretches.add(stretch)
            for time in times:
                self._last_wanted_by[time] = max(stretch, self._last_wanted_by.get(time, stretch), key=_turn)
            self._expect(times)
            self._latest = None

    def pictures(self, stretch: Stretch, times: list[float]) -> Iterator[Shown]:
        """What is shown at these times of the file."""
        self.file.check_pictures()
        if self._cursor is None:
            yield from (Shown(0, still) for still in self.file.pictures(times))
            return
        with self._reading:
            self._expect(times)
        for time in times:
            with self._reading:
                self._turn_to(stretch)
                shown = self._kept.get(time) or self._decode_until(self._cursor, time, stretch)
            yield shown

    def second_of_sound(self, stretch: Stretch, rate: int, second: int) -> np.ndarray | None:
        """The samples of one second of the file: fewer where its sound ends, and None if it has no sound."""
        with self._reading:
            self._turn_to(stretch)
            if rate not in self._tracks:
                self._tracks[rate] = _SoundTrack(self.file, rate)
            return self._tracks[rate].read(second, keep_from=self._sound_from - SOUND_KEPT_SECONDS)

    def pause(self) -> None:
        """While other videos are read, free the memory of pictures that a seek gives again."""
        with self._reading:
            if self._cursor and self._cursor.reader.can_seek:
                self._cursor.close()
            self._keep_only([])

    def _expect(self, times: list[float]) -> None:
        if self._cursor:
            self._cursor.expect(times)

    def _turn_to(self, stretch: Stretch) -> None:
        """Forget what neither this stretch nor a later one needs."""
        if stretch == self._latest:
            return
        self._latest = stretch
        if len(self._times) < len(self._last_wanted_by):
            self._times = sorted(self._last_wanted_by)
        later = [each for each in self._stretches if _turn(each) > _turn(stretch)]
        self._sound_from = min(each.start for each in (stretch, *later))
        self._keep_only([time for time in self._kept if _turn(self._last_wanted_by[time]) >= _turn(stretch)])

    def _keep_only(self, times: list[float]) -> None:
        self._kept = {time: self._kept[time] for time in times}
        self._kept_bytes = sum(bytes_of(shown.picture) for shown in self._kept.values())

    def _decode_until(self, cursor: PictureCursor, time: float, stretch: Stretch) -> Shown:
        """The picture at `time`. Those on the way that later stretches want are kept, while there is room."""
        on_the_way = self._times[bisect_left(self._times, min(cursor.time, time)) : bisect_right(self._times, time)]
        for passed in on_the_way:
            if self._kept_bytes >= MOST_PICTURE_BYTES:
                break
            if passed not in self._kept and _turn(self._last_wanted_by[passed]) > _turn(stretch):
                self._kept[passed] = cursor.shown_at(passed)
                self._kept_bytes += bytes_of(self._kept[passed].picture)
        return cursor.shown_at(time)


def _turn(stretch: Stretch) -> tuple[float, float, bool]:
    """Sorts stretches in the order in which they are expected."""
    return stretch.end, stretch.start, stretch.ends_now


def bytes_of(picture: "Image") -> int:
    return 4 * picture.width * picture.height  # as Pillow holds RGB


class _SoundTrack:
    """A file's sound, second by second.

    It never seeks. Decoders and resamplers have a memory, so the samples would depend on where they began.
    """

    def __init__(self, file: VideoFile, rate: int) -> None:
        self.file = file
        self.rate = rate
        self._rewind()

    @property
    def bytes(self) -> int:
        return len(self._kept) * self.rate * np.float32().itemsize

    def read(self, second: int, keep_from: float) -> np.ndarray | None:
        if second < self._decoded - len(self._kept):
            self._rewind()
        try:
            for samples in itertools.islice(self._upcoming, max(0, second + 1 - self._decoded)):
                self._kept.append(samples)
                self._decoded += 1
                while len(self._kept) > max(1, self._decoded - keep_from) or self.bytes > MOST_SOUND_BYTES:
                    self._kept.popleft()
        except BaseException:  # Ctrl-C too, after which the sound would seem to have ended
            self._rewind()
            raise
        if second < self._decoded:
            return self._kept[second - self._decoded]
        return np.empty(0, np.float32) if self._decoded else None

    def _rewind(self) -> None:
        self._upcoming = in_windows(self.file.sound(self.rate, is_causal=True), self.rate)
        self._kept: deque[np.ndarray] = deque()  # the latest seconds
        self._decoded = 0  # seconds
