"""Which runs and evaluations go into which row and column of a paper's table."""

import filecmp
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from avdialog.config.experiment import SHAPING_ENTRIES, SHAPING_SETTINGS, orders_of, saved_setup
from avdialog.config.scopes import diff
from avdialog.errors import UserError, some_of
from avdialog.report.groups import numbers_by_value
from avdialog.runs.evaluations import (
    SCORES,
    Evaluation,
    EvaluationRecord,
    current_evaluations,
    evaluations_in,
    name_with_checkpoint,
    name_with_history,
    runs_and_baselines,
)
from avdialog.runs.run import Run
from avdialog.runs.siblings import other_settings
from avdialog.scoring.scored import Protocol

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
    """What the runs' names share, which may be nothing."""
    if len(group) == 1:
        return group[0].name
    return os.path.commonprefix([run.name for run in group]).rstrip("-_ ")  # noqa: RUF071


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
    """Whether two folders hold one run: the same record, and the same weights."""
    have_weights = all({"best", "last"} & set(run.checkpoints) for run in (first, second))
    if first.record != second.record or not have_weights:
        return False
    return filecmp.cmp(first.checkpoint(), second.checkpoint(), shallow=False)


# Rows and columns.

SETTINGS_HASH = re.compile(r"-[0-9a-f]{6}$")  # ends the name of a folder whose evaluation changed some settings


@dataclass
class Row:
    """A system: its runs, or a baseline's evaluations."""

    name: str
    runs: list[Run] = field(default_factory=list)
    baselines: list[Evaluation] = field(default_factory=list)
    are_seeds: bool = True  # False once a column averages anything else


Column = dict[str, list[Evaluation]]  # by each row's name, the evaluations that its score is the mean of


def find_rows(places: Sequence[Path], systems: Mapping[str, Sequence[Path]]) -> list[Row]:
    """A row for each system that is in the places, and then for each that is named."""
    rows: list[Row] = []

    def add(row: Row, other_name: str) -> None:
        if not row.name or row.name in systems or any(row.name == other.name for other in rows):
            row.name = other_name
        rows.append(row)

    runs, baselines = runs_and_baselines(places)
    originals: list[Run] = []
    for run in runs:
        if not any(is_copy(original, run) for original in originals):
            originals.append(run)
    found: list[tuple[Row, Path]] = []
    for group in group_by_seed(originals):
        # A copy joins its original's row, as it may hold evaluations that the original lacks.
        copies = [run for run in runs if run not in originals and any(is_copy(each, run) for each in group)]
        found.append((Row(name_of_group(group), group + copies), group[0].folder))
    baseline_rows = _baseline_rows([evaluation for folder in baselines for evaluation in evaluations_in(folder)])
    found += [(row, row.baselines[0].folder) for row in baseline_rows]
    for row, folder in sorted(found, key=lambda entry: _position(entry[1], places)):
        add(row, str(folder))
    for name, theirs in systems.items():
        single = [path for path in theirs if (path / SCORES).exists() and Evaluation(path).record.pretrained]
        runs, baselines = runs_and_baselines(path for path in theirs if path not in single)
        evaluations = [Evaluation(path) for path in single]
        evaluations += [evaluation for folder in baselines for evaluation in evaluations_in(folder)]
        rows.append(Row(name, runs, evaluations))
    return rows


def _position(folder: Path, places: Sequence[Path]) -> int:
    """Which of the places holds the folder. Rows keep that order, as the others are tested against the first."""
    holding = (index for index, place in enumerate(places) if folder.resolve().is_relative_to(place.resolve()))
    return next(holding, len(places))


def _baseline_rows(evaluations: Sequence[Evaluation]) -> list[Row]:
    """A row for each model and way of asking it. A row has at most one evaluation of each protocol."""
    rows: list[Row] = []
    records = [evaluation.record for evaluation in evaluations]
    for evaluation in evaluations:
        record = evaluation.record
        name = _baseline_name(record, records)
        for row in rows:
            if row.name == name and not any(record.protocol.matches(each.record.protocol) for each in row.baselines):
                row.baselines.append(evaluation)
                break
        else:
            rows.append(Row(name, baselines=[evaluation]))
    return rows


def _baseline_name(model: EvaluationRecord, everyone: Sequence[EvaluationRecord]) -> str:
    """The model's name and the settings that were changed for it. No other model of the table has this name."""
    name = Path(model.pretrained or "").name
    namesakes = [each for each in everyone if Path(each.pretrained or "").name == name and each.served == model.served]
    if any(each.pretrained != model.pretrained for each in namesakes):
        name = model.pretrained or ""

    shown = ["served"] if model.served else []
    if any(each.pretrained == model.pretrained and each.weights != model.weights for each in namesakes):
        shown.append(f"weights {(model.weights or 'unknown')[:7]}")
    shown += [f"{setting}={value}" for setting, value in other_settings(model.asked_with).items()]
    return f"{name} ({', '.join(shown)})" if shown else name


