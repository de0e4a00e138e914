"""A file of replies to a table's questions, and which question each reply is for."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.tables import find_column
from avdialog.files.text import as_text
from avdialog.files.videos import video_key
from avdialog.tasks.questions import as_id
from avdialog.tasks.table_cells import question_text
from avdialog.tasks.table_choices import find_inline
from avdialog.tasks.table_columns import ID_COLUMNS, PICTURE_COLUMNS, QUESTION_COLUMNS, TYPE_COLUMNS, VIDEO_COLUMNS
from avdialog.tasks.table_nesting import nested_rows
from avdialog.tasks.table_source import LIST_COLUMNS, read_options
from avdialog.tasks.task import names_a_video

log = logging.getLogger(__name__)

REPLY_KEYS = ["reply", "prediction", "pred", "response", "output"]
_LIKE_A_REPLY = re.compile(r"pred|respon|output|generat|completion|(model|llm)_?answer", re.IGNORECASE)
_NO_REPLIES = ["question", "answer", *ID_COLUMNS, *TYPE_COLUMNS, *VIDEO_COLUMNS, *LIST_COLUMNS]


def replies_by_id(
    content: Any, path: Path, asked: Sequence[Dialog], settings: DatasetSettings
) -> list[tuple[str, Any]]:
    """From `{id: reply}`, or from rows, which have ids or else repeat their questions."""
    content = nested_rows(content, settings.columns) or content
    if isinstance(content, dict) and not find_column(list(content), "question_id", "answer", *REPLY_KEYS):
        return [(as_id(key, str(path)), reply) for key, reply in content.items()]
    rows = content if isinstance(content, list) else [content]
    keys = list(dict.fromkeys(key for row in rows if isinstance(row, dict) for key in row))
    id_key = find_column(keys, settings.columns.id or "", *ID_COLUMNS)
    question_key = find_column(keys, settings.columns.question, "question", *QUESTION_COLUMNS)
    reply_key = _reply_key(rows, keys, path)

    questions = QuestionFinder(asked, settings)
    pairs = []
    for number, row in enumerate(rows, 1):
        place = f"{path}, entry {number}"
        if not (isinstance(row, dict) and (id_key or question_key) in row and reply_key in row):
            raise UserError(
                f'{place}: expected {{"{id_key or "question_id"}": …, "{reply_key}": …}}, or its video and question. '
                "Answers may also be {id: reply}; a table without ids numbers its rows from 0."
            )
        key = as_id(row[id_key], place) if id_key else questions.id_of(row, row[question_key], place)
        pairs.append((key, row[reply_key]))
    return pairs


class QuestionFinder:
    """Finds the question that a row of results repeats, whatever the order of the rows."""

    def __init__(self, asked: Sequence[Dialog], settings: DatasetSettings) -> None:
        self.settings = settings
        self.by_wording: dict[str, list[Dialog]] = defaultdict(list)
        for dialog in asked:
            if dialog.last.id:
                self.by_wording[_wording(dialog.last.question)].append(dialog)
        self.answered: set[str] = set()

    def id_of(self, row: dict[str, Any], question: Any, place: str) -> str:
        text = question_text(question, place)
        inline = find_inline(text)
        found = self.by_wording[_wording(text)]
        options: tuple[str, ...] = ()
        if inline and not found:
            found = self.by_wording[_wording(inline.question)]
            options = inline.options

        video_column = find_column(list(row), self.settings.columns.video or "", *VIDEO_COLUMNS, *PICTURE_COLUMNS)
        if video_column:
            video = self.settings.video_pattern.replace("{video}", as_text(row[video_column], place).strip())
            found = [
                each for each in found if video_key(each.video) == video_key(video) or not names_a_video(each.video)
            ]
        options_column = find_column(list(row), *LIST_COLUMNS)
        if options_column and any(each.last.options for each in found):
            with suppress(UserError):  # a flawed row's, which then tell nothing
                options = read_options([row[options_column]], place)
        if options:  # among other options, a letter would mean something else
            found = [each for each in found if each.last.options in (options, ())]

        if not found:
            raise UserError(f"{place}: the table does not ask {text!r} about that video with those options.")
        if len({(each.video, each.turns[:-1], each.last.options, each.last.answer) for each in found}) > 1:
            raise UserError(f"{place}: the table asks {text!r} {len(found)} times. Give each reply its question_id.")
        # Rows that are alike in everything take their replies in turn.
        key = next((each.last.id for each in found if each.last.id not in self.answered), found[0].last.id)
        self.answered.add(key)
        return key


def _wording(question: str) -> str:
    return "".join(question.casefold().split())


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
