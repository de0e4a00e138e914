"""Writing so that nothing is lost: files that appear whole or not at all, logs of JSON lines, and locks."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from avdialog.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at, which then takes the place of `target`."""
    scratch = target.with_name(f".{_short_name(target.name)}.{os.getpid()}.partial")
    draft = scratch / f"draft{target.suffix}"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        yield draft
        for path in draft.rglob("*") if draft.is_dir() else [draft]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_drafts(folder: Path, *names: str) -> None:
    """Remove what a killed command left half-written, of these targets or of all. They must be the caller's alone."""
    wanted = set(map(_short_name, names))
    for draft in folder.glob(".*.partial"):
        ours = re.fullmatch(r"\.(.+)\.\d+\.partial", draft.name)
        if ours and (not names or ours[1] in wanted):
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink()


def _short_name(name: str) -> str:
    """A name with room for a prefix and a suffix within the file system's limit."""
    return name if len(os.fsencode(name)) < 100 else hashlib.sha256(os.fsencode(name)).hexdigest()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def append_lines(path: Path, records: list[Any]) -> None:
    """Append records to a file of JSON lines."""
    try:
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            start = "" if file.read() in (b"", b"\n") else "\n"  # after a line that a kill cut short
            file.write((start + "".join(json.dumps(record) + "\n" for record in records)).encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[Any]:
    """The records of a file of JSON lines, less any that a kill cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


@contextmanager
def locked(target: Path, wait: bool) -> Iterator[None]:
    """Keep other commands away from `target`. The system frees the lock of a process that is killed."""
    lock = FileLock(_lock_file(target))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise UserError(f"Another command is writing to {target}.") from None
        log.info("Waiting for another process, which is writing %s.", target)
        lock.acquire()
    except OSError as error:
        raise UserError(f"Cannot write in {target.parent}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(target: Path) -> bool:
    """Whether a command holds the lock on `target` now."""
    if not _lock_file(target).exists():
        return False
    try:
        with FileLock(_lock_file(target), blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _lock_file(target: Path) -> Path:
    return target.resolve().with_name(f".{target.resolve().name}.lock")


def locked_by_first_process(target: Path) -> AbstractContextManager[None]:
    """Lock `target` in the first of a launcher's processes, and do nothing in the others."""
    return locked(target, wait=False) if os.environ.get("RANK", "0") == "0" else nullcontext()
