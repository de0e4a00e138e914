"""Finding a named block of settings, and the blocks that it extends."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.hocon import read_hocon
from avdialog.errors import UserError, suggestion
from avdialog.workspace import shipped_root


class Layer(NamedTuple):
    """Settings from one place, which messages call `origin`."""

    origin: str
    values: dict[str, Any]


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
            if isinstance(values, dict):
                blocks.setdefault(name, []).append(Layer(f"{file} ({name})", values))
    return blocks
