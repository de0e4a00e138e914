"""From a question's messages to a model's input: where the text and the streams' rows go."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import ANSWER_ROOM, DecodeSettings, Settings, StreamSettings
from avdialog.data.batch import Batch, Example, Rounding, collate
from avdialog.data.vocabulary import PLACEHOLDER, TokenDialog, Vocabulary
from avdialog.dialog.messages import messages
from avdialog.dialog.question import Question
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.videos import video_key

# A user's connector: building it, and finding how many positions it makes of a stream's rows.

BUILT_IN = ("linear", "mlp")  # these keep the number of rows


def build_custom_connector(name: str, stream: StreamSettings, width: int) -> Any:
    setting = f"streams.{name}.projection"
    found = plugin(setting, stream.projection, dict.fromkeys(BUILT_IN))
    module = with_options(setting, found, stream.projection_options, positional=2)(stream.width, width)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{setting} = {stream.projection!r} must name a torch module.")
    return module


class PositionCounts:
    """The positions that a user's connector gives for each number of rows. A layout must know before the model runs."""

    def __init__(self, name: str, stream: StreamSettings, width: int) -> None:
        self.name = name
        self.stream = stream
        self.width = width
        self._known: dict[tuple[int, int], int] = {}

    def of(self, groups: int, rows: int) -> int:
        """For each of some groups of rows that run together: videos, or a video's frames."""
        if (groups, rows) not in self._known:
            self._known[groups, rows] = self._try(groups, rows) if rows else 0
        return self._known[groups, rows]

    @cached_property
    def _module(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # a copy of its own, whose weights do not matter
            return build_custom_connector(self.name, self.stream, self.width).eval()

    @torch.no_grad()
    def _try(self, groups: int, rows: int) -> int:
        shape = tuple(self._module(torch.zeros(groups, rows, self.stream.width)).shape)
        if len(shape) != 3 or shape[0] != groups or shape[1] == 0 or shape[2] != self.width:
            raise UserError(
                f"streams.{self.name}.projection must turn [{groups}, {rows}, {self.stream.width}] into "
                f"[{groups}, one or more, {self.width}], and for one video gave {list(shape)}"
            )
        return shape[1]


def check_position_counts(names: Sequence[str], projected: list[torch.Tensor], slots: list[torch.Tensor]) -> None:
    for name, embeddings, its_slots in zip(names, projected, slots, strict=False):
        if len(embeddings) != len(its_slots):
            raise UserError(
                f"streams.{name}.projection gave {len(embeddings)} embeddings, and for zeros of the same shape "
                f"{len(its_slots)}. Their number must follow from the input's shape alone, in training as in answering."
            )


# Each family of backbone says where the text and the streams go.

NO_LIMIT = 1 << 30
USUAL_ROUNDS = 16  # a history of up to so many rounds is tried whole, as it nearly always fits


class Layout(ABC):
    """How a family of backbone lays out a question as an example, for training and answering alike."""

    modalities: list[str]
    end_id: int  # ends an answer
    one_pass = False  # whether an example can train on several answers of a dialog at once
    slides_windows = False  # whether the model applies its sliding window, so that a prompt may be longer than that

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        """`config` is the backbone's."""
        self.settings = settings
        self.input = settings.input
        self.vocabulary = vocabulary
        self.positions = _most_positions(config, self.slides_windows)
        self.max_length = self.input.max_length or self.room_for_prompt()
        self.answer_room = ANSWER_ROOM  # training fits it to its answers, and the run records that
        self.pad_id = vocabulary.tokenizer.pad_token_id or 0
        self.placeholder_id = vocabulary.id(PLACEHOLDER)
        self.stream_states = [self.state(token) for token in settings.stream_tokens]
        self.connectors: dict[int, PositionCounts] = {}  # the user's own, by stream
        for index, (name, stream) in enumerate(settings.streams.items()):
            if stream.projection not in BUILT_IN:
                width = stream.width if name in settings.native_streams else config.get_text_config().hidden_size
                self.connectors[index] = PositionCounts(name, stream, width)

        tokens: dict[str, str | None] = dict(zip(settings.streams, settings.stream_tokens, strict=True))
        tokens["history"] = self.input.history_token
        tokens["question"] = self.input.question_token
        self.state_ids = {name: vocabulary.id(token) for name, token in tokens.items() if token}

    def example(
        self,
        question: Question,
        answer: str | None = None,
        earlier_turns: Sequence[int] = (),
        rng: np.random.Generator | None = None,
    ) -> Example:
        """A question's prompt, with `answer` as its labels if there is one.

        Training passes `rng`, and with `one_pass` also the `earlier_turns` whose answers it learns with this one.
        """
        dialog = self.tokenize(question, answer)
        turns = [*earlier_turns, len(dialog.questions) - 1]
        example = self.encode(dialog, turns, question.media.streams(), rng)
        video = int(fingerprint(video_key(question.dialog.video), 15), 16)
        times = [turn.end if turn.time is None else turn.time for turn in question.dialog.turns]
        return replace(example, video=video, stretch=dialog.stretch, turn_times=times)

    def with_answers(self, prompt: Example, answers: Sequence[list[int]]) -> Example:
        """Several answers after one prompt, which is then encoded once. Each answer is its labels."""
        labels = [token for answer in answers for token in answer]
        branches = np.repeat(np.arange(1, len(answers) + 1), [len(answer) for answer in answers])
        return replace(prompt, labels=labels, branches=branches)

    def fits(self, question: Question, answer: str | None, limit: int) -> bool:
        """Whether the question's whole prompt takes at most `limit` positions."""
        dialog = self.tokenize(question, answer)
        turn = len(dialog.questions) - 1
        streams = self._as_positions(question.media.streams(), dialog.stretch)

        def fits_with(rounds: int) -> bool:
            _, length = self.arrange(dialog, turn - rounds, [turn], streams, dialog.caption)
            return length <= limit

        return _most_that_fit(turn, fits_with) == turn

    def tokenize(self, question: Question, answer: str | None) -> TokenDialog:
        """The question's messages, and the answer, as ids."""
        conversation = messages(question, self.settings)
        encode = self.vocabulary.encode
        utterances = [encode(text) for message in conversation for text in message.texts("text")]
        answer_ids = None if answer is None else encode(answer)
        return TokenDialog(
            questions=utterances[::2],
            answers=[*utterances[1::2], answer_ids],
            caption=self.caption_ids(conversation[0].texts("caption")),
            summary=[],
            stretch=question.media.stretch(),
            instruction="".join(conversation[0].texts("instruction")),
        )

    def encode(
        self,
        dialog: TokenDialog,
        turns: Sequence[int],
        streams: list[np.ndarray],
        rng: np.random.Generator | None = None,
    ) -> Example:
        """The example that asks `turns` of a tokenised dialog. With `rng`, inputs are dropped out as in training."""
        caption = dialog.caption + dialog.summary
        if rng is None:
            example = self._fit(dialog, turns, self._as_positions(streams, dialog.stretch), caption)
            return replace(example, streams=streams)
        if rng.random() < self.input.caption_drop_rate:
            caption = []
        if self.input.stream_drop_rate:
            streams = [rows[:0] if rng.random() < self.input.stream_drop_rate else rows for rows in streams]
        example = self._fit(dialog, turns, self._as_positions(streams, dialog.stretch), caption)
        return replace(example, streams=streams, noise=rng.random(len(example.ids), np.float32))

    def collate(self, examples: Sequence[Example], rounding: Rounding | None = None) -> Batch:
        if rounding:
            rounding = Rounding(*(ladder._replace(longest=self.positions) for ladder in rounding))
        return collate(examples, self.pad_id, list(self.settings.streams), rounding)

    def answer_ids(self, answer: str) -> list[int]:
        """The labels of an answer, which no prompt changes."""
        return [*self.vocabulary.encode(answer), self.end_id]

    def room_for_prompt(self) -> int:
        """The most positions that the model can read."""
        return self.positions

    def with_room(self, decode: DecodeSettings) -> DecodeSettings:
        """The settings with a `max_length` that is a number, and no more than the model can write."""
        max_length = min(decode.max_length or self.answer_room, self.room_for_any_answer())
        if decode.min_length >= max_length:
            raise UserError(f"decode.min_length is {decode.min_length}, and there is room for {max_length} tokens.")
        return decode.model_copy(update={"max_length": max_length})

    def room_for_any_answer(self) -> int:
        """The most tokens that decoding may write."""
        return self.positions

    def room_for_answer(self, prompt: Example) -> int:
        """The most tokens that the model can write after a prompt."""
        return self.positions

    def template_end(self) -> str:
        """The text with which a chat template asks for an answer."""
        return ""

    def caption_ids(self, captions: list[str]) -> list[int]:
        """The descriptions of a video, one straight after the other, as the published program has them."""
        return [token for caption in captions for token in self.vocabulary.encode(caption)]

    def state(self, token: str | None) -> list[int]:
        """A state token's id as a list, which is empty where the model has no state tokens."""
        if token and self.input.state_tokens:
            return [self.vocabulary.id(token)]
        return []

    def position_count(self, stream: int, rows: int, stretch: Stretch) -> int:
        """How many positions so many rows of a stream take."""
        return self.connectors[stream].of(1, rows) if stream in self.connectors else rows

    def _as_positions(self, streams: list[np.ndarray], stretch: Stretch) -> list[np.ndarray]:
        """What `arrange` is given for each stream: for each of its positions, the number of the row that it is at."""
        counts = [self.position_count(index, len(rows), stretch) for index, rows in enumerate(streams)]
        return [np.arange(count) * len(rows) // count for count, rows in zip(counts, streams, strict=True)]

    def _fit(self, dialog: TokenDialog, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]) -> Example:
        """Drop the oldest rounds, then the caption's tail, until the prompt is within `max_length`."""
        limit = self.max_length
        history = turns[0]
        tried: dict[int, tuple[Example, int]] = {}

        def fits_with(rounds: int) -> bool:
            tried[rounds] = self.arrange(dialog, history - rounds, turns, streams, caption)
            _, length = tried[rounds]
            return length <= limit

        rounds = _most_that_fit(history, fits_with)
        example, length = tried[max(rounds, 0)]
        if rounds == history:
            return example

        while length > limit:
            if not caption:
                room = "input.max_length is" if self.input.max_length else "the model reads"
                raise UserError(f"the question and the streams alone take {length} positions, and {room} {limit}")
            caption = caption[: limit - length]
            example, length = self.arrange(dialog, history, turns, streams, caption)
        return replace(example, cut=True)

    @abstractmethod
    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        """The example whose history starts at round `first`, and the length of its (last) prompt."""


def share_of_prompt(context: int) -> int:
    """How much of a context a prompt may fill, where the answer must fit in there too."""
    return context - min(256, context // 8)


def _most_positions(config: Any, slides_windows: bool) -> int:
    """The most positions that a backbone reads or writes."""
    if config is None:
        return NO_LIMIT
    text_config = config.get_text_config()
    keys = ["max_position_embeddings", "max_seq_len"]
    if not slides_windows:
        keys.append("sliding_window")
    return min(getattr(text_config, key, None) or NO_LIMIT for key in keys)


def _most_that_fit(total: int, fits: Callable[[int], bool]) -> int:
    """The most rounds, up to `total`, for which `fits` holds; -1 if not even none do.

    It doubles the rounds until they are too many, and then bisects, so a long dialog costs no more than the part of
    it that fits.
    """
    known_to_fit = -1
    tried = min(total, USUAL_ROUNDS)
    while fits(tried):
        if tried == total:
            return total
        known_to_fit = tried
        tried = min(total, 2 * tried)

    unknown = range(known_to_fit + 1, tried)
    return known_to_fit + bisect_left(unknown, True, key=lambda rounds: not fits(rounds))
