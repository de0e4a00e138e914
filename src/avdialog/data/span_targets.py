"""The candidates among which a learned time span is chosen, and what it is trained on."""

from collections.abc import Sequence

import numpy as np

from avdialog.scoring.spans import Span

CELLS = 20  # a learned span is a whole number of these parts of the video
STARTS, ENDS = np.triu_indices(CELLS + 1, k=1)  # of every candidate, in cells
UNSHIFTED = np.arange(CELLS)


def span_targets(spans: Sequence[Span], duration: float, shift: int = 0) -> dict[str, np.ndarray]:
    """The cells that the head is shown, and its candidates' IoUs, when the video is moved `shift` cells later.

    The first or last cell is repeated in the gap, so a span that reaches an end of the video still does.
    """
    cells = (UNSHIFTED - shift).clip(0, CELLS - 1)
    return {"span_cells": cells, "span_ious": candidate_ious(spans, duration, cells)}


def candidate_ious(spans: Sequence[Span], duration: float, cells: np.ndarray = UNSHIFTED) -> np.ndarray:
    """Each candidate's mean IoU with the true spans, as IoU-1 counts it. Empty and reversed spans are left out."""
    ious = []
    for start, end in spans:
        if end > start:
            first, last = start / duration * CELLS, end / duration * CELLS
            covered = (np.minimum(UNSHIFTED + 1, last) - np.maximum(UNSHIFTED, first)).clip(0)  # of each cell
            outside = last - first - covered.sum()  # a span may run past the video's end
            so_far = np.concatenate([[0], covered[cells].cumsum()])
            overlap = so_far[ENDS] - so_far[STARTS]
            ious.append(overlap / (ENDS - STARTS + so_far[-1] + outside - overlap))
    return np.mean(ious or [np.zeros(len(STARTS))], 0).astype(np.float32)
