"""Stored formats: their version numbers, short fingerprints, and pickles that cannot run code."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avdialog.errors import UserError
from avdialog.files.text import read_own_json

VERSIONS = {
    "run": 4,
    "checkpoint": 2,
    # What an evaluation writes.
    "scores": 2,
    "details": 2,
    "sheets": 1,
    # What a model reads.
    "store": 2,
    "features": 2,
}


class NewerFormatError(UserError):
    """A file from a later release, which must never be rebuilt or overwritten."""


def stamp(kind: str) -> dict[str, Any]:
    """The entries that name a stored file's format and version."""
    return {"format": kind, "version": VERSIONS[kind]}


def check_stamp(record: Any, kind: str, path: Path) -> None:
    """Refuse a record that is not of this kind, or that a later release wrote."""
    if not isinstance(record, dict) or record.get("format") != kind or not isinstance(record.get("version"), int):
        raise UserError(f"{path} does not describe an avdialog {kind}.")
    if record["version"] > VERSIONS[kind]:
        raise NewerFormatError(
            f"{path} is in {kind} format {record['version']}, from a newer avdialog; "
            f"this one reads up to format {VERSIONS[kind]}. Upgrade avdialog."
        )


def read_stamped(path: Path, kind: str) -> dict[str, Any]:
    record = read_own_json(path)
    check_stamp(record, kind, path)
    return record


def fingerprint(value: Any, length: int = 12) -> str:
    """A short hash of a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def read_pickle(path: Path, allowed: Mapping[str, Any] | None = None) -> Any:
    """Unpickle built-in types only, and the `module.name` entries of `allowed`."""

    class AllowListUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allowed is None or f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
            return allowed[f"{module}.{name}"]

    try:
        with path.open("rb") as file:
            return AllowListUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"Cannot read the pickle {path}: {error or type(error).__name__}.") from error
