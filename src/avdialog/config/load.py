"""Loading settings: a preset, the presets that it extends and the overrides become one validated whole."""

import logging
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from avdialog.config.aliases import ALIASES, RENAMED, UNUSED, expand_plugins, translate
from avdialog.config.hocon import Layer, flatten, is_substituted, merge, parse_override, read_hocon
from avdialog.config.settings import AVSD_STREAMS, Block, Settings
from avdialog.errors import UserError, suggestion
from avdialog.workspace import shipped_root

log = logging.getLogger(__name__)


def load_settings(model: str, overrides: Sequence[str] = (), config: str | Path | None = None) -> Settings:
    """The preset `model`, from the file `config` if given, changed by `key=value` overrides."""
    return from_layers(preset_layers(model, Path(config) if config else None), overrides)


def change_settings(settings: Settings, overrides: Sequence[str]) -> Settings:
    """A copy of the settings, changed by `key=value` overrides."""
    return _with_overrides([Layer("the run", settings.model_dump(mode="json"))], overrides)


def from_layers(layers: list[Layer], overrides: Sequence[str] = ()) -> Settings:
    """Settings from layers on top of AVSD's four streams, which a published block takes for granted."""
    return _with_overrides([Layer("the defaults", {"streams": AVSD_STREAMS}), *layers], overrides)


def override_layer(overrides: Sequence[str]) -> Layer:
    return translate(
        Layer("The command line", reduce(merge, (expand_plugins(parse_override(each)) for each in overrides), {}))
    )


def _with_overrides(layers: list[Layer], overrides: Sequence[str]) -> Settings:
    if isinstance(overrides, str):
        raise UserError(f"Overrides are a list: write [{overrides!r}].")
    # `streams=null streams.clip.width=512` first clears and then adds.
    clearing = [Layer("The command line", v) for v in map(parse_override, overrides) if not v.get("streams", True)]
    return _with_turn_pickles(resolve([*layers, *clearing, override_layer(overrides)]))


def _with_turn_pickles(settings: Settings) -> Settings:
    """Where a split's dialog file is absent, read the published program's pickles of it instead."""
    dataset = settings.dataset
    if dataset.reader not in ("avsd", "turn_pickles"):
        return settings
    found: dict[str, Path] = {}
    for split in ("train", "val", "test"):
        source = dataset.source(split)
        pickles = settings.processed / f"hist_with_{settings.input.history}_rounds" / split
        if source and source.is_dir():
            found[split] = source
        elif source and not source.exists() and pickles.is_dir():
            log.info("%s is absent, so the %s split is read from the pickles in %s.", source, split, pickles)
            found[split] = pickles
    if not found:
        return settings
    return settings.model_copy(update={"dataset": dataset.model_copy(update={"reader": "turn_pickles", **found})})


def preset_layers(name: str, config_file: Path | None = None) -> list[Layer]:
    """The preset and its ancestors, oldest first."""
    folders = dict.fromkeys([Path("config").resolve(), shipped_root().resolve() / "config"])
    places = [_blocks(sorted(folder.glob("*.conf"))) for folder in folders]
    if config_file:
        own = _blocks([config_file.expanduser()])
        if name not in own:
            raise UserError(f"{config_file} has no block named {name}. It has: {', '.join(own) or 'none'}.")
        places.insert(0, own)
    return list(_lineage(name, places))[::-1]


def _lineage(name: str, places: list[dict[str, list[Layer]]]) -> Iterator[Layer]:
    known = sorted({block for place in places for block in place})
    while True:
        # Each block is used once, so a user's `mixer` may extend the shipped `mixer`.
        place = next((place for place in places if name in place), None)
        if place is None and name in known:
            raise UserError(f"The preset {name} extends itself.")
        if place is None:
            raise UserError(f"There is no preset named {name}.{suggestion(name, known)} Presets: {', '.join(known)}.")
        (origin, values), *others = place.pop(name)
        if differing := [other.origin for other in others if other.values != values]:
            raise UserError(f"Two presets have one name: {origin} and {differing[0]}. Choose a file with --config.")
        yield Layer(origin, {key: value for key, value in values.items() if key != "extends"})
        if "extends" not in values:
            return
        name = str(values["extends"])


def _blocks(files: list[Path]) -> dict[str, list[Layer]]:
    blocks: dict[str, list[Layer]] = {}
    for file in files:
        for name, values in read_hocon(file).items():
            if not isinstance(values, dict) or _is_section(name, values):
                # Unless `${…}` takes it up, a setting outside the braces would be ignored.
                if (name in Settings.model_fields or name in ALIASES) and not is_substituted(name, file):
                    key = next(iter(flatten({name: values})), name)
                    raise UserError(
                        f"{file}: the setting {key} is outside every preset. Move it inside a preset's braces."
                    )
            else:
                blocks.setdefault(name, []).append(Layer(f"{file} ({name})", values))
    return blocks


def _is_section(name: str, values: dict[str, Any]) -> bool:
    """Whether a top-level block is one such as `train { epochs = 1 }`, which cannot be a preset."""
    as_preset = Settings.model_fields.keys() | ALIASES.keys() | UNUSED | {"extends"}
    return name in Settings.model_fields and bool(values) and not values.keys() & as_preset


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


def resolve(layers: list[Layer]) -> Settings:
    """Merge the layers, of which later ones win, and validate the result."""
    layers = list(map(translate, layers))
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
    for key in ("streams", "mixture", "extract", "losses", "callbacks", "metrics"):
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
        names = [*setting_names(), *(name for name in ALIASES if name not in RENAMED)]
        raise UserError("\n".join(_explain(problem, layers, names) for problem in error.errors())) from None


def _check_removals(known: Any, layer: Layer) -> None:
    """Refuse to remove an unknown stream: a misspelling would train the full model under an ablation's name."""
    changes = layer.values.get("streams")
    if known and isinstance(known, dict) and isinstance(changes, dict):
        unknown = [name for name, block in changes.items() if block is None and name not in known]
        if unknown:
            hint = suggestion(unknown[0], known)
            raise UserError(f"{layer.origin}: there is no stream {unknown[0]} to remove.{hint}")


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
