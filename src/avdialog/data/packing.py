"""Sequences of unequal length as one flat tensor, so that no layer computes their padding.

Shapes: E sequences, L positions of the longest, N rows of the flat tensor.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Packing(NamedTuple):
    """Where each position of padded sequences [E, L] lies in a flat tensor [N].

    The real tokens come first, one sequence after another. Where N is rounded up, some of the padding follows them.
    """

    mask: Tensor  # [E, L], false at padding
    rows: Tensor  # [E, L], each position's row. Padding that has none points at row 0
    places: Tensor  # [N], each row's index among all E · L positions
    bounds: Tensor  # [2·E + 1], the row at which each sequence starts, and then each one's padding

    def pad(self, flat: Tensor) -> Tensor:
        """[N, …] -> [E, L, …], with zeros at padding."""
        padded = take(flat, self.rows)
        return padded * self.mask.view(*self.mask.shape, *[1] * (flat.ndim - 1))

    def unpad(self, padded: Tensor) -> Tensor:
        """[E, L, …] -> [N, …]"""
        return take(padded.flatten(0, 1), self.places)

    def rows_at(self, positions: Tensor) -> Tensor:
        """The rows of some positions [E, …] of each sequence."""
        return self.rows.gather(1, positions.flatten(1)).view_as(positions)


def take(flat: Tensor, rows: Tensor) -> Tensor:
    """`flat[rows]`. Unlike indexing, it sums its gradient in a fixed order on the CPU."""
    return flat.index_select(0, rows.flatten()).view(*rows.shape, *flat.shape[1:])


def roll_each(padded: Tensor, shifts: Tensor) -> Tensor:
    """Roll each sequence of [E, L, …] to the right by its own shift [E], as to move its padding to the other end."""
    sequences = torch.arange(len(padded), device=padded.device)[:, None]
    positions = torch.arange(padded.shape[1], device=padded.device)
    return padded[sequences, (positions - shifts[:, None]) % padded.shape[1]]


class Ladder(NamedTuple):
    """The sizes that sequences are rounded up to: a usual size, times a whole power of `ratio`."""

    length: int = 1  # the usual L, which is also the least
    tokens: int = 1  # the usual N
    ratio: float = 1.03
    longest: int = sys.maxsize  # L is not rounded up beyond it

    def sizes(self, lengths: Sequence[int]) -> tuple[int, int]:
        """L and N for sequences of these lengths."""
        length = self._rung(max(*lengths, self.length), self.length)
        length += -length % 8  # as attention's kernels want it
        length = max(*lengths, min(length, self.longest))
        return length, min(self._rung(sum(lengths), self.tokens), len(lengths) * length)

    def _rung(self, size: int, usual: int) -> int:
        power = math.ceil(math.log(max(size, 1) / usual, self.ratio))
        return max(size, math.ceil(usual * self.ratio**power))


def pack(lengths: Sequence[int], ladder: Ladder | None = None) -> Packing:
    """The packing of sequences of these lengths. Without a ladder, nothing is rounded up."""
    length, tokens = ladder.sizes(lengths) if ladder else (max(lengths), sum(lengths))
    mask = np.arange(length) < np.array(lengths)[:, None]
    filler = np.flatnonzero(~mask)[: tokens - sum(lengths)]
    places = np.concatenate([np.flatnonzero(mask), filler])
    rows = np.zeros(mask.shape, np.int64)
    rows.flat[places] = np.arange(tokens)
    filler_lengths = np.bincount(filler // max(length, 1), minlength=len(lengths))
    bounds = np.cumsum([0, *lengths, *filler_lengths], dtype=np.int32)
    return Packing(*map(torch.from_numpy, (mask, rows, places, bounds)))


def branches_apart(packing: Packing, branches: np.ndarray) -> Packing:
    """The same rows as other sequences: one for each answer, with a copy of its prompt.

    `branches` [E, L] numbers the answers that follow a prompt from 1, and is 0 in the prompt.
    """
    sequences = []
    for is_token, rows, numbers in zip(packing.mask.numpy(), packing.rows.numpy(), branches, strict=True):
        for answer in range(1, numbers.max() + 1):
            sequences.append(rows[is_token & np.isin(numbers, (0, answer))])
    apart = pack([len(sequence) for sequence in sequences])
    all_rows = torch.from_numpy(np.concatenate(sequences))
    places = np.zeros(len(packing.places), np.int64)
    places[all_rows.numpy()] = apart.places.numpy()  # of a prompt's copies, any one will do
    return apart._replace(rows=all_rows[apart.rows], places=torch.from_numpy(places))
