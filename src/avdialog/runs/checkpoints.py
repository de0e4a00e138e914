"""What a checkpoint says about itself. Each is one safetensors file, whose header holds that record."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from avdialog.errors import UserError
from avdialog.files.formats import check_stamp, fingerprint


@contextmanager
def open_checkpoint(path: Path, framework: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its record."""
    try:
        with safe_open(path, framework) as file:
            metadata = file.metadata() or {}
            record = json.loads(metadata.get("record", "null"))
            check_stamp(record, "checkpoint", path)
            yield file, record
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise UserError(f"The checkpoint {path} is damaged or unreadable: {error}.") from error


def read_checkpoint_record(path: Path) -> dict[str, Any]:
    with open_checkpoint(path, "numpy") as (_, record):
        return record


def read_progress(path: Path) -> dict[str, Any]:
    """Where in training a checkpoint was made. An imported or averaged one has no such record."""
    return read_checkpoint_record(path).get("progress", {})


def is_complete(path: Path) -> bool:
    """False if it may lack weights that never trained. Before 0.3.0, those were drawn from the seed again."""
    record = read_checkpoint_record(path)
    return "checksum" in record and record.get("complete", True)


def weights_fingerprint(path: Path) -> str:
    """What tells a checkpoint's weights from others: their checksum, or before 0.3.0, where in training they are."""
    record = read_checkpoint_record(path)
    return record.get("checksum") or fingerprint(record, 16)
