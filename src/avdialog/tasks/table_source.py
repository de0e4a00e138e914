"""Opening a table, and finding its columns: CSV, a spreadsheet, JSON, Parquet, or a Hugging Face dataset."""

from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import ColumnSettings, DatasetSettings, Split
from avdialog.errors import UserError, first_line, import_extra
from avdialog.files.columns import check_columns, find_column
from avdialog.files.tables import is_table, read_table, suffixes
from avdialog.files.text import read_json, refuse_lfs_pointer
from avdialog.tasks.table_cells import BLANK_SPELLINGS, without_nan
from avdialog.tasks.table_options import COLUMN_SERIES, LIST_COLUMNS, find_option_columns

# The columns that are taken where the settings name none, in the order that they are tried.
VIDEO_COLUMNS = [
    *("video", "videos", "video_id", "video_name", "video_path", "video_file", "videoid", "vid", "vid_name"),
    *("clip", "clip_id", "clip_name", "youtube_id", "image_id", "file_name", "filename"),
]
PICTURE_COLUMNS = ["image", "images", "image_path", "image_name", "image_file", "img", "picture", "photo"]
MESSAGE_COLUMNS = ["messages", "conversations"]
QUESTION_COLUMNS = ["question_text", "text"]
ANSWER_COLUMNS = ["correct_answer", "label"]
ID_COLUMNS = ["question_id", "qid", "id", "uid", "index", "idx"]
TYPE_COLUMNS = ["question_type", "task_type", "type", "task", "category"]

REJECTED = "rejected"  # is read only when it is named

# The columns that give a stretch of the video.
_STRETCH_NAMES = "{} {}_time {}time {}_s {}_sec {}_second {}_seconds {}_frame {}_timestamp video_{} clip_{} time_{}"
START_COLUMNS = [*_STRETCH_NAMES.replace("{}", "start").split(), "begin", "begin_time"]
END_COLUMNS = [*_STRETCH_NAMES.replace("{}", "end").split(), "stop", "stop_time"]

_USUAL_COLUMNS = [*VIDEO_COLUMNS, *PICTURE_COLUMNS, *MESSAGE_COLUMNS, *START_COLUMNS, *END_COLUMNS]
_USUAL_COLUMNS += [*QUESTION_COLUMNS, *ANSWER_COLUMNS, *LIST_COLUMNS]
# These are no sign of a header, as a row may well hold "A" and "B".
_SHORT_COLUMNS = [*ID_COLUMNS, *TYPE_COLUMNS, *(name for series in COLUMN_SERIES for name in series)]

Row = dict[str, Any]


class Table(NamedTuple):
    """A table's rows, and the columns to read as they are spelled there."""

    rows: list[Row]
    columns: ColumnSettings
    picture_column: str | None  # for rows that have a picture instead of a video
    option_columns: list[str]  # one that lists a question's options, or one for each
    stretch_columns: list[str]  # such as `start` and `end`
    is_text: bool  # whether every cell is text, as in CSV, so that a list has to be spelled out


def open_table(source: Path, split: Split, settings: DatasetSettings, needs_questions: bool = True) -> Table:
    """Scoring alone needs no questions, as answers can go by id."""
    wanted = [*_named_columns(settings.columns).values(), *_named_options(settings.columns), *_USUAL_COLUMNS, REJECTED]
    # Text files go through our own readers, which keep 00607 and "None" as they are written.
    if is_table(source):
        rows = _read_text_table(source, wanted)
    elif suffixes(source) & {".json", ".jsonl", ".ndjson"} and not source.is_dir():
        rows = _read_json_table(source)
    else:
        rows = _load_dataset(source, split, settings, wanted + _SHORT_COLUMNS)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{source} must hold one or more rows, each an object.")

    header = _header_of(rows)
    picture_column = None
    if settings.columns.video != "":
        picture_column = find_column(header, *PICTURE_COLUMNS)
    columns = _find_columns(source, header, settings.columns, picture_column, split, needs_questions)
    option_columns = _find_options(source, header, settings.columns, columns)
    stretch_columns = [find_column(header, *START_COLUMNS), find_column(header, *END_COLUMNS)]
    stretches = [name for name in stretch_columns if name and name not in (columns.span_start, columns.span_end)]
    return Table(rows, columns, picture_column, option_columns, stretches, is_table(source))


def _named_columns(columns: ColumnSettings) -> dict[str, str]:
    """The settings that name one column each."""
    return {setting: name for setting, name in columns if name and setting != "options"}


def _named_options(columns: ColumnSettings) -> list[str]:
    if not columns.options:
        return []
    return [columns.options] if isinstance(columns.options, str) else list(columns.options)


