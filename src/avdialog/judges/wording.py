"""What the local judge tells from the words alone."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import final_answer, parse_yes_no

# A bare yes or no, another number, and a list of possibilities.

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
    text = " ".join(final_answer(text).lower().replace("’", "'").replace("*", "").split())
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


# What a text tells beyond its question, and whether it declines to tell: "i am not sure".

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
_GRAMMAR_WORD = re.compile("|".join([_PLACEHOLDER, *_GRAMMAR.split()]))
_EMPTY_STEMS = set(map(stem, _OF_ANY_VIDEO.split()))
_WORDS_FOR_PEOPLE = {"man", "woman", "child"}  # other words for "he" and "she", unless the question is who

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
    words = (_stems(text) - _given_by(question)) or _last_particle(question, text)
    if not _ASKS_FOR_THING.search(question):
        return words
    # Where a thing is asked for, "he is holding" and "he puts something on the bed" do not tell it.
    rest = _SUBJECT_AND_VERB.sub("", text).lstrip()
    if re.match(_SOMETHING, rest):
        return set()
    return words & _stems(rest) or words


def _last_particle(question: str, text: str) -> Words:
    """A word such as "up" or "off" is mostly grammar, but at a text's end it may be all that is told: "it moves up"."""
    return set(re.findall(r"\b(?:up|down|in|out|on|off)$", text)) - set(re.findall(r"\w+", question))


def echoes(question: str, text: str) -> bool:
    """Whether a text has no word that its question lacks, as "he walks" after "where does he walk?"."""
    asked, said = ({stem(word) for word in re.findall(r"\w+", each)} for each in (question, text))
    return said <= asked and "or" not in asked  # a question that offers a choice holds its own answer


def _repeats_the_choice(question: str, text: str) -> bool:
    choice = re.search(r"\w+ or [^?]+", question)
    return choice is not None and choice[0] in text


def _given_by(question: str) -> Words:
    """What an answer can say without knowing anything."""
    start, _, option = question.partition(" or ")
    if option:  # "is it a cat or a dog?" holds its own answer. The first option is taken to be as long as the second.
        return _stems(" ".join(start.split()[: -len(option.split())]))
    return _stems(question) if re.search(r"\bwho|gender", question) else _stems(question) | _WORDS_FOR_PEOPLE


def shared_words(first: str, second: str) -> float:
    """Of the words that tell something in either text, the share that both have."""
    return len(_stems(first) & _stems(second)) / max(1, len(_stems(first) | _stems(second)))


def _stems(text: str) -> Words:
    words = re.findall(r"\w+", NEGATION.sub(" no ", text))
    return {stem(word) for word in words if not _GRAMMAR_WORD.fullmatch(word)} - _EMPTY_STEMS


# The order in which a text says that things happen, from words such as "then", "after" and "first".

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
