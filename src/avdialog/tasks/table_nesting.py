"""Files that have an entry for each video, which holds its questions, as tables with a row for each question."""

from typing import Any

from avdialog.config.settings import ColumnSettings
from avdialog.files.tables import find_column
from avdialog.tasks.table_columns import ANSWER_COLUMNS, MESSAGE_COLUMNS, QUESTION_COLUMNS, VIDEO_COLUMNS

# Rounds of one conversation are not single questions: as rows, they would lose their history.
_CONVERSATIONS = ["dialog", "dialogs", "dialogue", "conversation", "history", "turns", "rounds"]


def nested_rows(content: Any, columns: ColumnSettings) -> list[Any]:
    """A row for each nested question, in the file's order and with its video's fields. Empty if none is nested."""
    if isinstance(content, list):
        return _rows_of_entries(content, columns)
    if not isinstance(content, dict) or _is_row(content, columns) or find_column(list(content), "schema"):
        return []
    if find_column(list(content), *VIDEO_COLUMNS, *_CONVERSATIONS):
        return _rows_of_entry(content, columns)

    rows = []
    for name, entry in content.items():
        entries = entry if isinstance(entry, list) else [entry]
        found = _rows_of_entries(entries, columns)
        if not found and isinstance(entry, list):
            found = _questions_in(entry, columns)
        rows += [_about(name, row) for row in found]
    return rows


def _rows_of_entries(entries: list[Any], columns: ColumnSettings) -> list[Any]:
    nested = [_rows_of_entry(entry, columns) for entry in entries]
    if not any(nested):
        return []
    rows = []
    for entry, found in zip(entries, nested, strict=True):
        has_no_questions = isinstance(entry, dict) and not _is_row(entry, columns)
        rows += found if has_no_questions else [entry]
    return rows


def _rows_of_entry(entry: Any, columns: ColumnSettings) -> list[Any]:
    if not isinstance(entry, dict) or _is_row(entry, columns):
        return []
    questions = []
    shared = {}
    for key, value in entry.items():
        found = [] if find_column(_CONVERSATIONS, key) else _questions_in(value, columns)
        questions += found
        if not found:
            shared[key] = value
    return [shared | question if isinstance(question, dict) else question for question in questions]


def _questions_in(value: Any, columns: ColumnSettings) -> list[Any]:
    """The questions of a field that holds one, or a list of them, or an object of them."""
    if _is_row(value, columns):
        return [value]
    members = list(value.values()) if isinstance(value, dict) else value
    if isinstance(members, list) and any(_is_row(member, columns) for member in members):
        return members
    return []


def _is_row(value: Any, columns: ColumnSettings) -> bool:
    """Whether an object asks or answers something itself. A `text` or a `label` alone may describe a video."""
    if not isinstance(value, dict):
        return False
    names = [name for name, cell in value.items() if isinstance(cell, str | int | float | list)]
    if find_column(names, columns.question, columns.answer, columns.messages or "", *MESSAGE_COLUMNS):
        return True
    return bool(find_column(names, *QUESTION_COLUMNS) and find_column(names, *ANSWER_COLUMNS))


def _about(name: str, row: Any) -> Any:
    """The row with the key that it stood under as its video, unless it names one, or the key is a mere heading."""
    if not isinstance(row, dict) or find_column(list(row), *VIDEO_COLUMNS):
        return row
    is_heading = find_column(["data", "questions", "annotations", "rows", "train", "val", "test"], name)
    return row if is_heading else {"video": name} | row
