"""A system's answers with their scores, whatever the benchmark."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from avdialog import __version__
from avdialog.files.formats import stamp
from avdialog.scoring.bootstrap import RESAMPLES, interval, resampled_scores
from avdialog.scoring.statistic import Statistic

log = logging.getLogger(__name__)

METRIC_ORDER = ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "IoU-1", "IoU-2", "WUPS"]


class Item(NamedTuple):
    video: str
    key: str  # with the video, names the question: its turn from 0, or the benchmark's own id
    question: str
    answer: str
    references: list[str]
    kind: str = ""  # the benchmark's own type of question


@dataclass
class Scored:
    benchmark: str
    items: list[Item]
    statistics: dict[str, Statistic]
    references: str  # how many for each question, and their fingerprint
    marks: list[str] = field(default_factory=list)  # why the scores cannot be set beside published ones
    extras: dict[str, dict[str, float]] = field(default_factory=dict)  # figures to show beside the scores

    @property
    def metrics(self) -> list[str]:
        return [name for name in METRIC_ORDER if name in self.statistics]

    @property
    def main_metric(self) -> str:
        return "WUPS" if "WUPS" in self.statistics else "CIDEr"

    @property
    def videos(self) -> list[str]:
        return [item.video for item in self.items]

    @property
    def scores(self) -> dict[str, float]:
        return {name: self.statistics[name].score() for name in self.metrics}

    @property
    def signature(self) -> str:
        parts = [self.benchmark, f"n:{len(self.items)}", f"refs:{self.references}", *self.marks]
        return "|".join([*parts, f"avdialog:{__version__}"])

    def summary(self, seed: int = 0) -> dict[str, Any]:
        """What `score --json` prints and `scores.json` holds."""
        if (count := len(set(self.videos))) < 10:
            log.warning("Intervals come from resampling videos, and with only %d they are too narrow.", count)
        samples = resampled_scores(self.statistics, self.videos, seed)
        return {
            **stamp("scores"),
            "scores": self.scores,
            "intervals": {name: interval(samples[name]) for name in self.metrics},
            "bootstrap": {"level": 0.95, "resamples": RESAMPLES, "seed": seed},
            "signature": self.signature,
            **self.extras,
        }
