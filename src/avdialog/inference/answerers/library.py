"""Any other model that `transformers` loads for text from pictures, through its own processor and `generate`."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from avdialog.dialog.answer import Answer
from avdialog.dialog.messages import Message, Part, messages
from avdialog.dialog.question import Question
from avdialog.errors import UserError
from avdialog.extract.encoders import takes
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.inference.answerers.base import Answerer, ModelChoice, pretrained_identity
from avdialog.inference.generator import Listener
from avdialog.inference.readers.files import FileReader
from avdialog.runtime.devices import best_device


class LibraryAnswerer(Answerer):
    """It is given frames as pictures, and the speech as a transcript."""

    def __init__(self, choice: ModelChoice) -> None:
        self.choice = choice
        self.settings = choice.settings
        method = self.settings.decode.method
        if method != "beam":
            raise UserError(f"A pretrained model answers by beam search, not decode.method = {method}.")
        self.identity = pretrained_identity(choice)
        self.reader = FileReader(self.settings, choice.videos)
        self._encoded: tuple[int, Any] | None = None  # the latest frames' checksum, and their encoding

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return type(choice.config) in AutoModelForImageTextToText._model_mapping

    def load(self) -> None:
        name = self.choice.name
        options = {"do_image_splitting": False} if self.choice.config.model_type == "idefics3" else {}
        self.processor: Any = from_pretrained(AutoProcessor.from_pretrained, name, **options)
        if not self.processor.chat_template:
            raise UserError(f"{name} has no chat template, so it cannot hold a conversation.")
        self._inside_markers = _inside_markers(self.processor.tokenizer)
        model = load_weights(AutoModelForImageTextToText, name, dtype=self.settings.decode.precision)
        self.model = model.to(best_device(self.settings.cpu))

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers = []
        for index, question in enumerate(questions):
            answers.append(self._generate(question))
            if listener:
                listener({index: answers[-1]})
        return answers

    def prompt(self, question: Question, frames: int) -> str:
        conversation = []
        for message in messages(question, self.settings):
            pictures = [{"type": "image"} for _ in range(frames)] if message.texts("video") else []
            # A space inside a marker such as <image> keeps it text.
            text = self._inside_markers.sub(" ", self._with_caption_cut(message).plain_text)
            conversation.append({"role": message.role, "content": [*pictures, {"type": "text", "text": text}]})
        return self.processor.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)

    def _with_caption_cut(self, message: Message) -> Message:
        tokenizer = self.processor.tokenizer
        tokens = tokenizer.tokenize(" ".join(message.texts("caption")))[: self.settings.input.max_length]
        others = [part for part in message.parts if part.kind != "caption"]
        return message._replace(parts=[*others, Part("caption", tokenizer.convert_tokens_to_string(tokens))])

    @torch.no_grad()
    def _generate(self, question: Question) -> Answer:
        decode = self.settings.decode
        frames = [np.asarray(frame) for frame in question.media.frames(self.settings.pretrained.frames)]
        prompt = self.prompt(question, len(frames))
        start = self.processor.tokenizer.bos_token
        inputs = self.processor(
            text=[prompt],
            add_special_tokens=not (start and prompt.startswith(start)),
            images=[frames] if frames else None,
            return_tensors="pt",
            input_data_format="channels_last",
        ).to(self.model.device, self.model.dtype)
        if frames and takes(self.model.forward, "mm_encoder_outputs"):
            inputs = self._with_frames_encoded(inputs, frames)
        ids = self.model.generate(
            **inputs,
            do_sample=False,
            num_beams=decode.beams,
            min_new_tokens=decode.min_length,
            max_new_tokens=decode.max_length,
        )
        prompt_length = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        new = ids[0, prompt_length:].tolist()
        ended = new[-1] in np.atleast_1d(self.model.generation_config.eos_token_id)
        text = self.processor.decode(new, skip_special_tokens=True).strip()
        return Answer(text, truncated=len(new) >= decode.max_length and not ended)

    def _with_frames_encoded(self, inputs: Any, frames: list[np.ndarray]) -> dict[str, Any]:
        """The inputs with the frames' encoding in place of their pixels. It costs most, so a video's is kept."""
        checksum = zlib.crc32(np.stack(frames).data)
        if self._encoded is None or self._encoded[0] != checksum:
            encode = self.model.base_model.get_image_features
            pixels = {key: inputs[key] for key in inputs if takes(encode, key)}
            self._encoded = checksum, encode(**pixels, return_dict=True)
        others = {key: inputs[key] for key in inputs if not key.startswith("pixel_")}
        return others | {"mm_encoder_outputs": {"image": self._encoded[1]}}


def _inside_markers(tokenizer: Any) -> re.Pattern[str]:
    """A pattern that matches after the first character of any special token."""
    markers = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
    places = [f"(?<={re.escape(marker[0])})(?={re.escape(marker[1:])})" for marker in markers]
    return re.compile("|".join(places) or "(?!)")
