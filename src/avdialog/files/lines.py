"""Files of one JSON record on each line, which grow as a command goes on."""

import json
from pathlib import Path
from typing import Any

from avdialog.errors import UserError


def append_lines(path: Path, records: list[Any]) -> None:
    try:
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            start = "" if file.read() in (b"", b"\n") else "\n"  # after a line that a kill cut short
            file.write((start + "".join(json.dumps(record) + "\n" for record in records)).encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def read_lines(path: Path) -> list[Any]:
    """The records, less any that a kill cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records
