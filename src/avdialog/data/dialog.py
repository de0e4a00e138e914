"""The one dialog type, as text and as token ids."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Turn(NamedTuple):
    question: str
    answer: str | None = None  # None where it is undisclosed
    id: str = ""  # the benchmark's own name for the question, if it has one


@dataclass(frozen=True)
class Dialog:
    """A conversation about a video. The turns before `first_asked` are history only."""

    video: str
    turns: tuple[Turn, ...]
    caption: str = ""
    summary: str = ""
    first_asked: int = 0
    # For sources that carry their own features: called when they are needed, to keep one video in memory.
    features: Callable[[], Mapping[str, np.ndarray]] | None = field(default=None, compare=False)

    def asking(self, turn: int) -> "Dialog":
        """The dialog up to `turn`, with that answer hidden."""
        return replace(self, turns=(*self.turns[:turn], self.turns[turn]._replace(answer=None)), first_asked=turn)


class TokenDialog(NamedTuple):
    questions: list[list[int]]
    answers: list[list[int] | None]
    caption: list[int]
    summary: list[int]

    def asking(self, turn: int, answer: list[int] | None = None) -> "TokenDialog":
        """The dialog up to `turn`, with that answer hidden or replaced."""
        return self._replace(questions=self.questions[: turn + 1], answers=[*self.answers[:turn], answer])
