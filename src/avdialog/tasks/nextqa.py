"""NExT-QA (Xiao et al., CVPR 2021): its multiple choice, and its open-ended questions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.tables import read_table
from avdialog.files.text import as_text, read_json
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic, mean_of
from avdialog.scoring.wups import Wups
from avdialog.tasks.pairing import EXACT, References, Scorer, answer_to, as_reply, item_of
from avdialog.tasks.questions import QuestionTask, Reference, as_id, read_replies
from avdialog.tasks.task import Task

# Multiple choice: a table with five options for each question.

OPTIONS = ["a0", "a1", "a2", "a3", "a4"]
PUBLISHED_ON_CHOICES = {"1:9fb9c7eb": {"HGA (2021)": {"Accuracy": 0.4974}}}  # by the references: the validation split's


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
        return PUBLISHED_ON_CHOICES.get(scored.references, {})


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


# Open-ended questions: a table with one on each row, scored by WUPS.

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
        return _read_table(source)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        by_video: dict[str, dict[str, str]] = {}
        for dialog, answer in zip(_with_unique_ids(dialogs), answers, strict=True):
            by_video.setdefault(dialog.video, {})[dialog.last.id] = answer.text
        return by_video

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        extra = self.settings.extra_references if self.split == "test" else None
        scorer = NextQaScorer(References(file=self.references or self.source, reader="nextqa", extra_references=extra))
        scorer.references.partial = not self.references and len(dialogs) < len(scorer.questions)
        return scorer

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        return NextQaScorer(references)


def _read_table(path: Path, *required: str) -> Iterator[Dialog]:
    """The table's questions. In a multiple-choice file, the answer becomes the text of the right option."""
    rows = read_table(path, ["video", "question", "answer", "qid", *required], ["type", *OPTIONS])
    for number, row in enumerate(rows, 1):
        place = f"{path}, question {number}"
        if not row["video"] or not row["qid"]:
            raise UserError(f"{place} has no video or no qid.")
        answer = row["answer"]
        if OPTIONS[0] in row and answer.isdecimal():
            if f"a{answer}" not in row:
                raise UserError(f"{place}: the answer {answer} is the number of no option.")
            answer = row[f"a{answer}"]
        kind = question_kind(row.get("type", ""))
        turn = Turn(as_text(row["question"], place), as_text(answer, place), row["qid"], kind=kind)
        yield Dialog(row["video"], (turn,))


def _with_unique_ids(dialogs: Iterable[Dialog]) -> Iterator[Dialog]:
    """The questions, with `#2`, `#3` and so on after a qid that comes again, as three do in the training file."""
    seen: Counter[Key] = Counter()
    for dialog in dialogs:
        turn = dialog.last
        seen[dialog.video, turn.id] += 1
        count = seen[dialog.video, turn.id]
        yield dialog if count == 1 else dialog.with_last(turn._replace(id=f"{turn.id}#{count}"))


class NextQaScorer(Scorer):
    """A split's own answers, and for the test split a second set of references."""

    def __init__(self, references: References) -> None:
        path = references.path
        questions = [item_of(dialog) for dialog in _with_unique_ids(_read_table(path, "type"))]
        if not questions:
            raise UserError(f"{path} holds no questions.")
        extra_path = references.extra_references
        extra = _by_question(read_json(extra_path), extra_path) if extra_path else {}
        self.most = 2 if extra else 1  # references of one question
        extended = [item for item in questions if (item.video, item.key) in extra]
        if extra and not extended:
            raise UserError(f"{extra_path} has none of the questions of {path}. It belongs to the test split.")
        for item in extended:
            item.references.append(extra[item.video, item.key])
        super().__init__(references, questions, path)
        self.wups = Wups()

    def key(self, item: Item) -> str:
        return f"{item.video}/{item.key}"

    def items_of(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
        return super().items_of(list(_with_unique_ids(dialogs)), answers)

    def parse(self, content: Any, path: Path) -> list[Item]:
        return [answer_to(qid, Answer(text), video) for (video, qid), text in _by_question(content, path).items()]

    def describe(self, items: list[Item], given: list[Item], path: Path) -> Scored:
        signed = fingerprint(sorted((item.video, item.key, item.references) for item in items), 8)
        is_test_protocol = self.most == 2 and len(items) == len(self.questions)
        published = PUBLISHED if is_test_protocol else {}
        return Scored("nextqa", items, {}, f"{self.most}:{signed}", main_metric="WUPS", published=published)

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
            found[video, qid] = as_reply(answer, f"{path}: video {video}, question {qid}")
    return found
