"""WUPS, NExT-QA's similarity of two short answers, by way of WordNet."""

import copy
import math
from functools import cache
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, import_extra
from avdialog.files.formats import read_pickle

NLTK_DATA = ["wordnet", "omw-1.4", "averaged_perceptron_tagger_eng", "stopwords"]
_KEPT_STOP_WORDS = (
    "above after against before below between both by down few in more no nor not off on once out over same under up"
)
_WORD_CLASSES = {"NN": "n", "JJ": "a", "VB": "v", "RB": "r"}  # WordNet's, by the start of a part-of-speech tag


class Wups:
    """WUPS, with the benchmark's normalising of answers."""

    def __init__(self) -> None:
        nltk = import_extra("nltk", "datasets", "WUPS")
        self._tokenizer = nltk.NLTKWordTokenizer()
        self._stemmer = nltk.PorterStemmer()
        try:
            self._tagger = _load_tagger(nltk)
            nltk.corpus.wordnet.ensure_loaded()
            self.stop_words = set(nltk.corpus.stopwords.words("english")) - set(_KEPT_STOP_WORDS.split())
        except LookupError as error:
            raise UserError(f"WUPS needs NLTK's data: python -m nltk.downloader {' '.join(NLTK_DATA)}") from error
        self._wordnet = _as_in_nltk_3_3(nltk.corpus.wordnet)
        self.normalise = cache(self._normalise)
        self._similarity = cache(self._word_similarity)

    def _normalise(self, text: str) -> str:
        """The text's lemmas, without stop words."""
        tagged = self._tagger.tag(self._tokenizer.tokenize(text))
        lemmas = [self._lemma(word.lower(), tag) for word, tag in tagged]
        return " ".join(lemma for lemma in lemmas if lemma not in self.stop_words)

    def _lemma(self, word: str, tag: str) -> str:
        """The word's shortest base form, or else its stem, if WordNet knows it. Otherwise the word itself."""
        if tag[:2] not in _WORD_CLASSES:  # tag it again, without its sentence
            _, tag = self._tagger.tag([word])[0]
        word_class = _WORD_CLASSES.get(tag[:2], "n")
        base_form = min(self._wordnet._morphy(word, word_class), key=len, default=word)
        for form in (base_form, self._stemmer.stem(word)):
            if self._wordnet.synsets(form):
                return form
        return word

    def score(self, first: str, second: str) -> float:
        """The similarity of two normalised texts: the lower of its two directions."""
        first_words = self._tokenizer.tokenize(first)
        second_words = self._tokenizer.tokenize(second)
        return min(self._one_way(first_words, second_words), self._one_way(second_words, first_words))

    def _one_way(self, words: list[str], others: list[str]) -> float:
        """The product of each word's best similarity to `others`. As in the benchmark, zeros are left out of it."""
        similarities = []
        for word in words:
            best = max((self._similarity(word, other) for other in others), default=0)
            if best:
                similarities.append(best)
        return math.prod(similarities) if similarities else 0.0

    def _word_similarity(self, first: str, second: str) -> float:
        """The Wu-Palmer similarity of the two words' first senses."""
        if first == second:
            return 1.0
        first_senses = self._wordnet.synsets(first)
        second_senses = self._wordnet.synsets(second)
        if not first_senses or not second_senses:
            return 0.0
        # The benchmark pins NLTK 3.3, which joins WordNet's trees at a virtual root only if the first sense is a verb.
        is_verb = first_senses[0].pos() == "v"
        return first_senses[0].wup_similarity(second_senses[0], simulate_root=is_verb) or 0.0


def _as_in_nltk_3_3(wordnet: Any) -> Any:
    """A copy of WordNet that, like the benchmark's, repeats its suffix rules until they give a known word."""

    def base_forms(word: str, word_class: str, check_exceptions: bool = True) -> list[str]:
        found = wordnet._morphy(word, word_class, check_exceptions)
        if check_exceptions and word in wordnet._exception_map[word_class]:
            return found
        forms = [word]
        while forms and not found:
            forms = _replace_suffixes(forms, wordnet.MORPHOLOGICAL_SUBSTITUTIONS[word_class])
            found = [form for form in dict.fromkeys(forms) if word_class in wordnet._lemma_pos_offset_map.get(form, ())]
        return found

    patched = copy.copy(wordnet)
    patched._morphy = base_forms
    return patched


def _replace_suffixes(forms: list[str], rules: list[tuple[str, str]]) -> list[str]:
    """All that one rule, such as "ies" to "y", can make of one of the forms."""
    results = []
    for form in forms:
        for suffix, replacement in rules:
            if form.endswith(suffix):
                results.append(form.removesuffix(suffix) + replacement)
    return results


def _load_tagger(nltk: Any) -> Any:
    try:
        return nltk.PerceptronTagger()
    except LookupError:
        # Older copies of the data, such as conda-forge's, hold the same model as a pickle, which NLTK no longer reads.
        path = Path(str(nltk.data.find("taggers/averaged_perceptron_tagger/averaged_perceptron_tagger.pickle")))
        tagger = nltk.PerceptronTagger(load=False)
        tagger.decode_json_params(read_pickle(path, {"__builtin__.set": set}))
        return tagger
