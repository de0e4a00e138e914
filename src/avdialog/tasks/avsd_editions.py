"""The editions of AVSD: how each one tokenises, its metrics, and its published scores."""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from avdialog.scoring.meteor import meteor_statistic, why_unavailable
from avdialog.scoring.metrics import Sentence, text_statistics
from avdialog.scoring.scored import Item
from avdialog.scoring.statistics import Statistic
from avdialog.scoring.tokenizer import tokenize

log = logging.getLogger(__name__)


class Edition(NamedTuple):
    """An edition of the benchmark. They differ in the words that they remove before tokenising."""

    name: str
    removes: Callable[[str], bool]
    keeps_references_whole: bool = False  # whether its six references are used as stored, with no word removed
    videos: str = ""  # the fingerprint of the official reference file's videos
    references: str = ""  # and that of its references

    def words(self, text: str, remove: bool = True) -> list[str]:
        words = text.split()
        if remove:
            words = [word for word in words if not self.removes(word)]
        return tokenize(" ".join(words))

    def overlap(self, items: Sequence[Item]) -> dict[str, Statistic]:
        """BLEU, ROUGE-L and CIDEr."""
        return text_statistics(*self._sentences(items))

    def meteor(self, items: Sequence[Item]) -> dict[str, Statistic]:
        """METEOR, if this machine can run it."""
        reason = why_unavailable()
        if reason:
            log.info(reason)
            return {}
        answers, references = self._sentences(items)
        reference_words = [[sentence.words for sentence in theirs] for theirs in references]
        return {"METEOR": meteor_statistic([answer.words for answer in answers], reference_words)}

    def _sentences(self, items: Sequence[Item]) -> tuple[list[Sentence], list[list[Sentence]]]:
        has_several = any(len(item.references) > 1 for item in items)
        remove = not (self.keeps_references_whole and has_several)
        answers = [_sentence(self, item.answer, True) for item in items]
        references = [[_sentence(self, text, remove) for text in item.references] for item in items]
        return answers, references


@lru_cache(maxsize=1 << 15)  # a split's references come again for each system and each blind test
def _sentence(edition: Edition, text: str, remove: bool) -> Sentence:
    return Sentence(edition.words(text, remove))


def _is_one_character(word: str) -> bool:
    """DSTC7's rule. It is an accident of an unescaped regular expression, but every published figure has it."""
    return len(word) == 1


def _is_lone_stop(word: str) -> bool:
    return word in (",", ".")


EDITIONS = {
    7: Edition("dstc7", _is_one_character, True, "fc7df78b", "8507ff35"),
    8: Edition("dstc8", _is_lone_stop, True, "4c4bdc05", "702dfd84"),
    10: Edition("dstc10", _is_lone_stop, False, "764b0bd9", "b5e8d9e0"),
}
PLAIN = Edition("plain", _is_lone_stop)  # for validation dialogs and other datasets
BY_NAME = {edition.name: edition for edition in [*EDITIONS.values(), PLAIN]}

# × 100, for DSTC7, 8 and 10: from the tables of the MST-MIXER paper, and the last row from the V2Dial paper.
PUBLISHED_METRICS = ["Bleu_4", "METEOR", "ROUGE_L", "CIDEr"]
PUBLISHED: dict[str, list[list[float | None]]] = {
    "Official baseline (Hori et al., 2019)": [[30.5, 21.7, 48.1, 73.3], [28.9, 21.0, 48.0, 65.1]],
    "DSTC10 baseline (Shah et al., 2022)": [
        [40.6, 26.2, 55.4, 107.9],
        [39.4, 25.0, 54.5, 99.7],
        [24.7, 19.1, 43.7, 56.6],
    ],
    "MTN (2019)": [[39.2, 26.9, 55.9, 106.6]],
    "BiST (2020)": [[42.9, 28.4, 58.1, 119.2], [37.6, 27.3, 56.3, 101.7]],
    "RLM (2021)": [[45.9, 29.4, 60.6, 130.8], [44.5, 28.6, 59.8, 124.0]],
    "MST-MIXER, bart-base (2024)": [[39.8, None, 60.0, 113.9], [40.1, None, 55.4, 110.2]],
    "MST-MIXER (2024)": [[47.6, 31.3, 62.5, 138.8], [47.7, 30.6, 62.4, 135.4], [40.0, 25.7, 54.5, 99.8]],
    "V2Dial (2025)": [[47.4, 31.2, 62.3, 139.8], [47.5, 30.4, 62.1, 135.7], [40.3, 26.0, 55.4, 103.3]],
}
# Recent papers score DSTC7 against one reference. We have not seen the files that they used.
ONE_REFERENCE = "005696a6"  # the fingerprint of lbl_test_set4DSTC7-AVSD.json
PUBLISHED_WITH_ONE = {"PAVE-7B, one reference": {"CIDEr": 1.529}, "UniMVU, one reference": {"CIDEr": 1.651}}
WHOLE_VIDEO_ON_DSTC10 = {"IoU-1": 0.539, "IoU-2": 0.569}  # quoted where there is no table of durations


def published_scores(edition: Edition, references: str) -> dict[str, dict[str, float]]:
    """The scores that were published for the references with this fingerprint, by system."""
    if references == ONE_REFERENCE:
        return PUBLISHED_WITH_ONE
    if references != edition.references:
        return {}
    column = list(EDITIONS.values()).index(edition)
    scores = {}
    for system, by_edition in PUBLISHED.items():
        if column < len(by_edition):
            values = zip(PUBLISHED_METRICS, by_edition[column], strict=True)
            scores[system] = {metric: value / 100 for metric, value in values if value}
    return scores
