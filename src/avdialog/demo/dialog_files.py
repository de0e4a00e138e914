"""Synthetic dialogs in the organisers' file formats."""

from pathlib import Path
from typing import Any, NamedTuple

from avdialog.files.atomic import write_json
from avdialog.files.dialogs import UNDISCLOSED


class Topic(NamedTuple):
    source: str  # a stream, "caption" or "history"
    question: str
    answer: str
    values: list[str]


class Asked(NamedTuple):
    dialog: dict[str, Any]
    turn: int
    references: list[str]

    def up_to_it(self, answer: Any, **more: Any) -> dict[str, Any]:
        *history, last = self.dialog["dialog"][: self.turn + 1]
        return self.dialog | {"dialog": [*history, last | {"answer": answer, **more}]}


def write_dialogs(path: Path, dialogs: list[dict[str, Any]]) -> None:
    write_json(path, {"type": "scene_aware_dialog", "version": "synthetic", "dialogs": dialogs})


def write_training(raw: Path, train: list[dict[str, Any]], val: list[dict[str, Any]]) -> list[str]:
    """Gives the training text."""
    write_dialogs(raw / "train_set4DSTC7-AVSD.json", train)
    write_dialogs(raw / "valid_set4DSTC7-AVSD.json", val)
    described = [dialog.get(key, "") for dialog in train for key in ("caption", "summary")]
    return described + [text for dialog in train for turn in dialog["dialog"] for text in turn.values()]


def write_test(raw: Path, dstc: int, questions: list[Asked]) -> None:
    """The questions of DSTC7 or 8, and their references in COCO's layout."""
    write_dialogs(raw / f"test_set4DSTC{dstc}-AVSD.json", [asked.up_to_it(UNDISCLOSED) for asked in questions])
    images = [{"name": f"{asked.dialog['image_id']}_{asked.turn}", "id": n} for n, asked in enumerate(questions, 1)]
    texts = [(n, text) for n, asked in enumerate(questions, 1) for text in asked.references]
    annotations = [{"image_id": n, "id": k, "caption": text} for k, (n, text) in enumerate(texts, 1)]
    write_json(raw / f"test_set4DSTC{dstc}-AVSD_multiref.json", {"images": images, "annotations": annotations})
