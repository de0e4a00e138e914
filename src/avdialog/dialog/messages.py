"""What any model is told of a question, and what its replies amount to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from avdialog.config.settings import DEFAULT_INSTRUCTION, Settings
from avdialog.dialog.question import STILL_SECONDS, Answer, Question
from avdialog.dialog.time import Stretch, as_clock
from avdialog.dialog.turns import Dialog, Options, Turn
from avdialog.errors import UserError
from avdialog.scoring.replies import LETTERS, chosen_option, final_answer, rotated, seems_to_choose
from avdialog.scoring.unwrapping import CUT_OFF, whole_characters

# Multiple choice by letter: what a model is asked, and the answer that its replies amount to.

ASK_FOR_A_LETTER = "Reply with the letter of the right option."


def with_options(question: str, options: Options) -> str:
    """The question, a line for each option, and what to reply."""
    if len(options) > len(LETTERS):
        raise UserError(f"{question!r} has {len(options)} options, and there are {len(LETTERS)} letters")
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return "\n".join([question, *lines, ASK_FOR_A_LETTER])


def letter_of(answer: str, options: Options) -> str:
    if answer not in options:
        raise UserError(f"the answer {answer!r} is none of its question's options")
    return LETTERS[options.index(answer)]


def shuffled(question: Question, rng: np.random.Generator) -> Question:
    """The question with its options, and those of its history, in a random order."""

    def shuffle(turn: Turn) -> Turn:
        order = rng.permutation(len(turn.options))
        return turn._replace(options=tuple(turn.options[index] for index in order))

    asked = shuffle(question.dialog.last)
    history = [shuffle(turn) for turn in question.dialog.turns[:-1]]
    return replace(question, dialog=replace(question.dialog, turns=(*history, asked)))


def rotations(question: Question) -> list[Question]:
    """What the model is asked: the question, or by the circular protocol, each rotation of its options."""
    if not question.options or question.choices != "circular":
        return [question]
    dialog = question.dialog
    turns = [dialog.last._replace(options=rotated(question.options, by)) for by in range(len(question.options))]
    return [replace(question, dialog=dialog.with_last(turn)) for turn in turns]


def answer_from(question: Question, replies: Sequence[Answer]) -> Answer:
    """The answer that the replies to a question's `rotations` amount to."""
    if question.options and not question.is_lettered:  # chosen by likelihood, so the model wrote nothing
        return replies[0]
    written = [_as_kept(asked, reply) for asked, reply in zip(rotations(question), replies, strict=False)]
    if not question.options:
        text = final_answer(written[0])
        if text == written[0].strip():
            return replace(replies[0], text=written[0])
        return replace(replies[0], text=text, replies=tuple(written))

    tokens: Counter[str] = Counter()
    for reply in replies:
        tokens.update(reply.tokens)
    return replace(
        parse_replies(written, question.options),
        span=replies[0].span,
        truncated=any(reply.truncated for reply in replies),
        input_cut=any(reply.input_cut for reply in replies),
        tokens=dict(tokens) or None,
        refused=any(reply.refused for reply in replies),
        failure=max(reply.failure for reply in replies),
    )


def _as_kept(question: Question, reply: Answer) -> str:
    """The reply's text. One that was cut off while it weighed its choice says so, and then chooses nothing."""
    text = whole_characters(reply.text)
    is_unfinished = reply.truncated and question.has_form and seems_to_choose(text, question.options)
    return text + CUT_OFF if is_unfinished else text


def as_history(question: Question, reply: Answer) -> Turn:
    """The question's turn as a later one sees it, given the model's reply to the first of its `rotations`."""
    answer = answer_from(question, [reply])
    chose_nothing = question.is_lettered and answer.option is None
    text = final_answer(whole_characters(reply.text)) if chose_nothing else answer.text
    return question.dialog.last._replace(answer=text, option=answer.option)


