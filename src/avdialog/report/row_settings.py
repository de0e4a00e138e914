"""The settings of a table's rows: their values, and in which of them the rows differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from avdialog.config.hocon import flatten, merge, nested
from avdialog.config.load import setting_names
from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import PLUGIN_SECTIONS
from avdialog.errors import UserError, suggestion
from avdialog.runs.evaluations import IN_SPLIT_NAME, Evaluation
from avdialog.runs.run import Run
from avdialog.scoring.scored import Protocol

ALL = "all"  # stands for every setting in which the rows differ
EDITION = ("dataset.dstc", "dataset.one_reference")  # a column's name tells them, as in `dstc7-1ref`
WINDOW = "input.window"
WINDOW_MARK = "window:"  # in a signature, as in `window:60s` or `window:all`
BASELINE_SECTIONS = ("decode.", "pretrained.", "input.", "extract.")  # the settings that a pretrained model has

Values = dict[str, Any]  # settings, nested


@dataclass(eq=False)
class Entry:
    """An evaluation in a table, with the run that it is of, or None for a pretrained model."""

    evaluation: Evaluation
    run: Run | None = None

    @property
    def protocol(self) -> Protocol:
        return self.evaluation.record.protocol

    @property
    def window(self) -> str | None:
        """How much of the video before a question it was given, or None if no question depends on that."""
        marks = [mark for mark in self.evaluation.record.marks if mark.startswith(WINDOW_MARK)]
        return marks[0].removeprefix(WINDOW_MARK) if marks else None

    @cached_property
    def values(self) -> Values:
        """The settings that it was made with. Of a pretrained model, only the changed ones are known."""
        record = self.evaluation.record
        values = self.run.settings.model_dump(mode="json") if self.run else {}
        for name, value in (record.changed_settings | record.asked_with).items():
            values = merge(values, nested(name, value))
        return values

    def value(self, setting: str) -> Any:
        if setting == WINDOW and self.window:  # a benchmark may have set it
            return self.window
        if self.run or setting in flatten(self.values):
            return value_at(self.values, setting)
        return "default" if setting.startswith(BASELINE_SECTIONS) else "–"


def value_at(values: Values, setting: str) -> Any:
    """A setting's value, or None if it is absent. A plugin goes by its path, and any other block by `yes`."""
    value: Any = values
    for key in setting.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if not isinstance(value, dict):
        return value
    if setting.partition(".")[0] in PLUGIN_SECTIONS and "path" in value:
        return value["path"]
    return "yes" if value else None


def differing(everyone: Sequence[Values], prefix: str = "") -> list[str]:
    """The dotted names of the settings that differ. A block that only some have, such as a stream, counts as one."""
    names = []
    for key in dict.fromkeys(key for values in everyone for key in values):
        theirs = [values.get(key) for values in everyone]
        blocks = [value for value in theirs if isinstance(value, dict) and (value or key != "streams")]
        if len(blocks) == len(theirs):
            names += differing(blocks, f"{prefix}{key}.")
        elif any(value != theirs[0] for value in theirs):
            names.append(prefix + key)
    return names


def differing_in_runs(runs: Iterable[Run]) -> list[str]:
    """The settings that shape results and in which the runs differ, but for the seed."""
    names = differing([values_in(run.settings, Scope.ALL) for run in runs])
    return [name for name in names if name != "seed"]


def without(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The settings, but for the named ones and all inside them."""
    prefixes = tuple(f"{name}." for name in names)
    return {name: value for name, value in settings.items() if not f"{name}.".startswith(prefixes)}


def shown_settings(asked: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """The settings that get a column: those that are asked for, and the window where it differs.

    Like its frames, a window is part of what a system is given, so systems with other windows can be compared.
    The history and the way of choosing an option are part of the protocol, so they make columns of scores.
    """
    names = []
    for name in asked:
        if name == ALL:
            names += _all_differing(entries)
        else:
            _check_known(name, entries)
            names.append(name)
    timed = [entry for entry in entries if entry.window]
    if any(
        one.window != other.window and one.protocol.matches(other.protocol) for one, other in combinations(timed, 2)
    ):
        names.append(WINDOW)
    return [name for name in dict.fromkeys(names) if name not in (*IN_SPLIT_NAME, *EDITION)]


def _all_differing(entries: Sequence[Entry]) -> list[str]:
    names = differing_in_runs(entry.run for entry in entries if entry.run)
    for entry in entries:
        record = entry.evaluation.record
        changed = record.changed_settings if entry.run else record.asked_with
        names += [name for name in changed if name.startswith(BASELINE_SECTIONS)]
    return [name for name in dict.fromkeys(names) if len({str(entry.value(name)) for entry in entries}) > 1]


def _check_known(setting: str, entries: Sequence[Entry]) -> None:
    known = {*setting_names(), *(name for entry in entries for name in flatten(entry.values))}
    if not any(f"{name}.".startswith(f"{setting}.") for name in known):
        raise UserError(f"No row has a setting named {setting}.{suggestion(setting, known)}")