def find_columns(rows: Sequence[Row], asked: Sequence[str]) -> dict[str, Column]:
    """The columns that are asked for, or else all but those with changed settings that only some runs have."""
    runs = {run.folder: run for row in rows for run in row.runs}
    offered = {folder: _by_column(run) for folder, run in runs.items()}
    offered = _apart_by(lambda protocol: protocol.choices, offered)
    offered = _apart_by(lambda protocol: protocol.history, offered)
    examples: dict[str, Evaluation] = {}  # one evaluation of each column
    for theirs in offered.values():
        examples = theirs | examples
    for row in rows:
        for evaluation in row.baselines:
            if not any(evaluation.record.protocol.matches(other.record.protocol) for other in examples.values()):
                name = _column_name(evaluation.record.split, evaluation)
                examples[_column_name(evaluation.folder.name, evaluation) if name in examples else name] = evaluation

    names = _asked_columns(examples, asked) if asked else _default_columns(examples, offered)
    unknown = [wanted for wanted in asked if not _asked_columns(examples, [wanted])]
    if unknown or not names or any(theirs.keys().isdisjoint(names) for theirs in offered.values()):
        found = [f"{folder} has {_with_changes(theirs) or 'none'}" for folder, theirs in offered.items()]
        raise UserError(
            f"The runs do not share {' and '.join(asked or ['any evaluation'])}: "
            f"{'; '.join(found) or 'there are ' + ', '.join(examples)}. "
            "Run `avdialog evaluate`, or name only the runs for the table. "
            "An evaluation with other settings joins a column if it is made with --out RUN/COLUMN."
        )

    columns: dict[str, Column] = {name: {} for name in names}
    for row in rows:
        for name in names:
            entries = [(run, offered[run.folder][name]) for run in row.runs if name in offered[run.folder]]
            protocol = examples[name].record.protocol
            baselines = [each for each in row.baselines if each.record.protocol.matches(protocol)]
            if entries or baselines:
                columns[name][row.name] = _cell(row, entries, baselines)
        if all(row.name not in column for column in columns.values()):
            log.warning("%s is left out, as it has no evaluation on %s.", row.name, " or ".join(names))
    return columns


def _with_changes(evaluations: Mapping[str, Evaluation]) -> str:
    """The evaluations' names, each with the settings that were changed for it."""
    described = []
    for name, evaluation in evaluations.items():
        changed = evaluation.record.changed_settings
        described.append(f"{name} (with another {some_of(list(changed), 3)})" if changed else name)
    return ", ".join(described)


def _by_column(run: Run) -> dict[str, Evaluation]:
    """A run's evaluations by their columns' names, such as `dstc7`, `val-last`, `val-own` or `simmc2-val`."""
    found = {}
    for evaluation in current_evaluations(run):
        name = name_with_checkpoint(evaluation, run)
        found[_column_name(name, evaluation)] = evaluation
    return found


def _apart_by(
    way_of: Callable[[Protocol], str | None], offered: dict[Path, dict[str, Evaluation]]
) -> dict[Path, dict[str, Evaluation]]:
    """Split a column whose runs were asked in several ways, as into `test-letter` and `test-likelihood`."""
    ways = defaultdict(set)
    for theirs in offered.values():
        for name, evaluation in theirs.items():
            ways[name].add(way_of(evaluation.record.protocol))
    apart: dict[Path, dict[str, Evaluation]] = {folder: {} for folder in offered}
    for folder, theirs in offered.items():
        for name, evaluation in theirs.items():
            way = way_of(evaluation.record.protocol)
            apart[folder][f"{name}-{way}" if way and len(ways[name]) > 1 else name] = evaluation
    return apart


def _column_name(name: str, evaluation: Evaluation) -> str:
    name = name_with_history(name, evaluation)
    benchmark = evaluation.record.protocol.benchmark
    if benchmark in ("plain", "choices") or name.startswith(benchmark):
        return name
    return f"{benchmark}-{name}"


def _asked_columns(examples: dict[str, Evaluation], asked: Sequence[str]) -> list[str]:
    """The columns that have the asked names, or whose folders do."""
    names = []
    for wanted in asked:
        for name, example in sorted(examples.items()):
            # Where own history is a benchmark's protocol, the column's name says so, and the split's does not.
            is_its_split = wanted == example.record.split and name == name_with_history(wanted, example)
            if wanted in (name, example.folder.name) or is_its_split:
                names.append(name)
    return list(dict.fromkeys(names))


def _default_columns(examples: dict[str, Evaluation], offered: dict[Path, dict[str, Evaluation]]) -> list[str]:
    names = []
    left_out = []
    for name in sorted(examples, key=numbers_by_value):
        if SETTINGS_HASH.search(name) and not all(name in theirs for theirs in offered.values()):
            left_out.append(name)
        else:
            names.append(name)
    if left_out:
        log.info("Left out, as only some runs have them; --on names them: %s.", ", ".join(left_out))
    return names


def _cell(row: Row, entries: list[tuple[Run, Evaluation]], baselines: list[Evaluation]) -> list[Evaluation]:
    """Each measurement once. If they are not seeds of one system, a warning says why."""
    distinct: dict[object, Evaluation] = {}
    for evaluation in [evaluation for _, evaluation in entries] + baselines:
        original = distinct.setdefault(evaluation.measurement(), evaluation)
        if original is not evaluation:
            log.warning("%s counts once in %s, as %s is a copy.", original.folder, row.name, evaluation.folder)
    evaluations = list(distinct.values())

    runs = {evaluation.folder: run for run, evaluation in entries}
    for first, second in combinations(evaluations, 2):
        if first.folder in runs and second.folder in runs:
            reason = why_not_seeds(runs[first.folder], runs[second.folder])
            reason = reason or _why_not_alike(first.record, second.record)
        else:
            reason = "a pretrained model has no seeds"
        if reason:
            log.warning(
                "%s averages %s and %s, which are not seeds of one system: %s.",
                row.name,
                first.folder,
                second.folder,
                reason,
            )
            row.are_seeds = False
            break
    return evaluations


def _why_not_alike(first: EvaluationRecord, second: EvaluationRecord) -> str | None:
    """How two runs were evaluated differently, or None if they were not."""
    if first.changed_settings != second.changed_settings or first.code != second.code:
        return "they were evaluated with other settings or code"
    if first.data and second.data and first.data != second.data:
        return "they were evaluated with other dialogs or features"
    if (first.checkpoint, first.mean_of) != (second.checkpoint, second.mean_of):
        return "they were evaluated with other checkpoints"
    return None
