"""A list of chat messages in a table's cell, in the layouts of `transformers`, LLaMA-Factory and LLaVA."""

from dataclasses import dataclass, field
from typing import Any

from avdialog.dialog.turns import Turn
from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.tasks.table_cells import answer_text, question_text

ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}


@dataclass
class Chat:
    """What a list of messages holds."""

    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    # From typed parts, such as {"type": "video", "video": "a.mp4", "video_start": 3}.
    videos: list[Any] = field(default_factory=list)
    pictures: list[Any] = field(default_factory=list)
    stretch: dict[str, Any] = field(default_factory=dict)


def read_chat(messages: list[Any], place: str) -> Chat:
    chat = Chat()
    for number, message in enumerate(messages, 1):
        here = f"{place}, message {number}"
        fields = message if isinstance(message, dict) else {}
        role = ROLES.get(str(_first_of(fields, "role", "from")).lower())
        content = _first_of(fields, "content", "value")
        if isinstance(content, list):
            content = _read_parts(content, chat, here)

        awaits_answer = bool(chat.turns) and chat.turns[-1].answer is None
        if role == "system" and number == 1:
            chat.system = question_text(content, here)
        elif role == "user" and not awaits_answer:
            chat.turns.append(Turn(question_text(content, here)))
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
    """The text of a message's typed parts. Their videos and pictures are added to `chat`."""
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            part = {"text": part}
        kind = part.get("type")
        if kind in ("text", None):
            texts.append(as_text(_first_of(part, "text", "value"), place))
        elif kind in ("video", "video_url"):
            chat.videos.append(_first_of(part, kind, "path", "url", "value"))
            chat.stretch = {key: part[key] for key in ("video_start", "video_end") if part.get(key) is not None}
        elif kind in ("image", "image_url"):
            chat.pictures.append(_first_of(part, kind, "path", "url", "value"))
    return " ".join(texts)


def _first_of(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None
