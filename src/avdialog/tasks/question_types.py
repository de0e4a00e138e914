"""Types of question: one spelling for each of a benchmark's, and a rough guide by keyword where it gives none."""

import re
import unicodedata
from collections.abc import Iterable

# The first that matches wins.
QUESTION_TYPES = {
    "sound": r"\b(hear|heard|sounds?|audio|noises?|music|say|says|said|talk\w*|speak\w*)\b",
    "count": r"\bhow many\b",
    "colour": r"\bcolou?rs?\b",
    "order and time": r"\b(how long|when|before|after|next|then|first|last|start\w*|begin\w*|end|ends|suddenly)\b",
    "movement": r"\b(move\w*|moving|walk\w*|direction|which way)\b",
    "place": r"\b(where|room)\b",
    "person": r"\b(who|name|how old|(man|male) or|(woman|female) or)\b",
    "object": r"\b(hold\w*|wear\w*|objects?|items?|carry\w*)\b",
    "action": r"\bwhat\b.*\b(do|doing|happen\w*)\b",
    "yes or no": r"^(\w+ , |so |and )?(is|are|was|were|do|does|did|can|could|has|have|any)\b",
}


def question_type(question: str) -> str:
    for kind, words in QUESTION_TYPES.items():
        if re.search(words, question.lower()):
            return kind
    return "other"


def type_key(kind: str) -> str:
    """What all spellings of a type share, whatever their case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", kind).casefold().split())


def one_spelling(kinds: Iterable[str]) -> list[str]:
    """The types, each spelled as it is the first time."""
    first: dict[str, str] = {}
    return [first.setdefault(type_key(kind), kind) for kind in kinds]
