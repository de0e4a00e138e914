"""The table in a workbook: which sheet holds it, and what its merged cells mean."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from avdialog.errors import UserError, some_of
from avdialog.files.columns import TITLE_LINES, find_column, header_index
from avdialog.files.workbooks import BLANK, Cell, Merge, Sheet, cell_name, read_workbook

log = logging.getLogger(__name__)


def table_rows(path: Path, wanted: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows under it, each with its number, of the sheet that has most of the wanted columns."""
    tables = []
    for sheet in read_workbook(path):
        if any(cell.text.strip() for cell in sheet.cells.values()):
            tables.append(SheetTable(sheet, wanted))
    if not tables:
        return iter([])
    return _choose_table(path, tables).rows(path)


class SheetTable:
    """A sheet that is not blank, seen as a header and rows."""

    def __init__(self, sheet: Sheet, wanted: Sequence[str]) -> None:
        self.name = sheet.name
        self.cells: dict[int, dict[int, Cell]] = defaultdict(dict)  # by row, then by column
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
        self.wanted_columns = [column for column, name in enumerate(self.header) if find_column(wanted, name)]
        self.has_rows = self.row_indices[-1] > self.header_row

    def rows(self, path: Path) -> Iterator[tuple[int, list[str]]]:
        """The header and the rows. A cell with a problem is refused only in a wanted column."""
        yield self.header_row + 1, self.header
        for row in self.row_indices:
            if row <= self.header_row or self._repeats_row_above(row):
                continue
            for column in self.wanted_columns:
                problem = self._problem(row, column)
                if problem:
                    raise UserError(f"{path}, sheet {self.name}: cell {cell_name((row, column))} {problem}")
            yield row + 1, self._texts(row)

    def _spread(self, merge: Merge) -> None:
        """Give a merged cell's content to each of its rows. It belongs to its first column alone."""
        top = merge.rows[0]
        left = merge.columns[0]
        content = self.cells.get(top, {}).get(left)
        if content is None:
            return
        beside = Cell("", f"is merged with {cell_name((top, left))}, of another column. Unmerge them.")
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
