"""Benchmarks of single questions, each with an id and one right answer: their task, scorer and majority baseline."""

import re
import unicodedata
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from avdialog.dialog.answer import Answer
from avdialog.dialog.choices import count_unparsed
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.formats import fingerprint
from avdialog.files.text import as_text
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, mean_of
from avdialog.tasks.base import Task
from avdialog.tasks.question_types import one_spelling, type_key
from avdialog.tasks.scorer import EXACT, References, Scorer

ANY_KIND = ""  # among the majority baseline's answers, the key of that for all questions


class Reference(NamedTuple):
    """A question with its right answer."""

    id: str
    video: str
    question: str
    answer: str | None  # None where it is undisclosed
    kind: str = ""  # scores are given for each kind
    options: tuple[str, ...] = ()  # for multiple choice; the answer is one of them
    template: str = ""  # the majority baseline has one answer for each template, or else for each kind
    turn: int | None = None  # counted from 1, where questions come in dialogs
    option: int | None = None  # the right option's number, for a benchmark that scores numbers and not texts
    history: tuple[tuple[str, str], ...] = ()  # the earlier questions with their answers, for a judge


class QuestionTask(Task):
    """A benchmark of single questions. A subclass reads its file; by default, answers are `{id: text}`."""

    benchmark: ClassVar[str] = "own"  # begins the signature
    metrics: tuple[str, ...] = ("Accuracy", "Exact")  # the first is the mean of `value`
    allows_partial: ClassVar[bool] = False  # whether the official script scores a file that leaves questions out
    has_majority_baseline = True

    @classmethod
    @abstractmethod
    def read_references(cls, path: Path) -> Iterable[Reference]:
        """Every question of a split's file."""

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        """One answer's score."""
        return float(answer.strip().lower() == (reference.answer or "").strip().lower())

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> Mapping[str, str | Answer]:
        """Each answer, or its text, by its question's id, from what `format_answers` writes."""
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
        path = self.source or Path()
        return by_id(self.read_references(path), path)

    def read(self, source: Path) -> Iterable[Dialog]:
        for reference in self.by_id.values():
            yield Dialog(reference.video, (Turn(reference.question, reference.answer, reference.id),))

    def options(self, dialog: Dialog) -> tuple[str, ...]:
        return self.by_id[dialog.turns[-1].id].options

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        return {dialog.turns[-1].id: answer.text for dialog, answer in zip(dialogs, answers, strict=True)}

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        return majority_answers(self.by_id[dialog.turns[-1].id] for dialog in dialogs)

    def scorer(self, dialogs: Sequence[Dialog]) -> "QuestionScorer":
        scorer = self.open_scorer(References(file=self.references or self.source, reader=self.settings.reader))
        scorer.references.partial = not self.references and len(dialogs) < len(scorer.questions)
        return scorer

    @classmethod
    def open_scorer(cls, references: References) -> "QuestionScorer":
        references.own_task = not cls.__module__.startswith("avdialog.")
        return QuestionScorer(cls, references, cls.read_references(references.path), references.path)


def by_id(references: Iterable[Reference], path: Path) -> dict[str, Reference]:
    """A file's questions by their ids, checked."""
    found: dict[str, Reference] = {}
    for reference in references:
        reference = reference._replace(id=str(reference.id), video=str(reference.video))
        if reference.id in found:
            raise UserError(f"{path} has two questions with the id {reference.id}.")
        if reference.options and reference.answer not in (None, *reference.options):
            raise UserError(f"{path}, question {reference.id}: the answer is none of its options.")
        found[reference.id] = reference
    if not found:
        raise UserError(f"{path} holds no questions.")
    if len({bool(reference.options) for reference in found.values()}) > 1:
        raise UserError(f"{path} mixes open questions with multiple choice. Give each kind a file of its own.")
    kinds = one_spelling(reference.kind for reference in found.values())
    return {each.id: each._replace(kind=kind) for each, kind in zip(found.values(), kinds, strict=True)}


def majority_answers(references: Iterable[Reference]) -> dict[str, Any]:
    """The commonest answer for each template and over all. Of multiple choice, it is an option's number."""
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for reference in references:
        answer = right_option(reference) if reference.options else reference.answer
        for key in {reference.template or reference.kind, ANY_KIND}:
            counts[key][answer] += 1
    return {key: counts[key].most_common(1)[0][0] for key in sorted(counts)}


def right_option(reference: Reference) -> int:
    return reference.options.index(reference.answer) if reference.option is None else reference.option


