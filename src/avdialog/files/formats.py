"""Version numbers of what is stored, and short fingerprints."""

import hashlib
import json
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.text import read_json

VERSIONS = {"store": 1, "run": 1, "checkpoint": 1, "scores": 1, "features": 1}


class NewerFormatError(UserError):
    """Written by a later release: never to be rebuilt or overwritten."""


def stamp(kind: str) -> dict[str, Any]:
    return {"format": kind, "version": VERSIONS[kind]}


def check_stamp(record: Any, kind: str, path: Path) -> None:
    if not isinstance(record, dict) or record.get("format") != kind or not isinstance(record.get("version"), int):
        raise UserError(f"{path} does not describe an avdialog {kind}.")
    if record["version"] > VERSIONS[kind]:
        raise NewerFormatError(
            f"{path} is in {kind} format {record['version']}, from a newer avdialog; "
            f"this one reads up to format {VERSIONS[kind]}. Upgrade avdialog."
        )


def read_stamped(path: Path, kind: str) -> dict[str, Any]:
    record = read_json(path)
    check_stamp(record, kind, path)
    return record


def fingerprint(value: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
