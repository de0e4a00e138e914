"""Readers turn a source into dialogs: `read(source, split, settings) -> Iterable[Dialog]`."""

import logging
from dataclasses import replace
from pathlib import Path

from avdialog.config.plugins import plugin
from avdialog.config.settings import DatasetSettings, Split
from avdialog.data.dialog import Dialog, Turn
from avdialog.errors import UserError

log = logging.getLogger(__name__)

READERS = {
    "avsd": "avdialog.data.readers.avsd.read",
    "nextqa": "avdialog.data.readers.nextqa.read",
    "table": "avdialog.data.readers.table.read",
    "turn_pickles": "avdialog.published.turn_pickles.read",
}


def read_dialogs(source: Path, split: Split, settings: DatasetSettings) -> list[Dialog]:
    read = plugin("dataset.reader", settings.reader, READERS)
    dialogs = [_checked(dialog, settings.reader) for dialog in read(source, split, settings)]
    if settings.transform:
        transform = plugin("dataset.transform", settings.transform, {})
        kept = [_checked(dialog, settings.transform) for dialog in map(transform, dialogs) if dialog is not None]
        if len(kept) < len(dialogs):
            log.info(
                "%s dropped %d of the %d dialogs of %s.",
                settings.transform,
                len(dialogs) - len(kept),
                len(dialogs),
                source,
            )
        dialogs = kept
    if not dialogs:
        raise UserError(f"{source} holds no dialogs.")
    return dialogs


def _checked(dialog: object, maker: str) -> Dialog:
    if not isinstance(dialog, Dialog):
        raise UserError(f"{maker} must give avdialog.Dialog objects, not {type(dialog).__name__}.")
    return replace(dialog, video=str(dialog.video), turns=tuple(Turn(*turn) for turn in dialog.turns))
