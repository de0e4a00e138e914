"""The candidates among which a learned time span is chosen, and what it is trained on."""

from collections.abc import Sequence

import numpy as np

from avdialog.scoring.spans import Span

CELLS = 20  # a learned span is a whole number of these parts of the video
STARTS, ENDS = np.triu_indices(CELLS + 1, k=1)  # of every candidate, in cells


def candidate_ious(spans: Sequence[Span], duration: float) -> np.ndarray:
    """Each candidate's mean IoU with the true spans, as IoU-1 counts it. Empty and reversed spans are left out."""
    starts = STARTS / CELLS * duration
    ends = ENDS / CELLS * duration
    ious = []
    for start, end in spans:
        if end > start:
            overlap = (np.minimum(ends, end) - np.maximum(starts, start)).clip(0)
            ious.append(overlap / (ends - starts + end - start - overlap))
    return np.mean(ious or [np.zeros(len(STARTS))], 0).astype(np.float32)
