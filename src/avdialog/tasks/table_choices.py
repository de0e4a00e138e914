"""Whether a table is multiple choice, and if so, each row's options and the right one."""

import logging
import re
from dataclasses import replace
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.question import Options
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.tasks.table_facts import Doubts, RowFacts
from avdialog.tasks.table_inline import Inline, find_inline
from avdialog.tasks.table_options import (
    NO_OPTIONS,
    could_name_an_option,
    has_letters_out_of_order,
    is_letter,
    points_at_an_option,
    read_options,
    right_options,
)
from avdialog.tasks.table_source import Table

log = logging.getLogger(__name__)

_NAMES_A_AND_B = re.compile(r"\bA\b.*\bB\b", re.ASCII | re.DOTALL)

# Both are by the row's number, from 1.
Dialogs = dict[int, Dialog]
Facts = dict[int, RowFacts]


class ChoiceReader:
    """Finds the options of a table's rows, in their columns or inside their questions."""

    def __init__(self, table: Table, split: Split, settings: DatasetSettings, doubts: Doubts) -> None:
        self.table = table
        self.split = split
        self.settings = settings
        self.doubts = doubts
        self.source = doubts.source

    def read(self, dialogs: Dialogs, facts: Facts) -> tuple[Dialogs, Facts]:
        """The rows, with any options among their facts and no longer in their questions."""
        if self.table.option_columns:
            facts = self._with_options_if_any(facts)
        if self.settings.columns.options != "" and not self.settings.guess:
            dialogs, facts = self._with_inline_options(dialogs, facts)
            self._check_letters_have_options(dialogs, facts)
        return dialogs, facts

    def _with_options_if_any(self, facts: Facts) -> Facts:
        """Columns that were only found by their names are left out if they fit hardly any row."""
        columns = ", ".join(self.table.option_columns)
        if self.settings.columns.options is None and not self._mostly_fits(facts):
            self._check_no_answer_is_an_option(facts)
            log.warning("%s: %s is not read as options, as the answers are not among them.", self.source, columns)
            return facts
        log.info("%s is read as multiple choice, with its options in %s.", self.source, columns)
        with_options = {number: each._replace(options=self._options(number)) for number, each in facts.items()}
        for number, each in with_options.items():
            if each.options and has_letters_out_of_order(self._option_cells(number), each.options):
                self.doubts.refuse(number, "the options' letters do not go A, B, C", "Give the options in that order.")
        return self._with_right_options(with_options)

    def _option_cells(self, number: int) -> list[Any]:
        return [self.table.rows[number - 1].get(column) for column in self.table.option_columns]

    def _options(self, number: int) -> Options:
        columns = ", ".join(self.table.option_columns)
        return read_options(self._option_cells(number), f"{self.source}, row {number}: {columns}")

    def _check_no_answer_is_an_option(self, facts: Facts) -> None:
        """Refuse columns that fit too few rows to be read as options, yet seem meant as those."""
        for number, each in facts.items():
            options = _as_options(self._option_cells(number))
            if options and each.answers and points_at_an_option(each.answers[0], options):
                self.doubts.refuse(
                    number,
                    f"the answer {each.answers[0]!r} seems to mean an option, but most answers name none",
                    f"Give each as its option's letter, text or number. {NO_OPTIONS}",
                )

    def _check_letters_have_options(self, dialogs: Dialogs, facts: Facts) -> None:
        """Refuse answers that are all letters, if their options seem to be there but were not read."""
        if not all(each.answers and is_letter(each.answers[0]) and not each.options for each in facts.values()):
            return
        questions = [dialog.turns[-1].question for dialog in dialogs.values()]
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

    def _with_inline_options(self, dialogs: Dialogs, facts: Facts) -> tuple[Dialogs, Facts]:
        """The rows, with the options that their questions hold moved to their facts."""
        found = {number: inline for number in dialogs if (inline := find_inline(dialogs[number].turns[-1].question))}
        if any(each.options for each in facts.values()):
            # Left in, the copy would contradict options that are rotated or shuffled.
            found = {row: each for row, each in found.items() if set(each.options) == set(facts[row].options)}
            for number, inline in found.items():
                if inline.options != facts[number].options:
                    self.doubts.refuse(number, "the question has the options in another order", "Take them out of it.")
        elif self._are_all_options(found, dialogs, facts):
            log.info("%s is read as multiple choice, with its options inside the questions.", self.source)
            facts = self._with_right_options({row: facts[row]._replace(options=found[row].options) for row in facts})
        else:
            found = {}
        return dialogs | {row: _asking(dialogs[row], inline.question) for row, inline in found.items()}, facts

    def _are_all_options(self, found: dict[int, Inline], dialogs: Dialogs, facts: Facts) -> bool:
        """Whether the lists in the questions are their options. If only some are, or any is unclear, refuse."""
        chosen_from = [
            number
            for number, inline in found.items()
            if any(points_at_an_option(answer, inline.options) for answer in facts[number].answers)
        ]
        is_unanswered = not any(each.answers for each in facts.values())
        if not (chosen_from or (is_unanswered and len(found) == len(facts))):
            return False

        remedy = f"Give the options a column of their own. {NO_OPTIONS}"
        others = [row for row, each in dialogs.items() if row not in found or each.first_asked < len(each.turns) - 1]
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

    def _mostly_fits(self, facts: Facts) -> bool:
        """Whether at least half of the rows with options can be read, and have their answer among them."""
        fits = []
        for number, each in facts.items():
            try:
                options = self._options(number)
            except UserError:  # a bare letter as the answer shows that there should be options
                fits.append(bool(each.answers) and is_letter(each.answers[0]))
                continue
            if options:
                fits.append(not each.answers or could_name_an_option(each.answers[0], options))
        return 2 * sum(fits) >= len(fits)

    def _with_right_options(self, facts: Facts) -> Facts:
        """The facts with each right option's text as the answer, whether the table gives that, a letter or a number."""
        answered = {}
        for number, each in facts.items():
            if each.options and len(each.answers) > 1:
                raise UserError(f"{self.source}, row {number} has several right options, and a question can have one.")
            if each.options and each.answers:
                answered[number] = each.answers[0], each.options
        resolved = dict(facts)
        for number, option in right_options(answered, self.settings, self.source).items():
            resolved[number] = facts[number]._replace(answers=[facts[number].options[option]], option=option)
        return resolved


def _as_options(cells: list[Any]) -> Options:
    """The options in the cells, or none if they hold something else."""
    try:
        return read_options(cells, "")
    except UserError:
        return ()


def _asking(dialog: Dialog, question: str) -> Dialog:
    """The dialog with another last question."""
    *history, turn = dialog.turns
    return replace(dialog, turns=(*history, turn._replace(question=question)))
