"""Progress bars on standard error."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(
    title: str, unit: str, items: Iterable[Any] | None = None, keep: bool = False, at_once: bool = False, **options: Any
) -> tqdm:
    """A tqdm bar, shown by the first process only. With `keep`, it stays when it has finished.

    It appears with its first update that takes a while, or with `keep` or `at_once`, before any.
    """
    is_terminal = sys.stderr.isatty()
    seconds = 0.2 if is_terminal else 30  # between redraws, all of which a log file keeps
    return tqdm(
        items,
        title,
        unit=unit,
        leave=keep or not is_terminal,  # a log or a notebook cannot rub it out, so there it ends full
        disable=os.environ.get("RANK", "0") != "0",
        delay=0 if keep or at_once else seconds,
        mininterval=seconds,
        maxinterval=10 * seconds,
        **options,
    )
