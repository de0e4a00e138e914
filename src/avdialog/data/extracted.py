"""The files that `extract` writes. Each has a record of what made it, and from which video.

<stream>/<video>.npz      `rows.npy` and `record.json`
transcript/<video>.json   the record alone
"""

import itertools
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, model_serializer

from avdialog.config.settings import TOWER_SHAPED_BY, ExtractorKind, Settings
from avdialog.errors import UserError
from avdialog.files.atomic import replacing
from avdialog.files.videos import RENAME_ADVICE, is_file_name, is_on_disk, is_picture, is_same_video, video_id
from avdialog.records import Record

RECORD_MEMBER = "record.json"
TRANSCRIPT = "transcript"  # its name among the extractors, and its folder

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


class Origin(BaseModel):
    """The extractor that made some features. Of its settings it has those that shape what its kind gives."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: ExtractorKind
    model: str
    seconds: float | None = None
    size: int | None = None
    frames: int | None = None
    fps: float | None = None
    pool: int | None = None
    points: int | None = None
    weights: str | None = None  # the id of the model's files, if it is known

    @model_serializer
    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    def at(self, model: str) -> Self:
        """The same origin, with its model in another place."""
        return self.model_copy(update={"model": model})

    def without_place(self) -> dict[str, Any]:
        """All but the model's name, which its weights make needless."""
        values = {name: value for name, value in self if name != "model"}
        if self.fps is None:  # so that ids stay those of releases that had no such setting
            del values["fps"]
        return values


def is_same_origin(first: Origin | None, second: Origin | None) -> bool:
    """Whether two origins give the same features. Models are told by their weights, or if unknown, by their names."""
    if first is None or second is None:
        return first is second
    if first.weights and second.weights:
        return first.without_place() == second.without_place()
    return dict(first, weights=None) == dict(second, weights=None)


class FeaturesRecord(Record):
    """What made a file of features, and from what."""

    format = "features"

    origin: Origin
    source: str  # the video's id
    file: str | None  # where the video was, relative to the folder of this record
    seconds: FiniteFloat
    times: list[FiniteFloat] | None  # the second that each row stands for; None for rows with no order in time
    text: str | None  # a transcript's


class Stream(NamedTuple):
    """One video's features in one stream."""

    rows: np.ndarray
    record: FeaturesRecord | None = None  # None for features from elsewhere
    file: Path | None = None  # the file of `extract`'s that holds just these rows, if there is one


def write_extracted(path: Path, rows: np.ndarray, record: FeaturesRecord) -> None:
    if path.suffix == ".json":
        record.write(path)
        return
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(RECORD_MEMBER, json.dumps(record.as_json()))
        with archive.open("rows.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, rows)


def read_record(path: Path) -> FeaturesRecord | None:
    """The record of a file that `extract` wrote; None for one that another program made."""
    if path.suffix.lower() == ".json":
        return FeaturesRecord.read(path)
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if RECORD_MEMBER not in archive.namelist():
                return None
            content = json.loads(archive.read(RECORD_MEMBER))
    except (zipfile.BadZipFile, ValueError) as error:
        raise UserError(f"{path} is damaged: its record cannot be read.") from error
    return FeaturesRecord.parse(content, path)


def path_for_record(video: Path, features_file: Path) -> str:
    """The video's path as a record holds it. It is relative, so that it stays true when a workspace moves."""
    video = video.resolve()
    folder = features_file.parent.resolve()
    if video.drive != folder.drive:  # on Windows, no relative path leads there
        return str(video)
    return os.path.relpath(video, folder)


def recorded_video(features_file: Path, record: FeaturesRecord) -> Path | None:
    """Where the video was that the features were made from, if the record says."""
    if record.file is None:
        return None
    return (features_file.parent / record.file).resolve()


def check_made_from(features_file: Path, record: FeaturesRecord, file: str) -> None:
    """Refuse features that were not made from `file`, as far as that can be told. A bare name passes."""
    if not is_file_name(file):
        return
    made_from = recorded_video(features_file, record)
    found = find_on_disk(file, near=made_from)
    if found:
        is_other = not is_same_video(video_id(found), record.source)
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


def check_one_version(records: Mapping[Path, FeaturesRecord]) -> None:
    """Refuse one video's files of features unless all were made from the same content."""
    for first, second in itertools.combinations(records, 2):
        if not is_same_video(records[first].source, records[second].source):
            raise UserError(
                f"{first} and {second} were made from different files, or from two versions of one. "
                "Run `avdialog extract` on the video again, for all streams."
            )


def find_on_disk(file: str, near: Path | None) -> Path | None:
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
    return f"{_KINDS.get(origin.kind, 'features')}, by {Path(origin.model).name}"


def describe_origin(origin: Origin | None) -> str:
    if origin is None:
        return "features that avdialog did not extract (such as the organisers' I3D)"
    details = ", ".join(f"{key} = {value}" for key, value in origin.as_json().items() if key != "model")
    return f"features from {origin.model} ({details})"


# Checks on what made a stream's features: one kind for all videos, and the kind that the backbone reads.

Origins = dict[str, Origin | None]  # by stream; None for features from elsewhere


def check_towers(origins: Origins, settings: Settings) -> None:
    """Refuse other tokens, for which the prompt would state the wrong frames, or which the backbone cannot read."""
    for name in settings.native_streams:
        if name not in origins:
            continue
        tower = settings.extractors[name]
        shaping = TOWER_SHAPED_BY if tower.kind == "tower" else ()
        expected = Origin(**tower.model_dump(include={"kind", "model", *shaping}))
        found = origins[name]
        if found and Path(found.model).name == Path(expected.model).name:  # the model's folder may have moved
            expected = expected.at(found.model)
        if not is_same_origin(found, expected):
            raise UserError(
                f"The stream {name} holds {describe_origin(found)}, and the settings ask for "
                f"{describe_origin(expected)}. Give `extract` the same settings as `train`."
            )


class OriginCheck:
    """A check that no stream mixes features of two origins."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._seen_in: dict[str, str] = {}

    def add(self, place: str, origins: Origins) -> None:
        for name, origin in origins.items():
            known = self.origins.get(name, origin)
            if not is_same_origin(origin, known):
                raise UserError(
                    f"The stream {name} mixes two kinds of features: {self._seen_in[name]} has "
                    f"{describe_origin(known)}, and {place} has {describe_origin(origin)}."
                )
            is_better_known = origin and known and origin.weights and not known.weights
            if name not in self.origins or is_better_known:
                self.origins[name] = origin
                self._seen_in[name] = place
