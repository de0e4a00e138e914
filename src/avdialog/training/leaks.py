"""Refusing, before training, splits that have videos in common."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from avdialog.config.settings import Settings
from avdialog.data.features import Features
from avdialog.errors import UserError, some_of
from avdialog.runs.leaks import ALLOW, identify, is_same_file, overlap
from avdialog.runs.run import Videos
from avdialog.tasks import get_task
from avdialog.tasks.base import Task

log = logging.getLogger(__name__)


class Scoring(NamedTuple):
    """A split that a model will be scored on."""

    task: Task
    videos: Videos


def check_no_leaks(
    settings: Settings, training: list[Task], trained_on: Videos, validation: list[Scoring], chosen_on: Videos
) -> None:
    """No split that scores the run may have its training videos, and no test split those that choose its checkpoint."""
    choosing = get_task(settings.dataset, "val")
    problems = []
    for task, videos in [*validation, *_test_splits(settings)]:
        seen = [] if task.shares_videos else overlap(videos, trained_on)
        chosen = [] if task.shares_videos or task.split != "test" else overlap(videos, chosen_on)
        split = f"the {task.split} split {task.source}"
        if seen:
            problems.append(f"{len(seen)} videos of {split} are also in the training data: {some_of(seen)}.")
        elif any(is_same_file(task, other) for other in training):
            problems.append(f"The run would train on {split}.")
        if chosen:
            problems.append(f"{len(chosen)} videos of {split} would also choose the checkpoint: {some_of(chosen)}.")
        elif task.split == "test" and settings.train.criterion and is_same_file(task, choosing):
            problems.append(f"The checkpoint would be chosen on {split}.")
    if problems and not any(dataset.allow_overlap for dataset in settings.datasets.values()):
        advice = "Give each split videos of its own; dataset.holdout=0.1 validates on a part of the training file."
        sources = [str(task.source) for task in training]
        if settings.train.init_from:
            sources.append(f"all that {settings.train.init_from} was trained on")
        problems.append(f"The training data is {' and '.join(sources)}.")
        raise UserError("\n".join([*problems, f"{advice} {ALLOW}"]))
    for problem in problems:
        log.warning("%s", problem)


def _test_splits(settings: Settings) -> Iterator[Scoring]:
    """Those that can be read now. `evaluate` checks any other when it comes to it."""
    tasks = get_task(settings.dataset, "test").editions()
    tasks += [get_task(dataset, "test") for dataset in settings.mixture.values() if dataset.test]
    for task in tasks:
        if not task.exists():
            continue
        try:
            videos = [dialog.video for dialog in task.dialogs()]
            yield Scoring(task, identify(videos, Features(settings.streams, task.settings, for_test=True)))
        except UserError as error:
            log.info("The test split is not looked over for leaks now: %s", error)
