"""The order in which a text says that things happen, from words such as "then", "after" and "first"."""

import re
from itertools import combinations
from typing import NamedTuple

import numpy as np

from avdialog.judges.wording import stem

_THAT = r"(?:which|(?:doing )?(?:that|this|so))\b"  # "after that" means "then"
_THEN = re.compile(
    rf"\b(?:then|afterwards?|after {_THAT}|later(?! than)|next(?! to)|subsequently|thereafter|followed by"
    r"|proceeds to|goes on to|until)\b"
)
_EARLIER = re.compile(rf"\b(?:before {_THAT}|beforehand|earlier(?! than)|previously)\b")
_BEFORE = r"before|prior to|earlier than|precedes"
_AFTER = (
    r"after|later than|preceded by|follows|(?<!is )(?<!are )following|^having|upon|as soon as"
    r"|(?:once|^when)(?= he| she| they| the| it)"
)
_BEFORE_OR_AFTER = re.compile(rf"\b(?:comes? |happens? )?(?:(?P<before>{_BEFORE})|{_AFTER})\b")
_NEXT_CLAUSE = re.compile(r",| (?=(?:he|she|they|someone|the \w+ (?:is|\w+s))\b)")
_LISTED = re.compile(r"[,;.]|\band\b|\bbut\b")

# Words that place their own clause.
_FIRST = re.compile(
    r"\b(?:first(?:ly)?|initially|(?:start|begin)\w* (?:\w+ )?(?:by|with)|(?:at |in )?the (?:start|beginning))\b"
)
_LAST = re.compile(
    r"\b(?:last(?:ly)?|finally|eventually|second(?:ly)?$|(?:end|finish)\w* (?:by|with|up)|(?:at |in )?the end)\b"
)
_NO_EVENT = re.compile(r"(?:\W*\b(?:yes|no|he|she|they|it|is|at|in|right|just|only|soon|shortly|immediately)\b)*\W*")

_ARTICLES = {"a", "an", "the", "his", "her", "their", "some"}
_BOTH_WAYS = {"and", "or", "with", "while", "as", "near", "beside", "next", "by", "like", ","}

MOST_EVENTS = 8
SAME_EVENT = 0.4  # the similarity from which two clauses may tell of one event
LONGEST_LINK = 4  # in words


class Event(NamedTuple):
    """A clause. Those of one stage are only listed, as in "a cup and a plate", and may come in any order."""

    text: str
    place: int  # -1 if it is said to be first, and 1 if last
    step: int  # how many times "then", or the like, comes before it

    @property
    def stage(self) -> tuple[int, int]:
        return self.place, self.step


def events(question: str, text: str) -> list[Event]:
    """A text's clauses from the earliest to the latest: "he reads after he sits" gives "he sits", "he reads"."""
    if re.search(r"\b(?:order|sequence)\b", question) and not _BEFORE_OR_AFTER.search(text):
        text = _LISTED.sub(" then ", text)
    text = " then ".join(reversed(_EARLIER.split(text)))
    steps = [step for part in _THEN.split(text) for step in _steps(question, part.strip(", "))]
    found = []
    for number, step in enumerate(steps):
        place = 0
        for clause in _LISTED.split(step):
            place = _place(clause.strip()) or place
            clause = _FIRST.sub("", _LAST.sub("", clause.strip()))
            if not _NO_EVENT.fullmatch(clause):
                found.append(Event(" ".join(clause.split()), place, number))
    if len(found) == 1 and not found[0].place and question.startswith(("what", "which")):  # "what comes first?"
        return [found[0]._replace(place=_place(question))]
    return sorted(found[:MOST_EVENTS], key=lambda event: event.stage)


def _place(clause: str) -> int:
    return bool(_LAST.search(clause)) - bool(_FIRST.search(clause))


def _steps(question: str, text: str, most: int = MOST_EVENTS) -> list[str]:
    """The sides of each "before" and "after", in the order of time."""
    link = _BEFORE_OR_AFTER.search(text)
    if not link or not most:
        return [text]
    main = text[: link.start()]
    other = text[link.end() :].strip()
    if _NO_EVENT.fullmatch(main):  # the main clause comes second, or is the question's: "after he sits(, he reads)"
        other, *rest = _NEXT_CLAUSE.split(other, maxsplit=1)
        main = rest[0] if rest else _BEFORE_OR_AFTER.split(question)[0].rstrip("?")
    others = _steps(question, other, most - 1)
    return [main, *others] if link["before"] else [*others, main]


def can_differ(answer: list[Event], reference: list[Event]) -> bool:
    """Whether the two say enough about the order to disagree."""
    if len(answer) == 1:
        return bool(answer[0].place) and _has_stages(reference)
    return min(len(answer), len(reference)) > 1 and (_has_stages(answer) or _has_stages(reference))


def _has_stages(events: list[Event]) -> bool:
    return len({event.stage for event in events}) > 1


def agreement(answer: list[Event], reference: list[Event], similarities: np.ndarray) -> int:
    """-1 if the two have any events the other way round, 1 if they have the same order, and 0 if that is not told.

    Two clauses tell of one event if each is the other's most similar.
    """
    nearest = enumerate(similarities.argmax(axis=1))
    same = [(i, j) for i, j in nearest if similarities[:, j].argmax() == i and similarities[i, j] > SAME_EVENT]
    if len(answer) == 1 and same:
        expected = reference[0] if answer[0].place < 0 else reference[-1]
        return 1 if reference[same[0][1]].stage == expected.stage else -1
    signs = []
    for (ours, theirs), (our_later, their_other) in combinations(same, 2):
        if _has_stages([answer[ours], answer[our_later]]) or _has_stages([reference[theirs], reference[their_other]]):
            signs.append(1 if theirs < their_other else -1)
    return min(signs, default=0)


def swaps_roles(answer: str, reference: str) -> bool:
    """Whether two words have changed places, as in "the dog chases the cat" and "the cat chases the dog"."""
    ours = _links(answer)
    theirs = _links(reference)
    return any((right, link, left) in theirs - ours for left, link, right in ours - theirs)


def _links(text: str) -> set[tuple[str, str, str]]:
    """Each two words that are near one another, with the words between them, unless those read both ways."""
    text = re.sub(r"(?:,| and|, and) then\b", " then", text)
    words = [word for word in re.findall(r"\w+|,", text) if word not in _ARTICLES]
    found = set()
    for start, left in enumerate(words):
        for end in range(start + 2, min(start + 2 + LONGEST_LINK, len(words))):
            link = words[start + 1 : end]
            if _BOTH_WAYS.isdisjoint(link) and link not in (["is"], ["are"]):
                found.add((stem(left), " ".join(link), stem(words[end])))
    return found
