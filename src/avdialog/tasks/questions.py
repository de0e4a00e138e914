"""Benchmarks of single questions, each with an id and one right answer: their task, scorer and majority baseline."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.text import as_text
from avdialog.scoring.replies import parse_rotations
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, mean_of
from avdialog.tasks.pairing import (
    EXACT,
    IOU,
    NO_ANSWER,
    References,
    Scorer,
    answer_to,
    as_reply,
    item_of,
    one_spelling,
    type_key,
)
from avdialog.tasks.task import Task

MIXES_KINDS = "mixes open questions with multiple choice. Give each kind a file of its own."
ANY_KIND = ""  # among the majority baseline's answers, the key of that for all questions


class Reference(NamedTuple):
    """A question with its right answer: a dialog of one turn, as a subclass of `QuestionTask` gives and gets it."""

    id: str
    video: str
    question: str
    answer: str | None  # None where it is undisclosed
    kind: str = ""  # scores are given for each kind
    options: tuple[str, ...] = ()  # for multiple choice; the answer is one of them
    template: str = ""  # the majority baseline has one answer for each template, or else for each kind
    turn: int | None = None  # counted from 1, where questions come in dialogs


def _as_dialog(reference: Reference) -> Dialog:
    key, video, question, answer, kind, options, template, number = reference
    turn = Turn(question, answer, str(key), tuple(options), kind=kind, template=template, number=number)
    return Dialog(str(video), (turn,))


def _as_reference(dialog: Dialog) -> Reference:
    turn = dialog.last
    return Reference(
        turn.id, dialog.video, turn.question, turn.answer, turn.kind, turn.options, turn.template, turn.number
    )


class QuestionTask(Task):
    """A benchmark of single questions. A subclass reads its file; by default, answers are `{id: text}`."""

    benchmark: ClassVar[str] = "own"  # begins the signature
    metrics: tuple[str, ...] = ("Accuracy", "Exact")  # the first is the mean of `value`
    allows_partial: ClassVar[bool] = False  # whether the official script scores a file that leaves questions out
    has_majority_baseline = True

    @classmethod
    def read_references(cls, path: Path) -> Iterable[Reference]:
        """Every question of a split's file."""
        raise UserError(f"{cls.__name__} must define read_references.")

    @classmethod
    def read_questions(cls, path: Path) -> Iterable[Dialog]:
        """The same as dialogs. A benchmark that says more than a `Reference` holds defines this instead."""
        return map(_as_dialog, cls.read_references(path))

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        """One answer's score."""
        return float(answer.strip().lower() == (reference.answer or "").strip().lower())

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> Mapping[str, str | Answer]:
        """Each answer, or its text, by its question's id, from what `format_answers` writes."""
        if not isinstance(content, dict):
            raise UserError(f"{path}: expected answers to {cls.benchmark} as {{question id: answer}}.")
        return {key: as_reply(answer, f"{path}: the answer to question {key}") for key, answer in content.items()}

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

    def read(self, source: Path) -> Iterable[Dialog]:
        return checked_questions(self.read_questions(source), source)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        return {dialog.last.id: answer.text for dialog, answer in zip(dialogs, answers, strict=True)}

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        return majority_answers(dialogs)

    def scorer(self, dialogs: Sequence[Dialog]) -> "QuestionScorer":
        scorer = self.open_scorer(References(file=self.references or self.source, reader=self.settings.reader))
        scorer.references.partial = not self.references and len(dialogs) < len(scorer.questions)
        return scorer

    @classmethod
    def open_scorer(cls, references: References) -> "QuestionScorer":
        references.own_task = not cls.__module__.startswith("avdialog.")
        return QuestionScorer(cls, references, cls.read_questions(references.path), references.path)


def checked_questions(dialogs: Iterable[Dialog], path: Path) -> list[Dialog]:
    """A file's questions, if they can be scored by their ids, with one spelling for each type."""
    dialogs = list(dialogs)
    if not dialogs:
        raise UserError(f"{path} holds no questions.")
    if len({bool(dialog.last.options) for dialog in dialogs}) > 1:
        raise UserError(f"{path} {MIXES_KINDS}")
    ids = set()
    for dialog in dialogs:
        turn = dialog.last
        if turn.id in ids:
            raise UserError(f"{path} has two questions with the id {turn.id}.")
        if turn.options and turn.answer not in (None, *turn.options):
            raise UserError(f"{path}, question {turn.id}: the answer is none of its options.")
        ids.add(turn.id)
    kinds = one_spelling(dialog.last.kind for dialog in dialogs)
    return [each.with_last(each.last._replace(kind=kind)) for each, kind in zip(dialogs, kinds, strict=True)]


def majority_answers(dialogs: Iterable[Dialog]) -> dict[str, Any]:
    """The commonest answer for each template and over all. Of multiple choice, it is an option's number."""
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for dialog in dialogs:
        turn = dialog.last
        answer = right_option(turn) if turn.options else turn.answer
        for key in {turn.template or turn.kind, ANY_KIND}:
            counts[key][answer] += 1
    return {key: counts[key].most_common(1)[0][0] for key in sorted(counts)}


