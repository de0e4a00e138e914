"""A metric as statistics for each question, and a way from their sums to a score. That makes resampling cheap."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Statistic(NamedTuple):
    rows: np.ndarray  # [questions, columns]
    combine: Callable[[np.ndarray], np.ndarray]  # sums of rows [..., columns] -> scores [...]

    def score(self, questions: Sequence[int] | slice = slice(None)) -> float:
        return float(self.combine(self.rows[questions].sum(0)))

    def each(self) -> np.ndarray:
        return self.combine(self.rows)


def mean_of(sums: Sequence[float], counts: Sequence[float] | None = None) -> Statistic:
    """The mean of one value for each question, or of `counts` values whose sum is given."""
    rows = np.column_stack([sums, np.ones(len(sums)) if counts is None else counts]).astype(float)
    return Statistic(rows, lambda total: total[..., 0] / np.maximum(total[..., 1], 1))
