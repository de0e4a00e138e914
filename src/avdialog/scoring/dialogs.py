"""Which questions are the turns of one dialog, and the share of dialogs that are right throughout."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from avdialog.scoring.statistics import Statistic, mean_of_some

# Only these tell right from wrong, from 0 to 1. Shared words do not: "i hear a dog" has most of "i hear a rooster".
JUDGES = ("Judge_accuracy", "Correct")
RIGHT_OR_WRONG = ("Accuracy", *JUDGES, "Exact")
RIGHT = 0.75  # the credit from which an answer is right

# By its name, the metric that each score of whole dialogs follows from.
DIALOG_SCORES = {f"Dialog_{metric}": metric for metric in RIGHT_OR_WRONG}

# Each dialog's scored turns in order, as indices of the questions. None stands for a turn that got no answer.
Dialogs = list[list[int | None]]


class Question(Protocol):
    """What tells a question's place in its dialog."""

    @property
    def question(self) -> str: ...
    @property
    def turn(self) -> int | None: ...
    @property
    def history(self) -> tuple[tuple[str, str], ...]: ...


def find_dialogs(questions: Sequence[Question], videos: Sequence[str]) -> Dialogs:
    """The dialogs that the questions make up, or none if no two are turns of one. A video may have several."""
    by_video: dict[str, list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(questions)), key=lambda index: questions[index].turn or 1):
        question = questions[index]
        theirs = by_video[videos[index]]
        begun = theirs if (question.turn or 1) > 1 else []
        fitting = [dialog for dialog in begun if _continues(question, questions[dialog[-1]])]
        if fitting:
            # Of dialogs that begin alike, it belongs to the one that stands just before it in the file.
            max(fitting, key=lambda dialog: (dialog[-1] < index, dialog[-1])).append(index)
        else:
            theirs.append([index])
    dialogs = sorted(dialog for theirs in by_video.values() for dialog in theirs)
    return [[*dialog] for dialog in dialogs] if len(dialogs) < len(questions) else []


def _continues(later: Question, earlier: Question) -> bool:
    if (earlier.turn or 1) >= (later.turn or 1):
        return False
    if not later.history:  # its benchmark gives the turns' numbers alone
        return True
    length = len(earlier.history)
    next_question = [question for question, _ in later.history[length : length + 1]]
    return later.history[:length] == earlier.history and next_question == [earlier.question]


def with_gaps(dialogs: Dialogs, is_answered: Sequence[bool]) -> Dialogs:
    """The dialogs once the unanswered questions are left out, which gives the others new indices."""
    numbers = count()
    new_index = [next(numbers) if answered else None for answered in is_answered]
    renumbered = [[None if index is None else new_index[index] for index in dialog] for dialog in dialogs]
    return [dialog for dialog in renumbered if answered_turns(dialog)]


def answered_turns(dialog: Sequence[int | None]) -> list[int]:
    return [index for index in dialog if index is not None]


def first_wrong(dialog: Sequence[int | None], values: Sequence[float | None]) -> int | None:
    """The index of the dialog's first answer that has a value and is not right, if there is one."""
    for index in answered_turns(dialog):
        value = values[index]
        if value is not None and value < RIGHT:
            return index
    return None


def right_so_far(dialogs: Dialogs, values: Sequence[float | None]) -> list[float | None]:
    """For each question with a value, 1 if it and all earlier turns of its dialog are right, and else 0.

    A dialog with an unanswered turn gets no values. To count those that went wrong before it would lower the score.
    """
    found: list[float | None] = [None] * len(values)
    for dialog in dialogs:
        if None in dialog:
            continue
        is_right = True
        for index in answered_turns(dialog):
            value = values[index]
            if value is not None:
                is_right = is_right and value >= RIGHT
                found[index] = float(is_right)
    return found


def right_throughout(dialogs: Dialogs, values: Sequence[float | None]) -> Statistic:
    """The share of dialogs whose scored turns are all right. The last of them holds its dialog's value."""
    so_far = right_so_far(dialogs, values)
    at_the_end: list[float | None] = [None] * len(values)
    for dialog in dialogs:
        scored = [index for index in answered_turns(dialog) if so_far[index] is not None]
        if scored:
            at_the_end[scored[-1]] = so_far[scored[-1]]
    return mean_of_some(at_the_end)
