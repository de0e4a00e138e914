"""LLaVA-OneVision as the backbone. A video is its frames' tokens and then one for a line break."""

import math
from typing import Any

from torch import Tensor

from avdialog.models.backbones.video import VideoLayout, VideoModel


class OneVisionLayout(VideoLayout):
    marker = "<video>"
    closing_tokens = 1


class OneVisionModel(VideoModel):
    model_types = ("llava_onevision",)
    layout_class = OneVisionLayout

    @classmethod
    def frames_per_moment(cls, config: Any) -> int:
        return 1

    @staticmethod
    def encode_video(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        size = model.config.vision_config.image_size
        if pixels.shape[-1] != size:
            raise ValueError(f"its size must be {size}")
        (tokens,) = model.get_video_features(pixels[None], return_dict=True).pooler_output
        frame_tokens = tokens[:-1]
        line_break = tokens[-1:]
        frames = len(pixels)
        side = math.isqrt(len(frame_tokens) // frames)
        return frame_tokens.unflatten(0, (frames, side, side)), line_break