def right_option(turn: Turn) -> int:
    return turn.options.index(turn.answer) if turn.option is None else turn.option


class QuestionScorer(Scorer):
    """Questions that go by their ids. The majority baseline counts their answers, unless given the training split's."""

    def __init__(self, task: type[QuestionTask], references: References, dialogs: Iterable[Dialog], path: Path) -> None:
        self.task = task
        self.benchmark = task.benchmark
        self.allows_partial = task.allows_partial
        self.dialogs = {each.last.id: each for each in checked_questions(dialogs, path) if each.last.answer is not None}
        if not self.dialogs:
            raise UserError(f"{path} has no answers to score against. Is it a test file?")
        super().__init__(references, [item_of(dialog) for dialog in self.dialogs.values()], path)

    def first_video(self, item: Item) -> str:
        return self.dialogs[item.key].turns[0].video or item.video

    def parse(self, content: Any, path: Path) -> list[Item]:
        references = {key: _as_reference(dialog) for key, dialog in self.dialogs.items()}
        answers = self.task.read_answers(content, path, references)
        return [answer_to(key, Answer(each) if isinstance(each, str) else each) for key, each in answers.items()]

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        signed = sorted((item.key, [_signed_answer(self.dialogs[item.key].last)]) for item in items)
        # Replies that choose nothing are shown as they are.
        items = [item._replace(answer=item.answer or " | ".join(item.replies)) for item in items]
        scored = Scored(self.benchmark, items, {}, f"1:{fingerprint(signed, 8)}", main_metric=self.task.metrics[0])
        scored.extras |= count_replies(items)
        if _is_circular(items):
            scored.choices = "circular"
        if len(items) < len(self.questions):
            scored.caveats.append(f"partial:{len(items)}-of-{len(self.questions)}:not-comparable-with-papers")
        return scored

    def metrics(self, meteor: bool) -> list[Metric]:
        return [Metric(self._main_metric), EXACT, IOU]

    def add_extras(self, scored: Scored) -> None:
        asked = [self.dialogs[item.key] for item in scored.items]
        if len(asked) == len(self.questions):
            scored.published = self.task.published(scored, self.path)
        scored.extras["by_type"] = scored.by_type(self.task.groups)

        majority = self.references.commonest or majority_answers(asked)
        in_any_spelling = {type_key(kind): answer for kind, answer in majority.items()} | majority
        guesses = [_majority_answer(dialog.last, in_any_spelling) for dialog in asked]
        if scored.choices == "circular":  # one letter is never right in all rotations
            guesses = [NO_ANSWER] * len(asked)
        scored.majority = self._main_metric(list(map(item_of, asked, guesses)))[scored.main_metric]
        scored.majority_from = "training" if self.references.commonest else "references"
        self.task.annotate(scored)

    def _main_metric(self, items: Sequence[Item]) -> dict[str, Statistic]:
        return {self.task.metrics[0]: mean_of([self._value(item) for item in items])}

    def _value(self, item: Item) -> float:
        dialog = self.dialogs[item.key]
        if dialog.last.option is not None:
            return float(item.option == dialog.last.option)
        return self.task.value(_as_reference(dialog), item.answer)


def count_replies(items: Sequence[Item]) -> dict[str, dict[str, float]]:
    """For `Scored.extras`: how many replies to lettered options there are, if any, and how many choose nothing."""
    chosen = [option for item in items for option in parse_rotations(item.replies, item.options)]
    return {"replies": {"total": len(chosen), "unparsed": chosen.count(None)}} if chosen else {}


def _is_circular(items: Sequence[Item]) -> bool:
    circular = sum(len(item.replies) > 1 for item in items)
    if 0 < circular < len(items):
        raise UserError(
            f"{circular} of {len(items)} questions have a reply for each rotation. Either all must, or none."
        )
    return circular > 0


def _signed_answer(turn: Turn) -> str:
    """The right answer as the references' fingerprint has it: with a space for each earlier option of the same text."""
    answer = turn.answer or ""
    earlier_options = turn.options[: turn.option or 0]
    return answer + " " * earlier_options.count(answer)


def _majority_answer(turn: Turn, majority: dict[str, Any]) -> Answer:
    kind = turn.template or turn.kind
    answer = majority.get(kind, majority.get(type_key(kind), majority[ANY_KIND]))
    if isinstance(answer, str):
        return Answer(answer)
    if answer < len(turn.options):
        return Answer(turn.options[answer], option=answer)
    return NO_ANSWER


def read_replies(value: Any, options: Sequence[str], place: str) -> tuple[str, ...]:
    """One reply to a question with options, or a list with one for each of their rotations."""
    replies = value if isinstance(value, list) else [value]
    if len(replies) not in (1, len(options)):
        raise UserError(f"{place} has {len(replies)} replies. Give one, or one for each of {len(options)} rotations.")
    return tuple(as_reply(reply, place) for reply in replies)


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
