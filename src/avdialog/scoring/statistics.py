"""Error bars for scores, and for the difference between two.

A score is statistics for each question and a formula on their sums, so resampling is cheap.
The bootstrap draws the videos again with replacement, each with all of its questions.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
_CHUNK = 100  # resamples that are drawn at once


class Statistic(NamedTuple):
    """What a metric found: numbers for each question, and the formula that turns their sums into a score."""

    rows: np.ndarray  # [questions, columns]
    combine: Callable[[np.ndarray], np.ndarray]  # sums of rows [..., columns] -> scores [...]

    def score(self, questions: Sequence[int] | slice = slice(None)) -> float:
        return float(self.combine(self.rows[questions].sum(0)))

    def each(self) -> np.ndarray:
        return self.combine(self.rows)

    def counted(self) -> np.ndarray:
        """For each question, whether it has any part in the score."""
        return np.count_nonzero(self.rows, axis=1) > 0


def mean_of(sums: Sequence[float] | np.ndarray, counts: Sequence[float] | np.ndarray | None = None) -> Statistic:
    """The mean of one value for each question, or of `counts` values whose sum is given."""
    rows = np.column_stack([sums, np.ones(len(sums)) if counts is None else counts]).astype(float)
    return Statistic(rows, mean_from_sums)


def mean_of_some(values: Sequence[float | None]) -> Statistic:
    """The mean over the questions that have a value."""
    return mean_of([value or 0 for value in values], [value is not None for value in values])


def mean_from_sums(sums: np.ndarray) -> np.ndarray:
    """The sum of the values over the sum of their counts."""
    return sums[..., 0] / np.maximum(sums[..., 1], 1)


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
        # Each resample's draws get a range of their own, so that one bincount counts them all.
        draws = rng.integers(count, size=(_CHUNK, count)) + count * np.arange(_CHUNK)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=_CHUNK * count).reshape(_CHUNK, count)
        sums.append(times_drawn @ by_video)
    ends = np.cumsum([statistic.rows.shape[1] for statistic in statistics.values()])
    parts = np.split(np.vstack(sums), ends[:-1], axis=1)
    scores = {}
    for (name, statistic), part in zip(statistics.items(), parts, strict=True):
        # A resample with no question that counts in the score says nothing of it.
        scores[name] = np.where(part.any(1), statistic.combine(part), statistic.score())
    return scores


def interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(low), float(high)


class Difference(NamedTuple):
    """A difference between two systems, with its 95% interval."""

    value: float
    interval: tuple[float, float]
    p: float  # two-sided, that a difference as large arises between equally good systems


def paired_difference(value: float, samples: np.ndarray) -> Difference:
    """The interval and p-value of a difference, from its `samples` on the same resamples."""
    as_large = np.abs(samples - value) >= abs(value) - 1e-12
    return Difference(value, interval(samples), float(1 + as_large.sum()) / (1 + len(samples)))
