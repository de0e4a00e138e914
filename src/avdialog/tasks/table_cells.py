"""What a table's cell may hold: blanks, lists, markers for the video, and chat messages."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from avdialog.dialog.turns import Turn
from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.scoring.replies import final_answer
from avdialog.scoring.spans import MAX_SECONDS, Span
from avdialog.tasks.times import TimeReader, Times, with_times

# Cells as data frames write them.

# How pandas spells a blank where it does not leave the cell empty. "None" and "nan" can be answers, and stay text.
BLANK_SPELLINGS = ("NaN", "<NA>")
_BLANK_LISTS = ("", "nan", "None", "null", *BLANK_SPELLINGS)  # where only a list can stand, these cannot be text

_MARKER = r"<(?:video|image|audio)>"  # where other toolkits put the video into the text

# numpy prints an array with no commas: `['a' 'b']`. This matches an item's end, and the space before another item.
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM_END = re.compile(rf"({_STRING}|[\w.]++|[\])}}])(\s++(?=[^,:\])}}]))?")
_NUMPY_WRAPPERS = re.compile(r"array|list|np\.\w+")  # as in `array(['a'], dtype=object)` and `np.str_('a')`


def without_nan(value: Any) -> Any:
    """A row or cell with None for NaN at any depth, and without the bytes that a dataset embeds for a video."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items() if key != "bytes"}
    return value


def is_plain(value: Any) -> bool:
    """Whether a cell holds one text or number."""
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def question_text(value: Any, place: str) -> str:
    """A question or caption, without markers such as `<video>`."""
    return re.sub(rf"{_MARKER}\n?", "", as_text(value, place)).strip()


def answer_text(value: Any, place: str) -> str:
    """An answer, without markers at its start or end. One within it is part of what it says."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = as_text(value, place).strip()
    return re.sub(rf"^(?:{_MARKER}\s*)+|{_MARKER}$", "", text).strip()


def type_text(value: Any, place: str) -> str:
    """A question's type. Several are joined by slashes."""
    parts = value if isinstance(value, list) else [value]
    return "/".join(as_text(part, place).strip() for part in parts if is_plain(part))


def untagged(answer: str) -> str:
    """What a solution marks as its answer, as in `<think>…</think><answer>B</answer>`. Other text stays as it is."""
    is_tagged = re.search(r"<answer>|</think>|\\boxed\{", answer, re.IGNORECASE)
    return (final_answer(answer) or answer) if is_tagged else answer


def as_list(value: Any, place: str) -> list[Any]:
    """A cell that must hold a list. A blank cell is an empty one."""
    if value is None or (isinstance(value, str) and value.strip() in _BLANK_LISTS):
        return []
    if isinstance(value, str):
        value = parse_container(value)
    if not isinstance(value, list):
        raise UserError(f"{place}: the history or messages must be a list, or one written as in JSON or Python.")
    return value


def parse_container(text: str) -> list[Any] | dict[str, Any] | None:
    """The list or dictionary that the text spells in JSON, or as Python or numpy print it. None for other text."""
    text = text.strip()
    if not text.startswith(("[", "(", "{", "array(")):
        return None
    with suppress(ValueError, RecursionError):
        return without_nan(json.loads(text))
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape sequence
            tree = ast.parse(_ITEM_END.sub(_with_comma, text), mode="eval")
        value = _value_of(tree.body)
        if isinstance(value, list | dict):
            return value
    return None


def _with_comma(item_end: re.Match[str]) -> str:
    """Without the comma, Python would read `'a' 'b'` as `'ab'`."""
    item, space = item_end.groups()
    return f"{item}, " if space else item


