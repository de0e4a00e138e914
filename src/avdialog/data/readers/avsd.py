"""The AVSD dialog files of DSTC7, 8 and 10."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.data.dialog import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.dialogs import UNDISCLOSED, dialog_entries
from avdialog.files.text import as_text, read_json

log = logging.getLogger(__name__)

WHERE_TO_GET = (
    "The dialogs, the I3D and VGGish features and the references are linked from these GitHub repositories: "
    "hudaAlamri/DSTC7-Audio-Visual-Scene-Aware-Dialog-AVSD-Challenge, dialogtekgeek/DSTC8-AVSD_official and "
    "dialogtekgeek/AVSD-DSTC10_Official. Put dialogs in data/raw/ and features in data/features/ (see docs/data.md). "
    "To try avdialog with no data, run `avdialog demo`."
)


def read(source: Path, split: Split, settings: DatasetSettings) -> Iterator[Dialog]:
    if not source.exists():
        instead = "Name others with dataset.val, or hold some out with dataset.holdout=0.1. " * (split == "val")
        raise UserError(f"The {split} dialogs {source} do not exist. {instead}{WHERE_TO_GET}")
    blank = 0
    for place, video, fields, entries in dialog_entries(read_json(source), source):
        turns = [_turn(entry, f"{place}, turn {number}") for number, entry in enumerate(entries, 1)]
        spoken = tuple(turn for turn in turns if turn.question or turn.answer != "")
        blank += len(turns) - len(spoken)
        if any(turn.answer is None for turn in spoken[:-1]):
            raise UserError(f"{place}: only the last answer can be {UNDISCLOSED}.")
        if split == "test" and not (spoken and spoken[-1].question):
            raise UserError(f"{place} does not end with a question.")
        caption, summary = (as_text(fields.get(key), f"{place}: {key}").strip() for key in ("caption", "summary"))
        if spoken:
            yield Dialog(video, spoken, caption, summary, first_asked=len(spoken) - 1 if split == "test" else 0)
    if blank:
        log.info("%s: left out %d turns that have neither question nor answer.", source, blank)


def _turn(entry: dict[str, Any], place: str) -> Turn:
    if entry and "question" not in entry:
        raise UserError(f'{place} has no "question"; its keys are {", ".join(entry)}.')
    if isinstance(entry.get("answer"), list):
        raise UserError(f"{place} has a list of answers: this is a file of references, not of dialogs.")
    question, answer = (as_text(entry.get(key), f"{place}: {key}").strip() for key in ("question", "answer"))
    return Turn(question, None if answer == UNDISCLOSED else answer)
