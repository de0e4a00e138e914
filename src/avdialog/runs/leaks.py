"""Leaks: videos that score a model, although it was trained on them or its checkpoint was chosen on them."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from avdialog.config.settings import DatasetSettings, Split
from avdialog.data.features import Features
from avdialog.errors import UserError, some_of
from avdialog.files.videos import among_videos, video_key
from avdialog.runs.run import Run, Videos
from avdialog.runs.run_records import read_checkpoint_record
from avdialog.tasks import TASKS, get_task
from avdialog.tasks.task import Task, asked_dialogs, names_a_video

log = logging.getLogger(__name__)

ALLOW = "If that is meant, set dataset.allow_overlap=true, and the signature will say so."


def identify(videos: Iterable[str], features: Features) -> Videos:
    """The videos by their keys, each with its file's fingerprint, by which a renamed copy is known."""
    named = list(filter(names_a_video, dict.fromkeys(videos)))
    fingerprints = features.video_ids(named)
    return {video_key(video): fingerprints.get(video) for video in named}


def overlap(videos: Videos, others: Videos) -> list[str]:
    """Those of the videos that have the content of one of the others, or where that is not known, its name."""
    contents = among_videos(filter(None, videos.values()), filter(None, others.values()))
    shared = []
    for key, content in videos.items():
        goes_by_name = key in others and None in (content, others[key])
        if content in contents or goes_by_name:
            shared.append(key or "0")  # a key has no leading zeros
    return shared


def is_same_file(task: Task, other: Task) -> bool:
    """Whether two splits are read from one file whole, which no sharing of videos by design excuses."""
    return task.file_split != other.file_split and _is_read_from(task, other.source)


def was_picked(run: Run, checkpoint: str) -> bool:
    """Whether the run's validation has decided which weights the checkpoint holds."""
    mean_of = read_checkpoint_record(run.path(checkpoint)).mean_of
    return "best" in (checkpoint, *mean_of) or bool(run.settings.train.patience)


def chosen_on(run: Run, checkpoint: str) -> Videos:
    """The videos by which a checkpoint was picked: in this run, or in those that it started from."""
    own, inherited = run.validation_videos() or (_unrecorded(run, "val"), {})
    return inherited | own if was_picked(run, checkpoint) else inherited


def trained_on(run: Run) -> Videos:
    recorded = run.training_videos()
    return _unrecorded(run, "train") if recorded is None else recorded


def _unrecorded(run: Run, split: Split) -> Videos:
    """For a run that has no record of a split's videos: those in its file, if that is still there."""
    dataset = run.settings.dataset
    can_be_read = dataset.reader in TASKS and not dataset.transform  # with no code of the run's
    if can_be_read and not run.is_export and not run.record.imported_from:
        task = get_task(dataset, split)
        most = dataset.max_examples if split == "train" else dataset.max_val_examples
        with suppress(UserError):
            dialogs = asked_dialogs(task.dialogs(), task)[:most]
            return {video_key(dialog.video): None for dialog in dialogs if names_a_video(dialog.video)}
    if dataset.source(split):
        log.info("%s does not record its %s videos, so an overlap with them would go unnoticed.", run.folder, split)
    return {}


def leak_caveats(run: Run, checkpoint: str, task: Task, videos: Videos) -> list[str]:
    """Refuse to score a run on what it has seen. Where the user allows that, give the signature's caveats."""
    learned = trained_on(run)
    leaks = training_leaks(run, task, videos)
    chosen = _selection_leaks(run, checkpoint, task, overlap(videos, chosen_on(run, checkpoint)))
    if task.split == "test":  # validation is there to choose, so its scores are only marked
        leaks |= chosen
    if leaks and not task.settings.allow_overlap and task.split != "train":
        raise UserError(" ".join([*leaks.values(), ALLOW]))
    for problem in leaks.values():
        log.warning("%s", problem)

    caveats = list(leaks | chosen)
    namesakes = videos.keys() & learned.keys()
    if namesakes and not leaks and not task.shares_videos:  # other files, which may be the same videos encoded anew
        caveats.append(f"named-as-training-videos:{len(namesakes)}")
    return caveats


def training_leaks(run: Run, task: Task, videos: Videos) -> dict[str, str]:
    """What of the split the run was trained on, in words, by its caveat."""
    seen = overlap(videos, trained_on(run))
    if seen and not task.shares_videos:
        problem = f"{run.folder} was trained on {len(seen)} of these videos: {some_of(seen)}."
        return {f"trained-on-videos:{len(seen)}": problem}
    if task.file_split != "train" and _is_read_from(task, run.settings.dataset.train):
        return {"trained-on-this-file": f"{run.folder} was trained on {task.source}."}
    return {}


def _selection_leaks(run: Run, checkpoint: str, task: Task, chosen: list[str]) -> dict[str, str]:
    """What of the split has chosen the checkpoint, in words, by its caveat."""
    problem = f"The checkpoint {checkpoint} of {run.folder} was chosen on"
    advice = "Score that with --split val, or take a checkpoint that nothing chose, as --checkpoint last."
    if chosen and not task.shares_videos:
        problem += f" {len(chosen)} of these videos: {some_of(chosen)}. {advice}"
        return {f"chosen-on-videos:{len(chosen)}": problem}
    # Every export's checkpoint is named `best`, so only its record of videos tells.
    validated = None if run.is_export else run.settings.dataset.source("val")
    if _is_read_from(task, validated) and was_picked(run, checkpoint):
        return {"chosen-on-this-file": f"{problem} {task.source}. {advice}"}
    return {}


def _is_read_from(task: Task, file: Path | None) -> bool:
    return bool(task.source and file and task.source.is_file() and task.source.resolve() == file.resolve())


def check_held_out(run: Run, videos: list[str], dataset: DatasetSettings) -> None:
    """Refuse to score videos as held out if the run may have been trained on them."""
    trained_with = run.settings.dataset
    recorded = run.training_videos()
    unrecorded = recorded is None or not all(map(names_a_video, videos))
    same_file = dataset.train and trained_with.train and dataset.train.resolve() == trained_with.train.resolve()
    other_share = dataset.holdout != trained_with.holdout and same_file
    may_have_seen = unrecorded and other_share and not run.record.imported_from
    if may_have_seen or any(video_key(video) in (recorded or {}) for video in videos):
        raise UserError(
            f"{run.folder} was trained on videos that dataset.holdout = {dataset.holdout:g} holds out of "
            f"{dataset.train}. It was trained with dataset.holdout = {trained_with.holdout:g} on {trained_with.train}."
        )
