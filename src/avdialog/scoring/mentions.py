"""Which option a text chooses. A wrong letter is worse than none, so any doubt gives none.

1. Find each mention of an option, by its letter or its whole text. "A or B" is one mention, of two options.
2. The words around a mention tell how firmly it chooses, or that it rules its option out.
3. The firmest mentions decide, if they agree, and nothing after them takes the choice back.
"""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from string import ascii_uppercase as LETTERS
from typing import NamedTuple


class Force(IntEnum):
    """How firmly a mention chooses."""

    RULED_OUT = 0  # "It is not B"
    DISCUSSED = 1  # "B would be louder"
    PASSING = 2  # "Maybe B?"
    LISTED = 3  # "B. rain" at the start of a later line
    NAMED = 4  # "I think B"
    OPENING = 5  # "B. It is loud."
    STATED = 6  # "so the answer is B"
    OWN_LINE = 7  # "Answer: B"
    FINAL = 8  # "my final answer is B"


class Mention(NamedTuple):
    """A place in the text that names one option, or several in one breath."""

    options: frozenset[int]
    start: int
    end: int
    has_letter: bool
    has_text: bool


LABEL = 8  # characters within which an option's text, after a letter, says what that letter stands for
CONTEXT = 200  # characters that are read on either side of a mention

# A capital that is no part of a word or an abbreviation. A small letter counts only in "(b)", "b." and the like.
_LETTER = (
    r"(?P<noun>\b(?i:option|choice|letter) )?(?:[(\['] ?)?(?<![A-Za-z0-9])(?<!\w['.-])"
    r"(?P<letter>[A-Z](?![A-Za-z0-9]|['-]\w)|[a-z](?=[)\]]|[.:]?(?:\n|$)|[.:] | because))(?: ?[)\]]|')?"
)
_ABBREVIATION_GOES_ON = re.compile(r"\.[A-Za-z]\b\.")
_AFTER_NO_WORD = r"is|or|and|but|because|since|as|given|rather than|instead|seems|fits|matches|does"
_WORD_GOES_ON = {
    "A": re.compile(rf" (?!(?:{_AFTER_NO_WORD}|was|would|can|cannot|isn't|doesn't)\b)[('\[]?[\w…]"),
    "I": re.compile(rf",? (?!(?:{_AFTER_NO_WORD}|not)\b)[('\[]?[\w…]| not\b"),
}
_BEFORE_TEXT = r"[.:,]? ?(?:[-–—] )?[('\[]?"  # between a letter and its option's text
_OR = re.compile(r"[.,]? ?\(?(?:[/&+或和]|(?:or|and|nor|and/or)\b)(?: (?:maybe|perhaps|possibly|even))?,? ?", re.I)

_SENTENCE_END = re.compile(r"(?<!\.\.)[.!?;](?: |$)|\n")  # three dots end none
_CLAUSE_END = re.compile(
    r",|\b(?:but|because|since|as|so|while|and|therefore|thus|given)\b"
    r"|(?=\b(?:rather than|instead of|unlike|not (?:option )?\(?(?-i:[A-Z])\b))",
    re.I,
)
DENIAL = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|incorrect|wrong|false|unlikely|impossible|implausible|absent|distractor"
    r"|rul\w+ out|(?:is|are) out|eliminat\w+|exclud\w+|reject\w*|discard\w*|doubt|less|least|worst"
    r"|rather than|instead of|unlike|except|other than)\b|n't\b|[不非❌✗]|无法",
    re.I,
)
_VERDICT_AGAINST = re.compile(  # what follows in "A. This is wrong"
    r"\W{0,4}(?:(?:but|however|this|that|which|it|option|one|is|was|seems),? |that's |it's ){0,5}"
    r"(?:(?:incorrect|wrong|unlikely|ruled out|out|no|nope)\b(?! \w)|(?:not|isn't|doesn't|does not|can't be|cannot be)"
    r" (?:correct|right|true|it|so|fit|match|heard|seen|shown|the (?:answer|case))\b)",
    re.I,
)
SUPPOSITION = re.compile(
    r"\b(?:if|unless|whether|suppos\w+|assum\w+|might|may|could|tempt\w+|at first|initial\w*|thought|consider|check"
    r"|first (?:guess|impression)|(?:one|people|some|many|others) would|obvious|previous|example|format)\b|如果|有人",
    re.I,
)
_CONTRAST = re.compile(r"\b(?:but|however|yet|though|although)\b", re.I)
RETRACTION = re.compile(
    r"(?:^|(?<=[.,;!?\n—-]) ?|\b(?:but|no|oh) )(?:actually|sorry|oops|correction|i mean|in fact,? it(?: is|'s)"
    r"|on second thoughts?|on reflection|scratch that|i was wrong|that was a mistake|hmm?,? no"
    r"|wait(?!, let me (?:double-)?(?:check|verify)\b(?![\s\S]*\b(?:no|not|wrong)\b)))\b|等等|错了",
    re.I,
)

