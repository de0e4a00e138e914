"""MUSIC-AVQA (Li et al., CVPR 2022): templated questions about music videos, with a closed set of answers."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avdialog.dialog.question import Answer
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.text import as_text, read_json
from avdialog.tasks.questions import QuestionTask, Reference, as_id, entries

_BLANK = re.compile(r"<[^<>]*>")


class MusicAvqaTask(QuestionTask):
    """The authors' `avqa-*.json`. They have no file of answers; ours is `{question_id: answer}`."""

    benchmark = "music-avqa"
    usual_form = "Reply with a word or two, and spell out any number."
    shares_videos = True
    where_to_get = "The GitHub repository GeWu-Lab/MUSIC-AVQA has the questions, and links to the videos."

    @staticmethod
    def recognises(content: Any) -> bool:
        if not isinstance(content, list):
            return False
        return any(isinstance(entry, dict) and "question_content" in entry for entry in content)

    @classmethod
    def read_references(cls, path: Path) -> Iterator[Reference]:
        listed = entries(read_json(path), str(path), "video_id", "question_content", "type", name="question")
        return _with_unique_ids([_reference(entry, place) for place, entry in listed])

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, str | Answer]:
        """Other programs give one answer for each of the file's ids, which then serves that question's repeats too."""
        answers = dict(super().read_answers(content, path, references))
        for_repeats = {}
        for key, reference in references.items():
            if key in answers:
                continue
            first = references.get(key.rpartition("#")[0], reference)
            same_question = (first.video, first.question) == (reference.video, reference.question)
            if first.id not in answers or not same_question:
                return answers  # other questions are left out too, which is for the scorer to judge
            for_repeats[key] = answers[first.id]
        return answers | for_repeats

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        return float(_normalised(answer) == reference.answer)

    @classmethod
    def groups(cls, kind: str) -> list[str]:
        return [kind.partition("/")[0], kind]


def _reference(entry: dict[str, Any], place: str) -> Reference:
    """An entry of the file as a question with its answer. Its id is empty if it has none."""
    question_id = entry.get("question_id")
    if isinstance(question_id, float) and math.isnan(question_id):  # a data frame's blank
        question_id = None
    key = as_id(question_id, f"{place}: question_id")
    video = as_id(entry["video_id"], f"{place}: video_id")
    if isinstance(entry["video_id"], int | float):  # saved as a number, it has lost its leading zeros
        video = video.zfill(8)

    template = as_text(entry["question_content"], place)
    template = unicodedata.normalize("NFKC", template).strip()  # some end in a full-width ？
    kind = _list_of_words(entry["type"], f"{place}: type")
    values = _list_of_words(entry.get("templ_values"), f"{place}: templ_values")
    question = _fill_blanks(template, values, place)

    answer = _normalised(as_text(entry.get("anser"), f"{place}: anser"))
    if not answer:
        raise UserError(f'{place} has no "anser", as the benchmark spells it.')
    return Reference(key, video, question, answer, "/".join(kind), template=template)


def _fill_blanks(template: str, values: list[str], place: str) -> str:
    """`Is the <Object> playing?` with `acoustic_guitar` becomes `Is the acoustic guitar playing?`."""
    question, *after_blanks = _BLANK.split(template)
    if len(values) != len(after_blanks):
        raise UserError(f"{place} has {len(after_blanks)} blanks in its question, and {len(values)} templ_values.")
    for value, text in zip(values, after_blanks, strict=True):
        question += value.replace("_", " ") + text
    return question


def _with_unique_ids(references: list[Reference]) -> Iterator[Reference]:
    """The questions, each with an id of its own: the first release repeats some ids, and version 2 lacks some.

    A question with no id is named by its video and its text, so that its id does not depend on its place in the file.
    An id that came before gets `#1`, `#2` and so on. No id that we make is one that the file gives.
    """
    given = {reference.id for reference in references}
    used = set()
    repeats: Counter[str] = Counter()
    for reference in references:
        name = reference.id or f"{reference.video}:{fingerprint(reference.question, 8)}"
        key = name
        while key in used or (key in given and key != reference.id):
            repeats[name] += 1
            key = f"{name}#{repeats[name]}"
        used.add(key)
        yield reference._replace(id=key)


def _normalised(answer: str) -> str:
    """The answer in lower case, with spaces for underscores and no final full stop."""
    text = unicodedata.normalize("NFKC", answer).lower().replace("_", " ")
    text = text.strip().removesuffix(".")
    return " ".join(text.split())


def _list_of_words(value: Any, place: str) -> list[str]:
    """A list of words, which the benchmark writes as JSON inside a string."""
    if not value:
        return []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list):
        raise UserError(f'{place} must be a list, such as "[\\"Audio\\", \\"Counting\\"]".')
    return [as_text(word, place) for word in value]
