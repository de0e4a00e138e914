"""Scores with error bars, and comparisons of systems.

A metric is statistics for each question and a formula on their sums, so resampling is cheap.
The bootstrap draws the videos again with replacement, each with all of its questions.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from avdialog import __version__
from avdialog.errors import UserError
from avdialog.files.formats import stamp
from avdialog.files.videos import video_key

log = logging.getLogger(__name__)


RESAMPLES = 2000
_CHUNK = 100


class Statistic(NamedTuple):
    """A metric: statistics for each question, and the formula that turns their sums into a score."""

    rows: np.ndarray  # [questions, columns]
    combine: Callable[[np.ndarray], np.ndarray]  # sums of rows [..., columns] -> scores [...]

    def score(self, questions: Sequence[int] | slice = slice(None)) -> float:
        return float(self.combine(self.rows[questions].sum(0)))

    def each(self) -> np.ndarray:
        return self.combine(self.rows)


def mean_of(sums: Sequence[float], counts: Sequence[float] | None = None) -> Statistic:
    """The mean of one value for each question, or of `counts` values whose sum is given."""
    rows = np.column_stack([sums, np.ones(len(sums)) if counts is None else counts]).astype(float)
    return Statistic(rows, lambda total: total[..., 0] / np.maximum(total[..., 1], 1))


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
    """A difference between two systems, with its 95% interval."""

    value: float
    interval: tuple[float, float]
    p: float  # two-sided, that a difference as large arises between equally good systems


def paired_difference(value: float, samples: np.ndarray) -> Difference:
    """The interval and p-value of a difference, from its `samples` on the same resamples."""
    as_large = np.abs(samples - value) >= abs(value) - 1e-12
    return Difference(value, interval(samples), float(1 + as_large.sum()) / (1 + len(samples)))


METRIC_ORDER = ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "IoU-1", "IoU-2", "WUPS"]
METRIC_ORDER += ["BLEU", "Accuracy", "Exact"]


class Item(NamedTuple):
    """One question with its answer and references."""

    video: str
    key: str  # with the video, names the question: its turn from 0, or the benchmark's own id
    question: str
    answer: str
    references: list[str]
    kind: str = ""  # the type of question
    turn: int | None = None  # counted from 1, where questions come in dialogs


def by_type(statistic: Statistic, items: Sequence[Item], groups: Callable[[str], list[str]]) -> dict[str, float]:
    """The score of each group that `groups` puts a kind of question in."""
    members: dict[str, list[int]] = {}
    for index, item in enumerate(items):
        for group in set(groups(item.kind)):
            members.setdefault(group, []).append(index)
    return {group: statistic.score(members[group]) for group in sorted(members)}


@dataclass
class Scored:
    """A system's answers with their scores, whatever the benchmark."""

    benchmark: str
    items: list[Item]
    statistics: dict[str, Statistic]
    references: str  # how many for each question, and their fingerprint
    marks: list[str] = field(default_factory=list)  # why the scores cannot be set beside published ones
    extras: dict[str, dict[str, float]] = field(default_factory=dict)  # values to show beside the scores
    official: bool = False  # whether the references are known to be the organisers'
    main_metric: str = "CIDEr"
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # each system's scores on this benchmark
    floor: Statistic | None = None  # the main metric of the commonest answer for each kind of question
    floor_from: str = ""  # where those are the commonest: "training" or "references"

    @property
    def metrics(self) -> list[str]:
        """Ours in their usual order, then the user's own."""
        return [name for name in dict.fromkeys([*METRIC_ORDER, *self.statistics]) if name in self.statistics]

    def add_metrics(self, functions: Mapping[str, Callable[[Item], float]]) -> "Scored":
        """Add metrics that are the mean of a function of each item."""
        for name, function in functions.items():
            if name in (*METRIC_ORDER, self.main_metric):
                raise UserError(f"A metric of your own cannot be named {name}.")
            values = [function(item) for item in self.items]
            for item, value in zip(self.items, values, strict=True):
                if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                    raise UserError(f"The metric {name} must give a number, and gave {value!r} for {item.answer!r}.")
            self.statistics[name] = mean_of(values)
        return self

    @property
    def videos(self) -> list[str]:
        """Each item's video, spelled one way."""
        spellings: dict[str, str] = {}
        return [spellings.setdefault(video_key(item.video), item.video) for item in self.items]

    @property
    def scores(self) -> dict[str, float]:
        return {name: self.statistics[name].score() for name in self.metrics}

    @property
    def signature(self) -> str:
        parts = [self.benchmark, f"n:{len(self.items)}", f"refs:{self.references}", *self.marks]
        return "|".join([*parts, f"avdialog:{__version__}"])

    def groups(self, label: Callable[[Item], str]) -> dict[str, list[int]]:
        """The indices of the items with each label."""
        found: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            found.setdefault(label(item), []).append(index)
        return dict(sorted(found.items()))

    def resampled(self, metric: str, chosen: Sequence[int]) -> tuple[float, np.ndarray]:
        """A metric on the chosen items, and on each resample of their videos."""
        statistic, videos = self.statistics[metric], self.videos
        part = statistic._replace(rows=statistic.rows[chosen])
        return part.score(), resampled_scores({metric: part}, [videos[index] for index in chosen], seed=0)[metric]

    def summary(self, seed: int = 0) -> dict[str, Any]:
        """The scores with their intervals and signature: the content of `scores.json`."""
        if (count := len(set(self.videos))) < 10:
            log.warning("Intervals come from resampling videos, and with only %d they are too narrow.", count)
        samples = resampled_scores(self.statistics, self.videos, seed)
        return {
            **stamp("scores"),
            "scores": self.scores,
            "intervals": {name: interval(samples[name]) for name in self.metrics},
            "bootstrap": {"level": 0.95, "resamples": RESAMPLES, "seed": seed},
            "signature": self.signature,
            "main_metric": self.main_metric,
            **self.extras,
            **self._floor(samples[self.main_metric], seed),
        }

    def _floor(self, samples: np.ndarray, seed: int) -> dict[str, Any]:
        if self.floor is None:
            return {}
        score, theirs = self.floor.score(), resampled_scores({"": self.floor}, self.videos, seed)[""]
        lead = paired_difference(self.scores[self.main_metric] - score, samples - theirs)
        return {
            "floor": {"score": score, "interval": interval(theirs), "from": self.floor_from, "lead": lead._asdict()}
        }


