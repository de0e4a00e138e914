"""Finding a table's header, and its columns by their names in any case and spacing."""

from collections.abc import Sequence
from pathlib import Path

from avdialog.errors import UserError, some_of

TITLE_LINES = 20  # the header is looked for in the first so many lines


def header_index(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """The index of the first row with the most wanted names. If no row has any, the filled cells count."""
    wanted_keys = {_column_key(name) for name in wanted}
    counts = []
    for row in rows:
        keys = {_column_key(cell) for cell in row}
        counts.append(len(keys & wanted_keys))
    if not any(counts):
        counts = [len(row) - row.count("") for row in rows]
    return counts.index(max(counts))


def find_column(names: Sequence[str], *wanted: str) -> str | None:
    """The first of the wanted columns that is there, in any case and spacing, as it is spelled among the names."""
    for candidate in wanted:
        if candidate and candidate in names:
            return candidate
        for name in names:
            if name and _column_key(name) == _column_key(candidate):
                return name
    return None


def check_columns(path: Path, names: Sequence[str], required: Sequence[str], advice: str = "") -> None:
    """Raise if a required column is not among the names. `advice` ends the message."""
    missing = [name for name in required if not find_column(names, name)]
    if missing:
        raise UserError(f"{path} has no column {', '.join(missing)}. Its columns are: {some_of(names, 30)}.{advice}")


def _column_key(name: str) -> str:
    """What all spellings of a column's name share: `Video ID` gives `video_id`."""
    return "_".join(name.casefold().split())


def respell(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The columns' names, with each that differs from a wanted one only in case or spacing spelled as that one."""
    not_yet_found = [name for name in wanted if name not in names]
    respelled = []
    for name in names:
        if name in wanted:
            respelled.append(name)
        else:
            respelled.append(find_column(not_yet_found, name) or name)
    return respelled
