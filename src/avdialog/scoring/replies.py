"""What a model's reply chooses: a lettered option, or yes or no. A reply that is not clear chooses nothing."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

import numpy as np

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import Item
from avdialog.scoring.statistics import Statistic, mean_of

# A capital alone, as in "B, since". "A" and "I" before a word are English words, except in "A is" and the like.
_CAPITAL = r"(?:[B-HJ-Z]|[AI](?!\s(?!(?:is|or|and|because|since|as)\b)\w))(?![\w'’-]|\.\w)"
# A small letter counts only where no word could stand: in "(b)" and "b.", but not in "a dog".
_SMALL = r"[a-z](?=[)\]]|[.:]?$|[.:]\s)"
_LETTER = rf"[(\[]?\b(?P<letter>{_CAPITAL}|{_SMALL})[)\]]?"
_OPTION = r"(?i:(?:option|choice|letter)\s)?"
_IS = r"(?:\s(?:is|would be|must be|should be)\b\s?:?|\s?[:=]| -|(?=\n))\s?"

_FINAL_ANSWER = re.compile(rf"\bfinal answer{_IS}", re.IGNORECASE)  # "Final answer: "
_ANSWER_IS = re.compile(
    rf"\b(?:answer|^assistant|(?:correct|right|best) (?:option|choice)){_IS}", re.IGNORECASE
)  # "answer is "
_IS_RIGHT = re.compile(rf"{_LETTER} is (?:the )?(?:correct|right|best|answer)\b")  # "C is correct"
_FIRST_LETTER = re.compile(rf"{_OPTION}{_LETTER}")  # "Option (B)"
_LETTER_ALONE = re.compile(rf"{_OPTION}{_LETTER}\.?")  # "B."
_NAMED_LETTER = re.compile(  # "I think C", or any "(C)"
    rf"(?:(?i:\b(?:think|believe|choose|pick|select|say|go with|it is|it['’]s|option|choice))\s|(?=\()){_LETTER}"
)
_OR = r"\s?(?:[/&]|,?\s?\b(?i:or|and)\b(?i: maybe| perhaps| possibly)?)\s?"
_OR_ANOTHER = re.compile(rf"[.:]?(?:{_OR}|,\s?(?!\S+ (?:is|are)\b)){_OPTION}{_LETTER}")  # " or B"; not ", A is wrong"
_ENDS_IN_OR = re.compile(rf"{_LETTER}{_OR}{_OPTION}$")  # "A or "
_SEPARATOR = re.compile(r"[.:),]?(?: [-–](?= ))? ?")  # between a letter and its option's text
_LISTED = re.compile(r"(?<!\S)\(?([A-Z])[.):]\s")  # "B. " in a list of options
_DENIED = re.compile(r"\b(?:not|neither|nor|cannot|incorrect|wrong|unlikely)\b|n['’]t\b", re.IGNORECASE)

# "No, it is not", but neither "yes or no" nor "no one knows".
_NO_ANSWER = r"one|idea|way|doubt|information|answer|evidence|video|audio|clue|comment"
_YES_OR_NO = re.compile(
    r"(yes|yeah|yep|no|nope|(?:true|false)(?! \w))\b"
    rf"(?! ?(?:/|or\b|and\b) ?(?:yes|no|false)\b|(?<=no)[ -](?:{_NO_ANSWER})\b)",
    re.IGNORECASE,
)

LONGEST_STATEMENT = 400  # characters; a model that is stuck in a loop states its answer thousands of times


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
    as_listed = [f"{letter}. {option}" for letter, option in zip(letters, options, strict=True)]
    if reply in as_listed:
        return as_listed.index(reply)
    by_text = _option_with_text(final_answer(reply), options)
    if by_text is not None:
        return by_text

    stated = {_at_start(statement, options) for statement in _stated_answers(text)} - {None}
    stated = stated or _called_right(text, letters)
    if stated:
        return stated.pop() if len(stated) == 1 else None
    if _FIRST_LETTER.match(text):
        return _at_start(text, options)
    *earlier_lines, last_line = text.split("\n")
    if earlier_lines and _LETTER_ALONE.fullmatch(last_line):  # after some reasoning
        return _at_start(last_line, options)
    return _within_a_sentence(text, options)


def parse_yes_no(reply: str) -> bool | None:
    """True for a reply that begins with yes, or states that as its answer, and False for no."""
    text = _without_markup(reply)
    found = set()
    last_word = re.split(r"[,.:\n] ?", text.rstrip(".!"))[-1]  # as in "From the sound, yes."
    statements = [text, *_stated_answers(text)]
    if last_word.lower() in ("yes", "no"):
        statements.append(last_word)
    for statement in statements:
        match = _YES_OR_NO.match(statement.lstrip("([ "))
        if match:
            found.add(match[1].lower() in ("yes", "yeah", "yep", "true"))
    return found.pop() if len(found) == 1 else None


def final_answer(reply: str) -> str:
    """The reply after its <think> part, or what it marks as the answer. Reasoning that was cut off gives nothing."""
    text = reply.rpartition("</think>")[2].partition("<think>")[0]
    marked = re.findall(r"<answer>(.*?)(?:</answer>|$)", text, re.DOTALL)
    marked += re.findall(r"\\boxed\{(?:\\text\w*\{)?(.*?)\}", text)
    if marked:
        return " or ".join(dict.fromkeys(each.strip() for each in marked))
    return text.strip()


def _without_markup(reply: str) -> str:
    text = final_answer(reply)
    lines = re.sub(r"[*_`\"“”]", "", text).splitlines()
    # With single spaces and no blank lines, the patterns stay simple and quick.
    return "\n".join(" ".join(line.split()) for line in lines if line.strip()).strip("' ")


def _called_right(text: str, letters: str) -> set[int | None]:
    """The options in each "C is correct"; None for that in "A or C is correct"."""
    called: set[int | None] = set()
    for match in _IS_RIGHT.finditer(text):
        letter = match["letter"].upper()
        before = text[max(0, match.start() - 24) : match.start()]
        is_unclear = _ENDS_IN_OR.search(before) or _DENIED.search(before.rpartition(",")[2].rpartition(".")[2])
        called.add(None if is_unclear or letter not in letters else letters.index(letter))
    return called


def _stated_answers(text: str) -> set[str]:
    """The rest of the line after each "the answer is". A final answer outranks the others."""
    matches = list(_FINAL_ANSWER.finditer(text))[-1:] or _ANSWER_IS.finditer(text)
    return {text[match.end() : match.end() + LONGEST_STATEMENT].partition("\n")[0] for match in matches}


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
    said = _SEPARATOR.sub("", rest, count=1).partition("\n")[0]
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
            if number != chosen and number < len(options) and line.startswith(options[number], match.end()):
                return True
    return False


def _within_a_sentence(text: str, options: Sequence[str]) -> int | None:
    """The one option that a sentence names, such as "I think C" or "The sound is B. rain"."""
    letters = LETTERS[: len(options)]
    matches = list(_NAMED_LETTER.finditer(text))
    named = {match["letter"].upper() for match in matches}
    named |= {letter for letter, option in zip(letters, options, strict=True) if f"{letter}. {option}" in text}
    if len(named) != 1 or _DENIED.search(text) or any(_OR_ANOTHER.match(text, match.end()) for match in matches):
        return None
    (letter,) = named
    return letters.index(letter) if letter in letters else None


# The scores of questions whose answer is yes or no.


def truth_of(references: Sequence[str]) -> bool | None:
    """True if the references are just "yes" or "true", False if "no" or "false", and None for any other question."""
    for word, truth in (("yes", True), ("no", False), ("true", True), ("false", False)):
        if all(is_exact_match(reference, word) for reference in references):
            return truth
    return None


def is_yes_or_no(references: Sequence[Sequence[str]]) -> bool:
    """Whether most of the questions are, which makes them a benchmark of that kind."""
    return sum(truth_of(each) is not None for each in references) > len(references) / 2


def yes_no_statistics(items: Sequence[Item]) -> dict[str, Statistic]:
    """Yes is the positive class. A reply that says neither is wrong, and other questions do not count."""
    truths = [truth_of(item.references) for item in items]
    replies = [parse_yes_no(item.answer) for item in items]
    counts = np.array([truth is not None for truth in truths])
    is_right = counts & np.array([reply == truth for reply, truth in zip(replies, truths, strict=True)])
    says_yes = counts & np.array([reply is True for reply in replies])
    is_yes = np.array([truth is True for truth in truths])
    true_positive = says_yes & is_yes
    return {
        "Accuracy": mean_of(is_right, counts),
        "Precision": mean_of(true_positive, says_yes),
        "Recall": mean_of(true_positive, is_yes),
        "F1": mean_of(2 * true_positive, says_yes.astype(int) + is_yes),  # 2 TP / (2 TP + FP + FN)
        "Yes_share": mean_of(says_yes, counts),
    }


def count_unparsed(items: Sequence[Item]) -> dict[str, float]:
    replies = [parse_yes_no(item.answer) for item in items if truth_of(item.references) is not None]
    return {"total": len(replies), "unparsed": replies.count(None)}


def majority_statistic(items: Sequence[Item]) -> Statistic:
    """The accuracy of always giving the commoner answer."""
    truths = [truth_of(item.references) for item in items]
    guess = "yes" if truths.count(True) >= truths.count(False) else "no"
    return yes_no_statistics([item._replace(answer=guess) for item in items])["Accuracy"]
