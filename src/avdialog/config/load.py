"""Loading settings: a preset, the presets that it extends and the overrides become one validated whole."""

import copy
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from avdialog.config.aliases import ALIASES, PUBLISHED_DEFAULTS, UNUSED, is_published, translate, with_turn_pickles
from avdialog.config.hocon import Layer, flatten, is_substituted, merge, nested, parse_override, read_hocon
from avdialog.config.plugins import dotted_path
from avdialog.config.settings import AVSD_STREAMS, PLUGIN_SECTIONS, STORED_ONLY, Block, DatasetSettings, Settings
from avdialog.errors import UserError, suggestion
from avdialog.workspace import shipped_root

log = logging.getLogger(__name__)

Presets = dict[str, list[Layer]]  # by name; several files of one folder may define the same name
# Changes to settings: a dictionary by their dotted names, or a list of `key=value` texts and such dictionaries.
Overrides = Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

DEFAULT_STREAMS = Layer("the defaults", {"streams": AVSD_STREAMS})  # published presets never list them
NO_FILES = {"train": None, "val": None}  # for a dataset that must not fall back on AVSD's
# How a benchmark's questions are asked, which its preset may set for any model.
PROTOCOL = ("decode.history", "input.window", "input.history", "pretrained.frames", "pretrained.fps")
MODEL_SECTIONS = ("backbone", "mixer", "streams")


def load_settings(
    model: str, overrides: Overrides = (), config: str | Path | None = None, *, benchmark: str | None = None
) -> Settings:
    """The preset `model`, from the file `config` if given, on the `benchmark` if given, and changed by overrides."""
    config = Path(config).expanduser() if config else None
    layers = preset_layers(model, config)
    if benchmark:
        return with_benchmark(from_layers(layers), benchmark, overrides, config)
    return from_layers(layers, overrides)


def change_settings(settings: Settings, overrides: Overrides = (), *, benchmark: str | None = None) -> Settings:
    """A copy of the settings, on the `benchmark` if given, and changed by overrides."""
    if benchmark:
        return with_benchmark(settings, benchmark, overrides)
    changed = _with_overrides([Layer("the run", settings.model_dump(mode="json"))], overrides)
    refuse_stored_only(changed, inherited=settings.stored_only_values())
    return changed


def refuse_stored_only(settings: Settings, inherited: Collection[str] = ()) -> None:
    """Refuse to choose what only stored runs may have. Loading allows it, so that their commands still resume them."""
    chosen = sorted(settings.stored_only_values().difference(inherited))
    if chosen:
        raise UserError(f"{chosen[0]} cannot be chosen. Leave it out: a run that was trained that way keeps it.")


def with_benchmark(
    settings: Settings, benchmark: str | None, overrides: Overrides = (), config: Path | None = None
) -> Settings:
    """The settings with the dataset and protocol of the preset `benchmark`, if one is named, and then the overrides."""
    if not benchmark:
        return change_settings(settings, overrides)
    is_in_file = config is not None and benchmark in _read_presets([config])
    layers = preset_layers(benchmark, config if is_in_file else None)
    # Where the features are, which there are, and the dataset's part of a mixture belong to the model's set-up.
    kept = {name: getattr(settings.dataset, name) for name in ("features", "streams", "transcripts", "weight")}
    dataset = _benchmark_dataset(benchmark, layers).model_copy(update=kept | {"name": benchmark})
    settings = change_settings(settings.model_copy(update={"dataset": dataset}), _protocol_of(layers))
    return change_settings(settings, overrides)


def with_its_benchmark(defaults: Settings, settings: Settings) -> Settings:
    """A model's defaults, on the benchmark that `--benchmark` has named in `settings`. That is no change to count."""
    name = settings.dataset.name
    if name is None or name == defaults.dataset.name:
        return defaults
    try:
        return with_benchmark(defaults, name)
    except UserError:  # a name that is no preset's
        return defaults


