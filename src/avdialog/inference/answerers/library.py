"""Any other model that `transformers` loads for text from pictures, through its own processor and `generate`."""

import re
import shlex
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature, TextStreamer

from avdialog.data.layout import NO_LIMIT, share_of_prompt
from avdialog.dialog.messages import Message, Part, messages
from avdialog.dialog.question import Answer, Listener, Media, Question, TextListener
from avdialog.errors import UserError
from avdialog.extract.encoders import takes
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.inference.answerers.answerer import ModelChoice, pretrained_identity
from avdialog.inference.answerers.baseline import BaselineAnswerer
from avdialog.inference.decoding import end_ids_of, end_turns_at
from avdialog.inference.loaders import FileLoader
from avdialog.inference.reasoning import hidden_ids, opened_reasoning, with_room_to_finish
from avdialog.models.build import backbone_dtype
from avdialog.models.frozen import quantize
from avdialog.runtime.devices import best_device

_VISION_PACKAGES = ("torchvision", "timm")  # some models need them, and avdialog installs neither

PROCESSOR_OPTIONS = {"idefics3": {"do_image_splitting": False}}  # or each frame would be cut into many tiles


class LibraryAnswerer(BaselineAnswerer):
    """It is given frames as pictures, and the speech as a transcript."""

    can_hear = False

    def __init__(self, choice: ModelChoice) -> None:
        self.choice = choice
        self.settings = choice.settings
        method = self.settings.decode.method
        if method != "beam":
            raise UserError(f"A pretrained model answers by beam search, not decode.method = {method}.")
        self.identity = pretrained_identity(choice)
        self.dtype = backbone_dtype(self.settings, auto=self.settings.decode.precision)  # it computes in that too
        self.loader = FileLoader(self.settings, choice.videos, self.can_hear)
        self._encoded: tuple[int, Any] | None = None  # the latest frames' checksum, and their encoding

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return type(choice.config) in AutoModelForImageTextToText._model_mapping

    @cached_property
    def processor(self) -> Any:
        """The model's own way from text and media to its inputs."""
        name = self.choice.name
        options = PROCESSOR_OPTIONS.get(self.choice.config.model_type, {})
        with _naming_missing_packages(name):
            processor: Any = from_pretrained(AutoProcessor.from_pretrained, name, **options)
        if not processor.chat_template:
            raise UserError(f"{name} has no chat template, so it cannot hold a conversation.")
        return processor

    def load(self) -> None:
        self._inside_markers = _inside_markers(self.processor.tokenizer)
        with _naming_missing_packages(self.choice.name):
            model = self._load_model()
        end_turns_at(model.generation_config, self.processor.tokenizer)
        device = best_device(self.settings.cpu)
        if self.settings.backbone.quantize:  # the language model alone, as towers cast their input to a weight's type
            quantize(model.get_decoder(), model.get_output_embeddings(), device)
        self.model = model.to(device)

    @property
    def dialogs_at_once(self) -> int:
        return 1  # it answers one question at a time, and keeps one video's encoding

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers = []
        for index, question in enumerate(questions):
            answers.append(self._generate(question))
            if listener:
                listener({index: answers[-1]})
        return answers

    def answer_aloud(self, question: Question, on_text: TextListener) -> Answer:
        if self.settings.decode.beams > 1:  # the library cannot stream a beam search
            return self._generate(question)
        return self._generate(question, on_text)

    def prompt(self, question: Question, frames: int, sounds: int = 0, excess: int = 0) -> str:
        """The conversation in the model's chat template, with places for so many frames and pieces of sound.

        To be `excess` tokens shorter, it loses its oldest rounds, and then the caption's tail.
        """
        conversation = messages(question, self.settings)
        places = self._places(frames, sounds)
        whole = self._render(conversation, places)
        if not excess:
            return whole
        tokenizer = self.processor.tokenizer
        room = len(tokenizer.tokenize(whole)) - excess
        caption = tokenizer.tokenize(" ".join(conversation[0].texts("caption")))

        def without(rounds: int, caption_tokens: int) -> str:
            kept = tokenizer.convert_tokens_to_string(caption[: len(caption) - caption_tokens])
            return self._render(_shortened(conversation, rounds, kept), places)

        def fits(cut: tuple[int, int]) -> bool:
            return len(tokenizer.tokenize(without(*cut))) <= room

        history = len(conversation) // 2
        cuts = [(rounds, 0) for rounds in range(history)] + [(history, tokens) for tokens in range(len(caption) + 1)]
        mildest = bisect_left(cuts, True, key=fits)
        if mildest == len(cuts):
            raise UserError(
                f"The frames, the sound and the question alone take more than the {self.max_length} tokens that "
                f"{self.choice.name} may read. Lower pretrained.frames, or raise any input.max_length."
            )
        return without(*cuts[mildest])

    def _render(self, conversation: list[Message], places: list[str]) -> str:
        rendered = []
        for message in conversation:
            media = [{"type": kind} for kind in places if message.texts("video")]
            # A space inside a marker such as <image> keeps it text.
            text = self._inside_markers.sub(" ", message.plain_text)
            rendered.append({"role": message.role, "content": [*media, {"type": "text", "text": text}]})
        switches = {}
        template = getattr(self.processor, "chat_template", self.processor.tokenizer.chat_template)
        if "enable_thinking" in str(template):  # the processor warns of a variable that its template lacks
            switches["enable_thinking"] = self.settings.decode.thinking
        return self.processor.apply_chat_template(rendered, add_generation_prompt=True, tokenize=False, **switches)

    # A model that hears changes some of the next four methods.

    def _load_model(self) -> Any:
        return load_weights(AutoModelForImageTextToText, self.choice.name, dtype=self.dtype)

    def _sounds(self, media: Media) -> list[np.ndarray]:
        """The pieces of sound that the model is given."""
        return []

    def _places(self, frames: int, sounds: int) -> list[str]:
        """The chat template's names for the media that come before the first question."""
        return ["image"] * frames + ["audio"] * sounds

    def _inputs(self, prompt: str, media: Media, frames: list[np.ndarray], sounds: list[np.ndarray]) -> dict[str, Any]:
        """What `generate` is given for a prompt and the media that fill its places."""
        arguments: dict[str, Any] = {"images": [frames] if frames else None}
        if sounds:
            arguments["audio"] = sounds
        inputs = self._process(prompt, **arguments).to(self.model.device, self.model.dtype)
        if frames and takes(self.model.forward, "mm_encoder_outputs"):
            return self._with_frames_encoded(inputs, frames)
        return dict(inputs)

    def _process(self, prompt: str, **arguments: Any) -> BatchFeature:
        """Call the processor. The prompt gets a start token unless the chat template has written one."""
        start = self.processor.tokenizer.bos_token
        return self.processor(
            text=[prompt],
            add_special_tokens=not (start and prompt.startswith(start)),
            return_tensors="pt",
            input_data_format="channels_last",
            **arguments,
        )

    @cached_property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return getattr(self.choice.config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a prompt."""
        return self.settings.input.max_length or share_of_prompt(self.context)

    @cached_property
    def _hidden_ids(self) -> set[int]:
        return hidden_ids(self.processor.tokenizer)

    @torch.no_grad()
    def _generate(self, question: Question, on_text: TextListener | None = None) -> Answer:
        frames = [np.array(frame) for frame in question.media.frames(self.settings.pretrained.frames)]
        sounds = self._sounds(question.media)
        prompt = self.prompt(question, len(frames), len(sounds))
        inputs = self._inputs(prompt, question.media, frames, sounds)
        excess = inputs["input_ids"].shape[1] - self.max_length
        if excess > 0:
            prompt = self.prompt(question, len(frames), len(sounds), excess)
            inputs = self._inputs(prompt, question.media, frames, sounds)

        decode = self.settings.decode
        reply = partial(self._reply, inputs, opened_reasoning(prompt), on_text)
        most = self.context - inputs["input_ids"].shape[1]
        answer = with_room_to_finish(reply(decode.most_tokens), reply, decode, decode.most_tokens, most)
        return replace(answer, input_cut=excess > 0)

    def _reply(self, inputs: dict[str, Any], opening: str, on_text: TextListener | None, room: int) -> Answer:
        """What the model writes in up to `room` tokens, after the `opening` that the prompt has written for it."""
        streamer = _Streamer(self.processor.tokenizer, self._hidden_ids, opening, on_text) if on_text else None
        ids = self.model.generate(
            **inputs,
            do_sample=False,
            num_beams=self.settings.decode.beams,
            min_new_tokens=self.settings.decode.min_length,
            max_new_tokens=room,
            streamer=streamer,
        )
        prompt_length = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        new = ids[0, prompt_length:].tolist()
        ended = new[-1] in end_ids_of(self.model.generation_config)
        text = opening + self.processor.decode([token for token in new if token not in self._hidden_ids])
        return Answer(text.strip(), truncated=len(new) >= room and not ended)

    def _with_frames_encoded(self, inputs: Any, frames: list[np.ndarray]) -> dict[str, Any]:
        """The inputs with the frames' encoding in place of their pixels. It costs most, so a video's is kept."""
        checksum = zlib.crc32(np.stack(frames).data)
        if self._encoded is None or self._encoded[0] != checksum:
            encode = self.model.base_model.get_image_features
            pixels = {key: inputs[key] for key in inputs if takes(encode, key)}
            self._encoded = checksum, encode(**pixels, return_dict=True)
        others = {key: inputs[key] for key in inputs if not key.startswith("pixel_")}
        return others | {"mm_encoder_outputs": {"image": self._encoded[1]}}


class _Streamer(TextStreamer):
    """Gives a listener the whole text so far, whenever a word is complete."""

    def __init__(self, tokenizer: Any, hidden: set[int], opening: str, on_text: TextListener) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.hidden = hidden
        self.on_text = on_text
        self.text = opening

    def put(self, value: torch.Tensor) -> None:
        shown = [token for token in value.flatten().tolist() if token not in self.hidden]
        super().put(torch.tensor(shown, dtype=torch.long))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.on_text(self.text.strip())


def _shortened(conversation: list[Message], rounds: int, caption: str) -> list[Message]:
    """The conversation without its oldest rounds, and with another caption."""
    introduction = [part for part in conversation[0].parts if part.kind in ("video", "instruction")]
    first, *rest = conversation[2 * rounds :]
    return [Message("user", [*introduction, Part("caption", caption), first.parts[-1]]), *rest]


def _inside_markers(tokenizer: Any) -> re.Pattern[str]:
    """A pattern that matches after the first character of any special token."""
    markers = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
    places = [f"(?<={re.escape(marker[0])})(?={re.escape(marker[1:])})" for marker in markers]
    return re.compile("|".join(places) or "(?!)")


@contextmanager
def _naming_missing_packages(name: str) -> Iterator[None]:
    """Turn the library's paragraph about a package that is not installed into one line."""
    try:
        yield
    except UserError as error:
        reason = str(error.__cause__).lower()
        missing = [package for package in _VISION_PACKAGES if package in reason and not find_spec(package)]
        if not missing:
            raise
        command = f"{shlex.quote(sys.executable)} -m pip install {' '.join(missing)}"
        raise UserError(f"{name} needs {' and '.join(missing)}, built for your torch: run `{command}`.") from error
