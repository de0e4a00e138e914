"""Which evaluations go into which column of scores in a paper's table."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.report.groups import numbers_by_value
from avdialog.report.labels import Label, Subject, labels_of
from avdialog.report.paper_rows import Row, why_not_seeds
from avdialog.report.row_settings import Entry, without
from avdialog.runs.evaluations import (
    IN_SPLIT_NAME,
    Evaluation,
    EvaluationRecord,
    name_with_checkpoint,
    name_with_history,
    name_with_limit,
)
from avdialog.scoring.scored import Protocol

log = logging.getLogger(__name__)

SETTINGS_HASH = re.compile(r"-[0-9a-f]{6}$")  # ends the name of a folder whose evaluation changed some settings


@dataclass
class Column:
    """Evaluations on one split that can be set against each other."""

    label: Label
    entries: list[Entry]  # of runs, or of the baseline that began it. Other baselines join it by their protocol
    settings: dict[str, Any] = field(default_factory=dict)  # that set it apart
    is_usual: bool = True  # False for a further column of its split, such as one with changed settings
    cells: dict[str, list[Evaluation]] = field(default_factory=dict)  # by each row's name, what its score is a mean of

    @property
    def protocol(self) -> Protocol:
        return self.entries[0].protocol

    @property
    def is_trial(self) -> bool:
        """Whether only the split's first dialogs were asked."""
        return bool(self.entries[0].evaluation.record.limit)

    def has(self, run_entries: Sequence[Entry]) -> bool:
        return any(entry in self.entries for entry in run_entries)


def find_columns(rows: Sequence[Row], asked: Sequence[str], shown: Sequence[str]) -> dict[str, Column]:
    """The columns that are asked for, or else all but the unusual ones that only some runs have.

    The `shown` settings tell rows apart, so changing one in an evaluation makes no further column.
    """
    columns = _columns_of_runs([entry for row in rows for entry in row.entries if entry.run], shown)
    columns = _apart_by(lambda protocol: protocol.choices, columns)
    columns = _apart_by(lambda protocol: protocol.history, columns)
    columns = [part for column in columns for part in _apart_by_questions(column, shown)]
    for row in rows:
        _add_columns_of_baseline(row, columns)
    _label(columns)
    columns.sort(key=lambda column: (numbers_by_value(column.label.name), numbers_by_value(str(column.label))))

    offered: dict[Path, list[Entry]] = {run.folder: [] for row in rows for run in row.runs}
    for row in rows:
        for entry in row.entries:
            if entry.run:
                offered[entry.run.folder].append(entry)
    chosen = _choose(columns, asked, offered)

    for row in rows:
        for column in chosen:
            entries = [entry for entry in row.entries if entry.run and entry in column.entries]
            entries += _baselines_in(column, row)
            if entries:
                column.cells[row.name] = _cell(row, entries)
        if all(row.name not in column.cells for column in chosen):
            names = " or ".join(str(column.label) for column in chosen)
            log.warning("%s is left out, as it has no evaluation on %s.", row.name, names)
    return {str(column.label): column for column in chosen}


def _columns_of_runs(entries: Sequence[Entry], shown: Sequence[str]) -> list[Column]:
    """A column for each name of a folder, such as `dstc7` or `val-last`, and each change that a hash stands for."""
    columns: dict[str, Column] = {}
    for entry in entries:
        assert entry.run is not None
        record = entry.evaluation.record
        name = name_with_checkpoint(entry.evaluation, entry.run)
        changes = without(record.changed_settings, IN_SPLIT_NAME)
        changes |= {f"code of {setting}": "changed" for setting in record.code}
        code = {}
        if changes and SETTINGS_HASH.search(name):
            name = SETTINGS_HASH.sub("", name)
            changes = without(changes, shown)
            code = record.code
        else:  # --out has chosen its column
            changes = {}
        name = _column_name(name, entry.evaluation)
        is_usual = not (changes or SETTINGS_HASH.search(name))  # the first release recorded no changes
        key = json.dumps([name, changes, code], sort_keys=True)
        columns.setdefault(key, Column(Label(name), [], changes, is_usual)).entries.append(entry)
    return list(columns.values())


