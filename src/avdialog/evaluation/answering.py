"""Answering all questions of a split, shared among processes, and so that an interruption loses nothing."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from pydantic import TypeAdapter

from avdialog.dialog.answer import Answer, Listener
from avdialog.dialog.choices import answer_from, rotations
from avdialog.dialog.question import Question, by_video
from avdialog.files.atomic import append_lines, read_lines
from avdialog.progress import progress_bar

log = logging.getLogger(__name__)

AnswerFunction = Callable[[Sequence[Question], Listener], list[Answer]]

_KEPT = TypeAdapter(Answer)  # reads an answer back from JSON


def answer_all(
    answer: AnswerFunction,
    questions: Sequence[Question],
    accelerator: Accelerator,
    partial: Path | None = None,
    title: str = "Answering",
) -> list[Answer]:
    """Answer the questions, and give every process all answers. The folder `partial` keeps them, to resume from."""
    asked = [rotations(question) for question in questions]
    replies = iter(_replies(answer, list(chain(*asked)), accelerator, partial, title))
    return [
        answer_from(question, [next(replies) for _ in ways]) for question, ways in zip(questions, asked, strict=True)
    ]


def _replies(
    answer: AnswerFunction, questions: Sequence[Question], accelerator: Accelerator, partial: Path | None, title: str
) -> list[Answer]:
    rank = accelerator.process_index
    kept = []
    if partial:
        for path in partial.glob("*.jsonl"):
            kept += read_lines(path)
    answers = {index: _KEPT.validate_python(fields) for index, fields in gather_object(kept)}
    if answers:
        log.info("Going on from %d answers that an interrupted evaluation left.", len(answers))
    remaining = [index for index in range(len(questions)) if index not in answers]
    mine = np.array_split(by_video(questions, remaining), accelerator.num_processes)[rank].tolist()

    with progress_bar(title, "question", at_once=True, total=len(mine)) as bar:  # a first batch may take minutes

        def keep(made: dict[int, Answer]) -> None:
            lines = [[mine[index], asdict(each)] for index, each in made.items() if not each.failure]
            if partial and lines:
                partial.mkdir(parents=True, exist_ok=True)
                append_lines(partial / f"{rank}.jsonl", lines)
            bar.update(len(made))

        made = answer([questions[index] for index in mine], keep)
    answers |= dict(gather_object(list(zip(mine, made, strict=True))))
    return [answers[index] for index in range(len(questions))]
