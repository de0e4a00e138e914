"""What video-language models share as backbones: their prompt, and a language model that reads stored video tokens.

A family's file adds three things: its vision tower's call, the grid of tokens that gives, and their words in a prompt.
"""

import itertools
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, ProcessorMixin

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import PLACEHOLDER, TokenDialog, Vocabulary
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError
from avdialog.files.hub import from_pretrained
from avdialog.models.backbones.causal import SLOT, CausalModel, ChatLayout
from avdialog.models.mst_mixer import Model
from avdialog.models.native_tokens import NativeTokenProjection

LANGUAGE_MODELS = {"text_model", "language_model"}  # what the library calls that part

Piece = str | list[int]  # text that is still to be tokenised, or ids


class Prompt:
    """A prompt under construction. Its texts are tokenised together at the end, as a processor would do it."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.sections: dict[object, tuple[int, int]] = {}  # by name: its first piece, and the one after its last

    def add(self, *pieces: Piece, name: object = None) -> None:
        if name is not None:
            self.sections[name] = len(self.pieces), len(self.pieces) + len(pieces)
        self.pieces.extend(piece or "" for piece in pieces)  # an empty list of ids must not split a text

    def tokenize(self, vocabulary: Vocabulary) -> tuple[list[int], dict[object, tuple[int, int]]]:
        """The ids, and where each named section starts and ends among them."""
        ids: list[int] = []
        starts: list[int] = []  # of each piece
        for is_text, neighbours in itertools.groupby(self.pieces, lambda piece: isinstance(piece, str)):
            group: list[Any] = list(neighbours)
            offsets = itertools.accumulate(map(len, group[:-1]), initial=0)
            if is_text:
                group_ids, token_ends = vocabulary.encode_with_ends("".join(group))
                starts += [len(ids) + bisect_right(token_ends, offset) for offset in offsets]
            else:
                group_ids = list(itertools.chain(*group))
                starts += [len(ids) + offset for offset in offsets]
            ids += group_ids
        starts.append(len(ids))
        return ids, {name: (starts[first], starts[after]) for name, (first, after) in self.sections.items()}


class VideoLayout(ChatLayout):
    """The model's chat template, with a first message of video prompt, other streams, instruction, caption, question.

    With no mixer and no other stream, the ids are those of the model's own processor.
    """

    marker: str  # what the template writes for a video
    closing_tokens = 0  # the rows of a video's stream that follow its last frame's

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any) -> None:
        if not settings.video_stream:
            raise UserError(
                f"{settings.backbone.name} is a video-language model, and needs a stream whose extractor has "
                "kind = tower. The preset smolvlm has one."
            )
        self.config = config
        self.video = list(settings.streams).index(settings.video_stream)
        self.native = [list(settings.streams).index(name) for name in settings.native_streams]
        self.tower = settings.extract[settings.video_stream]
        vocabulary.tokenizer.chat_template = self.template(vocabulary.tokenizer)
        added = sorted(vocabulary.tokenizer.get_added_vocab(), key=len, reverse=True)
        self._added_tokens = re.compile(f"({'|'.join(map(re.escape, added))})")
        self._templates: dict[int, list[str]] = {}
        super().__init__(settings, vocabulary, config)
        if self._parts(0)[0].count(self.marker) != 1:
            raise UserError(f"The chat template of {settings.backbone.name} does not put a video before the text.")
        if settings.mixer.kind == "none":  # nothing reads them, and without them the prompt is the model's own
            for index in self.native:
                self.stream_states[index] = []
            self.caption_state = []

    def template(self, tokenizer: Any) -> str | None:
        """The processor's chat template, as the tokenizer's own may know no videos."""
        found, _ = from_pretrained(ProcessorMixin.get_processor_dict, tokenizer.name_or_path)
        return found.get("chat_template") or tokenizer.chat_template

    def video_prompt(self, tokens: int, stretch: Stretch) -> str:
        """What takes the marker's place: text in which `PLACEHOLDER` stands for each of the video's tokens."""
        return PLACEHOLDER * tokens

    def rotary(self, length: int, slots: np.ndarray, stretch: Stretch) -> np.ndarray | None:
        """The positions [3, length] of a prompt with the video's tokens at `slots`, if they do not just count up."""
        return None

    def native_prompt(self, streams: list[np.ndarray], stretch: Stretch) -> str:
        """The same, for all of the backbone's own streams."""
        tokens = len(streams[self.video])
        return self.video_prompt(tokens, stretch) if tokens else ""

    def with_positions(self, example: Example, stretch: Stretch) -> Example:
        """The example with its rotary positions. The video's slots are all those of `native_prompt`."""
        return replace(example, rotary=self.rotary(len(example.ids), example.row_positions(self.video), stretch))

    def frame_times(self, stretch: Stretch) -> np.ndarray:
        """When the tower's frames are, in the whole video."""
        return stretch.frame_times(self.tower.frames, self.tower.fps)

    def frame_count(self, stretch: Stretch) -> int:
        return len(self.frame_times(stretch))

    def time_steps(self, stretch: Stretch) -> int:
        """The number of points in time among the video's tokens."""
        return self.frame_count(stretch)

    def position_count(self, stream: int, rows: int, stretch: Stretch) -> int:
        """A connector is given a video moment by moment, so each keeps its place, its time and its words."""
        if stream != self.video or stream not in self.connectors or not rows:
            return super().position_count(stream, rows, stretch)
        moments = self.time_steps(stretch)
        of_a_moment = self.connectors[stream].of(moments, (rows - self.closing_tokens) // moments)
        return moments * of_a_moment + self.closing_tokens

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        prompt = Prompt()
        parts = self._parts(turns[-1] - first)
        self._add_introduction(prompt, parts[0], dialog, streams, caption)
        for number, turn in enumerate(range(first, turns[-1] + 1)):
            if number > 0:
                prompt.add(*self._pieces(parts[2 * number]))
            prompt.add(self.vocabulary.decode(dialog.questions[turn]), name=("question", turn))
            # In one pass an answer is both asked for and history, so it is always written as it is asked for.
            if turn in turns or self.one_pass:
                opening, lead = self._answer_opening(number)
            else:
                opening = parts[2 * number + 1]
                lead = ""
            prompt.add(*self._pieces(opening))
            answer = dialog.answers[turn]
            answer_text = "" if answer is None else lead + self.vocabulary.decode(answer)
            prompt.add(answer_text, name=("answer", turn))
        ids, sections = prompt.tokenize(self.vocabulary)

        labels = [IGNORED] * len(ids)
        for turn in turns:
            if dialog.answers[turn] is not None:
                start, end = sections["answer", turn]
                labels[start - 1 : end] = [*ids[start:end], self.end_id]

        modalities = []
        slots = []
        placeholders = np.flatnonzero(np.array(ids) == self.placeholder_id)
        for index in range(len(streams) + 1):  # the caption comes last
            start, end = sections[index]
            modalities.append((end, start, end - start))  # its state token follows it
            if index < len(streams):
                slots.append(placeholders[(start <= placeholders) & (placeholders < end)])

        prompt_length, _ = sections["answer", turns[-1]]
        moments = {self.video: self.time_steps(dialog.stretch)}
        utterances = [sections[kind, turn] for turn in range(first, turns[-1] + 1) for kind in ("question", "answer")]
        texts = [sections[len(streams)], *utterances]
        example = Example(ids, labels, modalities, streams, slots=slots, moments=moments, texts=texts)
        return self.with_positions(example, dialog.stretch), prompt_length

    def _add_introduction(
        self, prompt: Prompt, template: str, dialog: TokenDialog, streams: list[np.ndarray], caption: list[int]
    ) -> None:
        """Add all that comes before the first question. Each modality is a section, named by its index."""
        before_video, after_video = template.split(self.marker)
        prompt.add(*self._pieces(before_video))
        prompt.add(*self._pieces(self.native_prompt(streams, dialog.stretch)), name=self.video)
        prompt.add(self.stream_states[self.video], *self._pieces(after_video))
        for index, rows in enumerate(streams):
            if index != self.video:
                count = 0 if index in self.native else len(rows)  # those are in the video's prompt
                prompt.add([self.placeholder_id] * count, name=index)
                prompt.add(self.stream_states[index])
        if dialog.instruction:
            prompt.add(f"{dialog.instruction}\n")
        prompt.add(self.vocabulary.decode(caption), name=len(streams))
        prompt.add(self.caption_state)
        if caption:
            prompt.add("\n")

    def answer_ids(self, answer: str) -> list[int]:
        _, lead = self._answer_opening(0)
        return super().answer_ids(lead + answer)

    def caption_ids(self, captions: list[str]) -> list[int]:
        return self.vocabulary.encode(" ".join(captions))

    def _content(self, number: int) -> Any:
        text = {"type": "text", "text": super()._content(number)}
        return [{"type": "video"}, text] if number == 0 else [text]

    def _parts(self, rounds: int) -> list[str]:
        """The template's text before each utterance and after the last, for a question after so many rounds."""
        if rounds not in self._templates:
            self._templates[rounds] = SLOT.split(self._render(2 * rounds + 1))[::2]
        return self._templates[rounds]

    def _only_appends(self, rounds: int) -> bool:
        shorter = self._parts(rounds)
        longer = self._parts(rounds + 1)[: len(shorter)]
        same_words = [part.split() for part in shorter] == [part.split() for part in longer]
        # LLaVA-OneVision asks with "assistant\n", but writes "assistant \n" once the answer is there.
        same_spacing = shorter[:-1] == longer[:-1] and longer[-1].startswith(shorter[-1])
        return same_words and (same_spacing or self.input.one_pass == "loose")

    def _answer_opening(self, rounds: int) -> tuple[str, str]:
        """The text that asks for an answer, and what the model then writes before it: SmolVLM, a space."""
        asking = self._parts(rounds)[-1]
        answered = self._parts(rounds + 1)[2 * rounds + 1]
        if answered.startswith(asking):
            return asking, answered.removeprefix(asking)
        return asking, ""

    def _pieces(self, text: str) -> list[Piece]:
        """A template's text, with its special tokens as ids. Users' text never comes through here."""
        pieces: list[Piece] = []
        for index, part in enumerate(self._added_tokens.split(text)):
            is_token = index % 2 == 1  # `split` gives the matches between the texts
            pieces.append([self.vocabulary.id(part)] if is_token else part)
        return pieces


class TowerModel(Model):
    """A model with a vision tower of its own. That is frozen, has run in `extract`, and is dropped.

    A family derives from this, and then from the class that runs its language model.
    """

    auto_class: ClassVar[Any] = AutoModelForImageTextToText
    layout: VideoLayout

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        parts = dict(backbone.model.named_children())
        parts |= dict(backbone.model.named_parameters(recurse=False))
        for name in parts.keys() - LANGUAGE_MODELS:
            delattr(backbone.model, name)
        super().__init__(backbone, settings, layout)

    def projection(self, name: str, settings: Settings, table: nn.Embedding) -> nn.Module:
        if name not in settings.native_streams:
            return super().projection(name, settings, table)
        closing_tokens = self.layout.closing_tokens if name == settings.video_stream else 0
        return NativeTokenProjection(name, settings.streams[name], table, closing_tokens)

    def project(self, stream: int, batch: Batch, dtype: torch.dtype) -> Tensor:
        if stream != self.layout.video:
            return super().project(stream, batch, dtype)
        rows = batch.streams[stream].to(dtype)
        moments = [by_stream[stream] for by_stream in batch.moments]
        return self.projections[stream](rows, batch.times[stream], batch.row_counts[stream], moments)

    @staticmethod
    def frame_size(config: Any) -> int:
        """The side of the frames that the model is used to."""
        return config.vision_config.image_size

    @staticmethod
    def resize_as_processor(pictures: list[Any], size: int, processor: dict[str, Any]) -> np.ndarray | None:
        """The frames as bytes [frames, size, size, 3], if the model's processor does more than resize them once."""
        return None

    @staticmethod
    def token_width(config: Any) -> int:
        return config.get_text_config().hidden_size

    @classmethod
    def frames_per_moment(cls, config: Any) -> int | None:
        """How many frames the tower reads together, apart from all others. None if it may relate any two."""
        return None

    @classmethod
    def encode_videos(cls, model: Any, pixels: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """`encode_video` for each of [videos, frames, 3, size, size]: in one call, if that gives the same."""
        together = cls.frames_per_moment(model.config)
        if together is None or pixels.shape[1] % together:
            return [cls.encode_video(model, video) for video in pixels]
        grid, closing_tokens = cls.encode_video(model, pixels.flatten(0, 1))
        return [(part, closing_tokens) for part in grid.chunk(len(pixels))]

    @classmethod
    def encode_video(cls, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens [times, side, side, width] of frames [frames, 3, size, size], and any [n, width] that follow."""
        raise NotImplementedError


class VideoModel(TowerModel, CausalModel):
    """One whose language model has Llama's structure, and so runs in our own loop, with the mixer."""

    @property
    def text_model(self) -> Any:
        return next(self.backbone.model.children())
