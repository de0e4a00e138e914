"""One model on one split, from top to bottom: questions, answers, scores, and the record of them."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog import __version__
from avdialog.config.plugins import code_fingerprint
from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import GENERATION_LOSS, MODEL_CODE, Settings, Split
from avdialog.data.extracted import describe_stream
from avdialog.dialog.agenda import Agenda
from avdialog.dialog.messages import whole_question
from avdialog.dialog.question import Answer, Question
from avdialog.dialog.time import no_times
from avdialog.errors import UserError
from avdialog.evaluation.answering import Answered, BlindTest, agenda_of, answer_agenda, blind_agendas, summarise
from avdialog.evaluation.folder import (
    FULL_INPUT,
    PARTIAL,
    changed_settings,
    keep_earlier_metrics,
    remove_partial_results,
    split_name,
    write_evaluation,
)
from avdialog.files.formats import fingerprint
from avdialog.files.videos import find_among
from avdialog.inference.answerers import open_answerer
from avdialog.inference.answerers.answerer import Answerer, ModelChoice, training_split
from avdialog.report.render import tokens_note
from avdialog.runs.evaluations import Details, EvaluationRecord, Reply, way_from
from avdialog.scoring.dialogs import with_gaps
from avdialog.scoring.scored import Metric, Scored
from avdialog.tasks import get_task
from avdialog.tasks.own_metrics import own_metrics
from avdialog.tasks.pairing import Scorer
from avdialog.tasks.score import pair_answers, questions_fingerprint, scorer_of, try_scoring
from avdialog.tasks.task import Task, asked_dialogs

log = logging.getLogger(__name__)

SHAPING_CODE = (*MODEL_CODE, "dataset.")  # how the settings begin whose plugins shape answers or their scores
NAME_THE_HISTORY = "In a table, dataset.columns.history or dataset.columns.dialog names the column that has them."


class Job:
    """One model on one split. Making it checks all that can be checked before the model is loaded."""

    def __init__(
        self,
        choice: ModelChoice,
        split: Split,
        pictured: Sequence[str],
        metrics: Sequence[Metric],
        limit: int | None = None,
    ) -> None:
        self.answerer = answerer = open_answerer(choice)
        self.settings = answerer.settings
        self.task = get_task(self.settings.dataset, split)
        self.task.limit = limit
        self.own_metrics = own_metrics(self.settings.metrics, type(self.task).metrics)
        self.metrics = metrics  # such as a judge, which blind tests do without
        self.asked = answerer.loader.split(self.task)
        self.agenda = agenda_of(self.asked, self.settings)
        self.traced = _questions_to_trace(self.asked.questions, pictured)
        self.caveats = self.task.caveats(self.settings) + answerer.caveats(self.asked)
        self.caveats += _window_caveats(self.agenda.questions, self.settings.input.window)
        self.scorer = self._scorer()
        paired = try_scoring(self.task, self.scorer, self.asked.dialogs) if self.scorer else None
        self.scored_dialogs = paired.dialogs if paired else []  # which of the scored questions are one dialog's turns

        self.changes = changed_settings(answerer.defaults, self.settings, self.task, bool(paired and paired.official))
        if choice.videos and choice.run:  # for the report alone
            self.asked.files.update(find_among(choice.videos, [dialog.video for dialog in self.asked.dialogs]))
        elif choice.videos:
            self.changes["--videos"] = way_from(Path.cwd(), choice.videos).as_posix()

        has_times = any(dialog.last.is_timed for dialog in self.task.before_limit or self.asked.dialogs)
        if self.changes.get("input.window") and not has_times:
            raise UserError(f"input.window is set, but {no_times(self.task.source)}")

        has_history = any(len(dialog.turns) > 1 for dialog in self.task.before_limit or self.asked.dialogs)
        self.history = self.settings.decode.history if has_history else "gold"  # single questions have one protocol
        if not has_history and self.changes.pop("decode.history", None) == "own":
            log.warning(
                "No question of %s has an earlier turn, so own history changes nothing. %s",
                self.task.source,
                NAME_THE_HISTORY,
            )
        self.split = split_name(self.task, self.changes, self.history if has_history else None)
        if limit:
            self.split += f"-first{limit}"
        self.id = self._id(paired)

    def _id(self, paired: Scored | None) -> str:
        """Equal for evaluations of the same weights, data, protocol and decoding."""
        run = self.answerer.run
        plugins = [path for setting, path in self.settings.named_code().items() if setting.startswith(SHAPING_CODE)]
        model = [self.answerer.identity.weights, run and run.record.experiment, list(map(code_fingerprint, plugins))]
        settings = values_in(self.settings, Scope.ANSWERS)
        settings["decode"]["history"] = self.history
        references = paired and (paired.benchmark, paired.items)
        return fingerprint([model, self.asked.fingerprint, self.task.limit, references, settings, __version__])

    def run(self, out: Path, accelerator: Accelerator, blind: bool, meteor: bool) -> EvaluationRecord | None:
        """Answer, score and write."""
        self.answerer.load()
        # What loading has found counts too, such as whether a server confirms that it got the media.
        partial = out / f"{PARTIAL}{fingerprint([self.id, self.answerer.caveats_of_answers([])])}"
        partial, *_ = gather_object([partial])  # the first process's, as a function's id may follow its device
        full = self._answer(self.agenda, accelerator, partial / FULL_INPUT, "Answering")
        self.asked = self.asked._replace(questions=full.questions)  # for spans and traces, with the history they had
        blinded = self._answer_blind(accelerator, partial) if blind else {}
        losses = self.answerer.losses(self.asked, accelerator) if self.task.split == "val" else {}
        if not accelerator.is_main_process:
            return None

        answers = full.answers
        tests = {test: answered.answers for test, answered in blinded.items()}
        every_answer = [answer for each in (full, *blinded.values()) for answer in each.answers + each.unscored]
        is_whole = not any(answer.failure for answer in every_answer)
        if not is_whole:
            answers, tests = self._without_unanswered(answers, tests)
        self._note_cuts([*answers, *(answer for answer in full.unscored if not answer.failure)])
        record = self._write(out, answers, tests, losses, _count_tokens(every_answer), meteor)
        if is_whole:  # or the next try asks for just the others
            remove_partial_results(partial, with_blind_tests=blind)
        return record

    def _answer(self, agenda: Agenda, accelerator: Accelerator, kept_in: Path, title: str) -> Answered:
        answerer = self.answerer
        answered = answer_agenda(answerer.answer, agenda, lambda: answerer.dialogs_at_once, accelerator, kept_in, title)
        self._check_answered(answered.answers)
        return answered

    def _answer_blind(self, accelerator: Accelerator, partial: Path) -> dict[BlindTest, Answered]:
        tests = {}
        for test, agenda in blind_agendas(self.agenda, self.settings):
            tests[test] = self._answer(agenda, accelerator, partial / fingerprint(test.name), f"With {test.name}")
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

    def _without_unanswered(
        self, answers: list[Answer], tests: dict[BlindTest, list[Answer]]
    ) -> tuple[list[Answer], dict[BlindTest, list[Answer]]]:
        """Go on as if the split had only the questions that were answered in every test."""
        if self.task.references:
            raise UserError(f"{self.task.references} needs an answer to every question. Try again for the others.")
        by_question = zip(answers, *tests.values(), strict=True)
        is_answered = [not any(answer.failure for answer in theirs) for theirs in by_question]
        has_reference = [bool(dialog.last.answer) for dialog in self.asked.dialogs]
        self.scored_dialogs = with_gaps(self.scored_dialogs, list(compress(is_answered, has_reference)))
        questions = list(compress(self.asked.questions, is_answered))
        self.asked = self.asked._replace(questions=questions, dialogs=list(compress(self.asked.dialogs, is_answered)))
        self.scorer = self._scorer()
        self.traced = []
        self.caveats.append(f"unanswered:{is_answered.count(False)}:not-comparable-with-papers")
        kept = {test: list(compress(theirs, is_answered)) for test, theirs in tests.items()}
        return list(compress(answers, is_answered)), kept

    def _scorer(self) -> Scorer | None:
        scorer = scorer_of(self.task, self.asked.dialogs)
        if scorer and self.task.has_majority_baseline:
            scorer.references.commonest = _majority_answers(self.answerer, self.task)
        return scorer

    def _write(
        self,
        out: Path,
        answers: list[Answer],
        tests: dict[BlindTest, list[Answer]],
        losses: dict[str, float],
        tokens: dict[str, int],
        meteor: bool,
    ) -> EvaluationRecord | None:
        """Score the answers, and write the evaluation's files. If scoring fails, the earlier files stay."""
        self.caveats += self.answerer.caveats_of_answers(answers)
        scored = record = references = None
        if self.scorer:
            scored = self._score(self.scorer, answers, meteor)
            for metric in self.metrics:
                scored.add(metric)
            self._note_how_asked(scored)
            keep_earlier_metrics(out, scored)
            record = self._record(scored, answers, losses, tokens)
            if tests:
                blinded = {test: self._score(self.scorer, theirs, meteor=False) for test, theirs in tests.items()}
                record.blind = summarise(scored, blinded)
            references = self.scorer.own_references()
        else:
            log.info(
                "No references were found for %s, so there are no scores. Get the benchmark's file of them (for AVSD, "
                "*multiref*.json; see docs/data.md). Then evaluate again with `--references FILE`, or score these "
                "answers: `avdialog score %s --references FILE`.",
                self.task.source,
                shlex.quote(str(out / "answers.json")),
            )
            if tokens:
                log.info("%s", tokens_note(tokens))

        formatted = self.task.format_answers(self.asked.dialogs, answers)
        details = self._details(out, answers, formatted, scored)
        write_evaluation(out, formatted, references, details, record)
        return record

    def _score(self, scorer: Scorer, answers: list[Answer], meteor: bool) -> Scored:
        paired = pair_answers(self.task, scorer, self.asked.dialogs, answers)
        paired.dialogs = self.scored_dialogs  # a scorer of the answered questions alone does not know the gaps
        return scorer.measure(paired, meteor, self.own_metrics)

    def _note_how_asked(self, scored: Scored) -> None:
        """Add what a bare file of the answers would not tell."""
        scored.caveats += self.caveats
        scored.questions = questions_fingerprint(self.task, scored)
        scored.choices = next((question.choices for question in self.asked.questions if question.options), None)
        scored.history = self.history
        scored.leaked = self.answerer.has_seen(self.asked)

    def _record(
        self, scored: Scored, answers: list[Answer], losses: dict[str, float], tokens: dict[str, int]
    ) -> EvaluationRecord:
        return EvaluationRecord(
            **dict(scored.summarise()),
            **dict(self.answerer.identity),
            id=self.id,
            release=scored.release,
            split=self.split,
            limit=self.task.limit,
            data=self.asked.fingerprint,
            changed_settings=self.changes,
            references=self.scorer.references if self.scorer else None,
            marks=self.caveats,
            leaked=scored.leaked,
            streams=self._streams(),
            truncated=sum(answer.truncated for answer in answers),
            tokens=tokens,
            gen_loss=losses.get(GENERATION_LOSS),
            auxiliary_losses={name: value for name, value in losses.items() if name != GENERATION_LOSS},
        )

    def _details(self, out: Path, answers: list[Answer], formatted: Any, scored: Scored | None) -> Details:
        answers = self.answerer.with_spans(self.asked, answers)
        pairs = zip(self.asked.dialogs, answers, strict=True)
        run = self.answerer.run
        return Details(
            id=self.id,
            title=f"{self.answerer.name} on {self.task.name}",
            run=way_from(out, run.folder) if run else None,
            unfinished=self.answerer.identity.unfinished,
            limit=self.task.limit,
            answers=fingerprint(formatted),
            asked=[
                Reply(
                    dialog.video,
                    whole_question(dialog.turns),
                    answer.text or answer.reply,
                    answer.span,
                    dialog.last.time,
                )
                for dialog, answer in pairs
            ],
            replies={index: answer.replies for index, answer in enumerate(answers) if answer.replies},
            histories=self._own_histories(),
            scores=scored,
            streams=self._streams(),
            videos={video: way_from(out, file) for video, file in self.asked.files.items()},
            traces=self.answerer.traces(self.asked, {index: answers[index] for index in self.traced}),
        )

    def _own_histories(self) -> dict[int, list[str]]:
        if self.settings.decode.history == "gold":
            return {}
        histories = [question.dialog.turns[:-1] for question in self.asked.questions]
        return {index: [turn.answer or "" for turn in turns] for index, turns in enumerate(histories) if turns}

    def _streams(self) -> dict[str, str]:
        """What each of a run's streams is, in words."""
        origins = self.answerer.run.origins if self.answerer.run else {}
        return {name: describe_stream(name, origins.get(name)) for name in self.settings.streams}

    def _note_cuts(self, answers: list[Answer]) -> None:
        """Say what had no room. Turns that are not scored count too, as their answers shape the later ones."""
        self.caveats += _cut_caveats(answers)
        cut = sum(answer.truncated for answer in answers if answer.reply)
        if cut:
            limit = self.settings.decode.max_length
            message = f"%d of %d answers were cut off at decode.max_length = {limit} tokens. Raise it to let them end."
            if not limit:
                message = "%d of %d answers did not end in the room that they had. The model may be repeating itself."
            if self.answerer.run and self.settings.decode.length_reward > 0:
                message += " If it is high already, the search is following repeats: lower decode.length_reward."
            log.warning(message, cut, len(answers))
        empty = sum(not answer.reply for answer in answers)
        if empty and self.answerer.run:
            log.warning("%d of %d answers are empty, as is usual early in training.", empty, len(answers))


