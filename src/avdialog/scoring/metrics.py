"""BLEU, ROUGE-L and CIDEr-D with the official program's constants, exact matches, and agreement among answers."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.statistics import Statistic, mean_of

ORDERS = 4
NGram = str  # its words, joined by spaces


class Sentence:
    """Tokenised words with their n-gram counts."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.counts: list[Counter[NGram]] = [
            Counter(map(" ".join, zip(*(words[start:] for start in range(order)), strict=False)))
            for order in range(1, ORDERS + 1)
        ]


def bleu_counts(answer: Sentence, references: Sequence[Sentence]) -> list[int]:
    """The answer's length, the closest reference's, and for each order the n-grams and the matches."""
    length = len(answer.words)
    closest = min((len(reference.words) for reference in references), key=lambda other: (abs(other - length), other))
    matches = []
    for order, counts in enumerate(answer.counts):
        theirs = [reference.counts[order] for reference in references]
        matches.append(sum(min(count, max([other.get(gram, 0) for other in theirs])) for gram, count in counts.items()))
    return [length, closest, *(max(0, length - order) for order in range(ORDERS)), *matches]


def bleu_from_counts(counts: np.ndarray, order: int = ORDERS) -> np.ndarray:
    precisions = (counts[..., 2 + ORDERS :] + 1e-15) / (counts[..., 2 : 2 + ORDERS] + 1e-9)
    length_ratio = (counts[..., 0] + 1e-15) / (counts[..., 1] + 1e-9)
    return precisions[..., :order].prod(-1) ** (1 / order) * np.exp(np.minimum(0, 1 - 1 / length_ratio))


def rouge_l(answer: Sentence, references: Sequence[Sentence]) -> float:
    common = [_longest_common_subsequence(answer.words, reference.words) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(answer.words)
    recall = max(length / len(other.words) for length, other in zip(common, references, strict=True) if length)
    return (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision)


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """The LCS's length, by Allison and Dix (1986): a row of the usual table is kept as the bits of one integer."""
    places: dict[str, int] = {}
    for index, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << index
    row = 0
    for word in second:
        candidates = places.get(word, 0) | row
        row = candidates & ((candidates - (row << 1 | 1)) ^ candidates)
    return row.bit_count()


class NGramWeights:
    """CIDEr's inverse document frequencies. A document is all the references of one question."""

    def __init__(self, documents: Iterable[Sequence[Sentence]]) -> None:
        frequencies: Counter[NGram] = Counter()
        total = 0
        for sentences in documents:
            frequencies.update(set().union(*(counts for sentence in sentences for counts in sentence.counts)))
            total += 1
        self._unseen = math.log(total)
        self._weights = {gram: self._unseen - math.log(count) for gram, count in frequencies.items() if count > 1}

    def vectors(self, sentence: Sentence) -> list[dict[NGram, float]]:
        weight, unseen = self._weights.get, self._unseen
        return [{gram: count * weight(gram, unseen) for gram, count in counts.items()} for counts in sentence.counts]


def length_penalty(answer_length: np.ndarray | int, reference_length: np.ndarray | int) -> np.ndarray:
    """CIDEr-D's Gaussian penalty. The official program counts a sentence's bigrams as its length."""
    return np.exp(-((np.maximum(answer_length - 1, 0) - np.maximum(reference_length - 1, 0)) ** 2) / 72)


def cider(answer: Sentence, references: Sequence[Sentence], weights: NGramWeights) -> float:
    ours = [(vector, math.hypot(*vector.values())) for vector in weights.vectors(answer)]
    similarities = []
    for reference in references:
        total = 0.0
        for (vector, norm), other in zip(ours, weights.vectors(reference), strict=True):
            if overlap := sum(min(vector[gram], other[gram]) * other[gram] for gram in vector if gram in other):
                total += overlap / (norm * math.hypot(*other.values()))
        similarities.append(total / ORDERS)
    penalties = length_penalty(len(answer.words), np.array([len(reference.words) for reference in references]))
    return 10 * float(penalties @ similarities) / len(references)


def text_statistics(answers: Sequence[Sentence], references: Sequence[Sequence[Sentence]]) -> dict[str, Statistic]:
    pairs = list(zip(answers, references, strict=True))
    counts = np.array([bleu_counts(*pair) for pair in pairs], float)
    weights = NGramWeights(references)
    return {
        **{
            f"Bleu_{order}": Statistic(counts, partial(bleu_from_counts, order=order)) for order in range(1, ORDERS + 1)
        },
        "ROUGE_L": mean_of([rouge_l(*pair) for pair in pairs]),
        "CIDEr": mean_of([cider(*pair, weights) for pair in pairs]),
    }


def exact_statistic(answers: Sequence[str], references: Sequence[Sequence[str]]) -> Statistic:
    """The share of answers that equal one of their references, apart from case and punctuation."""
    matches = []
    for answer, its_references in zip(answers, references, strict=True):
        matches.append(any(is_exact_match(answer, reference) for reference in its_references))
    return mean_of(matches)


def agreement(sentences: Sequence[Sentence], metric: str, weights: NGramWeights | None) -> np.ndarray:
    """The matrix whose entry [i, j] is the score of sentence i with sentence j as its only reference."""
    if metric == "ROUGE_L":
        return np.array([[rouge_l(answer, [other]) for other in sentences] for answer in sentences])
    if metric == "Bleu_4":
        counts = np.array([[bleu_counts(answer, [other]) for other in sentences] for answer in sentences], float)
        counts[..., [3, 4, 5, 7, 8, 9]] += 1  # Lin and Och's smoothing: most pairs of short answers share no 4-gram
        return bleu_from_counts(counts)
    assert weights is not None
    return _pairwise_cider(sentences, weights)


def _pairwise_cider(sentences: Sequence[Sentence], weights: NGramWeights) -> np.ndarray:
    total = np.zeros((len(sentences), len(sentences)))
    for vectors in zip(*map(weights.vectors, sentences), strict=True):
        holders: dict[str, list[int]] = {}
        for index, vector in enumerate(vectors):
            for gram in vector:
                holders.setdefault(gram, []).append(index)
        norms = np.array([np.sqrt(sum(weight**2 for weight in vector.values())) for vector in vectors])
        overlaps = np.zeros_like(total)
        for gram, indices in holders.items():
            if len(indices) > 1:
                values = np.array([vectors[index][gram] for index in indices])
                overlaps[np.ix_(indices, indices)] += np.minimum.outer(values, values) * values
        np.fill_diagonal(overlaps, norms**2)
        total += overlaps / np.maximum(np.outer(norms, norms), 1e-30)
    lengths = np.array([len(sentence.words) for sentence in sentences])
    return 10 * total / ORDERS * length_penalty(lengths[:, None], lengths[None, :])
