"""A reply's final answer, and what it chooses: an option, or yes or no. A reply that is not clear chooses nothing."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

import numpy as np

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.mentions import CONTEXT, DENIAL, IS, RETRACTION, SUPPOSITION, read_choice
from avdialog.scoring.scored import Item
from avdialog.scoring.statistics import Statistic, mean_of
from avdialog.scoring.unwrapping import BOXED, abridged, own_words, plain, reached_its_answer, without_latex_styles

# "Answer:" at the start of a line, or "Final Answer" as a heading.
_ANSWER_LABEL = re.compile(r"^[#* ]{0,6}(final )?answer\*{0,2} ?(?:[:：]\*{0,2}|$(?=\n))", re.IGNORECASE | re.MULTILINE)
_ANSWER_IS = re.compile(rf"\banswer(?: to (?:the|this|your) question)?{IS}", re.IGNORECASE)

# "No, it is not", but neither "yes or no" nor "yes?". Before a noun it is no answer: "No sound was given".
_AFTER_NO = r"it|there|the|this|that|they|he|she|i|we|you|a|an|because|since|as|not|no"
_YES_OR_NO = re.compile(
    rf"[(\[' ]*(yes|yeah|yep|no(?!-\w| (?!(?:{_AFTER_NO})\b)\w)|nope|(?:true|false)(?! \w))\b"
    r"(?!\?|,? ?(?:/|or\b|and\b) ?(?:maybe |perhaps )?(?:yes|no(?! \w)|false)\b)",
    re.IGNORECASE,
)
_QUOTING = re.compile(r"\b(?:says?|said|asks?|shouts?|repl\w+|reads?)\W*$", re.IGNORECASE)
_MILD = ("actually", "i mean", "in fact")  # these may only add to what was said
_WALK_BEGINS = re.compile(r"^(?:- )?(?:Option )?\(?A[.):] ?\w", re.MULTILINE)  # as a walk through the options does


def final_answer(reply: str) -> str:
    """The reply without reasoning or invented turns, or the part that it marks as its answer.

    An ordinary answer stays as it is. Reasoning that was cut off gives nothing. Reasoning with no tag or label cannot
    be told from an open answer.
    """
    text = _after_label(own_words(reply))
    boxed = [without_latex_styles(each).strip() for each in BOXED.findall(text)]
    return " or ".join(dict.fromkeys(boxed)) if boxed else text


def _after_label(text: str) -> str:
    """What follows the last line that begins "Answer:". Of several different answers, only a final one counts."""
    labels = list(_ANSWER_LABEL.finditer(text))
    if not labels:
        return text
    ends = [label.start() for label in labels[1:]] + [len(text)]
    answers = [text[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)]
    is_clear = len(set(answers)) == 1 or any(label[1] for label in labels[-2:])
    return answers[-1] if is_clear else text


def _only_repeats(reply: str, choice: str) -> bool:
    """Whether the reply says the choice again and again, and nothing else."""
    said = re.findall(r"\w+", reply.lower())
    chosen = re.findall(r"\w+", choice.lower())
    return len(said) > len(chosen) and set(said) <= set(chosen)


def seems_to_choose(cut_reply: str, options: Sequence[str]) -> bool:
    """Whether a reply that was cut off would be read as a choice, though it may only have been weighing one.

    It has made its choice if it begins with it, or if its reasoning came to an end. No options stand for yes or no.
    """

    def parse(text: str) -> int | None:
        return parse_choice(text, options) if options else parse_yes_no(text)

    chosen = parse(cut_reply)
    if chosen is None:
        return False
    words = plain(own_words(cut_reply))
    may_be_a_walk = options and chosen == 0 and _WALK_BEGINS.search(words) and not _ANSWER_IS.search(words)
    if may_be_a_walk and not _only_repeats(words, f"A. {options[0]}"):
        return True
    if reached_its_answer(cut_reply):
        return False
    first_clause = re.split(r"[.,\n]", cut_reply.strip(), maxsplit=1)[0]
    return parse(first_clause) != chosen


def chosen_option(replies: Sequence[str], options: Sequence[str]) -> int | None:
    """The option that all replies choose. Reply r saw the options rotated by r, as the circular protocol asks them."""
    chosen = set(parse_rotations(replies, options))
    return chosen.pop() if len(chosen) == 1 else None


def parse_rotations(replies: Sequence[str], options: Sequence[str]) -> list[int | None]:
    """The option that each reply chooses, by its number before any rotation."""
    if not options:
        return []
    chosen: list[int | None] = []
    for by, reply in enumerate(replies):
        shown = parse_choice(reply, rotated(options, by))
        chosen.append(None if shown is None else (shown + by) % len(options))
    return chosen


def rotated(options: Sequence[str], by: int) -> tuple[str, ...]:
    return (*options[by:], *options[:by])


def parse_choice(reply: str, options: Sequence[str]) -> int | None:
    """The number of the option that a reply chooses, by its letter or by its whole text."""
    letters = LETTERS[: len(options)]
    as_listed = [f"{letter}. {option}" for letter, option in zip(letters, options, strict=True)]
    if reply in as_listed:
        return as_listed.index(reply)

    words = own_words(reply)
    bare = plain(words).strip("()[].: ").upper()
    if len(bare) == 1 and bare in letters:
        return letters.index(bare)
    if words in options:
        return options.index(words)
    repeated = [number for number, option in enumerate(options) if is_exact_match(abridged(words), option)]
    if len(repeated) == 1:
        return repeated[0]
    stated = BOXED.sub(r"answer: \1", words)
    return read_choice(plain(stated), [plain(option) for option in options])


def parse_yes_no(reply: str) -> bool | None:
    """True for a reply that begins or ends with yes, or states that as its answer, and False for no."""
    text = plain(final_answer(reply))
    starts = [0]
    starts += [match.end() for match in _ANSWER_IS.finditer(text) if _is_asserted(text, match.start())]
    starts += [match.end() for match in re.finditer(r"\A(?:based on|from|according to) [^,.]*,", text, re.IGNORECASE)]
    retractions = list(RETRACTION.finditer(text))
    starts += [match.end() + text.startswith(",", match.end()) for match in retractions]
    last_word = re.search(r"[,.:\n] ?(yes|no)[.!]*$", text, re.IGNORECASE)  # as in "It is loud. Yes."
    if last_word:
        sentence = _sentence_up_to(text, last_word.start())
        if not (SUPPOSITION.match(sentence) or _QUOTING.search(sentence)):
            starts.append(last_word.start(1))
    said = list(filter(None, (_YES_OR_NO.match(text, start) for start in starts)))
    taken_back_at = [match.start() for match in retractions if not match[0].strip().lower().startswith(_MILD)]
    if taken_back_at and all(match.start() < taken_back_at[-1] for match in said):
        return None
    found = {match[1].lower() in ("yes", "yeah", "yep", "true") for match in said}
    return found.pop() if len(found) == 1 else None


def _is_asserted(text: str, start: int) -> bool:
    """Whether the words from `start` on are neither supposed nor denied, as they are after "I don't think"."""
    sentence = _sentence_up_to(text, start)
    clause = re.split(r",|\b(?:so|but)\b", sentence)[-1]
    return not (SUPPOSITION.search(sentence) or DENIAL.search(clause))


def _sentence_up_to(text: str, end: int) -> str:
    return re.split(r"[.!?;] |\n", text[max(0, end - CONTEXT) : end])[-1]


# The scores of questions whose answer is yes or no.


def truth_of(references: Sequence[str]) -> bool | None:
    """True if the references are just "yes" or "true", False if "no" or "false", and None for any other question."""
    for word, truth in (("yes", True), ("no", False), ("true", True), ("false", False)):
        if all(is_exact_match(reference, word) for reference in references):
            return truth
    return None


def is_yes_or_no(references: Sequence[Sequence[str]]) -> bool:
    """Whether most of the questions are, which makes them a benchmark of that kind."""
    return sum(truth_of(each) is not None for each in references) > len(references) / 2


def yes_no_statistics(items: Sequence[Item]) -> dict[str, Statistic]:
    """Yes is the positive class. A reply that says neither is wrong, and other questions do not count."""
    truths = [truth_of(item.references) for item in items]
    replies = [parse_yes_no(item.answer) for item in items]
    counts = np.array([truth is not None for truth in truths])
    is_right = counts & np.array([reply == truth for reply, truth in zip(replies, truths, strict=True)])
    says_yes = counts & np.array([reply is True for reply in replies])
    is_yes = np.array([truth is True for truth in truths])
    true_positive = says_yes & is_yes
    return {
        "Accuracy": mean_of(is_right, counts),
        "Precision": mean_of(true_positive, says_yes),
        "Recall": mean_of(true_positive, is_yes),
        "F1": mean_of(2 * true_positive, says_yes.astype(int) + is_yes),  # 2 TP / (2 TP + FP + FN)
        "Yes_share": mean_of(says_yes, counts),
    }


def count_unparsed(items: Sequence[Item]) -> dict[str, float]:
    replies = [parse_yes_no(item.answer) for item in items if truth_of(item.references) is not None]
    return {"total": len(replies), "unparsed": replies.count(None)}


def majority_statistic(items: Sequence[Item]) -> Statistic:
    """The accuracy of always giving the commoner answer."""
    truths = [truth_of(item.references) for item in items]
    guess = "yes" if truths.count(True) >= truths.count(False) else "no"
    return yes_no_statistics([item._replace(answer=guess) for item in items])["Accuracy"]
