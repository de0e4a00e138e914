"""The benchmarks. Each has one file with its reader, answer format, references, metrics and published rows."""

from pathlib import Path
from typing import Any

from avdialog.config.plugins import plugin
from avdialog.config.settings import DatasetSettings, Split
from avdialog.errors import UserError
from avdialog.files.tables import is_table
from avdialog.files.text import read_json
from avdialog.scoring.statistics import Scored
from avdialog.tasks.avsd import AvsdScorer, AvsdTask, DialogTask
from avdialog.tasks.base import Scorer, Task
from avdialog.tasks.nextqa import NextQaScorer, NextQaTask, read_questions
from avdialog.tasks.table import TableTask

TASKS: dict[str, Any] = {
    "avsd": AvsdTask,
    "nextqa": NextQaTask,
    "table": TableTask,
    "turn_pickles": "avdialog.compat.turn_pickles.TurnPicklesTask",  # a plugin, as it needs torch
}


def get_task(settings: DatasetSettings, split: Split) -> Task:
    """The task that `dataset.reader` names, for one split. A reader function's dialogs are scored as AVSD's."""
    source = settings.source(split)
    if settings.reader == "avsd" and source and is_table(source):
        return TableTask(settings, split)
    found = plugin("dataset.reader", settings.reader, TASKS)
    is_task = isinstance(found, type) and issubclass(found, Task)
    return found(settings, split) if is_task else DialogTask(settings, split, found)


def open_references(
    path: Path, dstc: int | None = None, durations: Path | None = None, extra_references: Path | None = None
) -> Scorer:
    """The scorer of whichever benchmark a file of references belongs to."""
    if is_table(path):
        return NextQaScorer(read_questions(path, "type"), path, extra_references)
    if extra_references:
        raise UserError(f"Extra references are for NExT-QA, whose references are a CSV file; {path} is not.")
    return AvsdScorer(read_json(path), path, dstc, durations)


def score(
    answers: str | Path,
    references: str | Path,
    *,
    meteor: bool = True,
    dstc: int | None = None,
    durations: str | Path | None = None,
    extra_references: str | Path | None = None,
) -> Scored:
    """The official scores of a file of answers. `dstc` is needed only for references of no known edition."""
    optional = (Path(path) if path else None for path in (durations, extra_references))
    return open_references(Path(references), dstc, *optional).score(read_json(Path(answers)), Path(answers), meteor)
