"""An evaluation's sibling: the one beside it that differs only in whose answers the earlier turns had."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from avdialog.errors import UserError
from avdialog.runs.evaluations import SCORES, Evaluation, EvaluationRecord

HISTORY = "decode.history"


def sibling_of(evaluation: Evaluation) -> Evaluation | None:
    """The evaluation in the same parent folder with the same weights, questions and settings, but the other history."""
    if not evaluation.has_scores:
        return None
    for path in sorted(evaluation.folder.resolve().parent.glob(f"*/{SCORES}")):
        with suppress(UserError):  # damaged, or none of ours
            other = Evaluation(path.parent)
            if _are_siblings(evaluation.record, other.record):
                return other
    return None


def _are_siblings(first: EvaluationRecord, second: EvaluationRecord) -> bool:
    if first.protocol.history == second.protocol.history:
        return False
    with_first_history = second.protocol.model_copy(update={"history": first.protocol.history})
    is_same_model = first.weights is not None and (first.weights, first.code) == (second.weights, second.code)
    is_same_data = first.data == second.data or None in (first.data, second.data)  # 0.3.0 recorded none
    is_asked_alike = other_settings(first.changed_settings) == other_settings(second.changed_settings)
    return first.protocol.matches(with_first_history) and is_same_model and is_same_data and is_asked_alike


def other_settings(changed: Mapping[str, Any]) -> dict[str, Any]:
    """The changed settings but the history, which is part of the protocol."""
    return {name: value for name, value in changed.items() if name != HISTORY}
