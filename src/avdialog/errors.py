"""The error for a user's mistake, helpers that word it, and a way to keep warnings."""

import difflib
import importlib
import logging
import shlex
import sys
import traceback
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad input or a bad set-up. Commands print the message and exit with code 2."""


class Interrupted(Exception):
    """A signal, such as Ctrl-C's, stopped training after it had saved its state."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence for a misspelt word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message that must stay short."""
    names = [str(item) for item in items]
    listed = ", ".join(names[:most])
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def counted(number: int, noun: str) -> str:
    """Such as "1 step" or "2,000 steps", for a noun whose plural just adds an s."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def install_hint(extra: str) -> str:
    """The pip command that adds an extra to this very interpreter."""
    return f'run `{shlex.quote(sys.executable)} -m pip install "avdialog[{extra}]"`'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {module}: {install_hint(extra)}.") from error


def first_line(error: BaseException) -> str:
    """The first line of a library's error, for a message of our own."""
    return str(error).strip().partition("\n")[0]


PLUGIN_PACKAGES: set[str] = set()  # the top-level names of the user's modules that settings have named


def place_in_plugin(error: BaseException | None) -> str:
    """Where in a user's plugin the error was raised, as a line to add to its message. Empty if no plugin took part."""
    if error is None:
        return ""
    place_of_cause = place_in_plugin(error.__cause__)
    if place_of_cause:
        return place_of_cause
    innermost = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in PLUGIN_PACKAGES:
            innermost = f"\n  in {frame.f_code.co_filename}, line {line}"
    return innermost


class LoggedWarnings(logging.Handler):
    """The different warnings that a logger and those under it give from now on."""

    def __init__(self, logger: str) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        logging.getLogger(logger).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())
