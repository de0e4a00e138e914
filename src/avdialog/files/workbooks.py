"""The cells of an xlsx, xls or ods file, as a spreadsheet program shows them."""

import io
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import odfdo
import openpyxl
import xlrd
from openpyxl.utils.datetime import CALENDAR_MAC_1904, to_excel

from avdialog.errors import UserError, first_line
from avdialog.files.number_formats import BUILT_IN_FORMATS, REGIONAL_DATES, built_in_format, plain_number, shown_number
from avdialog.files.text import read_bytes

Position = tuple[int, int]  # a row and a column, counted from 0


class Cell(NamedTuple):
    text: str
    problem: str = ""  # why the text cannot be used, and the remedy; it goes on from "cell B2"


class Merge(NamedTuple):
    """Cells that are shown as one, with the content of the first."""

    rows: range
    columns: range


class Sheet(NamedTuple):
    name: str
    cells: dict[Position, Cell]  # without the blank ones
    merges: list[Merge]


BLANK = Cell("")
UNCALCULATED = Cell("=", "holds a formula with no saved result. Open the file in a spreadsheet program, and save it.")


def read_workbook(path: Path) -> list[Sheet]:
    """Every sheet, also a hidden one. The content tells the file's format, whatever its suffix."""
    data = read_bytes(path)
    readers = {"xlsx": _xlsx_sheets, "xls": _xls_sheets, "ods": _ods_sheets}
    remedy = "Save it again as .xlsx or CSV, with no password."
    try:
        kind = xlrd.inspect_format(content=data) if data else None
        sheets = list(readers[kind](data)) if kind in readers else []
    except Exception as error:  # each library has errors of its own for a damaged file
        raise UserError(f"{path} is damaged, or is not a spreadsheet: {first_line(error)}. {remedy}") from error
    if not sheets:
        raise UserError(f"{path} is damaged, or is not a spreadsheet: no sheet can be read. {remedy}")
    return sheets


def cell_name(position: Position) -> str:
    """A position as the program names it: `B3` for (2, 1)."""
    return xlrd.cellname(*position)


def _number_cell(number: float, number_format: str | None, counts_from_1904: bool) -> Cell:
    try:
        return Cell(shown_number(number, number_format, counts_from_1904))
    except ValueError as error:
        remedy = "Give its column a format such as yyyy-mm-dd or 0.00, or save the sheet as CSV."
        return Cell(plain_number(number), f"{error}. {remedy}")


def _error_cell(text: str) -> Cell:
    return Cell(text, f"shows the error {text}. Correct it, or clear it.")


def _truth_cell(value: bool) -> Cell:
    return Cell("TRUE" if value else "FALSE")


def _xlsx_sheets(data: bytes) -> Iterator[Sheet]:
    # openpyxl gives either the formulas or their results.
    book = _open_xlsx(data, results=False)
    formulas = set()
    for sheet in book.worksheets:
        for cell in _stored_cells(sheet):
            if cell.data_type == "f":
                formulas.add((sheet.title, cell.coordinate))
    if formulas:
        book = _open_xlsx(data, results=True)

    for sheet in book.worksheets:
        cells = {}
        for cell in _stored_cells(sheet):
            position = (cell.row - 1, cell.column - 1)
            if cell.value is not None:
                cells[position] = _xlsx_cell(cell, book.epoch)
            elif (sheet.title, cell.coordinate) in formulas and cell.data_type != "str":  # "str": the result is ""
                cells[position] = UNCALCULATED
        merges = []
        for area in sheet.merged_cells.ranges:
            merges.append(Merge(range(area.min_row - 1, area.max_row), range(area.min_col - 1, area.max_col)))
        yield Sheet(sheet.title, cells, merges)


