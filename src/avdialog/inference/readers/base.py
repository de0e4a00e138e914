"""The interface of a reader, which gives questions the media of their videos."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from avdialog.data.dataset import DialogDataset
from avdialog.data.preprocess import Source
from avdialog.dialog.media import Media
from avdialog.dialog.question import Question
from avdialog.dialog.turns import Dialog
from avdialog.runs.run import Videos


class QuestionSet(NamedTuple):
    """The questions of a split."""

    questions: list[Question]
    dialogs: list[Dialog]  # for each, its dialog up to the split's own answer
    files: dict[str, Path]  # of those videos whose file is known
    dataset: DialogDataset | None = None  # if they come from a store
    fingerprint: str = ""  # of the dialogs and of the content of their media
    videos: Videos = {}  # to look for among those that a run has seen  # noqa: RUF012


class Opened(NamedTuple):
    """A video that a conversation can begin on."""

    dialog: Dialog  # with no turn yet
    media: Media
    warnings: list[str]  # what limits the answers, such as a video with no sound


class Reader(ABC):
    """How one kind of model reads videos."""

    def load(self) -> None:  # noqa: B027
        """Prepare now what would otherwise be prepared on first use, so that a fault shows at once."""

    @abstractmethod
    def split(self, source: Source) -> QuestionSet:
        """A split's questions."""

    @abstractmethod
    def open(self, video: Path, dialog: Dialog) -> Opened:
        """One video, for a conversation."""
