"""Metrics of the words that an answer shares with its references."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from avdialog.errors import UserError, import_extra
from avdialog.files.formats import read_pickle
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.statistics import Statistic, mean_of

# BLEU, ROUGE-L and CIDEr-D with the official program's constants, exact matches, and agreement among answers.

ORDERS = 4  # n-grams have 1 to 4 words
NGram = str  # its words, joined by spaces

# The columns of `bleu_counts`
_ANSWER_LENGTH = 0
_REFERENCE_LENGTH = 1
_NGRAMS = slice(2, 2 + ORDERS)
_MATCHES = slice(2 + ORDERS, 2 + 2 * ORDERS)

_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6


class Sentence:
    """Tokenised words with their n-gram counts."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.counts: list[Counter[NGram]] = []  # for each order
        for order in range(1, ORDERS + 1):
            shifted = [words[start:] for start in range(order)]
            ngrams = zip(*shifted, strict=False)
            self.counts.append(Counter(map(" ".join, ngrams)))


def bleu_counts(answer: Sentence, references: Sequence[Sentence]) -> list[int]:
    """The answer's length, the closest reference's, and for each order the n-grams and the clipped matches."""
    length = len(answer.words)
    reference_lengths = [len(reference.words) for reference in references]
    closest = min(reference_lengths, key=lambda other: (abs(other - length), other))  # the shorter wins a tie
    ngrams = []
    matches = []
    for order, counts in enumerate(answer.counts):
        reference_counts = [reference.counts[order] for reference in references]
        matched = 0
        for gram, count in counts.items():
            most_in_a_reference = max([other.get(gram, 0) for other in reference_counts])
            matched += min(count, most_in_a_reference)
        ngrams.append(max(0, length - order))
        matches.append(matched)
    return [length, closest, *ngrams, *matches]


def bleu_from_counts(counts: np.ndarray, order: int = ORDERS) -> np.ndarray:
    """BLEU = the geometric mean of the n-gram precisions · min(1, exp(1 - reference length / answer length)).

    The tiny constants are the official program's.
    """
    precisions = (counts[..., _MATCHES] + 1e-15) / (counts[..., _NGRAMS] + 1e-9)
    length_ratio = (counts[..., _ANSWER_LENGTH] + 1e-15) / (counts[..., _REFERENCE_LENGTH] + 1e-9)
    brevity_penalty = np.exp(np.minimum(0, 1 - 1 / length_ratio))
    return precisions[..., :order].prod(-1) ** (1 / order) * brevity_penalty