def _find_options(source: Path, header: list[str], named: ColumnSettings, found: ColumnSettings) -> list[str]:
    if named.options is None:
        taken = _named_columns(found).values()  # columns Q and A may be a question and its answer
        return find_option_columns([name for name in header if name not in taken])
    names = _named_options(named)
    check_columns(source, header, names, " Name yours with dataset.columns.options.")
    return [find_column(header, name) or name for name in names]


def _header_of(rows: list[Row]) -> list[str]:
    """The columns of any row, as rows of JSON need not all have the same."""
    header: Row = {}
    for row in rows:
        header.update(row)
    return list(header)


def _find_columns(
    source: Path,
    header: list[str],
    named: ColumnSettings,
    picture_column: str | None,
    split: Split,
    needs_questions: bool,
) -> ColumnSettings:
    """The settings with each column as the header spells it. Those left open are found by their usual names."""
    found = {setting: find_column(header, name) for setting, name in _named_columns(named).items()}
    if named.video is None:
        found["video"] = find_column(header, *VIDEO_COLUMNS) or picture_column
    if named.dialog == "video" and not found["dialog"]:
        found["dialog"] = found.get("video")
    if not named.messages and not found.get("question"):
        found["messages"] = find_column(header, *MESSAGE_COLUMNS)
    others = [name for name in header if name not in found.values()]
    usual = {"id": ID_COLUMNS, "type": TYPE_COLUMNS}
    if not found.get("messages"):
        usual |= {"question": QUESTION_COLUMNS, "answer": ANSWER_COLUMNS}
    for setting, names in usual.items():
        is_default = getattr(named, setting) == ColumnSettings.model_fields[setting].default
        if is_default and not found.get(setting):
            found[setting] = find_column(others, *names)

    optional = []
    if named.messages or found.get("messages"):
        optional = ["question", "answer"]
    elif split == "test":
        optional = ["answer"]
    if split == "test":  # only training reads these
        optional += ["rejected", "span", "span_start", "span_end"]
    if not needs_questions:
        optional.append("question")
    lacking = {
        setting: name
        for setting, name in _named_columns(named).items()
        if not found[setting] and setting not in optional
    }
    settings_to_give = " and ".join(f"dataset.columns.{setting}" for setting in lacking)
    check_columns(source, header, list(lacking.values()), f" Name yours with {settings_to_give}.")
    return named.model_copy(update={setting: column for setting, column in found.items() if column})


def _read_text_table(source: Path, wanted: list[str]) -> list[Row]:
    rows: list[Any] = read_table(source, [], wanted, as_written=True)
    for row in rows:
        for column, cell in row.items():
            if cell in BLANK_SPELLINGS:
                row[column] = ""
    return rows


def _read_json_table(source: Path) -> list[Row]:
    content = read_json(source)
    if isinstance(content, dict) and _is_whole_frame(content):
        raise UserError(f'{source} must hold a list of rows. From pandas, write it with to_json(orient="records").')
    rows = content if isinstance(content, list) else [content]
    try:
        return [without_nan(row) for row in rows]
    except RecursionError:
        raise UserError(f"{source}: the JSON is nested too deeply.") from None


def _is_whole_frame(content: dict[str, Any]) -> bool:
    """Whether an object is not one row, but a data frame in one of pandas' other layouts."""
    if not content:
        return False
    by_column_or_index = all(isinstance(value, dict) for value in content.values())
    return by_column_or_index or content.keys() <= {"columns", "index", "schema", "data"}


def _load_dataset(source: Path, split: Split, settings: DatasetSettings, wanted: list[str]) -> list[Row]:
    """The rows of a Parquet file or a Hugging Face dataset, with None in the columns that are not wanted."""
    refuse_lfs_pointer(source)
    datasets = import_extra("datasets", "datasets", f"Reading {source}")
    try:
        if ".parquet" in suffixes(source):
            dataset = datasets.Dataset.from_parquet(str(source))
        elif (source / "dataset_dict.json").exists() or (source / "state.json").exists():
            dataset = datasets.load_from_disk(str(source))
        else:
            dataset = datasets.load_dataset(str(source), settings.subset)
    except Exception as error:  # the library has errors of its own for each source
        raise UserError(f"Cannot read the dataset {source}: {first_line(error)}") from error
    if isinstance(dataset, dict):
        name = settings.splits.get(split, split)
        if name not in dataset:
            raise UserError(f"{source} has no split {name}. It has {', '.join(dataset)}; see dataset.splits.")
        dataset = dataset[name]

    blank_row = dict.fromkeys(dataset.column_names)
    used = [name for name in dataset.column_names if find_column(wanted, name)]
    rows = []
    # In Arrow's format, a column of videos gives their paths and is not decoded.
    for batch in dataset.select_columns(used).with_format("arrow").iter(batch_size=64):
        for row in batch.to_pylist():
            rows.append(blank_row | without_nan(row))
    return rows
