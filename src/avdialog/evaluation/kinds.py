"""Sorting questions into kinds, by keywords: a rough guide for reports, with no claim to be exact."""

import re
from collections.abc import Callable, Iterable

from avdialog.scoring.scored import Item

# The first kind that matches wins.
_KINDS = {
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


def kind_of(item: Item) -> str:
    return item.kind or next(
        (kind for kind, words in _KINDS.items() if re.search(words, item.question.lower())), "other"
    )


def groups(items: Iterable[Item], label: Callable[[Item], str]) -> dict[str, list[int]]:
    """The indices of the items with each label."""
    found: dict[str, list[int]] = {}
    for index, item in enumerate(items):
        found.setdefault(label(item), []).append(index)
    return dict(sorted(found.items()))
