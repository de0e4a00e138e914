"""What a model is given and what it gives back: a question with its media, and an answer with its trace."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from avdialog.config.settings import Choices
from avdialog.dialog.time import Stretch, without_the_future
from avdialog.dialog.turns import Dialog, Options
from avdialog.scoring.spans import Span

if TYPE_CHECKING:
    from PIL.Image import Image

STILL_SECONDS = 0.1  # a still picture, or a video of one frame, lasts no longer


class Timeline(NamedTuple):
    """How long the stretch is that a model is given, and when its rows are, counted from its start."""

    duration: float
    row_times: list[list[float] | None]  # for each stream, the second that each kept row stands for

    @property
    def is_still(self) -> bool:
        """Whether there is only one moment, and so no time span to give."""
        return self.duration <= STILL_SECONDS


class Media(ABC):
    """The sight and sound that a question is given: a whole video's, or for a question with a time, a stretch's.

    Each part is loaded when it is asked for, and is empty if the video lacks it.
    """

    is_file = False  # whether the model is given the video itself, and not features that were made from it

    @property
    @abstractmethod
    def inputs(self) -> list[str]:
        """The names of the parts that a blind test can take away."""

    @abstractmethod
    def replaced(self, inputs: Collection[str], other: "Media | None") -> "Media":
        """The media with these inputs taken from another video, or with None, left out."""

    def streams(self) -> list[np.ndarray]:
        """Each stream's rows [rows, width], in the order of the settings."""
        return []

    def stretch(self) -> Stretch:
        """Which seconds of the video these are. It is empty if that is not known."""
        return Stretch(0, 0)

    def timeline(self) -> Timeline | None:
        """When the streams' rows are, if that is known."""
        return None

    def frames(self, count: int) -> list["Image"]:
        """So many frames, spread evenly over the video."""
        return []

    def sound(self, rate: int) -> np.ndarray:
        """The whole sound track as mono float32 samples, for a model that hears. Otherwise there are none."""
        return np.empty(0, np.float32)

    def transcript(self) -> str:
        """What is said in the video."""
        return ""

    def file(self) -> Path | None:
        """A file that holds these media and nothing more, if there is one."""
        return None


@dataclass(frozen=True)
class Question:
    """The last turn of `dialog`. It never holds its answer, or anything else that scores it: see `make_question`."""

    dialog: Dialog
    media: Media
    choices: Choices = "likelihood"  # how one of its options is chosen
    forms: Mapping[str, str] = field(default_factory=dict)  # what to say after a turn's question, by its text
    wants_span: bool = False  # whether the answer should say which seconds it rests on
    # Its dialog's place among those that are answered side by side. A model may keep its prompt for the next turn.
    slot: int | None = None

    @property
    def text(self) -> str:
        return self.dialog.last.question

    @property
    def options(self) -> Options:
        return self.dialog.last.options

    @property
    def is_lettered(self) -> bool:
        """Whether the model reads the options, and replies with a letter."""
        return bool(self.options) and self.choices != "likelihood"

    @property
    def has_form(self) -> bool:
        """Whether the model is told what to reply with: a letter, yes or no, or a few words."""
        return self.is_lettered or self.text in self.forms


def make_question(dialog: Dialog, media: Media, **fields: Any) -> Question:
    """The question of a dialog's last turn. Training, evaluating and chatting all get their questions here."""
    *history, asked = (turn.shown() for turn in dialog.turns)
    hidden = replace(dialog, turns=(*history, asked._replace(answer=None)), first_asked=len(history))
    return Question(without_the_future(hidden), media, **fields)


def by_video(questions: Sequence[Question] | Mapping[int, Question], indices: Iterable[int]) -> list[int]:
    """The indices in their order, except that each video's follow its first, and go by where their stretches end.

    A model can then read a video once for all its questions, from its start to its end.
    """

    def end(index: int) -> float:
        turn = questions[index].dialog.last
        return min(limit for limit in (turn.time, turn.end, math.inf) if limit is not None)

    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(questions[index].dialog.video, []).append(index)
    return [index for group in groups.values() for index in sorted(group, key=end)]


@dataclass(frozen=True)
class Answer:
    """A model's answer."""

    text: str
    span: Span | None = None  # the seconds that the model attended to
    truncated: bool = False  # whether it was cut off at `decode.max_length`
    input_cut: bool = False  # whether the model had no room for some of the history or the caption

    # In multiple choice, `text` is the chosen option's, and empty if none was chosen.
    option: int | None = None  # its number, counted from 0
    # What the model wrote, where `text` is not just that: with its reasoning, or for each rotation of the options.
    replies: tuple[str, ...] = ()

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


# What a model looked at while it answered one question, as plain data for the report.


class Position(NamedTuple):
    """A row of a stream, or a token."""

    text: str
    is_node: bool  # whether the mixer tracked it in its last call
    attention: float  # the answer's, as a share of the strongest


class Track(NamedTuple):
    """One modality of the input."""

    modality: str
    is_stream: bool
    cells: list[Position]


class Graph(NamedTuple):
    """A learned graph over all nodes, by modality and then by position."""

    weights: list[list[float]]
    blocks: list[tuple[str, float, float]]  # each modality, and where its nodes start and end, from 0 to 1


class Trace(NamedTuple):
    """A question and its answer, with what was attended to and tracked, and the mixer's graphs by name."""

    video: str
    question: str
    answer: str
    span: Span | None
    duration: float | None
    tracks: list[Track]
    graphs: dict[str, Graph]
