"""A dialog about a video, as every reader yields it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from avdialog.scoring.spans import Span

Options = tuple[str, ...]


class Turn(NamedTuple):
    """One round of a dialog, with all that its benchmark says of it. A store pickles it, so its types are built in."""

    question: str
    answer: str | None = None  # None where it is undisclosed
    id: str = ""  # the benchmark's own name for the question, if it has one
    options: Options = ()  # the answers to choose among, if it is multiple choice

    # In seconds.
    time: float | None = None  # when it is asked
    start: float | None = None  # the stretch that it is about
    end: float | None = None

    # For training and scoring. No model is shown these.
    option: int | None = None  # the right option's number, for a benchmark that scores numbers and not texts
    other_answers: tuple[str, ...] = ()  # further references
    spans: tuple[Span, ...] = ()  # the seconds that the answer rests on
    rejected: str = ""  # a worse answer
    kind: str = ""  # the type of question
    template: str = ""  # the majority baseline has one answer for each template, or else for each kind

    # Where it stands in its benchmark.
    number: int | None = None  # in its conversation, counted from 1, for a benchmark that is scored by question
    row: int | None = None  # in its table, counted from 0, if it has no id
    video: str = ""  # if that changes within its dialog

    @property
    def references(self) -> list[str]:
        """All right answers. Supervised training uses the first."""
        return [self.answer or "", *self.other_answers]

    @property
    def is_plain(self) -> bool:
        """Whether it holds no more than a question, an answer and an id."""
        return self == Turn(self.question, self.answer, self.id)

    @property
    def is_timed(self) -> bool:
        """Whether a model is given only a stretch of the video for it."""
        return (self.time, self.start, self.end) != (None, None, None)

    def shown(self) -> "Turn":
        """What a model may read of it, once it is history."""
        return Turn(self.question, self.answer, self.id, self.options, self.time, self.start, self.end)


@dataclass(frozen=True)
class Dialog:
    """A conversation about a video. The turns before `first_asked` are history only."""

    video: str
    turns: tuple[Turn, ...]
    caption: str = ""
    summary: str = ""
    first_asked: int = 0

    @property
    def last(self) -> Turn:
        return self.turns[-1]

    def until(self, turn: int) -> "Dialog":
        """The dialog up to `turn`, which is the one asked."""
        return replace(self, turns=self.turns[: turn + 1], first_asked=turn)

    def with_last(self, turn: Turn) -> "Dialog":
        """The dialog with another last turn."""
        return replace(self, turns=(*self.turns[:-1], turn))
