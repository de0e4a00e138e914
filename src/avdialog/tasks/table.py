"""Any table as a task, and scoring answers against it."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.messages import parse_replies
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.tables import find_column
from avdialog.files.text import as_text
from avdialog.files.videos import video_key
from avdialog.scoring.replies import LETTERS, is_yes_or_no
from avdialog.scoring.scored import Item, Scored
from avdialog.tasks.avsd import DialogTask, ends_at_each_turn, last_turn_only
from avdialog.tasks.avsd_format import layout_key, named_items, parse_answers, repeats_videos
from avdialog.tasks.avsd_scores import AvsdScorer
from avdialog.tasks.pairing import NO_ANSWER, References, Scorer, answer_to
from avdialog.tasks.questions import QuestionScorer, QuestionTask, as_id, majority_answers, read_replies, right_option
from avdialog.tasks.table_rows import RowReader
from avdialog.tasks.table_source import ID_COLUMNS, LIST_COLUMNS, REJECTED, TYPE_COLUMNS, VIDEO_COLUMNS, open_table
from avdialog.tasks.task import asked_dialogs

log = logging.getLogger(__name__)

# Scoring answers against a table. They may go by the rows' ids, or be in AVSD's layout.

REPLY_KEYS = ["reply", "prediction", "pred", "response", "output"]
_LIKE_A_REPLY = re.compile(r"pred|respon|output|generat|completion|(model|llm)_?answer", re.IGNORECASE)
_NO_REPLIES = ["question", "answer", *ID_COLUMNS, *TYPE_COLUMNS, *VIDEO_COLUMNS, *LIST_COLUMNS]


class ChoiceScorer(QuestionScorer):
    """A table with options. `asked` has all its questions, also those whose answer it lacks."""

    def __init__(self, references: References, asked: Sequence[Dialog], path: Path) -> None:
        self.asked = asked
        self.advice = _advice(asked)
        questions = [replace(dialog, turns=(dialog.last,)) for dialog in asked if dialog.last.answer]
        super().__init__(QuestionTask, references, questions, path)
        self.benchmark = "choices"

    def own_references(self) -> Any:
        return None if self.references.file else [_as_row(dialog) for dialog in self.dialogs.values()]

    def items_of(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
        chosen = []
        for dialog, answer in zip(dialogs, answers, strict=True):
            chosen.append(replace(parse_replies(replies_of(answer), dialog.last.options), span=answer.span))
        return super().items_of(dialogs, chosen)

    def parse(self, content: Any, path: Path) -> list[Item]:
        if _in_dialog_layout(content):
            pairs = [(item.key, item.answer) for item in _answers_in_dialogs(content, path, self.asked)]
        else:
            pairs = _replies_by_id(content, path)
        answers = [self._chosen(key, reply, path) for key, reply in pairs]
        return _without_unscored(answers, self.asked)

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        scored = super().describe(items, given, path)
        scored.caveats += _without_reference(self.asked)
        return scored

    def _chosen(self, key: str, reply: Any, path: Path) -> Item:
        if key not in self.questions:
            return answer_to(key, NO_ANSWER)
        options = self.questions[key].options
        return answer_to(key, parse_replies(read_replies(reply, options, f"{path}: question {key}"), options))


class FreeTextScorer(AvsdScorer):
    """A table without options. `asked` has all its questions, also those whose answer it lacks."""

    def __init__(self, references: References, asked: Sequence[Dialog]) -> None:
        self.asked = asked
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
        answers = []
        for key, reply in _replies_by_id(content, path):
            answers.append(answer_to(key, Answer(as_text(reply, f"{path}: the answer to question {key}"))))
        return _without_unscored(answers, self.asked)

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        scored = super().describe(items, given, path)
        scored.caveats += _without_reference(self.asked)
        return scored


def replies_of(answer: Answer) -> tuple[str, ...]:
    """What the model wrote to choose an option. A choice by likelihood is written as a reply."""
    if answer.replies:
        return answer.replies
    if answer.option is None:
        return (answer.text,)
    return (f"{LETTERS[answer.option]}. {answer.text}",)


def _as_row(dialog: Dialog) -> dict[str, Any]:
    turn = dialog.last
    return {
        "question_id": turn.id,
        "video": dialog.video,
        "type": turn.kind,
        "question": turn.question,
        "options": [f"{letter}. {option}" for letter, option in zip(LETTERS, turn.options, strict=False)],
        "answer": LETTERS[right_option(turn)],
    }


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


def _replies_by_id(content: Any, path: Path) -> list[tuple[str, Any]]:
    """From `{id: reply}`, or from rows."""
    if isinstance(content, dict) and not find_column(list(content), "question_id", "answer", *REPLY_KEYS):
        return [(as_id(key, str(path)), reply) for key, reply in content.items()]
    return _pairs_from_rows(content if isinstance(content, list) else [content], path)


def _pairs_from_rows(rows: list[Any], path: Path) -> list[tuple[str, Any]]:
    keys = list(dict.fromkeys(key for row in rows if isinstance(row, dict) for key in row))
    id_key = find_column(keys, *ID_COLUMNS)
    reply_key = _reply_key(rows, keys, path)
    pairs = []
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, dict) and id_key in row and reply_key in row):
            raise UserError(
                f'{path}, entry {number}: expected {{"{id_key or "question_id"}": …, "{reply_key}": …}}. '
                "Answers may also be {id: reply}; a table without ids numbers its rows from 0."
            )
        pairs.append((as_id(row[id_key], f"{path}, entry {number}"), row[reply_key]))
    return pairs


def _reply_key(rows: list[Any], keys: list[str], path: Path) -> str:
    """The key of the system's replies. Beside one of those, `answer` is the right answer, and must not be scored."""
    like_replies = [key for key in keys if _LIKE_A_REPLY.search(key)]
    named = find_column(keys, *REPLY_KEYS)
    key = named or next(iter(like_replies), None) or find_column(keys, "answer") or "answer"
    others = [other for other in keys if other != key and not find_column(_NO_REPLIES, other)]
    if find_column([key], "reply"):
        rivals = []
    elif named:
        rivals = [other for other in others if other in like_replies and _texts(rows, other) - _texts(rows, key)]
    elif like_replies:
        rivals = like_replies[1:]
    else:  # a text that is the same in every row, such as the model's name, is no reply
        rivals = [other for other in others if len(_texts(rows, other)) > 1]
    if rivals and key in keys:
        raise UserError(f"{path} may have its replies under {' or '.join([key, *rivals])}. Name that key `reply`.")
    if others:
        log.warning("%s: the replies are taken from %s, and not from %s.", path, key, some_of(others))
    return key


def _texts(rows: list[Any], key: str) -> set[str]:
    """The different values of a key that have letters."""
    values = [row.get(key) for row in rows if isinstance(row, dict)]
    return {value for value in values if isinstance(value, str) and any(map(str.isalpha, value))}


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
