"""An evaluation's folder: its name, and writing to it without losing what an earlier evaluation added."""

import logging
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from avdialog.config.load import load_settings, with_benchmark, with_its_benchmark
from avdialog.config.scopes import ORDER_OF, Scope, diff
from avdialog.config.settings import History, Settings
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import remove_temporary_files, replacing, write_json, write_lines
from avdialog.files.formats import NewerFormatError, fingerprint
from avdialog.files.text import read_json
from avdialog.inference.answerers.answerer import Answerer
from avdialog.migrate import EARLIER, OWN_SCORES
from avdialog.runs.evaluations import (
    ANSWERS,
    DETAILS,
    FILES,
    IN_SPLIT_NAME,
    OWN_REFERENCES,
    QUESTIONS,
    REPORT,
    SCORES,
    Details,
    Evaluation,
    EvaluationRecord,
    way_from,
)
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.scored import METRIC_ORDER, Scored
from avdialog.tasks import get_task
from avdialog.tasks.task import Task

log = logging.getLogger(__name__)

PARTIAL = ".unfinished-"  # begins the name of a folder of partial results
FULL_INPUT = "all"  # the folder in it for the answers of no blind test


def split_name(task: Task, changes: dict[str, Any], history: History | None) -> str:
    """Such as `dstc7`, or with what is not usual in the protocol, `test-circular` or `dstc7-own`.

    `history` is None where no question has an earlier turn.
    """
    parts = [task.name]
    if changes.get("decode.choices"):
        parts.append(changes["decode.choices"])
    if history and history != _usual_history(task.settings.name):
        parts.append(history)
    return "-".join(parts)


def _usual_history(benchmark: str | None) -> History:
    """That of the benchmark's own protocol, whatever a run was trained with."""
    with suppress(UserError):  # a name that is no preset's
        return with_benchmark(load_settings("pretrained"), benchmark).decode.history
    return "gold"


def default_folder(answerer: Answerer, split: str, changes: dict[str, Any], checkpoint: str | None, id: str) -> Path:
    """Such as `RUN/dstc7` or `RUN/val-last`. A hash of anything else that was changed ends it: `RUN/dstc7-3fa2c1`."""
    identity = answerer.identity
    changed = {name: value for name, value in changes.items() if name not in IN_SPLIT_NAME}
    if identity.code:
        changed["code"] = identity.code
    if answerer.run:
        parent = answerer.run.results
    else:
        name = re.sub(r"[^\w.+@ -]", "_", answerer.name)  # such as llava:7b
        parent = answerer.settings.runs / f"pretrained-{name}{'-served' if identity.served else ''}"
        changed["model"] = [identity.pretrained, identity.weights]  # several may end in one name
        for folder in parent.glob("*/"):
            with suppress(UserError):
                record = EvaluationRecord.read(folder / SCORES)
                if (record.id, record.split) == (id, split):  # its videos have only moved
                    return folder

    parts = [split]
    if checkpoint:
        parts.append(checkpoint)
    if changed:
        parts.append(fingerprint(changed, 6))
    return parent / "-".join(parts)


def changed_settings(defaults: Settings, settings: Settings, task: Task, official: bool) -> dict[str, Any]:
    """What shapes the scores and is not the model's default.

    `official` says whether the references are known to be the organisers'.
    """
    defaults = with_its_benchmark(defaults, settings)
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
    return changes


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
        earlier = Evaluation(folder)
        if earlier.has_scores or earlier.details():
            return True
    except NewerFormatError:
        raise
    except UserError:
        pass
    report = folder / REPORT
    return any(folder.glob(f"{PARTIAL}*")) or (report.is_file() and b'<table id="questions"' in report.read_bytes())


def keep_earlier_metrics(folder: Path, scored: Scored) -> None:
    """Add the metrics that only the folder's evaluation has, if that is of the same answers and references."""
    try:
        earlier = Evaluation(folder)
        if not earlier.has_scores or earlier.record.scores.keys() <= scored.statistics.keys():
            return
        before = earlier.scored()
    except UserError as error:
        log.warning("The earlier metrics cannot be kept: %s", error)
        return
    if before.items == scored.items:
        scored.keep_metrics_of(before)
    not_lost = {*scored.statistics, *METRIC_ORDER, *DIALOG_SCORES}
    lost = [name for name in before.metrics if name not in not_lost]
    if lost:
        log.warning("The answers have changed, so the earlier %s is gone. Name it again to measure it.", some_of(lost))


def write_evaluation(
    folder: Path, answers: Any, own_references: Any, details: Details, record: EvaluationRecord | None
) -> None:
    """Write all files. Earlier scores go first and the new ones come last, so they never stand beside other answers."""
    remove_temporary_files(folder)
    earlier = _same_evaluation(folder, details)
    if record and not record.blind and earlier and earlier.has_scores:
        record.blind = earlier.record.blind
    if earlier and not _loses_a_metric(earlier, record):
        (folder / REPORT).unlink(missing_ok=True)
    else:
        _put_aside(folder)
    details.write(folder / DETAILS)
    write_json(folder / ANSWERS, answers)
    write_lines(folder / QUESTIONS, details.per_question())
    if own_references:
        write_json(folder / OWN_REFERENCES, own_references)
    if record:
        record.write(folder / SCORES)


def _same_evaluation(folder: Path, new: Details) -> Evaluation | None:
    """The folder's evaluation, if it has the same id and the very same answers."""
    try:
        earlier = Evaluation(folder)
        details = Details.read(folder / DETAILS)
        answers = fingerprint(read_json(folder / ANSWERS))
    except UserError:  # absent or damaged
        return None
    return earlier if details.id == new.id and details.answers == answers == new.answers else None


def _loses_a_metric(earlier: Evaluation, new: EvaluationRecord | None) -> bool:
    """Whether a judge's or the user's metric is now measured in another way."""
    if not (new and earlier.has_scores):
        return False
    return not earlier.record.metric_signatures.items() <= new.metric_signatures.items()


def _put_aside(folder: Path) -> None:
    """Move the folder's evaluation, if it has one, to `earlier/N`."""
    files = [folder / name for name in dict.fromkeys([SCORES, OWN_SCORES, *FILES]) if (folder / name).exists()]
    if not files:
        return
    places = (folder / EARLIER / str(number) for number in count(1))
    aside = next(place for place in places if not place.exists())
    with replacing(aside) as copy:
        copy.mkdir()
        for file in files:
            shutil.copy2(file, copy)
        with suppress(UserError):  # absent or damaged
            details = Details.read(folder / DETAILS)
            details.run = details.run and way_from(aside, folder / details.run)
            details.videos = {video: way_from(aside, folder / way) for video, way in details.videos.items()}
            details.write(copy / DETAILS)
    for file in files:
        file.unlink()
    log.warning("%s held an evaluation with other weights, data, answers or metrics. It is now %s.", folder, aside)


def remove_partial_results(partial: Path, with_blind_tests: bool) -> None:
    """Those of interrupted blind tests wait for the next --blind."""
    shutil.rmtree(partial / FULL_INPUT, ignore_errors=True)
    if with_blind_tests or not any(partial.glob("*")):
        shutil.rmtree(partial, ignore_errors=True)
