"""The benchmarks, by the names that `dataset.reader` takes. A new one is a file here and a line in `TASKS`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.config.plugins import plugin
from avdialog.config.settings import DatasetSettings, Split
from avdialog.errors import UserError
from avdialog.files.columns import find_column
from avdialog.files.tables import is_table, read_table, suffixes
from avdialog.files.text import read_json
from avdialog.scoring.scored import Metric, Scored
from avdialog.tasks.avsd import AvsdTask, DialogTask
from avdialog.tasks.base import Task
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import NextQaTask
from avdialog.tasks.nextqa_choice import OPTIONS, NextQaChoiceTask
from avdialog.tasks.questions import QuestionScorer, QuestionTask, majority_answers
from avdialog.tasks.scorer import References, Scorer
from avdialog.tasks.simmc import SimmcTask
from avdialog.tasks.table import TableTask
from avdialog.tasks.table_scorers import REPLY_KEYS
from avdialog.tasks.table_source import ANSWER_COLUMNS, MESSAGE_COLUMNS

TASKS: dict[str, Any] = {
    "avsd": AvsdTask,
    "nextqa": NextQaTask,
    "nextqa_choice": NextQaChoiceTask,
    "music_avqa": MusicAvqaTask,
    "simmc": SimmcTask,
    "table": TableTask,
    "turn_pickles": "avdialog.compat.turn_pickles.TurnPicklesTask",  # by its path, as it needs torch
}


def reader_of(settings: DatasetSettings, split: Split) -> str:
    """The reader of a split. The default one passes a CSV file or a spreadsheet on to `table`."""
    source = settings.source(split)
    if settings.reader == "avsd" and source and is_table(source):
        return "table"
    return settings.reader


def get_task(settings: DatasetSettings, split: Split) -> Task:
    """The task that `dataset.reader` names, for one split. A reader function's dialogs are scored as AVSD's."""
    found = plugin("dataset.reader", reader_of(settings, split), TASKS)
    if isinstance(found, type) and issubclass(found, Task):
        return found(settings, split)
    return DialogTask(settings, split, found)


def corrupt_videos(settings: DatasetSettings) -> tuple[str, ...]:
    """Those that cannot be read in a built-in benchmark's official download. No code of the user's is imported."""
    return getattr(TASKS.get(settings.reader), "corrupt_videos", ())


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
