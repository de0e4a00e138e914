"""Any table: CSV, a spreadsheet, JSON lines, Parquet, or a Hugging Face dataset by name or folder."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from avdialog.config.settings import ColumnSettings, DatasetSettings, Split
from avdialog.errors import UserError, first_line, import_extra, some_of
from avdialog.files.tables import check_columns, find_column, is_table, read_table, suffixes
from avdialog.files.text import as_text, read_json, refuse_lfs_pointer
from avdialog.files.videos import video_key, video_name
from avdialog.tasks.avsd import DialogTask
from avdialog.tasks.base import Dialog, Turn, names_a_video

log = logging.getLogger(__name__)


# The columns that are taken where the settings name none, in the order that they are tried.
VIDEO_COLUMNS = [
    *("video", "videos", "video_id", "video_name", "video_path", "video_file", "videoid", "vid", "vid_name"),
    *("clip", "clip_id", "clip_name", "youtube_id", "image_id", "file_name", "filename"),
]
MESSAGE_COLUMNS = ["messages", "conversations"]
ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
MEDIA_MARKERS = re.compile(r"<(?:video|image|audio)>\n?")  # where other toolkits put the video into the text

Row = dict[str, Any]


class TableTask(DialogTask):
    """A table with a question or a conversation on each row, scored against its own answers."""

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        super().__init__(settings, split)
        if split != "train" and self.file_split != "train" and self.has_default_source:
            self.source = None  # AVSD's files are no tables

    def read(self, source: Path) -> Iterator[Dialog]:
        split = self.file_split
        columns, rows = _open(source, split, self.settings)
        if self.settings.holdout and split == "train" and not columns.video:
            log.warning("%s: rows are held out, not videos. Name any video column with dataset.columns.video.", source)
        dialogs: dict[object, Dialog] = {}
        files: dict[str, str] = {}
        unanswered = []
        for number, row in enumerate(rows, 1):
            place = f"{source}, row {number}"
            file, dialog = _dialog(row, columns, split, place)
            video = video_name(file) or f"row{number}"
            if PureWindowsPath(files.setdefault(video, file)).parent != PureWindowsPath(file).parent:
                raise UserError(f"{place}: {file} and {files[video]} have one name, so their features would too.")
            if dialog.turns[-1].answer is None:
                unanswered.append(f"row {number} ({video})")
            key = _cell(row, columns.dialog, place) or number
            dialogs[key] = _joined(dialogs.get(key), replace(dialog, video=video), place)
        if split == "test" and 0 < len(unanswered) < len(rows):
            log.warning("%s has no answer in %s.", source, some_of(unanswered))
        return iter(dialogs.values())


def _open(source: Path, split: Split, settings: DatasetSettings) -> tuple[ColumnSettings, list[Row]]:
    """The rows, and the columns to read as they are spelled there. Those left open are found by their usual names."""
    columns = settings.columns
    named = {setting: name for setting, name in columns if name}
    wanted = [*named.values(), *VIDEO_COLUMNS, *MESSAGE_COLUMNS]
    # Text files go through our own readers, which keep 00607 and "None" as they are written.
    if is_table(source):
        rows: Any = read_table(source, [], wanted, as_written=True)
    elif suffixes(source) & {".json", ".jsonl", ".ndjson"} and not source.is_dir():
        rows = content if isinstance(content := read_json(source), list) else [content]
    else:
        rows = _load_dataset(source, split, settings, wanted)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{source} must hold one or more rows, each an object.")
    written = list(dict.fromkeys(name for row in rows for name in row))
    found = {setting: column for setting, name in named.items() if (column := find_column(written, name))}
    if columns.video is None and (video := find_column(written, *VIDEO_COLUMNS)):
        found["video"] = video
    if columns.dialog == "video" and "video" in found:
        found.setdefault("dialog", found["video"])
    if not (columns.messages or "question" in found) and (messages := find_column(written, *MESSAGE_COLUMNS)):
        found["messages"] = messages
    unneeded = ["question", "answer"] if columns.messages or "messages" in found else ["answer"] * (split == "test")
    lacking = {setting: name for setting, name in named.items() if setting not in (*found, *unneeded)}
    advice = f" Name yours with {' and '.join(f'dataset.columns.{setting}' for setting in lacking)}."
    check_columns(source, written, [*lacking.values()], advice)
    return columns.model_copy(update=found), rows


def _load_dataset(source: Path, split: Split, settings: DatasetSettings, wanted: list[str]) -> list[Row]:
    """The rows of a Parquet file or a Hugging Face dataset, with None in the columns that are not wanted."""
    refuse_lfs_pointer(source)
    datasets = import_extra("datasets", "datasets", f"Reading {source}")
    try:
        if ".parquet" in suffixes(source):
            table = datasets.Dataset.from_parquet(str(source))
        elif (source / "dataset_dict.json").exists() or (source / "state.json").exists():
            table = datasets.load_from_disk(str(source))
        else:
            table = datasets.load_dataset(str(source), settings.subset)
    except Exception as error:  # the library has errors of its own for each source
        raise UserError(f"Cannot read the dataset {source}: {first_line(error)}") from error
    if isinstance(table, dict):
        name = settings.splits.get(split, split)
        if name not in table:
            raise UserError(f"{source} has no split {name}. It has {', '.join(table)}; see dataset.splits.")
        table = table[name]
    names = table.column_names
    used = [name for name in names if find_column(wanted, name)]
    # Arrow's own rows, so that a column of videos gives their paths and is not decoded.
    return [dict.fromkeys(names) | row for row in table.select_columns(used).with_format("arrow")[:].to_pylist()]


def _cell(row: Row, column: str | None, place: str) -> str:
    return as_text(row.get(column), f"{place}: {column}").strip() if column else ""


def _dialog(row: Row, columns: ColumnSettings, split: Split, place: str) -> tuple[str, Dialog]:
    """The row's video as it is written, and its dialog."""
    videos = [row.get(columns.video)] if columns.video else []
    caption = _cell(row, columns.caption, place)
    if columns.messages:
        system, turns, shown = _conversation(_as_list(row.get(columns.messages), place), place)
        dialog = Dialog("", tuple(turns), caption or system, first_asked=len(turns) - 1 if split == "test" else 0)
        videos = videos or (shown if columns.video is None else [])
    else:
        rounds = _as_list(row.get(columns.history), place) if columns.history else []
        answer = _cell(row, columns.answer, place) or (None if split == "test" else "")
        turns = [*(_round(entry, place) for entry in rounds), Turn(_cell(row, columns.question, place), answer)]
        dialog = Dialog("", tuple(turns), caption, first_asked=len(rounds))
    return _video(videos, f"{place}: {columns.video or 'the video'}") if videos else "", dialog


