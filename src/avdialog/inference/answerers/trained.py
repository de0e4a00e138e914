"""A trained run as an answerer."""

import logging
from collections.abc import Sequence

from accelerate import Accelerator

from avdialog.config.plugins import code_fingerprint
from avdialog.config.settings import MODEL_CODE, Settings
from avdialog.data.stretches import MORE_FRAMES, clip_of, too_few_frames
from avdialog.dialog.question import Answer, Listener, Media, Question, TextListener, Trace
from avdialog.errors import UserError, some_of
from avdialog.inference.answerers.answerer import Answerer, ModelChoice, answers_to_decode_with
from avdialog.inference.generator import Generator, inference, measure_losses
from avdialog.inference.loaders import QuestionSet
from avdialog.inference.stream_loader import StreamLoader, timed_questions
from avdialog.inference.traces import trace_answer
from avdialog.runs.evaluations import Identity
from avdialog.runs.leaks import leak_caveats, training_leaks
from avdialog.runs.run import Run, changed_code, check_overrides, check_trusted
from avdialog.runs.run_records import read_checkpoint_record, weights_fingerprint
from avdialog.runs.weights import load_model
from avdialog.runtime.devices import best_device
from avdialog.runtime.memory import Batching, fits_batch

log = logging.getLogger(__name__)


