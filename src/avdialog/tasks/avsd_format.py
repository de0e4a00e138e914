"""AVSD's JSON layouts for dialogs, answers and references. Answers to a user's tables are written in them too."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.dialog.answer import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.files.videos import video_key, video_name
from avdialog.scoring.spans import MAX_SECONDS, Span

UNDISCLOSED = "__UNDISCLOSED__"

QUESTION_ID = "id_in_table"
QUESTION_TYPE = "type_in_table"
MAX_SPANS = 100
ROW_KEYS = {"question", "messages", "conversations"}  # an object with one of these is a table's row, not a dialog


class Entry(NamedTuple):
    """One dialog of a file."""

    place: str  # where it is, for error messages
    video: str
    fields: dict[str, Any]
    turns: list[dict[str, Any]]


def dialog_entries(content: Any, path: Path) -> Iterator[Entry]:
    """The dialogs of `{"dialogs": […]}`, of a bare list, of one on each line, or of AVSD's original layout."""
    dialogs = _list_of_dialogs(content)
    if not isinstance(dialogs, list):
        raise UserError(f'{path}: expected {{"dialogs": [{{"image_id": …, "dialog": […]}}]}}, or a list of dialogs.')
    if not dialogs:
        raise UserError(f"{path} holds no dialogs.")
    for number, fields in enumerate(dialogs, 1):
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


def _list_of_dialogs(content: Any) -> Any:
    """The part of a file's content that should be its list of dialogs, or None if it has none."""
    if not isinstance(content, dict):
        return content
    if content and all(isinstance(entry, dict) and "data" in entry for entry in content.values()):
        # AVSD's original layout: {video: {"script": caption, "data": turns}}
        dialogs = []
        for video, entry in content.items():
            dialogs.append(entry | {"image_id": video, "dialog": entry["data"], "caption": entry.get("script")})
        return dialogs
    if "dialogs" in content:
        return content["dialogs"]
    if content.keys() & {"dialog", *ROW_KEYS}:  # JSON Lines with a single line
        return [content]
    return None


