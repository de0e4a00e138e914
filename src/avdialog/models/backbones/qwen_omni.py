"""Qwen2.5-Omni's thinker as the backbone. It is Qwen2.5-VL that hears: picture and sound share one time line.

Their tokens alternate in chunks of two seconds, and a token's position in time counts 25 to the second (TMRoPE).
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForMultimodalLM

from avdialog.config.settings import Settings
from avdialog.data.batch import Example
from avdialog.data.vocabulary import PLACEHOLDER, Vocabulary
from avdialog.dialog.time import Stretch
from avdialog.models.backbones.qwen_vl import QwenVlLayout, QwenVlModel, token_grid


class OmniLayout(QwenVlLayout):
    """`<vision_bos><audio_bos> picture sound picture sound … <audio_eos><vision_eos>`, less what the video lacks."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any) -> None:
        tokenizer = vocabulary.tokenizer
        self.marker = tokenizer.vision_bos_token + tokenizer.video_token + tokenizer.vision_eos_token
        self.audio = list(settings.streams).index(settings.audio_stream) if settings.audio_stream else None
        super().__init__(settings, vocabulary, config)

    def native_prompt(self, streams: list[np.ndarray], stretch: Stretch) -> str:
        tokenizer = self.vocabulary.tokenizer
        pictures, sounds = self._counts(streams)
        text = PLACEHOLDER * (pictures + sounds)
        if sounds:
            text = tokenizer.audio_bos_token + text + tokenizer.audio_eos_token
        if pictures:
            text = tokenizer.vision_bos_token + text + tokenizer.vision_eos_token
        return text

    def with_positions(self, example: Example, stretch: Stretch) -> Example:
        """Share the slots out between picture and sound, and give each token its position in time, height and width."""
        assert example.slots is not None
        pictures, sounds = self._counts(example.streams)
        sound_times = np.arange(0) if self.audio is None else example.streams[self.audio]  # each one's row
        grids = [self._picture_grid(pictures, stretch), np.tile(sound_times, (3, 1))]
        chunks = self._interleaved(grids)
        all_slots = example.slots[self.video]
        is_sound = np.concatenate([np.full(chunk.shape[1], kind == 1) for kind, chunk in chunks])

        slots = list(example.slots)
        modalities = list(example.modalities)
        for stream, own in ((self.video, all_slots[~is_sound]), (self.audio, all_slots[is_sound])):
            if stream is not None:
                slots[stream] = own
                state, start, _ = modalities[stream]
                modalities[stream] = state, int(own[0]) if len(own) else start, len(own)
        rotary = self._rotary(len(example.ids), all_slots, [chunk for _, chunk in chunks], bool(pictures and sounds))
        return replace(example, slots=slots, modalities=modalities, rotary=rotary, interleaved=True)

    def _counts(self, streams: list[np.ndarray]) -> tuple[int, int]:
        return len(streams[self.video]), 0 if self.audio is None else len(streams[self.audio])

    def _picture_grid(self, tokens: int, stretch: Stretch) -> np.ndarray:
        """The (t, y, x) of each of the picture's tokens, [3, tokens]. As for the sound, t starts at 0."""
        time_steps = self.time_steps(stretch)
        grid = token_grid(time_steps, tokens // time_steps)
        # In float32 and in this order, to round as the library does.
        frames_per_step = self.config.vision_config.temporal_patch_size
        step_seconds = np.float32(frames_per_step * stretch.seconds / self.frame_count(stretch))
        grid[0] = grid[0].astype(np.float32) * step_seconds * np.float32(self.config.position_id_per_seconds)
        return grid

    def _interleaved(self, grids: list[np.ndarray]) -> list[tuple[int, np.ndarray]]:
        """The chunks of both grids in the prompt's order, each with the number of its grid."""
        if not all(grid.size for grid in grids):
            return list(enumerate(grids))
        chunks = []
        for pair in itertools.zip_longest(*map(self._chunks, grids)):
            chunks += [(kind, chunk) for kind, chunk in enumerate(pair) if chunk is not None]
        return chunks

    def _chunks(self, grid: np.ndarray) -> list[np.ndarray]:
        """As the model was trained: where frames lie several chunks apart, each chunk between them takes one token."""
        length = int(self.config.position_id_per_seconds * self.config.seconds_per_chunk)
        cuts: list[int] = []
        for index, time in enumerate(grid[0].tolist()):
            if time >= (len(cuts) + 1) * length:
                cuts.append(index)
        return np.split(grid, cuts, axis=1)

    def _rotary(self, length: int, slots: np.ndarray, chunks: list[np.ndarray], has_both: bool) -> np.ndarray:
        positions = np.tile(np.arange(length), (3, 1))
        if not len(slots):
            return positions
        first = slots[0]
        after = slots[-1] + 1
        shared = int(has_both)  # the two opening tokens share a position, and so do the two closing ones
        positions[:, first - 1] -= shared
        origin = first - shared
        positions[:, slots] = origin + np.concatenate(chunks, 1)
        closing = origin + [chunk for chunk in chunks if chunk.size][-1].max() + 1  # the last chunk's, not the highest
        positions[:, after:] = closing + (np.arange(length - after) - shared).clip(0)
        return positions


class OmniModel(QwenVlModel):
    """Both towers have run in `extract`. The talker, which would speak the answer, is never loaded."""

    model_types = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    auto_class = AutoModelForMultimodalLM
    layout_class = OmniLayout

    @staticmethod
    def part_of(config: Any) -> Any:
        return getattr(config, "thinker_config", config)

    @staticmethod
    def encode_audio(model: Any, spectrograms: Tensor, mask: Tensor) -> list[Tensor]:
        """The tokens [n, width] of each of [sounds, bands, frames], where `mask` is 0 at padding."""
        tokens = model.get_audio_features(spectrograms, mask, return_dict=True).last_hidden_state
        _, counts = model.audio_tower._get_feat_extract_output_lengths(mask.sum(1))
        return list(tokens.split(counts.tolist()))
