"""The times in a file's rows, turns and messages: which keys hold them, and what their cells mean."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from avdialog.config.settings import ColumnSettings
from avdialog.dialog.time import read_time, with_times_read
from avdialog.dialog.turns import Turn
from avdialog.errors import UserError
from avdialog.files.tables import find_column
from avdialog.tasks.table_columns import TIMES

Times = dict[str, Any]  # the seconds of those of `time`, `start` and `end` that are given

# The usual names, without their spacing and unit: `Start Time (s)` and `startTime` are both `starttime`.
_OF_A_STRETCH = "{0} {0}time {0}timestamp time{0} video{0} video{0}time clip{0} clip{0}time"
USUAL_NAMES = {
    "time": "time timestamp questiontime questiontimestamp timestampquestion querytime asktime askedat".split(),  # noqa: SIM905
    "start": [*_OF_A_STRETCH.format("start").split(), "begin", "begintime"],
    "end": [*_OF_A_STRETCH.format("end").split(), "stop", "stoptime"],
}
_SECONDS = re.compile(r"\b(in )?(s|secs?|seconds?)\b")
_OTHER_UNITS = {
    "milliseconds": re.compile(r"\b(in )?(ms|msecs?|millis|milliseconds?)\b"),
    "minutes": re.compile(r"\b(in )?(mins?|minutes?)\b"),
    "frames": re.compile(r"\b(in )?frames?( (idx|index|id|no|num|number))?\b(?! time)"),
}
_BLANKS = ("", "nan", "NaN", "NaT", "None", "null", "<NA>")  # as data frames write them


class TimeReader:
    """Reads one file's times, under the keys that `dataset.columns` names or else under usual ones."""

    def __init__(self, columns: ColumnSettings) -> None:
        self.named: dict[str, str | None] = {name: getattr(columns, name) for name in TIMES}
        self.taken = [column for _, column in columns if isinstance(column, str) and column]  # such as a span's
        self.keys_read: dict[str, str] = {}  # the last under which each kind of time was found
        self.has_ignored = False  # whether it has met a time that the settings switch off
        self.kind_of = cache(self._kind_of)

    def is_read(self, key: str) -> str | None:
        """The kind of time that a column holds, unless that is switched off."""
        kind = self.kind_of(key)
        return kind if kind and self.named[kind] != "" else None

    def read(self, cells: Mapping[str, Any], place: str) -> Times:
        """The times of a row, a turn or a message. A key that the settings name goes before any with a usual name."""
        timed = {key: cell for key, cell in cells.items() if self.kind_of(key)}
        times = {}
        for kind in TIMES if timed else ():
            keys = [key for key in timed if self.kind_of(key) == kind]
            named = find_column(keys, self.named[kind] or "")
            filled = {key: timed[key] for key in ([named] if named else keys) if not _is_blank(timed[key])}
            if self.named[kind] == "":
                self.has_ignored |= any(map(_is_time, filled.values()))
            elif filled:
                times[kind] = self._seconds(kind, filled, place)
        return times

    def _kind_of(self, key: str) -> str | None:
        """Whether a key holds a `time`, a `start` or an `end`."""
        for kind, named in self.named.items():
            if named and find_column([str(key)], named):
                return kind
        if find_column(self.taken, str(key)):
            return None
        words = _words(str(key))
        for unit in (_SECONDS, *_OTHER_UNITS.values()):
            words = unit.sub("", words)
        return next((kind for kind, names in USUAL_NAMES.items() if words.replace(" ", "") in names), None)

    def _seconds(self, kind: str, cells: dict[str, Any], place: str) -> float | None:
        """The one time that the cells give. Frames beside seconds say nothing more, and are passed over."""
        switch_off = f'dataset.columns.{kind}=""'
        in_seconds = [key for key in cells if not _other_unit(key)]
        if not in_seconds:
            key = next(iter(cells))
            raise UserError(
                f"{place}: {key} counts {_other_unit(key)}, and times are read in seconds. Add a column {kind} that "
                f"has those. To give a model the video regardless of it, set {switch_off}."
            )
        key, *others = in_seconds
        self.keys_read[kind] = key
        if any(cells[other] != cells[key] for other in others):
            raise UserError(
                f"{place}: the {kind} may be in {' or in '.join(in_seconds)}. "
                f"Say which with dataset.columns.{kind}, or set {switch_off}."
            )
        try:
            return _read_cell(cells[key], f"{place}: {key}")
        except UserError as error:
            raise UserError(f"{error} If {key} holds something else, set {switch_off}.") from None


def with_times(turn: Turn, times: Times, place: str) -> Turn:
    """The turn with these times, if they are in order."""
    return with_times_read(turn._replace(**times), place) if times else turn


def with_times_of_row(turns: Sequence[Turn], row: Times, place: str) -> list[Turn]:
    """A row's turns. Its times are those of the last, and bound the turns just before it that have none."""
    for kind, seconds in row.items():
        if getattr(turns[-1], kind) not in (None, seconds):
            raise UserError(f"{place}: the row and its last message differ in their {kind}. Leave one of them out.")
    timed = [with_times(turns[-1], row, place)]
    for turn in reversed(turns[:-1]):
        if turn.time is not None:
            row = {}
        missing = {kind: seconds for kind, seconds in row.items() if kind == "time" or not turn.is_timed}
        timed.append(with_times(turn, missing, place))
    return timed[::-1]


def _words(key: str) -> str:
    """Such as `start time s`, for `startTime (s)`. A hint such as `mm:ss` is left out."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:\b(h+:)?m(m|in)?:s(s|ec)?\b)", " ", key)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _other_unit(key: str) -> str | None:
    """What a column counts by its name, if that is not seconds."""
    return next((unit for unit, pattern in _OTHER_UNITS.items() if pattern.search(_words(key))), None)


def _is_blank(cell: Any) -> bool:
    return cell is None or str(cell).strip() in _BLANKS


def _read_cell(cell: Any, place: str) -> float | None:
    if isinstance(cell, str):
        cell = cell.strip().removeprefix("0 days ")  # pandas' durations
        cell = re.sub(r"^(\d+),(\d\d?|\d{4,})$", r"\1.\2", cell)  # a decimal comma, unless it may mark thousands
    return read_time(cell, place)


def _is_time(cell: Any) -> bool:
    try:
        _read_cell(cell, "")
    except UserError:
        return False
    return True
