"""How well candidate answers agree with one another, for consensus decoding."""

from collections.abc import Sequence

import numpy as np

from avdialog.scoring.metrics import (
    ORDERS,
    NGramWeights,
    Sentence,
    bleu_counts,
    bleu_from_counts,
    length_penalty,
    rouge_l,
)


def agreement(sentences: Sequence[Sentence], metric: str, weights: NGramWeights | None) -> np.ndarray:
    """[i, j] is the score of sentence i with sentence j as its only reference."""
    if metric == "ROUGE_L":
        return np.array([[rouge_l(answer, [other]) for other in sentences] for answer in sentences])
    if metric == "Bleu_4":
        counts = np.array([[bleu_counts(answer, [other]) for other in sentences] for answer in sentences], float)
        counts[..., [3, 4, 5, 7, 8, 9]] += 1  # Lin and Och's smoothing: most pairs of short answers share no 4-gram
        return bleu_from_counts(counts)
    assert weights is not None
    return _cider(sentences, weights)


def _cider(sentences: Sequence[Sentence], weights: NGramWeights) -> np.ndarray:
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
