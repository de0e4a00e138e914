"""What each setting affects, and the differences between two sets of settings within such a scope."""

from enum import Flag, auto
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from avdialog.config.hocon import flatten

ORDER_OF = "the order of {}"  # stands among the names of changed settings


class Scope(Flag):
    """What a setting can change. Every field of the settings names its scope in its annotation."""

    NOTHING = 0  # only speed, memory, logging, or where files go
    STORE = auto()  # how a file of dialogs becomes a store
    LEARNING = auto()  # the weights that training ends with, and which checkpoint is its best
    BATCHES = auto()  # how a step is cut into batches, which matters to a loss that compares examples
    ANSWERS = auto()  # the questions that trained weights are asked, and what they answer
    SCORES = auto()  # how answers are scored

    MODEL = LEARNING | ANSWERS
    DATA = STORE | LEARNING | ANSWERS
    ALL = STORE | LEARNING | BATCHES | ANSWERS | SCORES  # for a block, whose own fields then decide


class Change(NamedTuple):
    """Two values of one setting. A setting that is absent, such as a removed stream's, is None."""

    before: Any
    after: Any


def scope_of(field: FieldInfo) -> Scope:
    (scope,) = (entry for entry in field.metadata if isinstance(entry, Scope))
    return scope


def values_in(block: BaseModel, scope: Scope) -> dict[str, Any]:
    """The block's settings that affect something in the scope, as nested JSON values."""
    dumped = block.model_dump(mode="json")
    values = {name: dumped[name] for name in block.model_extra or {}}  # a plugin's options
    for name, field in type(block).model_fields.items():
        shared = scope & scope_of(field)
        if not shared:
            continue
        value = getattr(block, name)
        if isinstance(value, BaseModel):
            values[name] = values_in(value, shared)
        elif _holds_blocks(value):
            values[name] = {key: values_in(inner, shared) for key, inner in value.items()}
        else:
            values[name] = dumped[name]
    return values


def _holds_blocks(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(entry, BaseModel) for entry in value.values())


def diff(before: BaseModel, after: BaseModel, scope: Scope) -> dict[str, Change]:
    """The settings in the scope whose values differ, by their dotted names."""
    old = _by_dotted_name(before, scope)
    new = _by_dotted_name(after, scope)
    return {name: Change(old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _by_dotted_name(block: BaseModel, scope: Scope) -> dict[str, Any]:
    values = values_in(block, scope)
    flat = flatten(values)
    for name in ("streams", "modules", "mixture"):  # their order decides what is computed, and the order of examples
        if isinstance(values.get(name), dict) and scope & Scope.MODEL:
            flat[ORDER_OF.format(name)] = list(values[name])
    return flat
