"""An experiment: all that shapes a run but its seed. Runs with the same id are seeds of one system."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import Settings
from avdialog.files.formats import fingerprint
from avdialog.files.text import read_own_json

SHAPING_SETTINGS = Scope.STORE | Scope.LEARNING | Scope.BATCHES

# The entries of run.json that shape a run beside its settings, with what a message calls them.
SHAPING_ENTRIES = {
    "plan": "training data or steps",
    "validation": "validation data",
    "origins": "features",
    "backbone_checksum": "backbone's weights",
    "backbone_dtype": "backbone's type",
    "parent": "first weights",
    "code": "plugins' code",
    "processes": "number of processes",
}

# These say where and how a backbone's configuration was saved, and shape no model.
BOOKKEEPING = ("_name_or_path", "transformers_version", "architectures", "dtype")


def experiment_id(settings: Settings, entries: Mapping[str, Any], folder: Path) -> str:
    """The id of the experiment of the run in `folder`, whose run.json has these entries."""
    values = _set_values(values_in(settings, SHAPING_SETTINGS))
    del values["seed"]
    origins = {stream: _without_place(origin) for stream, origin in entries["origins"].items()}
    entries = {**entries, "origins": origins}
    parts = {
        "settings": values,
        "orders": orders_of(settings),
        "entries": [entries[name] for name in SHAPING_ENTRIES],
        "backbone": saved_setup(folder / "backbone"),
    }
    return fingerprint(json.loads(json.dumps(parts), parse_int=float))  # 1 and 1.0 are the same value


def _without_place(origin: dict[str, Any] | None) -> dict[str, Any] | None:
    """Where an extractor's weights are known, its name or folder does not matter."""
    return origin | {"model": None} if origin and origin.get("weights") else origin


def orders_of(settings: Settings) -> dict[str, list[str]]:
    """The names in those settings whose order counts."""
    return {name: list(getattr(settings, name)) for name in ("streams", "modules", "mixture", "losses", "callbacks")}


def saved_setup(backbone: Path) -> dict[str, Any]:
    """What shapes a model in a run's copy of its backbone, which no setting shows. Empty if that copy is gone."""
    if not (backbone / "config.json").exists():
        return {}
    setup = shaping_config(read_own_json(backbone / "config.json"))
    for name, file in {"the tokenizer": "tokenizer.json", "the chat template": "chat_template.jinja"}.items():
        path = backbone / file
        setup[name] = hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
    return setup


def shaping_config(config: dict[str, Any]) -> dict[str, Any]:
    """The values of a backbone's configuration that shape the model, by their dotted names."""
    values = _set_values(config)
    return {name: value for name, value in values.items() if name.rpartition(".")[2] not in BOOKKEEPING}


def _set_values(block: dict[str, Any]) -> dict[str, Any]:
    """The values by their dotted names. One that is null is as good as absent."""
    return {name: value for name, value in flatten(block).items() if value is not None}
