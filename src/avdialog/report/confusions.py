"""Confusion matrices, for questions that have few different answers."""

from collections.abc import Sequence
from typing import NamedTuple

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no
from avdialog.scoring.scored import Item, Scored

MOST_LABELS = 12


class Confusions(NamedTuple):
    """How often each right answer got each answer."""

    title: str
    labels: list[str]
    counts: list[list[int]]  # [right answer, given answer], with a last column for any other answer


def confusion_matrices(scored: Scored) -> list[Confusions]:
    """One for all questions if their answers are few, and else one for each kind whose answers are."""
    counted = scored.statistics[scored.main_metric].counted()
    items = [item for item, counts in zip(scored.items, counted, strict=True) if counts]
    whole = _confusions("all questions", items)
    if whole:
        return [whole]
    matrices = []
    for kind, members in scored.groups(lambda item: item.kind).items():
        matrices.append(_confusions(kind, [scored.items[index] for index in members if counted[index]]))
    return [matrix for matrix in matrices if matrix]


def _confusions(title: str, items: Sequence[Item]) -> Confusions | None:
    labels: list[str] = []
    for text in sorted({item.references[0] for item in items}):
        if _index_of(text, labels) == len(labels):
            labels.append(text)
        if len(labels) > MOST_LABELS:
            return None
    if len(labels) < 2 or len(items) < 2 * len(labels):  # most answers would come only once
        return None

    is_yes_or_no = all(is_exact_match(label, "yes") or is_exact_match(label, "no") for label in labels)
    counts = [[0] * (len(labels) + 1) for _ in labels]
    for item in items:
        right = _index_of(item.references[0], labels)
        answer = item.answer
        if is_yes_or_no:
            answer = {True: "yes", False: "no", None: ""}[parse_yes_no(answer)]
        is_right = any(is_exact_match(answer, reference) for reference in item.references)
        counts[right][right if is_right else _index_of(answer, labels)] += 1
    return Confusions(title, labels, counts)


def _index_of(text: str, labels: list[str]) -> int:
    """The label that the text spells, or one past the last."""
    matches = (index for index, label in enumerate(labels) if text == label or is_exact_match(text, label))
    return next(matches, len(labels))
