"""Evaluating a run or a pretrained model on a split: data, model, answers, scores, report."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from avdialog.config.hocon import flatten
from avdialog.config.settings import Settings, Split
from avdialog.data.preprocess import Source
from avdialog.errors import UserError, some_of
from avdialog.evaluation.blind import blind_tests, summarise
from avdialog.evaluation.splits import SplitScorer, answer_all, measure_losses
from avdialog.files.atomic import locked_by_first_process, remove_temporary_files, write_json
from avdialog.files.formats import fingerprint, read_stamped
from avdialog.inference.answerer import ModelAnswerer, inference
from avdialog.inference.assistants import Assistant, RunAssistant
from avdialog.report.html import write_report
from avdialog.report.plots import choose_examples, pictures_of
from avdialog.report.runs import OWN_SCORES, write_own_scores
from avdialog.runs.run import Run, read_metrics
from avdialog.runtime.devices import start_accelerator
from avdialog.scoring.statistics import Scored
from avdialog.tasks import get_task
from avdialog.tasks.base import Answer, Task

log = logging.getLogger(__name__)


RESULT_FILES = ("answers.json", "own_references.json", OWN_SCORES, "scores.json", "report.html")


class Evaluation(NamedTuple):
    """Where an evaluation's files are, and its scores."""

    folder: Path
    summary: dict[str, Any] | None  # as in scores.json; None without references, and in all processes but the first


def evaluate(
    run: Run | str | Path,
    settings: Settings | None = None,
    *,
    split: Split = "test",
    checkpoint: str | None = None,
    out: str | Path | None = None,
    blind: bool = False,
    meteor: bool = True,
    pictured: Sequence[str] = (),
) -> Evaluation:
    """Answer a split with a run. Write `answers.json` and `report.html`, and `scores.json` if there are references."""
    run = run if isinstance(run, Run) else Run(run)
    assistant = RunAssistant(run, settings or run.settings, checkpoint)
    return evaluate_assistant(assistant, split, Path(out) if out else None, meteor, blind, pictured, checkpoint)


def evaluate_assistant(
    assistant: Assistant,
    split: Split,
    out: Path | None,
    meteor: bool,
    blind: bool = False,
    pictured: Sequence[str] = (),
    checkpoint: str | None = None,
) -> Evaluation:
    if split not in get_args(Split):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    settings = assistant.settings
    source = Source(settings, split)
    task, asked = source.task, assistant.questions(source)
    scorer = SplitScorer(task, asked.dialogs, settings.metrics)
    if scorer.scorer and "commonest" in scorer.scorer.references_used:
        scorer.scorer.references_used["commonest"] = assistant.commonest(task)
    if blind and not scorer:
        raise UserError(f"Blind tests need references, and there are none for {source.path}. Use --references.")
    choices = _choices(assistant, task, scorer.dry_run())
    pictured_indices, marks = choose_examples(asked.questions, pictured), task.marks(settings) + assistant.marks(asked)
    name_parts = task.name, checkpoint, fingerprint(choices, 6) if choices else None
    out = out or assistant.folder / "-".join(filter(None, name_parts))
    _check_ours(out)

    with locked_by_first_process(out):
        accelerator = start_accelerator(settings.cpu)
        answerer = assistant.load(accelerator.device)
        job = fingerprint([assistant.inputs(asked), task.name, choices])
        notes = out / f".unfinished-{job}"
        answers = answer_all(answerer, asked.questions, accelerator, notes / "all")
        blinded = [
            (name, changed, answer_all(answerer, questions, accelerator, notes / fingerprint(name), f"With {name}"))
            for name, changed, questions in (blind_tests(asked.questions, settings) if blind else ())
        ]
        losses, pictures = {}, []
        if isinstance(answerer, ModelAnswerer) and asked.dataset:
            with inference(answerer.model, "float32", settings.cpu_speedups):
                if split == "val":
                    losses = measure_losses(answerer.model, asked.dataset, settings.train.fixed_batch_size, accelerator)
                examples = [(asked.questions[index], answers[index]) for index in pictured_indices]
                pictures = pictures_of(answerer, asked.dataset, examples)
        if not accelerator.is_main_process:
            return Evaluation(out, None)

        earlier = _earlier_summary(out / "scores.json", job)
        scored, summary = scorer(answers, meteor) if scorer else None, None  # if this fails, earlier scores stay
        _write_answers(out, scorer, answers)
        if scored and scorer.scorer:
            scored.marks += marks
            summary = losses | scored.summary() | {"losses": losses} | assistant.facts
            summary |= {"task": job, "marks": scored.marks, "references": scorer.scorer.references_used}
            if blind:
                summary["blind"] = summarise(scored, [(name, changed, scorer(each)) for name, changed, each in blinded])
            elif "blind" in earlier and earlier["signature"] == summary["signature"]:
                summary["blind"] = earlier["blind"]
            if settings.metrics or "own_task" in scorer.scorer.references_used:
                write_own_scores(out, scored, list(settings.metrics))
            write_json(out / "scores.json", summary)
        else:
            log.info(
                "No references were found for %s, so there are no scores. Name them with --references.", source.path
            )
        title, metrics = f"{assistant.name} on {task.name}", read_metrics(assistant.folder)
        write_report(
            out / "report.html", title, asked.dialogs, answers, scored, summary or assistant.facts, metrics, pictures
        )
        # The notes of interrupted blind tests wait for the next --blind.
        shutil.rmtree(notes if blind or len(list(notes.glob("*"))) < 2 else notes / "all", ignore_errors=True)
    return Evaluation(out, summary)


