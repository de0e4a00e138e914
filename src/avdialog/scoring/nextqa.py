"""Scoring answers to NExT-QA's open-ended questions."""

from pathlib import Path
from typing import Any

from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.tables import read_csv
from avdialog.files.text import as_text, read_json
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistic import mean_of
from avdialog.scoring.wups import Wups

EXACT_TYPES = ("DB", "DC")  # yes or no, and counts


class NextQaScorer:
    def __init__(self, rows: list[dict[str, str]], path: Path, extra_references: Path | None = None) -> None:
        self.path = path
        self.rows = {(row["video"], row["qid"]): row for row in rows}
        if not rows or len(self.rows) < len(rows):
            raise UserError(f"{path} has {len(rows)} questions, of which {len(rows) - len(self.rows)} are repeated.")
        self.extra = _by_question(read_json(extra_references), extra_references) if extra_references else {}
        if self.extra and not self.extra.keys() & self.rows.keys():
            raise UserError(f"{extra_references} has none of the questions of {path}. It belongs to the test split.")
        self.wups = Wups()

    @staticmethod
    def read(path: Path) -> list[dict[str, str]]:
        return read_csv(path, ["video", "question", "answer", "qid", "type"])

    def score(self, content: Any, path: Path, meteor: bool = False) -> Scored:
        answers = _by_question(content, path)
        unknown, missing = answers.keys() - self.rows.keys(), self.rows.keys() - answers.keys()
        if unknown or missing:
            raise UserError(
                f"{path} does not match {self.path}: {len(missing)} questions have no answer, and {len(unknown)} "
                f"answers are for unknown questions ({some_of(map('/'.join, sorted(unknown | missing)), 3)})."
            )
        items = []
        for key, row in self.rows.items():
            references = [row["answer"], *([self.extra[key]] if key in self.extra else [])]
            items.append(Item(*key, row["question"], answers[key], references, row["type"].upper().replace("TP", "TN")))
        statistic = mean_of([self._best(item) for item in items])
        groups = sorted({item.kind for item in items} | {item.kind[:1] for item in items})
        by_type = {g: statistic.score([n for n, item in enumerate(items) if item.kind.startswith(g)]) for g in groups}
        references_id = fingerprint(sorted((item.video, item.key, item.references) for item in items), 8)
        return Scored(
            "nextqa", items, {"WUPS": statistic}, f"{1 + bool(self.extra)}:{references_id}", [], {"by_type": by_type}
        )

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
