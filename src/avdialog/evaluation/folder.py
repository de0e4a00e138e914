"""An evaluation's folder: its name, and writing to it without losing what an earlier evaluation added."""

import logging
import shutil
from pathlib import Path
from typing import Any

from avdialog.config.load import with_benchmark
from avdialog.config.scopes import ORDER_OF, Scope, diff
from avdialog.config.settings import Settings
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import remove_temporary_files, write_json, write_lines
from avdialog.files.formats import NewerFormatError
from avdialog.inference.answerers.base import Identity
from avdialog.runs.evaluations import (
    ANSWERS,
    DETAILS,
    FILES,
    OWN_REFERENCES,
    QUESTIONS,
    REPORT,
    SCORES,
    Details,
    Evaluation,
)
from avdialog.scoring.scored import METRIC_ORDER, Scored
from avdialog.tasks import get_task
from avdialog.tasks.base import Task

log = logging.getLogger(__name__)

PARTIAL = ".unfinished-"  # begins the name of a folder of partial results
FULL_INPUT = "all"  # the folder in it for the answers of no blind test


def changed_settings(identity: Identity, settings: Settings, task: Task, official: bool) -> dict[str, Any]:
    """What shapes the scores and is not the model's default. Evaluations that differ in it get folders of their own.

    `official` says whether the references are known to be the organisers'.
    """
    defaults = _with_its_benchmark(identity.defaults, settings)
    differences = diff(defaults, settings, Scope.ANSWERS | Scope.SCORES)
    # More metrics leave the others as they are.
    changes = {name: change.after for name, change in differences.items() if not name.startswith("metrics.")}
    changes.pop(ORDER_OF.format("streams"), None)  # it follows from the streams
    if task.split != "test" and changes.keys() & {"dataset.references", "dataset.extra_references"}:
        raise UserError(f"References are for the test split. The {task.split} split is scored against its own answers.")
    for name in task.settings_in_name:
        changes.pop(name, None)
    if "dataset.references" in changes and _are_usual_references(task, defaults, official):
        del changes["dataset.references"]
    if "pretrained" in identity.facts:  # two models may share the last part of their names
        changes["pretrained"] = identity.facts["pretrained"]
    return changes


def _with_its_benchmark(defaults: Settings, settings: Settings) -> Settings:
    """The model's defaults, on the benchmark that `--benchmark` has named. That is no change to count."""
    name = settings.dataset.name
    if name is None or name == defaults.dataset.name:
        return defaults
    try:
        return with_benchmark(defaults, name)
    except UserError:  # a name that is no preset's
        return defaults


def _are_usual_references(task: Task, defaults: Settings, official: bool) -> bool:
    """Whether the references that were named are those that would have been found, or a copy of the official ones."""
    if not task.references:
        return False
    unnamed = task.settings.model_copy(update={"references": defaults.dataset.references})
    usual = get_task(unnamed, task.split).references
    if usual and usual.resolve() == task.references.resolve():
        return True
    return official and not task.settings.one_reference


def check_is_ours(folder: Path) -> None:
    """Refuse a folder whose files of our names were not written by an evaluation."""
    taken = [name for name in FILES if (folder / name).exists()]
    if taken and not _holds_an_evaluation(folder):
        raise UserError(f"{folder} holds {some_of(taken)}, which no evaluation wrote. Give another --out.")


def _holds_an_evaluation(folder: Path) -> bool:
    try:
        earlier = Evaluation.open(folder)
        if earlier.summary or earlier.details():
            return True
    except NewerFormatError:
        raise
    except UserError:
        pass
    report = folder / REPORT
    return any(folder.glob(f"{PARTIAL}*")) or (report.is_file() and b'<table id="questions"' in report.read_bytes())


def earlier_evaluation(folder: Path) -> Evaluation:
    """What is in the folder now. Damaged scores count as none, as they are about to be replaced."""
    try:
        return Evaluation.open(folder)
    except UserError:
        return Evaluation(folder, None)


def keep_earlier_metrics(earlier: Evaluation, scored: Scored) -> None:
    """Add the metrics that an earlier evaluation of the same answers had, and name those that are lost."""
    names = [name for name in earlier.fact("scores") or () if name not in scored.statistics]
    if not names:
        return
    try:
        before = earlier.recorded_or_scored_again()
    except UserError as error:
        log.warning("The earlier %s cannot be kept: %s", some_of(names), error)
        return
    if before.items == scored.items:
        scored.keep_metrics_of(before)
    lost = [name for name in names if name not in scored.statistics and name not in METRIC_ORDER]
    if lost:
        log.warning("The answers have changed, so the earlier %s is gone. Name it again to measure it.", some_of(lost))


def keep_earlier_blind_tests(earlier: Evaluation, summary: dict[str, Any]) -> None:
    """Add to `summary` the blind tests of an earlier evaluation of the same model, questions and references."""
    if not earlier.fact("blind"):
        return
    if earlier.fact("task") == summary["task"] and earlier.references == Evaluation(earlier.folder, summary).references:
        summary["blind"] = earlier.fact("blind")
    else:
        log.warning("The earlier blind tests may be of other weights or data, and are dropped. --blind repeats them.")


def remove_partial_results(partial: Path, with_blind_tests: bool) -> None:
    """Those of interrupted blind tests wait for the next --blind."""
    shutil.rmtree(partial / FULL_INPUT, ignore_errors=True)
    if with_blind_tests or not any(partial.glob("*")):
        shutil.rmtree(partial, ignore_errors=True)


def write_evaluation(evaluation: Evaluation, answers: Any, own_references: Any, details: Details) -> None:
    """Replace all files. The scores go first and come last, so they never stand beside other answers."""
    folder = evaluation.folder
    remove_temporary_files(folder)
    for name in FILES:
        if name not in (ANSWERS, DETAILS):
            (folder / name).unlink(missing_ok=True)
    details.write(folder)
    write_json(folder / ANSWERS, answers)
    write_lines(folder / QUESTIONS, details.per_question())
    if own_references:
        write_json(folder / OWN_REFERENCES, own_references)
    if evaluation.summary:
        write_json(folder / SCORES, evaluation.summary)
