"""Which turns a model answers for a split's questions: on its own history, also the earlier ones of their dialogs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import NamedTuple

from avdialog.dialog.question import Question
from avdialog.dialog.turns import Dialog, Turn


class Agenda(NamedTuple):
    """All questions that are to be answered. The split's own are among them, in their order."""

    questions: list[Question]
    is_scored: list[bool]
    # The questions of each dialog whose answers are one another's history. With none, each has the history it holds.
    dialogs: Sequence[range] = ()

    @classmethod
    def of(cls, questions: list[Question]) -> "Agenda":
        """Just these questions, as they are."""
        return cls(questions, [True] * len(questions))

    @property
    def scored(self) -> list[Question]:
        return list(compress(self.questions, self.is_scored))


def turn_by_turn(dialogs: Sequence[Dialog], scored: Sequence[Question], ask: Callable[[Dialog], Question]) -> Agenda:
    """Every turn up to each of the `scored` questions, once. Those end the `dialogs`, and `ask` makes the others."""
    questions: list[Question] = []
    is_scored = []
    starts = []
    covered: list[Turn] = []  # the latest dialog's turns that are on the agenda
    for dialog, question in zip(dialogs, scored, strict=True):
        turns = _with_videos(dialog)
        if not _goes_on_from(covered, turns):
            covered = []
            starts.append(len(questions))
        for index in range(len(covered), len(turns) - 1):
            if turns[index].question:  # a turn that asks nothing has no answer of the model's
                questions.append(replace(ask(_earlier(dialog, index)), wants_span=False))
                is_scored.append(False)
        questions.append(question)
        is_scored.append(True)
        covered += turns[len(covered) :]
    ends = [*starts[1:], len(questions)]
    return Agenda(questions, is_scored, list(map(range, starts, ends)))


def first_dialogs(dialogs: Sequence[Dialog], count: int) -> list[Dialog]:
    """The first so many. A dialog that a reader gives once for each of its turns, as a table's does, counts once."""
    starts = [0]
    for index, (before, dialog) in enumerate(pairwise(dialogs), 1):
        if not _goes_on_from(_with_videos(before), _with_videos(dialog)):
            starts.append(index)
    end = starts[count] if count < len(starts) else len(dialogs)
    return list(dialogs[:end])


def _with_videos(dialog: Dialog) -> list[Turn]:
    return [turn._replace(video=turn.video or dialog.video) for turn in dialog.turns]


def _earlier(dialog: Dialog, index: int) -> Dialog:
    """The dialog up to an earlier turn. Where each turn has its own video, the caption too is the last turn's alone."""
    video = dialog.turns[index].video
    if video:
        dialog = replace(dialog, video=video, caption="")
    return dialog.until(index)


def _goes_on_from(covered: Sequence[Turn], turns: Sequence[Turn]) -> bool:
    """Whether the history of the last of `turns` begins with all the `covered` ones."""
    if not 0 < len(covered) < len(turns):
        return False
    return all(_is_retold_by(turn, again, turns[-1]) for turn, again in zip(covered, turns, strict=False))


def _is_retold_by(turn: Turn, again: Turn, asked: Turn) -> bool:
    """Whether `again`, in the history of `asked`, is that turn. A table's column of history holds only the texts."""
    return (
        (again.video, again.question) == (turn.video, turn.question)
        and again.options in ((), turn.options)
        and again.time in (None, turn.time, asked.time)  # one with no time was given that of the question
        and (again.start, again.end) in ((None, None), (turn.start, turn.end))
    )
