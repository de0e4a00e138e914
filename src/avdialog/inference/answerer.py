"""Questions, and answering them with a trained model: the text, and the time span that it attended to."""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from avdialog.config.settings import Settings, StreamSettings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import IGNORED, Example
from avdialog.data.dataset import DialogDataset, asked_turns
from avdialog.data.features import Timeline
from avdialog.errors import UserError, some_of
from avdialog.files.videos import video_key
from avdialog.inference.decoding import NO_TOKEN, Consensus, beam_search, log_likelihoods, sample
from avdialog.models.decoder import Decoder
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Outputs
from avdialog.runtime.cpu import reusing_freed_memory
from avdialog.runtime.execution import cast_once, computing
from avdialog.scoring.spans import Span, read_durations
from avdialog.tasks import get_task
from avdialog.tasks.base import Answer, Dialog, TruncatedAnswer

log = logging.getLogger(__name__)


MOST_CANDIDATES = 2048  # in a closed set, and in a batch: each has a row of logits
SPAN_CELLS = 200  # a time span is a whole number of these parts of the video


class Question(NamedTuple):
    """The last turn of `dialog`, whose answer is hidden, with all that a model may read."""

    dialog: Dialog
    streams: list[np.ndarray]
    timeline: Timeline | None = None  # given where a time span is wanted
    file: Path | None = None  # the video, for a model that reads it itself
    seconds: float = 0  # its length, as far as `extract` recorded it
    options: tuple[str, ...] = ()  # the answers to choose among, if it is multiple choice


class QuestionSet(NamedTuple):
    """The questions of a split."""

    questions: list[Question]
    dialogs: list[Dialog]  # for each, its dialog up to the split's own answer
    dataset: DialogDataset | None = None  # if they come from a store


Listener = Callable[[dict[int, Answer]], None]


class Answerer(Protocol):
    """All that `evaluate`, `chat` and `serve` see of a model."""

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        """One answer for each question. `listener` is called with them, by index, as they are made."""


def questions_of(dataset: DialogDataset, settings: Settings) -> QuestionSet:
    """A dataset's questions with their streams, and with their timelines if its benchmark wants time spans."""
    store, dialogs = dataset.store, dataset.dialogs()
    timelines: dict[str, Timeline | None] = {}
    if dataset.task.wants_spans and any(stream.timed for stream in settings.streams.values()):
        timelines = timelines_of(dataset, settings, dataset.videos)
        if unknown := [video for video, found in timelines.items() if found is None]:
            message = "%d videos have no known duration, so no time span (%s). Use --durations."
            log.warning(message, len(unknown), some_of(unknown))
    questions = [
        Question(
            d.asking(d.first_asked),
            store.rows(d.video),
            timelines.get(d.video),
            seconds=store.seconds(d.video),
            options=dataset.task.options(d),
        )
        for d in dialogs
    ]
    return QuestionSet(questions, dialogs, dataset)


def timelines_of(dataset: DialogDataset, settings: Settings, videos: Iterable[str]) -> dict[str, Timeline | None]:
    """The timelines of some of a dataset's videos; None where no duration is known."""
    store, streams, timelines = dataset.store, list(settings.streams.values()), {}
    durations = read_durations(table) if (table := dataset.task.durations_table()) else {}
    for video in videos:
        kept, original = ([extent[part] for extent in store.extents[video]] for part in (1, 2))
        duration = durations.get(video_key(video))
        timelines[video] = timeline(streams, kept, original, duration, store.timelines.get(video))
    return timelines


def needed_answers(settings: Settings, recorded: Sequence[str] = ()) -> Sequence[str]:
    """The training answers, if the way of decoding needs them: those that a run recorded, or else `dataset.train`'s."""
    decode = settings.decode
    if not (decode.method == "choose" or (decode.method == "consensus" and decode.metric == "CIDEr")):
        return ()
    if recorded:
        return recorded
    log.info("decode.method = %s takes the training answers from %s.", decode.method, settings.dataset.train)
    task = get_task(settings.dataset, "train")
    dialogs = task.dialogs()
    return [dialogs[dialog].turns[turn].answer or "" for dialog, turn in asked_turns(dialogs, task)]


