"""A workbook is read as a spreadsheet program shows it, or refused."""

import datetime
import re
import shutil
import subprocess
import zipfile

import odfdo
import openpyxl
import pytest
import xlwt
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from avdialog.errors import UserError
from avdialog.files.tables import read_table

HEADER = ["video", "question", "answer"]
MARCH_5 = 44990  # of 2023, in days as Excel counts them

SHOWN = [
    (0.5, "0%", "50%"),
    (1, "0%", "100%"),
    (1 / 3, "0.00", "0.33"),
    (2.675, "0.00", "2.68"),
    (3, "0.0", "3.0"),
    (607, "00000", "00607"),
    (0.125, "0.0%", "12.5%"),
    (-7, "000", "-007"),
    (1234.5, "#,##0.00", "1,234.50"),
    (123456789012, "0", "123456789012"),
    (MARCH_5, "yyyy-mm-dd", "2023-03-05"),
    (MARCH_5, "DD.MM.YYYY", "05.03.2023"),
    (MARCH_5, "[$-409]mmmm d, yyyy;@", "March 5, 2023"),
    (MARCH_5, "d-mmm", "5-Mar"),
    (MARCH_5 + 0.75, "yyyy-mm-dd hh:mm", "2023-03-05 18:00"),
    (0.4375, "h:mm", "10:30"),
    (0.9375, "h:mm AM/PM", "10:30 PM"),
    (0.01, "h:mm AM/PM", "12:14 AM"),
    (24892 / 86400, "h:mm", "6:54"),  # and 52 seconds
    (83.6 / 86400, "mm:ss", "01:24"),
    (MARCH_5, r"dddd\ d\-m\-yy", "Sunday 5-3-23"),
    (MARCH_5, 'yyyy"年"m"月"d"日"', "2023年3月5日"),
    (123456789012, "General", "123456789012"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (True, "General", "TRUE"),
    ("007", "0.00", "007"),
    ("two  spaces\nand a line", "General", "two  spaces\nand a line"),
]
OTHER_FORMATS = [
    *("[$-407]d. mmmm yyyy", "[$-411]ggge.m.d", "[$-F800]dddd, mmmm dd, yyyy", "mmmmm"),
    *("hh:mm:ss,000", "mm:ss.0", "[h]:mm:ss"),
    *("[DBNum1]0", '"clip_"000', '"$"#,##0.00', "0.0;[Red](0.0)", "# ?/?", "0.00E+00"),
]


def write_xlsx(path, sheets, merges):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row, column, value, number_format in cells_of(rows):
            sheet.cell(row + 1, column + 1, value).number_format = number_format
    for area in merges:
        book.worksheets[0].merge_cells(area)
    book.save(path)


def write_xls(path, sheets, merges):
    book = xlwt.Workbook()
    for name, rows in sheets.items():
        sheet = book.add_sheet(name, cell_overwrite_ok=True)
        for row, column, value, number_format in cells_of(rows):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=number_format))
    for area in merges:
        left, top, right, bottom = openpyxl.utils.range_boundaries(area)
        book.get_sheet(0).merge(top - 1, bottom - 1, left - 1, right - 1)
    book.save(path)


def write_ods(path, sheets, merges):
    document = odfdo.Document("spreadsheet")
    document.body.clear()
    for name, rows in sheets.items():
        table = odfdo.Table(name)
        for row, column, value, _ in cells_of(rows):
            table.set_value((column, row), value)
        document.body.append(table)
    for area in merges:
        document.body.tables[0].set_span(area)
    document.save(path)


def cells_of(rows):
    """A cell is None, a value, or a value with its format."""
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            if isinstance(cell, tuple):
                yield row, column, *cell
            elif cell is not None:
                yield row, column, cell, "General"


@pytest.fixture(params=["xlsx", "xls", "ods"])
def save(request, tmp_path):
    def save(rows, merges=(), **other_sheets):
        path = tmp_path / f"table.{request.param}"
        writer = {"xlsx": write_xlsx, "xls": write_xls, "ods": write_ods}[request.param]
        writer(path, {"first": rows, **other_sheets}, merges)
        return path

    return save


