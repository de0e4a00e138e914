"""Questions about one video, each asked with the earlier ones as its history."""

from dataclasses import replace

from avdialog.data.dialog import Turn
from avdialog.errors import UserError
from avdialog.evaluation.answerer import Answer, Answerer, Question
from avdialog.files.text import as_text


class Conversation:
    def __init__(self, answerer: Answerer, about: Question) -> None:
        """`about` is all that the answerer reads but the turns."""
        self._answerer, self._about = answerer, about
        self.history: list[Turn] = []

    def ask(self, question: str) -> Answer:
        turn = Turn(as_text(question, "The question").strip())
        if not turn.question:
            raise UserError("The question is empty.")
        dialog = replace(self._about.dialog, turns=(*(Turn(*earlier) for earlier in self.history), turn))
        (answer,) = self._answerer.answer([self._about._replace(dialog=dialog)])
        self.history.append(turn._replace(answer=answer.text))
        return answer