def _protocol_of(layers: list[Layer]) -> dict[str, Any]:
    """As overrides, what a benchmark's blocks set of `PROTOCOL`. A block that describes a model has no say in it."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer is not PUBLISHED_DEFAULTS and layer.values.keys().isdisjoint(MODEL_SECTIONS):
            values |= flatten(layer.values)
    return {name: values[name] for name in PROTOCOL if name in values}


def _benchmark_dataset(benchmark: str, layers: list[Layer]) -> DatasetSettings:
    if not any("dataset" in layer.values for layer in layers):
        raise UserError(f"The preset {benchmark} names no dataset, so it is no benchmark.")
    settings = resolve([DEFAULT_STREAMS, Layer("the defaults", {"dataset": NO_FILES}), *layers])
    refuse_stored_only(settings)
    if settings.dataset.train or settings.dataset.test:
        return settings.dataset
    return resolve([DEFAULT_STREAMS, *layers]).dataset  # one of AVSD's editions


def from_layers(layers: list[Layer], overrides: Overrides = ()) -> Settings:
    """Settings from layers and overrides."""
    return _with_overrides([DEFAULT_STREAMS, *layers], overrides)


def override_layer(overrides: Overrides) -> Layer:
    """All overrides as one layer."""
    values: dict[str, Any] = {}
    for change in _changes(overrides):
        values = merge(values, _expand_plugins(change))
    origin = "The overrides" if isinstance(overrides, Mapping) else "The command line"
    return translate(Layer(origin, values))


def _changes(overrides: Overrides) -> Iterator[dict[str, Any]]:
    """Each override in turn, as nested values."""
    if isinstance(overrides, str):
        raise UserError(f"Overrides are a list or a dictionary: write [{overrides!r}].")
    for override in [overrides] if isinstance(overrides, Mapping) else overrides:
        if isinstance(override, Mapping):
            yield from _changes_in(override)
        elif isinstance(override, str):
            yield parse_override(override)
        else:
            raise UserError(f"An override is a text such as 'seed=1', or a dictionary, and not {override!r}.")


def _changes_in(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[dict[str, Any]]:
    """A dictionary's overrides. A dot parts the names of settings, but not the keys inside a setting's value."""
    for key, value in overrides.items():
        name = f"{prefix}{key}"
        if not re.fullmatch(r"\w+(\.\w+)*", name):
            raise UserError(f"Expected a setting's name, such as train.epochs, not {name!r}.")
        if isinstance(value, Mapping) and value and any(known.startswith(f"{name}.") for known in setting_names()):
            yield from _changes_in(value, f"{name}.")
        else:
            yield nested(name, _as_stored(name, value))


def _as_stored(setting: str, value: Any) -> Any:
    """A value of Python's as a run's settings keep it."""
    if callable(value):
        return dotted_path(setting, value)
    if isinstance(value, Block):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {str(key): _as_stored(f"{setting}.{key}", entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_stored(setting, entry) for entry in value]
    if isinstance(value, os.PathLike):  # a path, or a run
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"{setting} cannot be a {type(value).__name__}: a run could not store that among its settings.")


def _expand_plugins(values: dict[str, Any]) -> dict[str, Any]:
    """The settings with each plugin's path and options under separate keys, so that overriding one keeps the other.

    `losses.mine = a.b` becomes `losses.mine.path = a.b`.
    `mixer.gnn { path = a.b, hops = 2 }` becomes `mixer.gnn = a.b` and `mixer.gnn_options.hops = 2`.
    """
    values = copy.deepcopy(values)
    for section in PLUGIN_SECTIONS:
        block = values.get(section)
        if not isinstance(block, dict):
            continue
        for name, value in block.items():
            if isinstance(value, str):
                block[name] = {"path": value}
    places = [(values.get("mixer"), key) for key in ("kind", "selector", "gnn")]
    places += [
        (values.get("optim"), "optimizer"),
        (values.get("train"), "objective"),
        (values.get("backbone"), "family"),
    ]
    if isinstance(values.get("streams"), dict):
        places += [(stream, "projection") for stream in values["streams"].values()]
    for block, key in places:
        if not isinstance(block, dict) or not isinstance(block.get(key), dict):
            continue
        options = block.pop(key)
        if "path" in options:
            block[key] = options.pop("path")
        block[f"{key}_options"] = merge(block.get(f"{key}_options", {}), options)
    return values


def _with_overrides(layers: list[Layer], overrides: Overrides) -> Settings:
    # `streams=null streams.clip.width=512` must first clear the streams and then add one. Merged into one layer, the
    # second would replace the first, so clearing gets a layer of its own.
    clearing = []
    for values in _changes(overrides):
        if "streams" in values and not values["streams"]:
            clearing.append(Layer("The command line", values))
    settings = resolve([*layers, *clearing, override_layer(overrides)])
    return with_turn_pickles(settings)


def preset_layers(name: str, config_file: Path | None = None) -> list[Layer]:
    """The preset and those that it extends, the most basic first.

    Each is looked for in `config_file`, then in the current folder's `config/`, and then among the shipped presets.
    """
    folders = dict.fromkeys([Path("config").resolve(), shipped_root().resolve() / "config"])  # one, in a checkout
    sources = [_read_presets(sorted(folder.glob("*.conf"))) for folder in folders]
    if config_file:
        in_file = _read_presets([config_file.expanduser()])
        if name not in in_file:
            raise UserError(f"{config_file} has no block named {name}. It has: {', '.join(in_file) or 'none'}.")
        sources.insert(0, in_file)
    layers = [_with_rates_as_lr(layer) for layer in _follow_extends(name, sources)][::-1]
    return [PUBLISHED_DEFAULTS, *layers] if is_published(layers[0]) else layers


def _with_rates_as_lr(preset: Layer) -> Layer:
    """The preset that a stopped run resumes with may be one that `avdialog demo` wrote with `rate` for `lr`."""
    optim = preset.values.get("optim")
    if not isinstance(optim, dict):
        return preset
    optim = dict(optim)
    for name in ("rate", "backbone_rate", "min_rate"):
        lr = name.replace("rate", "lr")
        if name in optim and lr not in optim:
            log.warning("%s: rename optim.%s to optim.%s.", preset.origin, name, lr)
            optim[lr] = optim.pop(name)
    return Layer(preset.origin, preset.values | {"optim": optim})


def _follow_extends(name: str, sources: list[Presets]) -> Iterator[Layer]:
    """The named preset, then the one that it extends, and so on."""
    known = sorted(set().union(*sources))
    while True:
        source = next((source for source in sources if name in source), None)
        if source is None and name in known:
            raise UserError(f"The preset {name} extends itself.")
        if source is None:
            raise UserError(f"There is no preset named {name}.{suggestion(name, known)} Presets: {', '.join(known)}.")
        # A preset is removed once it is used, so that a user's `mixer` may extend the shipped `mixer`.
        preset, *same_name = source.pop(name)
        for other in same_name:
            if other.values != preset.values:
                raise UserError(
                    f"Two presets have one name: {preset.origin} and {other.origin}. Choose a file with --config."
                )
        yield Layer(preset.origin, {key: value for key, value in preset.values.items() if key != "extends"})
        if "extends" not in preset.values:
            return
        name = str(preset.values["extends"])


def _read_presets(files: list[Path]) -> Presets:
    presets: Presets = {}
    for file in files:
        for name, values in read_hocon(file).items():
            if isinstance(values, dict) and not _is_section(name, values):
                presets.setdefault(name, []).append(Layer(f"{file} ({name})", values))
                continue
            # Unless a `${…}` uses it, a setting outside every preset would be ignored silently.
            is_setting = name in Settings.model_fields or name in ALIASES
            if is_setting and not is_substituted(name, file):
                key = _first_key(name, values)
                raise UserError(f"{file}: the setting {key} is outside every preset. Move it inside a preset's braces.")
    return presets


def _first_key(name: str, value: Any) -> str:
    """The dotted name of a block's first setting, or `name` itself if the value is no block."""
    return next(iter(flatten({name: value})), name)


