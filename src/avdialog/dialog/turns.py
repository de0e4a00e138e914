"""A dialog about a video, as a reader yields it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Turn(NamedTuple):
    """One round of a dialog."""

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

    def until(self, turn: int) -> "Dialog":
        """The dialog up to `turn`, which is the one asked."""
        return replace(self, turns=self.turns[: turn + 1], first_asked=turn)

    def asking(self, turn: int) -> "Dialog":
        """The dialog up to `turn`, with that answer hidden."""
        hidden = self.turns[turn]._replace(answer=None)
        return replace(self, turns=(*self.turns[:turn], hidden), first_asked=turn)
