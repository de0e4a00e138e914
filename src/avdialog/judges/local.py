"""The metric `Correct`: whether an answer says what its references say, by two small models and a few rules.

similarity   how alike in meaning the answer, or a clause of a long one, and the nearest reference are
entailment   whether the three nearest references, after the question, imply the answer
coverage     whether the answer implies the nearest reference, as a right one in a long sentence does

Correct = (similarity + the greater of entailment and coverage) / 2, stretched to use the range from 0 to 1
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from avdialog.files.formats import fingerprint
from avdialog.judges import wording
from avdialog.judges.pair_models import Pair, PairModel
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.scored import JUDGE, Item, Metric
from avdialog.scoring.statistics import Statistic, mean_of

SIMILARITY_MODEL = ("cross-encoder/stsb-distilroberta-base", "6b71347df6e2b34246b53e06d6bce70ef67de368")
ENTAILMENT_MODEL = ("cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24")
FORMULA_VERSION = 1  # raise it with any change to the values

NEAREST = 3
TEMPERATURE = 2  # the entailment model is too sure of itself
WRONG = 0.2  # what the mean of the two terms is for a plainly wrong answer
RIGHT = 0.9  # and for a plainly right one
CLEAR_MAJORITY = 2 / 3  # the references' mean side at five against one, which gives a yes or no full credit


class Case(NamedTuple):
    """A question, an answer and its references, as tidy text."""

    question: str
    answer: str
    references: list[str]

    @classmethod
    def of(cls, item: Item) -> "Case":
        question = wording.tidy(item.question).rstrip("? ")
        references = sorted(wording.tidy(reference) for reference in item.references)
        return cls(f"{question}?" if question else "", wording.tidy(item.answer), references)

    @property
    def is_yes_or_no(self) -> bool:
        """Whether one side says nothing else, so that there are no facts to compare."""
        return wording.is_bare(self.answer) or all(map(wording.is_bare, self.references))

    @property
    def parts(self) -> list[str]:
        return [self.answer, *wording.clauses(self.answer)]

    def implies(self, premise: str, conclusion: str) -> Pair:
        return f"{self.question} {premise}.".lstrip(), f"{conclusion}."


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
        factual = [case for case in cases if not case.is_yes_or_no]
        self.similarity.run([pair for case in factual for pair in product(case.parts, case.references)])
        self.entailment.run([pair for case in cases for pair in self._entailment_pairs(case)])
        return [self._value(case) for case in cases]

    def _value(self, case: Case) -> float:
        if any(is_exact_match(case.answer, reference) for reference in case.references) and not case.is_yes_or_no:
            return 1.0
        if wording.says_nothing(*case) or wording.gives_another_number(*case):
            return 0.0
        value = self._agreement(case) if case.is_yes_or_no else self._same_facts(case)
        return value * wording.supported_share(case.answer, case.references)

    def _entailment_pairs(self, case: Case) -> list[Pair]:
        if case.is_yes_or_no:
            statement = wording.as_statement(case.question)
            unclear = [text for text in [case.answer, *case.references] if wording.stance(text) is None]
            return [(f"{text}.", f"{statement}.") for text in unclear if statement]
        nearest = self._nearest(case)
        return [*(case.implies(reference, case.answer) for reference in nearest), case.implies(case.answer, nearest[0])]

    def _nearest(self, case: Case) -> list[str]:
        return sorted(case.references, key=lambda reference: -self._alike(case, reference))[:NEAREST]

    def _alike(self, case: Case, reference: str) -> float:
        logit = max(self.similarity[part, reference][0] for part in case.parts)
        return float(1 / (1 + np.exp(-logit)))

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
        entailment = np.mean([self._follows(case.implies(reference, case.answer)) for reference in nearest])
        contradicted, _, _ = self._probabilities(case.implies(nearest[0], case.answer), TEMPERATURE)
        _, covers, _ = self._probabilities(case.implies(case.answer, nearest[0]), TEMPERATURE)
        coverage = covers * (1 - contradicted)
        # An answer that is far shorter or longer than a reference is never much like it, though it may be right.
        if wording.is_part_of(case.answer, nearest[0]):
            similarity = max(similarity, float(entailment))
        if wording.clauses(case.answer):
            similarity = max(similarity, coverage)
        mean = (similarity + max(entailment, coverage)) / 2
        return float(np.clip((mean - WRONG) / (RIGHT - WRONG), 0, 1))

    def _agreement(self, case: Case) -> float:
        """How far the answer is on the side of the references. Those that say yes or no outright decide."""
        outright = [reference for reference in case.references if wording.stance(reference) is not None]
        references_side = np.mean([self._side(case, reference) for reference in outright or case.references])
        return float(np.clip(references_side * self._side(case, case.answer) / CLEAR_MAJORITY, 0, 1))

    def _side(self, case: Case, text: str) -> float:
        """From 1 for yes to -1 for no."""
        stance = wording.stance(text)
        if stance is not None:
            return 1.0 if stance else -1.0
        statement = wording.as_statement(case.question)
        if statement is None:
            return 0.0
        contradiction, entailment, _ = self._probabilities((f"{text}.", f"{statement}."), temperature=1)
        return float(entailment - contradiction)
