"""Error bars: the test videos are drawn again with replacement, each with all of its questions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from avdialog.scoring.statistic import Statistic

RESAMPLES = 2000
_CHUNK = 100


def resampled_scores(statistics: Mapping[str, Statistic], videos: Sequence[str], seed: int) -> dict[str, np.ndarray]:
    """Each metric's score on every resample. The same videos and seed give the same draws, which pairs systems."""
    names, video_of = np.unique(videos, return_inverse=True)
    count = len(names)
    columns = np.hstack([statistic.rows for statistic in statistics.values()])
    by_video = np.zeros((count, columns.shape[1]))
    np.add.at(by_video, video_of, columns)
    rng = np.random.default_rng(seed)
    sums = []
    for _ in range(RESAMPLES // _CHUNK):
        draws = rng.integers(count, size=(_CHUNK, count)) + count * np.arange(_CHUNK)[:, None]
        sums.append(np.bincount(draws.ravel(), minlength=_CHUNK * count).reshape(_CHUNK, count) @ by_video)
    ends = np.cumsum([statistic.rows.shape[1] for statistic in statistics.values()])
    parts = np.split(np.vstack(sums), ends[:-1], axis=1)
    return {name: statistic.combine(part) for (name, statistic), part in zip(statistics.items(), parts, strict=True)}


def interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)


class Difference(NamedTuple):
    value: float
    interval: tuple[float, float]
    p: float  # two-sided, that a difference as large arises between equally good systems


def paired_difference(value: float, samples: np.ndarray) -> Difference:
    """`samples` are the differences between two systems on the same resamples."""
    as_large = np.abs(samples - value) >= abs(value) - 1e-12
    return Difference(value, interval(samples), float(1 + as_large.sum()) / (1 + len(samples)))
