"""Scoring answers against a table. They may go by the rows' ids, or be in AVSD's layout."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from avdialog.dialog.answer import Answer
from avdialog.dialog.choices import parse_replies
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.columns import find_column
from avdialog.files.text import as_text
from avdialog.files.videos import video_key
from avdialog.scoring.scored import Scored
from avdialog.tasks.avsd_format import format_dialogs, parse_records
from avdialog.tasks.avsd_scorer import AvsdScorer
from avdialog.tasks.questions import QuestionScorer, QuestionTask, Reference, as_id, read_replies
from avdialog.tasks.scorer import References
from avdialog.tasks.table_options import LIST_COLUMNS
from avdialog.tasks.table_source import ID_COLUMNS, TYPE_COLUMNS, VIDEO_COLUMNS

log = logging.getLogger(__name__)

REPLY_KEYS = ["reply", "prediction", "pred", "response", "output"]
_LIKE_A_REPLY = re.compile(r"pred|respon|output|generat|completion|(model|llm)_?answer", re.IGNORECASE)
_NO_REPLIES = ["question", "answer", *ID_COLUMNS, *TYPE_COLUMNS, *VIDEO_COLUMNS, *LIST_COLUMNS]


class ChoiceTable(QuestionTask):
    """The rules of a table with options. `TableTask` reads its questions."""

    benchmark = "choices"

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, Answer]:
        answers = {}
        for key, value in content.items():
            options = references[key].options
            answers[key] = parse_replies(read_replies(value, options, f"{path}: question {key}"), options)
        return answers


class ChoiceScorer(QuestionScorer):
    """A table with options. `dialogs` has all its questions, also those whose answer it lacks."""

    def __init__(
        self, references: References, questions: Iterable[Reference], dialogs: Sequence[Dialog], path: Path
    ) -> None:
        super().__init__(ChoiceTable, references, questions, path)  # type: ignore[type-abstract]
        self.dialogs = dialogs

    def match(self, answers: Any, path: Path) -> Scored:
        scored = super().match(replies_by_id(answers, path, self.dialogs, self.path), path)
        scored.caveats += _without_reference(self.dialogs)
        return scored


class FreeTextScorer(AvsdScorer):
    """A table without options. `content` has its answers as references in AVSD's layout."""

    def __init__(self, references: References, content: Any, dialogs: Sequence[Dialog]) -> None:
        super().__init__(references, content, references.path)
        self.dialogs = dialogs

    def match(self, answers: Any, path: Path) -> Scored:
        answered = [dialog for dialog in self.dialogs if dialog.turns[-1].answer]
        if len(answered) < len(self.dialogs) or not in_dialog_layout(answers):
            replies = replies_by_id(answers, path, self.dialogs, self.path)
            texts = [as_text(reply, f"{path}: the answer to question {key}") for key, reply in replies.items()]
            answers = format_dialogs(answered, [Answer(text) for text in texts])
        scored = super().match(answers, path)
        scored.caveats += _without_reference(self.dialogs)
        return scored


def in_dialog_layout(answers: Any) -> bool:
    """Whether answers name their questions by video, as AVSD's layout and COCO's do."""
    first = answers[0] if isinstance(answers, list) and answers else answers
    if not isinstance(first, dict):
        return False
    return bool(first.keys() & {"dialogs", "dialog"}) or {"image_id", "caption"} <= first.keys()


def replies_by_id(content: Any, path: Path, dialogs: Sequence[Dialog], table: Path) -> dict[str, Any]:
    """The reply to each of the dialogs that has a reference, in their order."""
    if in_dialog_layout(content):
        pairs = _pairs_from_dialogs(content, path, dialogs)
    elif isinstance(content, dict) and not find_column(list(content), "question_id", "answer", *REPLY_KEYS):
        pairs = [(as_id(key, str(path)), reply) for key, reply in content.items()]
    else:
        pairs = _pairs_from_rows(content if isinstance(content, list) else [content], path)

    given: dict[str, Any] = {}
    for key, reply in pairs:
        if key in given:
            raise UserError(f"{path} answers the question {key} twice.")
        given[key] = reply
    ids = [dialog.turns[-1].id for dialog in dialogs]
    wanted = [dialog.turns[-1].id for dialog in dialogs if dialog.turns[-1].answer]
    unknown = sorted(given.keys() - set(ids))
    missing = [key for key in wanted if key not in given]
    if unknown or missing:
        problems = {"questions have no answer": missing, "answers are for unknown questions": unknown}
        found = [f"{len(keys)} {what} ({some_of(keys, 3)})" for what, keys in problems.items() if keys]
        raise UserError(
            f"{path} does not match {table}: {', and '.join(found)}. The table's ids are {some_of(ids, 3)}."
        )
    return {key: given[key] for key in wanted}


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


def _pairs_from_dialogs(content: Any, path: Path, dialogs: Sequence[Dialog]) -> list[tuple[str, Any]]:
    """Each answer with the id of the dialog that we would write under that name, and with as many turns."""
    as_written = parse_records(format_dialogs(dialogs, [Answer("?")] * len(dialogs)), path)
    ids = {}
    for record, dialog in zip(as_written, dialogs, strict=True):
        ids[video_key(record.name), record.turns] = dialog.turns[-1].id
    records = parse_records(content, path, as_written)
    return [(ids.get((video_key(record.name), record.turns), record.name), record.texts[0]) for record in records]


def _without_reference(dialogs: Sequence[Dialog]) -> list[str]:
    count = sum(not dialog.turns[-1].answer for dialog in dialogs)
    return [f"without-reference:{count}"] if count else []
