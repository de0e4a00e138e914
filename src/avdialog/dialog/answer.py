"""A model's answer to a question."""

from typing import Any, NamedTuple, Self

from avdialog.scoring.spans import Span


class _TextAndSpan(NamedTuple):
    text: str
    span: Span | None = None  # the seconds that the model attended to


class Answer(_TextAndSpan):
    """A model's answer. As a tuple it is `(text, span)`, which programs unpack; its other fields go by name."""

    option: int | None = None  # the number of the chosen option, counted from 0
    truncated: bool = False  # whether it was cut off at `decode.max_length`

    def __new__(cls, text: str, span: Span | None = None, option: int | None = None, truncated: bool = False) -> Self:
        answer = super().__new__(cls, text, span)
        answer.option = option
        answer.truncated = truncated
        return answer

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
