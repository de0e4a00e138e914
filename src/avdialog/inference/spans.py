"""An answer's time span, from its attention to the streams' rows."""

import numpy as np

from avdialog.dialog.media import Timeline
from avdialog.scoring.spans import Span

CELLS = 200  # a time span is a whole number of these parts of the video


def attended_span(attention: list[np.ndarray], timeline: Timeline, threshold: float) -> Span | None:
    """The stretch whose attention most exceeds `threshold` times the mean. Even attention gives the whole video."""
    density = _density(attention, timeline)
    if not density.any():
        return None
    # The best stretch that ends at each cell starts where the running sum was lowest before it.
    running = np.concatenate([[0], np.cumsum(density - threshold * density.mean())])
    gains = running - np.minimum.accumulate(running)
    if gains.max() <= 0:
        return 0.0, round(timeline.duration, 3)
    end = int(gains.argmax())
    start = int(running[:end].argmin())
    return round(start / CELLS * timeline.duration, 3), round(end / CELLS * timeline.duration, 3)


def _density(attention: list[np.ndarray], timeline: Timeline) -> np.ndarray:
    """The attention to each cell of the video: over all timed streams, that to the row which is nearest."""
    instants = (np.arange(CELLS) + 0.5) / CELLS * timeline.duration
    density = np.zeros(CELLS)
    for weights, times in zip(attention, timeline.row_times, strict=True):
        if times is None or len(weights) != len(times):  # a resampler's positions have no times
            continue
        moments, moment_of = np.unique(times, return_inverse=True)  # a frame may have many tokens
        weights = np.bincount(moment_of, weights)
        nearest = np.abs(instants[:, None] - moments).argmin(1)
        covered = instants <= times[-1] + times[0]  # a video's sound may end before it does
        density += weights[nearest] * len(weights) * covered
    return density
