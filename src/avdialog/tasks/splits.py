"""Which turns of a split are asked, and which videos are held out of training."""

import hashlib
import logging
from collections.abc import Iterator, Set

from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.tasks.avsd_format import UNDISCLOSED
from avdialog.tasks.base import Task

log = logging.getLogger(__name__)


def asked_turns(dialogs: list[Dialog], task: Task, excluded: Set[str] = frozenset()) -> Iterator[tuple[int, int]]:
    """The split's questions, as indices of a dialog and of its turn. `excluded` videos are not trained on."""
    split = task.split
    held_out = set() if split == "test" else held_out_videos(dialogs, task.settings.holdout)
    blank = 0
    for index, dialog in enumerate(dialogs):
        # The videos of its history count too, as a model would read those answers.
        keys = [video_key(turn.video or dialog.video) for turn in dialog.turns]
        if split == "train" and any(key in held_out or key in excluded for key in keys):
            continue
        if split == "val" and held_out and keys[-1] not in held_out:
            continue
        for turn in range(dialog.first_asked, len(dialog.turns)):
            question, answer, *_ = dialog.turns[turn]
            if split != "test" and answer is None:
                raise UserError(
                    f"{task.source}: the answer of video {dialog.video}, turn {turn + 1}, is absent or {UNDISCLOSED}. "
                    "Never train or validate on a test file."
                )
            is_last = turn == len(dialog.turns) - 1
            if (question and answer) or (split == "test" and (question or is_last)):
                yield index, turn
            else:
                blank += 1
    if blank:
        log.info("%s: %d turns with a blank question or answer serve as history only.", task.source, blank)


def asked_dialogs(dialogs: list[Dialog], task: Task) -> list[Dialog]:
    """For each question of the split, its dialog up to it."""
    return [dialogs[index].until(turn) for index, turn in asked_turns(dialogs, task)]


def held_out_videos(dialogs: list[Dialog], holdout: float) -> set[str]:
    """The keys of the videos whose names hash lowest, so that neither the seed nor the file's order matters."""
    if not holdout:
        return set()
    names = {video_key(name): name for name in sorted({dialog.video for dialog in dialogs})}
    videos = sorted(names, key=lambda key: hashlib.sha256(names[key].encode()).digest())
    wanted = holdout * len(videos) if holdout < 1 else holdout
    count = max(1, round(wanted))
    if count >= len(videos):
        raise UserError(f"dataset.holdout = {holdout:g} leaves none of the {len(videos)} videos to train on.")
    return set(videos[:count])
