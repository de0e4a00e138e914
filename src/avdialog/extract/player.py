"""What a player does beyond decoding: it times packets, turns pictures upright, and mixes sound down."""

import logging
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFilter import Color3DLUT

log = logging.getLogger(__name__)

# When each packet of a video file is played.
#
# A file's stated length cannot be trusted: a browser's recording states none, and a file that is cut short states too
# much. MPEG recordings may also be joined end to end, each with timestamps of its own. So the packets are scanned once.

GAP_SECONDS = 0.1  # a shorter jump in the timestamps is rounding
_JUMP_SECONDS = 10  # a longer one is a join and not a pause, as for the ffmpeg command
_JOINABLE_FORMATS = ("mpeg", "mpegts")  # their timestamps may start again anywhere
_EDIT_LIST_ROUNDING = 0.002  # edit lists are rounded, to 1/600 s at worst


@dataclass
class Segment:
    """A stretch of one stream's packets with no jump in its timestamps. Times are in seconds."""

    stream: int
    first_packet: int  # counted in its stream
    first_byte: int
    last_byte: int
    start: float = math.inf
    last_start: float = -math.inf  # of the packet that is played last
    last_duration: float = 0
    decoding_time: float = -math.inf  # the latest decoding timestamp (DTS)
    shift: float = 0  # from its timestamps to the video's
    starts: "array[float]" = field(default_factory=lambda: array("d"))  # of all its packets
    key_starts: "array[float]" = field(default_factory=lambda: array("d"))  # of those at which decoding can begin

    @property
    def end(self) -> float:
        return self.last_start + self.last_duration + self.shift

    def continues_at(self, decoding_time: float) -> bool:
        return self.decoding_time - GAP_SECONDS < decoding_time < self.last_start + _JUMP_SECONDS

    def add_packet(self, start: float, duration: float, is_key: bool) -> None:
        self.starts.append(start)
        if is_key:
            self.key_starts.append(start)
        self.start = min(self.start, start)
        if (start, duration) > (self.last_start, self.last_duration):
            self.last_start = start
            self.last_duration = duration


def seconds_of(timestamp: int, time_base: Fraction) -> float:
    """`float(timestamp * time_base)`, which is several times as slow."""
    return timestamp * time_base.numerator / time_base.denominator


def packets(container: Any, *streams: Any) -> Iterator[Any]:
    """The packets of these streams, or of all."""
    for packet in container.demux(*streams):
        # For a packet with no header of its own, FFmpeg guesses a time from the next, which may be after a join.
        is_guessed = packet.pos is None and packet.pts is not None and packet.dts is not None
        if is_guessed and seconds_of(packet.pts - packet.dts, packet.time_base) > _JUMP_SECONDS:
            packet.pts = packet.dts + (packet.duration or 0)
        yield packet


def scan_segments(container: Any, file_start: float, frame_seconds: float) -> list[Segment]:
    """Every stream's segments, timed from `file_start`. A packet that states no duration lasts `frame_seconds`."""
    may_be_joined = container.format.name in _JOINABLE_FORMATS
    by_stream: dict[int, list[Segment]] = defaultdict(list)
    packet_counts = Counter[int]()
    for packet in packets(container):
        stream = packet.stream.index
        number = packet_counts[stream]
        packet_counts[stream] += 1
        timestamp = packet.dts if packet.pts is None else packet.pts
        if not packet.size or timestamp is None or packet.is_discard:  # an edit list discards packets
            continue

        time_base = packet.time_base
        time = seconds_of(timestamp, time_base) - file_start
        decoding_time = time
        if packet.dts is not None:
            decoding_time = seconds_of(packet.dts, time_base) - file_start
        duration = seconds_of(packet.duration, time_base) if packet.duration else frame_seconds

        segments = by_stream[stream]
        previous_byte = segments[-1].last_byte if segments else 0
        byte = packet.pos or previous_byte
        if not segments or (may_be_joined and not segments[-1].continues_at(decoding_time)):
            segments.append(Segment(stream, number, first_byte=byte, last_byte=byte))
        segment = segments[-1]
        segment.add_packet(time, duration, packet.is_keyframe)
        segment.last_byte = byte
        if packet.dts is not None:
            segment.decoding_time = decoding_time

    all_segments = []
    for segments in by_stream.values():
        all_segments += segments
    return all_segments


def close_jumps(segments: list[Segment]) -> None:
    """Set the segments' shifts, so that each recording begins when the one before it ends."""
    stream_ends: dict[int, float] = {}
    for recording in _recordings(segments):
        # One shift for all its streams keeps picture and sound in step.
        shift = 0.0
        if stream_ends:
            shift = max(stream_ends.values()) - _start_of(recording)

        for segment in recording:
            segment.shift = shift
            if segment.stream in stream_ends:
                previous_end = stream_ends[segment.stream]
                earliest = previous_end - GAP_SECONDS
                latest = max(stream_ends.values()) + _JUMP_SECONDS
                if not earliest < segment.start + shift < latest:  # it jumped while another stream went on
                    segment.shift = previous_end - segment.start
            stream_ends[segment.stream] = segment.end


def _start_of(recording: list[Segment]) -> float:
    """The earliest start among each stream's first segment."""
    starts: dict[int, float] = {}
    for segment in recording:
        starts.setdefault(segment.stream, segment.start)
    return min(starts.values())


