"""Answering with a pretrained video-language model, which reads frames and the transcript."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from avdialog.config.settings import Settings
from avdialog.errors import UserError, import_extra
from avdialog.extract.encoders import takes
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import TRANSCRIPT
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.files.videos import fingerprint_of
from avdialog.inference.answerer import Listener, Question
from avdialog.tasks.base import Answer, Dialog, TruncatedAnswer


class VideoLanguageModel:
    """An `Answerer` that gives a question's video file to an image-text-to-text model of `transformers`."""

    def __init__(self, name: str, settings: Settings, device: torch.device) -> None:
        if settings.decode.method != "beam":
            raise UserError(f"A pretrained model answers by beam search, not decode.method = {settings.decode.method}.")
        self.settings = settings
        config = from_pretrained(AutoConfig.from_pretrained, name)
        if type(config) not in AutoModelForImageTextToText._model_mapping:
            raise UserError(f"{name} is a {config.model_type} model, which does not read pictures and write text.")
        self.processor = _load_processor(name, config.model_type)
        if not self.processor.chat_template:
            raise UserError(f"{name} has no chat template, so it cannot hold a conversation.")
        self.model = load_weights(AutoModelForImageTextToText, name, dtype=settings.decode.precision).to(device)
        self.extraction = Extraction(settings.extract, device)
        markers = (token for token in self.processor.tokenizer.get_added_vocab() if len(token.strip()) > 1)
        self._markers = re.compile("|".join(f"(?<={re.escape(m[0])})(?={re.escape(m[1:])})" for m in markers) or "(?!)")
        self._encoded: tuple[int, Any] | None = None  # the latest frames' checksum, and their encoding
        self._watch = lru_cache(8)(self._watch_once)  # all of a split's frames would not fit in memory

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers = []
        for index, (dialog, _, _, file) in enumerate(questions):
            assert file is not None
            frames, seconds, said = self._watch(file, fingerprint_of(file))
            texts = [*self.settings.input.descriptions(dialog.caption, dialog.summary), said]
            answers.append(self._generate(replace(dialog, caption=" ".join(filter(None, texts))), frames, seconds))
            if listener:
                listener({index: answers[-1]})
        return answers

    def _watch_once(self, file: Path, _: str) -> tuple[np.ndarray, float, str]:
        """A video's frames, its seconds, and what is said in it. The fingerprint is for the cache's key."""
        video = VideoFile(file)
        pictures = list(video.pictures(video.even_times(self.settings.pretrained.frames)))
        frames = np.stack([np.asarray(picture.resize(pictures[0].size)) for picture in pictures])
        said = TRANSCRIPT in self.settings.extract and self.extraction.extract(TRANSCRIPT, video)[1].text
        return frames, video.seconds, f'Heard in the video: "{said}"' if said else ""

    def prompt(self, dialog: Dialog, frames: int, seconds: float) -> str:
        history = self.settings.input.history
        turns = dialog.turns if history is None else dialog.turns[-history - 1 :]
        caption = self.processor.tokenizer.tokenize(dialog.caption)[: self.settings.input.max_length]
        opening = [self.settings.pretrained.instruction, self.processor.tokenizer.convert_tokens_to_string(caption)]
        texts = [text or "" for turn in turns for text in (turn.question, turn.answer)][:-1]
        texts[0] = "\n".join([*filter(None, opening), texts[0]])
        messages: list[dict[str, Any]] = [
            # A space inside a marker such as <image> keeps it text.
            {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": self._markers.sub(" ", text)}]}
            for n, text in enumerate(texts)
        ]
        messages[0]["content"][:0] = self._video_parts(frames, seconds)
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def _video_parts(self, frames: int, seconds: float) -> list[dict[str, str]]:
        """The frames' places in the prompt: for SmolVLM2, within the words and timestamps that it was trained with."""
        if self.model.config.model_type != "smolvlm":
            return [{"type": "image"} for _ in range(frames)]
        from transformers.models.smolvlm import processing_smolvlm as words

        count = import_extra("num2words", "video", "SmolVLM2").num2words(frames)
        text = words.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=timedelta(seconds=int(seconds)))
        for time in (np.arange(frames) + 0.5) / frames * seconds:
            timestamp = "{:02}:{:02}".format(*divmod(int(time), 60))
            text += words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=timestamp) + self.processor.image_token
        return [{"type": "text", "text": text + words.DEFAULT_MEDIA_OUTTRO}]

    @torch.no_grad()
    def _generate(self, dialog: Dialog, frames: np.ndarray, seconds: float) -> Answer:
        decode = self.settings.decode
        prompt, start = self.prompt(dialog, len(frames), seconds), self.processor.tokenizer.bos_token
        inputs = self.processor(
            text=[prompt],
            add_special_tokens=not (start and prompt.startswith(start)),
            images=[list(frames)],
            return_tensors="pt",
            input_data_format="channels_last",
        ).to(self.model.device, self.model.dtype)
        if takes(self.model.forward, "mm_encoder_outputs"):  # the frames cost most, so they are encoded once
            encode = self.model.base_model.get_image_features
            pixels = {key: inputs[key] for key in inputs if takes(encode, key)}
            checksum = zlib.crc32(frames.data)
            if self._encoded is None or self._encoded[0] != checksum:
                self._encoded = checksum, encode(**pixels, return_dict=True)
            inputs = {key: inputs[key] for key in inputs if not key.startswith("pixel_")}
            inputs["mm_encoder_outputs"] = {"image": self._encoded[1]}
        ids = self.model.generate(
            **inputs,
            do_sample=False,
            num_beams=decode.beams,
            min_new_tokens=decode.min_length,
            max_new_tokens=decode.max_length,
        )
        new = ids[0] if self.model.config.is_encoder_decoder else ids[0, inputs["input_ids"].shape[1] :]
        text = self.processor.decode(new, skip_special_tokens=True).strip()
        return TruncatedAnswer(text) if len(new) >= decode.max_length else Answer(text)


def _load_processor(name: str, model_type: str) -> Any:
    if model_type in ("smolvlm", "idefics3"):  # SmolVLM's own needs torchvision; this one takes frames as images
        from transformers import Idefics3Processor

        return from_pretrained(Idefics3Processor.from_pretrained, name, do_image_splitting=False)
    return from_pretrained(AutoProcessor.from_pretrained, name)
