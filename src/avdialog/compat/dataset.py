"""The published program's dataset class and helpers, for scripts written against them: a thin layer over our layout."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from avdialog.compat.turn_pickles import TOKENIZER
from avdialog.config.hocon import Layer, plain
from avdialog.config.load import from_layers
from avdialog.config.settings import InputSettings, Settings, Split
from avdialog.data.arrays import resample
from avdialog.data.batch import IGNORED
from avdialog.data.features import Problems
from avdialog.data.preprocess import Source
from avdialog.data.vocabulary import ADDED_TOKENS, TokenDialog, Vocabulary
from avdialog.errors import UserError
from avdialog.files.hub import load_tokenizer
from avdialog.models.backbones.bart import BartLayout
from avdialog.tasks.avsd_format import UNDISCLOSED
from avdialog.tasks.base import Dialog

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
    return from_layers([Layer("config", plain(config))])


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
    dialog = TokenDialog(questions, [*history_orig[1::2], reply], [], [])
    joined = [] if drop_caption else [token for part in caption for token in part]
    example, _ = _text_layout(tokenizer, add_state_tokens).arrange(dialog, 0, [len(questions) - 1], [], joined)
    return {"input_ids": example.ids, "lm_labels": example.labels}


def _turns(source: Source, tokenizer: Any) -> list[tuple[Dialog, dict[str, Any]]]:
    vocabulary, settings = _vocabulary(tokenizer), source.settings
    most = settings.dataset.max_examples
    turns = []
    for dialog in source.dialogs:
        ids = vocabulary.encode_dialog(dialog)
        caption = settings.input.descriptions(ids.caption, ids.summary)
        for turn in range(dialog.first_asked, len(dialog.turns)):
            first = 0 if settings.input.history is None else max(0, turn - settings.input.history)
            rounds = [part for n in range(first, turn) for part in (ids.questions[n], ids.answers[n])]
            answer = vocabulary.encode(UNDISCLOSED) if ids.answers[turn] is None else ids.answers[turn]
            history = [*rounds, ids.questions[turn]]
            turns.append((dialog, {"vid": dialog.video, "history": history, "answer": answer, "caption": caption}))
        if most and len(turns) >= most:
            break
    return turns[:most]


def get_dataset(config: Mapping[str, Any], split: Split, tokenizer: Any) -> tuple[list[Any], dict[str, dict[str, str]]]:
    """Each turn's ids, and each stream's file for each video."""
    settings = _settings(config)
    source = Source(settings, split)
    paths = {
        name: {video: str(location.path) for video in source.videos if (location := files.find(video))}
        for name, files in source.features.files.items()
    }
    return [turn for _, turn in _turns(source, tokenizer)], paths


class AVSDDataset(Dataset[tuple[Any, ...]]):
    """The published dataset class. Items hold whole arrays, so they come from the feature files or the pickles."""

    def __init__(self, config: Mapping[str, Any], split: Split) -> None:
        self.config, self.split = config, split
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
        question = length - len(turn["history"][-1]) - 1 - settings.state_tokens
        problems = Problems()
        # Their settings give no widths.
        streams = [rows for rows, _ in self._source.features.read(dialog, problems, any_width=True)]
        if len(problems):
            raise UserError(self._source.features.describe(problems, 1))
        ids, labels = torch.tensor(text["input_ids"]), torch.tensor(text["lm_labels"])
        return ids, labels, [0, question], [question, length], *streams, dialog.video

    def collate_fn(self, items: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        """The published batch: streams get its least row count, and intervals include their state token."""
        ids, labels, histories, questions, *streams, _ = zip(*items, strict=True)
        rows = min(self._settings.input.rows, *(len(array) for stream in streams for array in stream))
        layout = BartLayout(self._settings, _vocabulary(self.tokenizer))
        video = [token for state in layout.stream_states for token in state + [layout.placeholder_id] * rows]
        starts = list(range(0, len(video), len(video) // len(streams)))
        video_ids = torch.tensor([video] * len(items))
        input_ids = pad_sequence(list(ids), batch_first=True, padding_value=layout.pad_id)

        def resampled(stream: Sequence[Any]) -> torch.Tensor:
            return torch.from_numpy(np.stack([resample(np.asarray(array), rows) for array in stream])).float()

        return {
            "input_ids": input_ids,
            "video_place_holder_ids": video_ids,
            **dict(zip(self._settings.streams, map(resampled, streams), strict=True)),
            "lm_labels": pad_sequence(list(labels), batch_first=True, padding_value=IGNORED),
            "input_mask": torch.cat([video_ids, input_ids], dim=1) != layout.pad_id,
            **{name: [*span] for name, *span in zip(_INTERVALS, starts, [*starts[1:], len(video)], strict=True)},
            "history_intervals": [[len(video) + end for end in span] for span in histories],
            "question_intervals": [[len(video) + end for end in span] for span in questions],
            "vis_state_vector_idx": starts,
            "history_state_vector_idx": [len(video) + 1] * len(items),
            "question_state_vector_idx": [len(video) + start for start, _ in questions],
        }
