"""SIMMC 2.0's response generation (Kottur et al., EMNLP 2021): an assistant's replies to a shopper in a scene.

The rules let a model read the earlier turns' text, the current utterance, the scene, and the act of the reply that it
is to write. Each turn is therefore a dialog of its own, with that scene as its video and that act as its caption.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from avdialog.config.settings import Settings
from avdialog.errors import UserError
from avdialog.files.text import as_text, read_json
from avdialog.scoring.sentence_bleu import sentence_bleu
from avdialog.scoring.statistics import Scored
from avdialog.tasks.base import Answer, Dialog, Turn
from avdialog.tasks.questions import QuestionTask, Reference, as_id, entries

# On `devtest`. MST-MIXER's paper gives 44.7, but names neither its split nor its scorer.
PUBLISHED = {"GPT-2 baseline (2021)": 0.192, "MTN (2021)": 0.217, "Kakao Enterprise (2021)": 0.285}

# The scenes whose pictures are corrupt in the official download.
CORRUPT_SCENES = ("cloth_store_1416238_woman_4_8", "cloth_store_1416238_woman_19_0", "cloth_store_1416238_woman_20_6")


class SimmcTask(QuestionTask):
    """The organisers' `simmc2_dials_dstc10_*.json`. Every turn is asked; in `teststd`, only those with no reply."""

    benchmark = "simmc2"
    metrics = ("BLEU", "Exact")
    shares_videos = allows_partial = True
    where_to_get = "The GitHub repository facebookresearch/simmc2 has the dialogs and the scenes' pictures."

    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, dict) and "dialogue_data" in content

    @classmethod
    def read_references(cls, path: Path) -> Iterator[Reference]:
        for dialog, act in _turns(path):
            question, answer, key = dialog.turns[-1]
            # Intervals resample dialogs, and the floor is one reply for all turns, since not every model reads the act.
            yield Reference(key, key.rpartition("/")[0], question, answer, act, template="any", turn=len(dialog.turns))

    def read(self, source: Path) -> Iterator[Dialog]:
        dialogs = [dialog for dialog, _ in _turns(source)]
        self._scenes = {dialog.turns[-1].id: dialog.video for dialog in dialogs}
        hidden = [dialog for dialog in dialogs if dialog.turns[-1].answer is None]
        is_teststd = len(hidden) == sum(len(dialog.turns) == 1 for dialog in dialogs)  # each dialog ends so
        return iter(hidden if is_teststd else dialogs)

    def videos_of(self, dialog: Dialog) -> list[str]:
        return [self._scenes.get(turn.id, dialog.video) for turn in dialog.turns]

    def marks(self, settings: Settings) -> list[str]:
        reads_act = "caption" in settings.input.descriptions("caption", "summary") and not self.settings.transcripts
        return ["with-act" if reads_act else "without-act"]

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        predictions: dict[str, list[dict[str, Any]]] = {}
        for dialog, answer in zip(dialogs, answers, strict=True):
            name, _, turn = dialog.turns[-1].id.rpartition("/")
            predictions.setdefault(name, []).append({"turn_id": int(turn), "response": answer.text})
        return [{"dialog_id": int(name), "predictions": turns} for name, turns in predictions.items()]

    @classmethod
    def read_answers(cls, content: Any, path: Path, references: dict[str, Reference]) -> dict[str, str]:
        answers: dict[str, str] = {}
        dialogs = [content] if isinstance(content, dict) else content  # one on each line, of which there is just one
        for place, dialog in entries(dialogs, str(path), "dialog_id", "predictions", name="dialog"):
            for here, turn in entries(dialog["predictions"], place, "turn_id", name="prediction"):
                key = f"{_number(dialog, 'dialog_id', place)}/{_number(turn, 'turn_id', here)}"
                if "response" not in turn or key in answers:
                    raise UserError(f"{here} {'repeats an earlier turn' if key in answers else 'has no response'}.")
                answers[key] = as_text(turn["response"], f"{here}: response")
        return answers

    @classmethod
    def value(cls, reference: Reference, answer: str) -> float:
        return sentence_bleu(answer, reference.answer or "")

    @classmethod
    def published(cls, scored: Scored, path: Path) -> dict[str, dict[str, float]]:
        return {name: {"BLEU": value} for name, value in PUBLISHED.items() if "devtest" in path.name}

    @classmethod
    def annotate(cls, scored: Scored) -> None:
        values = scored.statistics["BLEU"].each()
        error = float(values.std() / np.sqrt(len(values)))  # over turns, as published
        scored.extras["standard_error"] = {"BLEU": error}


def _turns(path: Path) -> Iterator[tuple[Dialog, str]]:
    """Each turn as a dialog that holds only what the rules allow, and the name of its act."""
    content = read_json(path)
    if not SimmcTask.recognises(content):
        raise UserError(f'{path} has no "dialogue_data", so it is not a file of SIMMC 2.0.')
    keys = "dialogue_idx", "scene_ids", "dialogue"
    for place, entry in entries(content["dialogue_data"], str(path), *keys, name="dialog"):
        name, scenes = _number(entry, "dialogue_idx", place), entry["scene_ids"]
        if not isinstance(scenes, dict) or not scenes.get("0"):
            raise UserError(f'{place}: scene_ids must name the first scene, as {{"0": "name"}}.')
        dialog = Dialog("", ())
        for index, (here, turn) in enumerate(entries(entry["dialogue"], place, "transcript", name="turn")):
            if dialog.turns and dialog.turns[-1].answer is None:
                raise UserError(f"{here} follows a turn with no system_transcript. Only the last may lack it.")
            if "turn_idx" in turn and _number(turn, "turn_idx", here) != index:
                raise UserError(f"{here} has the turn_idx {turn['turn_idx']}; turns must count up from 0.")
            said, reply = (as_text(turn.get(k), f"{here}: {k}").strip() for k in ("transcript", "system_transcript"))
            act = turn.get("system_transcript_annotated") or {}
            if not isinstance(act, dict):
                raise UserError(f"{here}: system_transcript_annotated must be an object.")
            dialog = Dialog(
                as_text(scenes.get(str(index)), f"{place}: scene_ids").removeprefix("m_") or dialog.video,  # as its PNG
                (*dialog.turns, Turn(said, reply or None, f"{name}/{index}")),
                caption=as_text(_in_words([act.get("act"), act.get("act_attributes")]), f"{here}: the act"),
                first_asked=index,
            )
            yield dialog, as_text(act.get("act"), f"{here}: the act")


def _in_words(value: Any, depth: int = 0) -> str:
    """An act as text, such as `INFORM:GET, slot values: (size: M), objects: (33, 37)`."""
    if isinstance(value, dict) and depth < 8:
        parts = [f"{key.replace('_', ' ')}: {text}" for key, v in value.items() if (text := _in_words(v, depth + 1))]
    elif isinstance(value, list) and depth < 8:
        parts = [text for entry in value if (text := _in_words(entry, depth + 1))]
    else:
        return "" if value is None else str(value)
    return f"({', '.join(parts)})" if depth > 1 and parts else ", ".join(parts)


def _number(entry: dict[str, Any], key: str, place: str) -> int:
    if not (text := as_id(entry[key], f"{place}: {key}")).isdecimal() or len(text) > 18:
        raise UserError(f"{place}: {key} must be a whole number, not {text[:20]!r}.")
    return int(text)
