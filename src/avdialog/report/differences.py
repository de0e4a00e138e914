"""A page of the questions on which two systems differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avdialog.files.atomic import write_text
from avdialog.report.compare import Comparison
from avdialog.report.figures import TEMPLATES, Players
from avdialog.report.groups import guessed_types_note
from avdialog.report.render import Table, label_of, points
from avdialog.scoring.comparison import paired_indices
from avdialog.scoring.dialogs import JUDGES, RIGHT
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import Item, Scored

ACCURACY = "Accuracy"
WRONG = 0.25  # the credit up to which an answer is wrong
MARGIN = RIGHT - WRONG


class Marked(NamedTuple):
    """One run's answer to a question."""

    item: Item
    credit: float | None  # how right it is, from 0 to 1; None if nothing tells
    score: float | None  # by the page's metric

    @property
    def is_right(self) -> bool:
        return self.credit is not None and self.credit >= RIGHT

    @property
    def is_wrong(self) -> bool:
        return self.credit is not None and self.credit <= WRONG


class Pair(NamedTuple):
    """One question, with each system's verdicts: one for each of its runs."""

    sides: list[list[Marked]]

    @property
    def item(self) -> Item:
        return self.sides[0][0].item

    @property
    def kind(self) -> str:
        return self.item.kind or "other"

    @property
    def shown(self) -> list[Marked]:
        """Each system's middle run, which is right only if most of them are."""
        in_order = [sorted(side, key=lambda run: (run.credit or 0, run.score or 0)) for side in self.sides]
        return [side[(len(side) - 1) // 2] for side in in_order]

    @property
    def winner(self) -> int | None:
        first, second = self.shown
        for side, (own, other) in enumerate([(first, second), (second, first)]):
            if own.is_right and (own.credit or 0) - (other.credit or 0) >= MARGIN:
                return side
        return None

    @property
    def differs(self) -> bool:
        """False where both are right, or say the same."""
        first, second = self.shown
        if self.winner is not None:
            return True
        is_same = first.item.answer == second.item.answer or is_exact_match(first.item.answer, second.item.answer)
        return not (is_same or (first.is_right and second.is_right))


def write_differences(path: Path, comparison: Comparison, videos: Path | None = None) -> None:
    """`videos` is a folder of the video files, for those that the evaluations do not know or that have moved."""
    names = list(comparison.scored)
    shared = list(comparison.results["systems"][names[0]]["scores"])
    deciding = [name for name in (ACCURACY, *JUDGES) if name in shared]
    metric = deciding[0] if deciding else comparison.scored[names[0]][0].main_metric
    pairs = _pairs(comparison, deciding, metric)
    guessed_types = comparison.scored[names[0]][0].guessed_types
    page = TEMPLATES.get_template("differences.html.jinja").render(
        title=" against ".join(names),
        names=names,
        scores=comparison.table(),
        notes=comparison.notes,
        metric=label_of(metric),
        deciding=deciding,
        has_runs=any(len(runs) > 1 for runs in comparison.scored.values()),
        kinds=_by_kind(pairs, names),
        kinds_note=guessed_types_note(guessed_types) if guessed_types else "",
        rows=sorted((pair for pair in pairs if pair.differs), key=lambda pair: pair.winner is None),
        players=Players(path.parent, [pair.item.video for pair in pairs], comparison.evaluations, videos),
    )
    write_text(path, page)


def _pairs(comparison: Comparison, deciding: Sequence[str], metric: str) -> list[Pair]:
    first_runs, second_runs = comparison.scored.values()
    runs = [*first_runs, *second_runs]
    verdicts_by_run = [_verdicts(run, deciding, metric) for run in runs]
    pairs = []
    for indices in paired_indices(runs):
        verdicts = [theirs[index] for theirs, index in zip(verdicts_by_run, indices, strict=True)]
        pairs.append(Pair([verdicts[: len(first_runs)], verdicts[len(first_runs) :]]))
    return pairs


def _verdicts(run: Scored, deciding: Sequence[str], metric: str) -> list[Marked]:
    """An answer's credit is the first that it has: its accuracy, 1 if it equals a reference, or a judge's."""
    sources = [run.values(name) for name in deciding]
    exact = [1.0 if _equals_a_reference(item) else None for item in run.items]
    sources.insert(1 if ACCURACY in deciding else 0, exact)
    verdicts = []
    for item, score, *values in zip(run.items, run.values(metric), *sources, strict=True):
        credit = next((value for value in values if value is not None), None)
        verdicts.append(Marked(item, credit, score))
    return verdicts


def _equals_a_reference(item: Item) -> bool:
    return any(is_exact_match(item.answer, reference) for reference in item.references)


def _by_kind(pairs: Sequence[Pair], names: list[str]) -> Table:
    by_kind: dict[str, list[Pair]] = {}
    for pair in pairs:
        by_kind.setdefault(pair.kind, []).append(pair)
    groups = [("all", list(pairs)), *((kind, by_kind[kind]) for kind in sorted(by_kind))]
    rows = []
    for kind, members in groups:
        means = [_mean_score(members, side) for side in (0, 1)]
        wins = [sum(pair.winner == side for pair in members) for side in (0, 1)]
        rows.append([kind, str(len(members)), *means, *map(str, wins)])
    return Table(["kind of question", "n", *names, *(f"{name} wins" for name in names)], rows)


def _mean_score(pairs: Sequence[Pair], side: int) -> str:
    scores = [run.score for pair in pairs for run in pair.sides[side] if run.score is not None]
    return points(float(np.mean(scores))) if scores else "–"
