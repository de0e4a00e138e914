"""Opening a table, and finding its columns and options."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import ColumnSettings, DatasetSettings, Split
from avdialog.dialog.turns import Options
from avdialog.errors import UserError, first_line, import_extra
from avdialog.files.tables import check_columns, find_column, is_table, read_table, suffixes
from avdialog.files.text import as_text, read_json, refuse_lfs_pointer
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import LETTERS, parse_choice
from avdialog.tasks.table_cells import BLANK_SPELLINGS, parse_container, without_nan
from avdialog.tasks.table_columns import (
    ANSWER_COLUMNS,
    DURATION_COLUMNS,
    ID_COLUMNS,
    KEY_COLUMNS,
    LETTER_COLUMNS,
    MESSAGE_COLUMNS,
    NESTING_COLUMNS,
    PICTURE_COLUMNS,
    QUESTION_COLUMNS,
    REJECTED,
    SOUND_COLUMNS,
    TYPE_COLUMNS,
    VIDEO_COLUMNS,
)
from avdialog.tasks.table_nesting import nested_rows
from avdialog.tasks.times import TimeReader

# A table's multiple-choice questions: finding their options, and which of them the answer's column means.

LIST_COLUMNS = ["options", "choices", "choice", "candidates", "multi_choice", "option", "answer_choices"]
# A column for each option: A, B, …, or a0, a1, …, or option_1, option_2, …
_PREFIXES = ("option", "option_", "choice", "choice_")
_NUMBERS = [str(number) for number in range(len(LETTERS) + 1)]
COLUMN_SERIES = [[prefix + letter for letter in LETTERS] for prefix in ("", *_PREFIXES)]
COLUMN_SERIES += [[prefix + number for number in _NUMBERS] for prefix in ("a", *_PREFIXES)]
COLUMN_SERIES += [[prefix + number for number in _NUMBERS[1:]] for prefix in _PREFIXES]  # a1, a2 may be answers

_LETTER_IN_FRONT = r"(?:\({0}\)\s*|{0}[.):]\s+|{0}[.)](?=\S))"
_ANY_LETTER_IN_FRONT = re.compile(_LETTER_IN_FRONT.format("[A-Z]"))
# Such as `Option B`, `answer_2`, `(3)` or `A, C`.
_POINTER = re.compile(r"(?i:option|choice|answer|a)?[ _]?\(?(?:\d{1,2}|[A-Z](?:[ ,;/]*[A-Z]){0,3}|[a-z])[.)]?")

NO_OPTIONS = 'If the table has no options, set dataset.columns.options="" (--column options=).'


def find_option_columns(header: Sequence[str]) -> list[str]:
    """The one column that lists a question's options, or a column for each, or none."""
    listing = find_column(header, *LIST_COLUMNS)
    if listing:
        return [listing]
    for series in COLUMN_SERIES:
        found = []
        for name in series:
            column = find_column(header, name)
            if not column:
                break
            found.append(column)
        if len(found) > 1:
            return found
    return []


def read_options(cells: list[Any], place: str) -> Options:
    """A row's options without their letters, from its cells in the columns of options."""
    values = _listed(cells[0], place) if len(cells) == 1 else cells
    options = [as_text(value, place).strip() for value in values]
    while options and not options[-1]:  # a question may have fewer than the others
        options.pop()
    if "" in options or len(options) == 1 or len(options) > len(LETTERS):
        raise UserError(
            f'{place} must hold 2 to {len(LETTERS)} options, none of them blank: as a list, or as "A. … B. …". '
            + NO_OPTIONS
        )
    letters = [
        re.match(_LETTER_IN_FRONT.format(letter), option, re.IGNORECASE)
        for letter, option in zip(LETTERS, options, strict=False)
    ]
    if not all(letters):
        return tuple(options)
    return tuple(option[letter.end() :] for letter, option in zip(letters, options, strict=True) if letter)


def has_letters_out_of_order(cells: list[Any], options: Options) -> bool:
    """Whether options have letters of their own, but not A, B, C in turn, so that `B` may mean two of them."""
    cell = parse_container(cells[0]) if isinstance(cells[0], str) else cells[0]
    if isinstance(cell, dict) and all(is_letter(str(key).upper()) for key in cell):
        return "".join(sorted(key.upper() for key in cell)) != LETTERS[: len(cell)]
    letters = {option.lstrip("(")[0] for option in options if _ANY_LETTER_IN_FRONT.match(option)}
    return len(letters) == len(options) and {"A", "B"} <= letters


def _listed(cell: Any, place: str) -> list[Any]:
    """The entries of a list or of {"A": …}, which may be spelled out, or of a text such as "A. rain B. wind"."""
    if isinstance(cell, str):
        parsed = parse_container(cell)
        cell = _split_at_letters(cell) if parsed is None else parsed
    if isinstance(cell, dict):
        # Parquet gives every row the keys of all, with None where it has fewer.
        return [cell[key] for key in sorted(cell, key=lambda key: (len(str(key)), str(key)))]
    if cell is not None and not isinstance(cell, list):
        raise UserError(f"{place} must be a list. {NO_OPTIONS}")
    return cell or []


def _split_at_letters(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) != 1:
        return lines
    pieces = []
    rest = lines[0]
    for letter in LETTERS[1:]:
        match = re.search(rf"[,;]?\s(?={_LETTER_IN_FRONT.format(letter)})", rest)
        if not match:
            break
        pieces.append(rest[: match.start()])
        rest = rest[match.end() :]
    return [*pieces, rest]


