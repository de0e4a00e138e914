"""A model behind a server that speaks OpenAI's chat protocol."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from avdialog.dialog.messages import messages
from avdialog.dialog.question import Answer, Listener, Media, Question
from avdialog.errors import UserError, import_extra
from avdialog.files.formats import fingerprint
from avdialog.inference.answerers.answerer import ModelChoice, baseline_identity
from avdialog.inference.answerers.baseline import BaselineAnswerer
from avdialog.inference.chat_dialects import Json
from avdialog.inference.chat_protocol import (
    FIRST_ROOM,
    SAMPLE_RATE,
    ChatClient,
    picture_part,
    scaled_down,
    sound_part,
    text_part,
)
from avdialog.inference.loaders import FileLoader

log = logging.getLogger(__name__)

NOT_CONFIRMED = "The server counts no tokens, so it cannot be told whether it drops pictures or sound."
TRIAL = "Say OK."
WITHOUT_PICTURES = "If the model reads no pictures, set pretrained.frames=0"
WITHOUT_SOUND = "If the model cannot hear, set pretrained.sound=transcript or pretrained.sound=none"
MORE_CONTEXT = "If its context is too small, raise that (OLLAMA_CONTEXT_LENGTH for Ollama), or lower pretrained.frames"
IF_DROPPED = {
    "image_url": f"the server drops pictures, so the model would guess. {MORE_CONTEXT}. {WITHOUT_PICTURES}",
    "input_audio": f"the server drops the sound, so the model would guess. {WITHOUT_SOUND}",
}


class Size(NamedTuple):
    """How much a request holds."""

    pictures: int
    pixels: int
    samples: int
    characters: int

    def fits_in(self, other: "Size") -> bool:
        return all(ours <= theirs for ours, theirs in zip(self, other, strict=True))


class Request(NamedTuple):
    """A question, as it is sent."""

    messages: list[Json]
    size: Size


class ServedAnswerer(BaselineAnswerer):
    """It is sent frames, and the sound itself, its transcript or nothing."""

    def __init__(self, choice: ModelChoice) -> None:
        self.settings = choice.settings
        if self.settings.decode.method != "beam" or self.settings.decode.beams > 1:
            raise UserError("A served model decodes greedily, so decode.method and decode.beams cannot change.")
        self.client = ChatClient(choice.url, choice.name, self.settings.pretrained, self.settings.decode.thinking)
        # Some servers answer to any name, so the address tells models apart too. It may hold a secret, and is hashed.
        self.identity = baseline_identity(choice, fingerprint([choice.name, choice.url.rstrip("/")], 16))
        self.loader = FileLoader(self.settings, choice.videos, can_hear=True)
        self.counts_tokens = True
        self._arrived_whole: list[Size] = []
        self._checking = threading.Lock()

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return bool(choice.url)

    def load(self) -> None:
        """Try the server with made-up media, so that one which cannot be used is refused before any question."""
        media = []
        advice = []
        if self.settings.pretrained.frames:
            grey = import_extra("PIL.Image", "served", "A served model").new("RGB", (224, 224), "grey")
            media.append(picture_part(grey))
            advice.append(WITHOUT_PICTURES)
        if self.loader.hearing == "audio":
            tone = 0.1 * np.sin(2 * np.pi * 440 * np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE)
            media.append(sound_part(tone))
            advice.append(WITHOUT_SOUND)
        trial = self._check_arrives([{"role": "user", "content": media}])
        if trial.failure:
            has_advice = "pretrained." in trial.failure or "URL" in trial.failure
            problem = f"A trial request to {self.client.model} failed: {trial.failure}"
            raise UserError(". ".join([problem] if has_advice else [problem, *advice]) + ".")
        self.counts_tokens = trial.tokens is not None or not media
        if not self.counts_tokens:
            log.warning("%s", NOT_CONFIRMED)

    def _check_arrives(self, messages: list[Json]) -> Answer:
        """Send the messages as a trial, whole and then without their first picture or their sound.

        A server that counts as many tokens without a part has dropped it, and the answer is then a failure.
        """
        whole = self._trial(messages)
        if whole.failure or not whole.tokens:
            return whole
        parts = [part for message in messages if message["role"] == "user" for part in message["content"]]
        for kind, failure in IF_DROPPED.items():
            first = next((part for part in parts if part["type"] == kind), None)
            if first is None:
                continue
            less = self._trial([_without(first, message) for message in messages])
            if less.failure and not less.rejected:  # a server that rejects it has noticed the difference
                return less
            if less.tokens and less.tokens["prompt"] == whole.tokens["prompt"]:
                return Answer("", failure=failure)
        return whole

    def _trial(self, messages: list[Json]) -> Answer:
        *earlier, last = messages
        last = last | {"content": [*map(_backwards, last["content"]), text_part(TRIAL)]}
        return self.client.ask(_plain_if_text([*earlier, last]), FIRST_ROOM)  # a model may reason even about this

    def limits(self, media: Media) -> list[str]:
        return super().limits(media) + ([] if self.counts_tokens else [NOT_CONFIRMED])

    def caveats_of_answers(self, answers: Sequence[Answer]) -> list[str]:
        caveats = [] if self.counts_tokens else ["media-not-confirmed"]
        counts = {
            "refused": sum(answer.refused for answer in answers),
            "empty": sum(not answer.reply and not answer.refused for answer in answers),
        }
        return caveats + [f"{name}:{count}" for name, count in counts.items() if count]

    @property
    def dialogs_at_once(self) -> int:
        return self.settings.pretrained.requests

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        return self.client.ask_all(map(self._request, questions), self._ask, listener)

    def _ask(self, request: Request) -> Answer:
        failed = self._check_if_larger(request)
        if failed:
            return failed
        answer = self.client.ask(_plain_if_text(request.messages), self.settings.decode.max_length)
        if self.client.is_cut_before_answer(answer):  # it is no answer, and so no wrong one
            advice = "raise decode.max_length, or the server's context"
            return replace(answer, failure=f"the reply was cut off before its answer began; {advice}", rejected=True)
        return answer

    def _check_if_larger(self, request: Request) -> Answer | None:
        """The failure, if the request's media would not arrive. One that fits in an earlier request needs no trial."""
        if not self.counts_tokens or not (request.size.pictures or request.size.samples):
            return None
        with self._checking:
            if any(map(request.size.fits_in, self._arrived_whole)):
                return None
            trial = self._check_arrives(request.messages)
            if trial.failure:
                return trial
            if trial.tokens:
                self._arrived_whole.append(request.size)
        return None

    def _request(self, question: Question) -> Request:
        pretrained = self.settings.pretrained
        frames = [scaled_down(frame, pretrained.frame_size) for frame in question.media.frames(pretrained.frames)]
        samples = question.media.sound(SAMPLE_RATE)
        media = list(map(picture_part, frames))
        if len(samples):
            media.append(sound_part(samples))

        sent: list[Json] = []
        characters = 0
        for message in messages(question, self.settings):
            characters += len(message.plain_text)
            if message.role == "user":
                shown = media if message.texts("video") else []
                sent.append({"role": message.role, "content": [*shown, text_part(message.plain_text)]})
            else:  # some servers take typed parts only from the user
                sent.append({"role": message.role, "content": message.plain_text})
        pixels = sum(frame.width * frame.height for frame in frames)
        return Request(sent, Size(len(frames), pixels, len(samples), characters))


def _backwards(part: Json) -> Json:
    """A text with its words in reverse. It is as long as before, but asks nothing that a model would ponder."""
    if part["type"] != "text":
        return part
    return text_part(" ".join(reversed(part["text"].split(" "))))


def _without(part: Json, message: Json) -> Json:
    if message["role"] != "user":
        return message
    return message | {"content": [other for other in message["content"] if other is not part]}


def _plain_if_text(messages: list[Json]) -> list[Json]:
    """A conversation with no media as plain strings, as a server of text alone may take no typed parts."""
    plain = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            if any(part["type"] != "text" for part in content):
                return messages
            content = "\n".join(part["text"] for part in content)
        plain.append(message | {"content": content})
    return plain
