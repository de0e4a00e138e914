"""A model behind a server that speaks OpenAI's chat protocol."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avdialog.dialog.messages import messages
from avdialog.dialog.question import Answer, Listener, Media, Question
from avdialog.errors import UserError, import_extra
from avdialog.files.formats import fingerprint
from avdialog.inference.answerers.answerer import Answerer, ModelChoice, baseline_identity
from avdialog.inference.chat_protocol import (
    SAMPLE_RATE,
    ChatClient,
    Json,
    is_cut_before_answer,
    picture_part,
    sound_part,
    text_part,
)
from avdialog.inference.loaders import FileLoader

log = logging.getLogger(__name__)

NOT_CONFIRMED = "The server counts no tokens, so it cannot be told whether it drops pictures or sound."


class ServedAnswerer(Answerer):
    """It is sent frames, and the sound itself, its transcript or nothing."""

    loader: FileLoader

    def __init__(self, choice: ModelChoice) -> None:
        self.settings = choice.settings
        if self.settings.decode.method != "beam" or self.settings.decode.beams > 1:
            raise UserError("A served model decodes greedily, so decode.method and decode.beams cannot change.")
        self.client = ChatClient(choice.url, choice.name, self.settings.pretrained)
        # Some servers answer to any name, so the address tells models apart too. It may hold a secret, and is hashed.
        self.identity = baseline_identity(choice, fingerprint([choice.name, choice.url.rstrip("/")], 16))
        self.loader = FileLoader(self.settings, choice.videos, can_hear=True)
        self.counts_tokens = True

    @classmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        return bool(choice.url)

    def load(self) -> None:
        """Try the server with made-up media. One that drops a part silently counts no tokens for it."""
        plain = self._prompt_tokens([], "Is --url right? It usually ends in /v1.")
        self.counts_tokens = plain is not None
        if not self.counts_tokens:
            log.warning("%s", NOT_CONFIRMED)
        if self.settings.pretrained.frames:
            grey = import_extra("PIL.Image", "served", "A served model").new("RGB", (224, 224), "grey")
            advice = "Does the model read pictures? To ask it without them, set pretrained.frames=0."
            self._check_arrives("pictures", picture_part(grey, 224), plain, advice)
        if self.loader.hearing == "audio":
            tone = 0.1 * np.sin(2 * np.pi * 440 * np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE)
            advice = "If the model cannot hear, set pretrained.sound=transcript or pretrained.sound=none."
            self._check_arrives("the sound", sound_part(tone), plain, advice)

    def _check_arrives(self, name: str, part: Json, plain_tokens: int | None, advice: str) -> None:
        tokens = self._prompt_tokens([part], advice)
        if plain_tokens and tokens and tokens <= plain_tokens:
            raise UserError(f"The server drops {name}, so {self.client.model} would only guess. {advice}")

    def _prompt_tokens(self, media: list[Json], advice: str) -> int | None:
        answer = self.client.ask([{"role": "user", "content": [*media, text_part("Say OK.")]}], max_tokens=16)
        if answer.failure:
            raise UserError(f"A trial request to {self.client.model} failed: {answer.failure}. {advice}")
        return answer.tokens["prompt"] if answer.tokens else None

    def limits(self, media: Media) -> list[str]:
        return [] if self.counts_tokens else [NOT_CONFIRMED]

    def caveats_of_answers(self, answers: Sequence[Answer]) -> list[str]:
        caveats = [] if self.counts_tokens else ["media-not-confirmed"]
        counts = {
            "refused": sum(answer.refused for answer in answers),
            "empty": sum(not answer.reply and not answer.refused for answer in answers),
        }
        return caveats + [f"{name}:{count}" for name, count in counts.items() if count]

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        def keep(made: dict[int, Answer]) -> None:
            if listener:
                listener({index: _unless_cut_before_it(answer) for index, answer in made.items()})

        answers = self.client.ask_all(map(self._messages, questions), self.settings.decode.max_length, keep)
        return list(map(_unless_cut_before_it, answers))

    def _messages(self, question: Question) -> list[Json]:
        sent: list[Json] = []
        for message in messages(question, self.settings):
            if message.role == "assistant":  # some servers take no typed parts from it
                sent.append({"role": message.role, "content": message.plain_text})
                continue
            media = self._media_parts(question.media) if message.texts("video") else []
            sent.append({"role": message.role, "content": [*media, text_part(message.plain_text)]})
        return sent

    def _media_parts(self, media: Media) -> list[Json]:
        pretrained = self.settings.pretrained
        parts = [picture_part(frame, pretrained.frame_size) for frame in media.frames(pretrained.frames)]
        samples = media.sound(SAMPLE_RATE)
        if len(samples):
            parts.append(sound_part(samples))
        return parts


def _unless_cut_before_it(answer: Answer) -> Answer:
    """A reply that was cut off before its answer is none, and so no wrong one."""
    if is_cut_before_answer(answer):
        return replace(answer, failure="the reply was cut off before its answer began; raise decode.max_length")
    return answer
