"""A callback's state as JSON and tensors for a checkpoint, and back again with the types that they had."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from avdialog.errors import UserError

CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, list, tuple, set, frozenset)}
FACTORIES = {kind.__name__: kind for kind in (int, float, str, bool, *CONTAINERS.values())}  # of a defaultdict


def to_json(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """The value as JSON, with its tensors put into `tensors`. `place` names it, such as `callbacks.ema.weights`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        name = f"{place}#{len(tensors)}"  # the keys 1 and "1" have one place
        tensors[name] = value
        return {"__tensor__": name, "on_cpu": value.is_cpu}

    saved: dict[str, Any] = {"__type__": type(value).__name__}
    if isinstance(value, dict):
        saved["keys"] = [to_json(key, place, tensors) for key in value]
        saved["values"] = [to_json(entry, f"{place}.{key}", tensors) for key, entry in value.items()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        saved["values"] = [to_json(entry, f"{place}.{index}", tensors) for index, entry in enumerate(value)]
    else:
        raise UserError(
            f"{place} is a {type(value).__name__}, which a checkpoint cannot hold. Start its name with _, and if it "
            "must survive a resume, give the callback a state_dict and a load_state_dict."
        )
    if isinstance(value, deque):
        saved["maxlen"] = value.maxlen
    if isinstance(value, defaultdict):
        saved["factory"] = getattr(value.default_factory, "__name__", None)
    return saved


def from_json(saved: Any, fresh: Any, place: str, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """The value that `to_json` saved. `fresh` is what the callback's constructor makes in its place, if anything."""
    if not isinstance(saved, dict):
        return saved
    if "__tensor__" in saved:
        return tensors[saved["__tensor__"]].to("cpu" if saved["on_cpu"] else device, copy=True)
    if saved["__type__"] is None:
        saved = saved | {"__type__": _likely_type(saved, fresh).__name__}

    def restored(entry: Any, key: Any, like: Any) -> Any:
        return from_json(entry, _fresh_entry(like, key), f"{place}.{key}", tensors, device)

    if "keys" in saved:
        mapping = _empty(saved, fresh, place)
        like = fresh if isinstance(fresh, dict) else mapping
        for saved_key, entry in zip(saved["keys"], saved["values"], strict=True):
            key = from_json(saved_key, None, place, tensors, device)
            mapping[key] = restored(entry, key, like)
        return mapping

    entries = [restored(entry, index, fresh) for index, entry in enumerate(saved["values"])]
    kind = saved["__type__"]
    if kind == "deque":
        return deque(entries, saved["maxlen"])
    if kind in CONTAINERS:
        return CONTAINERS[kind](entries)
    if kind != type(fresh).__name__:
        raise _cannot_restore(place, kind)
    is_named_tuple = hasattr(fresh, "_make")
    return fresh._make(entries) if is_named_tuple else type(fresh)(entries)


def _likely_type(saved: dict[str, Any], fresh: Any) -> type:
    """For a container whose type is not on record: that of the constructor's, if it can hold the entries."""
    if "keys" in saved:
        return type(fresh) if isinstance(fresh, dict) else dict
    return type(fresh) if isinstance(fresh, tuple) else list


def _empty(saved: dict[str, Any], fresh: Any, place: str) -> dict[Any, Any]:
    """An empty mapping of the saved type."""
    kind = saved["__type__"]
    if kind in CONTAINERS:
        return CONTAINERS[kind]()  # type: ignore[return-value]
    if saved.get("factory") in FACTORIES:
        return defaultdict(FACTORIES[saved["factory"]])
    if kind != type(fresh).__name__:
        raise _cannot_restore(place, kind)
    empty = copy.copy(fresh)  # with its factory, which may be any function
    empty.clear()
    return empty


def _fresh_entry(fresh: Any, key: Any) -> Any:
    """What a fresh container has, or would make, under the key."""
    if isinstance(fresh, defaultdict) and fresh.default_factory and key not in fresh:
        return fresh.default_factory()
    if isinstance(fresh, dict):
        return fresh.get(key)
    if isinstance(fresh, list | tuple) and key < len(fresh):
        return fresh[key]
    return None


def _cannot_restore(place: str, kind: str) -> UserError:
    return UserError(
        f"{place} is a {kind}, which a resumed run could not make again. "
        "Make it in the callback's constructor, use a plain dict or list, or start its name with _."
    )
