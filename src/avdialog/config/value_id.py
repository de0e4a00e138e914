"""An id of a function or any other value as it is now: of the code, values, weights and files of weights it can reach.

A file's fingerprint would not do. A notebook's function has no file, one `def` may make many functions, and the model
that it calls may have been trained since. Where in doubt, the id differs: that costs a row in a table or a fresh start,
while an equal one would mix two models' answers.
"""

import hashlib
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from avdialog.config.source_files import LIBRARIES, fingerprint_of_file, is_installed, place_of
from avdialog.files.formats import content_id
from avdialog.files.videos import is_on_disk

MAIN = "__main__"  # the module of a notebook, or of the script that is running
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".npz", ".pkl")
SAMPLED = 4096  # so many of a tensor's numbers stand for it, as all of a large model's would take minutes
PLAIN = (type(None), int, float, complex, bytes, range)

_BEFORE_ANSWERING: dict[str, str] = {}  # each function's id, by its hash after it had answered


def value_id(value: Any) -> str:
    """The same in any process, as long as all that the value can reach is."""
    for from_disk in (_weights_at, _code_of, _is_users):
        from_disk.cache_clear()
    found = _hash(value)
    return _BEFORE_ANSWERING.get(found, found)


def keep_id(function: Any, id_before: str) -> None:
    """Let a function keep its id despite what it has changed by answering, such as a cache that it fills.

    Files count as `value_id` read them, so one that has changed meanwhile still makes a new id.
    """
    _BEFORE_ANSWERING[_hash(function)] = id_before


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def bare_repr(value: Any) -> str:
    """Without addresses, which differ between processes."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))


def _hash(start: Any) -> str:
    digest = hashlib.sha256()
    waiting = [start]
    seen: dict[int, tuple[int, Any]] = {}  # it holds each value, whose id() could else become another's
    while waiting:
        value = waiting.pop()
        if isinstance(value, PLAIN):
            own: Any = value
        elif isinstance(value, str | Path):
            own = os.fspath(value), _weights_at(os.fspath(value))
        elif id(value) in seen:
            own = "again", seen[id(value)][0]
        else:
            seen[id(value)] = len(seen), value
            parts = _parts(value)
            own = type(value).__qualname__, len(parts)
            waiting += parts
        digest.update(ascii(own).encode() + b"\n")
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    """What a value consists of."""
    if _is_torch(value, "Tensor") or isinstance(value, np.ndarray | np.generic):
        return _sample(value)
    if _is_configuration(value):
        return [value.to_dict()]
    if hasattr(type(value), "to_numpy"):  # a data frame
        return [value.to_numpy()]
    if isinstance(value, dict):
        return [part for entry in value.items() for part in entry]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_hash, value))
    if isinstance(value, CodeType):  # without its place, which moves with each cell that is run
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType):
        return [value.__name__, _code_of(value.__name__)]
    if isinstance(value, type):
        return _parts_of_class(value)
    return _parts_of_object(value)


def _parts_of_function(function: FunctionType) -> list[Any]:
    module = function.__globals__.get("__name__", MAIN)
    enclosed = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    if not _is_users(module):  # such as a decorator's wrapper
        return [module, function.__code__.co_qualname, enclosed]
    names = list(dict.fromkeys(name for code in with_inner(function.__code__) for name in code.co_names))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for imported in [each for each in used if isinstance(each, ModuleType) and _is_users(each.__name__)]:
        used += [vars(imported)[name] for name in names if name in vars(imported)]  # as in `my_model.NETWORK`
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, used]


def _parts_of_class(kind: type) -> list[Any]:
    if not _is_users(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {name: member for name, member in vars(kind).items() if not name.startswith("__") or callable(member)}
    return [kind.__bases__, members]


def _parts_of_object(value: Any) -> list[Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    kind = type(value)
    if _is_torch(value, "nn.Module"):
        own = [value._parameters, value._buffers, value._modules]
        return [kind, *own, attributes if _is_users(kind.__module__) else _plain(attributes)]
    if _is_users(kind.__module__) or isinstance(value, Namespace | SimpleNamespace):
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        return [kind, attributes, slots]
    if not attributes or isinstance(value, Enum):  # such as a pattern, a dtype or a compiled function
        return [kind, bare_repr(value)]
    # A library's object, such as a client, a pipeline or a cached function. Deeper inside lie clocks and connections.
    models = [each for each in attributes.values() if _is_torch(each, "nn.Module")]
    return [kind, _plain(attributes), models, attributes.get("__wrapped__", attributes.get("func"))]


def _is_torch(value: Any, kind: str) -> bool:
    """Whether it is of that class of torch's, which takes too long to import just for this."""
    return "torch" in sys.modules and isinstance(value, attrgetter(kind)(sys.modules["torch"]))


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The public ones that are numbers, texts, paths, arrays or configurations."""
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    kinds = (*PLAIN, str, Path, np.ndarray)
    return {name: value for name, value in public.items() if isinstance(value, kinds) or _is_configuration(value)}


def _is_configuration(value: Any) -> bool:
    """Whether it is one of those of `transformers`, such as a model's `generation_config` or an image processor."""
    return type(value).__module__.startswith("transformers.") and hasattr(type(value), "to_dict")


def _sample(numbers: Any) -> list[Any]:
    """Some of an array's numbers, spread evenly over it."""
    if not _is_torch(numbers, "Tensor"):
        some = numbers.flat[:: _stride(numbers.size)]
        return [numbers.shape, some.tolist() if some.dtype.hasobject else some.tobytes()]
    try:
        some = numbers.detach().reshape(-1)[:: _stride(numbers.numel())]
        return [numbers.shape, some.float().cpu().numpy().tobytes()]
    except (RuntimeError, TypeError, ValueError):  # its numbers are elsewhere, or packed in a way of its own
        return []


def _stride(size: int) -> int:
    """An odd one, as an even one could keep to a matrix's first column."""
    return size // SAMPLED | 1


@cache
def _weights_at(text: str) -> list[str]:
    """The ids of the files of weights that a text names: one file, or those of a folder that has a configuration."""
    if text.endswith(WEIGHT_SUFFIXES) and is_on_disk(text):
        return [content_id(Path(text))]
    if not (text and os.path.isdir(text) and any(Path(text).glob("*config.json"))):  # noqa: PTH112  # any text will do
        return []
    return [content_id(file) for file in sorted(Path(text).iterdir()) if file.suffix in WEIGHT_SUFFIXES]


@cache
def _is_users(module: str | None) -> bool:
    """Whether a module's code is the user's, and not that of Python, of an installed package or ours."""
    found = sys.modules.get(module or "")
    if found is None or module == MAIN:
        return True
    file = getattr(found, "__file__", None)
    if f"{module}.".startswith(LIBRARIES) or (file and is_installed(Path(file))):
        return False
    return bool(file) or found.__spec__ is None


@cache
def _code_of(module: str) -> str | None:
    """The fingerprint of a module of the user's."""
    if module == MAIN or module not in sys.modules or not _is_users(module):
        return None
    place = place_of(module)
    return fingerprint_of_file(*place) if place else None
