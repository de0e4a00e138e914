"""Getting a model's replies so that an interruption loses none, and sharing them among processes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import gather_object
from pydantic import TypeAdapter
from tqdm import tqdm

from avdialog.dialog.question import Answer, Listener, Question
from avdialog.files.atomic import append_lines, read_lines
from avdialog.progress import progress_bar

log = logging.getLogger(__name__)

AnswerFunction = Callable[[Sequence[Question], Listener], list[Answer]]

_KEPT = TypeAdapter(Answer)  # reads an answer back from JSON


class Replies:
    """A model's replies, by the numbers of their questions. The folder `partial` keeps them, to resume from."""

    def __init__(self, answer: AnswerFunction, accelerator: Accelerator, partial: Path | None) -> None:
        self._answer = answer
        self._file = partial / f"{accelerator.process_index}.jsonl" if partial else None
        self._new: dict[int, Answer] = {}  # this process's
        kept = []
        if partial:
            for path in partial.glob("*.jsonl"):
                kept += read_lines(path)
        self.known = {number: _KEPT.validate_python(fields) for number, fields in gather_object(kept)}
        if self.known:
            log.info("Going on from %d answers that an interrupted evaluation left.", len(self.known))

    def progress_bar(self, title: str, total: int) -> tqdm:
        """An evaluation's shows at once, as its first batch may take minutes."""
        return progress_bar(title, "question", at_once=self._file is not None, total=total)

    def ask(self, questions: Mapping[int, Question], bar: tqdm) -> None:
        """Have this process answer the questions, in their order."""
        numbers = list(questions)

        def keep(made: dict[int, Answer]) -> None:
            lines = [[numbers[index], asdict(each)] for index, each in made.items() if not each.failure]
            if self._file and lines:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                append_lines(self._file, lines)
            bar.update(len(made))

        made = dict(zip(numbers, self._answer(list(questions.values()), keep), strict=True))
        self._new |= made
        self.known |= made

    def gather(self) -> None:
        """Wait for the other processes, and learn their replies."""
        self.known |= dict(gather_object(list(self._new.items())))