class ModelAnswerer:
    """An `Answerer` that decodes with a `Model`, in batches of questions of about one length."""

    def __init__(self, model: Model, settings: Settings, training_answers: Sequence[str] = ()) -> None:
        self.model, self.settings, self.decode = model, settings, settings.decode
        self.layout, self.vocabulary = model.layout, model.layout.vocabulary
        unknown = self.vocabulary.tokenizer.unk_token_id
        self.banned = [] if unknown in (None, self.layout.end_id) else [unknown]
        self.consensus = Consensus(self.decode.metric, training_answers) if self.decode.method == "consensus" else None
        self.closed_set = tuple(sorted(set(training_answers))) if self.decode.method == "choose" else ()
        self._candidate_ids = lru_cache(4 * MOST_CANDIDATES)(self.layout.answer_ids)

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        if self.decode.method == "choose" and not all(question.options for question in questions):
            if not 0 < len(self.closed_set) <= MOST_CANDIDATES:
                raise UserError(
                    f"decode.method = choose takes 1 to {MOST_CANDIDATES:,} different training answers, "
                    f"and there are {len(self.closed_set):,}."
                )
            questions = [question._replace(options=question.options or self.closed_set) for question in questions]
        most = max((len(question.options) for question in questions), default=0)
        size = min(self.decode.batch_size, max(1, MOST_CANDIDATES // most)) if most else self.decode.batch_size
        examples = [self.example(question) for question in questions]
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
        answers: dict[int, Answer] = {}
        torch.manual_seed(self.settings.seed)  # for the ablation with random graphs
        with inference(self.model, self.decode.precision, self.settings.cpu_speedups):
            for start in range(0, len(order), size):
                chosen = order[start : start + size]
                made = self._answer_batch([questions[index] for index in chosen], [examples[index] for index in chosen])
                answers |= dict(zip(chosen, made, strict=True))
                if listener:
                    listener({index: answers[index] for index in chosen})
        return [answers[index] for index in range(len(questions))]

    def example(self, question: Question, answer: str | None = None) -> Example:
        turn = len(question.dialog.turns) - 1
        ids = None if answer is None else self.vocabulary.encode(answer)
        dialog = self.vocabulary.encode_dialog(question.dialog)._replace(seconds=question.seconds)
        try:
            return self.layout.encode(dialog.asking(turn, ids), [turn], question.streams)
        except UserError as error:
            raise UserError(f"Video {question.dialog.video}, turn {turn + 1}: {error}.") from error

    @torch.no_grad()
    def trace(self, examples: list[Example]) -> tuple[Outputs, np.ndarray]:
        """A traced pass, and each answer's attention [E, L] to its input, averaged over layers, heads and tokens."""
        batch = self.layout.collate(examples).to(self.model.device)
        outputs, answer = self.model(batch, trace=True), batch.labels != IGNORED
        attention = (sum(outputs.encoded.attention) * answer[..., None]).sum(1) / answer.sum(1, keepdim=True)
        return outputs, (attention / len(outputs.encoded.attention)).cpu().numpy()

    def _answer_batch(self, questions: list[Question], examples: list[Example]) -> list[Answer]:
        batch = self.layout.collate(examples).to(self.model.device)
        decode, rules = self.decode, (self.layout.end_id, self.banned)
        truncated: set[str] = set()

        def start() -> Decoder:
            decoder = self.model.start(batch)
            failed = decoder.log_probs[:, 0, 0].isnan().tolist()
            check_finite(question.dialog.video for question in itertools.compress(questions, failed))
            return decoder

        def text(ids: list[int]) -> str:
            decoded = self.vocabulary.decode(ids).strip()
            if len(ids) + 1 == decode.max_length:
                truncated.add(decoded)
            return decoded

        def samples(count: int) -> list[list[str]]:
            # Seeded by the prompt, so that a question gets the same samples in any batch, and in a chat.
            seeds = ([self.settings.seed, zlib.crc32(np.array(example.ids).tobytes())] for example in examples)
            uniforms = np.stack([np.random.default_rng(seed).random((count, decode.max_length)) for seed in seeds])
            return [[*map(text, drawn)] for drawn in sample(start(), torch.from_numpy(uniforms), decode, *rules)]

        if questions[0].options:
            texts = self._choose(start(), [question.options for question in questions])
        elif decode.method == "sample":
            texts = [drawn[0] for drawn in samples(1)]
        else:
            texts = [*map(text, beam_search(start(), decode, *rules))]
        if self.consensus and not questions[0].options:
            texts = [*map(self.consensus.choose, texts, samples(decode.samples))]
        spans = self._spans(questions, texts)
        return [(TruncatedAnswer if t in truncated else Answer)(t, span) for t, span in zip(texts, spans, strict=True)]

    def _choose(self, decoder: Decoder, options: list[tuple[str, ...]]) -> list[str]:
        """The likeliest of each question's options; of equally likely ones, the first."""
        ids = [[self._candidate_ids(option.strip()) for option in theirs] for theirs in options]
        candidates = np.full((len(ids), max(map(len, ids)), max(len(each) for row in ids for each in row)), NO_TOKEN)
        for row, theirs in zip(candidates, ids, strict=True):
            for slot, each in zip(row, theirs, strict=False):
                slot[: len(each)] = each
        scores = log_likelihoods(decoder, torch.from_numpy(candidates).to(self.model.device)).cpu().numpy()
        if self.decode.per_token:
            scores /= np.maximum((candidates != NO_TOKEN).sum(-1), 1)
        return [theirs[row[: len(theirs)].argmax()] for row, theirs in zip(scores, options, strict=True)]

    def _spans(self, questions: list[Question], texts: list[str]) -> list[Span | None]:
        if not any(question.timeline for question in questions):
            return [None] * len(questions)
        examples = list(map(self.example, questions, texts))
        spans = []
        for question, example, weights in zip(questions, examples, self.trace(examples)[1], strict=True):
            rows = [weights[example.row_positions(stream)] for stream in range(len(example.streams))]
            spans.append(question.timeline and attended_span(rows, question.timeline, self.decode.span_threshold))
        return spans


@contextmanager
def inference(model: Model, precision: str, cpu_speedups: bool) -> Iterator[None]:
    """The context of forward passes that need no gradient."""
    with (
        torch.no_grad(),
        reusing_freed_memory(cpu_speedups and model.device.type == "cpu"),
        cast_once(model, precision),
        computing(model.device, precision, cpu_speedups),
    ):
        yield


def check_finite(failed_videos: Iterable[str]) -> None:
    """Raise if the model's output was not finite for any video."""
    if videos := list(dict.fromkeys(failed_videos)):
        raise UserError(
            f"The model's output is not finite for the videos {some_of(videos)}. "
            "Their features may be far larger than those that it was trained on."
        )


def timeline(
    streams: list[StreamSettings],
    kept: list[int],
    original: list[int],
    duration: float | None,
    recorded: Timeline | None = None,
) -> Timeline | None:
    """When a video's rows are. Without recorded times they are spread over its duration, from a table or a row rate."""
    by_rate = (total * s.row_seconds for s, total in zip(streams, original, strict=True) if total and s.row_seconds)
    duration = recorded.duration if recorded else duration or next(by_rate, None)
    if not duration:
        return None
    known = recorded.row_times if recorded else [None] * len(streams)
    times = [
        (own or ((row_indices(total, count) + 0.5) / total * duration).tolist()) if stream.timed and count else None
        for stream, count, total, own in zip(streams, kept, original, known, strict=True)
    ]
    return Timeline(duration, times)


def attended_span(attention: list[np.ndarray], timeline: Timeline, threshold: float) -> Span | None:
    """The stretch whose attention most exceeds `threshold` times the mean. Even attention gives the whole video."""
    instants = (np.arange(SPAN_CELLS) + 0.5) / SPAN_CELLS * timeline.duration
    density = np.zeros(SPAN_CELLS)
    for weights, times in zip(attention, timeline.row_times, strict=True):
        if times is not None and len(weights):
            moments, moment_of = np.unique(times, return_inverse=True)  # a frame may have many tokens
            weights = np.bincount(moment_of, weights)
            nearest = np.abs(instants[:, None] - moments).argmin(1)
            covered = instants <= times[-1] + times[0]  # a video's sound may end before it does
            density += weights[nearest] * len(weights) * covered
    if not density.any():
        return None
    running = np.concatenate([[0], np.cumsum(density - threshold * density.mean())])
    gains = running - np.minimum.accumulate(running)
    if gains.max() <= 0:
        return 0.0, round(timeline.duration, 3)
    end = int(gains.argmax())
    start = int(running[:end].argmin())
    return round(start / SPAN_CELLS * timeline.duration, 3), round(end / SPAN_CELLS * timeline.duration, 3)
