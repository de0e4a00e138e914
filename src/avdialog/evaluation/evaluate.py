"""Evaluating a model on a split, from top to bottom: questions, answers, scores, and the record of them."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from accelerate import Accelerator

from avdialog.config.settings import Settings, Split
from avdialog.data.preprocess import Source
from avdialog.dialog.answer import Answer
from avdialog.dialog.question import Question
from avdialog.errors import UserError
from avdialog.evaluation.answering import answer_all
from avdialog.evaluation.blind import blind_tests, summarise
from avdialog.evaluation.folder import (
    FULL_INPUT,
    PARTIAL,
    changed_settings,
    check_is_ours,
    earlier_evaluation,
    keep_earlier_blind_tests,
    keep_earlier_metrics,
    remove_partial_results,
    write_evaluation,
)
from avdialog.evaluation.scoring import SplitScorer
from avdialog.files.atomic import locked_by_first_process
from avdialog.files.extracted import describe_stream
from avdialog.files.formats import fingerprint
from avdialog.files.videos import find_among
from avdialog.inference.answerers import open_answerer
from avdialog.inference.answerers.base import Answerer, Identity, ModelChoice
from avdialog.inference.training_answers import training_split
from avdialog.report.html import write_report
from avdialog.report.results import reply_notes
from avdialog.runs.evaluations import Asked, Details, Evaluation, StoredScores, way_from
from avdialog.runs.run import Run
from avdialog.runtime.devices import start_accelerator
from avdialog.scoring.scored import Metric
from avdialog.tasks.base import Task
from avdialog.tasks.splits import asked_dialogs

log = logging.getLogger(__name__)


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
    report: bool = True,
    metrics: Sequence[Metric] = (),
    videos: str | Path | None = None,
) -> Evaluation:
    """Answer a split with a run. Write `answers.json` and `report.html`, and `scores.json` if there are references."""
    run = run if isinstance(run, Run) else Run(run)
    choice = ModelChoice(settings or run.settings, run, checkpoint, videos=Path(videos) if videos else None)
    return evaluate_model(choice, split, Path(out) if out else None, blind, meteor, pictured, report, metrics)


def evaluate_model(
    choice: ModelChoice,
    split: Split,
    out: Path | None = None,
    blind: bool = False,
    meteor: bool = True,
    pictured: Sequence[str] = (),
    report: bool = True,
    metrics: Sequence[Metric] = (),
) -> Evaluation:
    """The same for any model: a run or a baseline."""
    if split not in get_args(Split):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    job = Job(open_answerer(choice), split, pictured, metrics)
    if blind and not job.scorer.references:
        raise UserError(f"Blind tests need references, and there are none for {job.task.source}. Use --references.")
    if metrics and not job.scorer.references:
        raise UserError(f"A judge needs references, and there are none for {job.task.source}. Use --references.")
    if choice.run and choice.videos:  # for the report alone
        job.asked.files.update(find_among(choice.videos, [dialog.video for dialog in job.asked.dialogs]))
    out = out or job.default_folder(choice.checkpoint)
    check_is_ours(out)
    with locked_by_first_process(out):
        evaluation = job.run(out, blind, meteor)
        if evaluation and report:
            write_report(evaluation)
    return evaluation or Evaluation(out, None)


class BlindAnswers(NamedTuple):
    """The answers of one blind test."""

    input: str | None  # the one input that it changed; None for several
    answers: list[Answer]


class Job:
    """One model on one split. Making it checks all that can be checked before the model is loaded."""

    def __init__(self, answerer: Answerer, split: Split, pictured: Sequence[str], metrics: Sequence[Metric]) -> None:
        self.metrics = metrics  # beyond the benchmark's and the settings', such as a judge
        self.answerer = answerer
        self.settings = answerer.settings
        self.identity = answerer.identity
        source = Source(self.settings, split)  # reads the split's dialogs
        self.task = source.task
        self.asked = answerer.reader.split(source)
        self.scorer = self._scorer()
        matched = self.scorer.dry_run()
        self.changes = changed_settings(self.identity, self.settings, self.task, bool(matched and matched.official))
        self.traced = _questions_to_trace(self.asked.questions, pictured)
        self.caveats = self.task.caveats(self.settings) + answerer.caveats(self.asked)
        self.caveats += sorted({f"choices:{question.choices}" for question in self.asked.questions if question.options})
        # Equal for evaluations that must give the same answers.
        model = [self.identity.weights, self.identity.facts.get("code")]
        self.id = fingerprint([model, self.asked.fingerprint, self.task.name, self.changes, self.caveats])

    @property
    def split_name(self) -> str:
        """Such as `dstc7`, or with another protocol of multiple choice than the model's usual one, `test-circular`."""
        protocol = self.changes.get("decode.choices")
        return f"{self.task.name}-{protocol}" if protocol else self.task.name

    def default_folder(self, checkpoint: str | None) -> Path:
        """Such as `dstc7`, `val-last`, or with a hash of changed settings, `dstc7-3fa2c1`."""
        parts = [self.split_name]
        if checkpoint:
            parts.append(checkpoint)
        changes = {name: value for name, value in self.changes.items() if name != "decode.choices"}
        if changes:
            parts.append(fingerprint(changes, 6))
        return self.identity.folder / "-".join(parts)

    def run(self, out: Path, blind: bool, meteor: bool) -> Evaluation | None:
        """Answer, score and write. Every process answers, and only the first gets a result."""
        accelerator = start_accelerator(self.settings.cpu)
        self.answerer.load()
        # What loading has found counts too, such as whether a server confirms that it got the media.
        partial = out / f"{PARTIAL}{fingerprint([self.id, self.answerer.caveats_of_answers([])])}"
        answers = answer_all(self.answerer.answer, self.asked.questions, accelerator, partial / FULL_INPUT)
        self._check_answered(answers)
        tests = self._answer_blind(accelerator, partial) if blind else {}
        losses = self.answerer.losses(self.asked, accelerator) if self.task.split == "val" else {}
        if not accelerator.is_main_process:
            return None

        evaluation = self._record(out, answers, tests, losses, meteor)
        if not any(answer.failure for answer in _all_of(answers, tests)):  # or the next try asks for just those
            remove_partial_results(partial, with_blind_tests=blind)
        return evaluation

    def _answer_blind(self, accelerator: Accelerator, partial: Path) -> dict[str, BlindAnswers]:
        tests = {}
        for test in blind_tests(self.asked.questions, self.settings):
            kept_in = partial / fingerprint(test.name)
            answers = answer_all(self.answerer.answer, test.questions, accelerator, kept_in, f"With {test.name}")
            self._check_answered(answers)
            tests[test.name] = BlindAnswers(test.input, answers)
        return tests

    def _check_answered(self, answers: list[Answer]) -> None:
        """An answer that could not be had is never scored as wrong."""
        failures = [answer.failure for answer in answers if answer.failure]
        if not failures:
            return
        problem = f"{len(failures)} of {len(answers)} questions got no answer: {failures[0]}."
        if not self.settings.pretrained.skip_unanswered or len(failures) == len(answers):
            raise UserError(
                f"{problem} The other answers are kept, and the same command asks for these alone. "
                "To score without them, add pretrained.skip_unanswered=true."
            )
        log.warning("%s They are left out.", problem)

    def _record(
        self, out: Path, answers: list[Answer], tests: dict[str, BlindAnswers], losses: dict[str, float], meteor: bool
    ) -> Evaluation:
        """Score the answers, and write the evaluation's files. If scoring fails, the earlier files stay."""
        tokens = _count_tokens(_all_of(answers, tests))
        if any(answer.failure for answer in _all_of(answers, tests)):
            answers, tests = self._without_unanswered(answers, tests)
        self._warn_of_cut_answers(answers)

        scored = summary = None
        if self.scorer.references:
            earlier = earlier_evaluation(out)
            scored = self.scorer.score(answers, meteor)
            for metric in self.metrics:
                scored.add(metric)
            caveats = scored.caveats + self.caveats + _cut_caveats(answers) + self.answerer.caveats_of_answers(answers)
            scored.caveats = list(dict.fromkeys(caveats))
            keep_earlier_metrics(earlier, scored)
            summary = scored.summary() | self._facts(answers, scored.caveats) | tokens
            summary = losses | summary | {"losses": losses}  # programs written for 0.1.0 find them at the top
            if tests:
                blinded = {name: self.scorer.score(test.answers) for name, test in tests.items()}
                summary["blind"] = summarise(scored, blinded, {name: test.input for name, test in tests.items()})
            else:
                keep_earlier_blind_tests(earlier, summary)
        else:
            message = "No references were found for %s, so there are no scores. Name them with --references."
            log.info(message, self.task.source)
            for note in reply_notes(tokens):
                log.info("%s", note)

        evaluation = Evaluation(out, summary)
        formatted = self.task.format_answers(self.asked.dialogs, answers)
        details = self._details(out, answers, formatted, StoredScores.of(scored) if scored else None)
        write_evaluation(evaluation, formatted, self.scorer.own_references(), details)
        return evaluation

    def _without_unanswered(
        self, answers: list[Answer], tests: dict[str, BlindAnswers]
    ) -> tuple[list[Answer], dict[str, BlindAnswers]]:
        """Go on as if the split had only the questions that were answered in every test."""
        if self.task.references:
            raise UserError(f"{self.task.references} needs an answer to every question. Try again for the others.")
        by_question = zip(answers, *(test.answers for test in tests.values()), strict=True)
        is_answered = [not any(answer.failure for answer in theirs) for theirs in by_question]
        questions = list(compress(self.asked.questions, is_answered))
        self.asked = self.asked._replace(questions=questions, dialogs=list(compress(self.asked.dialogs, is_answered)))
        self.scorer = self._scorer()
        self.traced = []
        self.caveats.append(f"unanswered:{is_answered.count(False)}:not-comparable-with-papers")
        kept = {name: test._replace(answers=list(compress(test.answers, is_answered))) for name, test in tests.items()}
        return list(compress(answers, is_answered)), kept

    def _scorer(self) -> SplitScorer:
        scorer = SplitScorer(self.task, self.asked.dialogs, self.settings.metrics)
        if scorer.references and self.task.has_majority_baseline:
            scorer.references.commonest = _majority_answers(self.identity, self.task)
        return scorer

    def _facts(self, answers: list[Answer], caveats: list[str]) -> dict[str, Any]:
        """What `scores.json` says of the weights, the data, the settings and the protocol."""
        assert self.scorer.references is not None
        return {
            **self.identity.facts,
            "weights": self.identity.weights,
            "split": self.split_name,
            "data": self.asked.fingerprint,
            "changed_settings": self.changes,
            "streams": self._streams(),
            "task": self.id,
            "marks": caveats,
            "references": self.scorer.references.model_dump(mode="json"),
            "truncated": sum(answer.truncated for answer in answers),
        }

    def _details(self, out: Path, answers: list[Answer], formatted: Any, scores: StoredScores | None) -> Details:
        answers = self.answerer.with_spans(self.asked, answers)
        pairs = zip(self.asked.questions, answers, strict=True)
        run = self.identity.run
        return Details(
            title=f"{self.identity.name} on {self.task.name}",
            run=way_from(out, run.folder) if run else None,
            unfinished=self.identity.facts.get("unfinished"),
            answers=fingerprint(formatted),
            asked=[
                Asked(question.dialog.video, question.text, answer.text or answer.reply, answer.span)
                for question, answer in pairs
            ],
            scores=scores,
            streams=self._streams(),
            videos={video: way_from(out, file) for video, file in self.asked.files.items()},
            traces=self.answerer.traces(self.asked, {index: answers[index] for index in self.traced}),
        )

    def _streams(self) -> dict[str, str]:
        """What each of a run's streams is, in words."""
        origins = self.identity.run.origins if self.identity.run else {}
        return {name: describe_stream(name, origins.get(name)) for name in self.settings.streams}

    def _warn_of_cut_answers(self, answers: list[Answer]) -> None:
        cut = sum(answer.truncated for answer in answers)
        if cut:
            limit = self.settings.decode.max_length
            message = f"%d of %d answers were cut off at decode.max_length = {limit} tokens. Raise it to let them end."
            if not limit:
                message = "%d of %d answers did not end in the room that they had. The model may be repeating itself."
            if self.identity.run and self.settings.decode.length_reward > 0:
                message += " If it is high already, the search is following repeats: lower decode.length_reward."
            log.warning(message, cut, len(answers))


