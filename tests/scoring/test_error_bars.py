"""Seeded simulations, on synthetic scores: intervals cover the truth, and equal systems are seldom told apart."""

from functools import cache

import numpy as np
import pytest

from avdialog.ratings import RatedAnswers, correlate
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.error_bars import critical_t, difference, interval, percentiles
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Estimate, estimates, mean_of

TRIALS = 400
LUCK = {  # of training, with mean 0 and deviation 1
    "normal": lambda rng, count: rng.normal(size=count),
    "skewed": lambda rng, count: (2 - rng.gamma(2, size=count)) / np.sqrt(2),  # now and then, a seed is far worse
}


@cache
def draws(videos):
    """How often each resample draws each video, over their number."""
    return np.random.default_rng(0).multinomial(videos, np.full(videos, 1 / videos), size=300) / videos


def estimate_of(values, bounds=(0, 1)):
    """The estimate for values [runs, videos], from fewer resamples than usual."""
    by_video = values.mean(0)
    return Estimate(tuple(values.mean(1)), draws(len(by_video)) @ by_video, by_video, bounds)


def trained(rng, ease, seeds, deviation, luck="normal"):
    """A system that is right on three questions of each video with the chance `ease`. No seeds make it pretrained."""
    lucks = deviation * LUCK[luck](rng, seeds) if seeds else np.zeros(1)
    return estimate_of(rng.binomial(3, np.clip(ease + lucks[:, None], 0, 1)) / 3)


def covers(bounds, truth):
    return bounds[0] <= truth <= bounds[1]


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (5, 5), (2, 5), (2, 0), (3, 0), (5, 0)])
@pytest.mark.parametrize(
    ("videos", "deviation", "luck"),
    [(12, 0.1, "normal"), (80, 0, "normal"), (80, 0.1, "skewed"), (400, 0.03, "normal"), (400, 0.1, "skewed")],
)
def test_error_bars_over_seeds_hold(seeds, videos, deviation, luck):
    rng = np.random.default_rng(0)
    told_apart = covered = difference_covered = 0
    for _ in range(TRIALS):
        ease = rng.uniform(0.45, 0.75, videos)
        first, second = (trained(rng, ease, count, deviation, luck) for count in seeds)
        found = difference(first, second)
        low, high = interval(first)
        assert 0 <= low <= first.score <= high <= 1
        told_apart += found.p < 0.05
        covered += covers((low, high), 0.6)
        difference_covered += covers(found.interval, 0)
    assert told_apart <= 0.08 * TRIALS and told_apart + difference_covered == TRIALS
    assert covered >= 0.92 * TRIALS


@pytest.mark.parametrize(
    ("seeds", "lead", "power"), [((2, 2), 0.3, 0.6), ((3, 3), 0.15, 0.8), ((5, 5), 0.09, 0.8), ((3, 0), 0.18, 0.8)]
)
def test_a_real_lead_is_found(seeds, lead, power):
    """The seeds' deviation is 3 points."""
    rng = np.random.default_rng(0)
    found = []
    for _ in range(TRIALS):
        ease = rng.uniform(0.3, 0.6, 400)
        found.append(difference(trained(rng, ease + lead, seeds[0], 0.03), trained(rng, ease, seeds[1], 0.03)))
    assert np.mean([each.p < 0.05 for each in found]) > power
    assert np.mean([covers(each.interval, lead) for each in found]) >= 0.92


@pytest.mark.parametrize("videos", [10, 15, 30])
@pytest.mark.parametrize("accuracy", [0.03, 0.2, 0.5, 0.9, 0.99])
def test_one_run_on_few_videos(videos, accuracy):
    rng = np.random.default_rng(0)
    runs = [estimate_of(1.0 * (rng.random((1, videos)) < accuracy)) for _ in range(TRIALS + 1)]
    never_right = estimate_of(np.zeros((1, videos)))
    assert np.mean([covers(interval(run), accuracy) for run in runs]) >= 0.92
    assert np.mean([covers(difference(run, never_right).interval, accuracy) for run in runs]) >= 0.92
    assert np.mean([difference(runs[n], runs[n + 1]).p < 0.05 for n in range(TRIALS)]) <= 0.08


def scored(values, metric="Accuracy"):
    items = [Item(str(n), "0", "", "", []) for n in range(len(values))]
    return Scored("plain", items, {metric: mean_of(values)}, "1", main_metric=metric)


@pytest.mark.parametrize("videos", [1, 10, 1000])
@pytest.mark.parametrize(("metric", "worst", "best"), [("Accuracy", 0, 1), ("Rating", 1, 5)])
def test_all_right_or_all_wrong_is_no_certainty(videos, metric, worst, best):
    right, wrong = (scored([value] * videos, metric) for value in (best, worst))
    doubt = (best - worst) * (1 - 0.05 ** (1 / videos))  # so many could be wrong unseen, once in 20 times
    low, high = right.summary()["intervals"][metric]
    assert worst <= low < best - doubt and high == best
    low, high = wrong.summary()["intervals"][metric]
    assert low == worst and worst + doubt < high <= best
    low, high = compare_scores({"a": [right], "b": [right]})["systems"]["b"]["difference"][metric]["interval"]
    assert low < 0 < high


def test_one_run_on_many_videos_has_the_percentiles_of_its_resamples():
    values = np.random.default_rng(0).exponential(size=1710)
    estimate = estimates({"CIDEr": mean_of(values)}, list(map(str, range(1710))), seed=0)["CIDEr"]
    assert interval(estimate) == percentiles(estimate.samples)


@pytest.mark.parametrize(("degrees", "level", "t"), [(1, 0.05, 12.706), (2, 0.01, 9.925), (9, 0.001, 4.781)])
def test_critical_t_is_that_of_the_tables(degrees, level, t):
    assert critical_t(degrees, level) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize(
    ("videos", "one_seed", "untested"), [(9, [], "few videos"), (10, ["a"], "one seed"), (10, ["b"], "one seed")]
)
def test_a_difference_that_cannot_be_tested_has_no_p(videos, one_seed, untested):
    systems = {"a": [scored([0] * videos)], "b": [scored([1] * videos)]}
    found = compare_scores(systems, one_seed=one_seed)["systems"]["b"]["difference"]["Accuracy"]
    assert (found["value"], found["p"], found["untested"]) == (1, None, untested)


def test_a_correlation_of_few_answers_is_covered():
    rng = np.random.default_rng(0)
    items = [Item(str(n), "0", "what?", "a dog", ["a dog"]) for n in range(10)]
    covered = []
    for _ in range(100):
        values, noise = rng.normal(size=(2, 10))
        metric = Metric(lambda _, values=values: {"own": mean_of(values)})
        found = correlate(RatedAnswers(items, 0.6 * values + 0.8 * noise), [metric], meteor=False)
        covered.append(covers(found["own"]["pearson"]["interval"], 0.6))
    assert np.mean(covered) >= 0.92
