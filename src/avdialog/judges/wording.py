"""What the local judge tells from the words alone: a bare yes or no, another number, and a list of possibilities."""

import re
from collections.abc import Sequence

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import parse_yes_no, without_reasoning

_AUXILIARY = r"(?:is|are|was|were|am|do|does|did|can|could|has|have|had|will|would|should)"
_SUBJECT = r"(?:he|she|it|they|there|you|i|we|this|that|anyone|anybody|someone|(?:the|a|an|his|her|their) \w+)"
NEGATION = re.compile(r"\b(?:no|not|never|neither|nor|nothing|none|nobody|without|cannot)\b|n't\b")
_OTHER_WORDS_FOR = {
    "yes": r"yeah|yea|yep|yup|correct|indeed|true$|i (?:think|believe) so",
    "no": r"false$|nope|nah|not really|not at all|not that i (?:can |could )?\w+|i do(?:n't| not) (?:think|believe) so",
}
_EMPTY_WORD = re.compile(rf"yes|no|not|he|she|it|they|there|i|that|so|think|the|answer|s|t|{_AUXILIARY}n?")
_YES_AND_NO = re.compile(r"(?:yes\W+(?:or |and )?no|no\W+(?:or |and )?yes)(?! \w)")
_ONES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_ONES += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBERS = {word: str(number) for number, word in enumerate(_ONES)}
_NUMBERS |= {"once": "1", "twice": "2", "single": "1", "none": "0"}
_FILLER = re.compile("a|an|the|some|his|her|their|of|in|on|at|to|it|is|be|maybe|perhaps|possibly|either|or|and")
_LARGER_NUMBER = re.compile("|".join([*_TENS, r"hundred|thousand|dozen|\d,\d"]))
_PEOPLE = {"guy": "man", "men": "man", "male": "man", "lady": "woman", "women": "woman", "female": "woman"}
_PEOPLE |= dict.fromkeys(["boy", "girl", "kid", "children"], "child")
LONG_ANSWER_WORDS = 18
MOST_CLAUSES = 8

Words = set[str]  # those of one possibility, without fillers


def tidy(text: str) -> str:
    """Lower case, with ordinary spacing and no final full stop. AVSD's texts are tokenised: `he 's in .`"""
    text = " ".join(without_reasoning(text).lower().replace("’", "'").replace("*", "").split())
    text = re.sub(r" ?' ?(s|t|d|m|re|ve|ll)\b", r"'\1", text).replace(" n't", "n't")
    text = re.sub(r"(?<![\w.,:/-])\d{1,2}(?![\w:/']|[.,]\d)", lambda digits: _in_words(int(digits[0])), text)
    return re.sub(r" ([.,?!;:])", r"\1", text).rstrip(". ")


def _in_words(number: int) -> str:
    """A number under 100. The models do not take 2 for two."""
    if number < len(_ONES):
        return _ONES[number]
    tens, ones = divmod(number, 10)
    return f"{_TENS[tens - 2]} {_ONES[ones]}".removesuffix(" zero")


def clauses(answer: str) -> list[str]:
    """The parts of a long answer, of which one may hold all that was asked. A short one has none."""
    if len(answer.split()) <= LONG_ANSWER_WORDS:
        return []
    parts = [part.strip() for part in re.split(r"[.!?;,:]\s", answer)]
    return [part for part in parts if len(part.split()) > 2][:MOST_CLAUSES]


def is_part_of(answer: str, reference: str) -> bool:
    """Whether an answer of a word or two is in the reference, as "red" is in "her shirt is red"."""
    words = _content_words(NEGATION.sub(" no ", answer))
    return len(answer.split()) <= 2 and bool(words) and words <= _content_words(NEGATION.sub(" no ", reference))


def stance(text: str) -> bool | None:
    """Whether a text begins with yes or with no, in any of the usual words."""
    return parse_yes_no(_with_yes_or_no(text))


def is_bare(text: str) -> bool:
    """Whether a text says yes or no and nothing else, as "no, he doesn't" does."""
    words = re.findall(r"\w+", _with_yes_or_no(text))
    return stance(text) is not None and all(map(_EMPTY_WORD.fullmatch, words))


def says_nothing(question: str, answer: str) -> bool:
    """Whether the answer has no word, is both yes and no, or is the question."""
    return not any(map(str.isalnum, answer)) or is_exact_match(answer, question) or bool(_YES_AND_NO.match(answer))


def _with_yes_or_no(text: str) -> str:
    for word, others in _OTHER_WORDS_FOR.items():
        text = re.sub(rf"^(?:{others})\b", word, text)
    return text


def as_statement(question: str) -> str | None:
    """What a yes would affirm: "does he sweep?" gives "he does sweep". None for another kind of question."""
    asked = re.fullmatch(rf"(?:.*[.,?] |so |and )?({_AUXILIARY}) (?:({_SUBJECT}) )?([^?]*)\??", question)
    if not asked or re.search(r"ing or \w+ing\b| or (?:a|an|the|is|does) ", question):  # one or the other
        return None
    auxiliary, subject, rest = asked.groups()
    return f"{subject} {auxiliary} {rest}" if subject else f"{auxiliary} {rest}"


def with_subject(question: str, text: str) -> str:
    """After "is the door open?", "it is open" gives "the door is open"."""
    asked = re.match(rf"{_AUXILIARY} ((?:the|his|her|their) \w+) ", question)
    return re.sub(r"^(?:it|he|she|they)(?= )", asked[1], text) if asked else text


def gives_a_number(question: str, answer: str) -> bool:
    """Whether a number is asked for, and the answer has one."""
    return bool(re.search(r"\bhow many\b|\b(?:which|what) number\b", question) and _numbers_in(answer))


def gives_another_number(question: str, answer: str, references: Sequence[str]) -> bool:
    """Whether a number is asked for, and the answer has just one, which no reference has."""
    if not gives_a_number(question, answer):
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
    affirmed = NEGATION.split(sentence)[0]  # "he doesn't talk or laugh" offers nothing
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


def stem(word: str) -> str:
    """Roughly, a word without its ending, so that "sitting" is "sits". Also, "twice" is "two", and "guy" is "man"."""
    word = (_NUMBERS | _PEOPLE).get(word, word)
    word = re.sub(r"(?<=[a-z][a-rt-z])s$", "", word)
    word = re.sub(r"(?<=[a-z]{2})(?:ing|(?<!e)ed)$", "", word)
    return re.sub(r"(?<=[a-z]{2})(?:i?e|[iy]|(?<=([a-z]))\1)$", "", word)
