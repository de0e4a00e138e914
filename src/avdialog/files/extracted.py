"""The files that `extract` writes, which know their origin.

<stream>/<video>.npz      `rows.npy` and `record.json`
transcript/<video>.json   the record alone
"""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, TypeAdapter

from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json
from avdialog.files.formats import check_stamp, stamp
from avdialog.files.text import read_json

RECORD_MEMBER = "record.json"
TRANSCRIPT = "transcript"  # its name among the extractors, and its folder

Origin = dict[str, Any]  # the settings of an extractor that shape what it gives


class Record(NamedTuple):
    """What made a file of features, and from what."""

    origin: Origin
    source: str  # a fingerprint of the video file
    seconds: FiniteFloat
    times: list[FiniteFloat] | None = None  # the second that each row stands for; None for rows with no order in time
    text: str | None = None  # a transcript's


_RECORD = TypeAdapter(Record)


class Stream(NamedTuple):
    """One video's rows of one stream."""

    rows: np.ndarray
    record: Record | None = None  # None for features from elsewhere


def write_extracted(path: Path, rows: np.ndarray, record: Record) -> None:
    content = stamp("features") | record._asdict()
    if path.suffix == ".json":
        write_json(path, content)
        return
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(RECORD_MEMBER, json.dumps(content))
        with archive.open("rows.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, rows)


def read_record(path: Path) -> Record | None:
    """The record of a file that `extract` wrote; None for one that another program made."""
    try:
        if path.suffix.lower() == ".json":
            content = read_json(path)
        elif path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if RECORD_MEMBER not in archive.namelist():
                    return None
                content = json.loads(archive.read(RECORD_MEMBER))
        else:
            return None
        check_stamp(content, "features", path)
        return _RECORD.validate_python([content[field] for field in Record._fields])
    except (zipfile.BadZipFile, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged: its record lacks an entry, or has one of the wrong type.") from error


def describe_origin(origin: Origin | None) -> str:
    if origin is None:
        return "features that avdialog did not extract (such as the organisers' I3D)"
    details = ", ".join(f"{key} = {value}" for key, value in origin.items() if key != "model")
    return f"features from {origin['model']} ({details})"
