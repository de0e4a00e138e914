"""Which runs and evaluations go into which row of a paper's table."""

import filecmp
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from avdialog.config.experiment import SHAPING_ENTRIES, SHAPING_SETTINGS, orders_of, saved_setup
from avdialog.config.hocon import flatten
from avdialog.config.scopes import Scope, diff, values_in
from avdialog.config.settings import PLUGIN_SECTIONS
from avdialog.errors import UserError, some_of
from avdialog.report.groups import numbers_by_value
from avdialog.report.labels import Label, Subject, labels_of, plugin_or_setting, short_name, value_labels
from avdialog.report.row_settings import Entry, differing_in_runs, shown_settings, value_at, without
from avdialog.runs.evaluations import (
    SCORES,
    Evaluation,
    EvaluationRecord,
    current_evaluations,
    each_once,
    evaluations_in,
    is_current,
    runs_and_baselines,
)
from avdialog.runs.names import read_name
from avdialog.runs.run import Run, is_run
from avdialog.runs.run_records import weights_fingerprint
from avdialog.runs.siblings import other_settings

log = logging.getLogger(__name__)

# Whether runs are seeds of one system: only if all else that shaped them is the same.


def group_by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs, with those that differ in their seed alone in one group."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [group for group in groups if not any(why_not_seeds(other, run) for other in group)]
        if fitting:
            fitting[0].append(run)
            continue
        for other, *_ in groups:
            # The settings do not show this difference, so it would be a surprise.
            if list(diff(other.settings, run.settings, SHAPING_SETTINGS)) == ["seed"]:
                reason = why_not_seeds(other, run)
                log.warning("%s and %s are not taken as seeds of one system: %s.", other.folder, run.folder, reason)
        groups.append([run])
    return groups


def name_of_group(group: Sequence[Run]) -> str:
    """What the runs' names share, without their seeds or the overrides in a default name."""
    stems = [read_name(run.name).stem for run in group]
    if len(set(stems)) == 1:
        return stems[0]
    pairs = zip(group, stems, strict=True)
    unseeded = [re.sub(rf"(seed.?)?{run.settings.seed}$", "", stem) for run, stem in pairs]
    return os.path.commonprefix(unseeded).rstrip("-_ ") or stems[0]  # noqa: RUF071


def why_not_seeds(first: Run, second: Run) -> str | None:
    """How two runs differ in more than their seed, or None if they do not."""
    if first.settings.seed == second.settings.seed:
        return "they have the same seed"
    if first.record.experiment != second.record.experiment:
        return _how_experiments_differ(first, second)
    if first.record.imported_from or second.record.imported_from:
        return "the training of an imported run is not known"
    if first.unfinished() != second.unfinished():
        return "they differ in their progress"
    return None


def _how_experiments_differ(first: Run, second: Run) -> str:
    settings = [name for name in diff(first.settings, second.settings, SHAPING_SETTINGS) if name != "seed"]
    if settings:
        return f"they differ in {some_of(settings, 3)}"
    entries = [SHAPING_ENTRIES[name] for name in _differing(dict(first.record), dict(second.record), SHAPING_ENTRIES)]
    if entries:
        return f"they differ in their {', '.join(entries)}"
    ours = saved_setup(first.folder / "backbone")
    theirs = saved_setup(second.folder / "backbone")
    setup = _differing(ours, theirs, ours | theirs)
    if setup:
        return f"their backbones differ in {some_of(setup, 3)}"
    if orders_of(first.settings) != orders_of(second.settings):
        return "they differ in the order of their plugins"
    return "they differ in what an export leaves out, or which checkpoint it is of"


