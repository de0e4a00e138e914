"""Loading settings in which published names and ours may be mixed."""

import logging
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from avdialog.config.hocon import parse_override
from avdialog.config.presets import Layer, preset_layers
from avdialog.config.resolve import merge, resolve
from avdialog.config.settings import AVSD_STREAMS, Settings
from avdialog.errors import UserError
from avdialog.published.names import ALIASES, translate

log = logging.getLogger(__name__)


def load_settings(model: str, overrides: Sequence[str] = (), config: str | Path | None = None) -> Settings:
    """The preset `model`, from the file `config` if given, changed by `key=value` overrides."""
    return from_layers(preset_layers(model, Path(config) if config else None), overrides)


def change_settings(settings: Settings, overrides: Sequence[str]) -> Settings:
    return _resolve([Layer("the run", settings.model_dump(mode="json"))], overrides)


def override_layer(overrides: Sequence[str]) -> Layer:
    return translate(Layer("The command line", reduce(merge, map(parse_override, overrides), {})))


def from_layers(layers: list[Layer], overrides: Sequence[str] = ()) -> Settings:
    """Every preset starts from AVSD's four streams, which a published block takes for granted."""
    return _resolve([Layer("the defaults", {"streams": AVSD_STREAMS}), *layers], overrides)


def _resolve(layers: list[Layer], overrides: Sequence[str]) -> Settings:
    if isinstance(overrides, str):
        raise UserError(f"Overrides are a list: write [{overrides!r}].")
    # `streams=null streams.clip.width=512` first clears and then adds.
    clearing = [Layer("The command line", v) for v in map(parse_override, overrides) if not v.get("streams", True)]
    return _with_turn_pickles(resolve([*map(translate, layers), *clearing, override_layer(overrides)], ALIASES))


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
