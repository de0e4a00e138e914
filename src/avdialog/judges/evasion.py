"""What a text tells beyond its question, and whether it declines to tell: "i am not sure"."""

import re

from avdialog.judges.wording import NEGATION, Words, stance, stem

_CANNOT = (
    r"can ?not|can'?t|couldn'?t|could not|unable|(?:not|\w+n't) (?:be )?(?:able|possible|easy)|impossible|no way"
    r"|hard|difficult|tough|no ?(?:one|body) can|rather not"
)
_FIND_OUT = (
    r"(?:tell|say|know|determin|identif|answer|confirm|judg|guess|discern|recall|remember|specif|understand|help)\w*"
    r"|sure|certain|(?:make|made|figure|work) (?:\w+ )?out"
)
_NOT = r"(?:\bnot|n't|\bdont|\bcannot)"
_WAYS_TO_DECLINE = [
    rf"(?<!\bhe )(?<!she )(?<!they )\b(?:{_CANNOT}) (?:(?!hear |see )\w+ ){{0,3}}(?:{_FIND_OUT})\b",
    rf"(?:^|\bi )(?!he |she |they |the )[\w ]{{0,12}}{_NOT} (?:\w+ )?(?:know|remember|recall)\b",
    rf"(?:^|\b(?:i|it|that|this)\b)[\w' ]{{0,8}}{_NOT} (?:\w+ ){{0,2}}(?:certain|clear|obvious|known|specified)\b",
    rf"{_NOT} (?:\w+ ){{0,5}}(?:sure|information)\b",
    rf"(?:{_NOT}|\b(?:{_CANNOT}) to) (?:\w+ )?(?:see|hear|show|catch|notice) (?:wh(?!ile|ite)\w+|how|if)\b",
    r"\b(?:unclear|unsure|uncertain|unknown|dunno|no (?:idea|clue|telling|information|comment)|who knows|it depends)\b",
    r"\b(?:may|might) or (?:may|might) not\b|\beither .{1,80} or .{0,20}(?:not|n't)$",
    r"^(?:(?:maybe|perhaps|possibly)(?: not)?\W*)+$|^(?:\w+ )?(?:could|might|may)(?: be)?(?: either)?$",
]
_DECLINES = re.compile("|".join(_WAYS_TO_DECLINE))
_GUESSES = re.compile(r"\b(?:but|though|however|maybe|perhaps|probably|possibly|likely|i think|looks like)\b,? (?!not)")
_CLAUSE_END = re.compile(r"(?<=[,;.!?]) | (?=(?:but|although|though|however|maybe|probably) )")
_ASKS_IF_KNOWN = re.compile(r"\b(?:can|could|do) you (?:tell|know|make out|understand)\b(?! if| whether)")

_GRAMMAR = """a an the some any this that these those he she it they him her them his hers its their i me my you we
there here is are was were am be been being do does did done doing have has had having can could will would may might
should s t d m re ve ll don doesn didn isn aren wasn of in on at to for from with by into onto out up down off about as
and or but so if because while then what which who where when why how whether just only also very really quite too else
other another more all yes like around various several certain different particular specific maybe perhaps possibly
probably either"""
_PLACEHOLDER = r"(?:some|any)(?:thing|one|body|where|time|how)|things?|stuff|objects?|items?"
_OF_ANY_VIDEO = """person people place room location area reason way point activity action sound noise kind type sort
piece lot few number video clip scene frame audio background seem appear look see seen hear heard show shown visible
audible happen make go get take use think whole entire throughout time"""
_EMPTY_WORD = re.compile("|".join([_PLACEHOLDER, *_GRAMMAR.split()]))
_EMPTY_STEMS = set(map(stem, _OF_ANY_VIDEO.split()))
_PEOPLE = {"man", "woman", "child"}  # other words for "he" and "she", unless the question is who

_ASKS_FOR_THING = re.compile(r"\b(?:what|which|who|where)\b(?!.*\b(?:do(?! you| they| we)|doing|happen\w*|going on)\b)")
_SUBJECT_AND_VERB = re.compile(
    r"^(?:he|she|they|it|the (?:man|woman|person|guy|lady|boy|girl))(?:(?: is| are| was|'s) \w+ing| \w+s| \w+ed)\b"
)
_SOMETHING = (  # with no more said of it than where it is
    rf"(?:(?:up|out|down|an?|some|kind of|sort of) )*(?:{_PLACEHOLDER})"
    r"(?:$| (?:is|are|on|in|into|to|from|at|with|out|off)\b)"
)


def claim(text: str) -> str:
    """The text without its clauses that decline: "i am not sure, but it is red" gives "it is red"."""
    kept = [clause for clause in _CLAUSE_END.split(text) if not _declines(clause)]
    return " ".join(kept).removeprefix("but ").rstrip(",;. ")


def declines(question: str, text: str) -> bool:
    """Whether a text says that the answer is not known, and makes no guess. It may say why: "it is too dark"."""
    if _ASKS_IF_KNOWN.search(question) and stance(text) is False:
        return True
    clauses = _CLAUSE_END.split(text)
    if _declines(clauses[0]) and not _GUESSES.search(text):
        return True
    return any(map(_declines, clauses)) and not news(question, claim(text)) and stance(claim(text)) is None


def _declines(clause: str) -> bool:
    return bool(_DECLINES.search(clause.strip(",;.!? ")))


def news(question: str, text: str) -> Words:
    """The stems of the words that tell something, and are not the question's. Any negation counts as "no"."""
    if _repeats_the_choice(question, text) or re.search(rf"\bdo(?:es|ing)? {_SOMETHING}", text):
        return set()
    words = _stems(text) - _given_by(question)
    if not _ASKS_FOR_THING.search(question):
        return words
    # Where a thing is asked for, "he is holding" and "he puts something on the bed" do not tell it.
    rest = _SUBJECT_AND_VERB.sub("", text).lstrip()
    if re.match(_SOMETHING, rest):
        return set()
    return words & _stems(rest) or words


def _repeats_the_choice(question: str, text: str) -> bool:
    choice = re.search(r"\w+ or [^?]+", question)
    return choice is not None and choice[0] in text


def _given_by(question: str) -> Words:
    """What an answer can say without knowing anything."""
    start, _, option = question.partition(" or ")
    if option:  # "is it a cat or a dog?" holds its own answer. The first option is taken to be as long as the second.
        return _stems(" ".join(start.split()[: -len(option.split())]))
    return _stems(question) if re.search(r"\bwho|gender", question) else _stems(question) | _PEOPLE


def shared_words(first: str, second: str) -> float:
    """Of the words that tell something in either text, the share that both have."""
    return len(_stems(first) & _stems(second)) / max(1, len(_stems(first) | _stems(second)))


def _stems(text: str) -> Words:
    words = re.findall(r"\w+", NEGATION.sub(" no ", text))
    return {stem(word) for word in words if not _EMPTY_WORD.fullmatch(word)} - _EMPTY_STEMS
