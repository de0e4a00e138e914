"""AVSD's JSON layouts for dialogs, answers and references. Answers to a user's tables are written in them too."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.dialog.messages import PREVIOUS_ANSWER, whole_question
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.files.videos import video_key, video_name
from avdialog.scoring.scored import Item
from avdialog.scoring.spans import MAX_SECONDS, Span
from avdialog.tasks.pairing import as_reply, item_of
from avdialog.tasks.table_cells import type_text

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


def _names(dialogs: Sequence[Dialog]) -> Iterator[str]:
    """Each dialog's video. Outside DSTC, one may have several dialogs of one length: the later ones get #1, #2, …"""
    seen: Counter[tuple[str, int]] = Counter()
    for dialog in dialogs:
        key = (video_key(dialog.video), len(dialog.turns))
        yield f"{dialog.video}#{seen[key]}" if seen[key] else dialog.video
        seen[key] += 1


def video_of(name: str) -> str:
    return re.sub(r"#\d+$", "", name)


def layout_key(item: Item, by_turn: bool) -> str:
    """What names a question in these layouts: its video's name, and where that is not enough, its turn."""
    return f"{video_key(item.video)} turn {item.turn}" if by_turn else video_key(item.video)


def repeats_videos(items: Sequence[Item]) -> bool:
    return len({video_key(item.video) for item in items}) < len(items)


def with_whole_questions(dialog: Dialog) -> Dialog:
    """The dialog as metrics and judges get it: a question that quotes the previous answer has the right one."""
    if not any(PREVIOUS_ANSWER in turn.question for turn in dialog.turns):
        return dialog
    numbered = enumerate(dialog.turns, 1)
    turns = [turn._replace(question=whole_question(dialog.turns[:number])) for number, turn in numbered]
    return replace(dialog, turns=tuple(turns))