_SURELY = r"(?:(?:clearly|definitely|probably|(?:most )?likely|therefore|thus|indeed|actually) )?"
IS = rf"(?:(?: (?:is|would be|must be|should be|will be|seems to be))(?: ?:)?| ?[:=]| [-–—]|(?=\n))\s?{_SURELY}"
_GOOD = r"(?:correct|right|best|closest|most \w+)"
_STATES = re.compile(
    rf"(?P<final>\bfinal |最终)?(?:\b(?:answer|{_GOOD} (?:option|choice|one)|(?:my|(?<=final )) ?choice)"
    rf"(?: here| to (?:the|this|your) question)?{IS}|(?:答案|正确选项)(?:应该?)?[是为]?:? ?)(?:\n(?=\Z))?\Z",
    re.I,
)
_IS_RIGHT = re.compile(
    rf",? (?:(?:is|seems) {_SURELY}(?:the )?(?:correct|right|best|better|answer|most likely)|fits best|best \w+s)"
    r"\b(?! (?:after|before|about|only|if|when)\b)|\W{1,3}(?:correct|yes)(?! \w)",
    re.I,
)
_NAMES = re.compile(
    rf"(?:\b(?:think|believe|choose|pick|select|say|go with|is|it's|be|leaves|leaving|so|therefore|thus"
    rf"|corresponds to|matches)[,:]? {_SURELY}"
    r"|选择?)\Z",
    re.I,
)
_ENDS_THERE = re.compile(r" ?(?:$|[\n.,;:!)–—-]|\(|(?:because|since|as|given|which|rather than|instead of)\b)")
_ENDS_LINE = re.compile(r"[.!]?(?:\n|$)")
_LABEL_LINE = re.compile(r"(?:- )?(?:Option )?\(?[A-Z][.):]")


def read_choice(text: str, options: Sequence[str]) -> int | None:
    """The number of the option that a plain text chooses."""
    weighed = [(mention, _force(mention, text)) for mention in _mentions(text, options)]
    retracted_at = max((match.start() for match in RETRACTION.finditer(text)), default=0)
    afterwards = [(mention, force) for mention, force in weighed if mention.start >= retracted_at]
    if any(force >= Force.STATED for _, force in afterwards):
        weighed = afterwards

    firmest = max((force for _, force in weighed), default=Force.PASSING)
    if firmest < Force.LISTED:
        return None
    deciding = [mention for mention, force in weighed if force == firmest]
    last = deciding[-1]
    chosen = last.options if firmest == Force.FINAL else frozenset().union(*(each.options for each in deciding))
    if len(chosen) > 1 or max(chosen) >= len(options) or last.end <= retracted_at:
        return None
    if any(_speaks_against(mention, force, last, firmest) for mention, force in weighed):
        return None
    return max(chosen)


def _speaks_against(mention: Mention, force: Force, choice: Mention, firmness: Force) -> bool:
    """Whether a mention casts doubt on the choice. The firmer that is, the more it takes."""
    is_later = mention.start > choice.start
    if force == Force.RULED_OUT:
        return mention.has_letter and choice.options <= mention.options and (is_later or firmness <= Force.NAMED)
    narrows_down = choice.options <= mention.options and not is_later  # "It is A or B. I choose B."
    if mention.options == choice.options or narrows_down:
        return False
    if firmness <= Force.NAMED:
        return True
    if firmness == Force.OPENING:
        is_its_label = not choice.has_text and mention.has_text and mention.start - choice.end < LABEL  # "A: The wind."
        return force >= Force.PASSING or is_its_label
    return is_later and force >= Force.PASSING


def _mentions(text: str, options: Sequence[str]) -> list[Mention]:
    """The text's mentions, with those that "or", "and" or a comma joins as one."""
    joined: list[Mention] = []
    for mention in _single_mentions(text, options):
        between = text[joined[-1].end : mention.start] if joined else ""
        is_listed = between in (",", ", ", " ") and mention.has_letter and not text.startswith(" is ", mention.end)
        if is_listed or _OR.fullmatch(between):
            joined[-1] = joined[-1]._replace(options=joined[-1].options | mention.options, end=mention.end)
        else:
            joined.append(mention)
    return joined


