"""Scoring a file of answers: pairing them with their references, and then measuring the pairs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from avdialog.scoring.metrics import exact_statistic
from avdialog.scoring.scored import Item, Metric, Scored
from avdialog.scoring.statistics import Statistic


class References(BaseModel):
    """What answers are scored against. An evaluation records this, so that they can be scored again."""

    file: Path | None  # None for a split's own answers, which an evaluation writes as own_references.json
    reader: str | None = None  # the benchmark, as `dataset.reader` names it; None to tell it from the file
    dstc: int | None = None  # the edition whose rules apply, for references of no known edition
    durations: Path | None = None  # a table of the videos' seconds
    extra_references: Path | None = None  # NExT-QA's second test references
    dataset: dict[str, Any] | None = None  # the settings that a table is read with, such as its columns
    partial: bool = False  # whether only some of the file's questions were asked
    commonest: dict[str, Any] | None = None  # the majority baseline's answers, as counted in the training split
    training: Path | None = None  # the file to count those in, if they are not given
    own_task: bool = False  # whether the reader is the user's code

    @property
    def path(self) -> Path:
        assert self.file is not None
        return self.file


class Scorer(ABC):
    """One benchmark's references, ready to score answers in its official format."""

    references: References

    @abstractmethod
    def match(self, answers: Any, path: Path) -> Scored:
        """The answers, which are the content of the file `path`, each paired with its references. None is measured."""

    @abstractmethod
    def metrics(self, meteor: bool) -> list[Metric]:
        """The benchmark's metrics."""

    @abstractmethod
    def add_extras(self, scored: Scored) -> None:
        """Add what the benchmark reports beside its scores, such as each type of question's."""

    def score(self, answers: Any, path: Path, meteor: bool = True, own_metrics: Sequence[Metric] = ()) -> Scored:
        scored = self.match(answers, path)
        for metric in self.metrics(meteor):
            scored.add(metric)
        self.add_extras(scored)
        for metric in own_metrics:
            scored.add(metric)
        return scored


def _exact(items: Sequence[Item]) -> dict[str, Statistic]:
    return {"Exact": exact_statistic([item.answer for item in items], [item.references for item in items])}


EXACT = Metric(_exact)  # every benchmark has it
