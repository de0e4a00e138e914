"""SmolVLM2 as the backbone. Its prompt says how long the video is so far, and when each frame is."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.smolvlm import processing_smolvlm

from avdialog.data.vocabulary import PLACEHOLDER
from avdialog.dialog.time import Stretch
from avdialog.errors import import_extra
from avdialog.models.backbones.video import VideoLayout, VideoModel


class SmolVlmLayout(VideoLayout):
    marker = "<video>"

    def template(self, tokenizer: Any) -> str:
        return processing_smolvlm.DEFAULT_CHAT_TEMPLATE  # its processor uses this one whenever there is a video

    def video_prompt(self, tokens: int, stretch: Stretch) -> str:
        num2words = import_extra("num2words", "video", "SmolVLM2").num2words
        frames = self.frame_count(stretch)
        text = processing_smolvlm.DEFAULT_VIDEO_INTRO.format(
            frame_count=num2words(frames), video_duration=timedelta(seconds=int(stretch.end))
        )
        frame_prompt = processing_smolvlm.get_image_prompt_string(
            0, 0, tokens // frames, "<fake_token_around_image>", PLACEHOLDER, "<global-img>"
        )  # 0 rows and 0 columns: the frame is not split into tiles
        for time in self.frame_times(stretch):
            minute, second = divmod(int(time), 60)
            text += processing_smolvlm.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minute:02}:{second:02}")
            text += frame_prompt
        return text + processing_smolvlm.DEFAULT_MEDIA_OUTTRO


class SmolVlmModel(VideoModel):
    model_types = ("smolvlm",)
    layout_class = SmolVlmLayout

    @classmethod
    def frames_per_moment(cls, config: Any) -> int:
        return 1

    @staticmethod
    def resize_as_processor(pictures: list[Any], size: int, processor: dict[str, Any]) -> np.ndarray | None:
        """It first scales a frame's longer side to that of a picture that it would cut into tiles."""
        if processor.get("max_image_size") != {"longest_edge": size}:
            return None
        longest = processor["size"]["longest_edge"]
        frames = []
        for picture in pictures:
            shortest = max(1, int(longest / (max(picture.size) / min(picture.size))))
            shortest += shortest % 2
            large = (shortest, longest) if picture.width >= picture.height else (longest, shortest)
            frame = torch.from_numpy(np.array(picture)).movedim(-1, 0)[None]
            for shape in (large, (size, size)):
                frame = F.interpolate(frame, shape, mode="lanczos", antialias=True)
            frames.append(frame[0].movedim(0, -1).numpy())
        return np.stack(frames)

    @staticmethod
    def encode_video(model: Any, pixels: Tensor) -> tuple[Tensor, None]:
        vision = model.config.vision_config
        size = pixels.shape[-1]
        pixels_per_token = vision.patch_size * model.config.scale_factor
        # Any remainder is cut off, which is right only for the model's own size: SmolVLM2-2.2B's 384 is 9 × 42 + 6.
        if size % pixels_per_token and size != vision.image_size:
            raise ValueError(f"its size must be a multiple of {pixels_per_token}, or its own, {vision.image_size}")
        tokens = model.connector(model.vision_model(pixels).last_hidden_state)
        side = size // pixels_per_token
        return tokens.unflatten(1, (side, side)), None
