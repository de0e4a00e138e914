"""The official tokenising, without Java: Stanford CoreNLP 3.4.1's PTBTokenizer, lower-cased, less punctuation.

As in the original, the longest match of any rule is the next token, and the first rule wins a tie. A rule's group
`t`, if it has one, is the token; the rest is context that counts towards the length but is read again.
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
        r"(?P<t>can)not|(?P<u>gon|wan)na|(?P<v>got)ta|(?P<w>lem|gim)me",
        r"</?[a-z!?][\w:.-]*/?>",
        rf"(?P<t>{_WORD}){_AUXILIARY}",
        rf"(?P<t>[a-z]*[a-mo-z]){_NOT}",
        _WORD,
        rf"{_APOSTROPHE}(?:n{_APOSTROPHE}|em|till?|cause|[2-9]0s)|{_APOSTROPHE}n(?![a-z])|[ldj]{_APOSTROPHE}",
        rf"(?:dunkin|somethin|ol){_APOSTROPHE}|c'mon|e'er|s'mores|ev'ry|li'l|nat'l",
        rf"(?-i:[A-HJ-XZn]){_ANY_QUOTE}{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouy]{_ANY_QUOTE}(?-i:[aeiouA-Z]){_LETTER}*",
        rf"(?P<t>y{_APOSTROPHE}){_LETTER}",
        r"(?P<t>'t)(?:is|was)",
        r"https?://[^\s\"<>|()]+[^\s\"<>|.!?(){},-]|[a-z0-9][^\s\"<>|()]*@(?:[^\s\"<>|().]+\.)*[^\s\"<>|().]+",
        rf"@[a-z_]\w*|#{_WORD}",
        rf"(?P<t>{_AUXILIARY}|{_NOT})(?:[^a-z]|$)",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        rf"(?:{_ABBREVIATIONS})\.|[a-z](?:\.[a-z])*\.",
        rf"{_APOSTROPHE}\d\d$",
        rf"(?P<t>(?:{_WORD}|{_COMPOUND})\.)[,;:]",
        r"[a-z0-9][a-z0-9.,]*(?:-(?:[a-z](?:\.[a-z])+\.|[a-z0-9]+))+",
        _COMPOUND,
        r"(?-i:[A-Z]+(?:[+&][A-Z]+)+)",
        r"[a-z0-9]+(?:-[a-z]+){0,2}(?:\\?/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",
        r"(?P<t>[<>]?[:;=][-o*']?(?-i:[()DPdpO\\{@|\[\]]))(?:[^a-z]|$)",
        r"&amp;|-+|\.{3,5}|[?!]+|\*+|_+|@+|#+|<<|>>|''|``|\S",
    )
]
_SYMBOLS = {
    **dict.fromkeys('"“”‘’«»„…–—―‐‑', "'"),  # each becomes a quote, a dash or an ellipsis, and all those are deleted
    **{"[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-", "&amp;": "&"},
    **{"£": "#", "€": "$", "¢": "cents", "¼": "1/4", "½": "1/2", "¾": "3/4"},
}
_FUSED = frozenset(["cannot", "gonna", "wanna", "gotta", "lemme", "gimme"])
_NUMBER_FOLLOWS = re.compile(r"\b(ca|figs?|prop|nos?|art|pp|op)\.(?= ?\d)", re.IGNORECASE)


def tokenize(text: str) -> list[str]:
    tokens: list[str] = []
    for index, stretch in enumerate(_NUMBER_FOLLOWS.split(text)):
        if index % 2:  # "no. 5" keeps its stop
            tokens.append(f"{stretch.lower()}.")
        else:
            tokens += [token for chunk in stretch.split() for token in _split(chunk)]
    return tokens


@lru_cache(maxsize=1 << 16)
def _split(chunk: str) -> tuple[str, ...]:
    if chunk.isascii() and chunk.isalpha() and chunk.lower() not in _FUSED:
        return (chunk.lower(),)
    tokens, position = [], 0
    while position < len(chunk):
        # No real token is as long as the window, which keeps a hostile chunk from taking cubic time.
        matches = filter(None, (rule.match(chunk, position, position + 200) for rule in _RULES))
        longest = max(matches, key=re.Match.end)
        token = longest[longest.lastgroup or 0]
        position += len(token)
        tokens.append(_normalised(token))
    return tuple(token for token in tokens if token not in DELETED)


def _normalised(token: str) -> str:
    if token in _SYMBOLS:
        return _SYMBOLS[token]
    if re.fullmatch(r"-{2,4}|\.+", token) or not token.isprintable() or max(token) > "\uffff":
        return "--"
    if re.fullmatch(f"{_AUXILIARY}|{_NOT}", token, re.IGNORECASE):
        token = token.replace("’", "'").replace("‘", "`")
    return token.replace("(", "-lrb-").replace(")", "-rrb-").lower()
