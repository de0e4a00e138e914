"""Answering a whole split: shared among processes, and going on from where an earlier try stopped."""

import logging
from collections.abc import Sequence
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog.evaluation.answerer import Answer, Answerer, Question
from avdialog.files.lines import append_lines, read_lines
from avdialog.progress import progress_bar

log = logging.getLogger(__name__)


def answer_all(
    answerer: Answerer,
    questions: Sequence[Question],
    accelerator: Accelerator,
    notes: Path | None = None,
    title: str = "Answering",
) -> list[Answer]:
    """Every process gets all the answers. The folder `notes` keeps them as they are made."""
    rank = accelerator.process_index
    noted = [record for path in notes.glob("*.jsonl") for record in read_lines(path)] if notes else []
    answers = {index: Answer(text, span and tuple(span)) for index, text, span in gather_object(noted)}
    if answers:
        log.info("Going on from %d answers that an interrupted evaluation left.", len(answers))
    mine = [index for index in range(len(questions)) if index not in answers][rank :: accelerator.num_processes]

    with progress_bar(title, "question", total=len(mine)) as bar:

        def note(made: dict[int, Answer]) -> None:
            if notes:
                notes.mkdir(parents=True, exist_ok=True)
                append_lines(notes / f"{rank}.jsonl", [[mine[index], *answer] for index, answer in made.items()])
            bar.update(len(made))

        made = answerer.answer([questions[index] for index in mine], note)
    answers |= dict(gather_object(list(zip(mine, made, strict=True))))
    return [answers[index] for index in range(len(questions))]
