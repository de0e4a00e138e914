"""Scoring answers: pairing them with their references, and then measuring the pairs. Every benchmark goes this way."""

import logging
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.text import as_text
from avdialog.files.videos import video_key
from avdialog.scoring.dialogs import Dialogs, find_dialogs, with_gaps
from avdialog.scoring.overlap import exact_statistic
from avdialog.scoring.replies import final_answer
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.spans import span_statistics
from avdialog.scoring.statistics import Statistic
from avdialog.scoring.unwrapping import abridged, whole_characters

log = logging.getLogger(__name__)

NO_ANSWER = Answer("")


class References(BaseModel):
    """What answers are scored against. An evaluation records this, so that they can be scored again."""

    file: Path | None  # None for a split's own answers, which an evaluation writes as own_references.json
    reader: str | None = None  # the benchmark, as `dataset.reader` names it; None to tell it from the file
    dstc: int | None = None  # the edition whose rules apply, for references of no known edition
    durations: Path | None = None  # a table of the videos' seconds
    extra_references: Path | None = None  # NExT-QA's second test references
    dataset: dict[str, Any] | None = None  # the settings that a table is read with, such as its columns
    partial: bool = False  # whether only some of the file's questions were asked
    commonest: dict[str, Any] | None = None  # the majority baseline's answers, as counted in the training split
    training: Path | None = None  # the file to count those in, if they are not given
    own_task: bool = False  # whether the reader is the user's code

    @property
    def path(self) -> Path:
        assert self.file is not None
        return self.file


def item_of(dialog: Dialog, answer: Answer = NO_ANSWER) -> Item:
    """A dialog's last turn and an answer to it, as metrics take them."""
    turn = dialog.last
    return Item(
        video=dialog.video,
        key=turn.id or ("" if turn.row is None else str(turn.row)),
        question=turn.question,
        answer=_with_plain_spaces(answer.text),
        references=[_with_plain_spaces(text) for text in turn.references],
        kind=turn.kind,
        turn=turn.number,
        spans=(answer.span,) if answer.span else (),
        reference_spans=turn.spans,
        option=answer.option,
        history=tuple((earlier.question, earlier.answer or "") for earlier in dialog.turns[:-1]),
        options=turn.options,
        replies=answer.replies,
    )


def _with_plain_spaces(text: str) -> str:
    """The text as it is read from any file, so that it gets the same score there."""
    return text.replace("\N{NO-BREAK SPACE}", " ")


def as_reply(value: Any, place: str) -> str:
    """A model's reply from a parsed file. No text is refused, since the other replies must still be scored."""
    if isinstance(value, str):
        return _with_plain_spaces(whole_characters(value))
    return as_text(value, place)


def answer_to(key: str, answer: Answer, video: str = "") -> Item:
    """An answer from a file that names its question, and says no more of it."""
    return Item(video, key, "", answer.text, [], option=answer.option, replies=answer.replies)


