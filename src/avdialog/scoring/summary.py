"""Scores with their intervals, and the protocol that makes them comparable with others."""

from typing import Any

from pydantic import BaseModel

from avdialog.files.formats import stamp
from avdialog.scoring.error_bars import Interval


class Protocol(BaseModel):
    """What scores must share to be compared. A table's column has one protocol."""

    benchmark: str  # whose rules apply
    count: int  # of the questions
    references: str  # how many there are for each question, and their fingerprint
    questions: str | None  # a fingerprint of their wording and options; a bare file of answers does not tell it
    choices: str | None  # how an option was chosen, in multiple choice

    def asks_the_same(self, other: "Protocol") -> bool:
        """Whether both have the same references, and as far as is known, the same questions."""
        is_known = self.questions and other.questions
        return self.references == other.references and (not is_known or self.questions == other.questions)

    def matches(self, other: "Protocol") -> bool:
        return self.asks_the_same(other) and (self.benchmark, self.choices) == (other.benchmark, other.choices)

    def __str__(self) -> str:
        """The start of a signature."""
        text = f"{self.benchmark}|n:{self.count}|refs:{self.references}"
        return f"{text}|choices:{self.choices}" if self.choices else text


class Summary(BaseModel):
    """The scores of a set of answers, on the official scale."""

    scores: dict[str, float]
    intervals: dict[str, Interval]
    bootstrap: dict[str, int | float]
    signature: str  # for people to quote; nothing reads it
    protocol: Protocol
    main_metric: str
    metric_signatures: dict[str, str] = {}  # of the judges' and the user's metrics
    without_value: dict[str, int] = {}  # how many answers those gave no value

    # What some benchmarks report beside their scores.
    floor: dict[str, Any] = {}  # the majority baseline, and the lead over it
    by_type: dict[str, float] = {}
    standard_error: dict[str, float] = {}
    replies: dict[str, int] = {}  # how many there are in `total`, and how many are `unparsed`
    whole_video: dict[str, float] = {}  # the IoU of always guessing the whole video
    whole_video_quoted: dict[str, float] = {}

    def as_json(self) -> dict[str, Any]:
        """As in `scores.json`, which leaves out what does not apply."""
        return stamp("scores") | self.model_dump(mode="json", exclude_defaults=True)