def _column_name(name: str, evaluation: Evaluation) -> str:
    """Such as `dstc7`, `val-last`, `val-own`, `val-first10` or `simmc2-val`."""
    name = name_with_limit(name_with_history(name, evaluation), evaluation)
    benchmark = evaluation.record.protocol.benchmark
    if benchmark in ("plain", "choices") or name.startswith(benchmark):
        return name
    return f"{benchmark}-{name}"


def _apart_by(way_of: Callable[[Protocol], str | None], columns: Sequence[Column]) -> list[Column]:
    """Split a column whose runs were asked in several ways, as into `test-letter` and `test-likelihood`."""
    parts = []
    for column in columns:
        ways = defaultdict(list)
        for entry in column.entries:
            ways[way_of(entry.protocol)].append(entry)
        for way, entries in ways.items():
            label = Label(f"{column.label.name}-{way}") if way and len(ways) > 1 else column.label
            parts.append(replace(column, label=label, entries=entries, cells={}))
    return parts


def _apart_by_questions(column: Column, shown: Sequence[str]) -> list[Column]:
    """Split a column by a shown setting that changes which questions are asked, such as `dataset.holdout`."""
    if _ask_the_same(column.entries):
        return [column]
    for setting in shown:
        groups = defaultdict(list)
        for entry in column.entries:
            groups[json.dumps(entry.value(setting))].append(entry)
        if all(map(_ask_the_same, groups.values())):
            return [
                replace(column, entries=entries, settings=column.settings | {setting: json.loads(value)}, cells={})
                for value, entries in groups.items()
            ]
    return [column]  # which comparing them will refuse


def _ask_the_same(entries: Sequence[Entry]) -> bool:
    return all(entry.protocol.matches(entries[0].protocol) for entry in entries)


def _add_columns_of_baseline(row: Row, columns: list[Column]) -> None:
    """Add a column for each of the row's evaluations of a pretrained model that fits in none."""
    for entry in row.entries:
        if entry.run or any(entry in _baselines_in(column, row) for column in columns):
            continue
        record = entry.evaluation.record
        label = Label(_split_of(entry))
        settings = without(record.changed_settings, [*record.asked_with, *IN_SPLIT_NAME])
        columns.append(Column(label, [entry], settings, is_usual=all(label != other.label for other in columns)))


def _baselines_in(column: Column, row: Row) -> list[Entry]:
    """The row's evaluations of a pretrained model that have the column's protocol.

    If one file was evaluated as several splits, each goes to the column of its name.
    """
    fitting = [entry for entry in row.entries if not entry.run and entry.protocol.matches(column.protocol)]
    splits = [_split_of(entry) for entry in fitting]
    split = column.label.name if column.label.name in splits else next(iter(splits), None)
    return [entry for entry in fitting if _split_of(entry) == split]


def _split_of(entry: Entry) -> str:
    return _column_name(entry.evaluation.record.split, entry.evaluation)


def _label(columns: Sequence[Column]) -> None:
    """Add to the columns' labels what sets them apart."""
    uses = Counter(column.label for column in columns)
    subjects = []
    for column in columns:
        is_alone = column.is_usual and uses[column.label] == 1
        folders = [entry.evaluation.folder for entry in column.entries]
        subjects.append(Subject(column.label, {} if is_alone else column.settings, folders))
    for column, label in zip(columns, labels_of(subjects), strict=True):
        hides_changes = label.note and not label.details  # a table is pasted without its notes
        column.label = label.adding("modified") if hides_changes else label


