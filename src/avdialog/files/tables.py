"""Reading CSV files and spreadsheets."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from avdialog.errors import UserError, some_of
from avdialog.files.text import read_bytes, read_text

CSV_SUFFIXES = {".csv", ".tsv"}
SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
SEPARATORS = "\t;|,"  # a comma comes last, as it may also be part of a column's name
TITLE_LINES = 20  # the header may come after so many


def suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def is_table(path: Path) -> bool:
    return bool(suffixes(path) & (CSV_SUFFIXES | SPREADSHEET_SUFFIXES)) and not path.is_dir()


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), as_written: bool = False
) -> list[dict[str, str]]:
    """The rows under the line that names most of the columns. Those are found in any case, and spelled as asked."""
    wanted = [*required, *optional]
    read = _spreadsheet_rows if suffixes(path) & SPREADSHEET_SUFFIXES else _csv_rows
    numbered = ((line, [cell.strip() for cell in cells]) for line, cells in read(path, wanted))
    _, written = next(numbered, (0, []))
    header = _respell(written, wanted)
    check_columns(path, written, required)
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has two columns named {repeated.pop()}.")
    named = max((index for index, name in enumerate(header, 1) if name), default=0)
    rows = []
    for line, cells in numbered:
        if any(cells) and cells != written:
            if len(cells) < named or any(cells[len(header) :]):
                raise UserError(f"{path}, line {line}: {len(cells)} fields under {len(header)} columns.")
            rows.append(dict(zip(written if as_written else header, cells, strict=False)))
    return rows


def _respell(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The columns' names, with each that differs from a wanted one only in case or spacing spelled as that one."""
    spellings = {_column_key(name): name for name in reversed(wanted) if name not in names}
    return [name if name in wanted else spellings.get(_column_key(name), name) for name in names]


def find_column(names: Sequence[str], *wanted: str) -> str | None:
    """The first of the wanted columns that is there, in any case and spacing, as it is spelled among the names."""
    spellings = {_column_key(name): name for name in reversed(names)}
    return next(filter(None, (name if name in names else spellings.get(_column_key(name)) for name in wanted)), None)


def check_columns(path: Path, names: Sequence[str], required: Sequence[str], advice: str = "") -> None:
    if lacking := [name for name in required if not find_column(names, name)]:
        raise UserError(f"{path} has no column {', '.join(lacking)}. Its columns are: {some_of(names, 30)}.{advice}")


def _column_key(name: str) -> str:
    return "_".join(name.casefold().split())


def _header_index(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """The first of the rows with the most wanted names, or else with the most cells."""
    keys = set(map(_column_key, wanted))
    found = [len(keys & set(map(_column_key, row))) for row in rows]
    ranks = found if any(found) else [sum(map(bool, row)) for row in rows]
    return ranks.index(max(ranks))


def _csv_rows(path: Path, wanted: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row from the header on, with its line number."""
    lines = read_text(path).split("\n")
    start = _header_index([re.split(f'[{SEPARATORS}"]', line[:10_000]) for line in lines[:TITLE_LINES]], wanted)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    separator = sniffer.sniff(lines[start][:10_000].replace('"', "").replace("'", "") + ",", SEPARATORS).delimiter
    body = "\n".join(lines[start:])
    # A file with tabs is often written with no quoting at all, so that a cell can start with a quotation mark.
    unquoted = separator == "\t" and re.search(r'(?m)(?:^|\t)"(?=[^"])(?:(?:[^"\t]|"")*+(?:"[^"\t\n]|\t|\Z))', body)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    try:
        for cells in reader:
            if _swallows_rows(cells, separator):
                raise csv.Error("a quotation mark that is left open runs on over other rows")
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}.") from error


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell of several lines goes on with what looks like a row: an id like this one's, and separators."""

    def shape(text: str) -> str:
        return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text))

    later = [(index, line) for index, cell in enumerate(cells) if "\n" in cell for line in cell.split("\n")[1:]]
    return any(
        line.count(separator) >= index > 0 and "0" in shape(cells[0]) == shape(line.partition(separator)[0])
        for index, line in later
    )


def _spreadsheet_rows(path: Path, wanted: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row from the header on, with its number, of the one sheet that has wanted columns."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"{path} is damaged, or is not a spreadsheet: {error}.") from error
    tables = {}
    for name, sheet in sheets.items():
        rows = [[str(int(c) if isinstance(c, float) and c.is_integer() else c) for c in row] for row in sheet]
        if rows:
            start = _header_index(rows[:TITLE_LINES], wanted)
            tables[name] = list(enumerate(rows, 1))[start:]
    found = {name: len(set(_respell(rows[0][1], wanted)) & set(wanted)) for name, rows in tables.items()}
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        raise UserError(f"{path} has these columns on several sheets: {some_of(best)}. Give each its own file.")
    return iter(tables[best[0]] if best else [])
