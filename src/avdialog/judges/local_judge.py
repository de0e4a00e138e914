"""The local judge, whose metric `Correct` says whether an answer means what its references do."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from avdialog.files.formats import fingerprint
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.judges import wording
from avdialog.progress import progress_bar
from avdialog.runtime.devices import best_device
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import JUDGE, Item, Metric
from avdialog.scoring.statistics import Statistic, mean_of

# The local judge's two models, each of which reads a pair of texts.

MAX_TOKENS = 512  # of a pair; the longer text loses its end
BATCH_TOKENS = 2048

Pair = tuple[str, str]


class PairModel:
    """A cross-encoder at a fixed revision. It remembers its logits, as systems often give the same answer."""

    def __init__(self, name: str, revision: str) -> None:
        self.tokenizer = from_pretrained(AutoTokenizer.from_pretrained, name, revision=revision)
        model = load_weights(AutoModelForSequenceClassification, name, revision=revision)
        self.model = model.to(best_device(cpu=False))
        self.known: dict[Pair, np.ndarray] = {}

    def __getitem__(self, pair: Pair) -> np.ndarray:
        """The logits of a pair that has been run."""
        return self.known[pair]

    @torch.inference_mode()
    def run(self, pairs: Sequence[Pair]) -> None:
        """Run those that are new. Only pairs of one length share a batch, so there is no padding."""
        by_length: dict[int, list[Pair]] = {}
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self.known]
        for pair in new:
            by_length.setdefault(self._encode([pair]).input_ids.shape[1], []).append(pair)
        with progress_bar("Judging", "pair", total=len(new)) as bar:
            for length, same_length in by_length.items():
                size = max(1, BATCH_TOKENS // length)
                for start in range(0, len(same_length), size):
                    batch = same_length[start : start + size]
                    logits = self.model(**self._encode(batch).to(self.model.device)).logits
                    self.known.update(zip(batch, logits.double().cpu().numpy(), strict=True))
                    bar.update(len(batch))

    def _encode(self, pairs: Sequence[Pair]) -> BatchEncoding:
        firsts, seconds = zip(*pairs, strict=True)
        # An answer that spells [SEP] stays text.
        options = {"truncation": True, "max_length": MAX_TOKENS, "split_special_tokens": True}
        return self.tokenizer(list(firsts), list(seconds), return_tensors="pt", **options)


# The metric `Correct`: whether an answer says what its references say, by two small models and a few rules.
#
# similarity   how alike in meaning the answer, or a clause of a long one, and the nearest reference are
# entailment   whether the three nearest references, after the question, imply the answer
# coverage     whether the answer implies the nearest reference, as a right one in other words does
#
# facts = the mean of similarity and entailment, each raised to coverage, and stretched to the range from 0 to 1
#
# A reference implies any vague answer, and is much like one with its events in another order. Hence two more terms:
#
# substance    1 if the answer has a word that a reference adds to the question, and otherwise by its coverage
# order        0 if the answer has two events, or two roles, the other way round than the nearest references
#
# Correct = facts * substance * order

SIMILARITY_MODEL = ("cross-encoder/stsb-distilroberta-base", "6b71347df6e2b34246b53e06d6bce70ef67de368")
ENTAILMENT_MODEL = ("cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24")
FORMULA_VERSION = 3  # raise it with any change to the values

NEAREST = 3
TEMPERATURE = 2  # the entailment model is too sure of itself
WRONG = 0.2  # what the mean of the two terms is for a plainly wrong answer
RIGHT = 0.85  # and for a plainly right one
CLEAR_MAJORITY = 2 / 3  # the references' mean side at five against one, which gives a yes or no full credit
UNDECIDED = 0.15  # how far to either side of a yes-or-no question a text leans that does not answer it
DECIDED = 0.85  # and one that does
VAGUE = 0.15  # the most coverage that a broader word gets, such as "food" for "a sandwich"
AS_PRECISE = 0.4  # and the least that another word for the same thing gets


class Case(NamedTuple):
    """A question, an answer and its references, as tidy text."""

    question: str
    answer: str  # without any "i am not sure"
    references: list[str]
    settled: float | None  # the value, if the words alone decide it

    @classmethod
    def of(cls, item: Item) -> "Case":
        question = wording.tidy(item.question).rstrip("? ")
        question = f"{question}?" if question else ""
        answer = wording.tidy(item.answer)
        references = sorted(wording.tidy(reference) for reference in item.references)
        return cls(question, wording.claim(answer), references, _value_by_words(question, answer, references))

    @property
    def is_yes_or_no(self) -> bool:
        return _is_yes_or_no(self.answer, self.references)

    @property
    def parts(self) -> list[str]:
        return [self.answer, *wording.clauses(self.answer)]

    @property
    def only_confirms(self) -> bool:
        """Whether it is the yes or no of all references, in the question's own words: "no, she never sits down"."""
        stances = {wording.stance(text) for text in [self.answer, *self.references]}
        if stances not in ({True}, {False}) or not wording.as_statement(self.question):
            return False
        return wording.news(self.question, self.answer) == ({"no"} if False in stances else set())

    @property
    def has_news(self) -> bool:
        """Whether the answer takes a side, gives a number, or has a word that a reference adds to the question."""
        stances = [wording.stance(reference) for reference in self.references]
        has_sides = wording.as_statement(self.question) or True in stances or False in stances
        if has_sides and wording.stance(self.answer) is not None:
            return True
        ours = wording.news(self.question, self.answer)
        is_shared = any(ours & wording.news(self.question, reference) for reference in self.references)
        return is_shared or wording.gives_a_number(self.question, self.answer)

    def implies(self, premise: str, conclusion: str) -> Pair:
        return f"{self.question} {premise}.".lstrip(), f"{conclusion}."

    def affirms(self, text: str) -> Pair:
        """The text, and what a yes to the question would affirm."""
        return f"{wording.with_subject(self.question, text)}.", f"{wording.as_statement(self.question)}."


