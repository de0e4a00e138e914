"""LLaVA-OneVision as the backbone. A video is its frames' tokens and then one for a line break."""

import math
from typing import Any

from torch import Tensor

from avdialog.models.backbones.video import VideoLayout, VideoModel


class OneVisionLayout(VideoLayout):
    marker = "<video>"


class OneVisionModel(VideoModel):
    model_types = ("llava_onevision",)
    layout_class = OneVisionLayout

    @staticmethod
    def watch(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if pixels.shape[-1] != (size := model.config.vision_config.image_size):
            raise ValueError(f"its size must be {size}")
        (tokens,) = model.get_video_features(pixels[None], return_dict=True).pooler_output
        side = math.isqrt(len(tokens) // len(pixels))
        return tokens[:-1].unflatten(0, (len(pixels), side, side)), tokens[-1:]
