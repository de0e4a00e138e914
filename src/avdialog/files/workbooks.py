"""The cells of an xlsx, xls or ods file, as a spreadsheet program shows them."""

import io
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import xlrd
from xlrd.formatting import std_format_strings

from avdialog.errors import UserError, first_line
from avdialog.files.text import read_bytes

# A file names the first so many formats by a number alone, and spells out the others.
BUILT_IN_FORMATS = 164
# Excel's short dates. The viewer's region decides whether they show 3/5/2023 or 05.03.2023.
REGIONAL_DATES = (14, 22)

# Formats such as 00000, 0.00, #,##0 and 0%.
DIGITS_FORMAT = re.compile(r"(?P<thousands>#,##(?=0(?!0)))?(?P<whole>0+)(\.(?P<decimals>0+))?(?P<percent>%?)")
# Formats such as yyyy-mm-dd, h:mm AM/PM and [$-409]mmmm d, yyyy;@, whose tag says that it is in English.
DATE_PART = re.compile(r'"[^"]*"|\\.|[-/.,: ]|am/pm|(?:yyyy|yy|m{1,4}|d{1,4}|hh?|ss?)(?![a-z])', re.IGNORECASE)
DATE_FORMAT = re.compile(rf"(\[\$-(\w\w?09|en-\w+)\])?(?P<parts>({DATE_PART.pattern})++)(;@)?", re.IGNORECASE)
# Formats such as h:mm, [h]:mm:ss, mm:ss.0 and [$-F400]h:mm:ss AM/PM.
CLOCK_FORMAT = re.compile(r"(\[\$-[\w-]+\])?\[?[hm]+\]?(\\?:[ms]+)+(\.0+)?(\\? am/pm)?(;@)?", re.IGNORECASE)
NAMED_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a"}
SECONDS_IN_A_DAY = 24 * 60 * 60
LAST_DAY = 2_900_000  # near the year 9999, where dates end

Position = tuple[int, int]  # a row and a column, counted from 0


class SheetCell(NamedTuple):
    text: str
    problem: str = ""  # why the text cannot be used, and the remedy; it goes on from "cell B2"
    time: str = ""  # for a column of times in a video: a number or a clock's time, with what its format hides


class Merge(NamedTuple):
    """Cells that are shown as one, with the content of the first."""

    rows: range
    columns: range


class Sheet(NamedTuple):
    name: str
    cells: dict[Position, SheetCell]  # without the blank ones
    merges: list[Merge]


BLANK = SheetCell("")
UNCALCULATED = SheetCell(
    "=", "holds a formula with no saved result. Open the file in a spreadsheet program, and save it."
)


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


def _number_cell(number: float, number_format: str | None, counts_from_1904: bool) -> SheetCell:
    cell = _shown_number(number, number_format, counts_from_1904)
    number_format = number_format or ""
    if DIGITS_FORMAT.fullmatch(number_format) and not number_format.endswith("%"):
        return cell._replace(time=_plain_number(number))
    if CLOCK_FORMAT.fullmatch(number_format) and 0 <= number < 2:
        shows_seconds = ":s" in number_format.lower()
        return cell._replace(time=_clock_time(number * SECONDS_IN_A_DAY, shows_seconds))
    return cell


def _clock_time(seconds: float, shows_seconds: bool) -> str:
    """As it was typed. A program takes a typed 0:36 for 36 minutes, and shows no seconds; it stays 0:36."""
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    typed = f"{hours}:{minutes:02}"
    return f"{typed}:{rest:06.3f}".removesuffix(".000") if rest or shows_seconds else typed


def _shown_number(number: float, number_format: str | None, counts_from_1904: bool) -> SheetCell:
    """A number as its format shows it: 0.5 as `50%`, or 607 as `00607`. The format is None for a regional date."""
    remedy = "Give its column a format such as yyyy-mm-dd or 0.00, or save the sheet as CSV."
    plain = _plain_number(number)
    if number_format is None:
        return SheetCell(plain, f"has a date format that each region shows differently. {remedy}")
    if number_format.lower() in ("general", "@", ""):
        return SheetCell(plain)
    if digits := DIGITS_FORMAT.fullmatch(number_format):
        return SheetCell(_shown_digits(Decimal(plain), digits))
    date = DATE_FORMAT.fullmatch(number_format)
    if date and 0 <= number < LAST_DAY:
        return SheetCell(_shown_date(number, DATE_PART.findall(date["parts"]), counts_from_1904))
    return SheetCell(plain, f"has the format {number_format}, in which avdialog cannot show its value. {remedy}")


def _plain_number(number: float) -> str:
    """A number with no format. A whole one keeps every digit, as it may be an id, and others keep Excel's 15."""
    if isinstance(number, int) or number.is_integer():
        return str(int(number))
    return format(Decimal(f"{number:.15g}"), "f")


