"""Options that a table writes inside the question: `What is heard? A. rain B. wind`."""

import re
from typing import NamedTuple

from avdialog.dialog.turns import Options
from avdialog.scoring.replies import LETTERS

# What stands before an option: `A. `, `A.rain`, `A: `, `a) `, `(A)`, `[A]`, or the same with a number.
_LABEL = re.compile(r"(?<![^\s,;:?])(?:[(\[][A-Za-z1-9][)\]][.:]?|[A-Z][.)](?!\w\.)|[A-Za-z1-9][.):](?=\s))\s*")
_HEADING = re.compile(r"\s*\b(?:options|choices)\s*:\s*$", re.IGNORECASE)
_BEFORE_THE_NEXT = re.compile(r"[,;]?(?:\s+or)?\s*$")
_MORE_THAN_AN_OPTION = re.compile(r"\?|[.!]\s+\S")  # as in `B. wind. Reply with a letter.`


class Inline(NamedTuple):
    """A question without its options, and those."""

    question: str
    options: Options
    doubt: str = ""  # why they may be read wrongly


def find_inline(text: str) -> Inline | None:
    """The options in a question, or None if it has no `A` and then `B`, nor a `1` and then `2`."""
    labels = list(_LABEL.finditer(text))
    starting_a_line = [label for label in labels if not text[: label.start()].rpartition("\n")[2].strip()]
    for names in (LETTERS, LETTERS.lower(), "123456789"):
        for candidates in (starting_a_line, labels):
            listed = _from_the_first(candidates, names)
            if listed:
                return _split(text, listed, names, on_lines=candidates is starting_a_line)
    return None


def _name(label: re.Match[str]) -> str:
    return label[0].lstrip("([")[0]


def _from_the_first(labels: list[re.Match[str]], names: str) -> list[re.Match[str]]:
    """The labels with these names, from the first `A` on, if a `B` follows it."""
    ours = [label for label in labels if _name(label) in names]
    found = [_name(label) for label in ours]
    if names[0] not in found:
        return []
    start = found.index(names[0])
    return ours[start:] if names[1] in found[start:] else []


def _split(text: str, labels: list[re.Match[str]], names: str, on_lines: bool) -> Inline:
    ends = [label.start() for label in labels[1:]]
    options = [text[label.end() : end] for label, end in zip(labels, ends, strict=False)]
    options = [_BEFORE_THE_NEXT.sub("", option) for option in options]
    last, _, instruction = text[labels[-1].end() :].partition("\n")
    options.append(last.strip())
    question = _HEADING.sub("", text[: labels[0].start()])

    doubt = ""
    if names[0].isdigit():
        doubt = "they have numbers, and replies are read by letter"
    elif "".join(map(_name, labels)) != names[: len(labels)] or "" in options:
        doubt = "their letters do not simply go A, B, C"
    elif not on_lines and _MORE_THAN_AN_OPTION.search(last):
        doubt = "it is not clear where the last one ends"
    return Inline(f"{question.strip()}\n{instruction.strip()}".strip(), tuple(options), doubt)
