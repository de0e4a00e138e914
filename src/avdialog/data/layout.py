"""Where a turn's streams and text go in the model's input: what all backbones share, and BART's way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Example, collate
from avdialog.data.dialog import TokenDialog
from avdialog.data.vocabulary import PLACEHOLDER, Vocabulary
from avdialog.errors import UserError


class Layout(ABC):
    modalities: list[str]
    end_id: int  # ends an answer
    one_pass = False  # whether `encode` takes several turns of a dialog at once
    pack_length = 0

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        self.input = settings.input
        self.vocabulary = vocabulary
        self.placeholder_id = vocabulary.id(PLACEHOLDER)
        self.stream_states = [self.state(token) for token in settings.stream_tokens]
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
        example = self._fit(dialog, turns, streams, caption)
        return example if rng is None else replace(example, noise=rng.random(len(example.ids), np.float32))

    def collate(self, examples: Sequence[Example], training: bool = False) -> Batch:
        if not training:
            return collate(examples, self.pad_id)
        # Kernels are built for each new shape, so training keeps to a few, unless that would pad past the limit.
        has_room = max(len(example.ids) for example in examples) + 8 <= self.input.max_length
        return collate(examples, self.pad_id, self.pack_length, 8 if has_room else 1)

    def caption(self, dialog: TokenDialog) -> list[int]:
        return [token for part in self.input.read_of(dialog.caption, dialog.summary) for token in part]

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


class BartLayout(Layout):
    """`<s1> rows <s0> rows … <s> <s4> caption </s> (</s> question </s> answer)* </s> <s5> question </s>`"""

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self.start_id, self.end_id = vocabulary.tokenizer.bos_token_id, vocabulary.tokenizer.eos_token_id
        self.history_state = self.state(self.input.history_token)
        self.question_state = self.state(self.input.question_token)
        self.modalities = [*settings.streams, *(["history"] if self.input.history_token else []), "question"]

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        (turn,) = turns
        end = self.end_id
        ids: list[int] = []
        modalities = []
        for state, rows in zip(self.stream_states, streams, strict=True):
            modalities.append((len(ids), len(ids) + len(state), len(rows)))
            ids += state + [self.placeholder_id] * len(rows)

        if self.input.history_token:
            ids.append(self.start_id)
            history_start = len(ids)
            ids += self.history_state + ([*caption, end] if caption else [])
            for earlier in range(first, turn):
                ids += [end, *dialog.questions[earlier], end, *(dialog.answers[earlier] or [])]
            ids.append(end)
            modalities.append((history_start, history_start, len(ids) - history_start))

        modalities.append((len(ids), len(ids) + len(self.question_state), len(dialog.questions[turn]) + 1))
        ids += [*self.question_state, *dialog.questions[turn], end]
        answer = dialog.answers[turn]
        return Example(ids, [] if answer is None else [*answer, end], modalities, streams), len(ids)