def _value_of(node: ast.expr | None) -> Any:
    """Like `ast.literal_eval`, but it knows `nan` and numpy's wrappers, and gives lists for tuples. It runs no code."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_value_of(item) for item in items]
        case ast.Dict(keys, values):
            return {_value_of(key): _value_of(value) for key, value in zip(keys, values, strict=True)}
        case ast.Name("nan"):
            return None
        case ast.Call(function, [argument]) if _NUMPY_WRAPPERS.fullmatch(ast.unparse(function)):
            return _value_of(argument)
        case ast.Constant(value) if value is not Ellipsis:  # `...` is where numpy has left items out
            return value
    raise ValueError("not a literal")


def read_spans(values: list[Any], place: str) -> tuple[Span, ...]:
    """The spans of `[start, end]`, or of a list of those. There are none if all is blank."""
    if all(value is None or value == "" for value in values):
        return ()
    spans = []
    for pair in values if isinstance(values[0], list) else [values]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{place} must be a time span, [start, end], or a list of them.")
        spans.append((_seconds(pair[0], place), _seconds(pair[1], place)))
    return tuple(spans)


def _seconds(value: Any, place: str) -> float:
    """A number of seconds, also from `1:05` or `0:01:05.5`."""
    text = str(value).strip()
    if not re.fullmatch(r"(\d+:){0,2}\d+([.,]\d*)?([eE][-+]?\d\d?)?", text):
        raise UserError(f"{place}: {value!r} is no time in seconds.")
    seconds = 0.0
    for part in text.replace(",", ".").split(":"):
        seconds = 60 * seconds + float(part)
    if seconds > MAX_SECONDS:
        raise UserError(f"{place}: {value!r} is more than {MAX_SECONDS} seconds.")
    return seconds


# A list of chat messages in a table's cell, in the layouts of `transformers`, LLaMA-Factory and LLaVA.

ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}


@dataclass
class Chat:
    """What a list of messages holds."""

    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    # From typed parts, such as {"type": "video", "video": "a.mp4", "video_start": 3}.
    videos: list[Any] = field(default_factory=list)
    pictures: list[Any] = field(default_factory=list)
    sounds: list[Any] = field(default_factory=list)
    stretches: list[dict[str, Any]] = field(default_factory=list)  # each video's `video_start` and `video_end`


def read_chat(messages: list[Any], times: TimeReader, place: str) -> Chat:
    """A question is about the stretch of the latest video part, and its message may say at what `time` it is asked."""
    chat = Chat()
    stretch: Times = {}
    for number, message in enumerate(messages, 1):
        here = f"{place}, message {number}"
        fields = message if isinstance(message, dict) else {}
        role = ROLES.get(str(_first_of(fields, "role", "from")).lower())
        content = _first_of(fields, "content", "value")
        if isinstance(content, list):
            known = len(chat.stretches)
            content = _read_parts(content, chat, here)
            stretch, *others = [times.read(each, here) for each in chat.stretches[known:]] or [stretch]
            if any(other != stretch for other in others):
                raise UserError(f"{here} has several stretches of video, and a question is about one.")

        awaits_answer = bool(chat.turns) and chat.turns[-1].answer is None
        if role == "system" and number == 1:
            chat.system = question_text(content, here)
        elif role == "user" and not awaits_answer:
            asked_at = times.read({"time": fields.get("time")}, here)
            chat.turns.append(with_times(Turn(question_text(content, here)), stretch | asked_at, here))
        elif role == "assistant" and awaits_answer:
            chat.turns[-1] = chat.turns[-1]._replace(answer=answer_text(content, here))
        else:
            raise UserError(f"{here}: after an optional system message, user and assistant must alternate.")
    if not chat.turns:
        raise UserError(f"{place} has no user message.")
    return chat


def last_reply(cell: Any, place: str) -> Any:
    """The last text of a cell that holds a message or a list of them, as preferences do. Any other cell stays."""
    message = cell[-1] if isinstance(cell, list) and cell else cell
    if not isinstance(message, dict) or _first_of(message, "role", "from") is None:
        return cell
    content = _first_of(message, "content", "value")
    return _read_parts(content, Chat(), place) if isinstance(content, list) else content


def _read_parts(parts: list[Any], chat: Chat, place: str) -> str:
    """The text of a message's typed parts. Their videos, pictures and sounds are added to `chat`."""
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            part = {"text": part}
        kind = part.get("type")
        if kind in ("text", None):
            texts.append(as_text(_first_of(part, "text", "value"), place))
        elif kind in ("video", "video_url"):
            chat.videos.append(_first_of(part, kind, "path", "url", "value"))
            chat.stretches.append({key: part.get(key) for key in ("video_start", "video_end")})
        elif kind in ("image", "image_url"):
            chat.pictures.append(_first_of(part, kind, "path", "url", "value"))
        elif kind in ("audio", "audio_url", "input_audio"):
            chat.sounds.append(_first_of(part, kind, "path", "url", "value"))
    return " ".join(texts)


def _first_of(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None
