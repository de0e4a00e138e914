"""Any table as a task: each row is a question or a conversation about a video or a picture."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.columns import find_column
from avdialog.files.videos import video_key
from avdialog.scoring.yes_no import is_yes_or_no
from avdialog.tasks.avsd import DialogTask, ends_at_each_turn, last_turn_only
from avdialog.tasks.questions import QuestionTask, majority_answers
from avdialog.tasks.scorer import References, Scorer
from avdialog.tasks.splits import asked_dialogs
from avdialog.tasks.table_rows import RowReader
from avdialog.tasks.table_scorers import ChoiceScorer, FreeTextScorer, replies_of
from avdialog.tasks.table_source import REJECTED, open_table

log = logging.getLogger(__name__)

READING_SETTINGS = {"columns", "answer_style", "guess", "video_pattern", "subset", "splits"}  # of `dataset`


class TableTask(DialogTask):
    """A table with a question or a conversation on each row, scored against its own answers.

    With options, it is scored by accuracy, and answers are `{id: reply}`. Without, it is scored as AVSD is.
    """

    usual_choices = "letter"
    has_majority_baseline = True  # until the table turns out to have no options

    def __init__(self, settings: DatasetSettings, split: Split, as_references: bool = False) -> None:
        super().__init__(settings, split)
        if self.file_split != "train" and self.has_default_source:
            self.source = None  # AVSD's files are no tables
        self.as_references = as_references
        self.has_options = False
        self._video_files: dict[str, str] = {}

    def read(self, source: Path) -> Iterator[Dialog]:
        table = open_table(source, self.file_split, self.settings, needs_questions=not self.as_references)
        if self.settings.holdout and self.file_split == "train" and not table.columns.video:
            log.warning("%s: rows are held out, not videos. Name any video column with dataset.columns.video.", source)
        with_ids = self.as_references or bool(table.columns.id)
        reader = RowReader(table, source, self.file_split, self.settings, with_ids)
        dialogs = reader.read_all()
        column = find_column(list(table.rows[0]), REJECTED)
        if column and not table.columns.rejected:
            advice = f"To train on it, set dataset.columns.rejected={column}."
            self.unread["rejected"] = f"{source} has a column {column}. {advice}"
        may_repeat_turns = self.split == "test" and table.columns.messages and self.settings.test_turns is None
        if may_repeat_turns and ends_at_each_turn(dialogs):
            dialogs = list(map(last_turn_only, dialogs))
        self._video_files = reader.video_files
        self.has_options = any(turn.options for dialog in dialogs for turn in dialog.turns)
        self.has_majority_baseline = self.has_options
        answers = [[dialog.last.answer] for dialog in dialogs if dialog.last.answer]
        if self.has_options:
            self.metrics = QuestionTask.metrics
        elif is_yes_or_no(answers):
            self.metrics = (*DialogTask.metrics, "Accuracy", "F1")
        return iter(dialogs)

    def video_file(self, video: str) -> str:
        return self._video_files.get(video_key(video), video)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        if not self.has_options:
            return super().format_answers(dialogs, answers)
        formatted = {}
        for dialog, answer in zip(dialogs, answers, strict=True):
            replies = replies_of(answer)  # several for the circular protocol
            formatted[dialog.last.id] = list(replies) if len(replies) > 1 else replies[0]
        return formatted

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        return majority_answers(dialog for dialog in dialogs if dialog.last.options)

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        if not self.has_options:
            return super().scorer(dialogs)
        if self.references:
            references = References(file=self.references, reader="table", dataset=how_to_read(self.settings))
            return self.open_scorer(references)
        own = References(file=None, reader="table", dataset={"answer_style": "letter"})
        return ChoiceScorer(own, dialogs, self.source or Path())

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        settings = DatasetSettings(reader="table", test=references.path, **references.dataset or {})
        task = cls(settings, "test", as_references=True)
        asked = asked_dialogs(task.dialogs(), task)
        if not any(dialog.last.answer for dialog in asked):
            raise UserError(f"{references.path} has no answers to score against. Is it a test file?")
        if task.has_options:
            return ChoiceScorer(references, asked, references.path)
        return FreeTextScorer(references, asked)


def how_to_read(settings: DatasetSettings) -> dict[str, Any]:
    """The settings that a table of references is read with."""
    return settings.model_dump(mode="json", include=READING_SETTINGS, exclude_defaults=True)
