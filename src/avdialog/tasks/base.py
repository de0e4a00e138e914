"""What all benchmarks share: dialogs, answers, and the interface of a task."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from avdialog.config.plugins import plugin
from avdialog.config.settings import DatasetSettings, Settings, Split
from avdialog.errors import UserError
from avdialog.scoring.spans import Span
from avdialog.scoring.statistics import Scored

log = logging.getLogger(__name__)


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
        return replace(self, turns=(*self.turns[:turn], self.turns[turn]._replace(answer=None)), first_asked=turn)


class Answer(NamedTuple):
    """A model's answer."""

    text: str
    span: Span | None = None  # the seconds that it attended to

    @property
    def truncated(self) -> bool:
        """Whether it reached `decode.max_length`. This is no field, as programs unpack an answer into two."""
        return isinstance(self, TruncatedAnswer)


class TruncatedAnswer(Answer):
    """An answer that reached `decode.max_length`."""


NAME_A_SPLIT = {
    "train": "Name one with dataset.train.",
    "val": "Name one with dataset.val, or hold videos out with dataset.holdout=0.1.",
    "test": "Name one with dataset.test, or evaluate with --split val.",
}


class Scorer(Protocol):
    """A file of references, ready to score answers in its benchmark's official format."""

    references_used: dict[str, Any]  # what `open_references` needs to make it again

    def score(self, content: Any, path: Path, meteor: bool = True) -> Scored: ...


class Task(ABC):
    """One split of a benchmark: where its dialogs are, and how its answers are written and scored."""

    metrics: ClassVar[tuple[str, ...]]  # those that can pick the best checkpoint
    wants_spans = False  # whether an answer comes with a time span
    shares_videos: ClassVar[bool] = False  # whether its splits have videos in common by design
    where_to_get: ClassVar[str] = ""  # for the message about a missing file

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        self.settings, self.split = settings, split
        self.file_split: Split = "train" if split == "val" and settings.holdout else split
        self.source = settings.source(split)
        self.name: str = split  # of an evaluation's folder

    @abstractmethod
    def read(self, source: Path) -> Iterable[Dialog]:
        """The dialogs of the split's file."""

    @abstractmethod
    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        """The answers to the dialogs' last turns, in the official format."""

    @abstractmethod
    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        """The scorer of answers to the dialogs' last turns: by `references`, or else by the dialogs' own answers."""

    @property
    def references(self) -> Path | None:
        """The split's file of references, if it has one beside its dialogs."""
        return self.settings.references if self.split == "test" else None

    def options(self, dialog: Dialog) -> tuple[str, ...]:
        """The answers to choose among, if the last question is multiple choice."""
        return ()

    def commonest(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        """The commonest answer for each kind of question, if the benchmark shows what those would score."""
        return {}

    def videos_of(self, dialog: Dialog) -> list[str]:
        """The videos that a dialog's turns are about."""
        return [dialog.video]

    def video_file(self, video: str) -> str:
        """The video's file as the split names it, if its dialogs hold only the name."""
        return video

    def own_answers(self, dialog: Dialog) -> list[str]:
        """The references that the split itself has for a dialog's last turn. Training uses the first."""
        return [dialog.turns[-1].answer or ""]

    def own_references(self, dialogs: Sequence[Dialog]) -> Any:
        """The dialogs' own answers, as the content of a file of references."""
        return self.format_answers(dialogs, [Answer(self.own_answers(dialog)[0]) for dialog in dialogs])

    def marks(self, settings: Settings) -> list[str]:
        """What the signature must say of how a model was asked."""
        return []

    def exists(self) -> bool:
        return self.source is not None and self.source.exists()

    def editions(self) -> list["Task"]:
        """This split, and its other editions."""
        return [self]

    def durations_table(self) -> Path | None:
        """The table of the videos' seconds that the settings name, or else the folder of those beside the dialogs."""
        folder = (self.source or Path()).parent
        return self.settings.durations or (folder if any(folder.glob("duration*.csv")) else None)

    def dialogs(self) -> list[Dialog]:
        """The split's dialogs, after `dataset.transform`."""
        if self.source is None:
            raise UserError(f"There is no {self.split} split. {NAME_A_SPLIT[self.split]}")
        if self.where_to_get and not self.source.exists():
            raise UserError(
                f"The {self.split} questions {self.source} do not exist. {self.where_to_get} See docs/benchmarks.md. "
                "To try avdialog with no data, run `avdialog demo`."
            )
        dialogs = [_checked(dialog, self.settings.reader) for dialog in self.read(self.source)]
        if name := self.settings.transform:
            transformed = map(plugin("dataset.transform", name), dialogs)
            kept = [_checked(dialog, name) for dialog in transformed if dialog is not None]
            if dropped := len(dialogs) - len(kept):
                log.info("%s dropped %d of the %d dialogs of %s.", name, dropped, len(dialogs), self.source)
            dialogs = kept
        if not dialogs:
            raise UserError(f"{self.source} holds no dialogs.")
        return dialogs


def _checked(dialog: object, maker: str) -> Dialog:
    if not isinstance(dialog, Dialog):
        raise UserError(f"{maker} must give avdialog.Dialog objects, not {type(dialog).__name__}.")
    return replace(dialog, video=str(dialog.video), turns=tuple(Turn(*turn) for turn in dialog.turns))


def names_a_video(video: str) -> bool:
    """False for the stand-in that a table with no video column gives each row."""
    return not re.fullmatch(r"row\d+", video)
