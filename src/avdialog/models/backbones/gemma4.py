"""Gemma 4 as the backbone, with its own vision tower. Its prompt says when each frame is."""

from typing import Any

import torch
from torch import Tensor

from avdialog.data.vocabulary import PLACEHOLDER
from avdialog.dialog.time import Stretch
from avdialog.models.backbones.library import LibraryModel
from avdialog.models.backbones.video import TowerModel, VideoLayout

VIDEO_TYPE = 2  # what the library's `mm_token_type_ids` has for a video's token


class Gemma4Layout(VideoLayout):
    marker = "<|video|>"
    slides_windows = True

    def video_prompt(self, tokens: int, stretch: Stretch) -> str:
        tokenizer = self.vocabulary.tokenizer
        frame_prompt = tokenizer.boi_token + PLACEHOLDER * (tokens // self.frame_count(stretch)) + tokenizer.eoi_token
        times = [divmod(int(time), 60) for time in self.frame_times(stretch)]
        return " ".join(f"{minute:02}:{second:02} {frame_prompt}" for minute, second in times)


class Gemma4Model(TowerModel, LibraryModel):
    model_types = ("gemma4",)
    layout_class = Gemma4Layout

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Should the model write a token that stands for a picture or a sound, the library reads it as padding."""
        config = self.backbone.config
        is_marker = (ids == config.image_token_id) | (ids == config.video_token_id) | (ids == config.audio_token_id)
        return super().embed_tokens(ids.masked_fill(is_marker, config.text_config.pad_token_id))

    def arguments(self, ids: Tensor, mask: Tensor, positions: Tensor) -> dict[str, Any]:
        """As in the library, a stream's row has the padding's per-layer inputs, and a frame's tokens are marked.

        In the larger models, the marked tokens of one frame attend to one another both ways.
        """
        is_row = ids == self.layout.placeholder_id
        places = torch.arange(ids.shape[1], device=ids.device)
        last_word = ids.gather(1, (places * ~is_row).cummax(1).values)
        is_in_frame = is_row & (last_word == self.layout.vocabulary.tokenizer.boi_token_id)
        ids = ids.masked_fill(is_row, self.backbone.config.text_config.pad_token_id)
        return super().arguments(ids, mask, positions) | {"mm_token_type_ids": VIDEO_TYPE * is_in_frame}

    @staticmethod
    def frame_size(config: Any) -> int:
        """This gives 8 × 8 tokens, the largest square within the 70 that its processor allows a video's frame."""
        return 8 * config.vision_config.patch_size * config.vision_config.pooling_kernel_size

    @classmethod
    def frames_per_moment(cls, config: Any) -> int:
        return 1

    @staticmethod
    def encode_video(model: Any, pixels: Tensor) -> tuple[Tensor, None]:
        vision = model.config.vision_config
        patch = vision.patch_size
        pixels_per_token = patch * vision.pooling_kernel_size
        frames, _, _, size = pixels.shape
        if size % pixels_per_token:
            raise ValueError(f"its size must be a multiple of {pixels_per_token}")

        # The tower reads one vector for each patch, and the patch's (x, y).
        # From (frame, colour, patch y, pixel y, patch x, pixel x)
        # to (frame) by (patch y, patch x) by (pixel y, pixel x, colour).
        across = size // patch
        split = pixels.reshape(frames, 3, across, patch, across, patch)
        patches = split.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        steps = torch.arange(across, device=pixels.device)
        places = torch.cartesian_prod(steps, steps).flip(1).expand(frames, -1, -1)
        (tokens,) = model.get_video_features(patches, places, torch.tensor([frames]), return_dict=True).pooler_output
        side = size // pixels_per_token
        return tokens.unflatten(0, (frames, side, side)), None
