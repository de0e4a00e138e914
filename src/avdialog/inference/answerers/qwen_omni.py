"""Qwen2.5-Omni and Qwen3-Omni, which read a video and its sound on one time line."""

from typing import Any

import numpy as np
from transformers import AutoModelForMultimodalLM

from avdialog.dialog.media import Media
from avdialog.files.hub import load_weights
from avdialog.inference.answerers.base import ModelChoice
from avdialog.inference.answerers.hearing import HearingAnswerer

# Whole models, and their thinkers saved alone.
MODEL_TYPES = ("qwen2_5_omni", "qwen2_5_omni_thinker", "qwen3_omni_moe", "qwen3_omni_moe_thinker")


class QwenOmniAnswerer(HearingAnswerer):
    """It is given the frames as one video, and its processor interleaves the sound with them by time."""

    hears_in_pieces = False  # the audio encoder works in short windows of its own, so it takes any length

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return choice.config.model_type in MODEL_TYPES

    def _load_model(self) -> Any:
        """The thinker, which writes the text. The talker would only speak it."""
        config = getattr(self.choice.config, "thinker_config", self.choice.config)
        thinker = load_weights(AutoModelForMultimodalLM, self.choice.name, config=config, dtype=self.dtype)
        # The published settings name no end token for the thinker alone, so it would never stop.
        thinker.generation_config.eos_token_id = self.processor.tokenizer.eos_token_id
        thinker.generation_config.pad_token_id = self.processor.tokenizer.pad_token_id
        return thinker

    def _places(self, frames: int, sounds: int) -> list[str]:
        if frames:
            return ["video"]  # its sound goes inside it
        return ["audio"] * sounds

    def _inputs(self, prompt: str, media: Media, frames: list[np.ndarray], sounds: list[np.ndarray]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if frames:
            # The frames are chosen already. Their rate tells the model when each is shown.
            arguments |= {"videos": [np.stack(frames)], "do_sample_frames": False, "fps": len(frames) / media.seconds()}
            arguments["cap_pixels_per_frame"] = True  # many frames are made smaller, as by Qwen's own tools
        if sounds:
            # Without a length, Qwen2.5's feature extractor silently cuts the sound at that of its window.
            samples = max(len(sounds[0]), self.processor.feature_extractor.n_samples)
            arguments |= {"audio": sounds, "audio_kwargs": {"max_length": samples}}
        is_interleaved = bool(frames and sounds)
        if is_interleaved:
            arguments |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        # Only the device changes here: in the model's precision, the frames' times might be rounded.
        inputs = dict(self._process(prompt, **arguments).to(self.model.device))
        if sounds:
            inputs["input_features"] = inputs["input_features"].to(self.model.dtype)
        return inputs | {"use_audio_in_video": is_interleaved}
