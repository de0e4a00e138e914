"""Answering questions with a trained model."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from avdialog.config.settings import DecodeSettings
from avdialog.data.batch import Example
from avdialog.data.dialog import Dialog
from avdialog.data.rows import Timeline
from avdialog.decoding.beam import beam_search
from avdialog.decoding.consensus import Consensus
from avdialog.decoding.sampling import sample
from avdialog.errors import UserError
from avdialog.evaluation.evidence import attended_span
from avdialog.models.devices import autocast
from avdialog.models.model import Model, Trace
from avdialog.scoring.spans import Span


class Question(NamedTuple):
    """The last turn of `dialog`, whose answer is hidden, with all that a model may read."""

    dialog: Dialog
    streams: list[np.ndarray]
    timeline: Timeline | None = None  # given where a time span is wanted


class Answer(NamedTuple):
    text: str
    span: Span | None = None  # the seconds that it attended to


Listener = Callable[[dict[int, Answer]], None]


class Answerer(Protocol):
    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        """One answer for each question. `listener` hears of them by index, as they are made."""


class ModelAnswerer:
    def __init__(self, model: Model, settings: DecodeSettings, seed: int, training_answers: Sequence[str] = ()) -> None:
        self.model, self.settings, self.seed = model, settings, seed
        self.layout, self.vocabulary = model.layout, model.layout.vocabulary
        unknown = self.vocabulary.tokenizer.unk_token_id
        self.banned = [] if unknown in (None, self.layout.end_id) else [unknown]
        self.consensus = Consensus(settings.metric, training_answers) if settings.method == "consensus" else None

    @torch.no_grad()
    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        examples = [self.example(question) for question in questions]
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
        answers: dict[int, Answer] = {}
        torch.manual_seed(self.seed)  # for the ablation with random graphs
        with autocast(self.model.device, self.settings.precision):
            for start in range(0, len(order), self.settings.batch_size):
                chosen = order[start : start + self.settings.batch_size]
                texts = self._texts([examples[index] for index in chosen])
                spans = self._spans([questions[index] for index in chosen], texts)
                made = dict(zip(chosen, map(Answer, texts, spans), strict=True))
                answers |= made
                if listener:
                    listener(made)
        return [answers[index] for index in range(len(questions))]

    def example(self, question: Question, answer: str | None = None) -> Example:
        turn = len(question.dialog.turns) - 1
        ids = None if answer is None else self.vocabulary.encode(answer)
        try:
            return self.layout.encode(
                self.vocabulary.encode_dialog(question.dialog).asking(turn, ids), [turn], question.streams
            )
        except UserError as error:
            raise UserError(f"Video {question.dialog.video}, turn {turn + 1}: {error}.") from error

    @torch.no_grad()
    def trace(self, examples: list[Example]) -> Trace:
        return self.model(self.layout.collate(examples).to(self.model.device), trace=True)[1]

    def _texts(self, examples: list[Example]) -> list[str]:
        batch = self.layout.collate(examples).to(self.model.device)
        settings, rules = self.settings, (self.layout.end_id, self.banned)

        def text(ids: list[int]) -> str:
            return self.vocabulary.decode(ids).strip()

        def drawn(count: int) -> list[list[str]]:
            # Seeded by the prompt, so that a question gets the same samples in any batch, and in a chat.
            seeds = ([self.seed, zlib.crc32(np.array(example.ids).tobytes())] for example in examples)
            uniforms = np.stack([np.random.default_rng(seed).random((count, settings.max_length)) for seed in seeds])
            samples = sample(self.model.start(batch), torch.from_numpy(uniforms), settings, *rules)
            return [[text(ids) for ids in theirs] for theirs in samples]

        if settings.method == "sample":
            return [samples[0] for samples in drawn(1)]
        beams = [text(ids) for ids in beam_search(self.model.start(batch), len(batch), settings, *rules)]
        return list(map(self.consensus.choose, beams, drawn(settings.samples))) if self.consensus else beams

    def _spans(self, questions: list[Question], texts: list[str]) -> list[Span | None]:
        if not any(question.timeline for question in questions):
            return [None] * len(questions)
        examples = list(map(self.example, questions, texts))
        attention = torch.stack(self.trace(examples).answer_attention).mean(0).cpu().numpy()
        spans = []
        for question, example, weights in zip(questions, examples, attention, strict=True):
            rows = [weights[start : start + count] for _, start, count in example.modalities[: len(example.streams)]]
            spans.append(question.timeline and attended_span(rows, question.timeline, self.settings.span_threshold))
        return spans