def _choices(assistant: Assistant, task: Task, dry_run: Scored | None) -> dict[str, Any]:
    """What shapes the scores and is not the model's default. Evaluations that differ in it get folders of their own."""
    sections = {"seed", "dataset", "streams", "input", "backbone", "mixer", "decode", "pretrained"}
    sections |= set() if assistant.defaults else {"extract"}
    before, now = (
        flatten(s.model_dump(mode="json", include=sections)) if s else {}
        for s in (assistant.defaults, assistant.settings)
    )
    changes = {
        key: now.get(key) for key in before | now if before.get(key) != now.get(key) and key != "decode.batch_size"
    }
    if task.split != "test" and changes.keys() & {"dataset.references", "dataset.extra_references"}:
        raise UserError(f"References are for the test split. The {task.split} split is scored against its own answers.")
    if task.name != task.split:  # it names the edition and the protocol
        changes = {key: value for key, value in changes.items() if key not in ("dataset.dstc", "dataset.one_reference")}
    if "dataset.references" in changes and assistant.defaults and task.references:
        by_default = task.settings.model_copy(update={"references": assistant.defaults.dataset.references})
        usual = get_task(by_default, task.split)
        is_usual = usual.references and usual.references.resolve() == task.references.resolve()
        if is_usual or (dry_run and dry_run.official and not task.settings.one_reference):
            del changes["dataset.references"]
    return changes if assistant.defaults else changes | assistant.facts


def _check_ours(out: Path) -> None:
    """Refuse a folder whose files of our names were not written by an evaluation."""
    report = out / "report.html"
    ours = any(out.glob(".unfinished-*")) or (report.is_file() and b'<table id="questions"' in report.read_bytes())
    taken = [name for name in RESULT_FILES if (out / name).exists()]
    if taken and not ours and not _earlier_summary(out / "scores.json"):
        raise UserError(f"{out} holds {some_of(taken)}, which no evaluation wrote. Give another --out.")


def _earlier_summary(path: Path, job: str | None = None) -> dict[str, Any]:
    """The scores that are there, if any. With `job`, only those of the same weights, inputs and settings."""
    with suppress(UserError):
        if job in (None, (summary := read_stamped(path, "scores")).get("task")):
            return summary
    return {}


def _write_answers(out: Path, scorer: SplitScorer, answers: Sequence[Answer]) -> None:
    remove_temporary_files(out)
    for name in RESULT_FILES[1:]:  # they would describe earlier answers
        (out / name).unlink(missing_ok=True)
    write_json(out / "answers.json", scorer.task.format_answers(scorer.dialogs, answers))
    if own_references := scorer.own_references():
        write_json(out / "own_references.json", own_references)
