"""A question, with all that a model may read to answer it."""

from dataclasses import dataclass

from avdialog.dialog.media import Media
from avdialog.dialog.turns import Dialog


@dataclass(frozen=True)
class Question:
    """The last turn of `dialog`. It never holds its answer, as `make_question` hides that."""

    dialog: Dialog
    media: Media
    options: tuple[str, ...] = ()  # the answers to choose among, if it is multiple choice
    wants_span: bool = False  # whether the answer should say which seconds it rests on

    @property
    def text(self) -> str:
        return self.dialog.turns[-1].question


def make_question(dialog: Dialog, media: Media, options: tuple[str, ...] = (), wants_span: bool = False) -> Question:
    """The question of a dialog's last turn. Training, evaluating and chatting all get their questions here."""
    last_turn = len(dialog.turns) - 1
    return Question(dialog.asking(last_turn), media, options, wants_span)
