"""What a table's rows say beside their dialogs, and what is in doubt about them."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from avdialog.dialog.question import Options
from avdialog.errors import UserError, some_of
from avdialog.scoring.spans import Span

log = logging.getLogger(__name__)


class RowFacts(NamedTuple):
    """What a row says of its question that a `Turn` has no place for."""

    answers: list[str]  # all its references
    kind: str = ""
    options: Options = ()
    option: int | None = None  # the right one's number
    rejected: str = ""
    spans: tuple[Span, ...] = ()

    @property
    def says_more_than_a_turn(self) -> bool:
        return bool(self.options or self.kind or len(self.answers) > 1 or self.rejected or self.spans)


class Doubts:
    """The rows of a table that can be read in two ways."""

    def __init__(self, source: Path, may_guess: bool) -> None:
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

    def warn(self) -> None:
        for doubt, rows in self.rows.items():
            log.warning("%s, %s: %s.", self.source, some_of([f"row {row}" for row in rows]), doubt)
