"""How a backbone is set up beside its weights: its configuration and its chat template. No setting shows these."""

from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.files.text import read_json

# These say where and how a configuration was saved, and shape no model.
BOOKKEEPING = ("_name_or_path", "transformers_version", "architectures", "dtype")


def backbone_setup(config: dict[str, Any], chat_template: Any) -> dict[str, Any]:
    """The values that shape the model, by their dotted names."""
    setup = {}
    for name, value in flatten(config).items():
        if name.rpartition(".")[2] not in BOOKKEEPING:
            setup[name] = value
    setup["the chat template"] = chat_template
    return setup


def saved_setup(folder: Path) -> dict[str, Any]:
    """The set-up in a run's copy of its backbone. It is empty if that copy is gone."""
    config = folder / "config.json"
    if not config.exists():
        return {}
    template = folder / "chat_template.jinja"
    chat_template = template.read_bytes() if template.exists() else None
    return backbone_setup(read_json(config), chat_template)


def setup_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The names whose values differ. One that only one side has does not count, as libraries add and drop names."""
    return [name for name in first if name in second and first[name] != second[name]]
