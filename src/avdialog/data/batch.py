"""Examples, and the batch that they are collated into.

Shapes: E examples, R rows of the batch (fewer than E if packed), L positions, M modalities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # a label that takes no part in the loss


@dataclass(frozen=True)
class Example:
    """One model input with its labels."""

    ids: list[int]
    labels: list[int]
    # For each modality, streams first: its state token's position, and its candidates' first position and count.
    modalities: list[tuple[int, int, int]]
    streams: list[np.ndarray]
    noise: np.ndarray | None = None  # a uniform number for each position, for training's random first nodes
    cut: bool = False  # whether it lost rounds or caption to the length limit
    slots: list[np.ndarray] | None = None  # each stream's rows' positions, where text comes between them
    rotary: np.ndarray | None = None  # [3, positions], for a model whose positions are in time, height and width

    def row_positions(self, stream: int) -> np.ndarray:
        _, start, count = self.modalities[stream]
        return self.slots[stream] if self.slots else np.arange(start, start + count)


@dataclass(frozen=True)
class Batch:
    """Examples as padded tensors. All indices are worked out here, so that the model never reads one from a GPU."""

    ids: Tensor  # [R, L]
    mask: Tensor  # [R, L], false at padding
    positions: Tensor  # [R, L], counted from each example's start
    labels: Tensor  # [R, answer length], or [R, L] for a decoder-only model
    label_slots: Tensor  # [label tokens], their places in the flattened labels
    label_examples: Tensor  # [label tokens], and the example of each
    rows: Tensor  # [E], the row that holds each example
    states: Tensor  # [E, M], each state token's position in its row
    starts: Tensor  # [E, M], each modality's first candidate
    counts: Tensor  # [E, M], and how many it has: 0 for an absent stream
    streams: list[Tensor]  # for each stream, all examples' rows: [n, width]
    slots: list[Tensor]  # and where they go in the flattened ids: [n]
    times: list[Tensor]  # and when each is, from 0 at its stream's start to 1 at its end: [n]
    noise: Tensor | None  # [R, L]
    rotary: Tensor | None = None  # [3, R, L], in place of `positions` in the rotary embedding

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def packed(self) -> bool:
        return len(self.ids) < len(self.rows)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with each of its tensors changed."""

        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [change(part) for part in value]
            return None if value is None else change(value)

        return Batch(*(apply(getattr(self, field.name)) for field in fields(self)))


def collate(
    examples: Sequence[Example], pad_id: int, pack_length: int = 0, multiple: int = 1, limit: int = 1 << 30
) -> Batch:
    """Make a batch, padded to a `multiple` within `limit`. With `pack_length`, examples share rows of that length."""
    rows, offsets = _place([len(example.ids) for example in examples], pack_length)
    length = max(offset + len(example.ids) for offset, example in zip(offsets, examples, strict=True))
    shape = max(rows) + 1, _round_up(length, multiple, limit)
    label_length = shape[1]
    if not pack_length and any(len(example.labels) != len(example.ids) for example in examples):  # a decoder's own
        label_length = _round_up(max(len(example.labels) for example in examples), multiple // 2, limit)
    ids, labels = np.full(shape, pad_id), np.full((shape[0], label_length), IGNORED)
    mask, positions, noise = np.zeros(shape, bool), np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    owners = np.zeros_like(labels)
    rotary = None if examples[0].rotary is None else np.zeros((3, *shape), np.int64)
    for index, (example, row, offset) in enumerate(zip(examples, rows, offsets, strict=True)):
        span = row, slice(offset, offset + len(example.ids))
        ids[span], mask[span], positions[span] = example.ids, True, np.arange(len(example.ids))
        labels[row, offset : offset + len(example.labels)] = example.labels
        owners[row, offset : offset + len(example.labels)] = index
        if example.noise is not None:
            noise[span] = example.noise
        if rotary is not None and example.rotary is not None:
            rotary[:, *span] = example.rotary

    states, starts, counts = np.array([example.modalities for example in examples], np.int64).transpose(2, 0, 1)
    states, starts = states + np.array(offsets)[:, None], starts + np.array(offsets)[:, None]
    flat_offsets = np.array(rows) * shape[1] + offsets
    label_slots = np.flatnonzero(labels != IGNORED)
    streams, slots, times = [], [], []
    for index in range(len(examples[0].streams)):
        streams.append(torch.from_numpy(np.concatenate([example.streams[index] for example in examples])))
        places = [example.row_positions(index) + at for example, at in zip(examples, flat_offsets, strict=True)]
        slots.append(torch.from_numpy(np.concatenate(places)))
        times.append(torch.from_numpy(np.concatenate([(np.arange(n) + 0.5) / n for n in map(len, places)])).float())
    return Batch(
        ids=torch.from_numpy(ids),
        mask=torch.from_numpy(mask),
        positions=torch.from_numpy(positions),
        labels=torch.from_numpy(labels),
        label_slots=torch.from_numpy(label_slots),
        label_examples=torch.from_numpy(owners.flatten()[label_slots]),
        rows=torch.tensor(rows),
        states=torch.from_numpy(states),
        starts=torch.from_numpy(starts),
        counts=torch.from_numpy(counts.copy()),
        streams=streams,
        slots=slots,
        times=times,
        noise=None if examples[0].noise is None else torch.from_numpy(noise),
        rotary=None if rotary is None else torch.from_numpy(rotary),
    )


def _round_up(length: int, multiple: int, limit: int) -> int:
    return max(length, min(length + -length % max(multiple, 1), limit))


def _place(lengths: list[int], pack_length: int) -> tuple[list[int], list[int]]:
    """Each example's row and offset: the first row that it fits in."""
    filled: list[int] = []
    rows, offsets = [], []
    for length in lengths:
        row = next((row for row, used in enumerate(filled) if used + length <= pack_length), len(filled))
        if row == len(filled):
            filled.append(0)
        rows.append(row)
        offsets.append(filled[row])
        filled[row] += length
    return rows, offsets
