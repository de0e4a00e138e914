"""HOCON files and `key=value` overrides as plain dictionaries."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from pyhocon import ConfigParser, config_parser
from pyhocon.config_tree import NoneValue
from pyparsing import NoMatch

from avdialog.errors import UserError
from avdialog.files.text import read_text

MAX_BYTES = 1 << 20

# pyhocon takes curly quotes, and a `//` comment after a bare word, for part of the value.
_QUOTES_AND_COMMENTS = re.compile(
    r'''(?P<string>"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*")
      | (?:\#|//).*
      | [“”](?P<curly>[^“”"\n]*)[“”]''',
    re.VERBOSE,
)
_JSON_SCALAR = re.compile(r"null|true|false|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")


class Layer(NamedTuple):
    """Settings from one place, which messages call `origin`."""

    origin: str
    values: dict[str, Any]


def read_hocon(path: Path) -> dict[str, Any]:
    text = _hocon_text(path)
    reads_more = "${" in text or "include" in text.lower()  # the environment, or other files
    parse = _parse if reads_more else _parse_cached
    values = plain(parse(text, path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold named blocks, not a list.")
    return values


def is_substituted(name: str, path: Path) -> bool:
    """Whether the file uses its top-level entry `name` in a `${…}`."""
    unresolved = _parse(_hocon_text(path), path, resolve=False)
    return any(used.variable.split(".")[0] == name for used in ConfigParser._find_substitutions(unresolved))


def parse_override(override: str) -> dict[str, Any]:
    """`train.epochs=2` as `{"train": {"epochs": 2}}`."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise UserError(f"Expected a setting as key=value, not {override!r}.")
    return nested(key, _parse_value(text.strip(), key))


def _parse_value(text: str, key: str) -> Any:
    if _JSON_SCALAR.fullmatch(text):
        return json.loads(text)
    has_substitution = "${" in text
    if not has_substitution and not text.startswith(("[", "{", '"', "“")):
        return text  # not parsed, so that a path may have characters that HOCON would want quoted
    try:
        return plain(_parse(_tidied(f"value = {text}"), Path(key)))["value"]
    except UserError as error:
        if has_substitution:
            raise UserError(f"{error} In an override, ${{…}} can name only an environment variable.") from error
        if re.match(r"\{\w+\}", text):  # a pattern such as {video}_rgb.npy
            return text
        raise


def _hocon_text(path: Path) -> str:
    return _tidied(read_text(path, MAX_BYTES))


def _tidied(text: str) -> str:
    """The text with straight quotes, and without comments."""

    def replace(piece: re.Match[str]) -> str:
        if piece["curly"] is not None:
            return f'"{piece["curly"]}"'
        return piece["string"] or ""

    return _QUOTES_AND_COMMENTS.sub(replace, text)


class _Includes:
    """How pyhocon gets what a file includes. By itself it would fetch URLs, and skip a file that is missing."""

    @staticmethod
    def parse_file(name: str, **_: Any) -> Any:
        return _parse(_hocon_text(Path(name)), Path(name), resolve=False)

    @staticmethod
    def parse_URL(url: str, **_: Any) -> Any:
        raise UserError(f"{url} cannot be included: only local files can.")


def _parse(text: str, path: Path, resolve: bool = True) -> Any:
    try:
        # With its periods of time, pyhocon would read the folder `3d_features` as three days and `_features`.
        with patch.multiple(config_parser, ConfigFactory=_Includes, get_period_expr=NoMatch):
            return ConfigParser.parse(text, str(path.parent), resolve)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Does a file include itself?") from None
    except Exception as error:  # pyhocon lets its parser's errors through, and some of Python's
        place = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UserError(f"{path}{place}: not valid HOCON ({getattr(error, 'msg', error)}).") from error


_parse_cached = lru_cache(64)(_parse)  # the presets take a second, and a sweep in Python loads them many times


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
    """`base` with `changes` on top. Blocks are merged key by key, except that an empty one clears the block."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and value and isinstance(merged.get(key), dict):
            value = merge(merged[key], value)
        merged[key] = value
    return merged


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def nested(dotted: str, value: Any) -> dict[str, Any]:
    """`"a.b", 1` as `{"a": {"b": 1}}`."""
    first, _, rest = dotted.partition(".")
    if rest:
        return {first: nested(rest, value)}
    return {first: value}
