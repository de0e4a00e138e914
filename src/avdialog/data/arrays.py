"""One video's rows from a `.npy`, `.npz`, `.pt` or HDF5 file."""

import math
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from avdialog.config.settings import StreamSettings
from avdialog.errors import UserError, first_line, import_extra, some_of
from avdialog.files.extracted import RECORD_MEMBER
from avdialog.files.text import refuse_lfs_pointer

MAX_ARRAY_BYTES = 2 << 30
MAX_VALUE = 1e12  # no feature is that large, and a layer norm overflows on far larger ones
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")


class Location(NamedTuple):
    """A file, and for HDF5 the video's key or its index in `feat`."""

    path: Path
    inside: str | int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.inside is None else f"{self.path} [{self.inside}]"


def open_hdf5(path: Path) -> Any:
    h5py = import_extra("h5py", "datasets", f"Reading {path}")
    try:
        refuse_lfs_pointer(path)
        return h5py.File(path, "r")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def read_array(location: Location, key: str | None) -> np.ndarray:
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
    rows = array.reshape(-1, 1) if stream.width == 1 and array.squeeze().ndim < 2 else np.atleast_2d(array.squeeze())
    if rows.ndim > 2:
        raise UserError(f"{place} has shape {array.shape}; the stream {name} needs [rows, {stream.width}].")
    if stream.columns:
        rows = rows[:, slice(*stream.columns)]
    if rows.shape[1] != stream.width:
        hint = "It looks transposed." if len(rows) == stream.width else f"See the setting streams.{name}.width."
        raise UserError(f"{place} has rows of width {rows.shape[1]}; the stream {name} has {stream.width}. {hint}")
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
    if not (usable := (np.abs(rows) <= MAX_VALUE).all(axis=1)).all():
        raise UserError(f"{place}: row {usable.argmin()} is not finite, or holds a value past ±{MAX_VALUE:g}.")
    return rows


def _read_array(location: Location, key: str | None) -> np.ndarray:
    path, inside = location
    size = path.stat().st_size
    if size == 0:
        return np.empty(0)
    refuse_lfs_pointer(path)
    if inside is not None:
        with open_hdf5(path) as file:
            entry = file["feat"] if isinstance(inside, int) else _pick(file[inside], key, location)
            _check_size(entry.shape[isinstance(inside, int) :], entry.dtype.itemsize, location)
            return entry[inside] if isinstance(inside, int) else entry[()]
    if path.suffix.lower() in (".pt", ".pth"):
        return _read_tensor(location, key)
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"PK"):
            return _read_npy(file, size, location)
        with zipfile.ZipFile(file) as archive:
            arrays = {i.filename.removesuffix(".npy"): i for i in archive.infolist() if i.filename != RECORD_MEMBER}
            member = _pick(arrays, key, location)
            with archive.open(member) as inner:
                return _read_npy(inner, member.file_size, location)


def _read_npy(file: IO[bytes], size: int, location: Location) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UserError(f"{location} holds pickled objects, not numbers.")
    if _check_size(shape, dtype.itemsize, location) > size - file.tell():
        raise UserError(f"{location} is cut short: it has {size:,} bytes, too few for an array of shape {shape}.")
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
    _check_size(tensor.shape, 4, location)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _pick(container: Any, key: str | None, location: Location) -> Any:
    if not isinstance(container, Mapping):
        return container
    if key is None and len(container) == 1:
        return next(iter(container.values()))
    if key is None or key not in container:
        raise UserError(f"{location} holds the arrays {some_of(container)}. Name one with the stream's `key` setting.")
    return container[key]


def _check_size(shape: tuple[int, ...], item_bytes: int, location: Location) -> int:
    size = math.prod(shape) * item_bytes
    if size > MAX_ARRAY_BYTES:
        raise UserError(f"{location} claims the shape {tuple(shape)}, past the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
    return size


def resample(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[row_indices(len(rows), count)]


def row_indices(total: int, count: int) -> np.ndarray:
    return np.round(np.linspace(0, total - 1, count)).astype(np.intp)


def align(streams: list[np.ndarray], most_rows: int, alignment: str) -> list[np.ndarray]:
    """Resample a video's streams. One with no rows is absent, and has no part in `shortest`."""
    counts = [min(len(rows), most_rows) for rows in streams]
    if alignment == "shortest":
        least = min(filter(None, counts), default=0)
        counts = [min(count, least) for count in counts]
    return [resample(rows, count) for rows, count in zip(streams, counts, strict=True)]
