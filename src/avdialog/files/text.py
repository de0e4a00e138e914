"""Reading text and JSON: a user's files however they were saved, and our own as UTF-8."""

import gzip
import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import chardet

from avdialog.errors import UserError

MAX_FILE_BYTES = 512 << 20
MAX_UTTERANCE_CHARACTERS = 10_000
GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text with `\\n` line ends, in any usual encoding, gzipped or not."""
    data = read_bytes(path, max_bytes)
    encoding = chardet.detect(
        data,
        max_bytes=max_bytes,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        exclude_encodings=["hz", "utf-7", "cp1258"],  # rare, and apt to claim ASCII or Japanese text
    )["encoding"]
    if encoding is None:
        raise UserError(f"{path} is not a text file.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: byte {error.start} is not valid text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if the file is what git leaves in place of one that Git LFS has not fetched."""
    is_small_file = path.is_file() and path.stat().st_size < 1024
    if is_small_file and path.read_bytes().startswith(b"version https://git-lfs."):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    too_large = UserError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            refuse_lfs_pointer(path)
            if file.peek(2)[:2] != GZIP_MAGIC:
                return file.read()
            with gzip.open(file) as unpacked:
                # Seeking unpacks without keeping, so a huge file is refused in little memory.
                if unpacked.seek(max_bytes + 1) > max_bytes:
                    raise too_large
                unpacked.seek(0)
                return unpacked.read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip data is damaged or cut short ({error}).") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_own_json(path: Path) -> Any:
    """The value in a JSON file that avdialog or one of its libraries wrote."""
    try:
        return json.loads(read_bytes(path).decode("utf-8-sig"))
    except (UnicodeDecodeError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged: not valid JSON ({error}).") from error


class _SpelledFloat(float):
    """A JSON number that remembers its spelling: `50E06` is a video's name."""

    spelling: str

    def __new__(cls, spelling: str) -> "_SpelledFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object as a dict. A repeated key is an error, where `json` would silently keep its last value."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is repeated in one object")
    return entries


def read_json(path: Path) -> Any:
    """The JSON value in a user's file; a list of them if it has one on each line."""
    text = read_text(path).rstrip()
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_SpelledFloat, strict=False)
    values = []
    position = 0
    try:
        while position < len(text):
            while text[position].isspace():
                position += 1
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).") from error
    except RecursionError:
        raise UserError(f"{path}: the JSON is nested too deeply.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error
    if not values:
        raise UserError(f"{path} is empty.")
    return values[0] if len(values) == 1 else values


def as_text(value: Any, place: str) -> str:
    """An utterance or a name from a parsed file. Numbers keep their spelling, and null is empty."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{place} must be text, not {type(value).__name__}.")
    text = value.spelling if isinstance(value, _SpelledFloat) else str(value)
    if len(text) > MAX_UTTERANCE_CHARACTERS:
        raise UserError(f"{place} has {len(text):,} characters; the limit is {MAX_UTTERANCE_CHARACTERS:,}.")
    # JSON can spell these, but they are no characters, and no tokenizer takes them.
    if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
        raise UserError(f"{place} holds half of a Unicode surrogate pair.")
    return text.replace("\N{NO-BREAK SPACE}", " ")