def _shown_digits(number: Decimal, digits: re.Match[str]) -> str:
    if digits["percent"]:
        number *= 100
    separator = "," if digits["thousands"] else ""
    decimals = len(digits["decimals"] or "")
    with localcontext(rounding=ROUND_HALF_UP):
        text = f"{number:z{separator}.{decimals}f}"
    whole, point, fraction = text.partition(".")
    width = len(digits["whole"]) + text.startswith("-")
    return whole.zfill(width) + point + fraction + digits["percent"]


def _shown_date(days: float, parts: list[str], counts_from_1904: bool) -> str:
    seconds = round(days * SECONDS_IN_A_DAY)
    moment = xlrd.xldate_as_datetime(seconds / SECONDS_IN_A_DAY, counts_from_1904)
    codes = [part.lower() for part in parts if part[0].isalpha()]
    hour = int(f"{moment:%I}") if "am/pm" in codes else moment.hour
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    shown = []
    for before, code, after in zip([" ", *codes], codes, [*codes[1:], " "], strict=False):
        if code == "am/pm":
            shown.append("AM" if moment.hour < 12 else "PM")
        elif code in NAMED_DATE_PARTS:
            shown.append(moment.strftime(NAMED_DATE_PARTS[code]))
        elif code[0] == "m" and (before[0] == "h" or after[0] == "s"):  # minutes, and elsewhere the month
            shown.append(str(moment.minute).zfill(len(code)))
        else:
            shown.append(str(numbers[code[0]]).zfill(len(code)))
    values = iter(shown)
    return "".join(next(values) if part[0].isalpha() else part.removeprefix("\\").strip('"') for part in parts)


def _error_cell(text: str) -> SheetCell:
    return SheetCell(text, f"shows the error {text}. Correct it, or clear it.")


def _truth_cell(value: bool) -> SheetCell:
    return SheetCell("TRUE" if value else "FALSE")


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
    import openpyxl  # only now, as it is slow to import

    with warnings.catch_warnings(action="ignore"):  # about styles and rules that it could not save again
        return openpyxl.load_workbook(io.BytesIO(data), data_only=results, keep_links=False)


def _stored_cells(sheet: Any) -> Any:
    # `iter_rows` would make up every cell as far as the last one with a style, which can be a million rows down.
    return sheet._cells.values()


def _xlsx_cell(cell: Any, epoch: Any) -> SheetCell:
    from openpyxl.utils.datetime import CALENDAR_MAC_1904, to_excel

    if cell.data_type == "e":
        return _error_cell(cell.value)
    if isinstance(cell.value, bool):
        return _truth_cell(cell.value)
    if isinstance(cell.value, str):
        return SheetCell(cell.value.replace("_x000D_", ""))  # how Excel stores the carriage return of a line break
    number = to_excel(cell.value, epoch) if cell.data_type == "d" else cell.value
    # `number_format` alone says "General" for the built-in formats that openpyxl lacks, such as Japanese dates.
    format_number = cell._style.numFmtId if cell.has_style else 0
    number_format = std_format_strings.get(format_number) if format_number < BUILT_IN_FORMATS else cell.number_format
    if format_number in REGIONAL_DATES:
        number_format = None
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


def _xls_cell(cell: Any, book: Any) -> SheetCell:
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return _error_cell(xlrd.error_text_from_code[cell.value])
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return _truth_cell(cell.value)
    if cell.ctype == xlrd.XL_CELL_TEXT:
        return SheetCell(cell.value)
    format_number = book.xf_list[cell.xf_index].format_key
    number_format = book.format_map[format_number].format_str
    if format_number in REGIONAL_DATES:
        number_format = None
    return _number_cell(cell.value, number_format, counts_from_1904=book.datemode == 1)


def _ods_sheets(data: bytes) -> Iterator[Sheet]:
    import odfdo  # only now, as it is slow to import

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


def _ods_cell(element: Any) -> SheetCell:
    """An ods file stores what each cell shows beside its value."""
    if element.tag == "table:covered-table-cell":  # hidden under a merged cell
        return BLANK
    paragraphs = element.get_elements("text:p")
    text = "\n".join(paragraph.inner_text.removesuffix("\n") for paragraph in paragraphs)
    if element.get_attribute_string("calcext:value-type") == "error":
        return _error_cell(text)
    if paragraphs:
        return SheetCell(text, time=_ods_time(element, text))
    # Some scripts write a value or a formula, and leave its text to the program.
    if element.type == "string":
        return SheetCell(element.value or "")
    if element.type == "float":
        return SheetCell(_plain_number(float(element.value)))
    if element.type:
        return SheetCell(str(element.value), "has no saved text. Open the file in a spreadsheet program, and save it.")
    return UNCALCULATED if element.formula else BLANK


def _ods_time(element: Any, shown: str) -> str:
    if element.type == "float":
        return _plain_number(float(element.value))
    if element.type != "time":
        return ""
    seconds = element.value.total_seconds()
    is_as_typed = shown.count(":") == 1 and not seconds % 60  # its two parts may be hours and minutes, or not
    return "" if is_as_typed else _clock_time(seconds, shows_seconds=True)
