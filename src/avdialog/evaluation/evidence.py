"""When in the video an answer's evidence lies, from the answer's attention to the streams' rows."""

import numpy as np

from avdialog.config.settings import StreamSettings
from avdialog.data.arrays import row_indices
from avdialog.data.rows import Timeline
from avdialog.scoring.spans import Span

_CELLS = 200


def timeline(
    streams: list[StreamSettings],
    kept: list[int],
    original: list[int],
    duration: float | None,
    recorded: Timeline | None = None,
) -> Timeline | None:
    """Rows with no recorded times are spread evenly over the duration: a table's, or else from a stream's row rate."""
    by_rate = (total * s.row_seconds for s, total in zip(streams, original, strict=True) if total and s.row_seconds)
    duration = recorded.duration if recorded else duration or next(by_rate, None)
    if not duration:
        return None
    known = recorded.row_times if recorded else [None] * len(streams)
    times = [
        (own or ((row_indices(total, count) + 0.5) / total * duration).tolist()) if stream.timed and count else None
        for stream, count, total, own in zip(streams, kept, original, known, strict=True)
    ]
    return Timeline(duration, times)


def attended_span(attention: list[np.ndarray], timeline: Timeline, threshold: float) -> Span | None:
    """The stretch whose attention most exceeds `threshold` times the mean. Even attention gives the whole video."""
    instants = (np.arange(_CELLS) + 0.5) / _CELLS * timeline.duration
    density = np.zeros(_CELLS)
    for weights, times in zip(attention, timeline.row_times, strict=True):
        if times is not None and len(weights):
            nearest = np.abs(instants[:, None] - np.array(times)).argmin(1)
            covered = instants <= times[-1] + times[0]  # a video's sound may end before it does
            density += weights[nearest] * len(weights) * covered
    if not density.any():
        return None
    running = np.concatenate([[0], np.cumsum(density - threshold * density.mean())])
    gains = running - np.minimum.accumulate(running)
    if gains.max() <= 0:
        return 0.0, round(timeline.duration, 3)
    end = int(gains.argmax())
    start = int(running[:end].argmin())
    return round(start / _CELLS * timeline.duration, 3), round(end / _CELLS * timeline.duration, 3)
