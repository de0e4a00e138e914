"""`avdialog.Question`: what a function of the user's is given to answer."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from avdialog.config.settings import Settings
from avdialog.dialog import question
from avdialog.dialog.messages import messages, rounds_read, whole_question
from avdialog.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

SPEAKERS = {"user": "User", "assistant": "Assistant"}


class Question:
    """A question, with just what the protocol lets a model know of it. Its media are read when they are asked for."""

    def __init__(self, asked: question.Question, settings: Settings) -> None:
        self._asked = asked
        self._settings = settings

    def __repr__(self) -> str:
        return f"Question({self.text!r}, video={self.video!r})"

    @property
    def text(self) -> str:
        return whole_question(self._asked.dialog.turns)

    @property
    def history(self) -> list[tuple[str, str]]:
        """The earlier questions with their answers, the oldest first."""
        turns = self._asked.dialog.turns
        rounds = rounds_read(self._asked, self._settings)
        return [(whole_question(turns[: index + 1]), turns[index].answer or "") for index in rounds]

    @property
    def options(self) -> list[str]:
        """The answers to choose among, if it is multiple choice. Reply with one of them, or with its letter."""
        return list(self._asked.options)

    @property
    def caption(self) -> str:
        """What the dataset says of the video, as far as `input.caption` allows."""
        first, *_ = messages(self._asked, self._settings)
        return " ".join(first.texts("caption"))

    @property
    def messages(self) -> list[dict[str, str]]:
        """All the text that a baseline is told, with lettered options, as a chat template takes it."""
        return [{"role": each.role, "content": each.plain_text} for each in messages(self._asked, self._settings)]

    @property
    def prompt(self) -> str:
        """The same as one text. If there are earlier turns, each begins with who speaks."""
        conversation = messages(self._asked, self._settings)
        if len(conversation) == 1:
            return conversation[0].plain_text
        turns = [f"{SPEAKERS[each.role]}: {each.plain_text}" for each in conversation]
        return "\n".join([*turns, "Assistant:"])

    @property
    def video(self) -> str:
        """The video's name. What is looked up by it knows nothing of a question's time, or of a blind test."""
        return self._asked.dialog.video

    @property
    def time(self) -> float | None:
        """The second of the video at which it is asked, if it has one."""
        return self._asked.dialog.last.time

    @property
    def stretch(self) -> tuple[float, float]:
        """The seconds from which and up to which it is given the video. An end that is not known is infinite."""
        start, end, _ = self._asked.media.stretch()
        return start, end

    def frames(self, count: int | None = None) -> list["Image"]:
        """So many pictures, or else `pretrained.frames`, spread evenly over the stretch. A blind test may give none."""
        if count is not None and count < 1:
            raise UserError(f"Ask for one frame or more, and not for {count}.")
        frames = self._asked.media.frames(count or self._settings.pretrained.frames)
        return [frame.copy() for frame in frames]  # the video's next question gets the same ones

    def sound(self, rate: int = 16000) -> np.ndarray:
        """The stretch's sound as mono float32 samples, `rate` in a second. There are none if it has no sound."""
        return self._asked.media.sound(rate).copy()

    def file(self) -> Path:
        """The video's file, for a question that may be given all of it."""
        path = self._asked.media.file()
        if path is None:
            raise UserError(
                f"The file of {self.video} is not what this question is given: it has a time, or its picture or sound "
                "is left out or another file's, as in a blind test. Read question.frames() and question.sound()."
            )
        return path
