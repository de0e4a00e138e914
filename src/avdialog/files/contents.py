"""Telling whether a file has changed: cheaply by its state, or surely by its content."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from avdialog.errors import UserError
from avdialog.files.atomic import write_text
from avdialog.files.formats import fingerprint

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
