"""Any table as a task, and scoring answers against it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import DatasetSettings, Settings, Split
from avdialog.dialog.messages import parse_replies
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.tables import find_column
from avdialog.files.videos import video_key
from avdialog.scoring.replies import LETTERS, is_yes_or_no, parse_rotations
from avdialog.scoring.scored import Item, Scored
from avdialog.tasks.avsd import DialogTask, ends_at_each_turn, last_turn_only
from avdialog.tasks.avsd_format import layout_key, named_items, parse_answers, repeats_videos, with_whole_questions
from avdialog.tasks.avsd_scores import AvsdScorer
from avdialog.tasks.pairing import NO_ANSWER, References, Scorer, answer_to, as_reply
from avdialog.tasks.questions import (
    MIXES_KINDS,
    QuestionScorer,
    QuestionTask,
    majority_answers,
    read_replies,
    right_option,
)
from avdialog.tasks.table_columns import REJECTED, TIMES
from avdialog.tasks.table_replies import replies_by_id
from avdialog.tasks.table_rows import RowReader
from avdialog.tasks.table_source import SourceTable, open_table
from avdialog.tasks.task import asked_dialogs

log = logging.getLogger(__name__)

# Scoring answers against a table. They may go by the rows' ids, or be in AVSD's layout.


class TableFacts(NamedTuple):
    """What scoring needs to know of a table, beside its dialogs."""

    settings: DatasetSettings
    flawed: Sequence[Dialog] = ()  # the rows that are left out
    durations: dict[str, str] = {}  # such as short or long, by the question's id  # noqa: RUF012
    answers_are_texts: bool = False  # whether the right option is given by its text, which two options may share
    marks: Sequence[str] = ()  # what else the signature says of how it was read

    @property
    def caveats(self) -> list[str]:
        return [*([f"flawed-rows-left-out:{len(self.flawed)}"] if self.flawed else []), *self.marks]


class ChoiceScorer(QuestionScorer):
    """A table with options. `asked` has all its questions, also those whose answer it lacks."""

    def __init__(self, references: References, asked: Sequence[Dialog], path: Path, facts: TableFacts) -> None:
        self.asked = asked
        self.facts = facts
        self.advice = _advice(asked)
        questions = [with_whole_questions(dialog) for dialog in asked if dialog.last.answer]
        self.has_history = any(len(dialog.turns) > 1 for dialog in questions)
        super().__init__(QuestionTask, references, questions, path)
        self.benchmark = "choices"

    def own_references(self) -> Any:
        if self.references.file:
            return None
        rows = [_as_row(dialog, self.facts) for dialog in self.dialogs.values()]
        if self.has_history:
            for row, item in zip(rows, self.questions.values(), strict=True):
                row["history"] = [list(earlier) for earlier in item.history]
        return rows

    def items_of(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
        chosen = []
        for dialog, answer in zip(dialogs, answers, strict=True):
            chosen.append(replace(parse_replies(replies_of(answer), dialog.last.options), span=answer.span))
        return super().items_of(dialogs, chosen)

    def parse(self, content: Any, path: Path) -> list[Item]:
        rows = [*self.asked, *self.facts.flawed]
        if _in_dialog_layout(content):
            pairs = [(item.key, item.answer) for item in _answers_in_dialogs(content, path, self.asked)]
        else:
            pairs = replies_by_id(content, path, rows, self.facts.settings)
        answers = [self._chosen(key, reply, path) for key, reply in pairs]
        return _without_unscored(answers, rows)

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        scored = super().describe(items, given, path)
        scored.items = [item._replace(history=()) for item in scored.items]  # a choice is judged by its options alone
        scored.caveats += _without_reference(self.asked) + self.facts.caveats
        return scored

    def add_extras(self, scored: Scored) -> None:
        super().add_extras(scored)
        groups = scored.groups(lambda item: self.facts.durations.get(item.key, ""))
        accuracy = scored.statistics["Accuracy"]
        in_order = [duration for duration in dict.fromkeys(self.facts.durations.values()) if duration in groups]
        if in_order:
            scored.extras["breakdown"] = {
                f"Accuracy, duration {each}": accuracy.score(groups[each]) for each in in_order
            }

    def _value(self, item: Item) -> float:
        turn = self.dialogs[item.key].last
        if not self.facts.answers_are_texts or turn.options.count(turn.answer) < 2:
            return super()._value(item)
        chosen = parse_rotations(item.replies, item.options) or [item.option]
        return float(all(option is not None and turn.options[option] == turn.answer for option in chosen))

    def _chosen(self, key: str, reply: Any, path: Path) -> Item:
        if key not in self.questions:
            return answer_to(key, NO_ANSWER)
        options = self.questions[key].options
        return answer_to(key, parse_replies(read_replies(reply, options, f"{path}: question {key}"), options))


class FreeTextScorer(AvsdScorer):
    """A table without options. `asked` has all its questions, also those whose answer it lacks."""

    def __init__(self, references: References, asked: Sequence[Dialog], facts: TableFacts) -> None:
        self.asked = asked
        self.facts = facts
        self.advice = _advice(asked)
        answered = [dialog for dialog in asked if dialog.last.answer]
        super().__init__(references, named_items(answered, [NO_ANSWER] * len(answered)), references.path)

    def key(self, item: Item) -> str:
        return item.key or layout_key(item, by_turn=True)  # only a chat's last turn has its row's id

    def why_unknown(self, answer: Item) -> str:
        return super().why_unknown(answer) if answer.video else "answers are for unknown questions"

    def parse(self, content: Any, path: Path) -> list[Item]:
        if _in_dialog_layout(content):
            return _without_unscored(_answers_in_dialogs(content, path, self.asked), self.asked)
        rows = [*self.asked, *self.facts.flawed]
        answers = []
        for key, reply in replies_by_id(content, path, rows, self.facts.settings):
            answers.append(answer_to(key, Answer(as_reply(reply, f"{path}: the answer to question {key}"))))
        return _without_unscored(answers, rows)

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        scored = super().describe(items, given, path)
        scored.caveats += _without_reference(self.asked) + self.facts.caveats
        return scored


def replies_of(answer: Answer) -> tuple[str, ...]:
    """What the model wrote to choose an option. A choice by likelihood is written as a reply."""
    if answer.replies:
        return answer.replies
    if answer.option is None:
        return (answer.text,)
    return (f"{LETTERS[answer.option]}. {answer.text}",)


def _as_row(dialog: Dialog, facts: TableFacts) -> dict[str, Any]:
    turn = dialog.last
    right = right_option(turn)
    row = {
        "question_id": turn.id,
        "video": dialog.video,
        "type": turn.kind,
        "question": turn.question,
        "options": [f"{letter}. {option}" for letter, option in zip(LETTERS, turn.options, strict=False)],
        "answer": turn.options[right] if facts.answers_are_texts else LETTERS[right],
    }
    return row | {"duration": facts.durations[turn.id]} if turn.id in facts.durations else row


def _advice(asked: Sequence[Dialog]) -> str:
    return f"The table's ids are {some_of([dialog.last.id for dialog in asked if dialog.last.id], 3)}."


def _without_unscored(answers: list[Item], asked: Sequence[Dialog]) -> list[Item]:
    """The answers, but for those to questions that have no reference."""
    unscored = {dialog.last.id for dialog in asked if dialog.last.id and not dialog.last.answer}
    return [answer for answer in answers if answer.key not in unscored]


def _without_reference(asked: Sequence[Dialog]) -> list[str]:
    count = sum(not dialog.last.answer for dialog in asked)
    return [f"without-reference:{count}"] if count else []


def _in_dialog_layout(answers: Any) -> bool:
    """Whether answers name their questions by video, as AVSD's layout and COCO's do."""
    first = answers[0] if isinstance(answers, list) and answers else answers
    if not isinstance(first, dict):
        return False
    return bool(first.keys() & {"dialogs", "dialog"}) or {"image_id", "caption"} <= first.keys()


def _answers_in_dialogs(content: Any, path: Path, asked: Sequence[Dialog]) -> list[Item]:
    """The answers in such a layout, each with the id of the question that we would write under its name."""
    questions = named_items(asked, [NO_ANSWER] * len(asked))
    by_turn = repeats_videos(questions)
    ids = {layout_key(question, by_turn): question.key for question in questions}
    answers = []
    for answer in parse_answers(content, path, questions, images={}):
        name = layout_key(answer, by_turn)
        answers.append(answer._replace(key=ids.get(name, f"video {name}")))
    return answers


# The task. Each row is a question or a conversation about a video or a picture.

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
        self.facts = TableFacts(settings)
        self._video_files: dict[str, str] = {}

    def open(self, source: Path) -> SourceTable:
        """The file's rows and columns."""
        return open_table(source, self.file_split, self.settings, needs_questions=not self.as_references)

    def read(self, source: Path) -> Iterator[Dialog]:
        table = self.open(source)
        if self.settings.holdout and self.file_split == "train" and not table.columns.video:
            log.warning("%s: rows are held out, not videos. Name any video column with dataset.columns.video.", source)
        if self.as_references:  # scoring plays no video, but a chat's time decides which of its turns are asked
            unread = ["start", "end"] if table.columns.messages else TIMES
            table = table._replace(columns=table.columns.model_copy(update=dict.fromkeys(unread, "")))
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
        marks = [*table.marks, *(["last-turns-only"] if reader.untimed_chats else [])]
        self.ignores_times = reader.times.has_ignored
        self._video_files = reader.video_files
        self.sound_files = {video: file for video, file in reader.sound_files.items() if file}
        self.facts = TableFacts(self.settings, reader.flawed, reader.durations, reader.choices.style == "text", marks)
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

    def caveats(self, settings: Settings) -> list[str]:
        return super().caveats(settings) + self.facts.caveats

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
        if not any(dialog.last.options for dialog in dialogs):  # a limit has left only the open ones
            raise UserError(f"{self.source} {MIXES_KINDS}")
        if self.references:
            references = References(file=self.references, reader="table", dataset=how_to_read(self.settings))
            return self.open_scorer(references)
        style = "text" if self.facts.answers_are_texts else "letter"
        dataset: dict[str, Any] = {"answer_style": style}
        if any(len(dialog.turns) > 1 for dialog in dialogs):
            dataset["columns"] = {"history": "history"}
        own = References(file=None, reader="table", dataset=dataset)
        return ChoiceScorer(own, dialogs, self.source or Path(), self.facts)

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        settings = DatasetSettings(reader="table", test=references.path, **references.dataset or {})
        columns = settings.columns.model_copy(update={"sound": ""})  # scoring listens to nothing
        task = cls(settings.model_copy(update={"columns": columns}), "test", as_references=True)
        asked = asked_dialogs(task.dialogs(), task)
        if not any(dialog.last.answer for dialog in asked):
            raise UserError(f"{references.path} has no answers to score against. Is it a test file?")
        if task.has_options:
            return ChoiceScorer(references, asked, references.path, task.facts)
        return FreeTextScorer(references, asked, task.facts)


def how_to_read(settings: DatasetSettings) -> dict[str, Any]:
    """The settings that a table of references is read with."""
    return settings.model_dump(mode="json", include=READING_SETTINGS, exclude_defaults=True)
