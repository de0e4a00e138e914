"""Layers of settings become one validated whole."""

from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from avdialog.config.presets import Layer
from avdialog.config.settings import Block, Settings
from avdialog.errors import UserError, suggestion


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and value and isinstance(merged.get(key), dict):
            value = merge(merged[key], value)
        merged[key] = value
    return merged


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def inner_block(annotation: Any) -> tuple[type[Block] | None, bool]:
    """The block of settings that a field holds, if any, and whether it holds several by name."""
    named = get_origin(annotation) is dict
    inner = get_args(annotation)[1] if named else annotation
    return inner if isinstance(inner, type) and issubclass(inner, Block) else None, named


def setting_names(block: type[Block] = Settings, prefix: str = "") -> Iterator[str]:
    """Every setting's dotted name, with NAME for the key of a stream or dataset."""
    for name, field in block.model_fields.items():
        inner, named = inner_block(field.annotation)
        if inner:
            yield from setting_names(inner, f"{prefix}{name}.{'NAME.' if named else ''}")
        else:
            yield prefix + name


def resolve(layers: list[Layer], other_names: Iterable[str] = ()) -> Settings:
    """Later layers win. `other_names` are also offered for a misspelt key."""
    values: dict[str, Any] = {
        "loss_weights": Settings().loss_weights,
        "dataset": {"splits": Settings().dataset.splits},
    }
    for layer in layers:
        stated = layer.values.get("train")
        if isinstance(stated, dict) and stated.keys() & {"effective_batch", "accumulation"}:
            # Two ways to say one thing: the later layer's way replaces the earlier one's.
            values = merge(values, {"train": {"effective_batch": None, "accumulation": None}})
        _check_removals(values.get("streams"), layer)
        values = merge(values, layer.values)
    for key in ("streams", "mixture", "extract"):
        named = values.get(key) or {}
        if isinstance(named, dict):
            values[key] = {name: block for name, block in named.items() if block is not None}
    for name, block in values["mixture"].items() if isinstance(values["mixture"], dict) else ():
        if not isinstance(block, dict) or "train" not in block:
            raise UserError(f"mixture.{name} needs a `train` setting.")
        values["mixture"][name] = {"val": None, **block}  # the defaults are AVSD's files
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        names = [*setting_names(), *other_names]
        raise UserError("\n".join(_explain(problem, layers, names) for problem in error.errors())) from None


def _check_removals(known: Any, layer: Layer) -> None:
    """A misspelt removal would train the full model under an ablation's name."""
    changes = layer.values.get("streams")
    if known and isinstance(known, dict) and isinstance(changes, dict):
        for name in (name for name, block in changes.items() if block is None and name not in known):
            raise UserError(f"{layer.origin}: there is no stream {name} to remove.{suggestion(name, known)}")


def _explain(problem: Any, layers: list[Layer], names: list[str]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    origins = [layer.origin for layer in layers if any(f"{k}.".startswith(f"{key}.") for k in flatten(layer.values))]
    place = f"{origins[-1]}: " if origins else "Settings: "
    if problem["type"] == "extra_forbidden":
        key = next(iter(flatten({key: problem["input"]})), key)
        same_ending = [name for name in names if name.endswith(f".{key}")]
        hint = f" Did you mean {same_ending[0]}?" if same_ending else suggestion(key, names)
        return f"{place}unknown setting {key}.{hint}"
    cause = problem["msg"].removeprefix("Value error, ")
    value = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
    return f"{place}{key}{value}: {cause}." if key else f"{place}{cause}."
