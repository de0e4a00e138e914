"""A question, with all that a model may read to answer it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from avdialog.config.settings import Choices
from avdialog.dialog.media import Media
from avdialog.dialog.turns import Dialog, Options


@dataclass(frozen=True)
class Question:
    """The last turn of `dialog`. It never holds its answer, or anything else that scores it: see `make_question`."""

    dialog: Dialog
    media: Media
    choices: Choices = "likelihood"  # how one of its options is chosen
    forms: Mapping[str, str] = field(default_factory=dict)  # what to say after a turn's question, by its text
    wants_span: bool = False  # whether the answer should say which seconds it rests on

    @property
    def text(self) -> str:
        return self.dialog.last.question

    @property
    def options(self) -> Options:
        return self.dialog.last.options

    @property
    def is_lettered(self) -> bool:
        """Whether the model reads the options, and replies with a letter."""
        return bool(self.options) and self.choices != "likelihood"

    @property
    def has_form(self) -> bool:
        """Whether the model is told what to reply with: a letter, yes or no, or a few words."""
        return self.is_lettered or self.text in self.forms


def make_question(dialog: Dialog, media: Media, **fields: Any) -> Question:
    """The question of a dialog's last turn. Training, evaluating and chatting all get their questions here."""
    *history, asked = (turn.shown() for turn in dialog.turns)
    hidden = replace(dialog, turns=(*history, asked._replace(answer=None)), first_asked=len(history))
    return Question(hidden, media, **fields)


def by_video(questions: Sequence[Question], indices: Iterable[int]) -> list[int]:
    """The indices in their order, except that each video's follow its first. A model can then read it once for all."""
    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(questions[index].dialog.video, []).append(index)
    return [index for group in groups.values() for index in group]
