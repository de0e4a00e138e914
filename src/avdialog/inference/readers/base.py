"""The interface of a reader, which gives questions the media of their videos."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from avdialog.data.dataset import DialogDataset
from avdialog.data.preprocess import Source
from avdialog.data.store import data_id
from avdialog.dialog.media import Media
from avdialog.dialog.question import Question
from avdialog.dialog.turns import Dialog
from avdialog.files.contents import content_id
from avdialog.runs.run import Videos
from avdialog.tasks.base import Task


class QuestionSet(NamedTuple):
    """The questions of a split."""

    questions: list[Question]
    dialogs: list[Dialog]  # for each, its dialog up to the split's own answer
    files: dict[str, Path]  # of those videos whose file is known
    dataset: DialogDataset | None = None  # if they come from a store
    fingerprint: str = ""  # the id of its data: all that a model is shown or scored against
    videos: Videos = {}  # to look for among those that a run has seen  # noqa: RUF012


def questions_id(task: Task, dialogs: list[Dialog], media: object) -> str:
    """The id of a split's data. `media` stands for the content of its videos or features."""
    files = [task.references, task.settings.extra_references] if task.split == "test" else []
    references = [content_id(path) for path in files if path and path.is_file()]
    return data_id(dialogs, references, media)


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
