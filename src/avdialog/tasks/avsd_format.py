"""AVSD's JSON layouts, which its dialogs, answers and references share, and which tables are answered in too."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.files.videos import video_key, video_name
from avdialog.scoring.spans import MAX_SECONDS, Span
from avdialog.tasks.base import Answer, Dialog

UNDISCLOSED = "__UNDISCLOSED__"

MAX_SPANS = 100
ROW_KEYS = {"question", "messages", "conversations"}


class Entry(NamedTuple):
    """One dialog of a file, and its place for messages."""

    place: str
    video: str
    fields: dict[str, Any]
    turns: list[dict[str, Any]]


def dialog_entries(content: Any, path: Path) -> Iterator[Entry]:
    """The dialogs of `{"dialogs": […]}`, of a bare list, of one on each line, or of AVSD's original layout."""
    if isinstance(content, dict) and content and all(isinstance(e, dict) and "data" in e for e in content.values()):
        content = [
            e | {"image_id": video, "dialog": e["data"], "caption": e.get("script")} for video, e in content.items()
        ]
    if isinstance(content, dict):
        content = content.get("dialogs", [content] if content.keys() & {"dialog", *ROW_KEYS} else None)
    if not isinstance(content, list):
        raise UserError(f'{path}: expected {{"dialogs": [{{"image_id": …, "dialog": […]}}]}}, or a list of dialogs.')
    if not content:
        raise UserError(f"{path} holds no dialogs.")
    for number, fields in enumerate(content, 1):
        place = f"{path}, dialog {number}"
        if not isinstance(fields, dict):
            raise UserError(f"{place} must be an object, not {type(fields).__name__}.")
        if "dialog" not in fields and ROW_KEYS & {key.lower() for key in fields}:
            raise UserError(f"{path} has rows, not dialogs. To read it as a table, set dataset.reader=table.")
        video = as_text(fields.get("image_id"), f"{place}: image_id").strip()
        if not video:
            raise UserError(f"{place} has no image_id.")
        place += f" ({video})"
        turns = fields.get("dialog")
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise UserError(f'{place}: "dialog" must be a list of one or more turns, each an object.')
        yield Entry(place, video, fields, turns)


