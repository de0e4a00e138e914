"""The processed store of one dialog file: its dialogs, and each video's rows once. It depends on no model.

store-<hash>/manifest.json   a `Manifest`
store-<hash>/dialogs.pkl     built-in types only
store-<hash>/<stream>.f32    little-endian float32 rows, one video after another
store-<hash>/checked.json    the files' sizes and times when their checksums last held; optional
"""

import pickle
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avdialog.data.features import VideoRows
from avdialog.data.origins import Origins
from avdialog.data.stream_media import StreamMedia
from avdialog.dialog.media import Timeline
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.atomic import write_json
from avdialog.files.contents import file_state
from avdialog.files.formats import fingerprint, read_pickle
from avdialog.files.text import read_own_json
from avdialog.records import Record

MANIFEST = "manifest.json"
DIALOGS = "dialogs.pkl"
CHECKED = "checked.json"


class Manifest(Record):
    """What a store holds, and what it was made from."""

    format = "store"

    shaped_by: dict[str, Any]  # the settings that decide its content. Their hash names its folder.
    inputs: str  # a hash of the dialogs and of their files' states: while that holds, the store is up to date
    widths: dict[str, int]  # by stream
    origins: Origins
    features: str  # the id of all its videos' features, as they were before resampling
    checksums: dict[str, int]  # of its own files


class Extent(NamedTuple):
    """Where one video's rows are in a stream's file."""

    first_row: int
    kept_rows: int
    original_rows: int  # in the video's own file of features


class Store:
    """An open store, whose rows are memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder / MANIFEST)
        self.widths = self.manifest.widths
        self.origins = self.manifest.origins
        content = read_pickle(folder / DIALOGS)
        self.dialogs = [
            Dialog(video, tuple(Turn(*turn) for turn in turns), caption, summary, first_asked)
            for video, turns, caption, summary, first_asked in content["dialogs"]
        ]
        self.extents = {video: [Extent(*each) for each in streams] for video, streams in content["extents"].items()}
        self.timelines = {video: Timeline(*recorded) for video, recorded in content["timelines"].items()}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)  # a worker process maps the arrays again instead of copying them

    def media(self, video: str, timeline: Timeline | None = None) -> StreamMedia:
        rows = dict(zip(self.widths, self.rows(video), strict=True))
        seconds = self.timelines[video].duration if video in self.timelines else 0
        return StreamMedia(rows, seconds, timeline)

    def rows(self, video: str) -> list[np.ndarray]:
        """The video's rows of each stream."""
        extents = zip(self._arrays, self.extents[video], strict=True)
        return [array[first : first + count] for array, (first, count, _) in extents]

    def absent_counts(self) -> dict[str, int]:
        """How many videos lack each stream."""
        counts = {}
        for index, name in enumerate(self.widths):
            counts[name] = sum(extents[index].kept_rows == 0 for extents in self.extents.values())
        return counts

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        arrays = []
        for name, width in self.widths.items():
            path = self.folder / f"{name}.f32"
            flat = np.memmap(path, "<f4", "r") if path.stat().st_size else np.empty(0, "<f4")
            arrays.append(np.asarray(flat).reshape(-1, width))
        return arrays


def as_built_in_types(dialog: Dialog) -> tuple[object, ...]:
    """A dialog as it is pickled and hashed."""
    return dialog.video, [tuple(turn) for turn in dialog.turns], dialog.caption, dialog.summary, dialog.first_asked


def data_id(dialogs: Iterable[Dialog], *beside: object) -> str:
    """The id of what a model is shown or scored against: the dialogs, and the content of all that is `beside` them."""
    return fingerprint([[as_built_in_types(dialog) for dialog in dialogs], *beside])


def write_store(
    folder: Path,
    dialogs: list[Dialog],
    videos: Iterable[tuple[str, VideoRows]],
    widths: dict[str, int],
    shaped_by: dict[str, Any],
    inputs: str,
) -> None:
    """Write a store, with one video's rows in memory at a time."""
    folder.mkdir()
    extents: dict[str, list[tuple[int, int, int]]] = {}
    timelines = {}
    features_ids = {}
    origins = Origins()
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.f32").open("wb")) for name in widths]
        for video, kept in videos:
            features_ids[video] = kept.id
            origins |= kept.origins
            if kept.timeline:
                timelines[video] = tuple(kept.timeline)
            extents[video] = []
            for file, rows, original_length in zip(files, kept.rows, kept.original_lengths, strict=True):
                first_row = file.tell() // (4 * rows.shape[1])  # a float32 has 4 bytes
                extents[video].append((first_row, len(rows), original_length))
                file.write(rows.astype("<f4", copy=False).tobytes())
    content = {"dialogs": [as_built_in_types(dialog) for dialog in dialogs], "extents": extents, "timelines": timelines}
    with (folder / DIALOGS).open("wb") as file:
        pickle.dump(content, file, protocol=5)

    manifest = Manifest(
        shaped_by=shaped_by,
        inputs=inputs,
        widths=widths,
        origins=origins,
        features=fingerprint(features_ids),
        checksums={path.name: _file_checksum(path) for path in sorted(folder.iterdir())},
    )
    manifest.write(folder / MANIFEST)
    write_json(folder / CHECKED, _states_of(folder, manifest.checksums))


def check_store(folder: Path) -> None:
    """Raise unless the store is whole. Unchanged files are not read again."""
    manifest = Manifest.read(folder / MANIFEST)
    names = [DIALOGS, *(f"{stream}.f32" for stream in manifest.widths)]
    states = _states_of(folder, names)
    with suppress(UserError):
        if read_own_json(folder / CHECKED) == states:
            return
    for name in names:
        if states[name] is None or _file_checksum(folder / name) != manifest.checksums.get(name):
            raise UserError(f"{name} is damaged.")
    with suppress(OSError, UserError):  # a store that is read-only is checked at every start
        write_json(folder / CHECKED, states)


def _states_of(folder: Path, names: Iterable[str]) -> dict[str, list[int] | None]:
    return {name: file_state(folder / name) for name in [MANIFEST, *names]}


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