def _open_xlsx(data: bytes, results: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles and rules that it could not save again
        return openpyxl.load_workbook(io.BytesIO(data), data_only=results, keep_links=False)


def _stored_cells(sheet: Any) -> Any:
    # `iter_rows` would make up every cell as far as the last one with a style, which can be a million rows down.
    return sheet._cells.values()


def _xlsx_cell(cell: Any, epoch: Any) -> Cell:
    if cell.data_type == "e":
        return _error_cell(cell.value)
    if isinstance(cell.value, bool):
        return _truth_cell(cell.value)
    if isinstance(cell.value, str):
        return Cell(cell.value.replace("_x000D_", ""))  # how Excel stores the carriage return of a line break
    number = to_excel(cell.value, epoch) if cell.data_type == "d" else cell.value
    # `number_format` alone says "General" for the built-in formats that openpyxl lacks, such as Japanese dates.
    format_number = cell._style.numFmtId if cell.has_style else 0
    number_format = built_in_format(format_number) if format_number < BUILT_IN_FORMATS else cell.number_format
    return _number_cell(number, number_format, counts_from_1904=epoch == CALENDAR_MAC_1904)


def _xls_sheets(data: bytes) -> Iterator[Sheet]:
    book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    for sheet in book.sheets():
        cells = {}
        for row in range(sheet.nrows):
            for column, cell in enumerate(sheet.row(row)):
                if cell.value != "":
                    cells[row, column] = _xls_cell(cell, book)
        merges = [Merge(range(top, bottom), range(left, right)) for top, bottom, left, right in sheet.merged_cells]
        yield Sheet(sheet.name, cells, merges)


def _xls_cell(cell: Any, book: Any) -> Cell:
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return _error_cell(xlrd.error_text_from_code[cell.value])
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return _truth_cell(cell.value)
    if cell.ctype == xlrd.XL_CELL_TEXT:
        return Cell(cell.value)
    format_number = book.xf_list[cell.xf_index].format_key
    number_format = book.format_map[format_number].format_str
    if format_number in REGIONAL_DATES:
        number_format = None
    return _number_cell(cell.value, number_format, counts_from_1904=book.datemode == 1)


def _ods_sheets(data: bytes) -> Iterator[Sheet]:
    for table in odfdo.Document(io.BytesIO(data)).body.tables:
        cells = {}
        merges = []
        for rows, row in _repeats(table.get_elements(".//table:table-row"), "table:number-rows-repeated"):
            elements = row.get_elements("table:table-cell | table:covered-table-cell")
            for columns, element in _repeats(elements, "table:number-columns-repeated"):
                cell = _ods_cell(element)
                if cell == BLANK:
                    continue
                height = element.get_attribute_integer("table:number-rows-spanned") or 1
                width = element.get_attribute_integer("table:number-columns-spanned") or 1
                for top, left in product(rows, columns):
                    cells[top, left] = cell
                    if height > 1 or width > 1:
                        merges.append(Merge(range(top, top + height), range(left, left + width)))
        yield Sheet(str(table.name), cells, merges)


def _repeats(elements: list[Any], count_attribute: str) -> Iterator[tuple[range, Any]]:
    """Each row or cell with the indices that it stands for, as ods stores equal neighbours once."""
    start = 0
    for element in elements:
        count = element.get_attribute_integer(count_attribute) or 1
        yield range(start, start + count), element
        start += count


def _ods_cell(element: Any) -> Cell:
    """An ods file stores what each cell shows beside its value."""
    if element.tag == "table:covered-table-cell":  # hidden under a merged cell
        return BLANK
    paragraphs = element.get_elements("text:p")
    text = "\n".join(paragraph.inner_text.removesuffix("\n") for paragraph in paragraphs)
    if element.get_attribute_string("calcext:value-type") == "error":
        return _error_cell(text)
    if paragraphs:
        return Cell(text)
    # Some scripts write a value or a formula, and leave its text to the program.
    if element.type == "string":
        return Cell(element.value or "")
    if element.type == "float":
        return Cell(plain_number(float(element.value)))
    if element.type:
        return Cell(str(element.value), "has no saved text. Open the file in a spreadsheet program, and save it.")
    return UNCALCULATED if element.formula else BLANK
