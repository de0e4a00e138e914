"""Scoring answers, whatever the benchmark: a file of them, or a model's to a split."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from avdialog.config.plugins import code_fingerprint, plugin
from avdialog.config.settings import ColumnSettings
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.tables import find_column, is_table, read_table, suffixes
from avdialog.files.text import read_json
from avdialog.files.videos import video_key
from avdialog.lists import OneOrMore, as_list
from avdialog.scoring.scored import Metric, Scored
from avdialog.tasks import TASKS
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import OPTIONS, NextQaTask
from avdialog.tasks.pairing import NO_ANSWER, References, Scorer
from avdialog.tasks.questions import QuestionScorer, QuestionTask, count_replies, majority_answers
from avdialog.tasks.simmc import SimmcTask
from avdialog.tasks.table_columns import ANSWER_COLUMNS, MESSAGE_COLUMNS
from avdialog.tasks.table_nesting import nested_rows
from avdialog.tasks.table_replies import REPLY_KEYS
from avdialog.tasks.task import Task, asked_dialogs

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
    for reader in ("streaming_bench", "omni_mmi", "pho_stream"):
        if TASKS[reader].recognises(content):
            return reader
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
    content = nested_rows(content, ColumnSettings()) or content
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
    metrics: OneOrMore[Metric] = (),
    answer_style: str | None = None,
) -> Scored:
    """The official scores of a file of answers. `dstc` is needed only for references of no known edition."""
    content = read_answers(Path(answers))
    record = References(
        file=references, dstc=dstc, durations=durations or None, extra_references=extra_references or None
    )
    if answer_style:
        record.dataset = {"answer_style": answer_style}
    return open_scorer(record, content).score(content, Path(answers), meteor, as_list(metrics))


# A model's answers to a split.


def scorer_of(task: Task, dialogs: Sequence[Dialog]) -> Scorer | None:
    """The scorer of answers to these dialogs' last turns; None if none has a reference."""
    scorable = [dialog for dialog in dialogs if _has_reference(task, dialog)]
    if not scorable:
        return None
    scorer = task.scorer(scorable)
    if task.limit:
        scorer.references.partial = True
    return scorer


def pair_answers(task: Task, scorer: Scorer, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Scored:
    """Each question that has a reference, with the model's answer. `scorer.measure` then scores them."""
    is_scorable = [_has_reference(task, dialog) for dialog in dialogs]
    dialogs = list(compress(dialogs, is_scorable))
    answers = list(compress(answers, is_scorable))
    path = task.source or Path()
    given = scorer.items_of(dialogs, answers)
    if scorer.references.own_task:  # it may change an answer as it writes or reads it, and scores what it reads
        scored = scorer.pair(scorer.parse(task.format_answers(dialogs, answers), path), path)
        scored.extras |= count_replies(given)
    else:
        scored = scorer.pair(given, path)
    if not all(is_scorable):
        scored.caveats.append(f"without-reference:{is_scorable.count(False)}")
    return scored


def try_scoring(task: Task, scorer: Scorer, dialogs: Sequence[Dialog]) -> Scored:
    """Find out now, not after an hour of answering, whether the references fit and the metrics can run."""
    paired = pair_answers(task, scorer, dialogs, [NO_ANSWER] * len(dialogs))
    for metric in scorer.metrics(meteor=False):
        metric.measure(paired.items[:1])
    return paired


def _has_reference(task: Task, dialog: Dialog) -> bool:
    return bool(task.references or dialog.last.answer)


def questions_fingerprint(task: Task, paired: Scored) -> str:
    """For a `Protocol`: of the split's questions, options, times and spans, in any order and however spaced."""
    questions = []
    for dialog in asked_dialogs(task.untransformed, task):  # how a system rewords a question is its own affair
        wording = "".join(dialog.last.question.casefold().split())
        turn = dialog.last
        times = [str((turn.time, turn.start, turn.end))] if turn.is_timed else []
        questions.append((video_key(dialog.video), wording, turn.options, *times))
    spans = [(video_key(item.video), item.reference_spans) for item in paired.items]
    is_own_task = isinstance(task, QuestionTask) and task.settings.reader not in TASKS
    rules = code_fingerprint(task.settings.reader) if is_own_task else None  # it decides which answers are right
    limit = [task.limit] if task.limit else []
    return fingerprint([sorted(questions), sorted(spans), rules, *limit], 8)
