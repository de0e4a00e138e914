"""95% intervals and p-values, which cover the choice of test videos and, with several runs, the luck of training.

Each of the two gives a margin of its own, and they add as the sides of a right triangle do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from avdialog.scoring.statistics import Estimate

SIGNIFICANT = 0.05
MANY_VIDEOS = 30  # resamples alone suffice where a score lies so many videos' worth from both ends of its range
SKEW = 0.3  # widens the margin over seeds, since a few of them seldom show their long tail

_LEVELS = np.union1d(np.geomspace(1e-4, 1, 200), [SIGNIFICANT])  # the p-values that are tried

Interval = tuple[float, float]


class Difference(NamedTuple):
    """A difference between two systems, with its 95% interval."""

    value: float
    interval: Interval
    p: float  # two-sided, that a difference as large arises between equally good systems


def interval(estimate: Estimate) -> Interval:
    """Where the system's score on endless videos lies, and with several runs, their mean over endless seeds."""
    low, high = percentiles(estimate.samples) if _has_many_videos(estimate) else _wilson(estimate)
    if len(estimate.runs) == 1:
        return low, high
    over_seeds = _margin_over_seeds(estimate.runs, (), SIGNIFICANT)
    low = estimate.score - np.hypot(estimate.score - low, over_seeds)
    high = estimate.score + np.hypot(high - estimate.score, over_seeds)
    return _within(estimate.bounds, low, high)


def difference(first: Estimate, second: Estimate) -> Difference:
    """How far `first` lies above `second`. Both must come from the same resamples."""
    value = first.score - second.score
    samples = first.samples - second.samples
    if all(len(each.runs) == 1 and _has_many_videos(each) for each in (first, second)):
        as_large = np.abs(samples - value) >= abs(value) - 1e-12
        return Difference(value, percentiles(samples), float(1 + as_large.sum()) / (1 + len(samples)))

    reach = max(first.bounds[1], second.bounds[1]) - min(first.bounds[0], second.bounds[0])
    videos = min(first.videos, second.videos)
    if videos < 2:
        return Difference(value, (-reach, reach), 1.0)
    # Few videos may all happen to agree. So two more are supposed, one won by each system.
    supposed = 2 * _usual_gap(first, second, reach) ** 2 / videos
    variance = (videos * samples.var() + supposed) / (videos - 1)
    over_videos = critical_t(videos - 1, _LEVELS) * np.sqrt(variance)
    margins = np.hypot(over_videos, _margin_over_seeds(first.runs, second.runs, _LEVELS))
    margin = np.interp(SIGNIFICANT, _LEVELS, margins)
    p = np.interp(abs(value), margins[::-1], _LEVELS[::-1])  # the level at which the interval just reaches zero
    return Difference(value, _within((-reach, reach), value - margin, value + margin), float(p))


def percentiles(samples: np.ndarray) -> Interval:
    low, high = np.quantile(samples, [SIGNIFICANT / 2, 1 - SIGNIFICANT / 2])
    return float(low), float(high)


def critical_t(degrees: float, level: float | np.ndarray) -> np.ndarray:
    """What Student's |t| exceeds with the chance `level`. For t = √degrees · tan a, a's density is cos^(degrees-1)."""
    degrees = min(degrees, 1000)  # more change nothing that is shown
    angles = np.linspace(0, np.pi / 2, 2001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    below = np.append(0, density.cumsum()) / density.sum()
    return np.sqrt(degrees) * np.tan(np.interp(1 - level, below, angles))


def _share(estimate: Estimate) -> float:
    """The score, on a scale from 0 at the lowest possible one to 1 at the highest."""
    lowest, highest = estimate.bounds
    return (estimate.score - lowest) / (highest - lowest)


def _has_many_videos(estimate: Estimate) -> bool:
    share = _share(estimate)
    return estimate.videos * min(share, 1 - share) >= MANY_VIDEOS


def _wilson(estimate: Estimate) -> Interval:
    """Wilson's interval with continuity correction, for as many coin tosses as would vary like the resamples."""
    if estimate.videos < 2:
        return estimate.bounds
    lowest, highest = estimate.bounds
    width = highest - lowest
    share = _share(estimate)
    variance = estimate.samples.var() / width**2 * estimate.videos / (estimate.videos - 1)
    is_constant = variance < 1e-8 or not 0 < share < 1  # BLEU is never quite 0
    tosses = estimate.videos if is_constant else share * (1 - share) / variance
    pull = critical_t(estimate.videos - 1, SIGNIFICANT) ** 2 / tosses

    ends = []
    for side in (-1, 1):
        start = np.clip(share + side / (2 * tosses), 0, 1)
        end = (start + pull / 2 + side * np.sqrt(pull * start * (1 - start) + pull**2 / 4)) / (1 + pull)
        ends.append(lowest + width * round(end, 12))  # so that a score at an end of its range is inside
    return _within(estimate.bounds, *ends)


def _usual_gap(first: Estimate, second: Estimate, reach: float) -> float:
    """How far apart two systems are on the videos where they differ, or else how far they could be."""
    gaps = np.abs(first.by_video - second.by_video)
    gaps = gaps[gaps > 1e-12]
    return float(np.sqrt(np.mean(gaps**2))) if len(gaps) else reach


def _margin_over_seeds(first: Sequence[float], second: Sequence[float], level: float | np.ndarray) -> np.ndarray:
    """Welch's margin for the difference of two means of runs. A side with fewer than two counts as exact."""
    sides = [runs for runs in (first, second) if len(runs) > 1 and np.ptp(runs) > 0]
    if not sides:
        return np.zeros_like(level)
    variances = np.array([np.var(runs, ddof=1) / len(runs) for runs in sides])
    degrees = np.array([len(runs) - 1 for runs in sides])
    welch = variances.sum() ** 2 / (variances**2 / degrees).sum()
    joint = min(welch, 2 * degrees.min())  # Welch trusts the side with fewer seeds too much where they happen to agree

    # The long tails of two sides cancel as far as these vary alike.
    errors = np.sqrt(variances)
    uncancelled = np.ptp(errors) if len(sides) == 2 else errors[0]
    return critical_t(joint, level) * (np.sqrt(variances.sum()) + SKEW * uncancelled)


def _within(bounds: Interval, low: float, high: float) -> Interval:
    return float(max(low, bounds[0])), float(min(high, bounds[1]))
