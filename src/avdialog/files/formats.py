"""Stored formats' versions, fingerprints of values and of files, and pickles that cannot run code."""

import hashlib
import json
import pickle
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from avdialog.errors import UserError
from avdialog.files.atomic import write_text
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


# Telling whether a file has changed: cheaply by its state, or surely by its content.

KNOWN_HASHES = Path(constants.HF_ASSETS_CACHE, "avdialog", "hashes")
LARGE_BYTES = 1 << 20  # a smaller file is read faster than its hash is kept
SETTLED_SECONDS = 2  # a file system's clock may be too coarse to show a second write within them


def file_state(path: Path) -> list[int] | None:
    """The file's size and times, which any write or copy changes; None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]  # a program can set mtime back, but not ctime


def content_id(path: Path) -> str:
    """A hash of the whole file. That of a large one is remembered until its state changes."""
    known = KNOWN_HASHES / fingerprint([path.resolve(), file_state(path)], 32)
    with suppress(OSError):
        return known.read_text()
    try:
        status = path.stat()
        is_settled = time.time() - status.st_ctime > SETTLED_SECONDS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if status.st_size > LARGE_BYTES and is_settled:
        with suppress(UserError):  # with a cache that is read-only, the file is read each time
            write_text(known, digest)
    return digest
