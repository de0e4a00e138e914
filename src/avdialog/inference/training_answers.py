"""The training split's answers, for the majority baseline and for the ways of decoding that need them."""

import logging
from collections.abc import Sequence

from avdialog.config.settings import DatasetSettings, Settings
from avdialog.tasks import get_task
from avdialog.tasks.base import Task
from avdialog.tasks.splits import asked_dialogs

log = logging.getLogger(__name__)


def training_split(dataset: DatasetSettings, original: DatasetSettings) -> Task | None:
    """The dataset's training split, or None if it has none.

    To test on another benchmark, users name its reader and its test file. The training file is then still the
    `original` one, which that reader cannot read.
    """
    read_otherwise = (dataset.reader, dataset.columns) != (original.reader, original.columns)
    if dataset.train is None or (dataset.train == original.train and read_otherwise):
        return None
    return get_task(dataset, "train")


def answers_to_decode_with(
    settings: Settings, original: DatasetSettings, recorded: Sequence[str] = ()
) -> Sequence[str]:
    """The training answers, if the way of decoding needs them: those that a run recorded, or else `dataset.train`'s."""
    if not settings.decode.needs_training_answers:
        return ()
    if recorded:
        return recorded
    task = training_split(settings.dataset, original)
    if task is None:
        return ()
    log.info("decode.method = %s takes the training answers from %s.", settings.decode.method, task.source)
    return [dialog.last.answer or "" for dialog in asked_dialogs(task.dialogs(), task)]
