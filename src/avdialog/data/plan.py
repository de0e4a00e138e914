"""The order of examples: a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Share = tuple[int, int]  # a dataset's size, and how many of its examples an epoch draws


def plan(lengths: np.ndarray, seed: int, step: int, effective_batch: int, shares: Sequence[Share] = ()) -> np.ndarray:
    """The examples of an optimiser step, longest first.

    Steps are consecutive stretches of one shuffled epoch after another, so each is full and a uniformly random draw.
    With `shares`, ids run through several datasets, one after the other.
    """
    shares = tuple(shares) or ((len(lengths), len(lengths)),)
    epoch_size = sum(quota for _, quota in shares)
    draws = (divmod(draw, epoch_size) for draw in range(step * effective_batch, (step + 1) * effective_batch))
    ids = np.array([_epoch(seed, epoch, shares)[place] for epoch, place in draws])
    return ids[np.argsort(-lengths[ids], kind="stable")]


@lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, shares: tuple[Share, ...]) -> np.ndarray:
    """Each dataset goes through all of its examples, over as many epochs as that takes, before it repeats one."""
    parts, offset = [], 0
    for dataset, (size, quota) in enumerate(shares):
        first_pass, skipped = divmod(epoch * quota, size)
        passes = range(first_pass, first_pass + math.ceil((skipped + quota) / size))
        order = np.concatenate([np.random.default_rng([seed, 0, dataset, n]).permutation(size) for n in passes])
        parts.append(offset + order[skipped : skipped + quota])
        offset += size
    return np.random.default_rng([seed, 1, epoch]).permutation(np.concatenate(parts))


def mixture_shares(sizes: Sequence[int], weights: Sequence[float | None]) -> list[Share]:
    stated = [size if weight is None else weight for size, weight in zip(sizes, weights, strict=True)]
    return [(size, max(1, round(sum(sizes) * w / sum(stated)))) for size, w in zip(sizes, stated, strict=True)]


def slices(effective_batch: int, batch_size: int, rank: int, processes: int) -> list[np.ndarray]:
    """The places in a step that one process runs, batch by batch. Every process gets as many batches."""
    count = processes * math.ceil(effective_batch / (batch_size * processes))
    return np.array_split(np.arange(effective_batch), count)[rank::processes]
