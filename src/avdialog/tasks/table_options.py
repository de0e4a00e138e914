"""A table's multiple-choice questions: finding their options, and which of them the answer's column means."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings
from avdialog.dialog.turns import Options
from avdialog.errors import UserError
from avdialog.files.columns import find_column
from avdialog.files.text import as_text
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import LETTERS, parse_choice
from avdialog.tasks.table_cells import parse_container

log = logging.getLogger(__name__)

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


def right_options(questions: dict[int, tuple[str, Options]], settings: DatasetSettings, source: Path) -> dict[int, int]:
    """The right option of each row, from its answer and options. One style must explain the whole column."""
    readings = {}
    for name, read in STYLES.items():
        if settings.answer_style in ("auto", name):
            readings[name] = {row: read(answer, options) for row, (answer, options) in questions.items()}
    fitting: dict[str, Any] = {name: found for name, found in readings.items() if None not in found.values()}
    if not fitting:
        nearest = min(readings.values(), key=lambda found: list(found.values()).count(None))
        row = next(row for row, option in nearest.items() if option is None)
        answer, options = questions[row]
        raise UserError(
            f"{source}, row {row}: the answer {answer!r} is not one of its {len(options)} options, by text, letter or "
            f"number as in the other rows. {NO_OPTIONS}"
        )

    if settings.guess and questions and fitting.keys() == {"from_0", "from_1"}:
        log.warning(
            "%s: its answers are taken to count from 0. If they count from 1, set dataset.answer_style=from_1.", source
        )
        return fitting["from_0"]
    (style, first), *others = fitting.items()
    for other_style, other in others:
        for row, (answer, options) in questions.items():
            if first[row] != other[row]:
                raise UserError(
                    f"{source}: its answers can be read as {' or as '.join(fitting)}. In row {row}, {answer!r} is "
                    f"{options[first[row]]!r} as {style}, and {options[other[row]]!r} as {other_style}. "
                    "Say which with dataset.answer_style (--answer-style)."
                )
    return first
