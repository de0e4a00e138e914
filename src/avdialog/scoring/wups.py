"""WUPS, NExT-QA's similarity of two short answers, by way of WordNet."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, import_extra
from avdialog.files.formats import read_pickle

NLTK_DATA = ["wordnet", "omw-1.4", "averaged_perceptron_tagger_eng", "stopwords"]
_KEPT_STOP_WORDS = (
    "above after against before below between both by down few in more no nor not off on once out over same under up"
)
_WORD_CLASSES = {"NN": "n", "JJ": "a", "VB": "v", "RB": "r"}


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
        lemmas = (self._lemma(word.lower(), tag) for word, tag in self._tagger.tag(self._tokenizer.tokenize(text)))
        return " ".join(lemma for lemma in lemmas if lemma not in self.stop_words)

    def _lemma(self, word: str, tag: str) -> str:
        word_class = _WORD_CLASSES.get(tag[:2]) or _WORD_CLASSES.get(self._tagger.tag([word])[0][1][:2], "n")
        forms = min(self._wordnet._morphy(word, word_class), key=len, default=word), self._stemmer.stem(word)
        return next((form for form in forms if self._wordnet.synsets(form)), word)

    def score(self, first: str, second: str) -> float:
        """The similarity of two normalised texts."""
        ours, theirs = self._tokenizer.tokenize(first), self._tokenizer.tokenize(second)
        return min(self._one_way(ours, theirs), self._one_way(theirs, ours))

    def _one_way(self, words: list[str], others: list[str]) -> float:
        product = 0.0
        for word in words:
            if best := max((self._similarity(word, other) for other in others), default=0):
                product = (product or 1) * best
        return product

    def _word_similarity(self, first: str, second: str) -> float:
        if first == second:
            return 1.0
        senses: list[Any] = [self._wordnet.synsets(word) for word in (first, second)]
        if not all(senses):
            return 0.0
        # The benchmark pins NLTK 3.3, which joins WordNet's trees at a virtual root only if the first sense is a verb.
        return senses[0][0].wup_similarity(senses[1][0], simulate_root=senses[0][0].pos() == "v") or 0.0


def _as_in_nltk_3_3(wordnet: Any) -> Any:
    """A copy of WordNet that, like the benchmark's, repeats its suffix rules until they give a known word."""

    def base_forms(word: str, word_class: str, check_exceptions: bool = True) -> list[str]:
        found, forms = wordnet._morphy(word, word_class, check_exceptions), [word]
        if check_exceptions and word in wordnet._exception_map[word_class]:
            return found
        rules = wordnet.MORPHOLOGICAL_SUBSTITUTIONS[word_class]
        while forms and not found:
            forms = [form.removesuffix(old) + new for form in forms for old, new in rules if form.endswith(old)]
            found = [form for form in dict.fromkeys(forms) if word_class in wordnet._lemma_pos_offset_map.get(form, ())]
        return found

    old = copy.copy(wordnet)
    old._morphy = base_forms
    return old


def _load_tagger(nltk: Any) -> Any:
    try:
        return nltk.PerceptronTagger()
    except LookupError:
        # Older copies of the data, such as conda-forge's, hold the same model as a pickle, which NLTK no longer reads.
        path = Path(str(nltk.data.find("taggers/averaged_perceptron_tagger/averaged_perceptron_tagger.pickle")))
        tagger = nltk.PerceptronTagger(load=False)
        tagger.decode_json_params(read_pickle(path, {"__builtin__.set": set}))
        return tagger
