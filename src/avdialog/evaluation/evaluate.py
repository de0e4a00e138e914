"""Evaluating a run on a split: answers, scores, blind tests and the report."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from avdialog.config.resolve import flatten
from avdialog.config.settings import Settings, Split
from avdialog.data.preprocess import Source
from avdialog.errors import UserError
from avdialog.evaluation.answerer import ModelAnswerer, Question
from avdialog.evaluation.answering import answer_all
from avdialog.evaluation.blind import blind_tests, summarise
from avdialog.evaluation.datasets import open_split
from avdialog.evaluation.exam import Exam
from avdialog.evaluation.pictures import choose_examples, picture_of
from avdialog.evaluation.report import write_report
from avdialog.evaluation.results import write_answers
from avdialog.evaluation.validation import measure_losses
from avdialog.files.atomic import locked_by_first_process, write_json
from avdialog.files.formats import fingerprint, read_stamped
from avdialog.files.lines import read_lines
from avdialog.models.build import Blueprint
from avdialog.models.devices import start_accelerator
from avdialog.models.run import Run

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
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
    """Write `answers.json` and `report.html`, and `scores.json` if there are references."""
    run = run if isinstance(run, Run) else Run(run)
    settings = settings or run.settings
    if split not in get_args(Split):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    weights = run.checkpoint(checkpoint)
    source = Source(settings, settings.dataset, split)
    blueprint = run.blueprint(settings)
    dataset = open_split(source, blueprint)
    run.check_origins(dataset.store.origins | source.transcribed_by, settings.dataset.features)
    exam = Exam.of(dataset, settings)
    if blind and exam.scorer is None:
        raise UserError(f"Blind tests need references, and there are none for {exam.source}. Use --references.")
    exam.check_references()
    pictured_indices = choose_examples(exam.questions, pictured)
    marks = _marks(run, settings, exam.questions)
    marks += [f"no-{name}" for name, n in dataset.store.absent_counts().items() if n == len(dataset.store.extents)]
    out = Path(out) if out else run.folder / _default_name(exam.name, run, settings, checkpoint)

    with locked_by_first_process(out):
        answerer = load_answerer(run, blueprint, checkpoint)
        accelerator = start_accelerator(settings.cpu)
        answerer.model.to(accelerator.device)
        status = weights.stat()
        inputs = dataset.store.manifest["inputs"]
        task = fingerprint(
            [weights.name, status.st_size, status.st_mtime_ns, inputs, split, answering_choices(settings)]
        )
        notes = out / f".unfinished-{task}"
        answers = answer_all(answerer, exam.questions, accelerator, notes / "all")
        blinded = [
            (
                name,
                spoiled,
                answer_all(answerer, questions, accelerator, notes / fingerprint(name), f"With {name}"),
            )
            for name, spoiled, questions in (blind_tests(exam.questions, settings) if blind else ())
        ]
        losses = (
            measure_losses(answerer.model, dataset, settings.train.batch_size, accelerator) if split == "val" else {}
        )
        if not accelerator.is_main_process:
            return Evaluation(out, None)

        earlier = _earlier_summary(out / "scores.json", task)
        scored, summary = write_answers(out, exam, answers, meteor), None
        if scored:
            scored.marks += marks
            summary = (
                scored.summary()
                | losses
                | {"task": task, "checkpoint": weights.stem, "decode": settings.decode.model_dump()}
            )
            if blind:
                results = [(name, spoiled, exam.score(theirs, meteor=False)) for name, spoiled, theirs in blinded]
                summary["blind"] = summarise(scored, results)
            elif "blind" in earlier and earlier["signature"] == summary["signature"]:
                summary["blind"] = earlier["blind"]
            write_json(out / "scores.json", summary)
        pictures = [picture_of(answerer, exam.questions[index], answers[index]) for index in pictured_indices]
        metrics = read_lines(run.folder / "metrics.jsonl")
        write_report(out / "report.html", run.folder.resolve().name, exam, answers, scored, summary, metrics, pictures)
        # The notes of interrupted blind tests wait for the next --blind.
        shutil.rmtree(notes if blind or len(list(notes.glob("*"))) < 2 else notes / "all", ignore_errors=True)
    return Evaluation(out, summary)


def load_answerer(run: Run, blueprint: Blueprint, checkpoint: str | None = None) -> ModelAnswerer:
    settings = blueprint.settings
    training_answers: list[str] = []
    if settings.decode.method == "consensus" and settings.decode.metric == "CIDEr":
        training_answers = run.training_answers()
        if not training_answers:  # an imported run
            log.info("Consensus takes its n-gram weights from the answers in dataset.train.")
            text_only = settings.model_copy(update={"streams": {}})
            training_answers = open_split(
                Source(text_only, settings.dataset, "train"), run.blueprint(text_only)
            ).answers()
    return ModelAnswerer(run.load(checkpoint, blueprint), settings.decode, settings.seed, training_answers)


def _earlier_summary(path: Path, task: str) -> dict[str, Any]:
    """The scores that are there, if they are of the same weights, inputs and settings."""
    with suppress(UserError):
        if (summary := read_stamped(path, "scores")).get("task") == task:
            return summary
    return {}


def _marks(run: Run, settings: Settings, questions: list[Question]) -> list[str]:
    has_captions = settings.input.caption != "none" and any(q.dialog.caption or q.dialog.summary for q in questions)
    if has_captions or not run.saw_captions:
        return []
    log.warning(
        "%s was trained with captions and is tested without, which lowers its scores. "
        "For DSTC10, train with input.caption=none, as the preset mixer_dstc10 does.",
        run.folder,
    )
    return ["trained-with-captions-tested-without"]


def answering_choices(settings: Settings) -> dict[str, Any]:
    """The settings that can change an answer."""
    chosen = flatten(
        settings.model_dump(
            mode="json", include={"seed", "dataset", "streams", "input", "mixer", "decode", "pretrained"}
        )
    )
    neutral = "decode.batch_size", "dataset.dstc", "dataset.references", "dataset.extra_references"
    return {key: value for key, value in chosen.items() if key not in neutral}


def _default_name(exam: str, run: Run, settings: Settings, checkpoint: str | None) -> str:
    """Evaluations with other choices do not overwrite one another."""
    before = answering_choices(run.settings)
    changes = {key: value for key, value in answering_choices(settings).items() if before.get(key) != value}
    return "-".join(filter(None, [exam, checkpoint, fingerprint(changes, 6) if changes else None]))
