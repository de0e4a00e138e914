"""One video's features from a `.npy`, `.npz`, `.pt` or HDF5 file."""

import math
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from avdialog.config.settings import StreamSettings
from avdialog.data.extracted import RECORD_MEMBER
from avdialog.errors import UserError, first_line, import_extra, some_of
from avdialog.files.text import refuse_lfs_pointer

MAX_ARRAY_BYTES = 2 << 30
MAX_VALUE = 1e12  # no feature is that large, and a layer norm overflows on far larger ones
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")
KEPT_ARRAYS = 8  # the latest rows that were read from their own files, as a video's questions come together


class Location(NamedTuple):
    """A file, and for HDF5 the video's key or its index in `feat`."""

    path: Path
    inside: str | int | None = None

    def __str__(self) -> str:
        if self.inside is None:
            return str(self.path)
        return f"{self.path} [{self.inside}]"


def open_hdf5(path: Path) -> Any:
    h5py = import_extra("h5py", "datasets", f"Reading {path}")
    try:
        refuse_lfs_pointer(path)
        return h5py.File(path, "r")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def read_array(location: Location, key: str | None) -> np.ndarray:
    """The array as it is stored. `key` names it in a file that holds several."""
    try:
        return _read_array(location, key)
    except UserError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise UserError(f"{location} is damaged or not an array: {first_line(error)}") from error


def as_rows(array: np.ndarray, place: str, name: str, stream: StreamSettings) -> np.ndarray:
    """An array as a stream's rows: finite float32 [T, width], where T is 0 for an empty one."""
    if array.size == 0:
        return np.empty((0, stream.width), np.float32)
    if array.dtype.kind not in "fiu":
        raise UserError(f"{place} holds {array.dtype} values, not real numbers.")

    rows = array.squeeze()
    if rows.ndim > 2:
        raise UserError(f"{place} has shape {array.shape}; the stream {name} needs [rows, {stream.width}].")
    if rows.ndim < 2:  # a vector is one row, unless a row is a single number
        rows = rows.reshape(-1, 1) if stream.width == 1 else rows.reshape(1, -1)
    if stream.columns:
        first, end = stream.columns
        rows = rows[:, first:end]
    if rows.shape[1] != stream.width:
        hint = "It looks transposed." if len(rows) == stream.width else f"See the setting streams.{name}.width."
        raise UserError(f"{place} has rows of width {rows.shape[1]}; the stream {name} has {stream.width}. {hint}")

    with np.errstate(over="ignore"):  # what overflows becomes infinite, and is refused next
        rows = rows.astype(np.float32, copy=False)
    is_usable = (np.abs(rows) <= MAX_VALUE).all(axis=1)  # false for NaN too
    if not is_usable.all():
        raise UserError(f"{place}: row {is_usable.argmin()} is not finite, or holds a value past ±{MAX_VALUE:g}.")
    return rows


def _read_array(location: Location, key: str | None) -> np.ndarray:
    path = location.path
    file_bytes = path.stat().st_size
    if file_bytes == 0:
        return np.empty(0)
    refuse_lfs_pointer(path)
    if location.inside is not None:
        return _read_hdf5(location, key)
    if path.suffix.lower() in (".pt", ".pth"):
        return _read_tensor(location, key)
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):  # a zip archive, whatever its extension
            return _read_npz(file, key, location)
        return _read_npy(file, file_bytes, location)


def _read_hdf5(location: Location, key: str | None) -> np.ndarray:
    with open_hdf5(location.path) as file:
        if isinstance(location.inside, int):
            all_videos = file["feat"]
            _check_size(all_videos.shape[1:], all_videos.dtype.itemsize, location)
            return all_videos[location.inside]
        entry = _pick(file[location.inside], key, location)
        _check_size(entry.shape, entry.dtype.itemsize, location)
        return entry[()]


def _read_npz(file: IO[bytes], key: str | None, location: Location) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        members = {}
        for member in archive.infolist():
            if member.filename != RECORD_MEMBER:
                members[member.filename.removesuffix(".npy")] = member
        member = _pick(members, key, location)
        with archive.open(member) as npy_file:
            return _read_npy(npy_file, member.file_size, location)