def _video(value: Any, place: str) -> str:
    """A video's name or path, also from a list of one, or from a Hugging Face dataset's `Video`."""
    if isinstance(value, str) and value.startswith('["'):
        value = _as_list(value, place)
    if isinstance(value, list):
        if len(value) > 1:
            raise UserError(f"{place} names {len(value)} videos, and a dialog is about one.")
        return _video(value[0] if value else None, place)
    if text := as_text(value.get("path") if isinstance(value, dict) else value, place).strip():
        return text
    raise UserError(f'{place} is empty. If the table has no videos, set dataset.columns.video="".')


def _joined(earlier: Dialog | None, row: Dialog, place: str) -> Dialog:
    """A dialog that goes on with one more row."""
    if earlier is None:
        return row
    if names_a_video(row.video) and video_key(row.video) != video_key(earlier.video):
        raise UserError(f"{place} is about {row.video}, but its dialog began about {earlier.video}.")
    return replace(earlier, turns=earlier.turns + row.turns[row.first_asked :], caption=earlier.caption or row.caption)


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


def _conversation(messages: list[Any], place: str) -> tuple[str, list[Turn], list[Any]]:
    """The system message, which stands in for a caption, the turns, and the videos among typed parts."""
    system = ""
    videos: list[Any] = []
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        fields, here = message if isinstance(message, dict) else {}, f"{place}, message {number}"
        role = ROLES.get(str(fields.get("role") or fields.get("from")).lower())
        content = _first_of(fields, "content", "value")
        if isinstance(content, list):
            parts = [part if isinstance(part, dict) else {"text": part} for part in content]
            videos += filter(
                None, (_first_of(p, "video", "path", "url", "value") for p in parts if p.get("type") == "video")
            )
            texts = (_first_of(part, "text", "value") for part in parts if part.get("type") in ("text", None))
            content = " ".join(as_text(text, here) for text in texts)
        content = as_text(content, here)
        content = (MEDIA_MARKERS.sub("", content) if role == "user" else content).strip()
        awaits_answer = bool(turns) and turns[-1].answer is None
        if role == "system" and number == 1:
            system = content
        elif role == "user" and not awaits_answer:
            turns.append(Turn(content))
        elif role == "assistant" and awaits_answer:
            turns[-1] = turns[-1]._replace(answer=content)
        else:
            raise UserError(f"{here}: after an optional system message, user and assistant must alternate.")
    if not turns:
        raise UserError(f"{place} has no user message.")
    return system, turns, videos


def _first_of(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
