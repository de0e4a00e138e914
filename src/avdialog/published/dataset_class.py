"""The published program's dataset class and helpers, for scripts written against them: a thin layer over our layout."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from avdialog.config.aliases import PUBLISHED_DEFAULTS
from avdialog.config.hocon import Layer, plain
from avdialog.config.load import from_layers
from avdialog.config.settings import InputSettings, Settings, Split
from avdialog.data.arrays import resample
from avdialog.data.batch import IGNORED
from avdialog.data.features import Problems
from avdialog.data.store import Source
from avdialog.data.vocabulary import ADDED_TOKENS, TokenDialog, Vocabulary
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.hub import load_tokenizer
from avdialog.models.backbones.bart import BartLayout
from avdialog.published.turn_pickles import TOKENIZER
from avdialog.tasks.avsd_format import UNDISCLOSED

ADDITIONAL_SPECIAL_TOKENS = list(ADDED_TOKENS)
_INTERVALS = ["i3d_rgb_interval", "i3d_flow_interval", "sam_interval", "audio_interval"]


@cache
def _vocabulary(tokenizer: Any) -> Vocabulary:
    return Vocabulary(tokenizer)


@cache
def _text_layout(tokenizer: Any, state_tokens: bool) -> BartLayout:
    settings = Settings.model_construct(input=InputSettings(state_tokens=state_tokens))
    return BartLayout(settings, _vocabulary(tokenizer))


def _settings(config: Mapping[str, Any]) -> Settings:
    return from_layers([PUBLISHED_DEFAULTS, Layer("config", plain(config))])


def tokenize(text: str, tokenizer: Any) -> list[int]:
    return _vocabulary(tokenizer).encode(text)


def build_input_from_segments(
    caption: Sequence[list[int]],
    history_orig: Sequence[list[int]],
    reply: list[int],
    tokenizer: Any,
    add_state_tokens: bool = True,
    drop_caption: bool = False,
) -> dict[str, list[int]]:
    """The text part of the input, and the labels. `history_orig` ends with the question."""
    questions = list(history_orig[::2])
    answers: list[list[int] | None] = [*history_orig[1::2], reply]
    dialog = TokenDialog(questions, answers, [], [])
    caption_ids = []
    if not drop_caption:
        for part in caption:
            caption_ids += part
    layout = _text_layout(tokenizer, add_state_tokens)
    example, _ = layout.arrange(dialog, first=0, turns=[len(questions) - 1], streams=[], caption=caption_ids)
    return {"input_ids": example.ids, "lm_labels": example.labels}


def _turns(source: Source, tokenizer: Any) -> list[tuple[Dialog, dict[str, Any]]]:
    """Each turn that is asked: its dialog, and its token ids under the published program's keys."""
    if any(turn.is_timed for dialog in source.dialogs for turn in dialog.turns):
        raise UserError(
            f"{source.path} has questions with times, and the published dataset class gives whole videos, "
            "which would tell of what follows a question. `avdialog train` gives each its stretch."
        )
    vocabulary = _vocabulary(tokenizer)
    settings = source.settings
    limit = settings.dataset.max_examples
    turns = []
    for dialog in source.dialogs:
        ids = vocabulary.encode_dialog(dialog)
        caption = settings.input.descriptions(ids.caption, ids.summary)
        for turn in range(dialog.first_asked, len(dialog.turns)):
            history = []
            first = 0 if settings.input.history is None else max(0, turn - settings.input.history)
            for earlier in range(first, turn):
                history += [ids.questions[earlier], ids.answers[earlier]]
            history.append(ids.questions[turn])
            answer = vocabulary.encode(UNDISCLOSED) if ids.answers[turn] is None else ids.answers[turn]
            turns.append((dialog, {"vid": dialog.video, "history": history, "answer": answer, "caption": caption}))
        if limit and len(turns) >= limit:
            break
    return turns[:limit]


def get_dataset(config: Mapping[str, Any], split: Split, tokenizer: Any) -> tuple[list[Any], dict[str, dict[str, str]]]:
    """Each turn's ids, and each stream's file for each video."""
    settings = _settings(config)
    source = Source(settings, split)
    paths: dict[str, dict[str, str]] = {}
    for stream, files in source.features.files.items():
        paths[stream] = {}
        for video in source.videos:
            location = files.find(video)
            if location:
                paths[stream][video] = str(location.path)
    return [turn for _, turn in _turns(source, tokenizer)], paths


class AVSDDataset(Dataset[tuple[Any, ...]]):
    """The published dataset class. Items hold whole arrays, so they come from the feature files or the pickles."""

    def __init__(self, config: Mapping[str, Any], split: Split) -> None:
        self.config = config
        self.split = split
        self._settings = _settings(config)
        self.tokenizer = load_tokenizer(TOKENIZER)
        self.vocab_size = len(_vocabulary(self.tokenizer))
        self._source = Source(self._settings, split)
        self._turns = _turns(self._source, self.tokenizer)

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        dialog, turn = self._turns[index]
        settings = self._settings.input
        dropped = self.split == "train" and torch.rand(()).item() < settings.caption_drop_rate
        text = build_input_from_segments(
            turn["caption"], turn["history"], turn["answer"], self.tokenizer, settings.state_tokens, dropped
        )
        length = len(text["input_ids"])
        question_length = len(turn["history"][-1]) + 1  # with its </s>
        if settings.state_tokens:
            question_length += 1
        question_start = length - question_length
        problems = Problems()
        # The published settings give no widths to check.
        streams = [stream.rows for stream in self._source.features.read(dialog, problems, any_width=True)]
        if len(problems):
            raise UserError(self._source.features.describe(problems, 1))
        ids = torch.tensor(text["input_ids"])
        labels = torch.tensor(text["lm_labels"])
        return ids, labels, [0, question_start], [question_start, length], *streams, dialog.video

    def collate_fn(self, items: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        """The published batch. Streams are resampled to the shortest one, and intervals include state tokens."""
        ids, labels, histories, questions, *streams, _ = zip(*items, strict=True)
        rows = self._settings.input.rows
        for arrays in streams:
            rows = min(rows, *map(len, arrays))

        layout = BartLayout(self._settings, _vocabulary(self.tokenizer))
        video: list[int] = []  # the ids that stand for the streams, in front of the text
        stream_intervals = []
        for state in layout.stream_states:
            start = len(video)
            video += state + [layout.placeholder_id] * rows
            stream_intervals.append([start, len(video)])
        video_ids = torch.tensor([video] * len(items))
        input_ids = pad_sequence(list(ids), batch_first=True, padding_value=layout.pad_id)

        text_start = len(video)
        batch: dict[str, Any] = {"input_ids": input_ids, "video_place_holder_ids": video_ids}
        for name, arrays in zip(self._settings.streams, streams, strict=True):
            resampled = [resample(np.asarray(array), rows) for array in arrays]
            batch[name] = torch.from_numpy(np.stack(resampled)).float()
        batch["lm_labels"] = pad_sequence(list(labels), batch_first=True, padding_value=IGNORED)
        batch["input_mask"] = torch.cat([video_ids, input_ids], dim=1) != layout.pad_id
        batch.update(zip(_INTERVALS, stream_intervals, strict=True))
        batch["history_intervals"] = [[text_start + start, text_start + end] for start, end in histories]
        batch["question_intervals"] = [[text_start + start, text_start + end] for start, end in questions]
        batch["vis_state_vector_idx"] = [start for start, _ in stream_intervals]
        batch["history_state_vector_idx"] = [text_start + 1] * len(items)  # after <s>
        batch["question_state_vector_idx"] = [text_start + start for start, _ in questions]
        return batch