def _by_text(answer: str, options: Options) -> int | None:
    if answer in options:
        return options.index(answer)
    folded = [_folded(option) for option in options]
    return folded.index(_folded(answer)) if _folded(answer) in folded else None


def _folded(text: str) -> str:
    """In any case, and 8.0 as 8, which a data frame makes of a column with a blank."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text.casefold())


def is_letter(answer: str) -> bool:
    return len(answer) == 1 and answer in LETTERS


def could_name_an_option(answer: str, options: Options) -> bool:
    return is_letter(answer) or any(read(answer, options) is not None for read in STYLES.values())


def points_at_an_option(answer: str, options: Options) -> bool:
    """Whether an answer seems meant as one of the options, even if in no style that can be read."""
    is_nearly_one = any(is_exact_match(answer, option) for option in options)
    return is_nearly_one or could_name_an_option(answer, options) or bool(_POINTER.fullmatch(answer))


def _by_letter(answer: str, options: Options) -> int | None:
    """A letter, which its option's text may follow."""
    has_letter = re.match(r"\(?[A-Za-z]([.):]|$)", answer)
    return parse_choice(answer, options) if has_letter else None


def _by_number(first: int) -> Callable[[str, Options], int | None]:
    def read(answer: str, options: Options) -> int | None:
        match = re.fullmatch(r"(\d{1,2})(\.0+)?", answer)  # a data frame with a blank writes 2.0
        if match and 0 <= int(match[1]) - first < len(options):
            return int(match[1]) - first
        return None

    return read


STYLES = {"text": _by_text, "letter": _by_letter, "from_0": _by_number(0), "from_1": _by_number(1)}


# Opening a table, and finding its columns: CSV, a spreadsheet, JSON, Parquet, or a Hugging Face dataset.

_USUAL_COLUMNS = [*VIDEO_COLUMNS, *PICTURE_COLUMNS, *MESSAGE_COLUMNS]
_USUAL_COLUMNS += [*QUESTION_COLUMNS, *ANSWER_COLUMNS, *LIST_COLUMNS]
# These are no sign of a header, as a row may well hold "A" and "B".
_SHORT_COLUMNS = [*ID_COLUMNS, *TYPE_COLUMNS, *(name for series in COLUMN_SERIES for name in series)]
_SHORT_COLUMNS += [*KEY_COLUMNS, *LETTER_COLUMNS, *SOUND_COLUMNS, *DURATION_COLUMNS, *NESTING_COLUMNS]

Cells = dict[str, Any]


class SourceTable(NamedTuple):
    """A table's rows, and the columns to read as they are spelled there."""

    rows: list[Cells]
    columns: ColumnSettings
    picture_column: str | None  # for rows that have a picture instead of a video
    option_columns: list[str]  # one that lists a question's options, or one for each
    is_text: bool  # whether every cell is text, as in CSV, so that a list has to be spelled out
    marks: Sequence[str] = ()  # what the signature must say of these rows, such as that some were left out


def open_table(source: Path, split: Split, settings: DatasetSettings, needs_questions: bool = True) -> SourceTable:
    """Scoring alone needs no questions, as answers can go by id."""
    wanted = [*_named_columns(settings.columns).values(), *_named_options(settings.columns), *_USUAL_COLUMNS, REJECTED]
    times = TimeReader(settings.columns)
    # Text files go through our own readers, which keep 00607 and "None" as they are written.
    if is_table(source):
        rows = _read_text_table(source, wanted, times)
    elif suffixes(source) & {".json", ".jsonl", ".ndjson"} and not source.is_dir():
        rows = _read_json_table(source, settings.columns)
    else:
        rows = _load_dataset(source, split, settings, wanted + _SHORT_COLUMNS, times)
        rows = nested_rows(rows, settings.columns) or rows
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{source} must hold one or more rows, each an object.")

    header = _header_of(rows)
    picture_column = None
    if settings.columns.video != "":
        picture_column = find_column(header, *PICTURE_COLUMNS)
    columns = _find_columns(source, header, settings.columns, picture_column, split, needs_questions)
    option_columns = _find_options(source, header, settings.columns, columns)
    return SourceTable(rows, columns, picture_column, option_columns, is_table(source))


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


def _header_of(rows: list[Cells]) -> list[str]:
    """The columns of any row, as rows of JSON need not all have the same."""
    header: Cells = {}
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


def _read_text_table(source: Path, wanted: list[str], times: TimeReader) -> list[Cells]:
    rows: list[Any] = read_table(source, [], wanted, as_written=True, kind_of_time=times.is_read)
    for row in rows:
        for column, cell in row.items():
            if cell in BLANK_SPELLINGS:
                row[column] = ""
    return rows


def _read_json_table(source: Path, columns: ColumnSettings) -> list[Cells]:
    content = read_json(source)
    content = nested_rows(content, columns) or content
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


def _load_dataset(
    source: Path, split: Split, settings: DatasetSettings, wanted: list[str], times: TimeReader
) -> list[Cells]:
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
    used = [name for name in dataset.column_names if find_column(wanted, name) or times.kind_of(name)]
    rows = []
    # In Arrow's format, a column of videos gives their paths and is not decoded.
    for batch in dataset.select_columns(used).with_format("arrow").iter(batch_size=64):
        for row in batch.to_pylist():
            rows.append(blank_row | without_nan(row))
    return rows
