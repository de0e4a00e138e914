"""NExT-QA's open-ended questions: a table with one on each row, scored by WUPS."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.tables import read_table
from avdialog.files.text import as_text, read_json
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, mean_of
from avdialog.scoring.wups import Wups
from avdialog.tasks.base import Task
from avdialog.tasks.nextqa_choice import OPTIONS, kind_groups, question_kind
from avdialog.tasks.scorer import EXACT, References, Scorer

EXACT_TYPES = ("DB", "DC")  # yes or no, and counts
PUBLISHED = {"MST-MIXER (2024), test split": {"WUPS": 0.2950}}

Key = tuple[str, str]  # a video and a qid


class NextQaTask(Task):
    """NExT-QA's CSV files, whose answers are `{video: {qid: answer}}`."""

    metrics = ("WUPS", "Exact")
    usual_form = "Reply with a short phrase, and no sentence."
    where_to_get = "The GitHub repository doc-doc/NExT-OE has the CSV files, and links to the features."

    @staticmethod
    def wrote(answers: Any) -> bool:
        """Whether answers have this benchmark's format, and not that of its multiple choice."""
        first = next(iter(answers.values()), None) if isinstance(answers, dict) else None
        return isinstance(first, dict) and "prediction" not in first and "answer" not in first

    def read(self, source: Path) -> Iterator[Dialog]:
        for row in read_questions(source):
            yield Dialog(row["video"], (Turn(row["question"], row["answer"], row["qid"]),))

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        by_video: dict[str, dict[str, str]] = {}
        keys = _unique((dialog.video, dialog.turns[-1].id) for dialog in dialogs)
        for (video, qid), answer in zip(keys, answers, strict=True):
            by_video.setdefault(video, {})[qid] = answer.text
        return by_video

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        extra = self.settings.extra_references if self.split == "test" else None
        scorer = NextQaScorer(References(file=self.references or self.source, reader="nextqa", extra_references=extra))
        scorer.references.partial = not self.references and len(dialogs) < len(scorer.rows)
        return scorer

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        return NextQaScorer(references)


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
        row["question"] = as_text(row["question"], place)
        row["answer"] = as_text(row["answer"], place)
    return rows


def _unique(keys: Iterable[Key]) -> Iterator[Key]:
    """The keys, with `#2`, `#3` and so on after a qid that comes again, as three do in the training file."""
    seen: Counter[Key] = Counter()
    for video, qid in keys:
        seen[video, qid] += 1
        count = seen[video, qid]
        yield video, (qid if count == 1 else f"{qid}#{count}")


class NextQaScorer(Scorer):
    """A split's own answers, and for the test split a second set of references."""

    def __init__(self, references: References) -> None:
        self.references = references
        self.path = references.path
        rows = read_questions(self.path, "type")
        if not rows:
            raise UserError(f"{self.path} holds no questions.")
        self.rows = dict(zip(_unique((row["video"], row["qid"]) for row in rows), rows, strict=True))

        extra = references.extra_references
        self.extra = _by_question(read_json(extra), extra) if extra else {}
        if self.extra and not self.extra.keys() & self.rows.keys():
            raise UserError(f"{extra} has none of the questions of {self.path}. It belongs to the test split.")
        self.wups = Wups()

    def match(self, answers: Any, path: Path) -> Scored:
        given = _by_question(answers, path)
        unknown = given.keys() - self.rows.keys()
        missing = self.rows.keys() - given.keys()
        if unknown or not given or (missing and not self.references.partial):
            raise UserError(
                f"{path} does not match {self.path}: {len(missing)} questions have no answer, and {len(unknown)} "
                f"answers are for unknown questions ({some_of(map('/'.join, sorted(unknown | missing)), 3)})."
            )

        items = []
        for key, row in self.rows.items():
            if key not in given:
                continue
            references = [row["answer"], self.extra[key]] if key in self.extra else [row["answer"]]
            items.append(Item(*key, row["question"], given[key], references, question_kind(row["type"])))
        count = 2 if self.extra else 1
        signed = fingerprint(sorted((item.video, item.key, item.references) for item in items), 8)
        published = PUBLISHED if self.extra and not missing else {}  # the test split's protocol
        return Scored("nextqa", items, {}, f"{count}:{signed}", main_metric="WUPS", published=published)

    def metrics(self, meteor: bool) -> list[Metric]:
        return [Metric(self._wups), EXACT]

    def add_extras(self, scored: Scored) -> None:
        scored.extras["by_type"] = scored.by_type(kind_groups)

    def _wups(self, items: Sequence[Item]) -> dict[str, Statistic]:
        return {"WUPS": mean_of([self._best(item) for item in items])}

    def _best(self, item: Item) -> float:
        """The answer's score against the reference that suits it best."""
        answer = self.wups.normalise(item.answer)
        references = [self.wups.normalise(reference) for reference in item.references]
        if item.kind in EXACT_TYPES:
            return float(answer in references)
        return max(self.wups.score(answer, reference) for reference in references)


def _by_question(content: Any, path: Path) -> dict[Key, str]:
    if not isinstance(content, dict) or not all(isinstance(answers, dict) for answers in content.values()):
        raise UserError(f"{path}: expected NExT-QA's format, {{video: {{qid: answer}}}}.")
    found = {}
    for video, answers in content.items():
        for qid, answer in answers.items():
            found[video, qid] = as_text(answer, f"{path}: video {video}, question {qid}")
    return found
