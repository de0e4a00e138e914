"""Named losses, and how they become one number."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from avdialog.data.batch import IGNORED, Batch

Losses = dict[str, Tensor]
GENERATION = "gen_loss"


def split_losses(output: Tensor | tuple[Tensor, Losses]) -> tuple[Tensor, Losses]:
    """A custom part returns its result alone, or with named losses of one value for each example."""
    return output if isinstance(output, tuple) else (output, {})


def add_losses(*several: Losses) -> Losses:
    total: Losses = {}
    for losses in several:
        for name, loss in losses.items():
            total[name] = total[name] + loss if name in total else loss
    return total


def count(batches: list[Batch]) -> tuple[int, int]:
    """Label tokens and examples."""
    return sum(int((batch.labels != IGNORED).sum()) for batch in batches), sum(map(len, batches))


def means(sums: Mapping[str, Any], tokens: int, examples: int) -> dict[str, Any]:
    """Cross-entropy is a mean over label tokens, and every other loss over examples."""
    return {name: loss / (tokens if name == GENERATION else examples) for name, loss in sums.items()}


def weighted_sum(losses: Losses, weights: Mapping[str, float]) -> Tensor:
    first, *others = (weights.get(name, 1.0) * loss for name, loss in losses.items())
    return sum(others, first)