def _window_caveats(questions: Sequence[Question], window: float | None) -> list[str]:
    """What the signature says of `input.window`, if any question's stretch begins by that."""
    turns = [question.dialog.last for question in questions]
    if not any(turn.is_timed and turn.start is None for turn in turns):
        return []
    return ["window:all" if window is None else f"window:{window:g}s"]


def _cut_caveats(answers: list[Answer]) -> list[str]:
    """What the signature says of inputs and answers that had no room."""
    counts = {
        "inputs-cut": sum(answer.input_cut for answer in answers),
        "answers-cut": sum(answer.truncated for answer in answers),
    }
    return [f"{name}:{count}" for name, count in counts.items() if count]


def _count_tokens(answers: list[Answer]) -> dict[str, int]:
    """The tokens that a server counted, if any."""
    total: Counter[str] = Counter()
    for answer in answers:
        total.update(answer.tokens)
    return dict(total)


def _majority_answers(answerer: Answerer, task: Task) -> dict[str, Any] | None:
    """The commonest training answers of the task, if they can be had: as the run recorded them, or from their file."""
    original = answerer.defaults.dataset
    training = training_split(task.settings, original)
    has_file = training is not None and training.exists() and training.source != Settings().dataset.train
    names_another_file = has_file and task.settings.train != original.train
    if answerer.run and not names_another_file:
        recorded = answerer.run.answers_of(task.settings).get("commonest")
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