def _choose(columns: list[Column], asked: Sequence[str], offered: dict[Path, list[Entry]]) -> list[Column]:
    """`offered` has each run's evaluations, by its folder. Every run must have one in some column."""
    chosen: list[Column] = []
    for wanted in asked:
        chosen += [column for column in columns if wanted in _spellings(column) and column not in chosen]
    if not asked:
        chosen = _default_columns(columns, offered)

    unknown = [wanted for wanted in asked if not any(wanted in _spellings(column) for column in chosen)]
    if chosen and not unknown:  # then only the runs that lack them are at fault
        offered = {run: theirs for run, theirs in offered.items() if not any(column.has(theirs) for column in chosen)}
        if not offered:
            return chosen
    found = [f"{folder} has {_with_changes(theirs) or 'none'}" for folder, theirs in offered.items()]
    raise UserError(
        f"The runs do not share {' and '.join(asked or ['any evaluation'])}: "
        f"{'; '.join(found) or 'there are ' + ', '.join(str(column.label) for column in columns)}. "
        "Run `avdialog evaluate`, or name only the runs for the table. An evaluation with other settings "
        "joins a column if --setting names those, or if it is made with --out RUN/COLUMN."
    )


def _default_columns(columns: list[Column], offered: dict[Path, list[Entry]]) -> list[Column]:
    shared = [column for column in columns if column.is_usual or all(map(column.has, offered.values()))]
    chosen = [column for column in shared if not column.is_trial] or shared
    left_out = [str(column.label) for column in columns if column not in chosen]
    if left_out:
        log.info("Not shown unless --on names them: %s.", ", ".join(left_out))
    return chosen


def _spellings(column: Column) -> set[str]:
    """The names by which a column can be asked for."""
    names = {str(column.label)}
    for entry in column.entries:
        evaluation = entry.evaluation
        names |= {evaluation.folder.name, _column_name(evaluation.folder.name, evaluation)}
        if column.is_usual:
            names |= {column.label.name, SETTINGS_HASH.sub("", evaluation.folder.name)}
            # Where own history is a benchmark's protocol, the column's name says so, and the split's does not.
            if column.label.name == name_with_history(evaluation.record.split, evaluation):
                names.add(evaluation.record.split)
    return names


def _with_changes(entries: Sequence[Entry]) -> str:
    """The evaluations' names, each with the settings that were changed for it."""
    described = []
    for entry in entries:
        name = entry.evaluation.folder.name
        changed = without(entry.evaluation.record.changed_settings, IN_SPLIT_NAME)
        described.append(f"{name} (with another {some_of(list(changed), 3)})" if changed else name)
    return ", ".join(described)


def _cell(row: Row, entries: Sequence[Entry]) -> list[Evaluation]:
    """Each measurement once. If they are not seeds of one system, a warning says why."""
    distinct: dict[object, Entry] = {}
    for entry in entries:
        original = distinct.setdefault(entry.evaluation.measurement(), entry)
        if original is not entry:
            folders = original.evaluation.folder, entry.evaluation.folder
            log.warning("%s counts once in %s, as %s is a copy.", folders[0], row.name, folders[1])

    for first, second in combinations(distinct.values(), 2):
        if first.run and second.run:
            reason = why_not_seeds(first.run, second.run)
            reason = reason or _why_not_alike(first.evaluation.record, second.evaluation.record)
        else:
            reason = "a pretrained model has no seeds"
        if reason:
            message = "%s averages %s and %s, which are not seeds of one system: %s."
            log.warning(message, row.name, first.evaluation.folder, second.evaluation.folder, reason)
            row.are_seeds = False
            break
    return [entry.evaluation for entry in distinct.values()]


def _why_not_alike(first: EvaluationRecord, second: EvaluationRecord) -> str | None:
    """How two runs were evaluated differently, or None if they were not."""
    if first.changed_settings != second.changed_settings or first.code != second.code:
        return "they were evaluated with other settings or code"
    if first.data and second.data and first.data != second.data:
        return "they were evaluated with other dialogs or features"
    if (first.checkpoint, first.mean_of) != (second.checkpoint, second.mean_of):
        return "they were evaluated with other checkpoints"
    return None
