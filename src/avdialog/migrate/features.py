"""Older features and stores, and the ids that older runs made of their data."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.errors import UserError
from avdialog.files.formats import fingerprint, read_pickle
from avdialog.files.text import read_json

if TYPE_CHECKING:
    from avdialog.data.dataset import DialogDataset
    from avdialog.data.sampler import StepSampler
    from avdialog.training.data import TrainingData


def _features_from_format_1(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before 0.3.0, a record did not say where its video was. An origin's weights stay unknown."""
    return {"file": None} | content


def _store_from_format_1(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Such a store also holds tokens, which nothing reads. Its files' checksums stand for its features."""
    return content | {"features": fingerprint(content.get("checksums"))}


def data_ids_up_to_date(
    plan: str, validation: str | None, data: "TrainingData", sampler: "StepSampler"
) -> tuple[str, str | None]:
    """A checkpoint's ids of its plan and its validation data: today's, if it recorded those of the same data.

    Up to 0.3.0 they were made from the checksums of a store in format 1.
    """
    training_checksums = [_checksums_in_format_1(dataset) for dataset in data.training]
    if plan == fingerprint([training_checksums, len(sampler), sampler.effective_batch]):
        plan = data.plan(sampler)
    validation_checksums = {name: _checksums_in_format_1(dataset) for name, dataset in data.validation.items()}
    if validation == fingerprint(validation_checksums):
        validation = data.validation_id()
    return plan, validation


def _checksums_in_format_1(dataset: "DialogDataset") -> dict[str, Any]:
    """Those of the store's files, and from 0.3.0 on, of what training read beside the store."""
    checksums: dict[str, Any] = dataset.store.manifest.checksums | {"dialogs.pkl": _old_pickle_checksum(dataset)}
    settings = dataset.layout.settings
    task = dataset.task
    dialogs = dataset.dialogs()
    options = [task.options(dialog) for dialog in dialogs if task.options(dialog)]
    if options and (settings.decode.choices or task.usual_choices) != "likelihood":
        checksums["options"] = fingerprint(options)
    if dataset.learns_spans or settings.train.objective != "supervised":
        targets: list[Any] = [(task.own_answers(dialog), task.rejected(dialog)) for dialog in dialogs]
        if dataset.learns_spans or any(reward.path == "IoU" for reward in settings.rewards.values()):
            targets += [(task.spans(dialog), dataset.timeline(dialog.video)) for dialog in dialogs]
        checksums["targets"] = fingerprint(targets)
    return checksums


def _old_pickle_checksum(dataset: "DialogDataset") -> int:
    """The checksum of the dialogs.pkl that a store in format 1 had for this data.

    A pickle's bytes also tell which equal strings were one object, so the old file itself is taken if it is there.
    """
    content = _old_pickle_content(dataset)
    for path in sorted(dataset.store.folder.parent.glob("store-*/manifest.json")):
        with suppress(UserError):
            manifest = read_json(path)
            if manifest["version"] == 1 and read_pickle(path.with_name("dialogs.pkl")) == content:
                return manifest["checksums"]["dialogs.pkl"]
    return zlib.crc32(pickle.dumps(content, protocol=5))


def _old_pickle_content(dataset: "DialogDataset") -> dict[str, Any]:
    store = dataset.store
    dialogs = []
    tokens = []
    for dialog in store.dialogs:
        turns = [(turn.question, turn.answer, turn.id) for turn in dialog.turns]
        dialogs.append((dialog.video, turns, dialog.caption, dialog.summary, dialog.first_asked))
        ids = dataset.layout.vocabulary.encode_dialog(dialog)
        tokens.append((ids.questions, ids.answers, ids.caption, ids.summary))
    return {
        "dialogs": dialogs,
        "tokens": tokens,
        "extents": {video: [tuple(extent) for extent in extents] for video, extents in store.extents.items()},
        "timelines": {video: tuple(timeline) for video, timeline in store.timelines.items()},
    }


MIGRATIONS: dict[str, Callable[[dict[str, Any], Path], dict[str, Any]]] = {
    "features": _features_from_format_1,
    "store": _store_from_format_1,
}
