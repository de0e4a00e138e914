"""A page of the questions on which two systems differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avdialog.files.atomic import write_text
from avdialog.report.comparison import MINOR_METRICS, Comparison, comparison_table
from avdialog.report.plots import TEMPLATES
from avdialog.report.tables import Table, label_of, points
from avdialog.scoring.comparison import paired_indices
from avdialog.scoring.scored import Item

RIGHT_OR_WRONG = ("Accuracy", "Judge_accuracy", "Correct")  # the first of these that both systems have decides
MARGIN = 0.5


class Pair(NamedTuple):
    """One question, with both systems' answers and their values."""

    item: Item
    answers: list[str]
    scores: list[float]

    @property
    def kind(self) -> str:
        return self.item.kind or "other"

    @property
    def winner(self) -> int | None:
        if abs(self.scores[0] - self.scores[1]) < MARGIN:
            return None
        return int(self.scores[1] > self.scores[0])


def write_differences(path: Path, comparison: Comparison) -> None:
    names = list(comparison.scored)
    shared = list(comparison.results["systems"][names[0]]["scores"])
    main_metric = comparison.scored[names[0]][0].main_metric
    metric = next((name for name in RIGHT_OR_WRONG if name in shared), main_metric)
    pairs = _pairs(comparison, metric)
    page = TEMPLATES.get_template("differences.html.jinja").render(
        title=" against ".join(names),
        names=names,
        scores=comparison_table(comparison.results, [name for name in shared if name not in MINOR_METRICS]),
        notes=comparison.notes,
        metric=label_of(metric),
        is_overlap=metric not in RIGHT_OR_WRONG,
        has_runs=any(len(runs) > 1 for runs in comparison.scored.values()),
        kinds=_by_kind(pairs, names),
        rows=[pair for pair in pairs if pair.winner is not None],
    )
    write_text(path, page)


def _pairs(comparison: Comparison, metric: str) -> list[Pair]:
    """The questions that have a value of the metric in every run."""
    runs = [run for theirs in comparison.scored.values() for run in theirs]
    first_count = len(next(iter(comparison.scored.values())))
    sides = [slice(0, first_count), slice(first_count, None)]
    values_by_run = [run.values(metric) for run in runs]
    pairs = []
    for indices in paired_indices(runs):
        items = [run.items[index] for run, index in zip(runs, indices, strict=True)]
        values = np.array([theirs[index] for theirs, index in zip(values_by_run, indices, strict=True)], float)
        if np.isnan(values).any():
            continue
        pair = Pair(items[0], [], [])
        for side in sides:
            mean = values[side].mean()
            pair.scores.append(float(mean))
            pair.answers.append(items[side][np.abs(values[side] - mean).argmin()].answer)
        pairs.append(pair)
    return pairs


def _by_kind(pairs: Sequence[Pair], names: list[str]) -> Table:
    by_kind: dict[str, list[Pair]] = {}
    for pair in pairs:
        by_kind.setdefault(pair.kind, []).append(pair)
    groups = [("all", list(pairs)), *((kind, by_kind[kind]) for kind in sorted(by_kind))]
    rows = []
    for kind, members in groups:
        if not members:
            continue
        means = np.mean([pair.scores for pair in members], axis=0)
        wins = [sum(pair.winner == side for pair in members) for side in (0, 1)]
        rows.append([kind, str(len(members)), *map(points, means), *map(str, wins)])
    return Table(["kind of question", "n", *names, *(f"{name} wins" for name in names)], rows)
