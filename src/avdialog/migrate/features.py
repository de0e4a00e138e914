"""Older features and stores, and the ids that older runs made of their data."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.errors import UserError
from avdialog.files.formats import fingerprint, read_pickle
from avdialog.tasks.avsd import AvsdTask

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
    for with_ids in (True, False):  # before 0.3.0, a table's turns had none
        training = [_checksums_in_format_1(dataset, with_ids) for dataset in data.training]
        if plan == fingerprint([training, len(sampler), sampler.effective_batch]):
            plan = data.plan(sampler)
        validating = {name: _checksums_in_format_1(dataset, with_ids) for name, dataset in data.validation.items()}
        if validation == fingerprint(validating):
            validation = data.validation_id()
    return plan, validation


def _checksums_in_format_1(dataset: "DialogDataset", with_ids: bool) -> dict[str, Any]:
    """Those of the store's files, and from 0.3.0 on, of what training read beside the store."""
    checksums: dict[str, Any] = dict(dataset.store.manifest.checksums)
    checksums["dialogs.pkl"] = _old_pickle_checksum(dataset, with_ids)
    settings = dataset.layout.settings
    turns = [dialog.last for dialog in dataset.dialogs()]
    options = [turn.options for turn in turns if turn.options]
    if options and (settings.decode.choices or dataset.task.usual_choices) != "likelihood":
        checksums["options"] = fingerprint(options)
    if dataset.learns_spans or settings.train.objective != "supervised":
        targets: list[Any] = [(turn.references, turn.rejected) for turn in turns]
        if dataset.learns_spans or any(reward.path == "IoU" for reward in settings.rewards.values()):
            targets += _spans_in_format_1(dataset)
        checksums["targets"] = fingerprint(targets)
    return checksums


def _spans_in_format_1(dataset: "DialogDataset") -> list[Any]:
    """Each turn's spans and timeline. In a file of dialogs, a video's equal rounds all had the last one's spans."""
    by_text: dict[tuple[str, str, str | None], Any] = {}
    if isinstance(dataset.task, AvsdTask):
        for dialog in dataset.store.dialogs:
            by_text |= {(dialog.video, turn.question, turn.answer): turn.spans for turn in dialog.turns if turn.spans}
    targets = []
    for dialog in dataset.dialogs():
        turn = dialog.last
        spans = by_text.get((dialog.video, turn.question, turn.answer), turn.spans)
        targets.append((spans, dataset.timeline(dialog.video)))
    return targets


def _old_pickle_checksum(dataset: "DialogDataset", with_ids: bool) -> int:
    """The checksum of the dialogs.pkl that a store in format 1 had for this data.

    A pickle's bytes also tell which equal strings were one object, so the old file itself is taken if it is there.
    """
    content = _old_pickle_content(dataset, with_ids)
    for path in sorted(dataset.store.folder.parent.glob("store-*/dialogs.pkl")):
        with suppress(UserError):
            if read_pickle(path) == content:
                return zlib.crc32(path.read_bytes())
    return zlib.crc32(pickle.dumps(content, protocol=5))


def _old_pickle_content(dataset: "DialogDataset", with_ids: bool) -> dict[str, Any]:
    store = dataset.store
    has_ids = with_ids or dataset.settings.reader != "table"
    dialogs = []
    tokens = []
    for dialog in store.dialogs:
        turns = [(turn.question, turn.answer, turn.id if has_ids else "") for turn in dialog.turns]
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