def _read_npy(file: IO[bytes], file_bytes: int, location: Location) -> np.ndarray:
    """The array, once its header has been checked: numpy allocates whatever a header claims."""
    npy = np.lib.format
    if npy.read_magic(file) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy.read_array_header_2_0(file)
    if dtype.hasobject:
        raise UserError(f"{location} holds pickled objects, not numbers.")
    _check_size(shape, dtype.itemsize, location)
    if math.prod(shape) * dtype.itemsize > file_bytes - file.tell():
        raise UserError(f"{location} is cut short: it has {file_bytes:,} bytes, too few for an array of shape {shape}.")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_tensor(location: Location, key: str | None) -> np.ndarray:
    import torch

    with warnings.catch_warnings(action="ignore"):
        try:
            loaded = torch.load(location.path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise UserError(f"{location} is damaged, or holds more than tensors.") from error
    tensor = _pick(loaded, key, location)
    if not isinstance(tensor, torch.Tensor):
        raise UserError(f"{location} holds a {type(tensor).__name__}, not a tensor.")
    _check_size(tensor.shape, torch.float32.itemsize, location)
    if tensor.is_floating_point():
        tensor = tensor.float()  # numpy has no bfloat16
    return tensor.numpy(force=True)


def _pick(container: Any, key: str | None, location: Location) -> Any:
    """The array named `key`, or the only one. `container` is a mapping of arrays, or an array itself."""
    if not isinstance(container, Mapping):
        return container
    if key is None and len(container) == 1:
        return next(iter(container.values()))
    if key is None or key not in container:
        raise UserError(f"{location} holds the arrays {some_of(container)}. Name one with the stream's `key` setting.")
    return container[key]


def _check_size(shape: tuple[int, ...], item_bytes: int, location: Location) -> None:
    if math.prod(shape) * item_bytes > MAX_ARRAY_BYTES:
        raise UserError(f"{location} claims the shape {tuple(shape)}, past the limit of {MAX_ARRAY_BYTES >> 30} GiB.")


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


@dataclass(frozen=True)
class LazyRows:
    """Stands for the float32 array of a file that `extract` wrote, and reads it only when its values are used.

    Unlike a memory map, it keeps no file open, and it never gives other values than those of its checksum.
    """

    path: Path
    shape: tuple[int, int]
    checksum: int

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_read_unchanged(self), dtype, copy=copy)

    def __getitem__(self, index: Any) -> np.ndarray:
        return _read_unchanged(self)[index].copy()  # a view would keep all the rows in memory

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # numpy and pickle ask for these to find out what the object is
            raise AttributeError(name)
        return getattr(_read_unchanged(self), name)


@lru_cache(KEPT_ARRAYS)
def _read_unchanged(wanted: LazyRows) -> np.ndarray:
    advice = "Put it back, and run the same command again. A run that has begun goes on only with the same features."
    if not wanted.path.exists():
        raise UserError(f"{wanted.path} is gone, and this command reads rows from it. {advice}")
    rows = read_array(Location(wanted.path), "rows").astype(np.float32, copy=False)
    if rows.shape != wanted.shape or checksum(rows) != wanted.checksum:
        raise UserError(f"{wanted.path} has changed since it was preprocessed. {advice}")
    rows.flags.writeable = False  # all who ask share it
    return rows


def resample(rows: np.ndarray, count: int) -> np.ndarray:
    """`count` evenly spaced rows."""
    if count == len(rows):
        return rows
    return rows[row_indices(len(rows), count)]


def row_indices(total: int, count: int) -> np.ndarray:
    """`count` evenly spaced indices from the first of `total` rows to the last."""
    return np.round(np.linspace(0, total - 1, count)).astype(np.intp)


def align(streams: list[np.ndarray], most_rows: int, alignment: str) -> list[np.ndarray]:
    """Resample a video's streams. One with no rows is absent, and does not count as the shortest."""
    limit = most_rows
    if alignment == "shortest":
        lengths = [len(rows) for rows in streams if len(rows)]
        limit = min([most_rows, *lengths])
    return [resample(rows, min(len(rows), limit)) for rows in streams]