def _differing(first: dict[str, Any], second: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [name for name in names if first.get(name) != second.get(name)]


def is_copy(first: Run, second: Run) -> bool:
    """Whether two folders hold one run: the same record, and the same weights. One may be the other's export."""
    if not all({"best", "last"} & set(run.checkpoints) for run in (first, second)):
        return False
    if first.is_export != second.is_export:  # an export's record and file leave much out
        ours, theirs = ((run.record.experiment, weights_fingerprint(run.checkpoint())) for run in (first, second))
        return ours == theirs and first.settings.seed == second.settings.seed
    return first.record == second.record and filecmp.cmp(first.checkpoint(), second.checkpoint(), shallow=False)


# Rows.


@dataclass
class Row:
    """A system: its runs' evaluations, or a baseline's."""

    label: Label
    entries: list[Entry]
    runs: list[Run] = field(default_factory=list)
    values: dict[str, Label] = field(default_factory=dict)  # by each setting that has a column
    are_seeds: bool = True  # False once a column averages anything else

    @property
    def name(self) -> str:
        """Its label with its values, which no other row has."""
        return str(self.label.adding(*(f"{short_name(setting)}={value}" for setting, value in self.values.items())))

    @property
    def folders(self) -> list[Path]:
        return [run.folder for run in self.runs] or [entry.evaluation.folder for entry in self.entries]


def find_rows(
    places: Sequence[Path], systems: Mapping[str, Sequence[Path]], settings: Sequence[str]
) -> tuple[list[Row], list[str]]:
    """A row for each system that is in the places, and then for each that is named, and the settings to show.

    A system that was evaluated with several values of these settings gets a row for each.
    """
    runs, entries = _read_places(places)
    found = _rows_of_runs(runs, entries) + _rows_of_baselines([entry for entry in entries if not entry.run])
    found.sort(key=lambda row: _position(row.folders[0], places))
    named = []
    for name, theirs in systems.items():
        runs, entries = _read_places(theirs)
        named.append(Row(Label(name), entries, runs))

    shown = shown_settings(settings, [entry for row in found + named for entry in row.entries])
    subjects = [_subject(row, found, shown) for row in found]
    for row, label in zip(found, labels_of(subjects, taken=systems), strict=True):
        row.label = label
    return _with_values(found + named, shown), shown


def _read_places(places: Sequence[Path]) -> tuple[list[Run], list[Entry]]:
    """The runs and evaluations in the places: runs, baselines, folders of both, or single evaluations."""
    single = [Evaluation(place) for place in each_once(places) if (place / SCORES).exists() and not is_run(place)]
    whole = [place for place in places if not (place / SCORES).exists() or is_run(place)]
    runs, baselines = runs_and_baselines(whole)
    entries = [Entry(evaluation, run) for run in runs for evaluation in _plain_ones_first(current_evaluations(run))]
    entries += [Entry(evaluation) for folder in baselines for evaluation in _plain_ones_first(evaluations_in(folder))]

    by_folder = {run.folder.resolve(): run for run in runs}
    for evaluation in single:
        folder = evaluation.folder.resolve()
        if any(entry.evaluation.folder.resolve() == folder for entry in entries):
            continue
        run = None
        if not evaluation.record.pretrained:
            run = by_folder.setdefault(folder.parent, _run_of(evaluation))
        entries.append(Entry(evaluation, run))
    return list(by_folder.values()), entries


def _plain_ones_first(evaluations: list[Evaluation]) -> list[Evaluation]:
    """In the order of their changed settings, which the hashes in their folders' names would shuffle."""

    def order(evaluation: Evaluation) -> tuple[int, str]:
        changed = evaluation.record.changed_settings
        return len(changed), numbers_by_value(json.dumps(changed))

    return sorted(evaluations, key=order)


def _run_of(evaluation: Evaluation) -> Run:
    """The run whose folder holds the evaluation."""
    run = Run(evaluation.folder.parent)
    if not is_current(evaluation.record, run):
        raise UserError(f"{evaluation.folder} is of weights that {run.folder} no longer has. Evaluate it again.")
    return run


def _position(folder: Path, places: Sequence[Path]) -> int:
    """The first place that holds the folder or lies in it. The order counts, as rows are tested against the first."""
    folder = folder.resolve()
    for index, place in enumerate(places):
        if folder.is_relative_to(place.resolve()) or place.resolve().parent == folder:
            return index
    return len(places)


def _rows_of_runs(runs: Sequence[Run], entries: Sequence[Entry]) -> list[Row]:
    originals: list[Run] = []
    for run in runs:
        if not any(is_copy(original, run) for original in originals):
            originals.append(run)
    ending = _shared_ending(runs)
    rows = []
    for group in group_by_seed(originals):
        # A copy joins its original's row, as it may hold evaluations that the original lacks.
        members = group + [run for run in runs if run not in originals and any(is_copy(each, run) for each in group)]
        theirs = [entry for run in members for entry in entries if entry.run is run]
        rows.append(Row(Label(name_of_group(group).removesuffix(ending)), theirs, members))
    return rows


def _shared_ending(runs: Sequence[Run]) -> str:
    """What `--benchmark` adds to a default name, if all runs have trained on that one. It tells no row apart."""
    benchmarks = {run.settings.dataset.name for run in runs}
    return f"-{benchmarks.pop()}" if len(benchmarks) == 1 and None not in benchmarks else ""


def _rows_of_baselines(entries: Sequence[Entry]) -> list[Row]:
    """A row for each model and way of asking it."""
    rows: list[Row] = []
    records = [entry.evaluation.record for entry in entries]
    for entry, record in zip(entries, records, strict=True):
        for row in rows:
            if all(_can_share_a_row(record, other.evaluation.record) for other in row.entries):
                row.entries.append(entry)
                break
        else:
            rows.append(Row(_baseline_label(record, records), [entry]))
    return rows


def _can_share_a_row(first: EvaluationRecord, second: EvaluationRecord) -> bool:
    """Whether one model was asked in one way, on another split or by another protocol."""
    ours, theirs = (
        (each.pretrained, each.served, each.weights, other_settings(each.asked_with)) for each in (first, second)
    )
    return ours == theirs and not (first.split == second.split and first.protocol.matches(second.protocol))


def _baseline_label(model: EvaluationRecord, everyone: Sequence[EvaluationRecord]) -> Label:
    """The model's name, with its owner or folder only if another model's ends alike."""
    name = Path(model.pretrained or "").name
    namesakes = [each for each in everyone if Path(each.pretrained or "").name == name and each.served == model.served]
    if any(each.pretrained != model.pretrained for each in namesakes):
        name = model.pretrained or ""
    return Label(name, ("served",) if model.served else ())


def _subject(row: Row, everyone: Sequence[Row], shown: Sequence[str]) -> Subject:
    """What the row's label should tell."""
    lines = {_line_of(entry, shown) for entry in row.entries} or {()}
    if not row.runs:
        asked_with = other_settings(row.entries[0].evaluation.record.asked_with)
        return Subject(row.label, without(asked_with, shown), row.folders, lines=lines)

    namesakes = [other.runs[0] for other in everyone if other.runs and other.label == row.label]
    names = [name for run in namesakes for name in _settings_in_name(run)] + differing_in_runs(namesakes)
    values = row.runs[0].settings.model_dump(mode="json")
    unshown = without({name: value_at(values, name) for name in names}, shown)
    settings = {plugin_or_setting(name): value for name, value in unshown.items()}
    if len(namesakes) > 1:  # the row that has a plugin says so, which is enough
        settings = {name: value for name, value in settings.items() if not _is_absent_plugin(name, value)}
    return Subject(row.label, settings, row.folders, read_name(row.runs[0].name).has_hash, lines)


def _is_absent_plugin(setting: str, value: Any) -> bool:
    return value is None and setting.partition(".")[0] in PLUGIN_SECTIONS


def _settings_in_name(run: Run) -> list[str]:
    """The overrides that the run's name spells out, but for the seed and those that shape no result."""
    idle = flatten(run.settings.model_dump()).keys() - flatten(values_in(run.settings, Scope.ALL)).keys()
    return [name for name in read_name(run.name).settings if name != "seed" and name not in idle]


def _line_of(entry: Entry, shown: Sequence[str]) -> tuple[str, ...]:
    return tuple(json.dumps(entry.value(setting)) for setting in shown)


def _with_values(systems: Sequence[Row], shown: Sequence[str]) -> list[Row]:
    """Each system's rows: one for each combination of values that it was evaluated with."""
    rows = []
    for system in systems:
        lines = defaultdict(list)
        for entry in system.entries:
            lines[_line_of(entry, shown)].append(entry)
        rows += [replace(system, entries=entries, values={}) for entries in lines.values()] or [system]
    evaluated = [row for row in rows if row.entries]
    for setting in shown:
        labels = value_labels(setting, [row.entries[0].value(setting) for row in evaluated])
        for row, label in zip(evaluated, labels, strict=True):
            row.values[setting] = label
    return rows