class RunAnswerer(Answerer):
    """One of a run's checkpoints."""

    loader: StreamLoader
    run: Run
    more_frames = MORE_FRAMES

    def __init__(self, choice: ModelChoice) -> None:
        assert choice.run is not None
        self.run = run = choice.run
        self.settings = choice.settings
        check_trusted(run, self.settings)
        check_overrides(run, self.settings)
        self.loader = StreamLoader(run, self.settings, choice.features)

        checkpoint = run.checkpoint(choice.checkpoint)
        self.checkpoint = checkpoint.stem
        unfinished = run.unfinished()
        if unfinished:
            log.warning("%s is unfinished: its training stopped after %s.", run.folder, unfinished)
        model_code = _code_that_shapes_answers(run.settings, self.settings)
        changed = changed_code(run, model_code)
        if changed:
            log.warning("The code of %s has changed since %s was trained.", some_of(changed), run.folder)
        self.identity = Identity(
            weights=weights_fingerprint(checkpoint),
            checkpoint=self.checkpoint,
            mean_of=sorted(read_checkpoint_record(checkpoint).mean_of),
            seed=run.settings.seed,
            unfinished=unfinished,
            code={setting: code_fingerprint(model_code[setting]) for setting in changed},
        )

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return choice.run is not None

    def load(self) -> None:
        settings = self.settings
        if settings.decode.method == "choose":  # among this dataset's answers, and no other's
            recorded = self.run.answers_of(settings.dataset).get("closed_set") or []
        else:
            recorded = self.run.training_answers()
        answers = answers_to_decode_with(settings, self.run.settings.dataset, recorded)
        model = load_model(self.run.record, self.run.path(self.checkpoint), self.loader.spec)
        if weights_fingerprint(self.run.path(self.checkpoint)) != self.identity.weights:
            raise UserError(f"{self.run.folder} has just saved a new checkpoint {self.checkpoint}. Try again.")
        self.generator = Generator(model.to(best_device(settings.cpu)), settings, answers, asks_again=True)

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        return self.generator.answer(questions, listener)

    @property
    def dialogs_at_once(self) -> int:
        return self.generator.dialogs_at_once

    def answer_aloud(self, question: Question, on_text: TextListener) -> Answer:
        (answer,) = self.generator.answer([question], on_text=on_text)
        return answer

    def caveats(self, asked: QuestionSet) -> list[str]:
        assert asked.dataset is not None
        caveats = []
        if self.identity.unfinished:
            caveats.append("unfinished")
        if self.identity.code:
            caveats.append("code-changed-since-training")
        caveats += self._missing_captions(asked)
        caveats += leak_caveats(self.run, self.checkpoint, asked.dataset.task, asked.videos)
        store = asked.dataset.store
        caveats += super().caveats(asked)
        is_cut_by_rows = store.stretches and None in store.origins.values()
        if is_cut_by_rows:  # we cannot know how far another program's row looks ahead
            caveats.append("features-cut-by-rows")
        caveats += [f"no-{name}" for name, count in store.absent_counts().items() if count == len(store.extents)]
        return caveats

    def too_few_frames(self, media: Media) -> str:
        return too_few_frames(media, self.settings, self.run.origins)

    def limits(self, media: Media) -> list[str]:
        limits = super().limits(media)
        window = self.run.settings.input.window
        seconds = media.stretch().seconds
        if window and seconds > 2 * window:
            limits.append(
                f"This model was trained on windows of {window:g} seconds, and is given {seconds:.0f}. "
                "It answers better about a short stretch: give the question a time."
            )
        return limits

    def has_seen(self, asked: QuestionSet) -> bool:
        assert asked.dataset is not None
        return bool(training_leaks(self.run, asked.dataset.task, asked.videos))

    def losses(self, asked: QuestionSet, accelerator: Accelerator) -> dict[str, float]:
        assert asked.dataset is not None
        model = self.generator.model
        train = self.settings.train
        size = train.fixed_batch_size
        if fits_batch(train, model.device):
            size = train.effective_batch or size
        # Even a fixed size may be too large here: it was chosen for training's device and precision.
        with inference(model, "float32", self.settings.cpu_speedups):
            return measure_losses(model, asked.dataset, Batching(size, fits=True), accelerator)

    def with_spans(self, asked: QuestionSet, answers: list[Answer]) -> list[Answer]:
        if not self.generator.model.gives_spans and any(question.wants_span for question in asked.questions):
            log.warning("No answer has a time span: this backbone gives one only if it is trained with train.spans.")
        try:
            timed = timed_questions(asked)
        except UserError as error:  # no answer or score needed the table of durations
            log.warning("The report has no time spans: %s", error)
            return answers
        with inference(self.generator.model, self.settings.decode.precision, self.settings.cpu_speedups):
            made = self.generator.with_spans(list(timed.values()), [answers[index] for index in timed])
        spanned = dict(zip(timed, made, strict=True))
        return [spanned.get(index, answer) for index, answer in enumerate(answers)]

    def traces(self, asked: QuestionSet, answers: dict[int, Answer]) -> list[Trace]:
        if not self.generator.model.can_trace:
            return []
        assert asked.dataset is not None
        try:
            timelines = {index: asked.dataset.timeline(clip_of(asked.dialogs[index])) for index in answers}
        except UserError as error:  # no answer or score needed the table
            log.warning("The report's examples have no seconds: %s", error)
            timelines = {}
        traces = []
        with inference(self.generator.model, "float32", self.settings.cpu_speedups):
            for index, answer in answers.items():
                question = asked.questions[index]
                traces.append(trace_answer(self.generator, question, answer, timelines.get(index)))
        return traces

    def _missing_captions(self, asked: QuestionSet) -> list[str]:
        has_captions = any(dialog.caption or dialog.summary for dialog in asked.dialogs)
        if not self.run.saw_captions or (has_captions and self.settings.input.caption != "none"):
            return []
        log.warning(
            "%s was trained with captions and is tested without, which lowers its scores. "
            "For DSTC10, train with input.caption=none, as the preset mixer_dstc10 does.",
            self.run.folder,
        )
        return ["trained-with-captions-tested-without"]


def _code_that_shapes_answers(trained_with: Settings, settings: Settings) -> dict[str, str]:
    """The model's plugins, and the dataset's unless it is another benchmark's, whose code is other and not changed."""
    code = {}
    for setting, path in settings.named_code().items():
        is_same_reader = setting.startswith("dataset.") and trained_with.named_code().get(setting) == path
        if is_same_reader or setting.startswith(MODEL_CODE):
            code[setting] = path
    return code