class Scorer(ABC):
    """A benchmark's questions with their references. It scores a model's answers, or a file in the official format."""

    allows_partial = False  # whether answers may leave questions out, which then do not count
    missing_is_empty = False  # whether such questions count, with an empty answer
    advice = ""  # ends the message about answers that do not match the questions

    def __init__(self, references: References, questions: Sequence[Item], path: Path) -> None:
        """`path` names the file of the questions in messages."""
        self.references = references
        self.path = path
        self.questions = self._by_key(_with_turns(questions), path)

    @abstractmethod
    def parse(self, content: Any, path: Path) -> list[Item]:
        """The answers in the content of a file."""

    @abstractmethod
    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        """The paired items with their signature and caveats. `given` has their answers as those came."""

    @abstractmethod
    def metrics(self, meteor: bool) -> list[Metric]:
        """The benchmark's metrics."""

    @abstractmethod
    def add_extras(self, scored: Scored) -> None:
        """Add what the benchmark reports beside its scores, such as each type of question's."""

    def key(self, item: Item) -> str:
        """What an answer and its question have in common."""
        return item.key

    def first_video(self, item: Item) -> str:
        """The video that the question's dialog begins with."""
        return item.video

    def find_dialogs(self) -> Dialogs:
        """Which of the questions are turns of one dialog."""
        questions = list(self.questions.values())
        return find_dialogs(questions, [video_key(self.first_video(item)) for item in questions])

    def items_of(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
        """A model's answers to the dialogs' last turns, named as a file of answers would name them."""
        return [item_of(dialog, answer) for dialog, answer in zip(dialogs, answers, strict=True)]

    def own_references(self) -> Any:
        """The content of a file of references, if the questions come from none."""
        return None

    def score(self, content: Any, path: Path, meteor: bool = True, own_metrics: Sequence[Metric] = ()) -> Scored:
        """The scores of the answers in a file's content."""
        return self.measure(self.pair(self.parse(content, path), path), meteor, own_metrics)

    def pair(self, answers: Sequence[Item], path: Path) -> Scored:
        """Each question with its answer, in the order of the questions. Nothing is measured yet."""
        given = self._by_key(answers, path)
        unknown = [answer for key, answer in given.items() if key not in self.questions]
        missing = [key for key in self.questions if key not in given]
        may_miss = self.allows_partial or self.missing_is_empty or self.references.partial
        if unknown or not given or (missing and not may_miss):
            raise self._mismatch(path, missing, unknown)

        caveats = []
        if missing and self.missing_is_empty and not self.references.partial:
            message = "%s: %d questions have no answer, and score as empty (%s)."
            log.warning(message, path, len(missing), some_of(missing))
            caveats.append(f"missing:{len(missing)}")
            given |= {key: self.questions[key] for key in missing}
        keys = [key for key in self.questions if key in given]
        items = [_answered(self.questions[key], given[key]) for key in keys]
        scored = self.describe(items, [given[key] for key in keys], path)
        scored.items = [_with_final_answer(item) for item in scored.items]
        scored.caveats = caveats + scored.caveats
        scored.dialogs = with_gaps(self.find_dialogs(), [key in given for key in self.questions])
        return scored

    def measure(self, scored: Scored, meteor: bool = True, own_metrics: Sequence[Metric] = ()) -> Scored:
        for metric in self.metrics(meteor):
            scored.add(metric)
        self.add_extras(scored)
        for metric in own_metrics:
            scored.add(metric)
        return scored

    def why_unknown(self, answer: Item) -> str:
        """What to say of answers like this one, which is to none of the questions."""
        return "answers are for unknown questions"

    def _by_key(self, items: Sequence[Item], path: Path) -> dict[str, Item]:
        keys = [self.key(item) for item in items]
        repeated = [key for key, count in Counter(keys).items() if count > 1]
        if repeated:
            advice = "" if path == self.path else self.advice
            raise UserError(f"{path}: {len(repeated)} questions are repeated ({some_of(repeated)}). {advice}".strip())
        return dict(zip(keys, items, strict=True))

    def _mismatch(self, path: Path, missing: list[str], unknown: list[Item]) -> UserError:
        problems = defaultdict(list)
        for key in missing:
            problems["questions have no answer"].append(key)
        for answer in unknown:
            problems[self.why_unknown(answer)].append(self.key(answer))
        found = ", and ".join(f"{len(keys)} {what} ({some_of(keys, 3)})" for what, keys in problems.items())
        return UserError(f"{path} does not match {self.path}: {found}. {self.advice}".strip())


def _with_turns(questions: Sequence[Item]) -> Sequence[Item]:
    """The questions with their turns, if any has a history. One that its benchmark has numbered keeps its number."""
    if not any(item.history for item in questions):
        return questions
    return [item._replace(turn=item.turn or len(item.history) + 1) for item in questions]


def _answered(question: Item, answer: Item) -> Item:
    return question._replace(answer=answer.answer, spans=answer.spans, option=answer.option, replies=answer.replies)


def _with_final_answer(item: Item) -> Item:
    """The item as every metric and judge gets it. If that is not all that the model wrote, `replies` has the whole."""
    answer = abridged(final_answer(item.answer))
    if item.option is not None or answer == item.answer.strip():
        return item
    return item._replace(answer=answer, replies=item.replies or (item.answer,))


def _exact(items: Sequence[Item]) -> dict[str, Statistic]:
    return {"Exact": exact_statistic([item.answer for item in items], [item.references for item in items])}


def _span_scores(items: Sequence[Item]) -> dict[str, Statistic]:
    predicted = [item.spans for item in items]
    gold = [item.reference_spans for item in items]
    return span_statistics(predicted, gold) if any(predicted) and any(gold) else {}


EXACT = Metric(_exact)  # every benchmark has it
IOU = Metric(_span_scores)  # DSTC10's IoU-1 and IoU-2, if both the answers and the references have time spans


# Types of question: one spelling for each of a benchmark's, and a rough guide by keyword where it gives none.

# The first that matches wins.
QUESTION_TYPES = {
    "sound": r"\b(hear|heard|sounds?|audio|noises?|music|say|says|said|talk\w*|speak\w*)\b",
    "count": r"\bhow many\b",
    "colour": r"\bcolou?rs?\b",
    "order and time": r"\b(how long|when|before|after|next|then|first|last|start\w*|begin\w*|end|ends|suddenly)\b",
    "movement": r"\b(move\w*|moving|walk\w*|direction|which way)\b",
    "place": r"\b(where|room)\b",
    "person": r"\b(who|name|how old|(man|male) or|(woman|female) or)\b",
    "object": r"\b(hold\w*|wear\w*|objects?|items?|carry\w*)\b",
    "action": r"\bwhat\b.*\b(do|doing|happen\w*)\b",
    "yes or no": r"^(\w+ , |so |and )?(is|are|was|were|do|does|did|can|could|has|have|any)\b",
}


def question_type(question: str) -> str:
    for kind, words in QUESTION_TYPES.items():
        if re.search(words, question.lower()):
            return kind
    return "other"


def type_key(kind: str) -> str:
    """What all spellings of a type share, whatever their case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", kind).casefold().split())


def one_spelling(kinds: Iterable[str]) -> list[str]:
    """The types, each spelled as it is the first time."""
    first: dict[str, str] = {}
    return [first.setdefault(type_key(kind), kind) for kind in kinds]