def named_items(dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> list[Item]:
    """The dialogs' last turns with these answers. As in a file, `video` is a dialog's name, and `turn` its length."""
    items = []
    for name, dialog, answer in zip(_names(dialogs), dialogs, answers, strict=True):
        item = item_of(with_whole_questions(dialog), answer)
        history = tuple(filter(any, item.history))  # a blank turn is none
        items.append(item._replace(video=name, turn=len(history) + 1, history=history))
    return items


def format_dialogs(dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> dict[str, Any]:
    """The dialogs with these last answers, in the layout of a submission."""
    entries = []
    for name, dialog, answer in zip(_names(dialogs), map(with_whole_questions, dialogs), answers, strict=True):
        turns: list[dict[str, Any]] = [{"question": turn.question, "answer": turn.answer} for turn in dialog.turns]
        turns[-1]["answer"] = answer.text
        if answer.span:
            turns[-1]["reason"] = _reasons([answer.span])
        entries.append({"image_id": name, "dialog": turns})
    return {"dialogs": entries}


def format_references(items: Iterable[Item]) -> dict[str, Any]:
    """The content of a file from which `parse_references` reads these items."""
    entries = []
    for item in items:
        turns: list[dict[str, Any]] = [{"question": question, "answer": answer} for question, answer in item.history]
        answer = item.references if len(item.references) > 1 else item.references[0]
        facts = {"reason": _reasons(item.reference_spans), QUESTION_ID: item.key, QUESTION_TYPE: item.kind}
        known = {name: value for name, value in facts.items() if value}
        turns.append({"question": item.question, "answer": answer, **known})
        entries.append({"image_id": item.video, "dialog": turns})
    return {"dialogs": entries}


def _reasons(spans: Sequence[Span]) -> list[dict[str, Any]]:
    return [{"timestamp": list(span), "sentence": ""} for span in spans]


def parse_references(content: Any, path: Path) -> list[Item]:
    """Each dialog's last turn with its references, from the dialog layout or COCO's."""
    items = list(coco_images(content, path).values())
    items = items or [_last_turn(entry) for entry in dialog_entries(content, path)]
    _check_disclosed(items, path)
    return items


def parse_answers(content: Any, path: Path, questions: Sequence[Item], images: Mapping[str, Item]) -> list[Item]:
    """A system's answers. COCO's results name the video of one of the `questions`, or the id of one of the `images`."""
    if _is_coco_results(content):
        by_video = {video_key(question.video): question for question in questions}
        items = _coco_results(content, path, by_video | dict(images))
    else:
        items = parse_references(content, path)  # the layouts are the same
    several = sum(len(item.references) > 1 for item in items)
    if several:
        raise UserError(f"{path}: {several} questions have several answers. Is it a file of references?")
    return [item._replace(answer=item.references[0], spans=item.reference_spans) for item in items]


def _check_disclosed(items: Sequence[Item], path: Path) -> None:
    hidden = sum(UNDISCLOSED in text for item in items for text in item.references)
    if hidden:
        raise UserError(f"{path}: {hidden} of {len(items)} answers are still {UNDISCLOSED}. Is it a test file?")


def _last_turn(entry: Entry) -> Item:
    place = entry.place
    *earlier, last = _without_blank_turns(entry.turns)
    if "answer" not in last:
        raise UserError(f'{place}: the last turn has no "answer".')
    answers = last["answer"] if isinstance(last["answer"], list) else [last["answer"]]
    if not answers:
        raise UserError(f"{place}: the list of answers is empty.")
    return Item(
        video=entry.video,
        key=as_text(last.get(QUESTION_ID), f"{place}: {QUESTION_ID}"),
        question=as_text(last.get("question"), f"{place}: the question"),
        answer="",
        references=[as_reply(answer, f"{place}: the answer") for answer in answers],
        kind=type_text(last.get(QUESTION_TYPE) or last.get("type"), f"{place}: the type"),
        turn=len(earlier) + 1,
        reference_spans=parse_spans(last.get("reason") or [], place),
        history=tuple((str(turn.get("question") or ""), str(turn.get("answer") or "")) for turn in earlier),
    )


def _without_blank_turns(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The turns that have a question or an answer. A blank last turn is kept if it may be a system's empty answer."""
    *earlier, last = turns
    kept = [turn for turn in earlier if turn.get("question") or turn.get("answer")]
    is_answer_alone = "answer" in last and "question" not in last
    if last.get("question") or last.get("answer") or is_answer_alone or not kept:
        kept.append(last)
    return kept


def parse_spans(reasons: Any, place: str) -> tuple[Span, ...]:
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
    return tuple(spans)


def _is_coco_results(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(entry, dict) and "dialog" not in entry for entry in content)


def _coco_results(content: list[Any], path: Path, known: Mapping[str, Item]) -> list[Item]:
    """Answers as `[{"image_id": …, "caption": …}]`."""
    items = []
    for image, caption in _coco_entries(content, "the results", path, "image_id", "caption"):
        found = known.get(image) or known.get(video_key(video_name(image)))
        name, turn = (found.video, found.turn) if found else (image, None)
        items.append(Item(name, key="", question="", answer="", references=[caption], turn=turn))
    _check_disclosed(items, path)
    return items


def coco_images(content: Any, path: Path) -> dict[str, Item]:
    """The questions of `{"images": […], "annotations": […]}`, by their images' ids. Other layouts have none."""
    if not (isinstance(content, dict) and "annotations" in content):
        return {}
    annotations = _coco_entries(content["annotations"], '"annotations"', path, "image_id", "caption")
    images = content.get("images")
    if not images:
        annotated = dict.fromkeys(image for image, _ in annotations)
        images = [{"id": image} for image in annotated]

    items: dict[str, Item] = {}
    for (image,), entry in zip(_coco_entries(images, '"images"', path, "id"), images, strict=True):
        if image in items:
            raise UserError(f"{path}: two images have the id {image}.")
        name, turn = _video_and_length(entry, path)
        items[image] = Item(name or image, key="", question="", answer="", references=[], turn=turn)
    for image, caption in annotations:
        if image not in items:
            raise UserError(f'{path}: an annotation has the image_id {image}, which is not among the "images".')
        items[image].references.append(caption)
    unannotated = [item.video for item in items.values() if not item.references]
    if unannotated:
        raise UserError(f"{path}: {len(unannotated)} images have no annotation, the first being {unannotated[0]}.")
    return items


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
        texts.append([as_reply(entry[field], f"{path}: {what}: {field}") for field in fields])
    return texts
