"""The error for a user's mistake, and helpers that word it."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad input or a bad set-up. Commands print the message and exit with code 2."""


class Interrupted(Exception):
    """Training has saved and stopped."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message that must stay short."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def install_hint(extra: str) -> str:
    """For this very interpreter, where pip finds avdialog installed and adds only what the extra needs."""
    return f'run `{shlex.quote(sys.executable)} -m pip install "avdialog[{extra}]"`'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the package {module}: {install_hint(extra)}.") from error
