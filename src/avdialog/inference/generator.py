"""Answering with one of our models: its text, its choice among options, and the time span that it rests on."""

import copy
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Example
from avdialog.data.dataset import DialogDataset
from avdialog.dialog.question import Answer, Listener, Question, TextListener, Timeline, by_video
from avdialog.errors import UserError, some_of
from avdialog.inference.decoding import (
    NO_TOKEN,
    Consensus,
    GenerationRules,
    beam_search,
    end_ids_of,
    log_likelihoods,
    sample,
)
from avdialog.inference.prefixes import PrefixCache
from avdialog.inference.reasoning import hidden_ids, opened_reasoning, with_room_to_finish
from avdialog.models.attention import Decoder
from avdialog.models.mst_mixer import Model, mean_losses
from avdialog.models.outputs import Losses, Outputs
from avdialog.progress import progress_bar
from avdialog.runtime.execution import cast_once, computing, reusing_freed_memory
from avdialog.runtime.memory import Batching
from avdialog.scoring.spans import Span

MOST_CANDIDATES = 2048  # in a closed set, and in a batch: each has a row of logits
MOST_TRACED = 4_000_000  # pairs of positions in one traced pass: 44 examples of 300 positions, or one of 1,500


class Generator:
    """Decodes with a `Model`, in batches of questions of about one length."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        training_answers: Sequence[str] = (),
        generation_config: Any = None,
        asks_again: bool = False,
        batching: Batching | None = None,
    ) -> None:
        """`training_answers` are the closed set to choose from, or give consensus its n-gram weights.

        `generation_config` is a pretrained model's own, for beam search to follow. With `asks_again`, a reply that
        is cut off while it reasons gets more room, which training could not wait for. Generators that share
        a `batching` share what it has learned of the memory.
        """
        self.model = model
        self.settings = settings
        self.decode = model.layout.with_room(settings.decode)
        self.generation_config = generation_config
        self.layout = model.layout
        self.vocabulary = model.layout.vocabulary
        self.asks_again = asks_again
        self.batching = batching or Batching.for_decoding(settings.decode, model.device)
        self.hidden_ids = hidden_ids(self.vocabulary.tokenizer) | set(self.vocabulary.added_ids)
        # A run has learned to answer straight after its prompt, and to end with its layout's end token.
        self.opening = opened_reasoning(self.layout.template_end()) if generation_config else ""
        self.end_ids = end_ids_of(generation_config) if generation_config else []
        unknown = self.vocabulary.tokenizer.unk_token_id
        self.banned = [] if unknown in (None, self.layout.end_id) else [unknown]
        self.consensus = Consensus(self.decode.metric, training_answers) if self.decode.method == "consensus" else None
        self.closed_set = tuple(sorted(set(training_answers))) if self.decode.method == "choose" else ()
        self.prefixes = PrefixCache.of(model)
        self._candidate_ids = lru_cache(4 * MOST_CANDIDATES)(self.layout.answer_ids)

    @property
    def dialogs_at_once(self) -> int:
        """A batch of them if their prompts are kept between turns. Else all, so that like lengths can be batched."""
        return self.batching.size if self.prefixes else sys.maxsize

    def answer(
        self, questions: Sequence[Question], listener: Listener | None = None, on_text: TextListener | None = None
    ) -> list[Answer]:
        """`on_text` follows the beam search for a single question."""
        examples = [self.example(question) for question in questions]
        candidates = [len(self._candidates(question)) for question in questions]
        most = max(1, MOST_CANDIDATES // max([1, *candidates]))
        order = self._order(questions, examples)
        # Questions whose answer is chosen share no batch with those whose answer is written.
        chosen = [index for index in order if candidates[index]]
        written = [index for index in order if not candidates[index]]

        def answer_batch(indices: list[int]) -> dict[int, Answer]:
            made = self._answer_batch([questions[i] for i in indices], [examples[i] for i in indices], on_text)
            batch = dict(zip(indices, made, strict=True))
            if self.asks_again:
                batch = {i: self._finished(batch[i], questions[i], examples[i], on_text) for i in indices}
            return batch

        answers: dict[int, Answer] = {}
        torch.manual_seed(self.settings.seed)  # for the ablation with random graphs
        with inference(self.model, self.decode.precision, self.settings.cpu_speedups):
            for indices in (chosen, written):
                for batch in self.batching.run(answer_batch, indices, most):
                    answers |= batch
                    if listener:
                        listener(batch)
        return [answers[index] for index in range(len(questions))]

    def example(self, question: Question, answer: str | None = None) -> Example:
        """The question's prompt, and to trace it, as much of an answer as the model has positions for."""
        most = self.layout.positions - 8  # a character that is cut in two may be spelled in more tokens
        if answer and len(self.vocabulary.encode(answer)) > most:
            answer = self.vocabulary.decode(self.vocabulary.encode(answer)[:most])
        try:
            return self.layout.example(question, answer)
        except UserError as error:
            raise UserError(f"{_place(question)}: {error}.") from error

    @torch.no_grad()
    def trace(self, examples: list[Example]) -> tuple[Outputs, np.ndarray]:
        """A traced pass, and each answer's attention [E, L] to its input, averaged over layers, heads and tokens."""
        batch = self.layout.collate(examples).to(self.model.device)
        outputs = self.model(batch, trace=True)
        by_layer = outputs.encoded.attention
        is_answer = batch.labels != IGNORED
        attention = (sum(by_layer) * is_answer[..., None]).sum(1) / is_answer.sum(1, keepdim=True)
        return outputs, (attention / len(by_layer)).cpu().numpy()

    def _order(self, questions: Sequence[Question], examples: list[Example]) -> list[int]:
        """The questions' indices, longest first. Where a video's prompt can be shared, its questions stay together."""
        longest_first = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
        return by_video(questions, longest_first) if self.prefixes else longest_first

    def _candidates(self, question: Question) -> tuple[str, ...]:
        """The answers to choose among by their likelihood; none if the answer is generated."""
        if question.is_lettered:
            return ()
        if question.options or self.decode.method != "choose":
            return question.options
        if not 0 < len(self.closed_set) <= MOST_CANDIDATES:
            raise UserError(
                f"decode.method = choose takes 1 to {MOST_CANDIDATES:,} different training answers, and there are "
                f"{len(self.closed_set):,}. Name this benchmark's training split with dataset.train, "
                "or set decode.method=beam."
            )
        return self.closed_set

    def _answer_batch(
        self, questions: list[Question], examples: list[Example], on_text: TextListener | None
    ) -> list[Answer]:
        if self._candidates(questions[0]):
            answers = self._choose(questions, examples)
        elif self.decode.method == "sample":
            answers = [drawn[0] for drawn in self._sample(questions, examples, 1)]
        elif self.consensus:
            answers = self._agree(self.consensus, questions, examples)
        else:
            answers = self._search(questions, examples, on_text)
        for index, example in enumerate(examples):
            if example.cut:
                answers[index] = replace(answers[index], input_cut=True)
        return self._with_spans(questions, answers)

    def _finished(self, answer: Answer, question: Question, example: Example, on_text: TextListener | None) -> Answer:
        def ask_again(room: int) -> Answer:
            roomier = copy.copy(self)
            roomier.decode = self.decode.model_copy(update={"max_length": room})
            return roomier._answer_batch([question], [example], on_text)[0]

        most = self.layout.room_for_answer(example)
        return with_room_to_finish(answer, ask_again, self.settings.decode, self.decode.most_tokens, most)

    def _start(self, questions: list[Question], examples: list[Example]) -> Decoder:
        decoder: Decoder
        if self.prefixes:
            decoder = self.prefixes.start(examples, self._slots(self.prefixes, questions))
        else:
            decoder = self.model.start(self.layout.collate(examples).to(self.model.device))
        failed = decoder.log_probs[:, 0, 0].isnan().tolist()
        check_finite(question.dialog.video for question in itertools.compress(questions, failed))
        return decoder

    def _slots(self, prefixes: PrefixCache, questions: list[Question]) -> list[int | None]:
        """Where each question's prompt is kept. That takes memory too, so there are no more slots than a batch has."""
        slots = range(self.batching.size)
        prefixes.slots = {slot: prompt for slot, prompt in prefixes.slots.items() if slot in slots}
        return [question.slot if question.slot in slots else None for question in questions]

    def _search(
        self, questions: list[Question], examples: list[Example], on_text: TextListener | None = None
    ) -> list[Answer]:
        def watch(ids: list[int]) -> None:
            assert on_text
            on_text(self._text(ids).rstrip("\N{REPLACEMENT CHARACTER}"))  # a character may take several tokens

        rules = None
        if self.generation_config:
            prompts = [example.ids for example in examples]
            rules = GenerationRules(self.generation_config, prompts, self.vocabulary.added_ids, self.decode.beams)
        decoder = self._start(questions, examples)
        found = beam_search(decoder, self.decode, self.layout.end_id, self.banned, watch if on_text else None, rules)
        return [self._as_answer(ids, truncated) for ids, truncated in found]

    def _sample(self, questions: list[Question], examples: list[Example], count: int) -> list[list[Answer]]:
        uniforms = []
        for example in examples:
            # Seeded by the prompt, so that a question gets the same samples in any batch, and in a chat.
            rng = np.random.default_rng([self.settings.seed, zlib.crc32(np.array(example.ids).tobytes())])
            uniforms.append(rng.random((count, self.decode.most_tokens)))
        decoder = self._start(questions, examples)
        drawn = sample(decoder, torch.from_numpy(np.stack(uniforms)), self.decode, self.layout.end_id, self.banned)
        longest = self.decode.most_tokens - 1  # the end token counts too
        return [[self._as_answer(ids, len(ids) == longest) for ids in samples] for samples in drawn]

    def _agree(self, consensus: Consensus, questions: list[Question], examples: list[Example]) -> list[Answer]:
        """For each question, whichever of its samples and its beam's answer agrees best with the samples."""
        beams = self._search(questions, examples)
        drawn = self._sample(questions, examples, self.decode.samples)
        answers = []
        for beam, samples in zip(beams, drawn, strict=True):
            best = consensus.choose(beam.text, [each.text for each in samples])
            answers.append(next(each for each in [beam, *samples] if each.text == best))
        return answers

    def _choose(self, questions: list[Question], examples: list[Example]) -> list[Answer]:
        """The likeliest of each question's candidates; of equally likely ones, the first."""
        ids = [self._ids_of_candidates(*pair) for pair in zip(questions, examples, strict=True)]
        longest = max(len(candidate) for candidates in ids for candidate in candidates)
        padded = np.full((len(ids), max(map(len, ids)), longest), NO_TOKEN)
        for row, candidates in enumerate(ids):
            for column, candidate in enumerate(candidates):
                padded[row, column, : len(candidate)] = candidate

        decoder = self._start(questions, examples)
        scores = log_likelihoods(decoder, torch.from_numpy(padded).to(self.model.device)).cpu().numpy()
        if self.decode.per_token:
            scores /= np.maximum((padded != NO_TOKEN).sum(-1), 1)

        answers = []
        for question, row in zip(questions, scores, strict=True):
            texts = self._candidates(question)
            best = int(row[: len(texts)].argmax())
            answers.append(Answer(texts[best], option=best if question.options else None))
        return answers

    def _ids_of_candidates(self, question: Question, example: Example) -> list[list[int]]:
        ids = [self._candidate_ids(candidate.strip()) for candidate in self._candidates(question)]
        longest = max(map(len, ids))
        room = self.layout.room_for_answer(example)
        if longest > room:
            raise UserError(f"{_place(question)}: an option has {longest} tokens, and the model can write {room}.")
        return ids

    def with_spans(self, questions: list[Question], answers: list[Answer]) -> list[Answer]:
        """The answers with a time span where one is wanted: the learned one, or else the one that they attended to."""

        def of_batch(indices: list[int]) -> list[Answer]:
            return self._with_spans([questions[i] for i in indices], [answers[i] for i in indices])

        spanned: list[Answer] = []
        with progress_bar("Finding time spans", "answer", total=len(questions)) as bar:
            for batch in self.batching.run(of_batch, range(len(questions))):
                spanned += batch
                bar.update(len(batch))
        return spanned

    def _with_spans(self, questions: list[Question], answers: list[Answer]) -> list[Answer]:
        timelines = [question.media.timeline() if question.wants_span else None for question in questions]
        timelines = [None if timeline and timeline.is_still else timeline for timeline in timelines]
        if not (any(timelines) and self.model.gives_spans):
            return answers
        examples = [self.example(question, answer.reply) for question, answer in zip(questions, answers, strict=True)]
        if self.model.span_head:
            batch = self.layout.collate(examples).to(self.model.device)
            spans = self.model.span_head.spans(batch, self.model(batch), timelines)
        else:
            spans = self._attended_spans(examples, timelines)
        spans = [_in_whole_video(span, question) for span, question in zip(spans, questions, strict=True)]
        return [replace(answer, span=span) for answer, span in zip(answers, spans, strict=True)]

    def _attended_spans(self, examples: list[Example], timelines: list[Timeline | None]) -> list[Span | None]:
        attention = self.prefixes.attention(examples) if self.prefixes else self._traced_attention(examples)
        spans: list[Span | None] = []
        for timeline, example, weights in zip(timelines, examples, attention, strict=True):
            by_stream = [weights[example.row_positions(stream)] for stream in range(len(example.streams))]
            if timeline is None:
                spans.append(None)
                continue
            times = [example.position_times(stream, times) for stream, times in enumerate(timeline.row_times)]
            spans.append(attended_span(by_stream, timeline._replace(row_times=times), self.decode.span_threshold))
        return spans

    def _traced_attention(self, examples: list[Example]) -> list[np.ndarray]:
        """A few examples at a time, as a traced pass keeps each layer's attention between all positions."""
        longest = max(len(example.ids) for example in examples)
        traced = Batching(max(1, MOST_TRACED // longest**2)).run(lambda few: self.trace(few)[1], examples)
        return list(itertools.chain(*traced))

    def _as_answer(self, ids: list[int], truncated: bool) -> Answer:
        """Sampling and the published search stop at one end token alone, and a pretrained model may have more."""
        turn = list(itertools.takewhile(lambda token: token not in self.end_ids, ids))
        return Answer(self._text(turn), truncated=truncated and turn == ids)

    def _text(self, ids: list[int]) -> str:
        shown = [token for token in ids if token not in self.hidden_ids]
        return (self.opening + self.vocabulary.decode(shown, skip_special_tokens=False)).strip()


def _in_whole_video(span: Span | None, question: Question) -> Span | None:
    """A span's seconds in the video. A model counts them from the start of the stretch that it is given."""
    offset = question.media.stretch().start if span else 0
    if not (span and offset):
        return span
    start, end = span
    return round(offset + start, 3), round(offset + end, 3)


def _place(question: Question) -> str:
    return f"Video {question.dialog.video}, turn {len(question.dialog.turns)}"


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
    videos = list(dict.fromkeys(failed_videos))
    if videos:
        raise UserError(
            f"The model's output is not finite for the videos {some_of(videos)}. "
            "Their features may be far larger than those that it was trained on."
        )


# An answer's time span, from its attention to the streams' rows.

CELLS = 200  # a time span is a whole number of these parts of the video


def attended_span(attention: list[np.ndarray], timeline: Timeline, threshold: float) -> Span | None:
    """The stretch whose attention most exceeds `threshold` times the mean. Even attention gives the whole video."""
    density = _density(attention, timeline)
    if not density.any():
        return None
    # The best stretch that ends at each cell starts where the running sum was lowest before it.
    running = np.concatenate([[0], np.cumsum(density - threshold * density.mean())])
    gains = running - np.minimum.accumulate(running)
    if gains.max() <= 0:
        return 0.0, round(timeline.duration, 3)
    end = int(gains.argmax())
    start = int(running[:end].argmin())
    return round(start / CELLS * timeline.duration, 3), round(end / CELLS * timeline.duration, 3)


def _density(attention: list[np.ndarray], timeline: Timeline) -> np.ndarray:
    """The attention to each cell of the video: over all timed streams, that to the row which is nearest."""
    instants = (np.arange(CELLS) + 0.5) / CELLS * timeline.duration
    density = np.zeros(CELLS)
    for weights, times in zip(attention, timeline.row_times, strict=True):
        if times is None or len(weights) != len(times):  # a resampler's positions have no times
            continue
        moments, moment_of = np.unique(times, return_inverse=True)  # a frame may have many tokens
        weights = np.bincount(moment_of, weights)
        nearest = np.abs(instants[:, None] - moments).argmin(1)
        covered = instants <= times[-1] + times[0]  # a video's sound may end before it does
        density += weights[nearest] * len(weights) * covered
    return density


# A model's losses on a whole split, with the work shared among processes.


def measure_losses(
    model: Model, dataset: DialogDataset, batching: Batching, accelerator: Accelerator
) -> dict[str, float]:
    """The cross-entropy for each label token of the split, and the other losses as means over its examples."""
    torch.manual_seed(0)  # the ablation with random graphs then gives the same weights the same loss
    order = np.argsort(-dataset.lengths, kind="stable").tolist()
    mine = order[accelerator.process_index :: accelerator.num_processes]

    def measure(indices: list[int]) -> tuple[list[int], int, Losses]:
        batch = model.layout.collate([dataset.example(index) for index in indices])
        return indices, len(batch.label_slots), model(batch.to(model.device)).losses

    batches = []
    with progress_bar("Validating", "example", total=len(mine)) as bar:
        for indices, tokens, losses in batching.run(measure, mine):
            batches.append((indices, tokens, losses))
            bar.update(len(indices))
    # A sharded model needs every process in every pass, even one with nothing left to do.
    others_have_more = len(mine) < len(order) / accelerator.num_processes
    if others_have_more and len(mine) % batching.size == 0:
        measure(order[-1:])

    on_host = []  # read only now, so that the device is never waited for between batches
    for indices, tokens, losses in batches:
        on_host.append((indices, tokens, {name: loss.tolist() for name, loss in losses.items()}))
    all_indices, all_tokens, all_losses = zip(*gather_object(on_host), strict=True)
    values = {name: np.concatenate([losses[name] for losses in all_losses]) for name in all_losses[0]}

    is_finite = np.isfinite(list(values.values())).all(0)
    check_finite(dataset.video_of(index) for index in np.concatenate(all_indices)[~is_finite])
    sums = {name: float(value.sum()) for name, value in values.items()}
    return mean_losses(sums, sum(all_tokens), len(order))
