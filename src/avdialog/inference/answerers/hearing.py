"""Pretrained models that hear, through their own processors and `generate`."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from transformers import AutoModelForMultimodalLM

from avdialog.dialog.question import Answer, Media, Question, TextListener
from avdialog.dialog.time import as_clock
from avdialog.errors import UserError, some_of
from avdialog.files.hub import load_weights
from avdialog.inference.answerers.answerer import ModelChoice
from avdialog.inference.answerers.baseline import as_files
from avdialog.inference.answerers.library import LibraryAnswerer
from avdialog.inference.loaders import QuestionSet

log = logging.getLogger(__name__)

# A model that `transformers` loads for text from pictures and sound, such as Gemma 3n or Gemma 4.

PIECE_SECONDS = 30  # Gemma's feature extractors silently drop what comes later
STATED_SECONDS = {"gemma3n": 30, "gemma4": 30, "gemma4_unified": 30}  # the longest sound that its makers allow
SHORTEST_SECONDS = 0.1  # a shorter sound may make no token at all
SHARE_OF_CONTEXT = 0.75  # the most that the sound may fill; the rest is for the frames and the text


class HearingAnswerer(LibraryAnswerer):
    """It is given frames as pictures, and then the sound track in consecutive pieces."""

    can_hear = True
    hears_in_pieces = True

    def __init__(self, choice: ModelChoice) -> None:
        super().__init__(choice)
        # For several beams, `generate` repeats each piece where it should repeat the whole row of pieces.
        if self.hears_in_pieces and self.loader.hearing == "audio" and self.settings.decode.beams > 1:
            raise UserError(f"{choice.name} hears only with decode.beams = 1. Set that, or pretrained.sound = none.")

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        models: Any = AutoModelForMultimodalLM._model_mapping
        if type(choice.config) not in models:
            return False
        # A family may hear while some of its members, such as the largest Gemma 4, have no audio encoder.
        has_audio_encoder = getattr(choice.config, "audio_config", None) is not None
        return has_audio_encoder and {"image", "audio"} <= set(models[type(choice.config)].input_modalities)

    def caveats(self, asked: QuestionSet) -> list[str]:
        given = {_name_of_sound(question): as_files(question.media) for question in asked.questions}
        noun = "stretches" if any(media.timed for media in given.values()) else "videos"
        caveats = super().caveats(asked)
        for mark, seconds, message in self._sound_limits():
            longer = [name for name, media in given.items() if media.has_more_sound_than(seconds, self.rate)]
            if longer:
                log.warning(
                    "The model %s of %d of the %d %s: %s.", message, len(longer), len(given), noun, some_of(longer)
                )
                caveats.append(f"{mark}-{seconds}s:{len(longer)}")
        return caveats

    def limits(self, media: Media) -> list[str]:
        files = as_files(media)
        passed = [words for _, seconds, words in self._sound_limits() if files.has_more_sound_than(seconds, self.rate)]
        return super().limits(media) + ([f"This model {'. It '.join(passed)}."] if passed else [])

    def _sound_limits(self) -> list[tuple[str, int, str]]:
        """Each limit's mark in a signature, its seconds, and what becomes of a longer sound."""
        if self.loader.hearing != "audio":
            return []
        most = self.most_seconds
        limits = [("sound-cut-at", most, f"has room for {most} s of sound, and does not hear the rest")]
        stated = STATED_SECONDS.get(self.choice.config.model_type)
        if stated and stated < most:
            limits.append(("sound-beyond-stated", stated, f"is made for {stated} s of sound, and may mishear the rest"))
        return limits

    @property
    def rate(self) -> int:
        """The samples a second that the model takes."""
        return self.processor._audio_processor.sampling_rate

    @cached_property
    def most_seconds(self) -> int:
        """How much sound the model's context has room for, in whole pieces."""
        context = self.choice.config.get_text_config().max_position_embeddings
        pieces = int(SHARE_OF_CONTEXT * context / self._tokens_of_a_piece())
        return max(1, pieces) * PIECE_SECONDS

    def _tokens_of_a_piece(self) -> int:
        """Models differ in this, so it is counted on a message that holds a piece of silence."""
        silence = np.zeros(PIECE_SECONDS * self.rate, np.float32)
        message = {"role": "user", "content": [{"type": "audio"}]}
        prompt = self.processor.apply_chat_template([message], tokenize=False)
        ids = self._process(prompt, audio=[silence])["input_ids"]
        return ids.shape[1]

    def _generate(self, question: Question, on_text: TextListener | None = None) -> Answer:
        """A question that is asked now needs the present. With no room for all its sound, it loses the oldest part."""
        media = as_files(question.media)
        is_heard_until_now = self.loader.hearing == "audio" and media.stretch().ends_now
        if is_heard_until_now and media.has_more_sound_than(self.most_seconds, self.rate):
            question = replace(question, media=media.last(self.most_seconds))
        return super()._generate(question, on_text)

    def _load_model(self) -> Any:
        return load_weights(AutoModelForMultimodalLM, self.choice.name, dtype=self.dtype)

    def _sounds(self, media: Media) -> list[np.ndarray]:
        sound = media.sound(self.rate)
        if len(sound) == 0:
            return []
        sound = sound[: self.most_seconds * self.rate]
        missing_samples = max(0, round(SHORTEST_SECONDS * self.rate) - len(sound))
        sound = np.pad(sound, (0, missing_samples))
        if not self.hears_in_pieces:
            return [sound]
        # Of equal length, so that the last is never a scrap.
        return np.array_split(sound, math.ceil(len(sound) / (PIECE_SECONDS * self.rate)))


def _name_of_sound(question: Question) -> str:
    """The video's name, and for a question with a time, its stretch."""
    stretch = as_files(question.media).timed
    if stretch is None:
        return question.dialog.video
    return f"{question.dialog.video} from {as_clock(stretch.start)} to {as_clock(stretch.end)}"


# Qwen2.5-Omni and Qwen3-Omni, which read a video and its sound on one time line.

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
            arguments |= {
                "videos": [np.stack(frames)],
                "do_sample_frames": False,
                "fps": len(frames) / (media.stretch().seconds or 1),  # a question at the very start has no seconds
            }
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
