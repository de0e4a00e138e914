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
    temporary = scratch / f"temporary{target.suffix}"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        yield temporary
        _flush_to_disk(temporary)  # or a power cut could leave the new name on empty files
        temporary.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush_to_disk(written: Path) -> None:
    paths = written.rglob("*") if written.is_dir() else [written]
    for path in paths:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def remove_temporary_files(folder: Path, *names: str) -> None:
    """Remove the temporary files that `replacing` left in a folder when its process was killed.

    With `names`, only those of these targets are removed. No other process may be writing the targets.
    """
    wanted = {_short_name(name) for name in names}
    for path in folder.glob(".*.partial"):
        match = re.fullmatch(r"\.(?P<target>.+)\.\d+\.partial", path.name)
        if not match or (names and match["target"] not in wanted):
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _short_name(name: str) -> str:
    """The name, or its hash if a prefix and a suffix might take it past the file system's limit."""
    encoded = os.fsencode(name)
    return name if len(encoded) < 100 else hashlib.sha256(encoded).hexdigest()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_lines(path: Path, records: list[Any]) -> None:
    """Write JSON lines."""
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_lines(path: Path, records: list[Any]) -> None:
    """Append records to a file of JSON lines."""
    text = "".join(json.dumps(record) + "\n" for record in records)
    try:
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            last_byte = file.read()
            if last_byte not in (b"", b"\n"):  # a killed process left half a line
                text = "\n" + text
            file.write(text.encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[Any]:
    """The records of a file of JSON lines, without any half line that a killed process left."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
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
    except Timeout:
        return True
    except OSError:  # such as a folder that we may only read
        return False


def _lock_file(target: Path) -> Path:
    target = target.resolve()
    return target.with_name(f".{target.name}.lock")


def locked_by_first_process(target: Path) -> AbstractContextManager[None]:
    """Lock `target` in the first of a launcher's processes, and do nothing in the others."""
    if os.environ.get("RANK", "0") == "0":
        return locked(target, wait=False)
    return nullcontext()
