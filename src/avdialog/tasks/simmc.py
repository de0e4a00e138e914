"""SIMMC 2.0's response generation (Kottur et al., EMNLP 2021): an assistant's replies to a shopper in a scene.

The rules let a model read the earlier turns' text, the current utterance, the scene, and the act of the reply that it
is to write. Each turn is therefore a dialog of its own, with that scene as its video and that act as its caption.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avdialog.config.settings import Settings
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.text import as_text, read_json
from avdialog.scoring.overlap import sentence_bleu
from avdialog.scoring.scored import Scored
from avdialog.tasks.pairing import as_reply
from avdialog.tasks.questions import QuestionTask, Reference, as_id, checked_questions, entries

# On `devtest`. MST-MIXER's paper gives 44.7, but names neither its split nor its scorer.
PUBLISHED = {"GPT-2 baseline (2021)": 0.192, "MTN (2021)": 0.217, "Kakao Enterprise (2021)": 0.285}

_ATTRIBUTE_ORDER = ["slot_values", "request_slots", "objects"]  # that of the organisers' files
_MAX_ACT_DEPTH = 8


class SimmcTask(QuestionTask):
    """The organisers' `simmc2_dials_dstc10_*.json`. Every turn is asked; in `teststd`, only those with no reply."""

    benchmark = "simmc2"
    metrics = ("BLEU", "Exact")
    corrupt_videos = (
        "cloth_store_1416238_woman_4_8",
        "cloth_store_1416238_woman_19_0",
        "cloth_store_1416238_woman_20_6",
    )
    shares_videos = allows_partial = True
    where_to_get = "The GitHub repository facebookresearch/simmc2 has the dialogs and the scenes' pictures."

    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, dict) and "dialogue_data" in content

    @classmethod
    def read_questions(cls, path: Path) -> Iterator[Dialog]:
        for dialog in _turns(path):
            # The dialog's number stands in for the video, so that intervals resample dialogs.
            yield replace(dialog, video=dialog.last.id.rpartition("/")[0])

    def read(self, source: Path) -> list[Dialog]:
        dialogs = checked_questions(_turns(source), source)
        unanswered = [dialog for dialog in dialogs if dialog.last.answer is None]
        first_turns = [dialog for dialog in dialogs if len(dialog.turns) == 1]
        is_teststd = len(unanswered) == len(first_turns)  # there, every dialog ends in a turn with no reply
        return unanswered if is_teststd else dialogs

    def caveats(self, settings: Settings) -> list[str]:
        # The act stands in for the caption, unless a transcript takes that place.
        reads_act = settings.input.reads_caption and not self.settings.transcripts
        return [*super().caveats(settings), "with-act" if reads_act else "without-act"]

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        predictions: dict[str, list[dict[str, Any]]] = {}
        for dialog, answer in zip(dialogs, answers, strict=True):
            name, _, turn = dialog.last.id.rpartition("/")
            predictions.setdefault(name, []).append({"turn_id": int(turn), "response": answer.text})
        return [{"dialog_id": int(name), "predictions": turns} for name, turns in predictions.items()]

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, str]:
        answers: dict[str, str] = {}
        dialogs = [content] if isinstance(content, dict) else content  # JSON Lines with a single line
        for place, dialog in entries(dialogs, str(path), "dialog_id", "predictions", name="dialog"):
            for here, turn in entries(dialog["predictions"], place, "turn_id", name="prediction"):
                key = f"{_number(dialog, 'dialog_id', place)}/{_number(turn, 'turn_id', here)}"
                if key in answers:
                    raise UserError(f"{here} repeats an earlier turn.")
                if "response" not in turn:
                    raise UserError(f"{here} has no response.")
                answers[key] = as_reply(turn["response"], f"{here}: response")
        return answers

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        return sentence_bleu(answer, reference.answer or "")

    @classmethod
    def published(cls, scored: Scored, path: Path) -> dict[str, dict[str, float]]:
        if "devtest" not in path.name:
            return {}
        return {name: {"BLEU": value} for name, value in PUBLISHED.items()}

    @classmethod
    def annotate(cls, scored: Scored) -> None:
        values = scored.statistics["BLEU"].each()
        error = float(values.std() / np.sqrt(len(values)))  # over turns, as published
        scored.extras["standard_error"] = {"BLEU": error}
        scored.dialogs = []  # a shop assistant's reply is not right or wrong, so neither is a dialog
        scored.score_dialogs()


