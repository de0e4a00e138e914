"""NExT-QA's multiple choice (Xiao et al., CVPR 2021): a table with five options for each question."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.tables import read_table
from avdialog.files.text import as_text
from avdialog.scoring.scored import Scored
from avdialog.tasks.questions import QuestionTask, Reference, as_id, read_replies

OPTIONS = ["a0", "a1", "a2", "a3", "a4"]
PUBLISHED = {"1:9fb9c7eb": {"HGA (2021)": {"Accuracy": 0.4974}}}  # by the references: the validation split's


class NextQaChoiceTask(QuestionTask):
    """The authors' CSV files, whose answers are `{"<video>_<qid>": {"prediction": 4}}`.

    The official script compares numbers, so of two options with the same text only one is right.
    """

    benchmark = "nextqa-choice"
    where_to_get = "The GitHub repository doc-doc/NExT-QA has the CSV files, and links to the features."

    @classmethod
    def read_questions(cls, path: Path) -> Iterator[Dialog]:
        for number, row in enumerate(read_table(path, ["video", "question", "answer", "qid", "type", *OPTIONS]), 1):
            place = f"{path}, question {number}"
            blank = [column for column in ("video", "qid", "question", *OPTIONS) if not row[column]]
            if blank:
                raise UserError(f"{place} has no {' and no '.join(blank)}.")
            right = as_id(row["answer"], place)
            if f"a{right}" not in OPTIONS:
                raise UserError(f"{place}: the answer must be an option's number, from 0 to 4, not {right!r}.")
            video = as_id(row["video"], place)
            options = tuple(as_text(row[column], place) for column in OPTIONS)
            turn = Turn(
                question=as_text(row["question"], place),
                answer=options[int(right)],
                id=f"{video}_{as_id(row['qid'], place)}",
                options=options,
                option=int(right),
                kind=question_kind(row["type"]),
            )
            yield Dialog(video, (turn,))

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        formatted: dict[str, Any] = {}
        for dialog, answer in zip(dialogs, answers, strict=True):
            replies = {"replies": list(answer.replies)} if answer.replies else {}
            formatted[dialog.last.id] = {"prediction": answer.option, **replies}
        return formatted

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, Answer]:
        """Any `answer` beside a prediction is ignored: the truth comes from the references alone."""
        if not isinstance(content, dict):
            raise UserError(f'{path}: expected {{"<video>_<qid>": {{"prediction": 4}}}}.')
        answers = {}
        for key, entry in content.items():
            options = references[key].options if key in references else ("",) * len(OPTIONS)
            answers[key] = _read_prediction(entry, options, f"{path}, question {key}")
        return answers

    @classmethod
    def groups(cls, kind: str) -> list[str]:
        return kind_groups(kind)

    @classmethod
    def published(cls, scored: Scored, path: Path) -> dict[str, dict[str, float]]:
        return PUBLISHED.get(scored.references, {})


def _read_prediction(entry: Any, options: tuple[str, ...], place: str) -> Answer:
    """A prediction is an option's number, or null where the model's replies chose none."""
    has_prediction = isinstance(entry, dict) and "prediction" in entry
    if has_prediction and entry["prediction"] is None:
        return Answer("", replies=read_replies(entry.get("replies"), options, place))
    number = as_id(entry["prediction"], place) if has_prediction else ""
    if f"a{number}" not in OPTIONS:
        raise UserError(f'{place}: expected {{"prediction": N}} with N from 0 to 4.')
    replies = read_replies(entry["replies"], options, place) if "replies" in entry else ()
    return Answer(options[int(number)], option=int(number), replies=replies)


def question_kind(written: str) -> str:
    """A question's type as the official scripts count it: "previous" goes with "next"."""
    return written.upper().replace("TP", "TN")


def kind_groups(kind: str) -> list[str]:
    """A type counts by itself, and by its first letter: causal, temporal or descriptive."""
    return [kind[:1], kind]
