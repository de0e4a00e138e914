"""Answering with a video-language model that has had no training here. It reads frames and the transcript."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from avdialog.config.hocon import Layer
from avdialog.config.load import resolve
from avdialog.config.settings import Settings
from avdialog.errors import UserError
from avdialog.extract.encoders import takes
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import TRANSCRIPT
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.files.videos import fingerprint_of
from avdialog.inference.answerer import Answerer, Listener, ModelAnswerer, Question, needed_answers
from avdialog.models.backbones.video import VideoModel
from avdialog.models.build import Blueprint, families
from avdialog.tasks.base import Answer, Dialog, TruncatedAnswer

KEPT_VIDEOS = 8  # all of a split's would not fit in memory


def load_untrained(name: str, settings: Settings, device: torch.device) -> Answerer:
    config = from_pretrained(AutoConfig.from_pretrained, name)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise UserError(f"{name} is a {config.model_type} model, which does not read pictures and write text.")
    family = families().get(config.model_type)
    if not (family and issubclass(family, VideoModel)):
        return LibraryAnswerer(name, config.model_type, settings, device)
    as_backbone = {
        "backbone": {"name": name},
        "mixer": {"kind": "none"},
        "streams": {"video": {"width": family.token_width(config)}},
        "extract": {
            "video": {"kind": "tower", "frames": settings.pretrained.frames, "size": family.frame_size(config)}
        },
        "input": {"caption": "cap", "max_length": config.get_text_config().max_position_embeddings},
    }
    own = settings.model_dump(mode="json", exclude={"streams"})
    if "video" in settings.extract:
        del as_backbone["extract"]
    return UntrainedBackbone(resolve([Layer("the settings", own), Layer(name, as_backbone)]), settings, device)


def _heard(extraction: Extraction, video: VideoFile) -> str:
    said = TRANSCRIPT in extraction.settings and extraction.extract(TRANSCRIPT, video)[1].text
    return f'Heard in the video: "{said}"' if said else ""


def _described(dialog: Dialog, heard: str, settings: Settings) -> Dialog:
    """The dialog with all that the model is told of the video as its caption."""
    texts = [*settings.input.descriptions(dialog.caption, dialog.summary), heard]
    return replace(dialog, caption=" ".join(filter(None, texts)), summary="")


class UntrainedBackbone:
    """An `Answerer` that is one of our backbones before any training. It runs its tower on a question's video file."""

    def __init__(self, as_backbone: Settings, settings: Settings, device: torch.device) -> None:
        self.settings, self.extraction = settings, Extraction(as_backbone.extractors, device)
        self.extraction.load("video")
        model = Blueprint(as_backbone).build(dtype=settings.decode.precision)
        self.answerer = ModelAnswerer(model.to(device), as_backbone, needed_answers(settings))
        self._watch = lru_cache(KEPT_VIDEOS)(self._watch_once)

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers: list[Answer] = []
        for start in range(0, len(questions), size := self.settings.decode.batch_size):
            answers += self.answerer.answer([*map(self.watched, questions[start : start + size])])
            if listener:
                listener(dict(enumerate(answers[start:], start)))
        return answers

    def watched(self, question: Question) -> Question:
        assert question.file is not None
        rows, seconds, heard = self._watch(question.file, fingerprint_of(question.file))
        dialog, vocabulary = _described(question.dialog, heard, self.settings), self.answerer.vocabulary
        caption = vocabulary.decode(vocabulary.encode(dialog.caption)[: self.settings.input.max_length])
        return question._replace(dialog=replace(dialog, caption=caption), streams=[rows], seconds=seconds)

    def _watch_once(self, file: Path, _: str) -> tuple[np.ndarray, float, str]:
        """A video's tokens, its seconds, and what is said in it. The fingerprint is for the cache's key."""
        video = VideoFile(file)
        rows, record = self.extraction.extract("video", video)
        return rows.astype(np.float32), record.seconds, _heard(self.extraction, video)


class LibraryAnswerer:
    """An `Answerer` for any other image-text-to-text model, by its own processor and `generate`."""

    def __init__(self, name: str, model_type: str, settings: Settings, device: torch.device) -> None:
        if settings.decode.method != "beam":
            raise UserError(f"A pretrained model answers by beam search, not decode.method = {settings.decode.method}.")
        self.settings = settings
        options = {"do_image_splitting": False} if model_type == "idefics3" else {}
        self.processor: Any = from_pretrained(AutoProcessor.from_pretrained, name, **options)
        if not self.processor.chat_template:
            raise UserError(f"{name} has no chat template, so it cannot hold a conversation.")
        self.model = load_weights(AutoModelForImageTextToText, name, dtype=settings.decode.precision).to(device)
        self.extraction = Extraction(settings.extract, device)
        markers = (token for token in self.processor.tokenizer.get_added_vocab() if len(token.strip()) > 1)
        self._markers = re.compile("|".join(f"(?<={re.escape(m[0])})(?={re.escape(m[1:])})" for m in markers) or "(?!)")
        self._encoded: tuple[int, Any] | None = None  # the latest frames' checksum, and their encoding
        self._watch = lru_cache(KEPT_VIDEOS)(self._watch_once)

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers = []
        for index, question in enumerate(questions):
            assert question.file is not None
            if question.options:
                raise UserError(f"To choose among options, a model must be of these types: {', '.join(families())}.")
            frames, heard = self._watch(question.file, fingerprint_of(question.file))
            answers.append(self._generate(_described(question.dialog, heard, self.settings), frames))
            if listener:
                listener({index: answers[-1]})
        return answers

    def _watch_once(self, file: Path, _: str) -> tuple[np.ndarray, str]:
        video = VideoFile(file)
        pictures = list(video.pictures(video.even_times(self.settings.pretrained.frames)))
        frames = np.stack([np.asarray(picture.resize(pictures[0].size)) for picture in pictures])
        return frames, _heard(self.extraction, video)

    def prompt(self, dialog: Dialog, frames: int) -> str:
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
        messages[0]["content"][:0] = [{"type": "image"} for _ in range(frames)]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    @torch.no_grad()
    def _generate(self, dialog: Dialog, frames: np.ndarray) -> Answer:
        decode = self.settings.decode
        prompt, start = self.prompt(dialog, len(frames)), self.processor.tokenizer.bos_token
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
