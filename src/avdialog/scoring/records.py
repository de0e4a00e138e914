"""Reading AVSD answers and references, in either layout."""

from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError
from avdialog.files.dialogs import UNDISCLOSED, dialog_entries
from avdialog.files.text import as_text
from avdialog.scoring.spans import MAX_SECONDS, Span

MAX_SPANS = 100


class Record(NamedTuple):
    """A dialog's last turn: one system's answer to it, or its references."""

    video: str
    turns: int | None
    question: str
    texts: list[str]
    spans: list[Span]


def parse_records(content: Any, path: Path) -> list[Record]:
    records = (
        _coco(content, path) if isinstance(content, dict) and "annotations" in content else _dialogs(content, path)
    )
    if hidden := sum(UNDISCLOSED in text for record in records for text in record.texts):
        raise UserError(f"{path}: {hidden} of {len(records)} answers are still {UNDISCLOSED}. Is it a test file?")
    return records


def _dialogs(content: Any, path: Path) -> list[Record]:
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
        records.append(Record(video, len(turns), question, texts, _spans(last.get("reason") or [], place)))
    return records


def _spans(reasons: Any, place: str) -> list[Span]:
    try:
        spans = [(float(start), float(end)) for start, end in (list.copy(reason["timestamp"]) for reason in reasons)]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise UserError(f'{place}: "reason" must be a list of {{"timestamp": [start, end]}}.') from None
    if len(spans) > MAX_SPANS or not all(abs(time) <= MAX_SECONDS for span in spans for time in span):
        raise UserError(f"{place}: an answer may have {MAX_SPANS} time spans, each within {MAX_SECONDS} seconds.")
    return spans


def _coco(content: dict[str, Any], path: Path) -> list[Record]:
    def entries(key: str, *fields: str) -> list[list[str]]:
        if not isinstance(content.get(key), list) or not content[key]:
            raise UserError(f'{path}: "{key}" must be a list with at least one entry.')
        for number, entry in enumerate(content[key], 1):
            if not isinstance(entry, dict) or not all(field in entry for field in fields):
                raise UserError(f'{path}: entry {number} of "{key}" needs the keys {" and ".join(fields)}.')
        return [[as_text(entry[field], f"{path}: {key}: {field}") for field in fields] for entry in content[key]]

    records: dict[str, Record] = {}
    for image, name in entries("images", "id", "name"):
        video, _, turn = name.strip().rpartition("_")
        if image in records:
            raise UserError(f"{path}: two images have the id {image}.")
        records[image] = (
            Record(video, int(turn) + 1, "", [], []) if video and turn.isdecimal() else Record(name, None, "", [], [])
        )
    for image, caption in entries("annotations", "image_id", "caption"):
        if image not in records:
            raise UserError(f'{path}: an annotation has the image_id {image}, which is not among the "images".')
        records[image].texts.append(caption)
    if bare := [record.video for record in records.values() if not record.texts]:
        raise UserError(f"{path}: {len(bare)} images have no annotation, the first being {bare[0]}.")
    return list(records.values())
