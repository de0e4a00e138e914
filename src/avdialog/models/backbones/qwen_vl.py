"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5 as the backbone.

A token stands for two frames, and its rotary position is one in time, height and width. Qwen2.5-VL counts that time in
seconds. The later ones write it in words instead. Qwen3-VL adds more of its tower's layers to its own first layers.
"""

import math
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from avdialog.data.batch import Batch
from avdialog.data.vocabulary import PLACEHOLDER
from avdialog.dialog.time import Stretch
from avdialog.models.backbones.library import LibraryModel
from avdialog.models.backbones.video import TowerModel, VideoLayout, VideoModel


def token_grid(moments: int, of_a_moment: int) -> np.ndarray:
    """The (t, y, x) of each of a video's tokens, [3, tokens].

    A moment's tokens fill the smallest square that holds them, row by row, as a connector may give any number.
    """
    side = math.ceil(math.sqrt(of_a_moment))
    moment, place = np.indices((moments, of_a_moment)).reshape(2, -1)
    return np.stack([moment, *np.divmod(place, max(side, 1))])


class QwenVlLayout(VideoLayout):
    marker = "<|vision_start|><|video_pad|><|vision_end|>"

    def time_steps(self, stretch: Stretch) -> int:
        """Each covers `temporal_patch_size` frames."""
        return math.ceil(self.frame_count(stretch) / self.config.vision_config.temporal_patch_size)

    def video_prompt(self, tokens: int, stretch: Stretch) -> str:
        return f"<|vision_start|>{PLACEHOLDER * tokens}<|vision_end|>"

    def rotary(self, length: int, slots: np.ndarray, stretch: Stretch) -> np.ndarray:
        """Multimodal rotary positions (M-RoPE). Text counts up in all three; a video's token is at its (t, y, x)."""
        positions = np.tile(np.arange(length), (3, 1))
        if not len(slots):
            return positions
        time_step = np.float32(self._time_step(stretch))  # in float32, to round as the library does
        of_a_moment = len(slots) // self.time_steps(stretch)

        # A block is a run of neighbouring slots: the whole video, or for Qwen3-VL one moment.
        block_starts = np.flatnonzero(np.diff(slots) > 1) + 1
        for block in np.split(slots, block_starts):
            grid = token_grid(len(block) // of_a_moment, of_a_moment)
            grid[0] = grid[0].astype(np.float32) * time_step
            positions[:, block] = positions[0, block[0]] + grid

            # What follows goes on from the block's highest position.
            following = block[-1] + 1
            next_position = positions[:, block].max() + 1
            positions[:, following:] += next_position - positions[0, following]
        return positions

    def _time_step(self, stretch: Stretch) -> float:
        """How far the position in time advances from one moment to the next."""
        vision = self.config.vision_config
        tokens_per_second = getattr(vision, "tokens_per_second", None)  # only Qwen2.5-VL has it
        if not tokens_per_second:
            return 1
        return tokens_per_second * vision.temporal_patch_size * stretch.seconds / self.frame_count(stretch)


class QwenTowerModel(TowerModel):
    """The tower that all of Qwen's models have."""

    @staticmethod
    def frame_size(config: Any) -> int:
        """The model takes frames of any size. This one gives 16 × 16 tokens."""
        return 16 * config.vision_config.patch_size * config.vision_config.spatial_merge_size

    @classmethod
    def frames_per_moment(cls, config: Any) -> int:
        return config.vision_config.temporal_patch_size

    @staticmethod
    def encode_video(model: Any, pixels: Tensor) -> tuple[Tensor, None]:
        vision = model.config.vision_config
        patch = vision.patch_size
        merge = vision.spatial_merge_size  # a token is merge × merge patches
        frames_per_moment = vision.temporal_patch_size
        side, left_over = divmod(pixels.shape[-1], patch * merge)
        if left_over:
            raise ValueError(f"its size must be a multiple of {patch * merge}")

        while len(pixels) % frames_per_moment:  # repeat the last frame to fill the last moment
            pixels = torch.cat([pixels, pixels[-1:]])
        moments = len(pixels) // frames_per_moment

        # The tower reads one vector for each patch, with the patches of one token next to each other.
        # From (moment, frame, colour, token y, patch y, pixel y, token x, patch x, pixel x)
        # to (moment, token y, token x, patch y, patch x) by (colour, frame, pixel y, pixel x).
        split = pixels.reshape(moments, frames_per_moment, 3, side, merge, patch, side, merge, patch)
        patches = split.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(0, 4)
        grid = torch.tensor([[moments, side * merge, side * merge]], device=pixels.device)
        output = model.get_video_features(patches, grid, return_dict=True)

        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]  # only Qwen3-VL has DeepStack
        tokens = torch.cat([level for (level,) in levels], -1)
        return tokens.unflatten(0, (moments, side, side)), None


class QwenVlModel(QwenTowerModel, VideoModel):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    layout_class = QwenVlLayout


class Qwen3VlLayout(QwenVlLayout):
    def video_prompt(self, tokens: int, stretch: Stretch) -> str:
        frames_per_moment = self.config.vision_config.temporal_patch_size
        time_steps = self.time_steps(stretch)
        repeated_frames = time_steps * frames_per_moment - self.frame_count(stretch)
        frame_times = np.pad(self.frame_times(stretch), (0, repeated_frames), "edge")
        moment_times = frame_times.reshape(time_steps, frames_per_moment).mean(1)
        moment_prompt = super().video_prompt(tokens // time_steps, stretch)
        return "".join(f"<{time:.1f} seconds>{moment_prompt}" for time in moment_times)


class Qwen3VlModel(QwenVlModel):
    """A row of its stream is a token's embedding, then what is added to it after each of the first layers."""

    model_types = ("qwen3_vl",)
    layout_class = Qwen3VlLayout

    @staticmethod
    def token_width(config: Any) -> int:
        return config.text_config.hidden_size * (1 + len(config.vision_config.deepstack_visual_indexes))

    def place(self, tokens: Tensor, projected: list[Tensor], slots: list[Tensor]) -> Tensor:
        """All positions get the video's further columns, which are 0 for the others. `prepare` takes them off."""
        width = projected[self.layout.video].shape[1]
        tokens, *projected = (F.pad(rows, (0, width - rows.shape[1])) for rows in (tokens, *projected))
        return super().place(tokens, projected, slots)

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        embeddings, *levels = embeddings.split(self.text_model.config.hidden_size, -1)
        hidden, arguments = super().prepare(embeddings.contiguous(), batch, cache)
        return hidden, arguments | {"deepstack": levels}

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        layer_arguments = dict(arguments)
        levels = layer_arguments.pop("deepstack")
        hidden = super().run_layer(layer, hidden, layer_arguments)
        index = layer.self_attn.layer_idx
        if index >= len(levels):
            return hidden
        return hidden + levels[index]


class Qwen35Model(QwenTowerModel, LibraryModel):
    """It has Qwen3-VL's prompt. Most of its layers are recurrent, which our own loop cannot run."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    layout_class = Qwen3VlLayout
