"""Leaks: videos that score a model, although it was trained on them or its checkpoint was chosen on them."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from avdialog.config.settings import DatasetSettings, Split
from avdialog.data.features import Features
from avdialog.errors import UserError, some_of
from avdialog.files.videos import video_key
from avdialog.runs.checkpoints import read_checkpoint_record
from avdialog.runs.run import Run, Videos
from avdialog.tasks import TASKS, get_task
from avdialog.tasks.base import Task, names_a_video
from avdialog.tasks.splits import asked_dialogs

log = logging.getLogger(__name__)

ALLOW = "If that is meant, set dataset.allow_overlap=true, and the signature will say so."


def identify(videos: Iterable[str], features: Features) -> Videos:
    """The videos by their keys, each with its file's fingerprint, by which a renamed copy is known."""
    named = list(filter(names_a_video, dict.fromkeys(videos)))
    fingerprints = features.fingerprints(named)
    return {video_key(video): fingerprints.get(video) for video in named}


def overlap(videos: Videos, others: Videos) -> list[str]:
    """Those of the videos that have the name or the content of one of the others."""
    contents = set(others.values()) - {None}
    shared = [key for key, content in videos.items() if key in others or content in contents]
    return [key or "0" for key in shared]  # a key has no leading zeros


def is_same_file(first: Task, second: Task) -> bool:
    """Whether two splits are read from one file whole. A table may name no videos that would show it."""
    if not (first.source and second.source) or first.file_split == second.file_split:
        return False
    return first.source.is_file() and first.source.resolve() == second.source.resolve()


def chosen_on(run: Run, checkpoint: str) -> Videos:
    """The videos by which a checkpoint was picked: in this run, or in those that it started from."""
    mean_of = read_checkpoint_record(run.path(checkpoint)).get("mean_of", [])
    was_picked = "best" in (checkpoint, *mean_of) or run.settings.train.patience
    own, inherited = run.validation_videos() or (_unrecorded(run, "val"), {})
    return inherited | own if was_picked else inherited


def trained_on(run: Run) -> Videos:
    recorded = run.training_videos()
    return _unrecorded(run, "train") if recorded is None else recorded


def _unrecorded(run: Run, split: Split) -> Videos:
    """For a run that has no record of a split's videos: those in its file, if that is still there."""
    dataset = run.settings.dataset
    can_be_read = dataset.reader in TASKS and not dataset.transform  # with no code of the run's
    if can_be_read and not run.is_export and "imported_from" not in run.description:
        task = get_task(dataset, split)
        most = dataset.max_examples if split == "train" else dataset.max_val_examples
        with suppress(UserError):
            dialogs = asked_dialogs(task.dialogs(), task)[:most]
            return {video_key(dialog.video): None for dialog in dialogs if names_a_video(dialog.video)}
    if dataset.source(split):
        log.info("%s does not record its %s videos, so an overlap with them would go unnoticed.", run.folder, split)
    return {}


def leak_caveats(run: Run, checkpoint: str, task: Task, videos: Videos) -> list[str]:
    """Refuse to score a run on videos that it has seen. Where the user allows that, give the signature's caveats."""
    seen = overlap(videos, trained_on(run))
    chosen = overlap(videos, chosen_on(run, checkpoint)) if task.split == "test" else []
    if task.shares_videos:
        log.info("As this benchmark intends, %s was trained on %d of these videos.", run.folder, len(seen))
        seen = chosen = []

    caveats = []
    problems = []
    if seen:
        caveats.append(f"trained-on-videos:{len(seen)}")
        problems.append(f"{run.folder} was trained on {len(seen)} of these videos: {some_of(seen)}.")
    elif task.split == "test" and _is_training_file(task, run.settings.dataset):
        caveats.append("trained-on-this-file")
        problems.append(f"{run.folder} was trained on {task.source}.")
    if chosen:
        caveats.append(f"chosen-on-videos:{len(chosen)}")
        problems.append(
            f"The checkpoint {checkpoint} of {run.folder} was chosen on {len(chosen)} of these videos: "
            f"{some_of(chosen)}. Score them with --split val, or take one that nothing chose, as --checkpoint last."
        )
    if problems and not task.settings.allow_overlap and task.split != "train":
        raise UserError(" ".join([*problems, ALLOW]))
    for problem in problems:
        log.warning("%s", problem)
    return caveats


def _is_training_file(task: Task, trained_with: DatasetSettings) -> bool:
    return bool(task.source and task.source.is_file() and task.source.resolve() == trained_with.train.resolve())


def check_held_out(run: Run, videos: list[str], dataset: DatasetSettings) -> None:
    """Refuse to score videos as held out if the run may have been trained on them."""
    trained_with = run.settings.dataset
    recorded = run.training_videos()
    unrecorded = recorded is None or not all(map(names_a_video, videos))
    other_share = dataset.holdout != trained_with.holdout and dataset.train.resolve() == trained_with.train.resolve()
    may_have_seen = unrecorded and other_share and "imported_from" not in run.description
    if may_have_seen or any(video_key(video) in (recorded or {}) for video in videos):
        raise UserError(
            f"{run.folder} was trained on videos that dataset.holdout = {dataset.holdout:g} holds out of "
            f"{dataset.train}. It was trained with dataset.holdout = {trained_with.holdout:g} on {trained_with.train}."
        )
