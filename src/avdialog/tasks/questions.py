"""What benchmarks share whose questions have an id and one right answer each: their scorer, and their floor."""

import re
import unicodedata
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.text import as_text
from avdialog.scoring.metrics import exact_statistic
from avdialog.scoring.statistics import Item, Scored, by_type, mean_of
from avdialog.tasks.base import Answer, Dialog, Task, Turn

ANY_KIND = ""  # among the commonest answers, the key of that for all questions


class Reference(NamedTuple):
    """A question with its right answer."""

    id: str
    video: str
    question: str
    answer: str | None  # None where it is undisclosed
    kind: str = ""  # scores are given for each kind
    options: tuple[str, ...] = ()  # for multiple choice; the answer is one of them
    template: str = ""  # the floor has one answer for each template, or else for each kind
    turn: int | None = None  # counted from 1, where questions come in dialogs


class QuestionTask(Task):
    """A benchmark of single questions. A subclass reads its file; by default, answers are `{id: text}`."""

    benchmark: ClassVar[str] = "own"  # begins the signature
    metrics: ClassVar[tuple[str, ...]] = ("Accuracy", "Exact")  # the first is the mean of `value`
    allows_partial: ClassVar[bool] = False  # whether the official script scores a file that leaves questions out

    @classmethod
    @abstractmethod
    def read_references(cls, path: Path) -> Iterable[Reference]:
        """Every question of a split's file."""

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        """One answer's score."""
        return float(answer.strip().lower() == (reference.answer or "").strip().lower())

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, str]:
        """Each answer's text by its question's id, from what `format_answers` writes."""
        if not isinstance(content, dict):
            raise UserError(f"{path}: expected answers to {cls.benchmark} as {{question id: answer}}.")
        return {key: as_text(answer, f"{path}: the answer to question {key}") for key, answer in content.items()}

    @classmethod
    def groups(cls, kind: str) -> list[str]:
        """The groups that a kind of question counts in."""
        return [kind] if kind else []

    @classmethod
    def published(cls, scored: Scored, path: Path) -> dict[str, dict[str, float]]:
        """The published scores on these very references, if any."""
        return {}

    @classmethod
    def annotate(cls, scored: Scored) -> None:
        """Add what else the benchmark reports."""

    @cached_property
    def by_id(self) -> dict[str, Reference]:
        return _by_id(self.read_references(self.source or Path()), self.source or Path())

    def read(self, source: Path) -> Iterable[Dialog]:
        return (Dialog(r.video, (Turn(r.question, r.answer, r.id),)) for r in self.by_id.values())

    def options(self, dialog: Dialog) -> tuple[str, ...]:
        return self.by_id[dialog.turns[-1].id].options

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        return {dialog.turns[-1].id: answer.text for dialog, answer in zip(dialogs, answers, strict=True)}

    def commonest(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        return commonest_answers(self.by_id[dialog.turns[-1].id] for dialog in dialogs)

    def scorer(self, dialogs: Sequence[Dialog]) -> "QuestionScorer":
        scorer = QuestionScorer(type(self), self.references or self.source or Path())
        scorer.references_used["partial"] = not self.references and len(dialogs) < len(scorer.references)
        return scorer


def _by_id(references: Iterable[Reference], path: Path) -> dict[str, Reference]:
    found: dict[str, Reference] = {}
    for reference in references:
        reference = reference._replace(id=str(reference.id), video=str(reference.video))
        if found.setdefault(reference.id, reference) is not reference:
            raise UserError(f"{path} has two questions with the id {reference.id}.")
        if reference.options and reference.answer not in (None, *reference.options):
            raise UserError(f"{path}, question {reference.id}: the answer is none of its options.")
    if not found:
        raise UserError(f"{path} holds no questions.")
    if len({bool(reference.options) for reference in found.values()}) > 1:
        raise UserError(f"{path} mixes open questions with multiple choice. Give each kind a file of its own.")
    return found


def commonest_answers(references: Iterable[Reference]) -> dict[str, Any]:
    """The commonest answer for each template and over all. Of multiple choice, it is an option's number."""
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for each in references:
        for key in {each.template or each.kind, ANY_KIND}:
            counts[key][each.options.index(each.answer) if each.options else each.answer] += 1
    return {key: counts[key].most_common(1)[0][0] for key in sorted(counts)}


class QuestionScorer:
    """A split's file as references. The floor is from its own answers, unless it is given the training split's."""

    def __init__(self, task: type[QuestionTask], path: Path) -> None:
        self.task, self.path = task, path
        self.references = {
            key: r for key, r in _by_id(task.read_references(path), path).items() if r.answer is not None
        }
        if not self.references:
            raise UserError(f"{path} has no answers to score against. Is it a test file?")
        self.references_used: dict[str, Any] = {"file": str(path), "commonest": None, "partial": False}
        if not task.__module__.startswith("avdialog."):
            self.references_used["own_task"] = True

    def score(self, content: Any, path: Path, meteor: bool = False) -> Scored:
        task, answers = self.task, self.task.read_answers(content, path, self.references)
        unknown, missing = answers.keys() - self.references.keys(), self.references.keys() - answers.keys()
        if unknown or not answers or (missing and not (task.allows_partial or self.references_used["partial"])):
            raise UserError(
                f"{path} does not match {self.path}: {len(missing)} questions have no answer, and {len(unknown)} "
                f"answers are for unknown questions ({some_of(sorted(unknown or missing), 3)})."
            )
        asked = [reference for key, reference in self.references.items() if key in answers]
        items = [Item(r.video, r.id, r.question, answers[r.id], [r.answer or ""], r.kind, r.turn) for r in asked]
        metric, main = task.metrics[0], mean_of([task.value(r, answers[r.id]) for r in asked])
        exact = exact_statistic([item.answer for item in items], [item.references for item in items])
        signed = f"1:{fingerprint(sorted((item.key, item.references) for item in items), 8)}"
        scored = Scored(task.benchmark, items, {metric: main, "Exact": exact}, signed, main_metric=metric)
        if missing:
            scored.marks.append(f"partial:{len(asked)}-of-{len(self.references)}:not-comparable-with-papers")
        else:
            scored.published = task.published(scored, self.path)
        scored.extras = {"by_type": by_type(main, items, task.groups)}
        commonest = self.references_used["commonest"] or commonest_answers(asked)
        scored.floor = mean_of([task.value(reference, _guess(reference, commonest)) for reference in asked])
        scored.floor_from = "training" if self.references_used["commonest"] else "references"
        task.annotate(scored)
        return scored


def _guess(reference: Reference, commonest: dict[str, Any]) -> str:
    answer = commonest.get(reference.template or reference.kind, commonest[ANY_KIND])
    return answer if isinstance(answer, str) else "".join(reference.options[answer : answer + 1])


def entries(content: Any, place: str, *keys: str, name: str = "entry") -> Iterable[tuple[str, dict[str, Any]]]:
    """Each object of a JSON list with its place for messages, after checking that it has the keys."""
    if not isinstance(content, list):
        raise UserError(f"{place} must be a list, not {type(content).__name__}.")
    for number, entry in enumerate(content, 1):
        here = f"{place}, {name} {number}"
        if not isinstance(entry, dict):
            raise UserError(f"{here} must be an object, not {type(entry).__name__}.")
        if lacking := [key for key in keys if entry.get(key) in (None, "")]:
            raise UserError(f"{here} has no {' and no '.join(lacking)}.")
        yield here, entry


def as_id(value: Any, place: str) -> str:
    """An id or an option's number, also as a data frame or a spreadsheet saves it: `7.0`, or with spaces in it."""
    text = unicodedata.normalize("NFKC", as_text(value, place)).strip()
    return number[1].replace(" ", "") if (number := re.fullmatch(r"([\d ]+)(\.0+)?", text)) else text
