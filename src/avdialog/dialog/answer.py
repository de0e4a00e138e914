"""A model's answer to a question."""

from collections.abc import Callable
from dataclasses import dataclass

from avdialog.scoring.spans import Span


@dataclass(frozen=True)
class Answer:
    """A model's answer."""

    text: str
    span: Span | None = None  # the seconds that the model attended to
    truncated: bool = False  # whether it was cut off at `decode.max_length`
    input_cut: bool = False  # whether the model had no room for some of the history or the caption

    # In multiple choice, `text` is the chosen option's, and empty if none was chosen.
    option: int | None = None  # its number, counted from 0
    replies: tuple[str, ...] = ()  # what the model wrote, for each rotation of the options, if it read them

    # From a server.
    tokens: dict[str, int] | None = None  # how many it counted in the `prompt` and the `reply`
    refused: bool = False  # whether the model declined to answer
    rejected: bool = False  # whether the failure is this request's own, as when it is too long
    failure: str = ""  # why no answer could be had, in which case this is none and is never scored

    @property
    def reply(self) -> str:
        """What the model wrote."""
        return self.replies[0] if self.replies else self.text


TextListener = Callable[[str], None]  # is given an answer's text so far, which may still change
Listener = Callable[[dict[int, Answer]], None]  # is given answers, by their questions' indices, as they are made