def _is_section(name: str, values: dict[str, Any]) -> bool:
    """Whether a top-level block is a section of settings, such as `train { epochs = 1 }`, and not a preset.

    `mixer` names both, so the keys inside decide.
    """
    if name not in Settings.model_fields or not values:
        return False
    keys_of_a_preset = {*Settings.model_fields, *ALIASES, *UNUSED, "extends"}
    return keys_of_a_preset.isdisjoint(values)


def inner_block(annotation: Any) -> tuple[type[Block] | None, bool]:
    """The block of settings that a field holds, if any, and whether it holds several by name."""
    named = get_origin(annotation) is dict
    inner = get_args(annotation)[1] if named else annotation
    if isinstance(inner, type) and issubclass(inner, Block):
        return inner, named
    return None, named


def setting_names(block: type[Block] = Settings, prefix: str = "") -> Iterator[str]:
    """Every setting's dotted name, with NAME for the key of a stream or dataset."""
    for name, field in block.model_fields.items():
        inner, named = inner_block(field.annotation)
        if inner and named:
            yield from setting_names(inner, f"{prefix}{name}.NAME.")
        elif inner:
            yield from setting_names(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


def resolve(layers: list[Layer]) -> Settings:
    """Merge the layers, of which later ones win, and validate the result."""
    layers = [translate(Layer(origin, _expand_plugins(values))) for origin, values in layers]
    # These defaults are dictionaries, which a layer adds to and does not replace.
    values: dict[str, Any] = {
        "loss_weights": Settings().loss_weights,
        "dataset": {"splits": Settings().dataset.splits},
    }
    for layer in layers:
        train = layer.values.get("train")
        if isinstance(train, dict) and ("effective_batch" in train or "accumulation" in train):
            # Both set the size of a step, so a layer that gives either replaces both.
            values = merge(values, {"train": {"effective_batch": None, "accumulation": None}})
        _check_removals(values.get("streams"), layer)
        values = merge(values, layer.values)
    _drop_removed_entries(values)
    _complete_mixture(values["mixture"])
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        messages = [_explain(problem, layers) for problem in error.errors()]
        raise UserError("\n".join(messages)) from None


def _drop_removed_entries(values: dict[str, Any]) -> None:
    """Drop the streams, datasets, encoders and plugins that a layer has set to null."""
    for key in ("streams", "mixture", "extract", "reward_weights", *PLUGIN_SECTIONS):
        named = values.get(key) or {}
        if isinstance(named, dict):
            values[key] = {name: block for name, block in named.items() if block is not None}


def _complete_mixture(mixture: Any) -> None:
    """Keep a mixture's datasets from falling back on the default splits, which are AVSD's files."""
    if not isinstance(mixture, dict):
        return  # validation refuses it
    for name, block in mixture.items():
        if not isinstance(block, dict) or not block.get("train"):
            raise UserError(f"mixture.{name} needs a `train` setting.")
        mixture[name] = NO_FILES | block


def _check_removals(known: Any, layer: Layer) -> None:
    """Refuse to remove an unknown stream: a misspelling would train the full model under an ablation's name."""
    changes = layer.values.get("streams")
    if not known or not isinstance(known, dict) or not isinstance(changes, dict):
        return
    for name, block in changes.items():
        if block is None and name not in known:
            raise UserError(f"{layer.origin}: there is no stream {name} to remove.{suggestion(name, known)}")


def _explain(problem: Any, layers: list[Layer]) -> str:
    """One of pydantic's errors, as a sentence that names the setting and where it was set."""
    key = ".".join(str(part) for part in problem["loc"])
    origin = _origin_of(key, layers)
    if problem["type"] == "extra_forbidden":
        key = _first_key(key, problem["input"])
        return f"{origin}: unknown setting {key}.{_setting_meant(key)}"
    cause = problem["msg"].removeprefix("Value error, ")
    if not key:
        return f"{origin}: {cause}."
    if isinstance(problem["input"], dict):
        return f"{origin}: {key}: {cause}."
    return f"{origin}: {key} = {problem['input']!r}: {cause}."


def _setting_meant(unknown: str) -> str:
    """A sentence that names the setting which an unknown name may stand for, or nothing."""
    names = [name for name in [*setting_names(), *ALIASES] if name not in STORED_ONLY]
    wanted = re.sub("(learning_)?rate$", "lr", unknown) if unknown.startswith("optim.") else unknown
    same_ending = [name for name in names if name.endswith(f".{wanted}")]
    return f" Did you mean {same_ending[0]}?" if same_ending else suggestion(wanted, names)


def _origin_of(key: str, layers: list[Layer]) -> str:
    """The origin of the last layer that sets `key`, or anything inside it."""
    for layer in reversed(layers):
        if any(name == key or name.startswith(f"{key}.") for name in flatten(layer.values)):
            return layer.origin
    return "Settings"