def _cut_caveats(answers: list[Answer]) -> list[str]:
    """What the signature says of inputs and answers that had no room."""
    counts = {
        "inputs-cut": sum(answer.input_cut for answer in answers),
        "answers-cut": sum(answer.truncated for answer in answers),
    }
    return [f"{name}:{count}" for name, count in counts.items() if count]


def _all_of(answers: list[Answer], tests: dict[str, BlindAnswers]) -> list[Answer]:
    return answers + [answer for test in tests.values() for answer in test.answers]


def _count_tokens(answers: list[Answer]) -> dict[str, Any]:
    """The entry of `scores.json` for the tokens that a server counted, if any."""
    total: Counter[str] = Counter()
    for answer in answers:
        total.update(answer.tokens)
    return {"tokens": dict(total)} if total else {}


def _majority_answers(identity: Identity, task: Task) -> dict[str, Any] | None:
    """The commonest training answers of the task, if they can be had: as the run recorded them, or from their file."""
    original = identity.defaults.dataset
    training = training_split(task.settings, original)
    has_file = training is not None and training.exists() and training.source != Settings().dataset.train
    names_another_file = has_file and task.settings.train != original.train
    if identity.run and not names_another_file:
        recorded = identity.run.answers_of(task.settings).get("commonest")
        if recorded:
            return recorded
    if training is None or not has_file:
        return None
    return training.majority_answers(asked_dialogs(training.dialogs(), training))


def _questions_to_trace(questions: Sequence[Question], videos: Sequence[str]) -> list[int]:
    """The last question about each named video; by default, three questions from across the split."""
    if not videos:
        return sorted({len(questions) * third // 3 for third in range(3)})
    last = {question.dialog.video: index for index, question in enumerate(questions)}
    for video in videos:
        if video not in last:
            raise UserError(f"--picture: this split has no video named {video}.")
    return [last[video] for video in videos]
