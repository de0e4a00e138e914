"""A spreadsheet's number as its format shows it: 0.5 as `50%`, or 607 as `00607`. The library xlfmt does the work."""

import re
from decimal import Decimal

from xlfmt import format_value
from xlrd.formatting import std_format_strings

# A file names the first so many formats by a number alone, and spells out the others.
BUILT_IN_FORMATS = 164
# Excel's short dates. The viewer's region decides whether they show 3/5/2023 or 05.03.2023.
REGIONAL_DATES = (14, 22)

# The parts of a format that are not placeholders for digits or for a date's parts.
LITERALS = re.compile(r'"[^"]*"|[\\_*].')
BRACKETS = re.compile(r"\[(?![hms]+\])[^\]]*\]")  # a colour, a condition, a currency or a language; [h] counts hours

# The formats that xlfmt shows rightly, in lower case and without those parts.
NUMBER_FORMAT = re.compile(r"(general|e[+-]|[^a-z])*")
DATE_FORMAT = re.compile(r"(am/pm|a/p|s\]?\.0+|[ymdhst]|[^a-z0#?])*")
OTHER_NUMERALS_OR_CALENDAR = re.compile(r"\[(dbnum|natnum|~|\$-[0-9a-f]{5,}\])")
NAMED_DATE_PART = re.compile(r"mmm|ddd|am/pm")  # a month, a weekday or a half of the day, in words
# The tag of a language other than English, whose codes end in 09. F400 and F800 stand for the viewer's own.
OTHER_LANGUAGE = re.compile(r"\[\$-(?![0-9a-f]*09\]|en\b|f[48]00|x-sys)")

LITERAL_OR_DATE_DOT = re.compile(rf"{LITERALS.pattern}|\.(?!0)")


def built_in_format(number: int) -> str | None:
    """The format that this number stands for, or None if that depends on the viewer's region."""
    if number in REGIONAL_DATES:
        return None
    return std_format_strings.get(number)


def plain_number(number: float) -> str:
    """A number with no format. A whole one keeps every digit, as it may be an id, and others keep Excel's 15."""
    if isinstance(number, int) or number.is_integer():
        return str(int(number))
    return format(Decimal(f"{number:.15g}"), "f")


def shown_number(number: float, number_format: str | None, counts_from_1904: bool) -> str:
    """The text that a cell shows. Dates and times are numbers of days. A ValueError says why the text is not known."""
    if number_format is None:
        raise ValueError("has a date format that each region shows differently")
    if number_format.lower() in ("general", "@", ""):
        return plain_number(number)

    without_literals = LITERALS.sub("", number_format.lower())
    placeholders = BRACKETS.sub("", without_literals)
    is_date = re.search("[ymdhs]", placeholders) is not None
    if is_date:
        is_foreign = NAMED_DATE_PART.search(placeholders) and OTHER_LANGUAGE.search(without_literals)
        is_supported = number >= 0 and bool(DATE_FORMAT.fullmatch(placeholders)) and not is_foreign
    else:
        is_supported = bool(NUMBER_FORMAT.fullmatch(placeholders))
    if not is_supported or OTHER_NUMERALS_OR_CALENDAR.search(without_literals):
        raise ValueError(f"has the format {number_format}, in which avdialog cannot show its value")

    if is_date:
        number_format = _escape_dots(number_format)
    try:
        return str(format_value(number, number_format, date1904=counts_from_1904))
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"holds a number that is too large for its format, {number_format}") from error


def _escape_dots(date_format: str) -> str:
    r"""`dd.mm.yyyy` as `dd\.mm\.yyyy`, since xlfmt drops a date's bare dots."""

    def escaped(match: re.Match[str]) -> str:
        return r"\." if match[0] == "." else match[0]

    return LITERAL_OR_DATE_DOT.sub(escaped, date_format)
