"""The processed store of one dialog file: its dialogs tokenised, and each video's rows once.

store-<hash>/manifest.json   format, what shaped the store, a fingerprint of its inputs, origins and checksums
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
from avdialog.data.vocabulary import TokenDialog
from avdialog.dialog.media import Timeline
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.atomic import write_json
from avdialog.files.formats import read_pickle, read_stamped, stamp
from avdialog.files.text import read_json

CHECKED = "checked.json"


class Extent(NamedTuple):
    """Where one video's rows are in a stream's file."""

    first_row: int
    kept_rows: int
    original_rows: int  # in the video's own file of features


class Store:
    """An open store, whose rows are memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_stamped(folder / "manifest.json", "store")
        content = read_pickle(folder / "dialogs.pkl")
        self.dialogs = [
            Dialog(video, tuple(Turn(*turn) for turn in turns), caption, summary, first_asked)
            for video, turns, caption, summary, first_asked in content["dialogs"]
        ]
        self.tokens = [TokenDialog(*ids) for ids in content["tokens"]]
        self.widths: dict[str, int] = self.manifest["widths"]
        self.extents = {video: [Extent(*each) for each in streams] for video, streams in content["extents"].items()}
        self.timelines = {video: Timeline(*recorded) for video, recorded in content["timelines"].items()}
        self.origins: Origins = self.manifest["origins"]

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
    """A dialog as it is pickled. This must never change, as a stopped run checks the pickle's checksum."""
    return dialog.video, [tuple(turn) for turn in dialog.turns], dialog.caption, dialog.summary, dialog.first_asked


def write_store(
    folder: Path,
    dialogs: list[Dialog],
    tokens: Iterable[TokenDialog],
    videos: Iterable[tuple[str, VideoRows]],
    description: dict[str, Any],
) -> None:
    """Write a store, with one video's rows in memory at a time. `description` goes into its manifest."""
    folder.mkdir()
    extents: dict[str, list[tuple[int, int, int]]] = {}
    timelines = {}
    origins = Origins()
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.f32").open("wb")) for name in description["widths"]]
        for video, (streams, original_lengths, timeline, video_origins) in videos:
            extents[video] = []
            origins |= video_origins
            if timeline:
                timelines[video] = tuple(timeline)
            for file, rows, original_length in zip(files, streams, original_lengths, strict=True):
                first_row = file.tell() // (4 * rows.shape[1])  # a float32 has 4 bytes
                extents[video].append((first_row, len(rows), original_length))
                file.write(rows.astype("<f4", copy=False).tobytes())
    content = {
        "dialogs": [as_built_in_types(dialog) for dialog in dialogs],
        "tokens": [(ids.questions, ids.answers, ids.caption, ids.summary) for ids in tokens],
        "extents": extents,
        "timelines": timelines,
    }
    with (folder / "dialogs.pkl").open("wb") as file:
        pickle.dump(content, file, protocol=5)
    checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
    write_json(folder / "manifest.json", {**stamp("store"), **description, "origins": origins, "checksums": checksums})
    write_json(folder / CHECKED, _state_of_files(folder, checksums))


def check_store(folder: Path, expected: dict[str, Any]) -> None:
    """Raise unless the store is whole and its manifest has the expected entries. Unchanged files are not read again."""
    manifest = read_stamped(folder / "manifest.json", "store")
    if any(manifest.get(key) != value for key, value in expected.items()):
        raise UserError("its inputs have changed.")
    names = ["dialogs.pkl", *(f"{stream}.f32" for stream in manifest["widths"])]
    for name in names:
        if not (folder / name).is_file():
            raise UserError(f"{name} is damaged.")
    state = _state_of_files(folder, names)
    with suppress(UserError):
        if read_json(folder / CHECKED) == state:
            return
    for name in names:
        if _checksum(folder / name) != manifest.get("checksums", {}).get(name):
            raise UserError(f"{name} is damaged.")
    with suppress(OSError, UserError):  # a store that is read-only is checked at every start
        write_json(folder / CHECKED, state)


def _state_of_files(folder: Path, names: Iterable[str]) -> dict[str, list[int]]:
    """What any write to the files or the manifest changes, and any copy of them."""
    statuses = {name: (folder / name).stat() for name in ["manifest.json", *names]}
    return {name: [status.st_size, status.st_mtime_ns, status.st_ctime_ns] for name, status in statuses.items()}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
