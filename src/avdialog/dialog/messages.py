"""A question as chat messages. This alone decides what any model is told: history, caption, instruction, options."""

from typing import Literal, NamedTuple

from avdialog.config.settings import DEFAULT_INSTRUCTION, Settings
from avdialog.dialog.choices import letter_of, with_options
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
    rounds = len(question.dialog.turns) - 1
    first = 0 if settings.input.history is None else max(0, rounds - settings.input.history)

    conversation = []
    for index in range(first, rounds):
        asked, answered = _earlier_round(question, index)
        conversation.append(Message("user", [Part("text", asked)]))
        conversation.append(Message("assistant", [Part("text", answered)]))
    if question.is_lettered:
        asked = with_options(question.text, question.options)
    else:
        asked = _with_form(question, question.text)
    conversation.append(Message("user", [Part("text", asked)]))
    conversation[0] = Message("user", _introduction(question, settings) + conversation[0].parts)
    return conversation


def right_reply(question: Question, answer: str) -> str:
    """What a model should write, to give this answer: the answer itself, or its letter."""
    return letter_of(answer, question.options) if question.is_lettered else answer


def _with_form(question: Question, text: str) -> str:
    return f"{text}\n{question.forms[text]}" if text in question.forms else text


def _earlier_round(question: Question, index: int) -> tuple[str, str]:
    turn = question.dialog.turns[index]
    options = turn.options if question.is_lettered else ()
    if not options:
        return _with_form(question, turn.question), turn.answer or ""
    return with_options(turn.question, options), letter_of(turn.answer, options) if turn.answer else ""


def _introduction(question: Question, settings: Settings) -> list[Part]:
    """What comes before the first question: the video, the instruction, and the descriptions of the video."""
    parts = [Part("video")]
    is_video_language_model = question.media.is_file or settings.video_stream
    instruction = settings.pretrained.instruction
    if question.has_form and instruction == DEFAULT_INSTRUCTION:  # it asks for a sentence
        instruction = ""
    if is_video_language_model and instruction:
        parts.append(Part("instruction", instruction))

    descriptions = settings.input.descriptions(question.dialog.caption, question.dialog.summary)
    transcript = question.media.transcript()
    if transcript:
        descriptions.append(f'Heard in the video: "{transcript}"')
    return parts + [Part("caption", text) for text in descriptions if text]