with_formats = pytest.mark.parametrize("save", ["xlsx", "xls"], indirect=True)
only_xlsx = pytest.mark.parametrize("save", ["xlsx"], indirect=True)


def rows_of(path):
    return [[row[name] for name in HEADER] for row in read_table(path, HEADER)]


def answers_of(path):
    return [answer for _, _, answer in rows_of(path)]


def formatted_rows():
    return [HEADER, *(["a", "q", (value, number_format)] for value, number_format, _ in SHOWN)]


@with_formats
def test_numbers_are_read_as_shown(save):
    assert answers_of(save(formatted_rows())) == [shown for _, _, shown in SHOWN]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@only_xlsx
@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_what_libreoffice_saves_is_read_as_shown(save, suffix, tmp_path):
    def converted(path):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", "--convert-to", suffix, "--outdir", tmp_path / "saved", path]
        subprocess.run(command, check=True, capture_output=True)
        return tmp_path / "saved" / f"table.{suffix}"

    rows = [*formatted_rows(), ["b", "q", "=1+2"], [None, "q", '=""']]
    path = converted(save(rows, merges=[f"A{len(rows) - 1}:A{len(rows)}"]))
    assert answers_of(path)[:-2] == [shown for _, _, shown in SHOWN]
    assert rows_of(path)[-2:] == [["b", "q", "3"], ["b", "q", ""]]
    with pytest.raises(UserError, match="cell C2 shows the error #DIV/0!"):
        rows_of(converted(save([HEADER, ["a", "q", "=1/0"]])))


@pytest.mark.parametrize("save", ["ods"], indirect=True)
def test_an_ods_cell_is_its_shown_text_however_often_it_repeats(save):
    path = save([HEADER])
    document = odfdo.Document(path)
    row = odfdo.Row(repeated=2)
    row.append_cell(odfdo.Cell("same", repeated=2))
    row.append_cell(odfdo.Cell(0.5, cell_type="percentage"))
    row.append_cell(odfdo.Cell(repeated=16_000))
    document.body.tables[0].append_row(row)
    document.body.tables[0].append_row(odfdo.Row(repeated=1_000_000))
    document.save(path)
    assert rows_of(path) == [["same", "same", "50 %"]] * 2


def test_dates_that_count_from_1904(tmp_path):
    book = openpyxl.Workbook()
    book.epoch = CALENDAR_MAC_1904
    book.active.append(HEADER)
    book.active.append(["a", "when?", datetime.date(2023, 3, 5)])
    book.save(tmp_path / "mac.xlsx")
    assert answers_of(tmp_path / "mac.xlsx") == ["2023-03-05"]


@with_formats
@pytest.mark.parametrize("number_format", OTHER_FORMATS)
def test_a_format_that_cannot_be_shown_is_refused_only_where_it_is_read(save, number_format):
    cell = (MARCH_5, number_format)
    with pytest.raises(UserError, match=f"sheet first: cell C2 has the format {re.escape(number_format)}, .* as CSV"):
        rows_of(save([HEADER, ["a", "q", cell]]))
    assert rows_of(save([[*HEADER, "checked on"], ["a", "q", "yes", cell]])) == [["a", "q", "yes"]]


@pytest.mark.parametrize(("save", "short_date"), [("xlsx", "mm-dd-yy"), ("xls", "M/D/YY")], indirect=["save"])
def test_a_date_that_each_region_shows_differently_is_refused(save, short_date):
    with pytest.raises(UserError, match=r"cell C2 has a date format that each region .* such as yyyy-mm-dd"):
        rows_of(save([HEADER, ["a", "q", (MARCH_5, short_date)]]))


