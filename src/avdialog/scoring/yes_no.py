"""The scores of questions whose answer is yes or no."""

from collections.abc import Sequence

import numpy as np

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no
from avdialog.scoring.scored import Item
from avdialog.scoring.statistics import Statistic, mean_of


def truth_of(references: Sequence[str]) -> bool | None:
    """True if the references are just "yes" or "true", False if "no" or "false", and None for any other question."""
    for word, truth in (("yes", True), ("no", False), ("true", True), ("false", False)):
        if all(is_exact_match(reference, word) for reference in references):
            return truth
    return None


def is_yes_or_no(references: Sequence[Sequence[str]]) -> bool:
    """Whether most of the questions are, which makes them a benchmark of that kind."""
    return sum(truth_of(each) is not None for each in references) > len(references) / 2


def yes_no_statistics(items: Sequence[Item]) -> dict[str, Statistic]:
    """Yes is the positive class. A reply that says neither is wrong, and other questions do not count."""
    truths = [truth_of(item.references) for item in items]
    replies = [parse_yes_no(item.answer) for item in items]
    counts = np.array([truth is not None for truth in truths])
    is_right = counts & np.array([reply == truth for reply, truth in zip(replies, truths, strict=True)])
    says_yes = counts & np.array([reply is True for reply in replies])
    is_yes = np.array([truth is True for truth in truths])
    true_positive = says_yes & is_yes
    return {
        "Accuracy": mean_of(is_right, counts),
        "Precision": mean_of(true_positive, says_yes),
        "Recall": mean_of(true_positive, is_yes),
        "F1": mean_of(2 * true_positive, says_yes.astype(int) + is_yes),  # 2 TP / (2 TP + FP + FN)
        "Yes_share": mean_of(says_yes, counts),
    }


def count_unparsed(items: Sequence[Item]) -> dict[str, float]:
    replies = [parse_yes_no(item.answer) for item in items if truth_of(item.references) is not None]
    return {"total": len(replies), "unparsed": replies.count(None)}


def majority_statistic(items: Sequence[Item]) -> Statistic:
    """The accuracy of always giving the commoner answer."""
    truths = [truth_of(item.references) for item in items]
    guess = "yes" if truths.count(True) >= truths.count(False) else "no"
    return yes_no_statistics([item._replace(answer=guess) for item in items])["Accuracy"]
