"""The benchmarks, by the names that `dataset.reader` takes. A new one is a file here and a line in `TASKS`."""

from typing import Any

from avdialog.config.plugins import plugin
from avdialog.config.settings import DatasetSettings, Split
from avdialog.files.tables import is_table
from avdialog.tasks.avsd import AvsdTask, DialogTask
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import NextQaChoiceTask, NextQaTask
from avdialog.tasks.simmc import SimmcTask
from avdialog.tasks.streaming import OmniMmiTask, PhoStreamTask, StreamingBenchTask
from avdialog.tasks.table import TableTask
from avdialog.tasks.task import Task

TASKS: dict[str, Any] = {
    "avsd": AvsdTask,
    "nextqa": NextQaTask,
    "nextqa_choice": NextQaChoiceTask,
    "music_avqa": MusicAvqaTask,
    "simmc": SimmcTask,
    "streaming_bench": StreamingBenchTask,
    "omni_mmi": OmniMmiTask,
    "pho_stream": PhoStreamTask,
    "table": TableTask,
    "turn_pickles": "avdialog.published.turn_pickles.TurnPicklesTask",  # by its path, as it needs torch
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
