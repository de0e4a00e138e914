"""Whether a table is multiple choice, and if so, each row's options and the right one."""

import logging
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.turns import Dialog, Options, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.tables import find_column
from avdialog.scoring.replies import LETTERS
from avdialog.tasks.table_cells import is_plain, untagged
from avdialog.tasks.table_columns import KEY_COLUMNS, LETTER_COLUMNS
from avdialog.tasks.table_source import (
    NO_OPTIONS,
    STYLES,
    SourceTable,
    could_name_an_option,
    has_letters_out_of_order,
    is_letter,
    points_at_an_option,
    read_options,
)

log = logging.getLogger(__name__)

# Options that a table writes inside the question: `What is heard? A. rain B. wind`.

# What stands before an option: `A. `, `A.rain`, `A: `, `a) `, `(A)`, `[A]`, or the same with a number.
_LABEL = re.compile(r"(?<![^\s,;:?])(?:[(\[][A-Za-z1-9][)\]][.:]?|[A-Z][.)](?!\w\.)|[A-Za-z1-9][.):](?=\s))\s*")
_HEADING = re.compile(r"\s*\b(?:options|choices)\s*:\s*$", re.IGNORECASE)
_BEFORE_THE_NEXT = re.compile(r"[,;]?(?:\s+or)?\s*$")
_MORE_THAN_AN_OPTION = re.compile(r"\?|[.!]\s+\S")  # as in `B. wind. Reply with a letter.`


class Inline(NamedTuple):
    """A question without its options, and those."""

    question: str
    options: Options
    doubt: str = ""  # why they may be read wrongly


def find_inline(text: str) -> Inline | None:
    """The options in a question, or None if it has no `A` and then `B`, nor a `1` and then `2`."""
    labels = list(_LABEL.finditer(text))
    starting_a_line = [label for label in labels if not text[: label.start()].rpartition("\n")[2].strip()]
    for names in (LETTERS, LETTERS.lower(), "123456789"):
        for candidates in (starting_a_line, labels):
            listed = _from_the_first(candidates, names)
            if listed:
                return _split(text, listed, names, on_lines=candidates is starting_a_line)
    return None


def _name(label: re.Match[str]) -> str:
    return label[0].lstrip("([")[0]


def _from_the_first(labels: list[re.Match[str]], names: str) -> list[re.Match[str]]:
    """The labels with these names, from the first `A` on, if a `B` follows it."""
    ours = [label for label in labels if _name(label) in names]
    found = [_name(label) for label in ours]
    if names[0] not in found:
        return []
    start = found.index(names[0])
    return ours[start:] if names[1] in found[start:] else []


def _split(text: str, labels: list[re.Match[str]], names: str, on_lines: bool) -> Inline:
    ends = [label.start() for label in labels[1:]]
    options = [text[label.end() : end] for label, end in zip(labels, ends, strict=False)]
    options = [_BEFORE_THE_NEXT.sub("", option) for option in options]
    last, _, instruction = text[labels[-1].end() :].partition("\n")
    options.append(last.strip())
    question = _HEADING.sub("", text[: labels[0].start()])

    doubt = ""
    if names[0].isdigit():
        doubt = "they have numbers, and replies are read by letter"
    elif "".join(map(_name, labels)) != names[: len(labels)] or "" in options:
        doubt = "their letters do not simply go A, B, C"
    elif not on_lines and _MORE_THAN_AN_OPTION.search(last):
        doubt = "it is not clear where the last one ends"
    return Inline(f"{question.strip()}\n{instruction.strip()}".strip(), tuple(options), doubt)


_NAMES_A_AND_B = re.compile(r"\bA\b.*\bB\b", re.ASCII | re.DOTALL)
_LETTER = r"\(?[A-Za-z][.)]?"
_LETTER_OR_NUMBER = rf"{_LETTER}|\d\d?(\.0)?"

Turns = dict[int, Turn]  # each row's last turn, by the row's number from 1
Answered = dict[int, tuple[str, Options]]  # each row's answer as it is written, and its options


