"""A run's default name, such as `mixer-optim.lr=0.0003-seed=1`: making it, and reading it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.carried import is_carried
from avdialog.config.experiment import orders_of
from avdialog.config.hocon import flatten, parse_override
from avdialog.config.load import Overrides, override_layer
from avdialog.config.plugins import code_fingerprint
from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import Settings
from avdialog.config.value_id import MAIN
from avdialog.files.formats import fingerprint
from avdialog.migrate import FIRST_NAMES
from avdialog.runs.run import Run, is_run

LONGEST_NAME = 120
PLAIN_OVERRIDE = re.compile(r"[\w.]+=[\w.+-]{1,40}", re.ASCII)

# The parts of a name. Six digits alone are more likely the user's date than a hash.
SETTING = rf"(?:{'|'.join(Settings.model_fields)})(?:\.[\w.]+)?"  # in a tag such as `ours-k=4`, the `k=4` is stem
OVERRIDE_PART = re.compile(rf"-({SETTING})=.*?(?=-[\w.]+=|-continued|$)")
HASH_PART = re.compile(r"-(?!\d{6})[0-9a-f]{6}(?=-|$)")


def default_tag(stem: str, overrides: Overrides, settings: Settings) -> str:
    """The stem and then the overrides, so that the same command resumes and another is another run."""
    given = flatten(override_layer(overrides).values)
    hashed = _hashed_tag(stem, given, settings)
    if given and is_run(settings.runs / hashed):
        return hashed
    given.pop("runs", None)
    tag = _spelled_out(stem, given)
    folder = settings.runs / tag
    if is_run(folder) and orders_of(Run(folder).settings) != orders_of(settings):
        return f"{tag}-{_hash(orders_of(settings))}"  # a name is blind to the order of streams or plugins
    return tag


def tag_of_settings(settings: Settings) -> str:
    """Where no overrides are known: the backbone, a hash of the settings and code that shape a run, and the seed."""
    backbone = re.sub(r"\W+", "-", Path(settings.backbone.name).name).strip("-") or "run"
    values = values_in(settings, Scope.STORE | Scope.LEARNING)
    seed = values.pop("seed")
    code = [code_fingerprint(path) for path in settings.named_code().values()]
    return f"{backbone}-{_hash([values, orders_of(settings), code])}-seed={seed}"


def _spelled_out(stem: str, given: dict[str, Any]) -> str:
    """The overrides in alphabetical order, with the seed last. A hash stands for those that no name can hold."""
    seed = [f"seed={given['seed']}"] if "seed" in given else []
    others = {name: value for name, value in sorted(given.items()) if name != "seed"}
    plain = {name: text for name, value in others.items() if (text := _as_plain_override(name, value))}
    if len("-".join([stem, *plain.values()])) > LONGEST_NAME:
        plain = {}
    rest = {name: value for name, value in others.items() if name not in plain}
    hashed = [_hash(rest)] if rest else []
    return "-".join([stem, *plain.values(), *hashed, *seed])


def _hash(value: Any) -> str:
    """Six characters with a letter among them, which `read_name` will know for a hash."""
    text = fingerprint(value, 6)
    return _hash(text) if text.isdecimal() else text


def _as_plain_override(name: str, value: Any) -> str | None:
    if isinstance(value, str):
        if is_carried(value):  # an export's `ideas.Memory` is not the user's
            return None
        value = value.removeprefix(f"{MAIN}.")
    text = f"{name}={value if isinstance(value, str) else json.dumps(value)}"
    is_plain = PLAIN_OVERRIDE.fullmatch(text) and flatten(parse_override(text)) == {name: value}
    return text if is_plain else None


def _hashed_tag(stem: str, given: dict[str, Any], settings: Settings) -> str:
    """The name that releases up to 0.3.0 gave, under which their runs are still found."""
    changes = {FIRST_NAMES.get(name, name): value for name, value in given.items()}
    tag = f"{stem}-{fingerprint(changes, 6)}"
    folder = settings.runs / tag
    if is_run(folder) and _order(Run(folder).settings) != _order(settings):
        return f"{tag}-{fingerprint(_order(settings), 6)}"
    return tag


def _order(settings: Settings) -> dict[str, list[str]]:
    return {"the order of streams": list(settings.streams), "the order of mixture": list(settings.mixture)}


class RunName(NamedTuple):
    """The parts of a run's name. One that the user has chosen is all stem."""

    stem: str
    settings: list[str]  # those that it spells out
    has_hash: bool


def read_name(name: str) -> RunName:
    stem = HASH_PART.sub("", OVERRIDE_PART.sub("", name))
    return RunName(stem or name, OVERRIDE_PART.findall(name), bool(HASH_PART.search(name)))
