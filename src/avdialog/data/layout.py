"""Where a turn's streams and text go in a model's input. Each family of backbone has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Example, collate
from avdialog.data.vocabulary import PLACEHOLDER, TokenDialog, Vocabulary
from avdialog.errors import UserError


class Layout(ABC):
    """How a family of backbone lays out a turn as an example, for training and answering alike."""

    modalities: list[str]
    end_id: int  # ends an answer
    one_pass = False  # whether `encode` takes several turns of a dialog at once
    pack_length = 0

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        """`config` is the backbone's."""
        self.input, self.vocabulary = settings.input, vocabulary
        text = config and config.get_text_config()
        limits = (getattr(text, key, None) for key in ("max_position_embeddings", "sliding_window"))
        self.positions = min(filter(None, limits), default=1 << 30)  # the most that the backbone reads or writes
        # Kernels are built for each new shape, and compiled graphs at far greater cost, so training keeps to a few.
        self.padded_to = 64 if settings.train.compile else 8
        self.placeholder_id = vocabulary.id(PLACEHOLDER)
        self.stream_states = [self.state(token) for token in settings.stream_tokens]
        text_tokens = {"history": self.input.history_token, "question": self.input.question_token}
        tokens = dict(zip(settings.streams, settings.stream_tokens, strict=True)) | text_tokens
        self.state_ids = {name: vocabulary.id(token) for name, token in tokens.items() if token}
        self.pad_id = vocabulary.tokenizer.pad_token_id or 0

    def encode(
        self,
        dialog: TokenDialog,
        turns: Sequence[int],
        streams: list[np.ndarray],
        rng: np.random.Generator | None = None,
    ) -> Example:
        """The example that asks `turns`. Training passes `rng`; an answer of None leaves just the prompt."""
        caption = self.caption(dialog)
        if rng is not None and rng.random() < self.input.caption_drop_rate:
            caption = []
        if rng is not None and self.input.stream_drop_rate:
            streams = [rows[:0] if rng.random() < self.input.stream_drop_rate else rows for rows in streams]
        example = self._fit(dialog, turns, streams, caption)
        return example if rng is None else replace(example, noise=rng.random(len(example.ids), np.float32))

    def collate(self, examples: Sequence[Example], training: bool = False) -> Batch:
        if not training:
            return collate(examples, self.pad_id)
        return collate(examples, self.pad_id, self.pack_length, self.padded_to, self.positions)

    def answer_ids(self, answer: str) -> list[int]:
        """The labels of an answer, which no prompt changes."""
        return [*self.vocabulary.encode(answer), self.end_id]

    def caption(self, dialog: TokenDialog) -> list[int]:
        return [token for part in self.input.descriptions(dialog.caption, dialog.summary) for token in part]

    def state(self, token: str | None) -> list[int]:
        return [self.vocabulary.id(token)] if token and self.input.state_tokens else []

    def first_round(self, turn: int) -> int:
        return 0 if self.input.history is None else max(0, turn - self.input.history)

    def _fit(self, dialog: TokenDialog, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]) -> Example:
        """Drop the oldest rounds, then the caption's tail, until the prompt is within the limit."""
        first, cut = self.first_round(turns[0]), False
        while True:
            example, prompt_length = self.arrange(dialog, first, turns, streams, caption)
            excess = prompt_length - self.input.max_length
            if excess <= 0:
                return replace(example, cut=True) if cut else example
            if first < turns[0]:
                first += 1
            elif caption:
                caption = caption[:-excess]
            else:
                raise UserError(
                    f"the question and the streams alone take {prompt_length} positions, "
                    f"and input.max_length is {self.input.max_length}"
                )
            cut = True

    @abstractmethod
    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        """The example whose history starts at round `first`, and the length of its (last) prompt."""