class Doubts:
    """The rows of a table that can be read in two ways, and the flawed ones, which cannot be read at all."""

    def __init__(self, source: Path, may_guess: bool, row_count: int) -> None:
        self.flaws: dict[int, str] = {}  # by the row
        self.most_flaws = (row_count + 5) // 10  # more than a tenth is no slip: the table is being misread
        self.source = source
        self.may_guess = may_guess
        self.rows: dict[str, list[int]] = defaultdict(list)  # by the doubt

    def note(self, row: int, doubt: str) -> None:
        self.rows[doubt].append(row)

    def refuse(self, row: int, doubt: str, remedy: str) -> None:
        """For a doubt that a score hangs on."""
        if not self.may_guess:
            raise UserError(f"{self.source}, row {row}: {doubt}. {remedy}")
        self.note(row, doubt)

    def leave_out(self, row: int, flaw: str) -> None:
        """For a flawed row. `flaw` names it, and is the error if there are too many."""
        self.flaws.setdefault(row, flaw)
        if len(self.flaws) > self.most_flaws:
            raise UserError(self.flaws[min(self.flaws)])

    def warn(self) -> None:
        if self.flaws:
            named = ", ".join(f"row {row}" for row in sorted(self.flaws))
            first = self.flaws[min(self.flaws)].removesuffix(NO_OPTIONS).strip()
            log.warning("Left out as flawed: %s. %s", named, first)
        for doubt, rows in self.rows.items():
            log.warning("%s, %s: %s.", self.source, some_of([f"row {row}" for row in rows]), doubt)


