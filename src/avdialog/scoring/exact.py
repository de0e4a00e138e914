"""The rule of the metric `Exact`: whether two texts are the same apart from case and punctuation."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

# A number keeps the marks that give it its value: -5, .5, 3.5, 1/2, 10:30. The hyphen in "covid-19" is not a sign.
_NUMBER = r"(?:(?<![\w.-])-?\.?)?\d+(?:[.,:/]\d+)*"
_PIECES = re.compile(rf"(?P<number>{_NUMBER})|(?P<word>[^\W\d_]+)|(?P<space>\s+)|.")
_WITH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_QUOTES = "`´"  # typed as quotation marks, though Unicode calls them symbols


class _Spelling(NamedTuple):
    """A text without its spaces and punctuation, and the indices in `characters` at which those stood."""

    characters: tuple[str, ...]  # a whole number counts as one, so that "1, 2" is not "12"
    must_break: set[int]  # a space alone
    may_break: set[int]  # a space or punctuation


def is_exact_match(answer: str, reference: str) -> bool:
    """Whether the texts differ only in case and punctuation. A text of punctuation alone matches nothing.

    Punctuation may stand for a space or for nothing, so "t-shirt" matches both "t shirt" and "tshirt".
    """
    first = _spelling(answer)
    second = _spelling(reference)
    if not first.characters or first.characters != second.characters:
        return False
    return first.must_break <= second.may_break and second.must_break <= first.may_break


@lru_cache(maxsize=1 << 14)
def _spelling(text: str) -> _Spelling:
    text = unicodedata.normalize("NFC", text.casefold())
    text = text.replace("\N{MINUS SIGN}", "-")
    text = text.replace(" n't", "n't")  # some of DSTC10's references are tokenised: "does n't"

    characters: list[str] = []
    spaces = set()
    marks = set()
    for match in _PIECES.finditer(text):
        piece = match[0]
        if match.lastgroup == "word":
            characters.extend(piece)
        elif match.lastgroup == "space":
            spaces.add(len(characters))
        elif match.lastgroup == "number":
            characters.append(piece.replace(",", "") if _WITH_THOUSANDS.fullmatch(piece) else piece)
        elif unicodedata.category(piece).startswith("P") or piece in _QUOTES:
            marks.add(len(characters))
        elif unicodedata.category(piece).startswith("S"):  # a symbol counts, but not the spaces around it: "$ 5"
            marks.update([len(characters), len(characters) + 1])
            characters.append(piece)
        else:
            characters.append(piece)
    ends = {0, len(characters)}
    return _Spelling(tuple(characters), must_break=spaces - marks - ends, may_break=spaces | marks)
