"""Minimum-Bayes-risk decoding: answer with the candidate that agrees best with the model's samples."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from avdialog.scoring.agreement import agreement
from avdialog.scoring.editions import PLAIN
from avdialog.scoring.metrics import NGramWeights, Sentence


class Consensus:
    def __init__(self, metric: str, training_answers: Sequence[str]) -> None:
        self.metric = metric
        self.weights = NGramWeights([_sentence(text)] for text in training_answers) if metric == "CIDEr" else None

    def choose(self, beam: str, samples: Sequence[str]) -> str:
        """The beam's answer is a candidate, and wins a tie, but only the samples judge."""
        drawn = Counter(samples)
        candidates = list(dict.fromkeys([beam, *samples]))
        scores = agreement([_sentence(text) for text in candidates], self.metric, self.weights)
        judges = np.tile([float(drawn[text]) for text in candidates], (len(candidates), 1))
        judges[1:, 1:] -= np.eye(len(candidates) - 1)  # a sample does not judge itself
        return candidates[int(((scores * judges).sum(1) / np.maximum(judges.sum(1), 1)).argmax())]


def _sentence(text: str) -> Sentence:
    return Sentence(PLAIN.words(text))
