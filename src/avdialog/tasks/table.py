"""Any table as a task: each row is a question or a conversation about a video or a picture."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.answer import Answer
from avdialog.dialog.question import Options
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.columns import find_column
from avdialog.files.videos import video_key
from avdialog.scoring.replies import LETTERS
from avdialog.scoring.spans import Span
from avdialog.scoring.yes_no import is_yes_or_no
from avdialog.tasks.avsd import DialogTask, ends_at_each_turn, last_turn_only
from avdialog.tasks.avsd_format import QUESTION_ID, QUESTION_TYPE
from avdialog.tasks.questions import Reference, majority_answers
from avdialog.tasks.scorer import References, Scorer
from avdialog.tasks.splits import asked_dialogs
from avdialog.tasks.table_facts import RowFacts
from avdialog.tasks.table_rows import Content, RowReader, content_of
from avdialog.tasks.table_scorers import ChoiceScorer, ChoiceTable, FreeTextScorer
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
        self._facts: dict[str, RowFacts] = {}
        self._ids_by_content: dict[Content, list[str]] = {}

    def read(self, source: Path) -> Iterator[Dialog]:
        table = open_table(source, self.file_split, self.settings, needs_questions=not self.as_references)
        if self.settings.holdout and self.file_split == "train" and not table.columns.video:
            log.warning("%s: rows are held out, not videos. Name any video column with dataset.columns.video.", source)
        with_ids = self.as_references or bool(table.columns.id)
        reader = RowReader(table, source, self.file_split, self.settings, with_ids)
        dialogs = reader.read_all()
        if not table.columns.rejected:
            self.unread_rejected = find_column(list(table.rows[0]), REJECTED) or ""
        may_repeat_turns = self.split == "test" and table.columns.messages and self.settings.test_turns is None
        if may_repeat_turns and ends_at_each_turn(dialogs):
            dialogs = list(map(last_turn_only, dialogs))
        self._video_files = reader.video_files
        self._facts = reader.facts
        self._ids_by_content = reader.ids_by_content
        self.has_options = any(facts.options for facts in self._facts.values())
        self.has_majority_baseline = self.has_options
        answers = [[dialog.turns[-1].answer] for dialog in dialogs if dialog.turns[-1].answer]
        if self.has_options:
            self.metrics = ChoiceTable.metrics
        elif is_yes_or_no(answers):
            self.metrics = (*DialogTask.metrics, "Accuracy", "F1")
        return iter(dialogs)

    def dialogs(self) -> list[Dialog]:
        dialogs = super().dialogs()
        kept_ids = any(turn.id in self._facts for dialog in dialogs for turn in dialog.turns)
        needs_ids = any(facts.says_more_than_a_turn for facts in self._facts.values())
        if needs_ids and not kept_ids:
            problem = f"dataset.transform must keep each turn's id, by which {self.source}'s"
            if self.has_options:
                raise UserError(f"{problem} options are found.")
            changes_scores = any(len(facts.answers) > 1 or facts.spans for facts in self._facts.values())
            if changes_scores and not self.settings.guess:
                raise UserError(f"{problem} time spans and further answers are found.")
            log.warning("%s types, time spans and further answers are found.", problem)
        return dialogs

    def video_file(self, video: str) -> str:
        return self._video_files.get(video_key(video), video)

    def options(self, dialog: Dialog) -> Options:
        return self._facts_of(dialog).options

    def own_answers(self, dialog: Dialog) -> list[str]:
        return super().own_answers(dialog) + self._facts_of(dialog).answers[1:]

    def kind(self, dialog: Dialog) -> str:
        return self._facts_of(dialog).kind or super().kind(dialog)

    def rejected(self, dialog: Dialog) -> str:
        return self._facts_of(dialog).rejected

    def spans(self, dialog: Dialog) -> list[Span]:
        return list(self._facts_of(dialog).spans)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        if not self.has_options:
            return super().format_answers(dialogs, answers)
        return {dialog.turns[-1].id: _as_reply(answer) for dialog, answer in zip(dialogs, answers, strict=True)}

    def own_references(self, dialogs: Sequence[Dialog]) -> Any:
        if self.references:
            return None
        if self.has_options:
            return [_as_row(question) for question in self._questions(dialogs)]
        content = super().own_references(dialogs)
        unused_ids = {key: iter(ids) for key, ids in self._ids_by_content.items()}
        for entry, dialog in zip(content["dialogs"], dialogs, strict=True):
            ids_of_such_rows = unused_ids.get(content_of(dialog), iter([]))
            entry["dialog"][-1][QUESTION_ID] = dialog.turns[-1].id or next(ids_of_such_rows, "")
            if self._facts_of(dialog).kind:
                entry["dialog"][-1][QUESTION_TYPE] = self._facts_of(dialog).kind
        return content

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        with_options = [dialog for dialog in dialogs if self.options(dialog)]
        return majority_answers(self._questions(with_options))

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        if not self.has_options:
            return super().scorer(dialogs)
        if self.references:
            return self.open_scorer(
                References(file=self.references, reader="table", dataset=how_to_read(self.settings))
            )
        own = References(file=None, reader="table", dataset={"answer_style": "letter"})
        return ChoiceScorer(own, self._questions(dialogs), dialogs, self.source or Path())

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        settings = DatasetSettings(reader="table", test=references.path, **references.dataset or {})
        task = cls(settings, "test", as_references=True)
        dialogs = asked_dialogs(task.dialogs(), task)
        answered = [dialog for dialog in dialogs if dialog.turns[-1].answer]
        if not answered:
            raise UserError(f"{references.path} has no answers to score against. Is it a test file?")
        if task.has_options:
            return ChoiceScorer(references, task._questions(answered), dialogs, references.path)
        return FreeTextScorer(references, task.own_references(answered), dialogs)

    def _facts_of(self, dialog: Dialog) -> RowFacts:
        return self._facts.get(dialog.turns[-1].id, RowFacts([]))

    def _questions(self, dialogs: Sequence[Dialog]) -> list[Reference]:
        """The dialogs' last turns as multiple-choice questions."""
        questions = []
        for dialog in dialogs:
            turn = dialog.turns[-1]
            facts = self._facts_of(dialog)
            if not facts.options:
                raise UserError(
                    f"{self.source} mixes open questions with multiple choice. Give each kind a file of its own."
                )
            questions.append(
                Reference(
                    turn.id, dialog.video, turn.question, turn.answer, facts.kind, facts.options, option=facts.option
                )
            )
        return questions


def how_to_read(settings: DatasetSettings) -> dict[str, Any]:
    """The settings that a table of references is read with."""
    return settings.model_dump(mode="json", include=READING_SETTINGS, exclude_defaults=True)


def _as_reply(answer: Answer) -> str | list[str]:
    """What the model wrote, which for the circular protocol is a list. A choice by likelihood is written as a reply."""
    if answer.replies:
        return answer.replies if len(answer.replies) > 1 else answer.reply
    if answer.option is None:
        return answer.text
    return f"{LETTERS[answer.option]}. {answer.text}"


def _as_row(question: Reference) -> dict[str, Any]:
    assert question.option is not None
    return {
        "question_id": question.id,
        "video": question.video,
        "type": question.kind,
        "question": question.question,
        "options": [f"{letter}. {option}" for letter, option in zip(LETTERS, question.options, strict=False)],
        "answer": LETTERS[question.option],
    }
