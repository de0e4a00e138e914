"""Which form of reply a question wants, such as yes or no. A model that is not told answers in a sentence."""

from collections import Counter
from collections.abc import Sequence

from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import Item
from avdialog.scoring.yes_no import is_yes_or_no, truth_of
from avdialog.tasks.base import Task

YES_OR_NO = "Reply with yes or no."
TRUE_OR_FALSE = "Reply with true or false."


def reply_forms(task: Task, dialogs: Sequence[Dialog]) -> dict[str, str]:
    """What to say after each of the dialogs' last questions that wants a form, by the question's text.

    Yes or no is asked for where most answers of the split, or of the question's type, are just that. Elsewhere a bare
    yes is one person's way to answer, and to ask for it would give the reference away.
    """
    items = _with_references(task, [dialog for dialog in dialogs if not task.options(dialog)])
    forms = {}
    if task.usual_form:
        forms = {dialog.turns[-1].question: task.usual_form for dialog in dialogs}

    binary = [item for item in items if truth_of(item.references) is not None]
    is_whole_split = is_yes_or_no([item.references for item in items])
    all_of_kind = Counter(item.kind for item in items)
    binary_of_kind = Counter(item.kind for item in binary)
    for item in binary:
        if is_whole_split or binary_of_kind[item.kind] > all_of_kind[item.kind] / 2:
            says_true_or_false = any(is_exact_match(item.references[0], word) for word in ("true", "false"))
            forms[item.question] = TRUE_OR_FALSE if says_true_or_false else YES_OR_NO
    return forms


def _with_references(task: Task, dialogs: Sequence[Dialog]) -> list[Item]:
    """The questions that have references: in a file of their own, or else in the dialogs."""
    if task.references and dialogs:
        no_answers = task.format_answers(dialogs, [Answer("")] * len(dialogs))
        return task.scorer(dialogs).match(no_answers, task.references).items
    items = []
    for dialog in dialogs:
        question, answer, _ = dialog.turns[-1]
        if answer:
            items.append(Item(dialog.video, "", question, "", task.own_answers(dialog), task.kind(dialog)))
    return items
