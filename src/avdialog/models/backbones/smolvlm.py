"""SmolVLM2 as the backbone. Its prompt says how long the video is, and when each frame is."""

from datetime import timedelta
from typing import Any

from torch import Tensor
from transformers.models.smolvlm import processing_smolvlm as words

from avdialog.data.vocabulary import PLACEHOLDER
from avdialog.errors import import_extra
from avdialog.models.backbones.video import VideoLayout, VideoModel


class SmolVlmLayout(VideoLayout):
    marker = "<video>"

    def template(self, tokenizer: Any) -> str:
        return words.DEFAULT_CHAT_TEMPLATE  # as for its processor, whenever there is a video

    def video_prompt(self, tokens: int, seconds: float) -> str:
        count = import_extra("num2words", "video", "SmolVLM2").num2words(self.frames)
        text = words.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=timedelta(seconds=int(seconds)))
        frame = words.get_image_prompt_string(
            0, 0, tokens // self.frames, "<fake_token_around_image>", PLACEHOLDER, "<global-img>"
        )
        for time in self.frame_times(seconds):
            text += words.FRAME_TIMESTAMP_MESSAGE.format(timestamp="{:02}:{:02}".format(*divmod(int(time), 60))) + frame
        return text + words.DEFAULT_MEDIA_OUTTRO


class SmolVlmModel(VideoModel):
    model_types = ("smolvlm",)
    layout_class = SmolVlmLayout

    @staticmethod
    def watch(model: Any, pixels: Tensor) -> tuple[Tensor, None]:
        step = model.config.vision_config.patch_size * model.config.scale_factor
        if pixels.shape[-1] % step:
            raise ValueError(f"its size must be a multiple of {step}")
        tokens = model.connector(model.vision_model(pixels).last_hidden_state)
        return tokens.unflatten(1, (pixels.shape[-1] // step, -1)), None
