"""The official tokenising, without Java: Stanford CoreNLP 3.4.1's PTBTokenizer, lower-cased, less punctuation.

As in the original, the longest match of any rule is the next token, and the first rule wins a tie. If a rule has a
named group, only that is the token; the rest is context that counts towards the length but is read again.
A carriage return is a space here, where the original would end the line and shift all later answers.
"""

import re
from functools import lru_cache

DELETED = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])

_LETTER = r"[^\W\d_²³¹¼½¾]"
_ALNUM = r"[^\W_²³¹¼½¾]"
_APOSTROPHE = "['’]"
_ANY_QUOTE = "['’`‘]"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_PART = rf"(?:[dol]{_ANY_QUOTE}{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_PART}(?:[-_‐‑]{_PART})*"
_AUXILIARY = rf"{_APOSTROPHE}(?:[msd]|re|ve|ll)"
_NOT = rf"n{_ANY_QUOTE}t"
_ABBREVIATIONS = (
    "mr|mrs|ms|drs?|profs?|sens?|reps?|lt|col|gen|govs?|adm|rev|maj|sgt|cpl|pvt|capt|ste?|ave|pres|lieut|hon|brig|"
    "cmdr|supt|det|mt|ft|adj|adv|asst|assoc|ens|insp|vs|alex|wm|jos|cf|treas|ph|dept|natl|invt|elec|mfg|"
    "jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|wed|thu|thurs|fri|ala|ariz|calif|colo|conn|ct|dak|fla|"
    "ga|ind|kans?|ky|md|mich|minn|mo|mont|neb|nev|okla|penn|tenn|va|vt|wisc?|wyo|inc|cos?|corp|ltd|plc|rt|bancorp|"
    "bhd|assn|univ|intl|sys|tel|est|ext|sq|jr|sr|bros|ph\\.d|ed\\.d|blvd|rd|esq|etc|al|seq|bldg"
)

_RULES = [
    re.compile(rule, re.IGNORECASE)
    for rule in (
        # Two words written as one: can|not, gon|na
        r"(?P<t>can)not|(?P<u>gon|wan)na|(?P<v>got)ta|(?P<w>lem|gim)me",
        # A markup tag: <unk>
        r"</?[a-z!?][\w:.-]*/?>",
        # A word before a contraction (he|'s, does|n't), or by itself
        rf"(?P<t>{_WORD}){_AUXILIARY}",
        rf"(?P<t>[a-z]*[a-mo-z]){_NOT}",
        _WORD,
        # Words that keep their apostrophe: 'em, c'mon, O'Neil, ma'am, y'|all, 't|is
        rf"{_APOSTROPHE}(?:n{_APOSTROPHE}|em|till?|cause|[2-9]0s)|{_APOSTROPHE}n(?![a-z])|[ldj]{_APOSTROPHE}",
        rf"(?:dunkin|somethin|ol){_APOSTROPHE}|c'mon|e'er|s'mores|ev'ry|li'l|nat'l",
        rf"(?-i:[A-HJ-XZn]){_ANY_QUOTE}{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouy]{_ANY_QUOTE}(?-i:[aeiouA-Z]){_LETTER}*",
        rf"(?P<t>y{_APOSTROPHE}){_LETTER}",
        r"(?P<t>'t)(?:is|was)",
        # URLs, email addresses, @names and #tags
        r"https?://[^\s\"<>|()]+[^\s\"<>|.!?(){},-]|[a-z0-9][^\s\"<>|()]*@(?:[^\s\"<>|().]+\.)*[^\s\"<>|().]+",
        rf"@[a-z_]\w*|#{_WORD}",
        # A contraction: 's, n't
        rf"(?P<t>{_AUXILIARY}|{_NOT})(?:[^a-z]|$)",
        # A number: -3.5, 10:30
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        # Abbreviations: mr., u.s., '99, and any word whose full stop is followed by a comma or the like
        rf"(?:{_ABBREVIATIONS})\.|[a-z](?:\.[a-z])*\.",
        rf"{_APOSTROPHE}\d\d$",
        rf"(?P<t>(?:{_WORD}|{_COMPOUND})\.)[,;:]",
        # Compounds: 3.5-inch, t-shirt, AT&T, and/or
        r"[a-z0-9][a-z0-9.,]*(?:-(?:[a-z](?:\.[a-z])+\.|[a-z0-9]+))+",
        _COMPOUND,
        r"(?-i:[A-Z]+(?:[+&][A-Z]+)+)",
        r"[a-z0-9]+(?:-[a-z]+){0,2}(?:\\?/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",
        # A smiley: :-)
        r"(?P<t>[<>]?[:;=][-o*']?(?-i:[()DPdpO\\{@|\[\]]))(?:[^a-z]|$)",
        # A run of punctuation, or else any one character
        r"&amp;|-+|\.{3,5}|[?!]+|\*+|_+|@+|#+|<<|>>|''|``|\S",
    )
]
_SYMBOLS = {
    **dict.fromkeys('"“”‘’«»„…–—―‐‑', "'"),  # each becomes a quote, a dash or an ellipsis, and all those are deleted
    "[": "-lsb-",
    "]": "-rsb-",
    "{": "-lcb-",
    "}": "-rcb-",
    "&amp;": "&",
    "£": "#",
    "€": "$",
    "¢": "cents",
    "¼": "1/4",
    "½": "1/2",
    "¾": "3/4",
}
_FUSED = frozenset(["cannot", "gonna", "wanna", "gotta", "lemme", "gimme"])
_NUMBER_FOLLOWS = re.compile(r"\b(ca|figs?|prop|nos?|art|pp|op)\.(?= ?\d)", re.IGNORECASE)


def tokenize(text: str) -> list[str]:
    tokens: list[str] = []
    # Splitting puts the abbreviations that a number follows at the odd indices. They keep their full stop: "no. 5".
    for index, part in enumerate(_NUMBER_FOLLOWS.split(text)):
        if index % 2:
            tokens.append(f"{part.lower()}.")
        else:
            for chunk in part.split():
                tokens += _split(chunk)
    return tokens


@lru_cache(maxsize=1 << 16)
def _split(chunk: str) -> tuple[str, ...]:
    """The tokens of a piece of text with no space in it."""
    if chunk.isascii() and chunk.isalpha() and chunk.lower() not in _FUSED:  # most words need no rule
        return (chunk.lower(),)
    tokens = []
    position = 0
    while position < len(chunk):
        # No real token has 200 characters. Without that limit, a very long chunk would take cubic time.
        attempts = [rule.match(chunk, position, position + 200) for rule in _RULES]
        longest = max((match for match in attempts if match), key=re.Match.end)
        token = longest[longest.lastgroup] if longest.lastgroup else longest[0]
        position += len(token)
        tokens.append(_normalised(token))
    return tuple(token for token in tokens if token not in DELETED)


def _normalised(token: str) -> str:
    """The token as the official program writes it. Dashes, dots, emoji and unprintables become "--", to be deleted."""
    if token in _SYMBOLS:
        return _SYMBOLS[token]
    if re.fullmatch(r"-{2,4}|\.+", token) or not token.isprintable() or max(token) > "\uffff":
        return "--"
    if re.fullmatch(f"{_AUXILIARY}|{_NOT}", token, re.IGNORECASE):
        token = token.replace("’", "'").replace("‘", "`")
    return token.replace("(", "-lrb-").replace(")", "-rrb-").lower()
