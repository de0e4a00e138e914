"""Reading CSV files and spreadsheets, and finding their columns."""

import csv
import io
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.files.text import read_text
from avdialog.files.workbooks import BLANK, Merge, Sheet, SheetCell, cell_name, read_workbook

log = logging.getLogger(__name__)

# Finding a table's header, and its columns by their names in any case and spacing.

TITLE_LINES = 20  # the header is looked for in the first so many lines


def header_index(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """The index of the first row with the most wanted names. If no row has any, the filled cells count."""
    wanted_keys = {_column_key(name) for name in wanted}
    counts = []
    for row in rows:
        keys = {_column_key(cell) for cell in row}
        counts.append(len(keys & wanted_keys))
    if not any(counts):
        counts = [len(row) - row.count("") for row in rows]
    return counts.index(max(counts))


def find_column(names: Sequence[str], *wanted: str) -> str | None:
    """The first of the wanted columns that is there, in any case and spacing, as it is spelled among the names."""
    for candidate in wanted:
        if candidate and candidate in names:
            return candidate
        for name in names:
            if name and _column_key(name) == _column_key(candidate):
                return name
    return None


def check_columns(path: Path, names: Sequence[str], required: Sequence[str], advice: str = "") -> None:
    """Raise if a required column is not among the names. `advice` ends the message."""
    missing = [name for name in required if not find_column(names, name)]
    if missing:
        raise UserError(f"{path} has no column {', '.join(missing)}. Its columns are: {some_of(names, 30)}.{advice}")


def _column_key(name: str) -> str:
    """What all spellings of a column's name share: `Video ID` gives `video_id`."""
    return "_".join(name.casefold().split())


def respell(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The columns' names, with each that differs from a wanted one only in case or spacing spelled as that one."""
    not_yet_found = [name for name in wanted if name not in names]
    respelled = []
    for name in names:
        if name in wanted:
            respelled.append(name)
        else:
            respelled.append(find_column(not_yet_found, name) or name)
    return respelled


# Reading the files.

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
KindOfTime = Callable[[str], str | None]  # gives `time`, `start` or `end` for a column of times in a video


def suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def is_table(path: Path) -> bool:
    return bool(suffixes(path) & (CSV_SUFFIXES | SPREADSHEET_SUFFIXES)) and not path.is_dir()


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    as_written: bool = False,
    kind_of_time: KindOfTime = lambda _: None,
) -> list[dict[str, str]]:
    """The rows of a CSV file or a spreadsheet, each as a dict from its columns' names to text.

    The header is the line that names most of the required and optional columns, in any case and spacing. The keys
    are spelled as in those arguments, or with `as_written` as in the file.
    """
    wanted = [*required, *optional]
    is_spreadsheet = suffixes(path) & SPREADSHEET_SUFFIXES
    lines = _spreadsheet_rows(path, wanted, kind_of_time) if is_spreadsheet else _csv_rows(path, wanted)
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


def _spreadsheet_rows(path: Path, wanted: Sequence[str], kind_of_time: KindOfTime) -> Iterator[NumberedRow]:
    """Each row from the header on, of the sheet that has most of the wanted columns."""
    tables = []
    for sheet in read_workbook(path):
        if any(cell.text.strip() for cell in sheet.cells.values()):
            tables.append(SheetTable(sheet, wanted, kind_of_time))
    if not tables:
        return iter([])
    return _choose_table(path, tables).rows(path)


class SheetTable:
    """A sheet that is not blank, seen as a header and rows."""

    def __init__(self, sheet: Sheet, wanted: Sequence[str], kind_of_time: KindOfTime) -> None:
        self.name = sheet.name
        self.cells: dict[int, dict[int, SheetCell]] = defaultdict(dict)  # by row, then by column
        self.continued: dict[int, dict[int, int]] = defaultdict(dict)  # the first row of each cell merged from above
        for (row, column), cell in sheet.cells.items():
            if cell.text.strip():
                self.cells[row][column] = cell
        self.width = 1 + max(max(cells) for cells in self.cells.values())
        for merge in sheet.merges:
            self._spread(merge)

        self.row_indices = sorted(self.cells)
        first_rows = [self._texts(row) for row in self.row_indices[:TITLE_LINES]]
        self.header_row = self.row_indices[header_index(first_rows, wanted)]
        self.header = self._texts(self.header_row)
        names = dict(enumerate(self.header))
        self.time_columns = {column: kind for column, name in names.items() if (kind := kind_of_time(name.strip()))}
        self.wanted_columns = [at for at, name in names.items() if find_column(wanted, name) or at in self.time_columns]
        self.has_rows = self.row_indices[-1] > self.header_row

    def rows(self, path: Path) -> Iterator[NumberedRow]:
        """The header and the rows. A cell with a problem is refused only in a wanted column."""
        self._read_times(path)
        yield self.header_row + 1, self.header
        for row in self.row_indices:
            if row <= self.header_row or self._repeats_row_above(row):
                continue
            for column in self.wanted_columns:
                problem = self._problem(row, column)
                if problem and column in self.time_columns:
                    problem += f' If it is no time in the video, set dataset.columns.{self.time_columns[column]}="".'
                if problem:
                    raise UserError(f"{path}, sheet {self.name}: cell {cell_name((row, column))} {problem}")
            yield row + 1, self._texts(row)

    def _read_times(self, path: Path) -> None:
        """Put their whole values into the cells of times. Refuse what seems to be minutes that became hours."""
        with_hours = {}
        for row, column in product(self.row_indices, self.time_columns):
            time = self.cells[row].get(column, BLANK).time
            if time:
                self.cells[row][column] = SheetCell(time)
            if time.count(":") == 2 and time != "0:00:00":
                with_hours[row, column] = time
        if with_hours and all(time.endswith(":00") for time in with_hours.values()):
            position, time = next(iter(with_hours.items()))
            raise UserError(
                f"{path}, sheet {self.name}: cell {cell_name(position)} holds {time}, and no such cell has seconds. "
                f"A spreadsheet program makes that of a typed {time.removesuffix(':00')}, so it may mean either. "
                "Give the times in seconds, or in cells that are formatted as text."
            )

    def _spread(self, merge: Merge) -> None:
        """Give a merged cell's content to each of its rows. It belongs to its first column alone."""
        top = merge.rows[0]
        left = merge.columns[0]
        content = self.cells.get(top, {}).get(left)
        if content is None:
            return
        beside = SheetCell("", f"is merged with {cell_name((top, left))}, of another column. Unmerge them.")
        for row in merge.rows:
            for column in range(left, min(merge.columns.stop, self.width)):
                self.cells[row][column] = content if column == left else beside
                if row > top:
                    self.continued[row][column] = top

    def _texts(self, row: int) -> list[str]:
        return [self.cells[row].get(column, BLANK).text for column in range(self.width)]

    def _repeats_row_above(self, row: int) -> bool:
        """Whether all that is wanted of the row is merged from above, so that the two are shown as one row."""
        filled = [column for column in self.wanted_columns if column in self.cells[row]]
        return bool(filled) and all(column in self.continued[row] for column in filled)

    def _problem(self, row: int, column: int) -> str:
        if self.continued[row].get(column, row) <= self.header_row:
            return "is merged with the header. Unmerge it, and keep the header to one row."
        return self.cells[row].get(column, BLANK).problem


def _choose_table(path: Path, tables: list[SheetTable]) -> SheetTable:
    """The sheet with the most wanted columns. Another such table is refused, and any other sheet is named."""
    candidates = [table for table in tables if table.has_rows and table.wanted_columns]
    chosen = max(candidates or tables, key=lambda table: len(table.wanted_columns))
    if not chosen.wanted_columns:
        return chosen  # the caller says which columns it lacks

    # One known name, as in a list of the videos, does not make a sheet a second part of the table.
    enough_columns = min(2, len(chosen.wanted_columns))
    alike = [table.name for table in candidates if len(table.wanted_columns) >= enough_columns]
    if len(alike) > 1:
        raise UserError(
            f"{path} has these columns on several sheets: {some_of(alike)}. Join them in one sheet, or give each its "
            "own file. Hidden sheets count too."
        )
    unread = [table.name for table in tables if table is not chosen]
    if unread:
        log.warning("%s: only the sheet %s is read, and not %s.", path, chosen.name, ", ".join(unread))
    return chosen
