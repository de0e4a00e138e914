"""NExT-QA's open-ended questions: a table with one on each row, scored by WUPS."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.tables import read_table
from avdialog.files.text import as_text, read_json
from avdialog.scoring.metrics import exact_statistic
from avdialog.scoring.statistics import Item, Scored, by_type, mean_of
from avdialog.scoring.wups import Wups
from avdialog.tasks.base import Answer, Dialog, Scorer, Task, Turn
from avdialog.tasks.nextqa_choice import OPTIONS

EXACT_TYPES = ("DB", "DC")  # yes or no, and counts
PUBLISHED = {"MST-MIXER (2024), test split": {"WUPS": 0.2950}}


class NextQaTask(Task):
    """NExT-QA's CSV files, whose answers are `{video: {qid: answer}}`."""

    metrics = ("WUPS", "Exact")
    where_to_get = "The GitHub repository doc-doc/NExT-OE has the CSV files, and links to the features."

    def read(self, source: Path) -> Iterator[Dialog]:
        for row in read_questions(source):
            yield Dialog(row["video"], (Turn(row["question"], row["answer"], row["qid"]),))

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        by_video: dict[str, dict[str, str]] = {}
        for dialog, answer in zip(dialogs, answers, strict=True):
            by_video.setdefault(dialog.video, {})[dialog.turns[-1].id] = answer.text
        return by_video

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        path = self.references or self.source or Path()
        scorer = NextQaScorer(path, self.settings.extra_references if self.split == "test" else None)
        scorer.references_used["partial"] = not self.references and len(dialogs) < len(scorer.rows)
        return scorer


def read_questions(path: Path, *more_columns: str) -> list[dict[str, str]]:
    """The table's rows. In a multiple-choice file, the answer becomes the text of the right option."""
    rows = read_table(path, ["video", "question", "answer", "qid", *more_columns], OPTIONS)
    for number, row in enumerate(rows, 1):
        place = f"{path}, question {number}"
        if not row["video"] or not row["qid"]:
            raise UserError(f"{place} has no video or no qid.")
        if OPTIONS[0] in row and row["answer"].isdecimal():
            if f"a{row['answer']}" not in row:
                raise UserError(f"{place}: the answer {row['answer']} is the number of no option.")
            row["answer"] = row[f"a{row['answer']}"]
        row.update({column: as_text(row[column], place) for column in ("question", "answer")})
    return rows


class NextQaScorer:
    """A split's own answers, and for the test split a second set of references."""

    def __init__(self, path: Path, extra_references: Path | None = None) -> None:
        self.path, rows = path, read_questions(path, "type")
        self.references_used: dict[str, Any] = {
            "file": str(path),
            "extra_references": extra_references and str(extra_references),
            "partial": False,
        }
        self.rows = {(row["video"], row["qid"]): row for row in rows}
        if not rows or len(self.rows) < len(rows):
            raise UserError(f"{path} has {len(rows)} questions, of which {len(rows) - len(self.rows)} are repeated.")
        self.extra = _by_question(read_json(extra_references), extra_references) if extra_references else {}
        if self.extra and not self.extra.keys() & self.rows.keys():
            raise UserError(f"{extra_references} has none of the questions of {path}. It belongs to the test split.")
        self.wups = Wups()

    def score(self, content: Any, path: Path, meteor: bool = False) -> Scored:
        answers = _by_question(content, path)
        unknown, missing = answers.keys() - self.rows.keys(), self.rows.keys() - answers.keys()
        if unknown or not answers or (missing and not self.references_used["partial"]):
            raise UserError(
                f"{path} does not match {self.path}: {len(missing)} questions have no answer, and {len(unknown)} "
                f"answers are for unknown questions ({some_of(map('/'.join, sorted(unknown | missing)), 3)})."
            )
        items = []
        for key, row in self.rows.items():
            if key not in answers:
                continue
            references = [row["answer"], *([self.extra[key]] if key in self.extra else [])]
            items.append(Item(*key, row["question"], answers[key], references, row["type"].upper().replace("TP", "TN")))
        statistic = mean_of([self._best(item) for item in items])
        references_id = fingerprint(sorted((item.video, item.key, item.references) for item in items), 8)
        exact = exact_statistic([item.answer for item in items], [item.references for item in items])
        statistics, signed = {"WUPS": statistic, "Exact": exact}, f"{1 + bool(self.extra)}:{references_id}"
        extras = {"by_type": by_type(statistic, items, lambda kind: [kind[:1], kind])}
        published = PUBLISHED if self.extra and not missing else {}  # the test split's protocol
        return Scored("nextqa", items, statistics, signed, [], extras, main_metric="WUPS", published=published)

    def _best(self, item: Item) -> float:
        answer, references = self.wups.normalise(item.answer), map(self.wups.normalise, item.references)
        if item.kind in EXACT_TYPES:
            return float(answer in references)
        return max(self.wups.score(answer, reference) for reference in references)


def _by_question(content: Any, path: Path) -> dict[tuple[str, str], str]:
    if not isinstance(content, dict) or not all(isinstance(answers, dict) for answers in content.values()):
        raise UserError(f"{path}: expected NExT-QA's format, {{video: {{qid: answer}}}}.")
    return {
        (video, qid): as_text(answer, f"{path}: video {video}, question {qid}")
        for video, answers in content.items()
        for qid, answer in answers.items()
    }
