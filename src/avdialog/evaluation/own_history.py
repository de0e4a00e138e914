"""Answering dialogs turn by turn, each on the model's own earlier answers, and many side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

import numpy as np
from accelerate import Accelerator
from tqdm import tqdm

from avdialog.dialog.agenda import Agenda
from avdialog.dialog.messages import answer_from, as_history, rotations
from avdialog.dialog.question import Answer, Question, by_video
from avdialog.dialog.time import without_the_future
from avdialog.dialog.turns import Turn
from avdialog.errors import UserError
from avdialog.evaluation.replies import Replies
from avdialog.inference.chat_protocol import MOST_FAILURES_IN_A_ROW


class DialogSoFar:
    """One dialog, as far as it has been answered."""

    def __init__(self, agenda: Agenda, turns: range, numbers: Iterator[int]) -> None:
        """Each reply that it needs takes the next of the `numbers`."""
        self.questions = [agenda.questions[turn] for turn in turns]  # each gets its history when its turn comes
        self.answers: list[Answer] = []
        self._history: list[Turn] = []
        self._numbers = []  # for each turn, those of its replies
        for turn in turns:
            # Of a turn that is not scored only the history is wanted, and so only the first order of its options.
            orders = len(rotations(agenda.questions[turn])) if agenda.is_scored[turn] else 1
            self._numbers.append(list(islice(numbers, orders)))

    @property
    def is_over(self) -> bool:
        return len(self.answers) == len(self.questions)

    def missing(self, replies: Mapping[int, Answer]) -> int:
        """How many replies it still needs."""
        return sum(number not in replies for numbers in self._numbers for number in numbers)

    def go_on(self, replies: Mapping[int, Answer]) -> None:
        """Take each turn's answer from the replies, up to the first turn that lacks some."""
        while not self.is_over:
            turn = len(self.answers)
            question = self.questions[turn] = _with_history(self.questions[turn], self._history)
            if any(number not in replies for number in self._numbers[turn]):
                return
            its_replies = [replies[number] for number in self._numbers[turn]]
            answer = answer_from(question, its_replies)
            self.answers.append(answer)
            self._history.append(as_history(question, its_replies[0]))
            if answer.failure:  # on a history with a gap, the later answers would be wrong through no fault
                lost = Answer("", failure=f"an earlier turn got none, as {answer.failure}")
                self.answers += [lost] * (len(self.questions) - len(self.answers))

    def next_questions(self, slot: int) -> dict[int, Question]:
        """What the model is asked for the next turn, by the replies' numbers."""
        turn = len(self.answers)
        first, *others = rotations(self.questions[turn])
        return dict(zip(self._numbers[turn], [replace(first, slot=slot), *others], strict=False))


def _with_history(question: Question, history: Sequence[Turn]) -> Question:
    dialog = replace(question.dialog, turns=(*history, question.dialog.last), first_asked=len(history))
    return replace(question, dialog=without_the_future(dialog))


def answer_in_order(
    agenda: Agenda, replies: Replies, at_once: Callable[[], int], accelerator: Accelerator, title: str
) -> tuple[list[Question], list[Answer]]:
    """The agenda's questions with the history that they had, and their answers.

    `at_once` tells how many dialogs go side by side, which falls if the model runs out of memory.
    """
    numbers = count()
    dialogs = [DialogSoFar(agenda, turns, numbers) for turns in agenda.dialogs]
    for dialog in dialogs:
        dialog.go_on(replies.known)

    mine = _share([dialog for dialog in dialogs if not dialog.is_over], replies, accelerator)
    total = sum(dialog.missing(replies.known) for dialog in mine)
    with replies.progress_bar(title, total) as bar:
        _answer_side_by_side(mine, replies, at_once, bar)

    replies.gather()
    for dialog in dialogs:
        dialog.go_on(replies.known)
    questions = [question for dialog in dialogs for question in dialog.questions]
    return questions, [answer for dialog in dialogs for answer in dialog.answers]


def _share(dialogs: list[DialogSoFar], replies: Replies, accelerator: Accelerator) -> list[DialogSoFar]:
    """This process's dialogs, video by video. Long ones come first, so that none is left to end alone."""
    firsts = [dialog.questions[0] for dialog in dialogs]
    shares = np.array_split(by_video(firsts, range(len(dialogs))), accelerator.num_processes)
    mine = shares[accelerator.process_index].tolist()
    longest_first = sorted(mine, key=lambda index: -dialogs[index].missing(replies.known))
    return [dialogs[index] for index in by_video(firsts, longest_first)]


def _answer_side_by_side(dialogs: list[DialogSoFar], replies: Replies, at_once: Callable[[], int], bar: tqdm) -> None:
    """Each round asks one turn of the dialog in each slot. A dialog that ends leaves its slot to one that waits."""
    waiting = deque(dialogs)
    slots: dict[int, DialogSoFar] = {}
    failures_in_a_row: list[str] = []
    while slots or waiting:
        _check_server(failures_in_a_row)
        slots = _filled(slots, waiting, min(at_once(), len(dialogs)))
        asked: dict[int, Question] = {}
        for slot, dialog in slots.items():
            asked |= dialog.next_questions(slot)
        missing = [number for number in asked if number not in replies.known]
        replies.ask({number: asked[number] for number in by_video(asked, missing)}, bar)

        for number in missing:
            reply = replies.known[number]
            is_servers_fault = reply.failure and not reply.rejected
            failures_in_a_row = [*failures_in_a_row, reply.failure] if is_servers_fault else []
        for dialog in slots.values():
            dialog.go_on(replies.known)
        slots = {slot: dialog for slot, dialog in slots.items() if not dialog.is_over}


def _filled(slots: dict[int, DialogSoFar], waiting: deque[DialogSoFar], size: int) -> dict[int, DialogSoFar]:
    """The first `size` slots, with a waiting dialog in each that was free. The dialogs of any others wait again."""
    waiting.extendleft(dialog for slot, dialog in reversed(slots.items()) if slot >= size)
    filled = {}
    for slot in range(size):
        if slot in slots:
            filled[slot] = slots[slot]
        elif waiting:
            filled[slot] = waiting.popleft()
    return filled


def _check_server(failures_in_a_row: list[str]) -> None:
    """Give up as a client does, which sees too few requests in one round to tell that its server is down."""
    if len(failures_in_a_row) >= MOST_FAILURES_IN_A_ROW:
        raise UserError(
            f"{len(failures_in_a_row)} requests in a row failed: {failures_in_a_row[-1]}. "
            "The answers so far are kept, and the same command goes on from them."
        )
