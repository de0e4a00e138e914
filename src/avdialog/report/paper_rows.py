"""Which evaluations go into which row and column of a paper's table."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from avdialog.errors import UserError, some_of
from avdialog.report.seeds import group_by_seed, is_copy, name_of_group, why_not_seeds
from avdialog.runs.evaluations import SCORES, Evaluation, EvaluationRecord, current_evaluations, evaluations_in
from avdialog.runs.find import name_with_checkpoint, runs_and_baselines
from avdialog.runs.run import Run

log = logging.getLogger(__name__)

SETTINGS_HASH = re.compile(r"-[0-9a-f]{6}$")  # ends the name of a folder whose evaluation changed some settings


@dataclass
class Row:
    """A system: its runs, or a baseline's evaluations."""

    name: str
    runs: list[Run] = field(default_factory=list)
    baselines: list[Evaluation] = field(default_factory=list)


class Cell(NamedTuple):
    """The evaluations that a row's score in a column is the mean of."""

    evaluations: list[Evaluation]
    are_seeds: bool


Column = dict[str, Cell]  # by the row's name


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
    shown += [f"{setting}={value}" for setting, value in model.asked_with.items()]
    return f"{name} ({', '.join(shown)})" if shown else name


def find_columns(rows: Sequence[Row], asked: Sequence[str]) -> dict[str, Column]:
    """The columns that are asked for, or else all but those with changed settings that only some runs have."""
    runs = {run.folder: run for row in rows for run in row.runs}
    offered = {folder: _by_column(run) for folder, run in runs.items()}
    examples: dict[str, Evaluation] = {}  # one evaluation of each column
    for theirs in offered.values():
        examples = theirs | examples
    for row in rows:
        for evaluation in row.baselines:
            if not any(evaluation.record.protocol.matches(other.record.protocol) for other in examples.values()):
                name = _with_benchmark(evaluation.record.split, evaluation)
                examples[_with_benchmark(evaluation.folder.name, evaluation) if name in examples else name] = evaluation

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
                columns[name][row.name] = _cell(row.name, entries, baselines)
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
    """A run's evaluations by their columns' names: `dstc7`, `val-last`, or with a benchmark, `simmc2-val`."""
    found = {}
    for evaluation in current_evaluations(run):
        name = name_with_checkpoint(evaluation, run)
        found[_with_benchmark(name, evaluation)] = evaluation
    return found


def _with_benchmark(name: str, evaluation: Evaluation) -> str:
    benchmark = evaluation.record.protocol.benchmark
    if benchmark in ("plain", "choices") or name.startswith(benchmark):
        return name
    return f"{benchmark}-{name}"


def _asked_columns(examples: dict[str, Evaluation], asked: Sequence[str]) -> list[str]:
    """The columns that have the asked names, or whose folders do."""
    names = []
    for wanted in asked:
        names += [name for name in sorted(examples) if wanted in (name, examples[name].folder.name)]
    return list(dict.fromkeys(names))


def _default_columns(examples: dict[str, Evaluation], offered: dict[Path, dict[str, Evaluation]]) -> list[str]:
    names = []
    left_out = []
    for name in sorted(examples, key=_numbers_by_value):
        if SETTINGS_HASH.search(name) and not all(name in theirs for theirs in offered.values()):
            left_out.append(name)
        else:
            names.append(name)
    if left_out:
        log.info("Left out, as only some runs have them; --on names them: %s.", ", ".join(left_out))
    return names


def _numbers_by_value(name: str) -> str:
    """A key by which dstc7 comes before dstc10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(4), name)


def _cell(row: str, entries: list[tuple[Run, Evaluation]], baselines: list[Evaluation]) -> Cell:
    """Each measurement once. If they are not seeds of one system, a warning says why."""
    distinct: dict[object, Evaluation] = {}
    for evaluation in [evaluation for _, evaluation in entries] + baselines:
        original = distinct.setdefault(evaluation.measurement(), evaluation)
        if original is not evaluation:
            log.warning("%s counts once in %s, as %s is a copy.", original.folder, row, evaluation.folder)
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
                row,
                first.folder,
                second.folder,
                reason,
            )
            return Cell(evaluations, are_seeds=False)
    return Cell(evaluations, are_seeds=True)


def _why_not_alike(first: EvaluationRecord, second: EvaluationRecord) -> str | None:
    """How two runs were evaluated differently, or None if they were not."""
    if first.changed_settings != second.changed_settings or first.code != second.code:
        return "they were evaluated with other settings or code"
    if first.data and second.data and first.data != second.data:
        return "they were evaluated with other dialogs or features"
    if first.checkpoint != second.checkpoint:
        return "they were evaluated with other checkpoints"
    return None