def format_dialogs(dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> dict[str, Any]:
    """The dialogs with these last answers, in the layout of a submission."""
    entries = []
    seen: Counter[tuple[str, int]] = Counter()
    for dialog, answer in zip(dialogs, answers, strict=True):
        turns: list[dict[str, Any]] = [{"question": turn.question, "answer": turn.answer} for turn in dialog.turns]
        turns[-1]["answer"] = answer.text
        if answer.span:
            turns[-1]["reason"] = [{"timestamp": list(answer.span), "sentence": ""}]
        # Outside DSTC, one video may have several dialogs of one length. The later ones get #1, #2 and so on.
        key = (video_key(dialog.video), len(turns))
        name = f"{dialog.video}#{seen[key]}" if seen[key] else dialog.video
        seen[key] += 1
        entries.append({"image_id": name, "dialog": turns})
    return {"dialogs": entries}


class LastTurn(NamedTuple):
    """A dialog's last turn: one system's answer to it, or its references."""

    name: str  # the video's, with `#1`, `#2` and so on for further dialogs about it
    turns: int | None  # the dialog's length, if the file gives it
    question: str
    texts: list[str]
    spans: list[Span]
    history: tuple[tuple[str, str], ...] = ()  # the earlier questions with their answers
    coco_id: str | None = None
    kind: str = ""  # the type of question, where a table has given one
    id: str = ""  # and its id there

    @property
    def video(self) -> str:
        return re.sub(r"#\d+$", "", self.name)


def parse_records(content: Any, path: Path, references: Sequence[LastTurn] = ()) -> list[LastTurn]:
    """The records of a file in the dialog layout or in COCO's. COCO's results name the images of `references`."""
    if isinstance(content, dict) and "annotations" in content:
        records = _coco_annotations(content, path)
    elif _is_coco_results(content):
        records = _coco_results(content, path, references)
    else:
        records = [_last_turn(entry) for entry in dialog_entries(content, path)]
    hidden = 0
    for record in records:
        hidden += sum(UNDISCLOSED in text for text in record.texts)
    if hidden:
        raise UserError(f"{path}: {hidden} of {len(records)} answers are still {UNDISCLOSED}. Is it a test file?")
    return records


def _last_turn(entry: Entry) -> LastTurn:
    place = entry.place
    turns = _without_blank_turns(entry.turns)
    last = turns[-1]
    if "answer" not in last:
        raise UserError(f'{place}: the last turn has no "answer".')
    answers = last["answer"] if isinstance(last["answer"], list) else [last["answer"]]
    if not answers:
        raise UserError(f"{place}: the list of answers is empty.")
    texts = [as_text(answer, f"{place}: the answer") for answer in answers]
    question = as_text(last.get("question"), f"{place}: the question")
    spans = parse_spans(last.get("reason") or [], place)
    question_id = as_text(last.get(QUESTION_ID), f"{place}: {QUESTION_ID}")
    kind = as_text(last.get(QUESTION_TYPE), f"{place}: {QUESTION_TYPE}")
    history = tuple((str(turn.get("question") or ""), str(turn.get("answer") or "")) for turn in turns[:-1])
    return LastTurn(entry.video, len(turns), question, texts, spans, history, kind=kind, id=question_id)


def _without_blank_turns(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The turns that have a question or an answer. A blank last turn is kept if it may be a system's empty answer."""
    *earlier, last = turns
    kept = [turn for turn in earlier if turn.get("question") or turn.get("answer")]
    is_answer_alone = "answer" in last and "question" not in last
    if last.get("question") or last.get("answer") or is_answer_alone or not kept:
        kept.append(last)
    return kept


def parse_spans(reasons: Any, place: str) -> list[Span]:
    spans = []
    try:
        for reason in reasons:
            if not isinstance(reason["timestamp"], list):  # the text "12" would unpack too
                raise TypeError
            start, end = reason["timestamp"]
            spans.append((float(start), float(end)))
    except (TypeError, KeyError, ValueError, OverflowError):
        raise UserError(f'{place}: "reason" must be a list of {{"timestamp": [start, end]}}.') from None
    in_range = all(abs(start) <= MAX_SECONDS and abs(end) <= MAX_SECONDS for start, end in spans)
    if len(spans) > MAX_SPANS or not in_range:
        raise UserError(f"{place}: an answer may have {MAX_SPANS} time spans, each within {MAX_SECONDS} seconds.")
    return spans


def _is_coco_results(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(entry, dict) and "dialog" not in entry for entry in content)


def _coco_results(content: list[Any], path: Path, references: Sequence[LastTurn]) -> list[LastTurn]:
    """Answers as `[{"image_id": …, "caption": …}]`, where an image is a reference's COCO id or else its video."""
    known = {video_key(reference.name): reference for reference in references}
    for reference in references:
        if reference.coco_id:
            known[reference.coco_id] = reference
    records = []
    for image, caption in _coco_entries(content, "the results", path, "image_id", "caption"):
        found = known.get(image) or known.get(video_key(video_name(image)))
        if found:
            records.append(LastTurn(found.name, found.turns, question="", texts=[caption], spans=[]))
        else:
            records.append(LastTurn(image, turns=None, question="", texts=[caption], spans=[]))
    return records


def _coco_annotations(content: dict[str, Any], path: Path) -> list[LastTurn]:
    """References as `{"images": […], "annotations": […]}`, where an image stands for a question."""
    annotations = _coco_entries(content["annotations"], '"annotations"', path, "image_id", "caption")
    images = content.get("images")
    if not images:
        annotated = dict.fromkeys(image for image, _ in annotations)
        images = [{"id": image} for image in annotated]

    records: dict[str, LastTurn] = {}
    for (image,), entry in zip(_coco_entries(images, '"images"', path, "id"), images, strict=True):
        if image in records:
            raise UserError(f"{path}: two images have the id {image}.")
        name, turns = _video_and_length(entry, path)
        records[image] = LastTurn(name or image, turns, question="", texts=[], spans=[], coco_id=image)
    for image, caption in annotations:
        if image not in records:
            raise UserError(f'{path}: an annotation has the image_id {image}, which is not among the "images".')
        records[image].texts.append(caption)
    unannotated = [record.name for record in records.values() if not record.texts]
    if unannotated:
        raise UserError(f"{path}: {len(unannotated)} images have no annotation, the first being {unannotated[0]}.")
    return list(records.values())


def _video_and_length(image: dict[str, Any], path: Path) -> tuple[str, int | None]:
    """The video that one of COCO's images names, if any, and the length of its dialog, if the name gives it."""
    name = as_text(image.get("name"), f"{path}: name").strip()
    video, _, turn = name.rpartition("_")  # the organisers' names end with the turn, counted from 0
    if video and turn.isdecimal():
        return video, int(turn) + 1
    if not name:
        name = video_name(as_text(image.get("file_name"), f"{path}: file_name"))
    return name, None


def _coco_entries(entries: Any, what: str, path: Path, *fields: str) -> list[list[str]]:
    """The text of these fields in each entry of one of COCO's lists, which error messages call `what`."""
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path}: {what} must be a list with at least one entry.")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not all(field in entry for field in fields):
            raise UserError(f"{path}: entry {number} of {what} needs the keys {' and '.join(fields)}.")
    texts = []
    for entry in entries:
        texts.append([as_text(entry[field], f"{path}: {what}: {field}") for field in fields])
    return texts
