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

# The pieces of a file that `_expand` looks at. Strings and comments come first, so that nothing inside them matches.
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
    text = _expand(read_text(path, MAX_BYTES), path, included=[], depth=0)
    return bool(re.search(rf"\$\{{\??{re.escape(name)}\b", text))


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
        return _parse(f"value = {text}", Path(key))["value"]
    except UserError as error:
        if has_substitution:
            raise UserError(f"{error} In an override, ${{…}} can name only an environment variable.") from error
        if re.match(r"\{\w+\}", text):  # a pattern such as {video}_rgb.npy
            return text
        raise


def _parse(text: str, path: Path) -> dict[str, Any]:
    text = _expand(text, path, included=[], depth=0)
    without_strings = _PIECES.sub(lambda piece: '""' if piece["string"] else piece[0], text)
    if _OTHER_INCLUDE.search(without_strings):
        raise UserError(f'{path}: only local files can be included, as include "other.conf".')
    # `${…}` may read the environment, so such a text is parsed anew each time.
    parse = ConfigFactory.parse_string if "${" in text else _parse_cached
    try:
        tree = plain(parse(text))
    except Exception as error:  # pyhocon lets its parser's errors through, and some of Python's
        place = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UserError(f"{path}{place}: not valid HOCON ({getattr(error, 'msg', error)}).") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold named blocks, not a list.")
    return tree


# pyhocon takes a second for the presets, which a sweep in Python loads many times.
_parse_cached = lru_cache(64)(ConfigFactory.parse_string)


def _expand(text: str, path: Path, included: list[Path], depth: int) -> str:
    """The text without comments, with curly quotes made straight, and with included files pasted in."""

    def replace(piece: re.Match[str]) -> str:
        nonlocal depth
        kind = piece.lastgroup
        if kind == "open":
            depth += 1
        elif kind == "close":
            depth -= 1
        if depth > MAX_DEPTH:
            raise UserError(f"{path} is nested more than {MAX_DEPTH} levels deep.")

        if kind == "comment":
            return ""
        if kind in ("curly", "amount"):  # unquoted, pyhocon would take a name such as `3d` for three days
            return f'"{piece[kind]}"'
        if kind == "include":
            return _included_text(piece["include"], path, included, depth)
        return piece[0]

    return _PIECES.sub(replace, text)


def _included_text(name: str, path: Path, included: list[Path], depth: int) -> str:
    """The text of a file that `path` includes. pyhocon's own `include` would fetch URLs and skip missing files."""
    if "://" in name:
        raise UserError(f"{path}: only local files can be included, not {name}.")
    other = path.parent / Path(name).expanduser()
    if not other.suffix and not other.is_file():
        other = other.with_suffix(".conf")
    included.append(other)
    if len(included) > MAX_INCLUDES:
        raise UserError(f"{path}: more than {MAX_INCLUDES} includes. Does a file include itself?")
    body = _expand(read_text(other, MAX_BYTES), other, included, depth).strip()
    return body[1:-1] if body.startswith("{") else body  # without the braces around a whole file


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
