"""The files that `extract` writes. Each has a record of what made it, and from which video.

<stream>/<video>.npz      `rows.npy` and `record.json`
transcript/<video>.json   the record alone
"""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import FiniteFloat, TypeAdapter

from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json
from avdialog.files.formats import check_stamp, stamp
from avdialog.files.text import read_json
from avdialog.files.videos import RENAME_ADVICE, fingerprint_of, is_file_name, is_on_disk, is_picture

RECORD_MEMBER = "record.json"
TRANSCRIPT = "transcript"  # its name among the extractors, and its folder

Origin = dict[str, Any]  # the settings of an extractor that shape what it gives

_PUBLISHED_STREAMS = {
    "i3d_rgb": "appearance, by I3D",
    "i3d_flow": "motion, by I3D on optical flow",
    "sam": "objects, by Segment Anything",
    "vggish": "sound, by VGGish",
}
_KINDS = {
    "frames": "what frames show",
    "differences": "changes between frames",
    "clips": "motion in short clips",
    "objects": "objects in a frame",
    "sound": "the sound track",
    "tower": "the frames as tokens",
    "audio_tower": "the sound track as tokens",
}


class Record(NamedTuple):
    """What made a file of features, and from what."""

    origin: Origin
    source: str  # a fingerprint of the video file
    seconds: FiniteFloat
    times: list[FiniteFloat] | None = None  # the second that each row stands for; None for rows with no order in time
    text: str | None = None  # a transcript's
    file: str | None = None  # where the video file was, relative to the folder of this record; 0.2.0 did not say


_RECORD = TypeAdapter(Record)


class Stream(NamedTuple):
    """One video's features in one stream."""

    rows: np.ndarray
    record: Record | None = None  # None for features from elsewhere


def write_extracted(path: Path, rows: np.ndarray, record: Record) -> None:
    content = stamp("features") | record._asdict()
    if path.suffix == ".json":
        write_json(path, content)
        return
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(RECORD_MEMBER, json.dumps(content))
        with archive.open("rows.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, rows)


def read_record(path: Path) -> Record | None:
    """The record of a file that `extract` wrote; None for one that another program made."""
    try:
        content = _record_content(path)
        if content is None:
            return None
        check_stamp(content, "features", path)
        content.setdefault("file", None)
        return _RECORD.validate_python([content[field] for field in Record._fields])
    except (zipfile.BadZipFile, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged: its record lacks an entry, or has one of the wrong type.") from error


def _record_content(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return read_json(path) or {}  # a file that holds `null` is no record either
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if RECORD_MEMBER not in archive.namelist():
            return None
        return json.loads(archive.read(RECORD_MEMBER))


def path_for_record(video: Path, features_file: Path) -> str:
    """The video's path as a record holds it. It is relative, so that it stays true when a workspace moves."""
    video = video.resolve()
    folder = features_file.parent.resolve()
    if video.drive != folder.drive:  # on Windows, no relative path leads there
        return str(video)
    return os.path.relpath(video, folder)


def recorded_video(features_file: Path, record: Record) -> Path | None:
    """Where the video was that the features were made from, if the record says."""
    if record.file is None:
        return None
    return (features_file.parent / record.file).resolve()


def check_made_from(features_file: Path, record: Record, file: str) -> None:
    """Refuse features that were not made from `file`, as far as that can be told. A bare name passes."""
    if not is_file_name(file):
        return
    made_from = recorded_video(features_file, record)
    found = _find_on_disk(file, near=made_from)
    if found:
        is_other = fingerprint_of(found) != record.source
    else:
        is_other = made_from is not None and is_picture(file) != is_picture(made_from.name)
    if not is_other:
        return
    if found and found.resolve() == made_from:
        raise UserError(f"{found} has changed since {features_file} was made. Run `avdialog extract` on it again.")
    raise UserError(
        f"{features_file} was made from {made_from or 'another file of that name'}, not from {found or file}. "
        f"{RENAME_ADVICE}"
    )


def _find_on_disk(file: str, near: Path | None) -> Path | None:
    """The file, from the current folder or from one above `near`: a table's paths often start at a folder of videos."""
    folders = [Path()]
    if near:
        folders += near.parents
    for folder in folders:
        if is_on_disk(folder / file):
            return folder / file
    return None


def describe_stream(name: str, origin: Origin | None) -> str:
    """What a stream tells a model, for a reader who does not know its name."""
    if origin is None:
        return _PUBLISHED_STREAMS.get(name, "features from elsewhere")
    return f"{_KINDS.get(origin.get('kind', ''), 'features')}, by {Path(origin['model']).name}"


def describe_origin(origin: Origin | None) -> str:
    if origin is None:
        return "features that avdialog did not extract (such as the organisers' I3D)"
    details = ", ".join(f"{key} = {value}" for key, value in origin.items() if key != "model")
    return f"features from {origin['model']} ({details})"
