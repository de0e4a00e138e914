"""What the local judge tells from the words alone: a bare yes or no, another number, and a list of possibilities."""

import re
from collections.abc import Sequence

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no, without_reasoning

_AUXILIARY = r"(?:is|are|was|were|am|do|does|did|can|could|has|have|had|will|would|should)"
_SUBJECT = r"(?:he|she|it|they|there|you|i|we|this|that|anyone|anybody|someone|(?:the|a|an|his|her|their) \w+)"
_NEGATION = re.compile(r"\b(?:no|not|never|neither|nor|nothing|none|nobody|without|cannot)\b|n't\b")
_OTHER_WORDS_FOR = {"yes": r"yeah|yea|yep|yup|correct|indeed", "no": r"nope|nah|not really|not at all"}
_EMPTY_WORD = re.compile(rf"yes|no|not|he|she|it|they|there|i|that|so|think|the|answer|s|t|{_AUXILIARY}n?")
_YES_AND_NO = re.compile(r"(?:yes\W+(?:or |and )?no|no\W+(?:or |and )?yes)(?! \w)")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_NUMBERS |= {"once": "1", "twice": "2", "single": "1", "none": "0"}
_FILLER = re.compile("a|an|the|some|his|her|their|of|in|on|at|to|it|is|be|maybe|perhaps|possibly|either|or|and")
SHORT_ITEM_WORDS = 2  # an item of a list has no more, without fillers


def tidy(text: str) -> str:
    """Lower case, with ordinary spacing and no final full stop. AVSD's texts are tokenised: `he 's in .`"""
    text = " ".join(without_reasoning(text).lower().replace("’", "'").replace("*", "").split())
    text = re.sub(r" ?' ?(s|t|d|m|re|ve|ll)\b", r"'\1", text).replace(" n't", "n't")
    return re.sub(r" ([.,?!;:])", r"\1", text).rstrip(". ")


def stance(text: str) -> bool | None:
    """Whether a text begins with yes or with no, in any of the usual words."""
    return parse_yes_no(_with_yes_or_no(text))


def is_bare(text: str) -> bool:
    """Whether a text says yes or no and nothing else, as "no, he doesn't" does."""
    words = re.findall(r"\w+", _with_yes_or_no(text))
    return stance(text) is not None and all(map(_EMPTY_WORD.fullmatch, words))


def says_nothing(question: str, answer: str) -> bool:
    """Whether the answer has no word, repeats the question, or is both yes and no."""
    has_word = any(map(str.isalnum, answer))
    return not has_word or is_exact_match(answer, question) or bool(_YES_AND_NO.match(answer))


def _with_yes_or_no(text: str) -> str:
    for word, others in _OTHER_WORDS_FOR.items():
        text = re.sub(rf"^(?:{others})\b", word, text)
    return text


def as_statement(question: str) -> str | None:
    """What a yes would affirm: "does he sweep?" gives "he does sweep". None for another kind of question."""
    asked = re.fullmatch(rf"(?:.*[.,?] |so |and )?({_AUXILIARY}) (?:({_SUBJECT}) )?([^?]*)\??", question)
    if not asked:
        return None
    auxiliary, subject, rest = asked.groups()
    return f"{subject} {auxiliary} {rest}" if subject else f"{auxiliary} {rest}"


def gives_another_number(question: str, answer: str, references: Sequence[str]) -> bool:
    """Whether a number is asked for, and the answer's numbers are all other than the references'."""
    if not re.search(r"\bhow many\b|\b(?:which|what) number\b", question):
        return False
    given = _numbers_in(answer)
    right = set().union(*map(_numbers_in, references))
    return bool(given and right and given.isdisjoint(right))


def _numbers_in(text: str) -> set[str]:
    words = re.findall(r"\d+(?:\.\d+)?|[a-z]+", text.replace("no one", "none"))
    return {_NUMBERS.get(word, word) for word in words if word in _NUMBERS or word[0].isdigit()}


def supported_share(answer: str, references: Sequence[str]) -> float:
    """Of the possibilities that an answer offers, the share that the references name. 1 if it offers just one."""
    known = set().union(*map(_content_words, references))
    shares = [1.0]
    for items in _lists_in(answer):
        supported = sum(not known.isdisjoint(item) for item in items)
        shares.append(max(1, supported) / len(items))
    return min(shares)


def _lists_in(answer: str) -> list[list[set[str]]]:
    """Each list's items as words: alternatives, three or more short items, or sentences that differ in a word."""
    lists = []
    sentences = [sentence for sentence in re.split(r"[.!?;]\s", answer) if sentence]
    for sentence in sentences:
        if _NEGATION.search(sentence.removeprefix("no")):  # "he doesn't talk or laugh" offers nothing
            continue
        items = [_content_words(part) for part in re.split(r",|/|\bor\b|\band\b", sentence)]
        items = [words for words in items if words]
        is_choice = len(items) > 1 and re.search(r"\bor\b|/", sentence)
        short_items = sum(len(words) <= SHORT_ITEM_WORDS for words in items)
        if is_choice or short_items > 2:
            # The first may be long, as it begins the sentence.
            lists.append([items[0], *(words for words in items[1:] if len(words) <= SHORT_ITEM_WORDS or is_choice)])

    by_sentence = [_content_words(sentence) for sentence in sentences]
    shared = set.intersection(*by_sentence) if by_sentence else set()
    differences = [words - shared for words in by_sentence]
    if len(differences) > 1 and all(len(words) == 1 for words in differences):
        lists.append(differences)
    return lists


def _content_words(text: str) -> set[str]:
    words = re.findall(r"\w+", text)
    return {_NUMBERS.get(word, word).removesuffix("s") for word in words if not _FILLER.fullmatch(word)} - {""}