def _value_by_words(question: str, answer: str, references: list[str]) -> float | None:
    """The value of an answer that needs no model, and None for any other."""
    is_bare = _is_yes_or_no(answer, references)
    if not is_bare and any(is_exact_match(answer, reference) for reference in references):
        return 1.0
    claim = wording.claim(answer)
    if wording.declines(question, answer):
        share = _by_majority([wording.declines(question, reference) for reference in references])
        if share or not claim:  # or else what more it says may be right: "hard to see. it is a book"
            return share
    if wording.says_nothing(question, claim) or wording.gives_another_number(question, claim, references):
        return 0.0
    return None


def _is_yes_or_no(answer: str, references: list[str]) -> bool:
    """Whether one side says nothing else, so that there are no facts to compare."""
    return wording.is_bare(answer) or all(map(wording.is_bare, references))


def _by_majority(votes: list[bool]) -> float:
    """1 if at least half of the references agree, and less with fewer."""
    return min(1.0, 2 * fmean(votes))


def _stretched(value: float, low: float, high: float) -> float:
    """0 up to `low`, and 1 from `high`."""
    return float(np.clip((value - low) / (high - low), 0, 1))


def local_judge() -> Metric:
    judge = LocalJudge()

    def measure(items: Sequence[Item]) -> dict[str, Statistic]:
        return {"Correct": mean_of(judge.values([Case.of(item) for item in items]))}

    return Metric(measure, f"{JUDGE}local:{fingerprint([SIMILARITY_MODEL, ENTAILMENT_MODEL, FORMULA_VERSION], 8)}")


