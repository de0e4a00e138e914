"""What a model's reply chooses: a lettered option, or yes or no. A reply that is not clear chooses nothing."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from avdialog.scoring.exact import is_exact_match

# A capital letter alone. "A" and "I" before a word are English words, unless that word makes them letters.
_CAPITAL = r"(?:[B-HJ-Z]|[AI](?!\s+(?!(?:is|or|and|because|since|as)\b)[\w\"]))(?![\w'’-]|\.\w)"
# A small letter counts only where no word could stand.
_SMALL = r"[a-z](?=[)\]]|[.:]?\s*$|[.:]\s)"
_LETTER = rf"[(\[]?\b(?P<letter>{_CAPITAL}|{_SMALL})[)\]]?"
_OPTION = r"(?i:(?:option|choice|letter)\s+)?"

_IS = r"(?:\s+(?:is|would\s+be|must\s+be|should\s+be)\b\s*:?|\s*[:=])\s*"
_FINAL_ANSWER = re.compile(rf"\bfinal\s+answer{_IS}", re.IGNORECASE)
_ANSWER_IS = re.compile(rf"\b(?:answer|(?:correct|right|best)\s+(?:option|choice)){_IS}", re.IGNORECASE)
_FIRST_LETTER = re.compile(rf"{_OPTION}{_LETTER}")
_NAMED_LETTER = re.compile(
    rf"(?:(?i:\b(?:think|believe|choose|pick|select|say|go\s+with|it\s+is|it['’]s|option|choice))\s+|(?=\()){_LETTER}"
)
_OR_ANOTHER = re.compile(rf"[.:]?\s*(?:[,/&]|,?\s*\b(?i:or|and)\b)\s*{_OPTION}{_LETTER}(?!\s+(?:is|are)\b)")
_LISTED = re.compile(r"(?<!\S)\(?([A-Z])[.):]\s")
_DENIED = re.compile(r"\b(?:not|neither|nor|cannot|incorrect|wrong|unlikely)\b|n['’]t\b", re.IGNORECASE)

_YES_OR_NO = re.compile(r"(yes|no)\b(?!\s*(?:/|or\b|and\b)\s*(?:yes|no)\b|\s+(?:one|idea|way|doubt)\b)", re.IGNORECASE)


def chosen_option(replies: Sequence[str], options: Sequence[str]) -> int | None:
    """The option that all replies choose. Reply r saw the options rotated by r, as the circular protocol asks them."""
    chosen = set(parse_rotations(replies, options))
    return chosen.pop() if len(chosen) == 1 else None


def parse_rotations(replies: Sequence[str], options: Sequence[str]) -> list[int | None]:
    """The option that each reply chooses, by its number before any rotation."""
    chosen: list[int | None] = []
    for by, reply in enumerate(replies):
        shown = parse_choice(reply, rotated(options, by))
        chosen.append(None if shown is None else (shown + by) % len(options))
    return chosen


def rotated(options: Sequence[str], by: int) -> tuple[str, ...]:
    return (*options[by:], *options[:by])


def parse_choice(reply: str, options: Sequence[str]) -> int | None:
    """The number of the option that a reply names, by its letter or by its whole text."""
    text = _without_markup(reply)
    letters = LETTERS[: len(options)]
    bare = text.strip("()[].: ").upper()
    if len(bare) == 1 and bare in letters:
        return letters.index(bare)
    by_text = _option_with_text(without_reasoning(reply), options)
    if by_text is not None:
        return by_text

    stated = {_at_start(statement, options) for statement in _stated_answers(text)} - {None}
    if stated:
        return stated.pop() if len(stated) == 1 else None
    if _FIRST_LETTER.match(text):
        return _at_start(text, options)
    return _within_a_sentence(text, letters)


def parse_yes_no(reply: str) -> bool | None:
    """True for a reply that begins with yes, or states that as its answer, and False for no."""
    text = _without_markup(reply)
    found = set()
    for statement in [text, *_stated_answers(text)]:
        match = _YES_OR_NO.match(statement.lstrip("([ "))
        if match:
            found.add(match[1].lower() == "yes")
    return found.pop() if len(found) == 1 else None


def without_reasoning(reply: str) -> str:
    """The reply after its <think> part, or what it marks as the answer. Reasoning that was cut off gives nothing."""
    text = reply.rpartition("</think>")[2].partition("<think>")[0]
    marked = re.findall(r"<answer>(.*?)(?:</answer>|$)", text, re.DOTALL)
    marked += re.findall(r"\\boxed\{(?:\\text\w*\{)?(.*?)\}", text)
    if marked:
        return " or ".join(dict.fromkeys(each.strip() for each in marked))
    return text.strip()


def _without_markup(reply: str) -> str:
    text = without_reasoning(reply)
    return re.sub(r"[*_`\"“”]", "", text).strip("' \n")


def _stated_answers(text: str) -> list[str]:
    """The rest of the line after each "the answer is". A final answer outranks the others."""
    matches = list(_FINAL_ANSWER.finditer(text))[-1:] or _ANSWER_IS.finditer(text)
    return [text[match.end() :].partition("\n")[0] for match in matches]


def _option_with_text(text: str, options: Sequence[str]) -> int | None:
    """The option that the text repeats: letter for letter, or else the only one that differs just in punctuation."""
    if text in options:
        return options.index(text)
    matching = [number for number, option in enumerate(options) if is_exact_match(text, option)]
    return matching[0] if len(matching) == 1 else None


def _at_start(text: str, options: Sequence[str]) -> int | None:
    """The option that the text begins with, unless it goes on to offer another."""
    match = _FIRST_LETTER.match(text)
    if not match:
        return _option_with_text(text, options)
    number = LETTERS.index(match["letter"].upper())
    rest = text[match.end() :]
    said = rest.lstrip(".:)-–, ").partition("\n")[0]
    if number >= len(options):
        return _option_with_text(text, options)
    if is_exact_match(said, options[number]):
        return None if _lists_options(rest, options, number) else number

    contradicts = _option_with_text(said, options) is not None
    is_denied = rest.startswith(" ") and _DENIED.search(" ".join(rest.split()[:2]))
    if contradicts or is_denied or _OR_ANOTHER.match(rest) or _lists_options(rest, options, number):
        return None
    return number


def _lists_options(text: str, options: Sequence[str], chosen: int) -> bool:
    """Whether the text offers another option with its letter, as an echo of the question does."""
    for line in text.splitlines():
        if _DENIED.search(line):  # it explains why that one is wrong
            continue
        for match in _LISTED.finditer(line):
            number = LETTERS.index(match[1])
            if number != chosen and number < len(options) and line[match.end() :].startswith(options[number]):
                return True
    return False


def _within_a_sentence(text: str, letters: str) -> int | None:
    """The one letter that a sentence such as "I think C" names."""
    matches = list(_NAMED_LETTER.finditer(text))
    named = {match["letter"].upper() for match in matches}
    if len(named) != 1 or _DENIED.search(text) or any(_OR_ANOTHER.match(text, match.end()) for match in matches):
        return None
    (letter,) = named
    return letters.index(letter) if letter in letters else None
