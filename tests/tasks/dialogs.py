"""Reading a split's dialogs, to compare them with those that a test spells out."""

from dataclasses import replace

from avdialog import load_settings
from avdialog.tasks import get_task


def without_rows(task):
    """The task's dialogs, whose turns do not say which row of a table they came from."""
    return [replace(each, turns=tuple(turn._replace(row=None) for turn in each.turns)) for each in task.dialogs()]


def dialogs_of(source, *overrides, split="train"):
    return without_rows(get_task(load_settings("mixer", [*overrides, f"dataset.{split}={source}"]).dataset, split))