class LocalJudge:
    """Each model runs on all cases' pairs at once, and then each case is judged by its own pairs alone."""

    def __init__(self) -> None:
        self.similarity = PairModel(*SIMILARITY_MODEL)
        self.entailment = PairModel(*ENTAILMENT_MODEL)

    def values(self, cases: Sequence[Case]) -> list[float]:
        unsettled = [case for case in cases if case.settled is None]
        factual = [case for case in unsettled if not case.is_yes_or_no]
        self.similarity.run([pair for case in factual for pair in product(case.parts, case.references)])
        self.similarity.run([pair for case in factual for pair in self._event_pairs(case)])
        self.entailment.run([pair for case in unsettled for pair in self._entailment_pairs(case)])
        return [self._value(case) for case in cases]

    def _value(self, case: Case) -> float:
        if case.settled is not None:
            return case.settled
        share = wording.supported_share(case.answer, case.references)
        if case.is_yes_or_no:
            return self._agreement(case) * share
        if self._is_out_of_order(case):
            return 0.0
        if case.only_confirms:
            return 1.0
        return self._same_facts(case) * self._substance(case) * share

    def _entailment_pairs(self, case: Case) -> list[Pair]:
        if case.is_yes_or_no:
            return self._side_pairs(case, [case.answer, *case.references])
        nearest = self._nearest(case)
        pairs = [case.implies(reference, case.answer) for reference in nearest]
        pairs.append(case.implies(case.answer, nearest[0]))
        return pairs if case.has_news else pairs + self._side_pairs(case, [case.answer])

    def _side_pairs(self, case: Case, texts: list[str]) -> list[Pair]:
        if not wording.as_statement(case.question):
            return []
        return [case.affirms(text) for text in texts if wording.stance(text) is None]

    def _event_pairs(self, case: Case) -> list[Pair]:
        ours = wording.events(case.question, case.answer)
        return [(mine.text, other.text) for theirs in self._sequences(case) for mine, other in product(ours, theirs)]

    def _nearest(self, case: Case) -> list[str]:
        return sorted(case.references, key=lambda reference: -self._alike(case, reference))[:NEAREST]

    def _alike(self, case: Case, reference: str) -> float:
        return max(self._similarity(part, reference) for part in case.parts)

    def _similarity(self, first: str, second: str) -> float:
        return float(1 / (1 + np.exp(-self.similarity[first, second][0])))

    def _probabilities(self, pair: Pair, temperature: float) -> np.ndarray:
        """Those of contradiction, entailment and neither."""
        odds = np.exp(self.entailment[pair] / temperature)
        return odds / odds.sum()

    def _follows(self, pair: Pair) -> float:
        """1 if the second text follows from the first, 0 if it contradicts it, and 0.5 if neither."""
        contradiction, entailment, _ = self._probabilities(pair, TEMPERATURE)
        return float(1 + entailment - contradiction) / 2

    def _same_facts(self, case: Case) -> float:
        nearest = self._nearest(case)
        similarity = self._alike(case, nearest[0])
        entailment = fmean(self._follows(case.implies(reference, case.answer)) for reference in nearest)
        coverage = self._coverage(case)
        # An answer that is far shorter than a reference is never much like it, though it may be right.
        if wording.is_part_of(case.answer, nearest[0]):
            similarity = max(similarity, entailment)
        mean = (max(similarity, coverage) + max(entailment, coverage)) / 2
        return _stretched(mean, WRONG, RIGHT)

    def _coverage(self, case: Case) -> float:
        nearest = self._nearest(case)[0]
        contradicted, _, _ = self._probabilities(case.implies(nearest, case.answer), TEMPERATURE)
        _, covers, _ = self._probabilities(case.implies(case.answer, nearest), TEMPERATURE)
        return float(covers * (1 - contradicted))

    def _substance(self, case: Case) -> float:
        """From 0 for an answer that tells less than the references do, to 1."""
        if case.has_news:
            return 1.0
        in_other_words = _stretched(self._coverage(case), VAGUE, AS_PRECISE)
        if wording.echoes(case.question, case.answer):  # the model takes "he walks" to imply "he walks out"
            in_other_words = 0.0
        if wording.as_statement(case.question):  # "he does smile" has only the question's words, and is a yes
            return max(in_other_words, _stretched(abs(self._side(case, case.answer)), UNDECIDED, DECIDED))
        are_vague = [not wording.news(case.question, wording.claim(reference)) for reference in case.references]
        return max(in_other_words, _by_majority(are_vague))

    def _sequences(self, case: Case) -> list[list[wording.Event]]:
        """The events of each near reference whose order could be set against the answer's."""
        ours = wording.events(case.question, case.answer)
        sequences = [wording.events(case.question, reference) for reference in self._nearest(case)]
        return [theirs for theirs in sequences if wording.can_differ(ours, theirs)]

    def _is_out_of_order(self, case: Case) -> bool:
        """Whether more of the near references speak against the answer's order than for it."""
        ours = wording.events(case.question, case.answer)
        votes = -int(wording.swaps_roles(case.answer, self._nearest(case)[0]))
        for theirs in self._sequences(case):
            similarities = np.array([[self._same_event(mine.text, other.text) for other in theirs] for mine in ours])
            votes += wording.agreement(ours, theirs, similarities)
        return votes < 0

    def _same_event(self, first: str, second: str) -> float:
        """Shared words count too, as the model is poor at fragments such as "leaving"."""
        return self._similarity(first, second) + wording.shared_words(first, second)

    def _agreement(self, case: Case) -> float:
        """How far the answer is on the side of the references. Those that say yes or no outright decide."""
        outright = [reference for reference in case.references if wording.stance(reference) is not None]
        references_side = np.mean([self._side(case, reference) for reference in outright or case.references])
        return _stretched(float(references_side) * self._side(case, case.answer), 0, CLEAR_MAJORITY)

    def _side(self, case: Case, text: str) -> float:
        """From 1 for yes to -1 for no."""
        stance = wording.stance(text)
        if stance is not None:
            return 1.0 if stance else -1.0
        if not wording.as_statement(case.question):
            return 0.0
        contradiction, entailment, _ = self._probabilities(case.affirms(text), temperature=1)
        return float(entailment - contradiction)