def format_dialogs(dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> dict[str, Any]:
    """The dialogs with these last answers, in the layout of a submission."""
    entries = []
    seen: Counter[tuple[str, int]] = Counter()
    for dialog, answer in zip(dialogs, answers, strict=True):
        turns: list[dict[str, Any]] = [{"question": turn.question, "answer": turn.answer} for turn in dialog.turns]
        turns[-1]["answer"] = answer.text
        if answer.span:
            turns[-1]["reason"] = [{"timestamp": list(answer.span), "sentence": ""}]
        # Outside DSTC, one video may have several dialogs, which the layout tells apart by name alone.
        repeat = seen[key := (video_key(dialog.video), len(turns))]
        seen[key] += 1
        entries.append({"image_id": f"{dialog.video}#{repeat}" if repeat else dialog.video, "dialog": turns})
    return {"dialogs": entries}


class LastTurn(NamedTuple):
    """A dialog's last turn: one system's answer to it, or its references."""

    name: str  # the video's, with `#1`, `#2` and so on for further dialogs about it
    turns: int | None
    question: str
    texts: list[str]
    spans: list[Span]
    history: tuple[str, ...] = ()  # the earlier answers
    coco_id: str | None = None

    @property
    def video(self) -> str:
        return re.sub(r"#\d+$", "", self.name)


def parse_records(content: Any, path: Path, references: Sequence[LastTurn] = ()) -> list[LastTurn]:
    """The records of a file in the dialog layout or in COCO's. COCO's results name the images of `references`."""
    if isinstance(content, dict) and "annotations" in content:
        records = _coco_annotations(content, path)
    elif isinstance(content, list) and content and all(isinstance(e, dict) and "dialog" not in e for e in content):
        known = {video_key(r.name): r for r in references} | {r.coco_id: r for r in references if r.coco_id}
        records = []
        for image, caption in _coco_entries(content, "the results", path, "image_id", "caption"):
            found = known.get(image) or known.get(video_key(video_name(image)))
            records.append(LastTurn(found.name if found else image, found.turns if found else None, "", [caption], []))
    else:
        records = _dialogs(content, path)
    if hidden := sum(UNDISCLOSED in text for record in records for text in record.texts):
        raise UserError(f"{path}: {hidden} of {len(records)} answers are still {UNDISCLOSED}. Is it a test file?")
    return records


def _dialogs(content: Any, path: Path) -> list[LastTurn]:
    records = []
    for place, video, _, entries in dialog_entries(content, path):
        turns = [turn for turn in entries if turn.get("question") or turn.get("answer")] or entries[-1:]
        if "question" not in entries[-1] and "answer" in entries[-1] and turns[-1] is not entries[-1]:
            turns.append(entries[-1])  # an empty answer that came without its question
        last = turns[-1]
        if "answer" not in last:
            raise UserError(f'{place}: the last turn has no "answer".')
        answers = last["answer"] if isinstance(last["answer"], list) else [last["answer"]]
        if not answers:
            raise UserError(f"{place}: the list of answers is empty.")
        texts = [as_text(answer, f"{place}: the answer") for answer in answers]
        question = as_text(last.get("question"), f"{place}: the question")
        history = tuple(str(turn.get("answer") or "") for turn in turns[:-1])
        records.append(LastTurn(video, len(turns), question, texts, _spans(last.get("reason") or [], place), history))
    return records


def _spans(reasons: Any, place: str) -> list[Span]:
    try:
        spans = [(float(start), float(end)) for start, end in (list.copy(reason["timestamp"]) for reason in reasons)]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise UserError(f'{place}: "reason" must be a list of {{"timestamp": [start, end]}}.') from None
    if len(spans) > MAX_SPANS or not all(abs(time) <= MAX_SECONDS for span in spans for time in span):
        raise UserError(f"{place}: an answer may have {MAX_SPANS} time spans, each within {MAX_SECONDS} seconds.")
    return spans


def _coco_annotations(content: dict[str, Any], path: Path) -> list[LastTurn]:
    annotations = _coco_entries(content["annotations"], '"annotations"', path, "image_id", "caption")
    images = content.get("images") or [{"id": image} for image in dict.fromkeys(image for image, _ in annotations)]
    records: dict[str, LastTurn] = {}
    for (image,), entry in zip(_coco_entries(images, '"images"', path, "id"), images, strict=True):
        if image in records:
            raise UserError(f"{path}: two images have the id {image}.")
        name = as_text(entry.get("name"), f"{path}: name").strip()
        video, _, turn = name.rpartition("_")  # the organisers' names end with the turn, counted from 0
        if video and turn.isdecimal():
            records[image] = LastTurn(video, int(turn) + 1, "", [], [], coco_id=image)
        else:
            name = name or video_name(as_text(entry.get("file_name"), f"{path}: file_name")) or image
            records[image] = LastTurn(name, None, "", [], [], coco_id=image)
    for image, caption in annotations:
        if image not in records:
            raise UserError(f'{path}: an annotation has the image_id {image}, which is not among the "images".')
        records[image].texts.append(caption)
    if bare := [record.name for record in records.values() if not record.texts]:
        raise UserError(f"{path}: {len(bare)} images have no annotation, the first being {bare[0]}.")
    return list(records.values())


def _coco_entries(entries: Any, what: str, path: Path, *fields: str) -> list[list[str]]:
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path}: {what} must be a list with at least one entry.")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not all(field in entry for field in fields):
            raise UserError(f"{path}: entry {number} of {what} needs the keys {' and '.join(fields)}.")
    return [[as_text(entry[field], f"{path}: {what}: {field}") for field in fields] for entry in entries]
