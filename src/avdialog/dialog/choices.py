"""Multiple choice by letter: what a model is asked, and the answer that its replies amount to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avdialog.dialog.answer import Answer
from avdialog.dialog.question import Question
from avdialog.dialog.turns import Options, Turn
from avdialog.errors import UserError
from avdialog.scoring.replies import LETTERS, chosen_option, rotated

ASK_FOR_A_LETTER = "Reply with the letter of the right option."


def with_options(question: str, options: Options) -> str:
    """The question, a line for each option, and what to reply."""
    if len(options) > len(LETTERS):
        raise UserError(f"{question!r} has {len(options)} options, and there are {len(LETTERS)} letters")
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return "\n".join([question, *lines, ASK_FOR_A_LETTER])


def letter_of(answer: str, options: Options) -> str:
    if answer not in options:
        raise UserError(f"the answer {answer!r} is none of its question's options")
    return LETTERS[options.index(answer)]


def shuffled(question: Question, rng: np.random.Generator) -> Question:
    """The question with its options, and those of its history, in a random order."""

    def shuffle(turn: Turn) -> Turn:
        order = rng.permutation(len(turn.options))
        return turn._replace(options=tuple(turn.options[index] for index in order))

    asked = shuffle(question.dialog.last)
    history = [shuffle(turn) for turn in question.dialog.turns[:-1]]
    return replace(question, dialog=replace(question.dialog, turns=(*history, asked)))


def rotations(question: Question) -> list[Question]:
    """What the model is asked: the question, or by the circular protocol, each rotation of its options."""
    if not question.options or question.choices != "circular":
        return [question]
    dialog = question.dialog
    turns = [dialog.last._replace(options=rotated(question.options, by)) for by in range(len(question.options))]
    return [replace(question, dialog=dialog.with_last(turn)) for turn in turns]


def answer_from(question: Question, replies: Sequence[Answer]) -> Answer:
    """The answer that the replies to a question's `rotations` amount to."""
    if not question.is_lettered:
        return replies[0]
    tokens: Counter[str] = Counter()
    for reply in replies:
        tokens.update(reply.tokens)
    return replace(
        parse_replies([reply.text for reply in replies], question.options),
        span=replies[0].span,
        truncated=any(reply.truncated for reply in replies),
        input_cut=any(reply.input_cut for reply in replies),
        tokens=dict(tokens) or None,
        refused=any(reply.refused for reply in replies),
        failure=max(reply.failure for reply in replies),
    )


def parse_replies(replies: Sequence[str], options: Options) -> Answer:
    option = chosen_option(replies, options)
    return Answer("" if option is None else options[option], option=option, replies=tuple(replies))
