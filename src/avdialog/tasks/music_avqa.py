"""MUSIC-AVQA (Li et al., CVPR 2022): templated questions about music videos, with a closed set of answers."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.text import as_text, read_json
from avdialog.tasks.questions import QuestionTask, Reference, as_id, entries

_BLANK = re.compile(r"<[^<>]*>")


class MusicAvqaTask(QuestionTask):
    """The authors' `avqa-*.json`. They have no file of answers; ours is `{question_id: answer}`."""

    benchmark = "music-avqa"
    shares_videos = True
    where_to_get = "The GitHub repository GeWu-Lab/MUSIC-AVQA has the questions, and links to the videos."

    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, list) and any(isinstance(e, dict) and "question_content" in e for e in content)

    @classmethod
    def read_references(cls, path: Path) -> Iterator[Reference]:
        keys = "question_id", "video_id", "question_content", "type"
        for place, entry in entries(read_json(path), str(path), *keys, name="question"):
            key, video = (as_id(entry[name], f"{place}: {name}") for name in keys[:2])
            template = unicodedata.normalize("NFKC", as_text(entry[keys[2]], place)).strip()  # some end in a wide ？
            kind = _list(entry["type"], f"{place}: type")
            values = _list(entry.get("templ_values"), f"{place}: templ_values")
            texts = _BLANK.split(template)
            if len(values) != len(texts) - 1:
                raise UserError(f"{place} has {len(texts) - 1} blanks in its question, and {len(values)} templ_values.")
            question = "".join(text + value.replace("_", " ") for text, value in zip(texts, [*values, ""], strict=True))
            answer = _normalised(as_text(entry.get("anser"), f"{place}: anser"))
            if not answer:
                raise UserError(f'{place} has no "anser", as the benchmark spells it.')
            video = video.zfill(8) if isinstance(entry["video_id"], int | float) else video
            yield Reference(key, video, question, answer, "/".join(kind), template=template)

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        return float(_normalised(answer) == reference.answer)

    @classmethod
    def groups(cls, kind: str) -> list[str]:
        return [kind.partition("/")[0], kind]


def _normalised(answer: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", answer).lower().replace("_", " ").strip().removesuffix(".").split())


def _list(value: Any, place: str) -> list[str]:
    """A list of words, which the benchmark writes inside a string."""
    try:
        value = json.loads(value) if isinstance(value, str) and value else value or []
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise UserError(f'{place} must be a list, such as "[\\"Audio\\", \\"Counting\\"]".')
    return [as_text(word, place) for word in value]