def rouge_l(answer: Sentence, references: Sequence[Sentence]) -> float:
    """(1 + β²) P R / (R + β² P), from the longest common subsequence. P and R are each the best over the references."""
    common = [_longest_common_subsequence(answer.words, reference.words) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(answer.words)
    recall = max(length / len(other.words) for length, other in zip(common, references, strict=True) if length)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """The LCS's length, by Allison and Dix (1986).

    A row of the usual table is kept as one integer, whose bit i is set where the row rises at word i of `first`.
    """
    places: dict[str, int] = {}  # for each word, a bit for each place that it has in `first`
    for index, word in enumerate(first):
        places[word] = places.get(word, 0) | (1 << index)
    row = 0
    for word in second:
        candidates = places.get(word, 0) | row
        row = candidates & ((candidates - ((row << 1) | 1)) ^ candidates)
    return row.bit_count()


class NGramWeights:
    """CIDEr's inverse document frequencies. A document is all the references of one question."""

    def __init__(self, documents: Iterable[Sequence[Sentence]]) -> None:
        frequencies: Counter[NGram] = Counter()
        total = 0
        for sentences in documents:
            grams: set[NGram] = set()
            for sentence in sentences:
                grams.update(*sentence.counts)
            frequencies.update(grams)
            total += 1
        # idf = log(documents) - log(max(1, frequency)). Most n-grams are in at most one document, and share one value.
        self._rare_idf = math.log(total)
        self._idf = {gram: self._rare_idf - math.log(count) for gram, count in frequencies.items() if count > 1}

    def vectors(self, sentence: Sentence) -> list[dict[NGram, float]]:
        """The sentence's tf-idf vector for each order."""
        idf = self._idf
        rare_idf = self._rare_idf
        vectors = []
        for counts in sentence.counts:
            vectors.append({gram: count * idf.get(gram, rare_idf) for gram, count in counts.items()})
        return vectors


def length_penalty(answer_length: np.ndarray | int, reference_length: np.ndarray | int) -> np.ndarray:
    """CIDEr-D's exp(-(difference in length)² / 2σ²). The official program counts a sentence's bigrams as its length."""
    difference = np.maximum(answer_length - 1, 0) - np.maximum(reference_length - 1, 0)
    return np.exp(-(difference**2) / (2 * _CIDER_SIGMA**2))


def cider(answer: Sentence, references: Sequence[Sentence], weights: NGramWeights) -> float:
    """CIDEr-D: 10 · the mean, over references and orders, of length penalty · min(a, r) · r / (|a| |r|).

    a and r are the tf-idf vectors of the answer and of a reference.
    """
    vectors = weights.vectors(answer)
    norms = [math.hypot(*vector.values()) for vector in vectors]
    similarities = []
    for reference in references:
        total = 0.0
        for a, norm, r in zip(vectors, norms, weights.vectors(reference), strict=True):
            overlap = sum(min(a[gram], r[gram]) * r[gram] for gram in a if gram in r)
            if overlap:
                total += overlap / (norm * math.hypot(*r.values()))
        similarities.append(total / ORDERS)
    penalties = length_penalty(len(answer.words), np.array([len(reference.words) for reference in references]))
    return 10 * float(penalties @ similarities) / len(references)


def text_statistics(answers: Sequence[Sentence], references: Sequence[Sequence[Sentence]]) -> dict[str, Statistic]:
    """BLEU-1 to 4, ROUGE-L and CIDEr-D, by their official names."""
    pairs = list(zip(answers, references, strict=True))
    statistics = {}
    counts = np.array([bleu_counts(*pair) for pair in pairs], float)
    for order in range(1, ORDERS + 1):
        statistics[f"Bleu_{order}"] = Statistic(counts, partial(bleu_from_counts, order=order))
    statistics["ROUGE_L"] = mean_of([rouge_l(*pair) for pair in pairs])
    weights = NGramWeights(references)
    statistics["CIDEr"] = mean_of([cider(*pair, weights) for pair in pairs])
    return statistics


def exact_statistic(answers: Sequence[str], references: Sequence[Sequence[str]]) -> Statistic:
    """The share of answers that equal one of their references, apart from case and punctuation."""
    matches = []
    for answer, its_references in zip(answers, references, strict=True):
        matches.append(any(is_exact_match(answer, reference) for reference in its_references))
    return mean_of(matches)


def agreement(sentences: Sequence[Sentence], metric: str, weights: NGramWeights | None) -> np.ndarray:
    """The matrix whose entry [i, j] is the score of sentence i with sentence j as its only reference."""
    if metric == "ROUGE_L":
        return _pairwise(rouge_l, sentences)
    if metric == "Bleu_4":
        counts = _pairwise(bleu_counts, sentences)
        # Lin and Och's smoothing adds 1 to all orders but the first, as most pairs of short answers share no 4-gram.
        counts[..., _NGRAMS][..., 1:] += 1
        counts[..., _MATCHES][..., 1:] += 1
        return bleu_from_counts(counts)
    assert weights is not None
    return _pairwise_cider(sentences, weights)


def _pairwise(function: Callable[[Sentence, list[Sentence]], object], sentences: Sequence[Sentence]) -> np.ndarray:
    rows = []
    for answer in sentences:
        rows.append([function(answer, [reference]) for reference in sentences])
    return np.array(rows, float)


def _pairwise_cider(sentences: Sequence[Sentence], weights: NGramWeights) -> np.ndarray:
    """`cider` for all pairs at once. It goes through the n-grams, so that pairs which share none cost nothing."""
    all_vectors = [weights.vectors(sentence) for sentence in sentences]
    total = np.zeros((len(sentences), len(sentences)))
    for order in range(ORDERS):
        vectors = [of_sentence[order] for of_sentence in all_vectors]
        sentences_with: dict[NGram, list[int]] = {}
        for index, vector in enumerate(vectors):
            for gram in vector:
                sentences_with.setdefault(gram, []).append(index)
        norms = np.sqrt([sum(weight**2 for weight in vector.values()) for vector in vectors])
        overlaps = np.zeros_like(total)
        for gram, indices in sentences_with.items():
            if len(indices) > 1:
                values = np.array([vectors[index][gram] for index in indices])
                overlaps[np.ix_(indices, indices)] += np.minimum.outer(values, values) * values
        np.fill_diagonal(overlaps, norms**2)
        total += overlaps / np.maximum(np.outer(norms, norms), 1e-30)
    lengths = np.array([len(sentence.words) for sentence in sentences])
    return 10 * total / ORDERS * length_penalty(lengths[:, None], lengths[None, :])


# SIMMC's score of one reply: NLTK's sentence BLEU-4 with smoothing method 7, on its own tokens.

NLTK_DATA = "punkt_tab"


def sentence_bleu(answer: str, reference: str) -> float:
    bleu = import_extra("nltk.translate.bleu_score", "datasets", "SIMMC's BLEU")
    smoothing = bleu.SmoothingFunction().method7
    return float(bleu.sentence_bleu([_words(reference)], _words(answer), smoothing_function=smoothing))


@lru_cache(maxsize=1 << 16)
def _words(text: str) -> list[str]:
    """`nltk.word_tokenize` of the lower-cased text."""
    sentence_tokenizer, word_tokenizer = tokenizers()
    words = []
    for sentence in sentence_tokenizer.tokenize(text.lower()):
        words += word_tokenizer.tokenize(sentence)
    return words


@cache
def tokenizers() -> tuple[Any, Any]:
    """NLTK's tokenizers of sentences and of words."""
    nltk = import_extra("nltk", "datasets", "SIMMC's BLEU")
    return _load_sentence_tokenizer(nltk), nltk.NLTKWordTokenizer()


def _load_sentence_tokenizer(nltk: Any) -> Any:
    punkt = nltk.tokenize.punkt
    try:
        return punkt.PunktTokenizer()
    except LookupError as error:
        # Older copies of the data, such as conda-forge's, hold the same model as a pickle, which NLTK no longer reads.
        paths = [Path(folder, "tokenizers/punkt/PY3/english.pickle") for folder in nltk.data.path]
        pickles = [path for path in paths if path.is_file()]
        if not pickles:
            raise UserError(f"SIMMC's BLEU needs NLTK's data: python -m nltk.downloader {NLTK_DATA}") from error
    allowed: dict[str, Any] = {"builtins.set": set, "builtins.int": int, "collections.defaultdict": defaultdict}
    for name in ("PunktSentenceTokenizer", "PunktParameters", "PunktLanguageVars", "PunktToken"):
        allowed[f"nltk.tokenize.punkt.{name}"] = getattr(punkt, name)
    return read_pickle(pickles[0], allowed)