def _turns(path: Path) -> Iterator[Dialog]:
    """Each turn as a dialog, which shows a model only what the rules allow."""
    content = read_json(path)
    if not SimmcTask.recognises(content):
        raise UserError(f'{path} has no "dialogue_data", so it is not a file of SIMMC 2.0.')
    keys = "dialogue_idx", "scene_ids", "dialogue"
    for place, entry in entries(content["dialogue_data"], str(path), *keys, name="dialog"):
        yield from _turns_of_dialog(entry, place)


def _turns_of_dialog(entry: dict[str, Any], place: str) -> Iterator[Dialog]:
    dialog_id = _number(entry, "dialogue_idx", place)
    scenes = entry["scene_ids"]  # by the turn at which each begins
    if not isinstance(scenes, dict) or not scenes.get("0"):
        raise UserError(f'{place}: scene_ids must name the first scene, as {{"0": "name"}}.')

    scene = ""
    turns: list[Turn] = []
    for index, (here, turn) in enumerate(entries(entry["dialogue"], place, "transcript", name="turn")):
        if turns and turns[-1].answer is None:
            raise UserError(f"{here} follows a turn with no system_transcript. Only the last may lack it.")
        if "turn_idx" in turn and _number(turn, "turn_idx", here) != index:
            raise UserError(f"{here} has the turn_idx {turn['turn_idx']}; turns must count up from 0.")
        utterance = as_text(turn["transcript"], f"{here}: transcript").strip()
        reply = as_text(turn.get("system_transcript"), f"{here}: system_transcript").strip()

        act = turn.get("system_transcript_annotated") or {}
        if not isinstance(act, dict):
            raise UserError(f"{here}: system_transcript_annotated must be an object.")
        new_scene = as_text(scenes.get(str(index)), f"{place}: scene_ids")
        scene = new_scene.removeprefix("m_") or scene  # its picture's name has no "m_"
        caption = as_text(_act_text(act), f"{here}: the act")
        act_name = as_text(act.get("act"), f"{here}: the act")
        key = f"{dialog_id}/{index}"
        # One template gives the majority baseline one reply for all turns, since not every model reads the act.
        turns.append(Turn(utterance, reply or None, key, kind=act_name, template="any", number=index + 1, video=scene))
        yield Dialog(scene, tuple(turns), caption=caption, first_asked=index)


def _act_text(act: dict[str, Any]) -> str:
    """An act as text, such as `INFORM:GET, slot values: (size: M), objects: (33, 37)`.

    The order of a JSON object's keys means nothing, and tools change it, so the text has an order of its own.
    """
    attributes = act.get("act_attributes")
    key_order = list(_ATTRIBUTE_ORDER)
    if isinstance(attributes, dict) and isinstance(attributes.get("objects"), list):
        key_order += [f"Object ID: {number}" for number in attributes["objects"]]
    return _as_words([act.get("act"), attributes], key_order, depth=0)


def _as_words(value: Any, key_order: list[str], depth: int) -> str:
    """A JSON value as text, without its empty parts. Keys come in `key_order`, and any others alphabetically."""
    if value is None:
        return ""
    if not isinstance(value, dict | list):
        return str(value)
    if depth >= _MAX_ACT_DEPTH:
        return json.dumps(value, sort_keys=True)

    if isinstance(value, dict):
        keys = [key for key in dict.fromkeys(key_order) if key in value]
        keys += sorted(value.keys() - keys)
        labelled = [(f"{key.replace('_', ' ')}: ", value[key]) for key in keys]
    else:
        labelled = [("", entry) for entry in value]
    parts = []
    for label, entry in labelled:
        text = _as_words(entry, key_order, depth + 1)
        if text:
            parts.append(label + text)

    joined = ", ".join(parts)
    if parts and depth > 1:  # the act and its attributes need no brackets
        return f"({joined})"
    return joined


def _number(entry: dict[str, Any], key: str, place: str) -> int:
    text = as_id(entry[key], f"{place}: {key}")
    if not text.isdecimal() or len(text) > 18:
        raise UserError(f"{place}: {key} must be a whole number, not {text[:20]!r}.")
    return int(text)
