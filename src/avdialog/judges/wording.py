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
_LARGER_NUMBER = re.compile(r"teen\b|(?:twen|thir|for|fif|six|seven|eigh|nine)ty\b|hundred|thousand|dozen|\d,\d")

Words = set[str]  # those of one possibility, without fillers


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
    """Whether a number is asked for, and the answer has just one, which no reference has."""
    if not re.search(r"\bhow many\b|\b(?:which|what) number\b", question):
        return False
    if any(map(_LARGER_NUMBER.search, [answer, *references])):
        return False
    given = _numbers_in(answer)
    stated = [_numbers_in(reference) for reference in references]
    # A reference with several, such as "one man and one woman", may add up to it.
    is_clear = len(given) == 1 and any(len(numbers) == 1 for numbers in stated)
    return is_clear and not any(given[0] in numbers for numbers in stated)


def _numbers_in(text: str) -> list[str]:
    words = re.findall(r"\d+(?:\.\d+)?|[a-z]+", text.replace("no one", "none"))
    return [_NUMBERS.get(word, word) for word in words if word in _NUMBERS or word[0].isdigit()]


def supported_share(answer: str, references: Sequence[str]) -> float:
    """Of the possibilities that an answer offers, the share that the references name. 1 if it offers just one."""
    known = set().union(*map(_content_words, references))
    sentences = re.split(r"[.!?;]\s", answer)
    lists = [_listed_in(sentence) for sentence in sentences] + [_parallel_sentences(sentences)]
    shares = [1.0]
    for possibilities in filter(None, lists):
        supported = sum(not known.isdisjoint(words) for words in possibilities)
        shares.append(max(1, supported) / len(possibilities))
    return min(shares)


def _listed_in(sentence: str) -> list[Words]:
    """The possibilities in "red or blue", and in "it is red, blue and green"."""
    sentence = re.sub(r"^(?:yes|no),? (?!or\b)", "", sentence)
    affirmed = _NEGATION.split(sentence)[0]  # "he doesn't talk or laugh" offers nothing
    parts = [part.strip() for part in re.split(r",|/|\bor\b|\band\b", affirmed) if _content_words(part)]
    if len(parts) > 1 and re.search(r"\bor\b|/", affirmed):
        return [_content_words(part) for part in parts]
    # Without "or", only single things make a list. Clauses, as in "he walks in, sits, and reads", tell a story.
    things = [part for part in parts[1:] if len(_content_words(part)) == 1 and not part.endswith(("s", "ing"))]
    if len(things) < 2:
        return []
    return [_content_words(part) for part in [parts[0], *things]]


def _parallel_sentences(sentences: list[str]) -> list[Words]:
    """The possibilities in sentences that differ in one word: "it is red. it is blue"."""
    by_sentence = [_content_words(sentence) for sentence in sentences]
    shared = set.intersection(*by_sentence)
    differences = [words - shared for words in by_sentence]
    return differences if all(len(words) == 1 for words in differences) else []


def _content_words(text: str) -> Words:
    words = re.findall(r"\w+", text)
    return {_NUMBERS.get(word, word).removesuffix("s") for word in words if not _FILLER.fullmatch(word)} - {""}
