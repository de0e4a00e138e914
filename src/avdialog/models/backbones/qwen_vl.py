"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL as the backbone.

A token stands for two frames, and its rotary position is one in time, height and width. Qwen2.5-VL counts that time in
seconds. Qwen3-VL writes it in words instead, and adds more of its tower's layers to its own first layers.
"""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from avdialog.data.batch import Batch
from avdialog.data.vocabulary import PLACEHOLDER
from avdialog.models.backbones.video import VideoLayout, VideoModel


class QwenVlLayout(VideoLayout):
    marker = "<|vision_start|><|video_pad|><|vision_end|>"

    @property
    def groups(self) -> int:
        """How many moments the tokens stand for."""
        return math.ceil(self.frames / self.config.vision_config.temporal_patch_size)

    def video_prompt(self, tokens: int, seconds: float) -> str:
        return f"<|vision_start|>{PLACEHOLDER * tokens}<|vision_end|>"

    def rotary(self, length: int, slots: np.ndarray, seconds: float) -> np.ndarray:
        vision, positions = self.config.vision_config, np.tile(np.arange(length), (3, 1))
        per_second = getattr(vision, "tokens_per_second", None)
        step = per_second * vision.temporal_patch_size * seconds / self.frames if per_second else 1
        side = math.isqrt(len(slots) // self.groups)
        for block in np.split(slots, np.flatnonzero(np.diff(slots) > 1) + 1) if len(slots) else ():
            grid, after = np.indices((len(block) // side**2, side, side)).reshape(3, -1), block[-1] + 1
            grid[0] = grid[0].astype(np.float32) * np.float32(step)
            positions[:, block] = positions[0, block[0]] + grid
            positions[:, after:] += positions[:, block].max() + 1 - positions[0, after]
        return positions


class QwenVlModel(VideoModel):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl")
    layout_class = QwenVlLayout

    @staticmethod
    def frame_size(config: Any) -> int:
        return 16 * config.vision_config.patch_size * config.vision_config.spatial_merge_size  # it takes any

    @staticmethod
    def watch(model: Any, pixels: Tensor) -> tuple[Tensor, None]:
        vision = model.config.vision_config
        patch, merge, pair = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
        side, left_over = divmod(pixels.shape[-1], patch * merge)
        if left_over:
            raise ValueError(f"its size must be a multiple of {patch * merge}")
        pixels = torch.cat([pixels, *[pixels[-1:]] * (-len(pixels) % pair)])
        # A patch's pixels of both frames are one row, and the patches that merge into one token are adjacent.
        patches = pixels.reshape(-1, pair, 3, side, merge, patch, side, merge, patch).permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
        grid = torch.tensor([[len(patches), side * merge, side * merge]], device=pixels.device)
        output = model.get_video_features(patches.flatten(5).flatten(0, 4), grid, return_dict=True)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return torch.cat([tokens for (tokens,) in levels], -1).unflatten(0, (-1, side, side)), None


class Qwen3VlLayout(QwenVlLayout):
    def video_prompt(self, tokens: int, seconds: float) -> str:
        times, pair = self.frame_times(seconds), self.config.vision_config.temporal_patch_size
        middles = np.pad(times, (0, -len(times) % pair), "edge").reshape(-1, pair).mean(1)
        moment = super().video_prompt(tokens // self.groups, seconds)
        return "".join(f"<{time:.1f} seconds>{moment}" for time in middles)


class Qwen3VlModel(QwenVlModel):
    """A row of its stream is a token's embedding, then what is added to it after each of the first layers."""

    model_types = ("qwen3_vl",)
    layout_class = Qwen3VlLayout
    layout: Qwen3VlLayout

    @staticmethod
    def token_width(config: Any) -> int:
        return config.text_config.hidden_size * (1 + len(config.vision_config.deepstack_visual_indexes))

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        hidden, arguments = super().prepare(embeddings, batch, cache)
        _, *levels = batch.streams[self.layout.video].to(hidden.dtype).split(hidden.shape[-1], -1)
        return hidden, arguments | {"deepstack": (batch.slots[self.layout.video], levels)}

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        (slots, levels), index = arguments["deepstack"], layer.self_attn.layer_idx
        hidden = layer(hidden, **{name: value for name, value in arguments.items() if name != "deepstack"})
        if index >= len(levels):
            return hidden
        return hidden.flatten(0, 1).index_add(0, slots, levels[index]).view_as(hidden)
