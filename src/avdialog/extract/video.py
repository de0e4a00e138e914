"""A video file's pictures and sound as a player shows them, read a little at a time. A still picture is one frame."""

import io
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from avdialog.errors import UserError, import_extra
from avdialog.extract.downmix import Downmix
from avdialog.files.text import read_bytes, refuse_lfs_pointer
from avdialog.files.videos import PICTURE_SUFFIXES

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFilter import Color3DLUT

log = logging.getLogger(__name__)

MAX_SECONDS = 24 * 3600
LONGEST_SIDE = 1024  # larger pictures are scaled down as they are decoded

# No playlists, which would make the decoder open other files and addresses.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,png_pipe,jpeg_pipe,webp_pipe,bmp_pipe,tiff_pipe"
_JOINABLE = ("mpeg", "mpegts")  # their timestamps may start again anywhere
_GAP_SECONDS = 0.1  # a shorter jump in the timestamps is rounding
_JUMP_SECONDS = 10  # a longer one is a join and not a pause, as for the ffmpeg command
_BT709, _PQ, _HLG = 1, 16, 18  # colour codes of ITU-T H.273


def import_av() -> ModuleType:
    return import_extra("av", "video", "Reading and writing videos")


@dataclass
class _Run:
    """A stretch of one stream's packets with no jump in its timestamps."""

    stream: int
    first_packet: int  # counted in its stream
    first_byte: int
    last_byte: int
    start: float = math.inf
    last: tuple[float, float] = (-math.inf, 0)  # the start and length of the packet that is played last
    decoded: float = -math.inf  # the latest decoding timestamp
    shift: float = 0  # from its timestamps to the video's, in seconds

    @property
    def end(self) -> float:
        return sum(self.last) + self.shift

    def goes_on_at(self, decoded: float) -> bool:
        return self.decoded - _GAP_SECONDS < decoded < self.last[0] + _JUMP_SECONDS


class VideoFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._av = import_av()
        with self._open() as container:
            picture = container.streams.best("video")
            if picture is None or picture.disposition & self._av.stream.Disposition.attached_pic:
                raise UserError(f"{path} has no pictures.")
            if picture.codec_context is None:
                raise UserError(f"{path} has pictures in a codec that FFmpeg cannot decode.")
            self._start = (container.start_time or 0) / self._av.time_base
            self._frame_seconds = 1 / float(picture.guessed_rate or picture.average_rate or 25)
            runs = self._runs(container)
            streams = {stream.index for stream in (picture, *container.streams.audio)}
            played = [run for run in runs if run.stream in streams]
            _join(played)
            self._shifts = {(run.stream, run.first_packet): run.shift for run in played}
            self._joined = any(run.shift for run in played)
            self._cuts = self._edit_list_cuts(container, played)
            self._ends = {run.stream: self._cuts.get(run.stream, run.end) for run in played}
            self.seconds = max(self._ends.values(), default=0)
            if picture.index not in self._ends or self.seconds <= 0:
                raise UserError(f"{path} has no pictures.")
            self._check_length(container, max(run.end for run in runs))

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
            if skip_to and not self._joined:  # after a join, a timestamp names no one place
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
                picture = picture or _displayed(shown[1], float(stream.sample_aspect_ratio or 1))
                yield picture

    def sound(self, rate: int) -> Iterator[np.ndarray]:
        """Mono samples from the video's start, in short pieces, with silence in any gap. None if it has no sound."""
        if self._track is None:
            return
        with self._open() as container:
            frames = self._decode(container, container.streams[self._track])
            limit = round(self._cuts.get(self._track, MAX_SECONDS) * rate)
            given = 0
            # A resampler takes one kind of input, and a recording may change it midway.
            kinds = itertools.groupby(frames, lambda f: (f.layout.nb_channels, f.layout.name, f.format.name, f.rate))
            for (channels, *_), alike in kinds:
                downmix = Downmix(channels, rate)
                for frame in itertools.chain(alike, [None]):
                    if frame is not None and frame.time is not None:
                        gap = min(frame.time - self._start, self.seconds) * rate - given
                        for _ in range(int(gap / (_GAP_SECONDS * rate))):
                            given += round(_GAP_SECONDS * rate)
                            yield np.zeros(round(_GAP_SECONDS * rate), np.float32)
                    for piece in downmix(frame):
                        if given < limit:
                            yield piece[: limit - given]
                        given += len(piece)

    @cached_property
    def _track(self) -> int | None:
        """The index of the best sound track that can be decoded."""
        with self._open() as container:
            best = container.streams.best("audio")
            tracks = [s.index for s in sorted(container.streams.audio, key=lambda s: s is not best)]
        tracks = [track for track in tracks if track in self._ends]
        chosen = next(filter(self._can_decode, tracks), None)
        if tracks and chosen != tracks[0]:
            outcome = "it is read with no sound" if chosen is None else "another is used"
            log.warning("%s: its sound track cannot be decoded, so %s.", self.path, outcome)
        return chosen

    def _can_decode(self, track: int) -> bool:
        """Whether most of the track's first packets can be decoded. Now and then, noise can too."""
        with self._open() as container:
            tried = decoded = 0
            for packet in itertools.islice(container.demux(container.streams[track]), 100):
                tried += 1
                with suppress(self._av.FFmpegError):
                    packet.decode()
                    decoded += 1
            return decoded > tried / 2

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                if not file.peek():
                    raise UserError(f"{self.path} is empty.")
                refuse_lfs_pointer(self.path)
                options = {"format_whitelist": _FORMATS}
                # Given a picture's name, FFmpeg would take it for the pattern of a numbered series.
                source = io.BytesIO(read_bytes(self.path)) if self.path.suffix.lower() in PICTURE_SUFFIXES else file
                with self._av.open(source, container_options=options, metadata_errors="ignore") as container:
                    yield container
        except self._av.FFmpegError as error:
            raise UserError(f"{self.path} is damaged, or is not a video: {error.strerror}.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _decode(self, container: Any, stream: Any) -> Iterator[Any]:
        """The stream's frames, timed across any joins. It goes past damaged sound, and a few damaged pictures."""
        damaged = shift = 0
        for count, packet in enumerate(_packets(container, stream)):
            if (stream.index, count) in self._shifts:
                shift = round(self._shifts[stream.index, count] / stream.time_base)
            if shift:
                packet.pts, packet.dts = (None if at is None else at + shift for at in (packet.pts, packet.dts))
            try:
                frames = packet.decode()
            except self._av.FFmpegError:
                frames, damaged = [], damaged + 1
                if stream.type == "video" and damaged > max(5, count / 10):
                    raise
                if damaged == 1:
                    log.warning("%s: some of its %s is damaged, and is left out.", self.path, stream.type)
            yield from frames

    def _runs(self, container: Any) -> list[_Run]:
        """Every stream's runs. A browser's recording states no length, and a file cut short states too much."""
        joinable = container.format.name in _JOINABLE
        runs: dict[int, list[_Run]] = defaultdict(list)
        counts = Counter[int]()
        for packet in _packets(container):
            index, stamp = packet.stream.index, packet.dts if packet.pts is None else packet.pts
            counts[index] += 1
            if not packet.size or stamp is None or packet.is_discard:  # an edit list discards packets
                continue
            own, time = runs[index], float(stamp * packet.time_base) - self._start
            decoded = time if packet.dts in (None, stamp) else float(packet.dts * packet.time_base) - self._start
            if not own or (joinable and not own[-1].goes_on_at(decoded)):
                byte = packet.pos or (own[-1].last_byte if own else 0)
                own.append(_Run(index, counts[index] - 1, byte, byte))
            run = own[-1]
            lasts = float(packet.duration * packet.time_base) if packet.duration else self._frame_seconds
            run.start, run.last = min(run.start, time), max(run.last, (time, lasts))
            run.last_byte = packet.pos or run.last_byte
            if packet.dts is not None:
                run.decoded = decoded
        return list(itertools.chain(*runs.values()))

    def _edit_list_cuts(self, container: Any, runs: list[_Run]) -> dict[int, float]:
        """The end of each stream that an edit list ends within a packet, which FFmpeg gives whole."""
        cuts = {}
        for run in runs if container.format.name.startswith("mov") else ():
            stream = container.streams[run.stream]
            end = float(((stream.start_time or 0) + (stream.duration or 0)) * stream.time_base) - self._start
            if run.last[0] < end < run.end - 0.002:  # edit lists are rounded, to 1/600 s at worst
                cuts[run.stream] = end
        return cuts

    def _check_length(self, container: Any, held: float) -> None:
        stated = 0 if self._joined else (container.duration or 0) / self._av.time_base
        if held + max(self._start, 0) < 0.9 * stated - 1:
            raise UserError(f"{self.path} is cut short: it states {stated:.1f} s and holds {self.seconds:.1f} s.")
        if self.seconds > MAX_SECONDS:
            raise UserError(f"{self.path} lasts {self.seconds / 3600:.0f} hours; the limit is {MAX_SECONDS // 3600}.")

    def _timed_frames(self, frames: Iterable[Any], time_base: Fraction) -> Iterator[tuple[float, Any]]:
        time = -self._frame_seconds
        for frame in frames:
            stamp = frame.best_effort_timestamp  # AVI's own are in decoding order
            time = time + self._frame_seconds if stamp is None else float(stamp * time_base) - self._start
            yield time, frame


def _packets(container: Any, *streams: Any) -> Iterator[Any]:
    for packet in container.demux(*streams):
        # For a packet with no header of its own, FFmpeg guesses a time from the next, which may be after a join.
        guessed = packet.pos is None and packet.pts is not None and packet.dts is not None
        if guessed and (packet.pts - packet.dts) * packet.time_base > _JUMP_SECONDS:
            packet.pts = packet.dts + (packet.duration or 0)
        yield packet


def _recordings(runs: list[_Run]) -> list[list[_Run]]:
    """The runs, grouped by the recording that they came from. A recording's streams are interleaved in the file."""
    groups: list[list[_Run]] = []
    last_byte = -1
    for run in sorted(runs, key=lambda run: run.first_byte):
        if run.first_byte > last_byte:
            groups.append([])
        groups[-1].append(run)
        last_byte = max(last_byte, run.last_byte)
    recordings: list[list[_Run]] = []
    for group in groups:
        if recordings and {run.stream for run in recordings[-1]}.isdisjoint(run.stream for run in group):
            recordings[-1] += group  # a very short stream lies in one piece
        else:
            recordings.append(group)
    return recordings


def _join(runs: list[_Run]) -> None:
    """Shift the runs so that each recording begins when the one before it ends."""
    ends: dict[int, float] = {}
    for recording in _recordings(runs):
        # One shift for all its streams keeps picture and sound in step.
        starts = {run.stream: run.start for run in reversed(recording)}
        shift = max(ends.values()) - min(starts.values()) if ends else 0
        for run in recording:
            run.shift = shift
            end = ends.get(run.stream)
            if end is not None and not end - _GAP_SECONDS < run.start + shift < max(ends.values()) + _JUMP_SECONDS:
                run.shift = end - run.start  # it jumped while another stream went on
            ends[run.stream] = run.end


def _displayed(frame: Any, pixel_aspect: float) -> "Image":
    """The frame with square pixels, in standard dynamic range, and mirrored and turned by its display matrix."""
    from PIL import ImageOps

    width, height = frame.width * pixel_aspect, frame.height
    scale = min(1, LONGEST_SIDE / max(width, height))
    picture = frame.to_image(width=max(1, round(width * scale)), height=max(1, round(height * scale)))
    if frame.color_trc in (_PQ, _HLG):
        picture = picture.filter(_hdr_to_sdr(frame.color_trc, frame.color_primaries))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None and np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0:
        picture = ImageOps.flip(picture)  # `rotation` is the angle of the x axis, so the mirror is in y
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


@cache
def _hdr_to_sdr(transfer: int, primaries: int) -> "Color3DLUT":
    """FFmpeg's mapping to BT.709 as a lookup table, since each new scaler takes seconds to work it out."""
    from PIL.ImageFilter import Color3DLUT

    levels = np.linspace(0, 65535, 65).round().astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    colours = np.stack([red, green, blue], -1).reshape(len(levels), -1, 3)
    frame = import_av().VideoFrame.from_ndarray(colours, format="rgb48le")
    frame.color_trc, frame.color_primaries = transfer, primaries
    mapped = frame.to_ndarray(dst_color_trc=_BT709, dst_color_primaries=_BT709)
    return Color3DLUT(len(levels), mapped.ravel().astype(np.float32) / 65535)
