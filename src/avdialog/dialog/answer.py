"""A model's answer to a question."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from avdialog.scoring.spans import Span


class _TextAndSpan(NamedTuple):
    text: str
    span: Span | None = None  # the seconds that the model attended to


class Answer(_TextAndSpan):
    """A model's answer. As a tuple it is `(text, span)`, which programs unpack; its other fields go by name."""

    truncated: bool = False  # whether it was cut off at `decode.max_length`
    input_cut: bool = False  # whether the model had no room for some of the history or the caption

    # In multiple choice, `text` is the chosen option's, and empty if none was chosen.
    option: int | None = None  # its number, counted from 0
    replies: list[str] | None = None  # what the model wrote, for each rotation of the options, if it read them

    # From a server.
    tokens: dict[str, int] | None = None  # how many it counted in the `prompt` and the `reply`
    refused: bool = False  # whether the model declined to answer
    rejected: bool = False  # whether the failure is this request's own, as when it is too long
    failure: str = ""  # why no answer could be had, in which case this is none and is never scored

    def __new__(cls, text: str, span: Span | None = None, **fields: Any) -> Self:
        answer = super().__new__(cls, text, span)
        unknown = fields.keys() - Answer.__annotations__.keys()
        if unknown:
            raise TypeError(f"Answer has no field {unknown.pop()}")
        vars(answer).update(fields)
        return answer

    @property
    def reply(self) -> str:
        """What the model wrote."""
        return self.replies[0] if self.replies else self.text

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | vars(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        span = fields["span"]
        fields = fields | {"span": tuple(span) if span else None}
        return cls(**fields)

    def changed(self, **fields: Any) -> Self:
        """A copy with other values for some fields."""
        return self.from_json(self.to_json() | fields)


TextListener = Callable[[str], None]  # is given an answer's text so far, which may still change
Listener = Callable[[dict[int, Answer]], None]  # is given answers, by their questions' indices, as they are made
