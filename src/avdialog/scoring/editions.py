"""How DSTC7, 8 and 10 differ in what they remove before tokenising."""

from collections.abc import Callable
from typing import NamedTuple

from avdialog.scoring.tokenizer import tokenize


class Edition(NamedTuple):
    name: str
    removes: Callable[[str], bool]
    videos: str = ""  # fingerprints of the official reference file
    references: str = ""

    def words(self, text: str, remove: bool = True) -> list[str]:
        return tokenize(" ".join(word for word in text.split() if not (remove and self.removes(word))))


def _is_lone_stop(word: str) -> bool:
    return word in (",", ".")


# DSTC7's rule is an accident of an unescaped regular expression, but every published figure has it.
EDITIONS = {
    7: Edition("dstc7", lambda word: len(word) == 1, "fc7df78b", "8507ff35"),
    8: Edition("dstc8", _is_lone_stop, "4c4bdc05", "702dfd84"),
    10: Edition("dstc10", _is_lone_stop, "764b0bd9", "b5e8d9e0"),
}
PLAIN = Edition("plain", _is_lone_stop)  # for validation dialogs and other datasets
