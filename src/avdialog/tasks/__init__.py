"""The benchmarks. Each has one file with its reader, answer format, references, metrics and published rows."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import DatasetSettings, PluginSettings, Split
from avdialog.errors import UserError
from avdialog.files.tables import is_table, read_table
from avdialog.files.text import read_json
from avdialog.scoring.statistics import Item, Scored
from avdialog.tasks.avsd import AvsdScorer, AvsdTask, DialogTask
from avdialog.tasks.base import Scorer, Task
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import NextQaScorer, NextQaTask
from avdialog.tasks.nextqa_choice import OPTIONS, NextQaChoiceTask
from avdialog.tasks.questions import QuestionScorer, QuestionTask
from avdialog.tasks.simmc import SimmcTask
from avdialog.tasks.table import TableTask

TASKS: dict[str, Any] = {
    "avsd": AvsdTask,
    "nextqa": NextQaTask,
    "nextqa_choice": NextQaChoiceTask,
    "music_avqa": MusicAvqaTask,
    "simmc": SimmcTask,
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
    path: Path,
    dstc: int | None = None,
    durations: Path | None = None,
    extra_references: Path | None = None,
    answers: Any = None,
    task: str | None = None,
) -> Scorer:
    """The scorer of the named task, or of whichever benchmark a file of references belongs to.

    NExT-QA's multiple-choice table also serves as references for free text, so there the `answers` decide.
    """
    if task:
        found = plugin("--task", task)
        if not (isinstance(found, type) and issubclass(found, QuestionTask)):
            raise UserError(f"--task {task} must name a subclass of avdialog.QuestionTask.")
        return QuestionScorer(found, path)
    if is_table(path):
        first = next(iter(answers.values()), None) if isinstance(answers, dict) else None
        is_text = isinstance(first, dict) and "prediction" not in first and "answer" not in first
        has_options = any(OPTIONS[0] in row for row in read_table(path, [], ["video", "question", *OPTIONS])[:1])
        if has_options and not is_text and not extra_references:
            return QuestionScorer(NextQaChoiceTask, path)
        return NextQaScorer(path, extra_references)
    if extra_references:
        raise UserError(f"Extra references are for NExT-QA, whose references are a CSV file; {path} is not.")
    content = read_json(path)
    for known in (SimmcTask, MusicAvqaTask):
        if known.recognises(content):
            return QuestionScorer(known, path)
    return AvsdScorer(content, path, dstc, durations)


def own_metrics(named: Mapping[str, PluginSettings]) -> dict[str, Callable[[Item], float]]:
    """The user's metrics as functions of an item. Each takes the answer and references, and more by name."""

    def metric(name: str, own: PluginSettings) -> Callable[[Item], float]:
        function = plugin(f"metrics.{name}", own.path)
        offered = dict.fromkeys(["question", "video", "kind"])
        bound = with_options(f"metrics.{name}", function, own.options, 2, **offered)
        wanted = [key for key in offered if key in getattr(bound, "keywords", ()) and key not in own.options]
        return lambda item: bound(item.answer, item.references, **{key: getattr(item, key) for key in wanted})

    return {name: metric(name, own) for name, own in named.items()}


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
    content, (seconds, extra) = read_json(Path(answers)), (p and Path(p) for p in (durations, extra_references))
    scorer = open_references(Path(references), dstc, seconds or None, extra or None, content)
    return scorer.score(content, Path(answers), meteor)
