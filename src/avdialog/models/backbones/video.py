"""What video-language models share as backbones: their prompt, and a language model that reads stored video tokens.

A family's file adds three things: its vision tower's call, the grid of tokens that gives, and their words in a prompt.
"""

import itertools
import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from transformers import AutoModelForImageTextToText, ProcessorMixin

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Example
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import PLACEHOLDER, TokenDialog, Vocabulary
from avdialog.errors import UserError
from avdialog.files.hub import from_pretrained
from avdialog.models.backbones.causal import SLOT, CausalModel, ChatLayout

LANGUAGE_MODELS = {"text_model", "language_model"}  # what the library calls that part

Piece = str | list[int]  # text that is still to be tokenised, or ids


class VideoLayout(ChatLayout):
    """The model's chat template, with a first message of video prompt, other streams, instruction, caption, question.

    With no mixer and no other stream, the ids are those of the model's own processor.
    """

    marker: ClassVar[str]  # what the template writes for a video

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any) -> None:
        if not settings.video_stream:
            raise UserError(
                f"{settings.backbone.name} is a video-language model, and needs a stream whose extractor has "
                "kind = tower. The preset smolvlm has one."
            )
        self.config, self.instruction = config, settings.pretrained.instruction
        self.video = list(settings.streams).index(settings.video_stream)
        self.frames = settings.extract[settings.video_stream].frames
        vocabulary.tokenizer.chat_template = self.template(vocabulary.tokenizer)
        added = sorted(vocabulary.tokenizer.get_added_vocab(), key=len, reverse=True)
        self._added_tokens = re.compile(f"({'|'.join(map(re.escape, added))})")
        self._templates: dict[int, list[str]] = {}
        super().__init__(settings, vocabulary, config)
        if self._parts(0)[0].count(self.marker) != 1:
            raise UserError(f"The chat template of {settings.backbone.name} does not put a video before the text.")
        if settings.mixer.kind == "none":  # nothing reads them, and without them the prompt is the model's own
            self.stream_states[self.video], self.caption_state = [], []

    def template(self, tokenizer: Any) -> str | None:
        """The processor's chat template, as the tokenizer's own may know no videos."""
        found, _ = from_pretrained(ProcessorMixin.get_processor_dict, tokenizer.name_or_path)
        return found.get("chat_template") or tokenizer.chat_template

    def video_prompt(self, tokens: int, seconds: float) -> str:
        """What takes the marker's place: text in which `PLACEHOLDER` stands for each of the video's tokens."""
        return PLACEHOLDER * tokens

    def rotary(self, length: int, slots: np.ndarray, seconds: float) -> np.ndarray | None:
        """The positions [3, length] of a prompt with the video's tokens at `slots`, if they do not just count up."""
        return None

    def frame_times(self, seconds: float) -> np.ndarray:
        return (np.arange(self.frames) + 0.5) / self.frames * seconds

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        decode, parts = self.vocabulary.decode, self._parts(turns[-1] - first)
        pieces: list[Piece] = []
        spans: dict[object, tuple[int, int]] = {}  # the pieces of each modality and answer

        def add(*more: Piece, name: object = None) -> None:
            spans[name] = len(pieces), len(pieces) + len(more)
            pieces.extend(more)

        before, after = parts[0].split(self.marker)
        video = self.video_prompt(len(streams[self.video]), dialog.seconds) if len(streams[self.video]) else ""
        add(*self._pieces(before))
        add(*self._pieces(video), name=self.video)
        add(self.stream_states[self.video], *self._pieces(after))
        for index, rows in enumerate(streams):
            if index != self.video:
                add([self.placeholder_id] * len(rows), name=index)
                add(self.stream_states[index])
        add(self.instruction and f"{self.instruction}\n")
        add(decode(caption), name=len(streams))
        add(self.caption_state, "\n" * bool(caption))

        for number, turn in enumerate(range(first, turns[-1] + 1)):
            opening, lead = self._answer_opening(number) if turn in turns else (parts[2 * number + 1], "")
            add(
                *self._pieces(parts[2 * number] if number else ""),
                decode(dialog.questions[turn]),
                *self._pieces(opening),
            )
            answer = dialog.answers[turn]
            add("" if answer is None else lead + decode(answer), name=("answer", turn))

        ids, starts = self._tokenise(pieces)
        found = {name: (starts[start], starts[end]) for name, (start, end) in spans.items()}
        labels = [IGNORED] * len(ids)
        for start, end in (found["answer", turn] for turn in turns if dialog.answers[turn] is not None):
            labels[start - 1 : end] = [*ids[start:end], self.end_id]
        modalities = [(end, start, end - start) for start, end in (found[n] for n in range(len(streams) + 1))]
        placeholders = np.flatnonzero(np.array(ids) == self.placeholder_id)
        slots = [placeholders[(start <= placeholders) & (placeholders < end)] for end, start, _ in modalities[:-1]]
        rotary = self.rotary(len(ids), slots[self.video], dialog.seconds)
        return Example(ids, labels, modalities, streams, slots=slots, rotary=rotary), found["answer", turns[-1]][0]

    def answer_ids(self, answer: str) -> list[int]:
        return super().answer_ids(self._answer_opening(0)[1] + answer)

    def caption(self, dialog: TokenDialog) -> list[int]:
        parts = self.input.descriptions(dialog.caption, dialog.summary)
        return self.vocabulary.encode(" ".join(self.vocabulary.decode(part) for part in parts if part))

    def _content(self, number: int) -> Any:
        return [{"type": "video"}] * (number == 0) + [{"type": "text", "text": f"@@{number}@@"}]

    def _parts(self, rounds: int) -> list[str]:
        """The template's text before each utterance and after the last, for a question after so many rounds."""
        if rounds not in self._templates:
            self._templates[rounds] = SLOT.split(self._render(2 * rounds + 1))[::2]
        return self._templates[rounds]

    def _only_appends(self, rounds: int) -> bool:
        shorter, longer = ([*map(str.split, self._parts(count))] for count in (rounds, rounds + 1))
        return longer[: len(shorter)] == shorter

    def _answer_opening(self, rounds: int) -> tuple[str, str]:
        """The text that asks for an answer, and what the model then writes before it: SmolVLM, a space."""
        asking, answered = self._parts(rounds)[-1], self._parts(rounds + 1)[2 * rounds + 1]
        return asking, answered[len(asking) :] if answered.startswith(asking) else ""

    def _pieces(self, text: str) -> list[Piece]:
        """A template's text, with its special tokens as ids. Users' text never comes through here."""
        return [[self.vocabulary.id(part)] if n % 2 else part for n, part in enumerate(self._added_tokens.split(text))]

    def _tokenise(self, pieces: list[Piece]) -> tuple[list[int], list[int]]:
        """The ids, with neighbouring texts tokenised as one, and where each piece starts and the last one ends."""
        ids: list[int] = []
        starts: list[int] = []
        for is_text, grouped in itertools.groupby((piece or "" for piece in pieces), lambda p: isinstance(p, str)):
            group: list[Any] = list(grouped)
            offsets = itertools.accumulate(map(len, group[:-1]), initial=0)
            if is_text:
                more, ends = self.vocabulary.encode_with_ends("".join(group))
                starts += [len(ids) + bisect_right(ends, offset) for offset in offsets]
            else:
                more = [*itertools.chain(*group)]
                starts += [len(ids) + offset for offset in offsets]
            ids += more
        return ids, [*starts, len(ids)]


class VideoModel(CausalModel):
    """A video-language model's language model. Its frozen vision tower has run in `extract`, and is dropped."""

    auto_class = AutoModelForImageTextToText

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        parts = dict(backbone.model.named_children()) | dict(backbone.model.named_parameters(recurse=False))
        for name in parts.keys() - LANGUAGE_MODELS:
            delattr(backbone.model, name)
        super().__init__(backbone, settings, layout)

    @property
    def text_model(self) -> Any:
        return next(self.backbone.model.children())

    @staticmethod
    def frame_size(config: Any) -> int:
        """The side of the frames that the model is used to."""
        return config.vision_config.image_size

    @staticmethod
    def token_width(config: Any) -> int:
        return config.get_text_config().hidden_size

    @staticmethod
    @abstractmethod
    def encode_video(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens [times, side, side, width] of frames [frames, 3, size, size], and any [n, width] that follow."""
