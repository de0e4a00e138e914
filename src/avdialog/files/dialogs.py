"""The organisers' JSON layout, which dialogs, answers and some references share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError
from avdialog.files.text import as_text

UNDISCLOSED = "__UNDISCLOSED__"


class Entry(NamedTuple):
    place: str
    video: str
    fields: dict[str, Any]
    turns: list[dict[str, Any]]


def dialog_entries(content: Any, path: Path) -> Iterator[Entry]:
    """The dialogs of `{"dialogs": […]}`, of a bare list, or of a file with one on each line."""
    if isinstance(content, dict):
        content = [content] if "dialog" in content else content.get("dialogs")
    if not isinstance(content, list):
        raise UserError(f'{path}: expected {{"dialogs": [{{"image_id": …, "dialog": […]}}]}}, or a list of dialogs.')
    if not content:
        raise UserError(f"{path} holds no dialogs.")
    for number, fields in enumerate(content, 1):
        place = f"{path}, dialog {number}"
        if not isinstance(fields, dict):
            raise UserError(f"{place} must be an object, not {type(fields).__name__}.")
        video = as_text(fields.get("image_id"), f"{place}: image_id").strip()
        if not video:
            raise UserError(f"{place} has no image_id.")
        place += f" ({video})"
        turns = fields.get("dialog")
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise UserError(f'{place}: "dialog" must be a list of one or more turns, each an object.')
        yield Entry(place, video, fields, turns)


def video_key(video: str) -> str:
    """What names are matched by: an id such as 00607 loses its zeros when it is saved as a number."""
    return video.lstrip("0") if video.isdigit() else video
