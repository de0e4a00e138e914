"""NExT-QA's multiple choice (Xiao et al., CVPR 2021): a table with five options for each question."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.tables import read_table
from avdialog.files.text import as_text
from avdialog.scoring.statistics import Scored
from avdialog.tasks.base import Answer, Dialog
from avdialog.tasks.questions import QuestionTask, Reference, as_id

OPTIONS = ["a0", "a1", "a2", "a3", "a4"]
PUBLISHED = {"1:9fb9c7eb": {"HGA (2021)": {"Accuracy": 0.4974}}}  # by the references: the validation split's


class NextQaChoiceTask(QuestionTask):
    """The authors' CSV files, whose answers are `{"<video>_<qid>": {"prediction": 4}}`."""

    benchmark = "nextqa-choice"
    where_to_get = "The GitHub repository doc-doc/NExT-QA has the CSV files, and links to the features."

    @classmethod
    def read_references(cls, path: Path) -> Iterator[Reference]:
        for number, row in enumerate(read_table(path, ["video", "question", "answer", "qid", "type", *OPTIONS]), 1):
            place = f"{path}, question {number}"
            if blank := [column for column in ("video", "qid", "question", *OPTIONS) if not row[column]]:
                raise UserError(f"{place} has no {' and no '.join(blank)}.")
            row |= {column: as_id(row[column], place) for column in ("video", "qid", "answer")}
            if f"a{row['answer']}" not in OPTIONS:
                raise UserError(f"{place}: the answer must be an option's number, from 0 to 4, not {row['answer']!r}.")
            # The official script compares numbers, so of two equal options only one is right. Spaces tell them apart.
            options: list[str] = []
            for text in (as_text(row[column], place) for column in OPTIONS):
                options.append(text + " " * [option.rstrip() for option in options].count(text))
            question, kind = as_text(row["question"], place), row["type"].upper().replace("TP", "TN")
            key = f"{row['video']}_{row['qid']}"
            yield Reference(key, row["video"], question, options[int(row["answer"])], kind, tuple(options))

    def read(self, source: Path) -> Iterator[Dialog]:
        for dialog in super().read(source):
            (turn,) = dialog.turns
            yield Dialog(dialog.video, (turn._replace(answer=(turn.answer or "").rstrip()),))

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        """An answer that is no option, as in a dry run, counts as the first."""
        chosen = ((d.turns[-1].id, self.options(d), a.text) for d, a in zip(dialogs, answers, strict=True))
        return {key: {"prediction": options.index(text) if text in options else 0} for key, options, text in chosen}

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, str]:
        """Any `answer` beside a prediction is ignored: the truth comes from the references alone."""
        if not isinstance(content, dict):
            raise UserError(f'{path}: expected {{"<video>_<qid>": {{"prediction": 4}}}}.')
        answers = {}
        for key, entry in content.items():
            number = as_id(entry.get("prediction"), f"{path}, question {key}") if isinstance(entry, dict) else None
            if f"a{number}" not in OPTIONS:
                raise UserError(f'{path}, question {key}: expected {{"prediction": N}} with N from 0 to 4.')
            answers[key] = references[key].options[OPTIONS.index(f"a{number}")] if key in references else ""
        return answers

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        return float(answer == reference.answer)

    @classmethod
    def groups(cls, kind: str) -> list[str]:
        return [kind[:1], kind]

    @classmethod
    def published(cls, scored: Scored, path: Path) -> dict[str, dict[str, float]]:
        return PUBLISHED.get(scored.references, {})