def _single_mentions(text: str, options: Sequence[str]) -> Iterator[Mention]:
    """A letter's mention takes in the option's text that follows, whose words then count for nothing else."""
    texts = [option.rstrip(".").lower() for option in options]
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    any_text = "|".join(map(re.escape, longest_first)) or "(?!)"
    whole_text = rf"(?P<text>(?ai:{any_text}))(?!\w|[.,:'-]\w)"
    label_text = re.compile(rf"{_BEFORE_TEXT}?{whole_text}(?:\.(?= [a-z]))?[)\]']?")
    # An option's text of one letter is read as a letter.
    text_or_letter = re.compile(rf"(?<![\w.-])(?![A-Za-z]\W*$){whole_text}(?<!\b[A-Za-z])|{_LETTER}")

    position = 0
    while match := text_or_letter.search(text, position):
        position = match.end()
        if match["text"]:
            yield Mention(_having(match["text"], texts), match.start(), position, has_letter=False, has_text=True)
            continue
        number = LETTERS.index(match["letter"].upper())
        if number >= len(options) and match["letter"].islower():  # a variable, such as x
            continue
        label = label_text.match(text, position)
        if label and number in _having(label["text"], texts):
            position = label.end()
            yield Mention(frozenset([number]), match.start(), position, has_letter=True, has_text=True)
        elif not _is_a_word(match):
            meant = {number}
            if label and _ENDS_LINE.match(text, label.end()):  # one option's letter, and another's text
                meant |= _having(label["text"], texts)
            yield Mention(frozenset(meant), match.start(), position, has_letter=True, has_text=False)


def _having(text: str, texts: list[str]) -> frozenset[int]:
    return frozenset(number for number, each in enumerate(texts) if each == text.lower())


def _is_a_word(match: re.Match[str]) -> bool:
    """Whether a letter is English, as in "A dog", "I think" and "D.C."."""
    text = match.string
    if _ABBREVIATION_GOES_ON.match(text, match.end()):
        return True
    goes_on = _WORD_GOES_ON.get(match[0].lstrip("(['"))
    return bool(goes_on and goes_on.match(text, match.end()))


def _force(mention: Mention, text: str) -> Force:
    before = text[max(0, mention.start - CONTEXT) : mention.start]
    after = text[mention.end : mention.end + CONTEXT]
    states = _STATES.search(before)
    sentence_before = _SENTENCE_END.split(before.removesuffix("\n") if states else before)[-1]
    sentence_after = _SENTENCE_END.split(after)[0]
    clause_before = _CLAUSE_END.split(sentence_before)[-1]
    clause_after = _CLAUSE_END.split(re.sub(r"^,(?: however,)?(?= (?:is|which)\b)", "", sentence_after))[0]
    ends_there = bool(_ENDS_THERE.match(after))

    if DENIAL.search(clause_before) or _VERDICT_AGAINST.match(after):
        return Force.RULED_OUT
    if DENIAL.search(clause_after) and not (states and ends_there):
        return Force.RULED_OUT
    asserted = re.sub(r"^(?:although|though|while)\b[^,]*,", "", sentence_before, flags=re.I)
    is_asked = after.startswith("?", len(sentence_after))
    if is_asked or SUPPOSITION.search(asserted) or re.match(r",? (?:only )?if\b", after):
        return Force.PASSING
    if states and before.endswith("\n") and _LABEL_LINE.match(after.partition("\n")[2]):  # "Answer:" heads a list
        return Force.LISTED
    if states and (mention.has_letter or ends_there):
        if re.search(r"\b(?:but|however|yet)\b|但", sentence_after):
            return Force.NAMED
        if states["final"]:
            return Force.FINAL
        begins_line = before[: states.start()][-1:] in ("", "\n")
        return Force.OWN_LINE if begins_line else Force.STATED
    if _IS_RIGHT.match(after) and (mention.has_letter or not clause_before.strip()):
        return Force.STATED
    if _stands_alone(mention, text):
        return Force.OWN_LINE
    if not mention.has_letter:  # in a sentence, an option's text chooses nothing, but it may cast doubt
        is_named = _NAMES.search(re.sub(r"\b(?:the|an?) $", "", before))
        return Force.PASSING if is_named and ends_there else Force.DISCUSSED
    if _CONTRAST.search(sentence_after):
        return Force.PASSING
    if ends_there and mention.start == 0:
        return Force.OPENING
    is_set_off = not clause_before.strip("- ") or text[mention.start] in "(["
    is_marked = _NAMES.search(before) or is_set_off or mention.has_text
    if is_marked and (ends_there or mention.has_text or clause_before.lower().endswith(("choose ", "pick "))):
        return Force.LISTED if before.rstrip("- ").endswith("\n") else Force.NAMED
    return Force.PASSING if ends_there else Force.DISCUSSED


def _stands_alone(mention: Mention, text: str) -> bool:
    """Whether the mention is all of the first or the last line, and no entry in a list of the options."""
    before = text[: mention.start]
    after = text[mention.end :].lstrip(".!")
    if not before and after.startswith("\n"):
        others = re.split(r"\b(?:[Ee]xplanation|[Oo]ther)\b", after)[0]  # what is listed there is not on offer
    elif not after and before.endswith("\n"):
        others = before
    else:
        return False
    return not (mention.has_text and any(map(_LABEL_LINE.match, others.split("\n"))))
