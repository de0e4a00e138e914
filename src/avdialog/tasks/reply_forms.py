"""Which form of reply a question wants, such as yes or no. A model that is not told answers in a sentence."""

import re
from collections import defaultdict
from collections.abc import Sequence

from avdialog.dialog.turns import Dialog
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import Item
from avdialog.scoring.yes_no import is_yes_or_no, truth_of
from avdialog.tasks.base import Task
from avdialog.tasks.question_types import QUESTION_TYPES, question_type
from avdialog.tasks.scorer import NO_ANSWER, item_of

YES_OR_NO = "Reply with yes or no."
TRUE_OR_FALSE = "Reply with true or false."


def reply_forms(task: Task, dialogs: Sequence[Dialog]) -> dict[str, str]:
    """What to say after each of the dialogs' last questions that wants a form, by the question's text.

    Yes or no is asked for where most answers are just that: in the split, in the question's type, or among the
    questions that are worded so. Elsewhere a bare yes is one person's way to answer, and to ask for it would give the
    reference away.
    """
    open_dialogs = [dialog for dialog in dialogs if not dialog.last.options]
    questions = [dialog.last.question for dialog in open_dialogs]
    items = _with_references(task, open_dialogs)
    if not items and all(map(_is_worded_as_yes_or_no, questions)):  # a test file that withholds its answers
        return dict.fromkeys(questions, YES_OR_NO)

    groups: dict[object, list[Item]] = defaultdict(list)
    for item in items:
        kind = item.kind or question_type(item.question)
        for name in ("the split", ("type", kind), ("wording", _is_worded_as_yes_or_no(item.question))):
            groups[name].append(item)
    forms = dict.fromkeys(questions, task.usual_form) if task.usual_form else {}
    for group in groups.values():
        if is_yes_or_no([item.references for item in group]):
            forms |= {item.question: _form_of(item) for item in group if truth_of(item.references) is not None}
    return forms


def _is_worded_as_yes_or_no(question: str) -> bool:
    return bool(re.search(QUESTION_TYPES["yes or no"], question.lower())) and " or " not in question


def _form_of(item: Item) -> str:
    says_true_or_false = any(is_exact_match(item.references[0], word) for word in ("true", "false"))
    return TRUE_OR_FALSE if says_true_or_false else YES_OR_NO


def _with_references(task: Task, dialogs: Sequence[Dialog]) -> list[Item]:
    """The questions that have references: in a file of their own, or else in the dialogs."""
    if task.references and dialogs:
        scorer = task.scorer(dialogs)
        return scorer.pair(scorer.items_of(dialogs, [NO_ANSWER] * len(dialogs)), task.references).items
    return [item_of(dialog) for dialog in dialogs if dialog.last.answer]
