"""Reading CSV files and spreadsheets."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.columns import TITLE_LINES, check_columns, find_column, header_index, respell
from avdialog.files.text import read_text

__all__ = ["check_columns", "find_column", "is_table", "read_table", "suffixes"]

CSV_SUFFIXES = {".csv", ".tsv"}
SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
SEPARATORS = "\t;|,"  # a comma comes last, as it may also be part of a column's name
HEADER_CHARACTERS = 10_000  # the header is looked for in so much of each line

# A cell of a TSV file that starts with a quotation mark, but is not a quoted cell.
STRAY_QUOTE_IN_TSV = re.compile(
    r"""
    (?:^|\t) "(?=[^"])            # the cell's first character
    (?:[^"\t]|"")*+               # its text, up to a single quotation mark or a tab
    (?: "[^"\t\n] | \t | \Z )     # the cell goes on after the closing mark, or there is none
    """,
    re.MULTILINE | re.VERBOSE,
)

NumberedRow = tuple[int, list[str]]  # a row's number in the file, counted from 1, and its cells


def suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def is_table(path: Path) -> bool:
    return bool(suffixes(path) & (CSV_SUFFIXES | SPREADSHEET_SUFFIXES)) and not path.is_dir()


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), as_written: bool = False
) -> list[dict[str, str]]:
    """The rows of a CSV file or a spreadsheet, each as a dict from its columns' names to text.

    The header is the line that names most of the required and optional columns, in any case and spacing. The keys
    are spelled as in those arguments, or with `as_written` as in the file.
    """
    wanted = [*required, *optional]
    read = _spreadsheet_rows if suffixes(path) & SPREADSHEET_SUFFIXES else _csv_rows
    lines = read(path, wanted)
    _, written = next(lines, (0, []))
    written = [name.strip() for name in written]
    check_columns(path, written, required)
    header = respell(written, wanted)
    _check_unique(path, header)
    keys = written if as_written else header

    fewest_cells = _length_without_blank_end(header)
    rows = []
    for line, cells in lines:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == written:  # files that were joined repeat their header
            continue
        if len(cells) < fewest_cells or any(cells[len(header) :]):
            raise UserError(f"{path}, line {line}: {len(cells)} fields under {len(header)} columns.")
        rows.append(dict(zip(keys, cells, strict=False)))
    return rows


def _check_unique(path: Path, header: list[str]) -> None:
    for name in header:
        if name and header.count(name) > 1:
            raise UserError(f"{path} has two columns named {name}.")


def _length_without_blank_end(cells: list[str]) -> int:
    length = len(cells)
    while length > 0 and not cells[length - 1]:
        length -= 1
    return length


def _csv_rows(path: Path, wanted: Sequence[str]) -> Iterator[NumberedRow]:
    """Each row from the header on."""
    lines = read_text(path).split("\n")
    # The separator is told from the header, so the header is found by splitting at any of them.
    first_rows = [re.split(f'[{SEPARATORS}"]', line[:HEADER_CHARACTERS]) for line in lines[:TITLE_LINES]]
    start = header_index(first_rows, wanted)
    separator = _separator(lines[start])
    body = "\n".join(lines[start:])

    # A file with tabs is often written with no quoting at all, so that a cell can start with a quotation mark.
    is_unquoted = separator == "\t" and STRAY_QUOTE_IN_TSV.search(body)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    try:
        for cells in reader:
            if _swallows_rows(cells, separator):
                raise csv.Error("a quotation mark that is left open runs on over other rows")
            yield start + reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}.") from error


def _separator(header: str) -> str:
    """The character between the header's names; a comma if it has only one."""
    sample = header[:HEADER_CHARACTERS].replace('"', "").replace("'", "")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    return sniffer.sniff(sample + ",", SEPARATORS).delimiter


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell of several lines goes on with what looks like a row: an id like this row's, and separators."""
    for column, cell in enumerate(cells[1:], 1):
        for line in cell.split("\n")[1:]:
            first_field = line.partition(separator)[0]
            if line.count(separator) >= column and _are_similar_ids(cells[0], first_field):
                return True
    return False


def _are_similar_ids(first: str, second: str) -> bool:
    """Whether both have digits, and letters and digits in the same order, as `clip_7` and `video_12` do."""

    def pattern(text: str) -> str:
        letters_as_a = re.sub(r"[^\W\d]+", "a", text)
        return re.sub(r"\d+", "0", letters_as_a)

    return "0" in pattern(first) and pattern(first) == pattern(second)


def _spreadsheet_rows(path: Path, wanted: Sequence[str]) -> Iterator[NumberedRow]:
    """Each row from the header on, of the sheet that holds the table."""
    from avdialog.files.sheets import table_rows  # its libraries are slow to import

    return table_rows(path, wanted)
