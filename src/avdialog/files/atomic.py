"""Files and folders that appear whole or not at all, and locks between commands."""

import json
import logging
import os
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
    """Yield a path beside `target` to make a file or folder at, which then takes the target's place."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for path in draft.rglob("*") if draft.is_dir() else [draft]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        _remove(draft)


def remove_drafts(folder: Path, *names: str) -> None:
    """Clear what a killed command left half-written, of these targets or of all. They must be the caller's alone."""
    drafts = list(folder.glob(".*.partial"))
    if names:
        drafts = [draft for draft in drafts if draft.name[1:].rsplit(".", 2)[0] in names]
    else:
        drafts += folder.glob(".tmp??????")  # safetensors' own
    for draft in drafts:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


@contextmanager
def locked(target: Path, wait: bool) -> Iterator[None]:
    """Keep other commands away from `target`. The system frees the lock of a process that is killed."""
    target = target.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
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


def locked_by_first_process(target: Path) -> AbstractContextManager[None]:
    """For a command that a launcher may have started several times over."""
    return locked(target, wait=False) if os.environ.get("RANK", "0") == "0" else nullcontext()
