"""SIMMC's score of one reply: NLTK's sentence BLEU-4 with smoothing method 7, on its own tokens."""

from collections import defaultdict
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from avdialog.errors import UserError, import_extra
from avdialog.files.formats import read_pickle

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