def compare(systems: Mapping[str, Sequence[Scored]], seed: int = 0, published: bool = False) -> dict[str, Any]:
    """Each system's scores, and its differences from the first. Resamples draw the videos, and a system's seeds."""
    everyone = [scored for runs in systems.values() for scored in runs]
    first = everyone[0]
    if other := next((scored for scored in everyone if scored.references != first.references), None):
        raise UserError(f"These were scored against different references: {first.signature} and {other.signature}.")
    metrics = [metric for metric in first.metrics if all(metric in scored.statistics for scored in everyone)]
    results: dict[str, Any] = {}
    baseline = None
    for name, runs in systems.items():
        samples = _resampled_means(runs, metrics, seed)
        values = {metric: [scored.statistics[metric].score() for scored in runs] for metric in metrics}
        means = {metric: float(np.mean(values[metric])) for metric in metrics}
        results[name] = {
            "runs": len(runs),
            "scores": means,
            "intervals": {metric: interval(samples[metric]) for metric in metrics},
            "signatures": sorted({scored.signature for scored in runs}),
        }
        if len(runs) > 1:
            results[name]["spread"] = {metric: float(np.std(values[metric], ddof=1)) for metric in metrics}
        if baseline is None:
            baseline = means, samples
        else:
            first_means, first_samples = baseline
            differences = (paired_difference(means[m] - first_means[m], samples[m] - first_samples[m]) for m in metrics)
            results[name]["difference"] = {m: each._asdict() for m, each in zip(metrics, differences, strict=True)}
    if published and not first.published and any("not-comparable" in mark for mark in first.marks):
        raise UserError(f"Published scores need the official references, and these are {first.signature}.")
    floor = {first.main_metric: first.floor.score()} if first.floor else {}
    quoted = {"published": first.published if published else {}, "floor": floor, "floor_from": first.floor_from}
    return {"systems": results, **quoted}


def _resampled_means(runs: Sequence[Scored], metrics: list[str], seed: int) -> dict[str, np.ndarray]:
    samples = [resampled_scores(scored.statistics, scored.videos, seed) for scored in runs]
    # Seeded by the answers: systems draw their runs independently, yet a system set against itself draws alike.
    identity = int(abs(sum(scored.statistics[scored.main_metric].score() for scored in runs)) * 1e9)
    drawn = np.random.default_rng([seed, identity]).integers(len(runs), size=(len(runs), RESAMPLES))
    return {
        metric: np.take_along_axis(np.array([s[metric] for s in samples]), drawn, axis=0).mean(0) for metric in metrics
    }
