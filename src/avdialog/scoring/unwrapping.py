"""What surrounds the answer in a model's reply: reasoning, tags, markup, and turns that the model went on to invent."""

import re
import unicodedata

from avdialog.files.text import MAX_UTTERANCE_CHARACTERS

CUT_OFF = " [cut off]"  # we add it to a reply that was cut off before its answer, so that a file of replies tells so

_THOUGHT = r"(?:seed:)?(?:think|thinking|thoughts?|reason|reasoning|analysis|reflection|scratchpad|details)"
_OPENS_REASONING = (
    rf"[<◁]{_THOUGHT}[>▷]|\[think\]|<\|(?:begin_of|start)_{_THOUGHT}\|>"
    r"|<\|channel\|?>(?:analysis|thought)|(?-i:\Aanalysis(?=[A-Z]))"  # gpt-oss, with its special tokens or without
)
_CLOSES_REASONING = (
    rf"[<◁]/{_THOUGHT}[>▷]|\[/think\]|<\|(?:end_of|end)_{_THOUGHT}\|>"
    r"|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal"
)
_REASONING = re.compile(rf"({_OPENS_REASONING}).*?({_CLOSES_REASONING}|\Z)", re.IGNORECASE | re.DOTALL)
_END_OF_REASONING = re.compile(_CLOSES_REASONING, re.IGNORECASE)

_ANSWER = r"(?:answer|final_answer|final|solution|conclusion|response|output|box)"
_CLOSES_ANSWER = rf"</{_ANSWER}>|<\|(?:end_of|end)_{_ANSWER}\|>"
_TAGGED = re.compile(  # HTML's <output> may only be named in a sentence
    rf"(?:(?!(?<= )<output> )<{_ANSWER}>|<\|(?:begin_of|start)_{_ANSWER}\|>)(.*?)(?:{_CLOSES_ANSWER}|\Z)",
    re.IGNORECASE | re.DOTALL,
)
_END_OF_ANSWER = re.compile(_CLOSES_ANSWER, re.IGNORECASE)

_OWN_ROLE = re.compile(r"\A(?:<\|im_start\|>)?(?:assistant ?[:\n]\s*)+", re.IGNORECASE)
_NEXT_TURN = re.compile(
    r"<\|(?:im_end|im_start|endoftext|end|eot_id|return|user)\|>|<end_of_(?:turn|utterance)>|<turn\|>|\[INST\]"
    r"|</s>(?=\s*\S)"
    r"|\n[#* ]{0,6}(?i:user|human|(?:next )?question(?: \d+)?|q)\*{0,2} ?[:：]"
    r"|\n(?i:user|#+ instruction:?)\n"
    r"|(?<=[.!?]) ?(?:User|Human|Question|Q):| ?\b(?:USER|HUMAN):"
    r"|\n(?!So\b|But\b|Thus\b|Therefore\b)[^\n]{1,300}\?\n+(?:Answer|A):"  # a new question, with no label
)
# Nothing, or words that lead up to an answer, so that what follows them is still the model's own turn.
_PREAMBLE = re.compile(r"(?:(?:sure|okay|ok|certainly)[.,!] ?)?(?:(?:let me|let's) [a-z ,'-]{1,80}\.)?", re.IGNORECASE)

BOXED = re.compile(r"\\boxed ?\{((?:[^{}]|\{[^{}]{0,200}\}){0,200})\}")
_LATEX_STYLE = re.compile(r"\\(?:text|math|bold)[a-z]{0,6} ?\{([^{}]{0,200})\}")
_MARKUP = re.compile(r"\\[()\[\],; ]|\$(?!\d)|[*_`\"“”「」#{}]|</?(?:b|i|em|strong|p|s)>|^> ", re.MULTILINE)
_BRACKETS_AND_STOPS = str.maketrans("【】。、’", "[].,'")


def own_words(reply: str) -> str:
    """The reply without its reasoning and invented turns. Where it has tags for the answer, only what those hold."""
    if reply.endswith(CUT_OFF):
        return ""
    text = _REASONING.sub(_unless_quoted, whole_characters(reply))
    # Where the prompt opened the reasoning, there is only a closing tag. An invented turn may have one of its own.
    text = _END_OF_REASONING.split(text, maxsplit=1)[-1]
    text = _first_turn(_OWN_ROLE.sub("", text.strip()))
    text = _END_OF_REASONING.split(text)[-1]
    tagged = [_innermost(each) for each in _TAGGED.findall(text)]
    return " or ".join(dict.fromkeys(tagged)) if tagged else _END_OF_ANSWER.sub("", text).strip()


def _unless_quoted(reasoning: re.Match[str]) -> str:
    """Nothing, unless HTML's <details> is only named within a line, and never closed."""
    opening, closing = reasoning.groups()
    begins_line = reasoning.string[max(0, reasoning.start() - 1) : reasoning.start()] in ("", "\n")
    is_only_named = not closing and not begins_line and opening.lower() == "<details>"
    return reasoning[0] if is_only_named else ""


def _innermost(text: str) -> str:
    """Tags may be nested, as a box in an answer."""
    inner = _TAGGED.search(text)
    return (inner[1] if inner else text).strip()


def _first_turn(text: str) -> str:
    for match in _NEXT_TURN.finditer(text):
        before = text[: match.start()].rstrip()
        after_any_tag = before.rpartition(">")[2] or before
        if not _PREAMBLE.fullmatch(after_any_tag):
            # After "Let me restate it:" comes the question that was asked.
            return text if before.endswith(":") else before
    return text


def reached_its_answer(reply: str) -> bool:
    """Whether the reply shows that its reasoning, its answer or its turn came to an end."""
    has_closing_tag = _END_OF_REASONING.search(reply) or _END_OF_ANSWER.search(reply)
    return bool(has_closing_tag) or _first_turn(reply) != reply


def whole_characters(text: str) -> str:
    """The text without any half of a surrogate pair, which is left where a server cuts an emoji in two."""
    return text.encode(errors="ignore").decode()


def without_latex_styles(text: str) -> str:
    return _LATEX_STYLE.sub(r"\1", text)


def plain(text: str) -> str:
    """The text without Markdown, LaTeX or full-width signs, and with single spaces and no blank lines."""
    text = unicodedata.normalize("NFKC", text).translate(_BRACKETS_AND_STOPS)
    text = _MARKUP.sub("", without_latex_styles(text))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    return abridged("\n".join(filter(None, lines)).strip("' "))


def abridged(text: str) -> str:
    """The start and the end of a very long text, such as a model writes that is stuck in a loop."""
    if len(text) <= MAX_UTTERANCE_CHARACTERS:
        return text
    half = MAX_UTTERANCE_CHARACTERS // 2 - 2
    start = text[:half].rsplit(" ", 1)[0]
    end = text[-half:].split(" ", 1)[-1]
    return f"{start} … {end}"
