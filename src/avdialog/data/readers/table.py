"""Any table: JSON lines, CSV, Parquet, or a Hugging Face dataset by name or folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from avdialog.config.settings import ColumnSettings, DatasetSettings, Split
from avdialog.data.dialog import Dialog, Turn
from avdialog.errors import UserError, import_extra
from avdialog.files.tables import read_csv
from avdialog.files.text import as_text, read_json

_MEDIA_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}


def read(source: Path, split: Split, settings: DatasetSettings) -> Iterator[Dialog]:
    columns = settings.columns
    spoken = [columns.messages] if columns.messages else [columns.question, columns.history]
    needed = [name for name in [*spoken, columns.caption, columns.video] if name]
    if not columns.messages and split != "test":
        needed.append(columns.answer)
    names, rows = _open(source, split, settings, needed)
    if lacking := [name for name in needed if name not in names]:
        raise UserError(f"{source} has no column {', '.join(lacking)}. Its columns are: {', '.join(names)}.")
    for number, row in enumerate(rows, 1):
        yield _dialog(row, columns, split, f"{source}, row {number}", number)


def _open(source: Path, split: Split, settings: DatasetSettings, needed: list[str]) -> tuple[list[str], Iterable[Any]]:
    """Text files go through our own readers, which keep 00607 and "None" as they are written."""
    suffixes = {suffix.lower() for suffix in source.suffixes}
    if suffixes & {".csv", ".tsv", ".json", ".jsonl", ".ndjson"} and not source.is_dir():
        rows = read_csv(source, needed) if suffixes & {".csv", ".tsv"} else read_json(source)
        rows = rows if isinstance(rows, list) else [rows]
        if not rows or not all(isinstance(row, dict) for row in rows):
            raise UserError(f"{source} must hold one or more rows, each an object.")
        return list(dict.fromkeys(name for row in rows for name in row)), rows

    datasets = import_extra("datasets", "datasets", f"Reading {source}")
    try:
        if ".parquet" in suffixes:
            table = datasets.Dataset.from_parquet(str(source))
        elif (source / "dataset_dict.json").exists() or (source / "state.json").exists():
            table = datasets.load_from_disk(str(source))
        else:
            table = datasets.load_dataset(str(source), settings.subset)
    except Exception as error:  # the library has errors of its own for each source
        raise UserError(f"Cannot read the dataset {source}: {str(error).strip().partition(chr(10))[0]}") from error
    if isinstance(table, dict):
        name = settings.splits.get(split, split)
        if name not in table:
            raise UserError(f"{source} has no split {name}. It has {', '.join(table)}; see dataset.splits.")
        table = table[name]
    used = [name for name in dict.fromkeys([*needed, settings.columns.answer]) if name in table.column_names]
    return table.column_names, table.select_columns(used)


def _dialog(row: dict[str, Any], columns: ColumnSettings, split: Split, place: str, number: int) -> Dialog:
    def text(column: str | None) -> str:
        return as_text(row.get(column), f"{place}: {column}").strip() if column else ""

    video, caption = text(columns.video) if columns.video else f"row{number}", text(columns.caption)
    if not video:
        raise UserError(f"{place}: {columns.video} is empty.")
    if video.lower().endswith(_MEDIA_SUFFIXES):
        video = Path(video).stem
    if columns.messages:
        system, turns = _conversation(_as_list(row.get(columns.messages), place), place)
        return Dialog(video, tuple(turns), caption or system, first_asked=len(turns) - 1 if split == "test" else 0)
    history = [_round(entry, place) for entry in _as_list(row.get(columns.history), place)] if columns.history else []
    answer = text(columns.answer) or (None if split == "test" else "")
    return Dialog(video, (*history, Turn(text(columns.question), answer)), caption, first_asked=len(history))


def _as_list(value: Any, place: str) -> list[Any]:
    try:
        value = json.loads(value) if isinstance(value, str) and value else value or []  # a CSV cell holds it as JSON
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise UserError(f"{place}: the history or messages must be a list, or a list written as JSON.")
    return value


def _round(entry: Any, place: str) -> Turn:
    if isinstance(entry, dict) and {"question", "answer"} <= entry.keys():
        entry = [entry["question"], entry["answer"]]
    if not isinstance(entry, list) or len(entry) != 2:
        raise UserError(f"{place}: a round of history must be [question, answer], or an object with those keys.")
    return Turn(as_text(entry[0], place).strip(), as_text(entry[1], place).strip())


def _conversation(messages: list[Any], place: str) -> tuple[str, list[Turn]]:
    """The system message, which stands in for a caption, and the turns."""
    system = ""
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        fields = message if isinstance(message, dict) else {}
        role = _ROLES.get(str(fields.get("role", fields.get("from"))))
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list):  # typed parts, of which the video is not ours to read here
            content = " ".join(str(part["text"]) for part in content if isinstance(part, dict) and part.get("text"))
        content = as_text(content, f"{place}, message {number}").strip()
        awaits_answer = bool(turns) and turns[-1].answer is None
        if role == "system" and number == 1:
            system = content
        elif role == "user" and not awaits_answer:
            turns.append(Turn(content))
        elif role == "assistant" and awaits_answer:
            turns[-1] = turns[-1]._replace(answer=content)
        else:
            raise UserError(
                f"{place}, message {number}: after an optional system message, user and assistant must alternate."
            )
    if not turns:
        raise UserError(f"{place} has no user message.")
    return system, turns
