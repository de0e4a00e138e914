"""`evaluate`: what the command of that name does, for any kind of model."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from avdialog.config.load import Overrides
from avdialog.config.settings import Settings, Split
from avdialog.errors import UserError
from avdialog.evaluation.folder import (
    check_is_ours,
    default_folder,
)
from avdialog.evaluation.job import Job
from avdialog.files.atomic import locked_by_first_process
from avdialog.inference.choosing import choose_model
from avdialog.lists import OneOrMore, as_list
from avdialog.report.html import redraw_sibling, write_report
from avdialog.runs.evaluations import ANSWERS, Evaluation
from avdialog.runs.run import Run
from avdialog.runtime.devices import start_accelerator
from avdialog.scoring.scored import Metric

log = logging.getLogger(__name__)


def evaluate(
    run: Run | str | Path | Callable[..., Any] | None = None,
    settings: Settings | None = None,
    *,
    pretrained: str | Path | None = None,
    url: str = "",
    answerer: str | Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    benchmark: str | None = None,
    overrides: Overrides = (),
    split: Split = "test",
    limit: int | None = None,
    checkpoint: str | None = None,
    out: str | Path | None = None,
    blind: bool = False,
    meteor: bool = True,
    pictured: OneOrMore[str] = (),
    report: bool = True,
    metrics: OneOrMore[Metric] = (),
    videos: str | Path | None = None,
    trust_code: bool = False,
) -> tuple[Path, dict[str, Any] | None]:
    """Answer a split with a run, a `pretrained` model, or an `answerer`: a function, which may also come first.

    Give the evaluation's folder, and the content of `scores.json` if it has scores. Under a launcher every process
    answers, and only the first gets that content.
    """
    pictured = as_list(pictured or ())
    metrics = as_list(metrics or ())
    if callable(run):
        if answerer is not None:
            raise UserError("Two functions are given, and one is evaluated at a time.")
        run, answerer = None, run
    if split not in get_args(Split):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    if limit is not None and not (type(limit) is int and limit > 0):
        raise UserError(f"--limit is a number of dialogs, from 1 up, and not {limit!r}.")
    if pretrained and not videos:
        raise UserError("--pretrained and --videos go together: name the folder of the video files.")
    if pictured and (pretrained or answerer is not None):
        raise UserError("--picture is for a trained run, and cannot go with --pretrained or --answerer.")
    choice = choose_model(
        run,
        settings,
        pretrained=pretrained,
        url=url,
        function=answerer,
        options=options,
        benchmark=benchmark,
        overrides=overrides,
        checkpoint=checkpoint,
        videos=videos,
        trust_code=trust_code,
    )

    job = Job(choice, split, pictured, metrics, limit)
    if blind and not job.scorer:
        raise UserError(f"Blind tests need references, and there are none for {job.task.source}. Use --references.")
    if metrics and not job.scorer:
        raise UserError(f"A judge needs references, and there are none for {job.task.source}. Use --references.")
    if job.task.without_judge and not metrics:
        log.warning("%s", job.task.without_judge)
    out = (
        Path(out).expanduser()
        if out
        else default_folder(job.answerer, job.split, job.changes, choice.checkpoint, job.id)
    )
    check_is_ours(out)
    if limit:
        _check_holds_no_full_evaluation(out)
    accelerator = start_accelerator(job.settings.cpu)
    with locked_by_first_process(out):
        try:
            record = job.run(out, accelerator, blind, meteor)
        finally:
            job.answerer.finish()
        if report and accelerator.is_main_process:
            write_report(Evaluation(out))
        if record:
            redraw_sibling(Evaluation(out))
    return out, record.as_json() if record else None


def _check_holds_no_full_evaluation(folder: Path) -> None:
    details = Evaluation(folder).details()
    if (folder / ANSWERS).exists() and not (details and details.limit):
        raise UserError(f"{folder} holds a full evaluation, which one with --limit never replaces. Give another --out.")
