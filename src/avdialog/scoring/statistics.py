"""Scores, and how they vary with the test videos.

A score is statistics for each question and a formula on their sums, so resampling is cheap.
The bootstrap draws the videos again with replacement, each with all of its questions.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
_CHUNK = 100  # resamples that are drawn at once
_BOUNDS = {"CIDEr": (0, 10), "Judge_score": (0, 5), "Rating": (1, 5)}  # other scores go from 0 to 1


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


def mean_with_zeros(values: Sequence[float | None]) -> Statistic:
    """The mean over all questions, in which one without a value gets 0. A third column marks those."""
    rows = [[value or 0, 1, value is None] for value in values]
    return Statistic(np.array(rows, dtype=float), mean_from_sums)


def mean_from_sums(sums: np.ndarray) -> np.ndarray:
    """The sum of the values over the sum of their counts."""
    return sums[..., 0] / np.maximum(sums[..., 1], 1)


class Estimate(NamedTuple):
    """A system's score in one metric, with all that its error bars need."""

    runs: tuple[float, ...]  # each run's score
    samples: np.ndarray  # their mean on each resample
    by_video: np.ndarray  # their mean on each video; NaN where that has no part in the score
    bounds: tuple[float, float]  # the lowest and the highest possible score

    @property
    def score(self) -> float:
        return float(np.mean(self.runs))

    @property
    def videos(self) -> int:
        return int(np.isfinite(self.by_video).sum())


def estimates(statistics: Mapping[str, Statistic], videos: Sequence[str], seed: int) -> dict[str, Estimate]:
    """One run's estimate in each metric."""
    samples = resampled_scores(statistics, videos, seed)
    found = {}
    for name, statistic in statistics.items():
        by_video = statistic._replace(rows=_sums_by_video(statistic.rows, videos))
        scores = np.where(by_video.counted(), by_video.each(), np.nan)
        found[name] = Estimate((statistic.score(),), samples[name], scores, _bounds(name, statistic))
    return found


def mean_of_runs(runs: Sequence[Estimate]) -> Estimate:
    return Estimate(
        runs=tuple(run.score for run in runs),
        samples=np.mean([run.samples for run in runs], axis=0),
        by_video=np.ma.masked_invalid([run.by_video for run in runs]).mean(0).filled(np.nan),
        bounds=(min(run.bounds[0] for run in runs), max(run.bounds[1] for run in runs)),
    )


def _bounds(name: str, statistic: Statistic) -> tuple[float, float]:
    """The metric's range, widened to hold every value, as that of a user's own metric is not known."""
    values = [*_BOUNDS.get(name, (0, 1)), *statistic.each()[statistic.counted()].tolist()]
    return float(min(values)), float(max(values))


def _sums_by_video(rows: np.ndarray, videos: Sequence[str]) -> np.ndarray:
    names, video_of = np.unique(videos, return_inverse=True)
    sums = np.zeros((len(names), rows.shape[1]))
    np.add.at(sums, video_of, rows)
    return sums


def resampled_scores(statistics: Mapping[str, Statistic], videos: Sequence[str], seed: int) -> dict[str, np.ndarray]:
    """Each metric's score on every resample. The same videos and seed give the same draws, which pairs systems."""
    by_video = _sums_by_video(np.hstack([statistic.rows for statistic in statistics.values()]), videos)
    count = len(by_video)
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