class ChoiceReader:
    """Finds the options of a table's rows, in their columns or inside their questions."""

    def __init__(self, table: SourceTable, split: Split, settings: DatasetSettings, doubts: Doubts) -> None:
        self.table = table
        self.split = split
        self.settings = settings
        self.doubts = doubts
        self.source = doubts.source
        self.style: str = settings.answer_style  # how the right options are given, which `read` finds out

    def read(self, dialogs: dict[int, Dialog]) -> Turns:
        """Each row's last turn with its options, if any, which are then no longer in its question."""
        turns = {number: dialog.last for number, dialog in dialogs.items()}
        if not self.settings.guess:
            turns = {row: each._replace(answer=each.answer and untagged(each.answer)) for row, each in turns.items()}
        if self.table.option_columns:
            turns = self._with_options_if_any(turns)
        if self.settings.columns.options != "" and not self.settings.guess:
            asking_more = {number for number, each in dialogs.items() if each.first_asked < len(each.turns) - 1}
            turns = self._with_inline_options(turns, asking_more)
            self._check_letters_have_options(turns)
        return {number: turn if turn.options else dialogs[number].last for number, turn in turns.items()}

    @cached_property
    def keys(self) -> dict[int, str]:
        """Each row's right option from a column beside that of its answer, unless the settings say what to read."""
        settings = self.settings
        if settings.guess or settings.answer_style != "auto" or settings.columns.answer != "answer":
            return {}
        read_columns = [name for _, name in self.table.columns]
        for column in self.table.rows[0]:
            if column in read_columns or not find_column([*KEY_COLUMNS, *LETTER_COLUMNS], column):
                continue
            cells = {number: row.get(column) for number, row in enumerate(self.table.rows, 1)}
            keys = {number: untagged(str(cell)).strip() for number, cell in cells.items() if is_plain(cell)}
            pattern = _LETTER_OR_NUMBER if find_column(KEY_COLUMNS, column) else _LETTER
            if sum(bool(re.fullmatch(pattern, key)) for key in keys.values()) > len(cells) / 2:
                return keys
        return {}

    def _with_options_if_any(self, turns: Turns) -> Turns:
        """Columns that were only found by their names are left out if they fit hardly any row."""
        columns = ", ".join(self.table.option_columns)
        if self.settings.columns.options is None and not self._mostly_fits(turns):
            self._check_no_answer_is_an_option(turns)
            log.warning("%s: %s is not read as options, as the answers are not among them.", self.source, columns)
            return turns
        log.info("%s is read as multiple choice, with its options in %s.", self.source, columns)
        with_options = dict(turns)
        for number, each in turns.items():
            try:
                with_options[number] = each._replace(options=self._options(number))
            except UserError as error:
                self.doubts.leave_out(number, str(error))
        for number, each in with_options.items():
            if each.options and has_letters_out_of_order(self._option_cells(number), each.options):
                self.doubts.refuse(number, "the options' letters do not go A, B, C", "Give the options in that order.")
        without = [number for number, each in with_options.items() if each.answer and not each.options]
        if self.split == "test" and len(without) <= self.doubts.most_flaws:
            for number in without:
                self.doubts.leave_out(number, f"{self.source}, row {number} has no options.")
        return self._with_right_options(with_options)

    def _option_cells(self, number: int) -> list[Any]:
        return [self.table.rows[number - 1].get(column) for column in self.table.option_columns]

    def _options(self, number: int) -> Options:
        columns = ", ".join(self.table.option_columns)
        return read_options(self._option_cells(number), f"{self.source}, row {number}: {columns}")

    def _check_no_answer_is_an_option(self, turns: Turns) -> None:
        """Refuse columns that fit too few rows to be read as options, yet seem meant as those."""
        for number, each in turns.items():
            options = _as_options(self._option_cells(number))
            if options and each.answer and points_at_an_option(each.answer, options):
                self.doubts.refuse(
                    number,
                    f"the answer {each.answer!r} seems to mean an option, but most answers name none",
                    f"Give each as its option's letter, text or number. {NO_OPTIONS}",
                )

    def _check_letters_have_options(self, turns: Turns) -> None:
        """Refuse answers that are all letters, if their options seem to be there but were not read."""
        if not all(each.answer and is_letter(each.answer) and not each.options for each in turns.values()):
            return
        questions = [turn.question for turn in turns.values()]
        if all(_NAMES_A_AND_B.search(question) and not find_inline(question) for question in questions):
            raise UserError(
                f"{self.source}: its answers are letters, and its questions seem to hold options, "
                f"but not as `A. … B. …`. Give the options a column of their own. {NO_OPTIONS}"
            )
        read_columns = [name for _, name in self.table.columns]
        for column, cell in self.table.rows[0].items():
            if column not in read_columns and _as_options([cell]):
                raise UserError(
                    f"{self.source}: its answers are letters, and {column} may hold their options. "
                    f"If so, set dataset.columns.options={column} (--column options={column}). {NO_OPTIONS}"
                )

    def _with_inline_options(self, turns: Turns, asking_more: set[int]) -> Turns:
        """The turns, with the options that their questions hold taken out. `asking_more` rows ask earlier turns too."""
        found = {number: inline for number, turn in turns.items() if (inline := find_inline(turn.question))}
        if any(turn.options for turn in turns.values()):
            # Left in, the copy would contradict options that are rotated or shuffled.
            found = {row: each for row, each in found.items() if set(each.options) == set(turns[row].options)}
            for number, inline in found.items():
                if inline.options != turns[number].options:
                    self.doubts.refuse(number, "the question has the options in another order", "Take them out of it.")
        elif self._are_all_options(found, turns, asking_more):
            log.info("%s is read as multiple choice, with its options inside the questions.", self.source)
            turns = self._with_right_options({row: turns[row]._replace(options=found[row].options) for row in turns})
        else:
            found = {}
        return turns | {row: turns[row]._replace(question=inline.question) for row, inline in found.items()}

    def _are_all_options(self, found: dict[int, Inline], turns: Turns, asking_more: set[int]) -> bool:
        """Whether the lists in the questions are their options. If only some are, or any is unclear, refuse."""
        chosen_from = [
            number
            for number, inline in found.items()
            if any(answer and points_at_an_option(answer, inline.options) for answer in turns[number].references)
            or number in self.keys
        ]
        is_unanswered = not any(turn.answer for turn in turns.values())
        if not (chosen_from or (is_unanswered and len(found) == len(turns))):
            return False

        remedy = f"Give the options a column of their own. {NO_OPTIONS}"
        others = [row for row in turns if row not in found or row in asking_more]
        if others and self.split == "train" and not self.settings.holdout:
            return False  # nothing is scored, so each question is learned as it is written
        if others:
            raise UserError(
                f"{self.source}, row {min(chosen_from or found)} has options inside its question, but "
                f"row {others[0]} asks one in which none are read. "
                f"Give each kind a file of its own, with a row for each question. {NO_OPTIONS}"
            )
        for number, inline in found.items():
            if inline.doubt:
                self.doubts.refuse(number, f"the options are inside the question, and {inline.doubt}", remedy)
        return True

    def _mostly_fits(self, turns: Turns) -> bool:
        """Whether at least half of the rows with options can be read, and have their answer among them."""
        fits = []
        for number, each in turns.items():
            try:
                options = self._options(number)
            except UserError:  # a bare letter as the answer shows that there should be options
                fits.append(is_letter(each.answer or ""))
                continue
            if options:
                fits.append(not each.answer or number in self.keys or could_name_an_option(each.answer, options))
        return 2 * sum(fits) >= len(fits)

    def _with_right_options(self, turns: Turns) -> Turns:
        """The turns with each right option's text as the answer, whether the table gives that, a letter or a number."""
        answered = {}
        for number, each in turns.items():
            if each.options and each.other_answers:
                raise UserError(f"{self.source}, row {number} has several right options, and a question can have one.")
            answer = each.answer or self.keys.get(number)
            if each.options and answer:
                answered[number] = answer, each.options
        if self.keys:
            answered = self._with_keys(answered)
        resolved = dict(turns)
        for number, option in self._right_options(answered).items():
            resolved[number] = turns[number]._replace(answer=turns[number].options[option], option=option)
        return resolved

    def _with_keys(self, answered: Answered) -> Answered:
        """The answers if each is an option's very text or letter, and else the keys beside them."""
        for number, (answer, options) in answered.items():
            key = self.keys.get(number, "")
            named = [STYLES["text"](answer, options), STYLES["letter"](key, options)]
            if len({options[option] for option in named if option is not None}) < 2:
                continue
            if self.split == "test":
                flaw = (
                    f"{self.source}, row {number}: the answer {answer!r} is not option {key}, which stands beside it."
                )
                self.doubts.leave_out(
                    number, f"{flaw} Say which to trust with dataset.answer_style=text, or dataset.columns.answer."
                )
            else:
                self.doubts.note(number, "the answer and the letter beside it are different options")
        for style in ("text", "letter"):
            if all(STYLES[style](answer, options) is not None for answer, options in answered.values()):
                self.style = style
                return answered
        return {number: (self.keys.get(number) or answer, options) for number, (answer, options) in answered.items()}

    def _right_options(self, answered: Answered) -> dict[int, int]:
        """The right option of each row. One style must explain the whole column, but for a few flawed rows."""
        readings = {}
        for name, read in STYLES.items():
            if self.style in ("auto", name):
                found = {row: read(answer, options) for row, (answer, options) in answered.items()}
                readings[name] = {row: option for row, option in found.items() if option is not None}
        self.style = max(readings, key=lambda name: len(readings[name]))
        best = readings[self.style]
        for row, (answer, options) in answered.items():
            if row not in best:
                self.doubts.leave_out(
                    row,
                    f"{self.source}, row {row}: the answer {answer!r} is not one of its {len(options)} options, "
                    f"by text, letter or number as in the other rows. {NO_OPTIONS}",
                )

        # Once some rows are flawed, another style that fails on only a few may be the right one.
        enough = len(best) if len(best) == len(answered) else len(answered) - self.doubts.most_flaws
        fitting = {name: found for name, found in readings.items() if len(found) >= enough}
        if self.settings.guess and answered and fitting.keys() == {"from_0", "from_1"}:
            message = (
                "%s: its answers are taken to count from 0. If they count from 1, set dataset.answer_style=from_1."
            )
            log.warning(message, self.source)
            return best
        for style, other in fitting.items():
            for row, (answer, options) in answered.items():
                if row in best and other.get(row, best[row]) != best[row]:
                    raise UserError(
                        f"{self.source}: its answers can be read as {' or as '.join(fitting)}. In row {row}, "
                        f"{answer!r} is {options[best[row]]!r} as {self.style}, and {options[other[row]]!r} as "
                        f"{style}. Say which with dataset.answer_style (--answer-style)."
                    )
        return best


def _as_options(cells: list[Any]) -> Options:
    """The options in the cells, or none if they hold something else."""
    try:
        return read_options(cells, "")
    except UserError:
        return ()
