"""HOCON files and `key=value` overrides as plain dictionaries."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pyhocon import ConfigFactory
from pyhocon.config_tree import NoneValue

from avdialog.errors import UserError
from avdialog.files.text import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_INCLUDES = 100

_PIECES = re.compile(
    r'''(?P<string>"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*")
      | (?P<comment>(?:\#|//).*)
      | [“”](?P<curly>[^“”"\n]*)[“”]
      | \binclude\s+(?:required\(\s*)?(?:file\(\s*)?["“](?P<include>[^"”\n]*)["”](?:[ \t]*\))*
      | (?<=[=:,\[])[ \t]*(?P<amount>\d[\d.]*[ \t]*[A-Za-z]+)(?=[ \t]*(?:[,}\]\n\#]|//|$))
      | (?P<open>[{\[]) | (?P<close>[}\]])''',
    re.VERBOSE,
)
_OTHER_INCLUDE = re.compile(r"""\binclude\s*(?:["']|(?:url|package|classpath|required|file)\s*\()""", re.IGNORECASE)
_JSON_SCALAR = re.compile(r"null|true|false|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")


class Layer(NamedTuple):
    """Settings from one place, which messages call `origin`."""

    origin: str
    values: dict[str, Any]


def read_hocon(path: Path) -> dict[str, Any]:
    return _parse(read_text(path, MAX_BYTES), path)


def is_substituted(name: str, path: Path) -> bool:
    """Whether the file uses its top-level entry `name` in a `${…}`."""
    return bool(re.search(rf"\$\{{\??{re.escape(name)}\b", _expand(read_text(path, MAX_BYTES), path, [], 0)))


def parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise UserError(f"Expected a setting as key=value, not {override!r}.")
    value: Any = text  # a path keeps the characters that HOCON would want quoted
    if _JSON_SCALAR.fullmatch(text):
        value = json.loads(text)
    elif text.startswith(("[", "{", '"', "“")) or "${" in text:
        try:
            value = _parse(f"value = {text}", Path(key))["value"]
        except UserError as error:
            if "${" in text:
                raise UserError(f"{error} In an override, ${{…}} can name only an environment variable.") from error
            if not re.match(r"\{\w+\}", text):  # a pattern such as {video}_rgb.npy
                raise
    return nested(key, value)


def _parse(text: str, path: Path) -> dict[str, Any]:
    text = _expand(text, path, [], 0)
    if _OTHER_INCLUDE.search(_PIECES.sub(lambda piece: '""' if piece["string"] else piece[0], text)):
        raise UserError(f'{path}: only local files can be included, as include "other.conf".')
    try:
        tree = plain(ConfigFactory.parse_string(text) if "${" in text else _parsed(text))
    except Exception as error:  # pyhocon lets its parser's errors through, and some of Python's
        place = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UserError(f"{path}{place}: not valid HOCON ({getattr(error, 'msg', error)}).") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold named blocks, not a list.")
    return tree


# pyhocon takes a second for the presets, which a sweep in Python loads many times. `${…}` may read the environment.
_parsed = lru_cache(64)(ConfigFactory.parse_string)


def _expand(text: str, path: Path, included: list[Path], depth: int) -> str:
    """The text with included files pasted in. pyhocon's own `include` would fetch URLs and skip missing files."""

    def replace(piece: re.Match[str]) -> str:
        nonlocal depth
        depth += (piece.lastgroup == "open") - (piece.lastgroup == "close")
        if depth > MAX_DEPTH:
            raise UserError(f"{path} is nested more than {MAX_DEPTH} levels deep.")
        if piece.lastgroup == "comment":
            return ""
        if piece.lastgroup in ("curly", "amount"):  # pyhocon would take `3 d` for a period, even as a name
            return f'"{piece[piece.lastgroup]}"'
        if piece.lastgroup != "include":
            return piece[0]
        if "://" in piece["include"]:
            raise UserError(f"{path}: only local files can be included, not {piece['include']}.")
        other = path.parent / Path(piece["include"]).expanduser()
        if not other.suffix and not other.is_file():
            other = other.with_suffix(".conf")
        included.append(other)
        if len(included) > MAX_INCLUDES:
            raise UserError(f"{path}: more than {MAX_INCLUDES} includes. Does a file include itself?")
        body = _expand(read_text(other, MAX_BYTES), other, included, depth).strip()
        return body[1:-1] if body.startswith("{") else body

    return _PIECES.sub(replace, text)


def plain(value: Any) -> Any:
    """A pyhocon value as built-in types."""
    if isinstance(value, Mapping):
        return {_unquoted(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [plain(entry) for entry in value]
    if isinstance(value, str):
        return str(value)
    return None if isinstance(value, NoneValue) else value


def _unquoted(key: str) -> str:
    """A key without the quotation marks and escapes that pyhocon leaves in it."""
    return re.sub(r'\\(["\\/])', r"\1", key.strip('"'))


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


def nested(dotted: str, value: Any) -> dict[str, Any]:
    first, _, rest = dotted.partition(".")
    return {first: nested(rest, value) if rest else value}
