"""The interface of a task: one split of a benchmark."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from avdialog.config.plugins import plugin
from avdialog.config.settings import Choices, DatasetSettings, Settings, Split
from avdialog.dialog.answer import Answer
from avdialog.dialog.media import Media
from avdialog.dialog.question import Options, Question, make_question
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.scoring.spans import Span
from avdialog.tasks.question_types import question_type
from avdialog.tasks.scorer import References, Scorer

log = logging.getLogger(__name__)

NAME_A_SPLIT = {
    "train": "Name one with dataset.train.",
    "val": "Name one with dataset.val, or hold videos out with dataset.holdout=0.1.",
    "test": "Name one with dataset.test, or evaluate with --split val.",
}


class Task(ABC):
    """One split of a benchmark: where its dialogs are, and how its answers are written and scored."""

    metrics: tuple[str, ...]  # those that can pick the best checkpoint
    unread_rejected = ""  # a column that looks as if it held rejected answers, and that no setting names
    wants_spans = False  # whether an answer comes with a time span
    has_majority_baseline = False
    usual_choices: Choices = "likelihood"  # unless `decode.choices` is set
    usual_form: ClassVar[str] = ""  # what to say after each question, if the benchmark wants no sentences
    shares_videos: ClassVar[bool] = False  # whether its splits have videos in common by design
    settings_in_name: tuple[str, ...] = ("dataset.name",)  # those that the name of an evaluation's folder tells
    corrupt_videos: ClassVar[tuple[str, ...]] = ()  # those that cannot be read in its official download
    where_to_get: ClassVar[str] = ""  # for the message about a missing file

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        self.settings = settings
        self.split = split
        self.file_split: Split = "train" if split == "val" and settings.holdout else split
        self.source = settings.source(split)
        self.forms: dict[str, str] = {}  # its `reply_forms`, for a model that is told them
        self.name: str = split  # of an evaluation's folder
        if settings.name:
            self.name = settings.name if split == "test" else f"{settings.name}-{split}"

    @abstractmethod
    def read(self, source: Path) -> Iterable[Dialog]:
        """The dialogs of the split's file."""

    @abstractmethod
    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        """The answers to the dialogs' last turns, in the official format."""

    @abstractmethod
    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        """The scorer of answers to the dialogs' last turns: by `references`, or else by the dialogs' own answers."""

    @classmethod
    @abstractmethod
    def open_scorer(cls, references: References) -> Scorer:
        """The scorer for a file of references, with no split at hand."""

    @property
    def references(self) -> Path | None:
        """The split's file of references, if it has one beside its dialogs."""
        return self.settings.references if self.split == "test" else None

    def own_references(self, dialogs: Sequence[Dialog]) -> Any:
        """The dialogs' own last answers as a file of references, where no file holds them in that form."""
        return None

    def options(self, dialog: Dialog) -> tuple[str, ...]:
        """The answers to choose among, if the last question is multiple choice."""
        return ()

    def own_answers(self, dialog: Dialog) -> list[str]:
        """The references that the split itself has for a dialog's last question. Supervised training uses the first."""
        return [dialog.turns[-1].answer or ""]

    def kind(self, dialog: Dialog) -> str:
        """The type of the last question."""
        return question_type(dialog.turns[-1].question)

    def rejected(self, dialog: Dialog) -> str:
        """A worse answer to the last question, if the split has one."""
        return ""

    def spans(self, dialog: Dialog) -> list[Span]:
        """The seconds that the split's own last answer rests on, if it says."""
        return []

    def question(self, dialog: Dialog, media: Media, choices: Choices | None, wants_span: bool = False) -> Question:
        """The dialog's last turn as a question, with its options if it has any."""
        options = self.options(dialog)
        choices = choices or self.usual_choices
        earlier: tuple[Options, ...] = ()
        if options and choices != "likelihood":
            earlier = tuple(self.options(dialog.until(turn)) for turn in range(len(dialog.turns) - 1))
        return make_question(
            dialog,
            media,
            options=options,
            choices=choices,
            earlier_options=earlier,
            forms=self.forms,
            wants_span=wants_span,
        )

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        """The commonest answer to each kind of question, if the benchmark has a majority baseline."""
        return {}

    def videos_of(self, dialog: Dialog) -> list[str]:
        """The videos that a dialog's turns are about."""
        return [dialog.video]

    def video_file(self, video: str) -> str:
        """The video's file as the split names it, if its dialogs hold only the name."""
        return video

    def caveats(self, settings: Settings) -> list[str]:
        """What the signature must say of how a model was asked."""
        return []

    def exists(self) -> bool:
        return self.source is not None and self.source.exists()

    def editions(self) -> list["Task"]:
        """This split, and its other editions."""
        return [self]

    def durations_table(self) -> Path | None:
        """The table of the videos' seconds that the settings name, or else the folder of those beside the dialogs."""
        if self.settings.durations:
            return self.settings.durations
        folder = (self.source or Path()).parent
        return folder if any(folder.glob("duration*.csv")) else None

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
        if self.settings.transform:
            dialogs = self._transformed(dialogs, self.settings.transform)
        if not dialogs:
            raise UserError(f"{self.source} holds no dialogs.")
        return dialogs

    def _transformed(self, dialogs: list[Dialog], path: str) -> list[Dialog]:
        transformed = map(plugin("dataset.transform", path), dialogs)
        kept = [_checked(dialog, path) for dialog in transformed if dialog is not None]
        if len(kept) < len(dialogs):
            log.info(
                "%s dropped %d of the %d dialogs of %s.", path, len(dialogs) - len(kept), len(dialogs), self.source
            )
        return kept


def _checked(dialog: object, maker: str) -> Dialog:
    """A dialog that the user's code may have made, with a video that is text and turns that are `Turn`s."""
    if not isinstance(dialog, Dialog):
        raise UserError(f"{maker} must give avdialog.Dialog objects, not {type(dialog).__name__}.")
    return replace(dialog, video=str(dialog.video), turns=tuple(Turn(*turn) for turn in dialog.turns))


def names_a_video(video: str) -> bool:
    """False for the stand-in that a table with no video column gives each row."""
    return not re.fullmatch(r"row\d+", video)
