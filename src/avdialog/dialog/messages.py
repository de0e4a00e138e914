"""A question as chat messages. This alone decides what any model is told: history, caption and instruction."""

from typing import Literal, NamedTuple

from avdialog.config.settings import Settings
from avdialog.dialog.question import Question

PartKind = Literal["video", "instruction", "caption", "text"]


class Part(NamedTuple):
    """A piece of a message. `video` has no text: it marks where the question's media go."""

    kind: PartKind
    text: str = ""


class Message(NamedTuple):
    """What the user or the assistant says in one turn."""

    role: Literal["user", "assistant"]
    parts: list[Part]

    def texts(self, kind: PartKind) -> list[str]:
        return [part.text for part in self.parts if part.kind == kind]

    @property
    def plain_text(self) -> str:
        """The message as one text, with a line each for the instruction, the captions and the utterance."""
        lines = [*self.texts("instruction"), " ".join(self.texts("caption")), *self.texts("text")]
        return "\n".join(line for line in lines if line)


def messages(question: Question, settings: Settings) -> list[Message]:
    """The rounds of history that the model reads, and then the question. The first message introduces the video."""
    *history, _ = question.dialog.turns
    if settings.input.history is not None:
        history = history[max(0, len(history) - settings.input.history) :]

    conversation = []
    for turn in history:
        conversation.append(Message("user", [Part("text", turn.question)]))
        conversation.append(Message("assistant", [Part("text", turn.answer or "")]))
    conversation.append(Message("user", [Part("text", question.text)]))
    conversation[0] = Message("user", _introduction(question, settings) + conversation[0].parts)
    return conversation


def _introduction(question: Question, settings: Settings) -> list[Part]:
    """What comes before the first question: the video, the instruction, and the descriptions of the video."""
    parts = [Part("video")]
    is_video_language_model = question.media.is_file or settings.video_stream
    if is_video_language_model and settings.pretrained.instruction:
        parts.append(Part("instruction", settings.pretrained.instruction))

    descriptions = settings.input.descriptions(question.dialog.caption, question.dialog.summary)
    transcript = question.media.transcript()
    if transcript:
        descriptions.append(f'Heard in the video: "{transcript}"')
    return parts + [Part("caption", text) for text in descriptions if text]