def _recordings(segments: list[Segment]) -> list[list[Segment]]:
    """The segments, grouped by the recording that they came from."""
    # A recording's streams are interleaved, so their ranges of bytes overlap.
    groups: list[list[Segment]] = []
    last_byte = -1
    for segment in sorted(segments, key=lambda segment: segment.first_byte):
        if segment.first_byte > last_byte:
            groups.append([])
        groups[-1].append(segment)
        last_byte = max(last_byte, segment.last_byte)

    # A very short stream lies in one piece, beside the other streams of its recording.
    recordings: list[list[Segment]] = []
    for group in groups:
        if recordings and _streams_of(recordings[-1]).isdisjoint(_streams_of(group)):
            recordings[-1] += group
        else:
            recordings.append(group)
    return recordings


def _streams_of(segments: list[Segment]) -> set[int]:
    return {segment.stream for segment in segments}


def edit_list_ends(container: Any, segments: list[Segment], file_start: float) -> dict[int, float]:
    """The end of each stream that an edit list ends within a packet, which FFmpeg gives whole."""
    if not container.format.name.startswith("mov"):
        return {}
    ends = {}
    for segment in segments:
        stream = container.streams[segment.stream]
        end_timestamp = (stream.start_time or 0) + (stream.duration or 0)
        end = float(end_timestamp * stream.time_base) - file_start
        if segment.last_start < end < segment.end - _EDIT_LIST_ROUNDING:
            ends[segment.stream] = end
    return ends


# A decoded video frame as a player displays it.

LONGEST_SIDE = 1024  # larger pictures are scaled down as they are decoded

# Colour codes of ITU-T H.273. PQ and HLG are the two transfer functions of HDR video.
_BT709 = 1
_PQ = 16
_HLG = 18


def limited_size(width: float, height: float) -> tuple[int, int]:
    """The size in whole pixels, scaled down if need be to `LONGEST_SIDE`."""
    scale = min(1, LONGEST_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def displayed(frame: Any, pixel_aspect: float, reformatter: Any) -> "Image":
    """The frame with square pixels, in standard dynamic range, and mirrored and turned by its display matrix.

    One `reformatter` serves all of a video's frames, as it takes longer to set up than to use.
    """
    from PIL import Image, ImageOps

    width, height = limited_size(frame.width * pixel_aspect, frame.height)
    picture = Image.fromarray(reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray())
    if frame.color_trc in (_PQ, _HLG):
        picture = picture.filter(_hdr_to_sdr(frame.color_trc, frame.color_primaries))
    if _is_mirrored(frame):
        picture = ImageOps.flip(picture)  # `rotation` is the angle of the x axis, so the mirror is in y
    if frame.rotation:
        picture = picture.rotate(frame.rotation, expand=True)
    return picture


def _is_mirrored(frame: Any) -> bool:
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)
    return np.linalg.det(matrix[:2, :2]) < 0


@cache
def _hdr_to_sdr(transfer: int, primaries: int) -> "Color3DLUT":
    """FFmpeg's tone mapping to BT.709 as a lookup table, since each new scaler takes seconds to work it out."""
    from av import VideoFrame
    from PIL.ImageFilter import Color3DLUT

    # Convert one frame that holds every colour of a 65 × 65 × 65 grid.
    levels = np.linspace(0, 65535, 65).round().astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    colours = np.stack([red, green, blue], -1).reshape(len(levels), -1, 3)
    frame = VideoFrame.from_ndarray(colours, format="rgb48le")
    frame.color_trc = transfer
    frame.color_primaries = primaries
    mapped = frame.to_ndarray(dst_color_trc=_BT709, dst_color_primaries=_BT709)
    return Color3DLUT(len(levels), mapped.ravel().astype(np.float32) / 65535)


# Decoded sound of any rate and channels, as mono samples.

_OPPOSITE_PHASE = -0.8  # channels that correlate less than this would mostly cancel


class Downmix:
    """A resampler to mono, in which a sound that is in every channel keeps its level."""

    def __init__(self, channels: int, rate: int, is_causal: bool = False) -> None:
        """If it `is_causal`, how a piece is mixed follows from the earlier ones alone."""
        from av import AudioResampler

        self.rate = rate
        self.is_causal = is_causal
        self.is_mono = channels == 1
        layout = "mono" if self.is_mono else "stereo"
        # By default, FFmpeg normalises the mix only for integer samples.
        self.resampler = AudioResampler("flt", layout, rate, options={"rematrix_maxval": "1"})
        # Running sums over about the last second. Their ratio is the correlation of left and right.
        self.product = 0.0
        self.energy = 0.0

    def __call__(self, frame: Any) -> Iterator[np.ndarray]:
        """The samples that are ready after this frame. A frame of None flushes the resampler."""
        for piece in self.resampler.resample(frame):
            samples = piece.to_ndarray()[0]
            if self.is_mono:
                yield samples
            else:
                yield self._from_stereo(samples)

    def _from_stereo(self, interleaved: np.ndarray) -> np.ndarray:
        left = interleaved[::2]
        right = interleaved[1::2]
        were_opposite = self._are_opposite()
        decay = math.exp(-len(left) / self.rate)
        self.product = decay * self.product + float(left @ right)
        self.energy = decay * self.energy + float(interleaved @ interleaved) / 2
        if were_opposite if self.is_causal else self._are_opposite():
            return (left - right) / 2
        return (left + right) / 2

    def _are_opposite(self) -> bool:
        return self.product < _OPPOSITE_PHASE * self.energy
