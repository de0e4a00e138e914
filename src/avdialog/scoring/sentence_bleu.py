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
    return float(
        bleu.sentence_bleu([_words(reference)], _words(answer), smoothing_function=bleu.SmoothingFunction().method7)
    )


@lru_cache(maxsize=1 << 16)
def _words(text: str) -> list[str]:
    """`nltk.word_tokenize` of the lower-cased text."""
    sentences, words = tokenizers()
    return [word for sentence in sentences.tokenize(text.lower()) for word in words.tokenize(sentence)]


@cache
def tokenizers() -> tuple[Any, Any]:
    nltk = import_extra("nltk", "datasets", "SIMMC's BLEU")
    punkt = nltk.tokenize.punkt
    try:
        return punkt.PunktTokenizer(), nltk.NLTKWordTokenizer()
    except LookupError as error:
        # Older copies of the data, such as conda-forge's, hold the same model as a pickle, which NLTK no longer reads.
        folders = (Path(folder, "tokenizers/punkt/PY3/english.pickle") for folder in nltk.data.path)
        if not (path := next(filter(Path.is_file, folders), None)):
            raise UserError(f"SIMMC's BLEU needs NLTK's data: python -m nltk.downloader {NLTK_DATA}") from error
    names = "PunktSentenceTokenizer", "PunktParameters", "PunktLanguageVars", "PunktToken"
    allowed = {f"nltk.tokenize.punkt.{name}": getattr(punkt, name) for name in names}
    allowed |= {"builtins.set": set, "builtins.int": int, "collections.defaultdict": defaultdict}
    return read_pickle(path, allowed), nltk.NLTKWordTokenizer()