@only_xlsx
def test_a_japanese_date_is_not_read_as_a_count_of_days(save, tmp_path):
    japanese = tmp_path / "japanese.xlsx"
    with zipfile.ZipFile(save([HEADER, ["a", "q", (MARCH_5, "0%")]])) as old, zipfile.ZipFile(japanese, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'numFmtId="9"', b'numFmtId="31"'))
    with pytest.raises(UserError, match="cell C2 has a date format"):
        rows_of(japanese)


@only_xlsx
@pytest.mark.parametrize(("value", "message"), [("#N/A", "shows the error #N/A"), ("=1+2", "holds a formula with no")])
def test_errors_and_formulas_without_a_result_are_not_blanks(save, value, message):
    with pytest.raises(UserError, match=f"cell C2 {message}"):
        rows_of(save([HEADER, ["a", "q", value]]))


def test_a_cell_that_is_merged_downwards_belongs_to_each_row(save):
    rows = [["My questions"], HEADER, ["a", "q1", "yes"], [None, "q2"], ["b", "q3"]]
    path = save(rows, merges=["A1:C1", "A3:A4", "C3:C4"])
    assert rows_of(path) == [["a", "q1", "yes"], ["a", "q2", "yes"], ["b", "q3", ""]]


def test_rows_that_are_merged_in_every_column_are_one_row(save):
    rows = [HEADER, [], ["a", "q1", "yes"], [], ["b", "q2", "no"]]
    path = save(rows, merges=["A1:A2", "B1:B2", "C1:C2", "A3:A4", "B3:B4", "C3:C4"])
    assert rows_of(path) == [["a", "q1", "yes"], ["b", "q2", "no"]]


def test_a_column_may_be_two_cells_wide(save):
    rows = [["video", "question", None, "answer"], ["a", "q", None, "yes"]]
    assert rows_of(save(rows, merges=["B1:C1", "B2:C2"])) == [["a", "q", "yes"]]


def test_a_cell_that_is_merged_across_columns_is_refused(save):
    with pytest.raises(UserError, match=r"cell B2 is merged with A2, of another column\. Unmerge"):
        rows_of(save([HEADER, ["Second batch"], ["a", "q", "yes"]], merges=["A2:C2"]))


def test_a_header_of_two_rows_is_never_read_as_a_question(save):
    grouped = [["video", "dialog"], [None, "question", "answer"], ["a", "q", "yes"]]
    assert rows_of(save(grouped, merges=["A1:A2", "B1:C1"])) == [["a", "q", "yes"]]
    divided = [HEADER, [None, None, "text", "sure?"], ["a", "q", "yes", "no"]]
    with pytest.raises(UserError, match="cell A2 is merged with the header"):
        rows_of(save(divided, merges=["A1:A2", "B1:B2", "C1:D1"]))


@pytest.mark.parametrize("header", [HEADER, [*HEADER, "caption"], ["Question", "Answer"]])
def test_a_table_on_two_sheets_is_refused(save, header):
    path = save([HEADER, ["a", "q", "yes"]], more=[header, ["x"] * len(header)])
    with pytest.raises(UserError, match=r"several sheets: first, more\. Join them"):
        read_table(path, HEADER, ["caption"])


def test_every_sheet_that_is_not_read_is_named(save, caplog):
    path = save([["Read me"]], data=[HEADER, ["a", "q", "yes"]], headless=[["b", "q", "no"]], form=[HEADER], blank=[])
    assert rows_of(path) == [["a", "q", "yes"]]
    assert caplog.messages == [f"{path}: only the sheet data is read, and not first, headless, form."]


def test_a_lone_sheet_gives_no_warning_whatever_the_suffix(save, caplog):
    path = save([HEADER, ["a", "q", "yes"]], blank=[])
    assert rows_of(path.rename(path.with_suffix(".xlsm"))) == [["a", "q", "yes"]]
    assert not caplog.messages


@pytest.mark.parametrize("kept_bytes", [0, 3, 1000])
def test_a_file_that_is_cut_short_is_refused(save, kept_bytes):
    path = save([HEADER, ["a", "q", "yes"]])
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match="is damaged, or is not a spreadsheet"):
        rows_of(path)
