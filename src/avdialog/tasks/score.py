"""Scoring answers, whatever the benchmark: a file of them, or a model's to a split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avdialog.config.plugins import plugin
from avdialog.config.settings import PluginSettings
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.tables import find_column, is_table, read_table, suffixes
from avdialog.files.text import read_json
from avdialog.scoring.scored import Metric, Scored
from avdialog.tasks import TASKS
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import OPTIONS, NextQaTask
from avdialog.tasks.own_metrics import own_metrics
from avdialog.tasks.pairing import NO_ANSWER, References, Scorer
from avdialog.tasks.questions import QuestionScorer, QuestionTask, count_replies, majority_answers
from avdialog.tasks.simmc import SimmcTask
from avdialog.tasks.table import REPLY_KEYS
from avdialog.tasks.table_source import ANSWER_COLUMNS, MESSAGE_COLUMNS
from avdialog.tasks.task import Task

# A file of answers, against a file of references.


def open_scorer(references: References, answers: Any = None) -> Scorer:
    """The scorer of the benchmark that the references name, or else of the one that their file belongs to."""
    reader = references.reader or _recognise(references, answers)
    task = plugin("--task", reader, TASKS)
    if reader not in TASKS and not (isinstance(task, type) and issubclass(task, QuestionTask)):
        raise UserError(f"--task {reader} must name a subclass of avdialog.QuestionTask.")
    references = references.model_copy(update={"reader": reader})
    if references.training and not references.commonest:
        references.commonest = _count_majority(task, references)
    return task.open_scorer(references)


def _count_majority(task: type[Task], references: References) -> dict[str, Any]:
    """The majority baseline's answers, as counted in the training split that the references name."""
    training = References(file=references.training, reader=references.reader, dataset=references.dataset)
    scorer = task.open_scorer(training) if task.has_majority_baseline else None
    if not isinstance(scorer, QuestionScorer):
        raise UserError(f"--floor-from: the benchmark of {references.file} has no majority baseline.")
    return majority_answers(scorer.dialogs.values())


def _recognise(references: References, answers: Any) -> str:
    """The reader that a bare file of references belongs to. Nothing else guesses at that."""
    path = references.path
    if references.dataset:
        return "table"
    if is_table(path):
        return _recognise_table(references, answers)
    if references.extra_references:
        raise UserError(f"Extra references are for NExT-QA, whose references are a CSV file; {path} is not.")
    if path.is_dir() or ".parquet" in suffixes(path):
        return "table"
    content = read_json(path)
    if SimmcTask.recognises(content):
        return "simmc"
    if MusicAvqaTask.recognises(content):
        return "music_avqa"
    return "table" if _holds_rows(content) else "avsd"


def _recognise_table(references: References, answers: Any) -> str:
    """NExT-QA's tables are told by its layouts of answers, which nest objects."""
    if references.extra_references or NextQaTask.wrote(answers):
        return "nextqa"  # its multiple-choice table also serves as references for free text
    is_nested = isinstance(answers, dict) and all(isinstance(entry, dict) for entry in answers.values())
    if not is_nested:
        return "table"
    first_rows = read_table(references.path, [], ["video", "question", *OPTIONS])[:1]
    has_options = any(OPTIONS[0] in row for row in first_rows)
    return "nextqa_choice" if has_options else "nextqa"


def _holds_rows(content: Any) -> bool:
    """Whether JSON is a table's rows, and not AVSD's dialogs or COCO's captions."""
    first = content[0] if isinstance(content, list) and content else content
    if not isinstance(first, dict) or "dialog" in first:
        return False
    return find_column(list(first), "question", "answer", *MESSAGE_COLUMNS, *ANSWER_COLUMNS) is not None


def read_answers(path: Path) -> Any:
    """The content of a file of answers: JSON, or the rows of a CSV file or a spreadsheet."""
    if is_table(path):
        return read_table(path, [], ["question_id", "answer", *REPLY_KEYS])
    return read_json(path)


def score(
    answers: str | Path,
    references: str | Path,
    *,
    meteor: bool = True,
    dstc: int | None = None,
    durations: str | Path | None = None,
    extra_references: str | Path | None = None,
    metrics: Sequence[Metric] = (),
    answer_style: str | None = None,
) -> Scored:
    """The official scores of a file of answers. `dstc` is needed only for references of no known edition."""
    content = read_answers(Path(answers))
    record = References(
        file=references, dstc=dstc, durations=durations or None, extra_references=extra_references or None
    )
    if answer_style:
        record.dataset = {"answer_style": answer_style}
    return open_scorer(record, content).score(content, Path(answers), meteor, metrics)


# A model's answers to a split.


class SplitScorer:
    """Scores answers to a split's questions: by its references, or else by the answers that its dialogs have."""

    def __init__(self, task: Task, dialogs: Sequence[Dialog], metrics: Mapping[str, PluginSettings] = {}) -> None:
        self.task = task
        self.path = task.source or Path()
        self.own_metrics = own_metrics(metrics, type(task).metrics)
        has_file = task.references is not None
        self.indices = [index for index, dialog in enumerate(dialogs) if has_file or dialog.last.answer]
        self.dialogs = [dialogs[index] for index in self.indices]  # those that have references
        self.scorer = task.scorer(self.dialogs) if self.dialogs else None
        self.references = self.scorer.references if self.scorer else None
        self.unscored = len(dialogs) - len(self.dialogs)

    def score(self, answers: Sequence[Answer], meteor: bool = False) -> Scored:
        """The scores of answers to all of the split's questions."""
        if self.scorer is None:
            raise UserError(f"There are no references for {self.path}. Name them with --references.")
        scored = self._paired(self.scorer, [answers[index] for index in self.indices])
        if self.unscored:
            scored.caveats.append(f"without-reference:{self.unscored}")
        return self.scorer.measure(scored, meteor, self.own_metrics)

    def dry_run(self) -> Scored | None:
        """Find out now, not after an hour of answering, whether the references fit and the metrics can run."""
        if self.scorer is None:
            return None
        paired = self._paired(self.scorer, [NO_ANSWER] * len(self.dialogs))
        for metric in self.scorer.metrics(meteor=False):
            metric.measure(paired.items[:1])
        return paired

    def own_references(self) -> Any:
        """The dialogs' own answers as a file of references, if they are scored against and no file has them."""
        return self.scorer.own_references() if self.scorer else None

    def _paired(self, scorer: Scorer, answers: Sequence[Answer]) -> Scored:
        given = scorer.items_of(self.dialogs, answers)
        if not scorer.references.own_task:
            return scorer.pair(given, self.path)
        # A user's task may change an answer as it writes or reads it, and what it reads is what it scores.
        written = self.task.format_answers(self.dialogs, answers)
        scored = scorer.pair(scorer.parse(written, self.path), self.path)
        scored.extras |= count_replies(given)
        return scored