def parse_replies(replies: Sequence[str], options: Options) -> Answer:
    option = chosen_option(replies, options)
    return Answer("" if option is None else options[option], option=option, replies=tuple(replies))


# A question as chat messages. This alone decides what any model is told: history, caption, instruction, options.

PREVIOUS_ANSWER = "##ANSWER##"  # in a question, it stands for the answer to the turn before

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
    history = rounds_read(question, settings)
    conversation = []
    for index in history:
        conversation.append(Message("user", [Part("text", _asked(question, index))]))
        conversation.append(Message("assistant", [Part("text", _answered(question, index))]))
    conversation.append(Message("user", [Part("text", _asked(question, history.stop))]))
    conversation[0] = Message("user", _introduction(question, settings) + conversation[0].parts)
    return conversation


def rounds_read(question: Question, settings: Settings) -> range:
    """The indices of the earlier turns that the model reads."""
    rounds = len(question.dialog.turns) - 1
    first = 0 if settings.input.history is None else max(0, rounds - settings.input.history)
    return range(first, rounds)


def right_reply(question: Question, answer: str) -> str:
    """What a model should write, to give this answer: the answer itself, or its letter."""
    return letter_of(answer, question.options) if question.is_lettered else answer


def whole_question(turns: Sequence[Turn]) -> str:
    """The last turn's question, with the answer before it in place of any `PREVIOUS_ANSWER`."""
    if len(turns) == 1:
        return turns[0].question
    return turns[-1].question.replace(PREVIOUS_ANSWER, turns[-2].answer or "")


def reads_earlier_answers(dialogs: Iterable[Dialog], settings: Settings) -> bool:
    """Whether the messages for these dialogs' last turns may hold an earlier turn's answer."""
    return settings.input.history != 0 or any(PREVIOUS_ANSWER in dialog.last.question for dialog in dialogs)


def _asked(question: Question, index: int) -> str:
    """What the user says in one round of the question's dialog."""
    turn = question.dialog.turns[index]
    text = whole_question(question.dialog.turns[: index + 1])
    if question.is_lettered and turn.options:
        return with_options(text, turn.options)
    return f"{text}\n{question.forms[turn.question]}" if turn.question in question.forms else text


def _answered(question: Question, index: int) -> str:
    """What the assistant says in an earlier round. A model's own reply may have chosen no option, or one of twins."""
    turn = question.dialog.turns[index]
    if not (turn.answer and question.is_lettered and turn.answer in turn.options):
        return turn.answer or ""
    return letter_of(turn.answer, turn.options) if turn.option is None else LETTERS[turn.option]


def _introduction(question: Question, settings: Settings) -> list[Part]:
    """What comes before the first question: the video, the instruction, and the descriptions of the video."""
    parts = [Part("video")]
    is_video_language_model = question.media.is_file or settings.video_stream
    instruction = settings.pretrained.instruction
    if question.has_form and instruction == DEFAULT_INSTRUCTION:  # it asks for a sentence
        instruction = ""
    if is_video_language_model and instruction:
        parts.append(Part("instruction", instruction))
    if question.dialog.last.is_timed and question.media.is_file and not settings.video_stream:
        parts += _which_seconds(question.media.stretch())  # a backbone's prompt has its own way to say that

    descriptions = settings.input.descriptions(question.dialog.caption, question.dialog.summary)
    transcript = question.media.transcript()
    if transcript:
        descriptions.append(f'Heard in the video: "{transcript}"')
    return parts + [Part("caption", text) for text in descriptions if text]


def _which_seconds(stretch: Stretch) -> list[Part]:
    """Where in the video a model's frames and sound lie, as the times in its answers are those of the whole."""
    if stretch.end <= STILL_SECONDS:
        return []
    now = ", which is now" if stretch.ends_now else ""
    return [Part("instruction", f"This is the video from {as_clock(stretch.start)} to {as_clock(stretch.end)}{now}.")]