class QuestionScorer(Scorer):
    """A split's file as references. The majority baseline counts its answers, unless given the training split's."""

    def __init__(
        self, task: type[QuestionTask], references: References, questions: Iterable[Reference], path: Path
    ) -> None:
        """`path` names the file of the questions in messages."""
        self.task = task
        self.references = references
        self.path = path
        self.questions = {key: each for key, each in by_id(questions, self.path).items() if each.answer is not None}
        if not self.questions:
            raise UserError(f"{self.path} has no answers to score against. Is it a test file?")

    def match(self, answers: Any, path: Path) -> Scored:
        given = self.task.read_answers(answers, path, self.questions)
        unknown = given.keys() - self.questions.keys()
        missing = self.questions.keys() - given.keys()
        may_be_partial = self.task.allows_partial or self.references.partial
        if unknown or not given or (missing and not may_be_partial):
            raise UserError(
                f"{path} does not match {self.path}: {len(missing)} questions have no answer, and {len(unknown)} "
                f"answers are for unknown questions ({some_of(sorted(unknown or missing), 3)})."
            )

        asked = [question for question in self.questions.values() if question.id in given]
        items = [_item(question, given[question.id]) for question in asked]
        references = fingerprint(sorted((question.id, [_signed_answer(question)]) for question in asked), 8)
        scored = Scored(self.task.benchmark, items, {}, f"1:{references}", main_metric=self.task.metrics[0])
        _note_replies(scored, asked, [_as_answer(given[question.id]) for question in asked])
        if missing:
            scored.caveats.append(f"partial:{len(asked)}-of-{len(self.questions)}:not-comparable-with-papers")
        return scored

    def metrics(self, meteor: bool) -> list[Metric]:
        return [Metric(self._main_metric), EXACT]

    def add_extras(self, scored: Scored) -> None:
        asked = [self.questions[item.key] for item in scored.items]
        if len(asked) == len(self.questions):
            scored.published = self.task.published(scored, self.path)
        scored.extras["by_type"] = scored.by_type(self.task.groups)

        majority = self.references.commonest or majority_answers(asked)
        in_any_spelling = {type_key(kind): answer for kind, answer in majority.items()} | majority
        guesses = [_item(question, _majority_answer(question, in_any_spelling)) for question in asked]
        if "choices:circular" in scored.caveats:  # one letter is never right in all rotations
            guesses = [_item(question, Answer("")) for question in asked]
        scored.majority = self._main_metric(guesses)[scored.main_metric]
        scored.majority_from = "training" if self.references.commonest else "references"
        self.task.annotate(scored)

    def _main_metric(self, items: Sequence[Item]) -> dict[str, Statistic]:
        return {self.task.metrics[0]: mean_of([self._value(item) for item in items])}

    def _value(self, item: Item) -> float:
        question = self.questions[item.key]
        if question.option is not None:
            return float(item.option == question.option)
        return self.task.value(question, item.answer)


def _as_answer(given: str | Answer) -> Answer:
    return Answer(given) if isinstance(given, str) else given


def _note_replies(scored: Scored, questions: Sequence[Reference], answers: Sequence[Answer]) -> None:
    """Count the replies that choose no option, and say if there is one for each rotation."""
    if any(answer.replies for answer in answers):
        scored.extras["replies"] = count_unparsed(answers, [question.options for question in questions])
    circular = sum(len(answer.replies or ()) > 1 for answer in answers)
    if 0 < circular < len(answers):
        raise UserError(
            f"{circular} of {len(answers)} questions have a reply for each rotation. Either all must, or none."
        )
    if circular:
        scored.caveats.append("choices:circular")


def _item(question: Reference, given: str | Answer) -> Item:
    answer = _as_answer(given)
    references = [question.answer or ""]
    text = answer.text or " | ".join(answer.replies or ())  # replies that choose nothing are shown as they are
    item = Item(question.video, question.id, question.question, text, references, question.kind, question.turn)
    return item._replace(
        option=answer.option, history=question.history, options=question.options, replies=tuple(answer.replies or ())
    )


def _signed_answer(question: Reference) -> str:
    """The right answer as the references' fingerprint has it: with a space for each earlier option of the same text."""
    answer = question.answer or ""
    earlier_options = question.options[: question.option or 0]
    return answer + " " * earlier_options.count(answer)


def _majority_answer(question: Reference, majority: dict[str, Any]) -> Answer:
    kind = question.template or question.kind
    answer = majority.get(kind, majority.get(type_key(kind), majority[ANY_KIND]))
    if isinstance(answer, str):
        return Answer(answer)
    if answer < len(question.options):
        return Answer(question.options[answer], option=answer)
    return Answer("")


def read_replies(value: Any, options: Sequence[str], place: str) -> list[str]:
    """One reply to a question with options, or a list with one for each of their rotations."""
    replies = value if isinstance(value, list) else [value]
    if len(replies) not in (1, len(options)):
        raise UserError(f"{place} has {len(replies)} replies. Give one, or one for each of {len(options)} rotations.")
    return [as_text(reply, place) for reply in replies]


def entries(content: Any, place: str, *keys: str, name: str = "entry") -> Iterable[tuple[str, dict[str, Any]]]:
    """Each object of a JSON list with its place for messages, after checking that it has the keys."""
    if not isinstance(content, list):
        raise UserError(f"{place} must be a list, not {type(content).__name__}.")
    for number, entry in enumerate(content, 1):
        here = f"{place}, {name} {number}"
        if not isinstance(entry, dict):
            raise UserError(f"{here} must be an object, not {type(entry).__name__}.")
        lacking = [key for key in keys if entry.get(key) in (None, "")]
        if lacking:
            raise UserError(f"{here} has no {' and no '.join(lacking)}.")
        yield here, entry


def as_id(value: Any, place: str) -> str:
    """An id or an option's number, also as a data frame or a spreadsheet saves it: `7.0`, or with spaces in it."""
    text = unicodedata.normalize("NFKC", as_text(value, place)).strip()
    number = re.fullmatch(r"([\d ]+)(\.0+)?", text)
    return number[1].replace(" ", "") if number else text
