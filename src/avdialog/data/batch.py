"""Examples, and the batch that they are collated into.

Shapes: E examples, R rows of the batch (fewer than E if packed), L positions, M modalities.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from avdialog.scoring.spans import Span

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
    cut: bool = False  # whether history or caption was truncated to fit the length limit
    slots: list[np.ndarray] | None = None  # the positions of each stream's features, if text comes between them
    rotary: np.ndarray | None = None  # [3, positions], for a model whose positions are in time, height and width
    video: int = 0  # a number that only examples of the same video share
    moments: Mapping[int, int] = field(default_factory=dict)  # a stream's points in time, if fewer than its rows
    interleaved: bool = False  # whether streams alternate, so that a stream's candidates are its `slots`
    # With several answers after one prompt: which one each label is in, from 1, with 0 for the prompt.
    branches: np.ndarray | None = None
    positions: np.ndarray | None = None  # if they do not just count up
    targets: Mapping[str, np.ndarray] = field(default_factory=dict)  # whatever a loss needs beside the labels

    def row_positions(self, stream: int) -> np.ndarray:
        """The positions in `ids` at which a stream's features go."""
        if self.slots:
            return self.slots[stream]
        _, start, count = self.modalities[stream]
        return np.arange(start, start + count)


@dataclass(frozen=True)
class Batch:
    """Examples as padded tensors. All indices are worked out here, so that the model never reads one from a GPU."""

    ids: Tensor  # [R, L]
    mask: Tensor  # [R, L], false at padding
    positions: Tensor  # [R, L], counted from each example's start
    labels: Tensor  # [R, answer length], or [R, L] for a decoder-only model
    label_slots: Tensor  # [label tokens], the index of each in the flattened labels
    label_examples: Tensor  # [label tokens], the example that each belongs to
    rows: Tensor  # [E], the row that holds each example
    states: Tensor  # [E, M], each state token's position in its row
    starts: Tensor  # [E, M], each modality's first candidate
    counts: Tensor  # [E, M], each modality's number of candidates: 0 for an absent stream
    streams: list[Tensor]  # for each stream [n, width], the features of all examples
    slots: list[Tensor]  # for each stream [n], each feature's index in the flattened ids
    times: list[Tensor]  # for each stream [n], each feature's time, from 0 at its video's start to 1 at its end
    noise: Tensor | None  # [R, L], uniform numbers that choose the first nodes in training
    rotary: Tensor | None = None  # [3, R, L], in place of `positions` in the rotary embedding
    videos: Tensor | None = None  # [E], equal for examples of one video
    row_counts: tuple[tuple[int, ...], ...] = ()  # for each stream, each example's features; these stay on the host
    moments: tuple[Mapping[int, int], ...] = ()  # each example's
    candidates: Tensor | None = None  # [E, M, L], each modality's positions, where they are not one stretch
    branches: Tensor | None = None  # like `labels`: with several answers after a prompt, which one each is in
    targets: dict[str, Tensor] = field(default_factory=dict)  # the examples' targets, each [E, …]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def packed(self) -> bool:
        """Whether some examples share a row."""
        return len(self.ids) < len(self.rows)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with each of its tensors changed."""

        def apply(value: Any) -> Any:
            if isinstance(value, list):
                return [change(part) for part in value]
            if isinstance(value, dict):
                return {name: change(part) for name, part in value.items()}
            return change(value) if isinstance(value, Tensor) else value

        return Batch(*(apply(getattr(self, each.name)) for each in fields(self)))


def collate(
    examples: Sequence[Example], pad_id: int, pack_length: int = 0, multiple: int = 1, limit: int = 1 << 30
) -> Batch:
    """Make a batch. Its length is padded to a `multiple`, but not beyond `limit`.

    With `pack_length`, several examples share a row of at most that length.
    """
    has_branches = examples[0].branches is not None
    if has_branches:
        pack_length = 0
    rows, offsets = _pack([len(example.ids) for example in examples], pack_length)
    ends = [offset + len(example.ids) for offset, example in zip(offsets, examples, strict=True)]
    row_count = max(rows) + 1
    length = _round_up(max(ends), multiple, limit)
    # A decoder-only model has a label for each position. An encoder-decoder's labels are a sequence of their own.
    label_length = length
    if not pack_length and any(len(example.labels) != len(example.ids) for example in examples):
        longest_labels = max(len(example.labels) for example in examples)
        label_length = _round_up(longest_labels, multiple // 2, limit)

    ids = np.full((row_count, length), pad_id)
    mask = np.zeros(ids.shape, bool)
    positions = np.zeros(ids.shape, np.int64)
    noise = np.zeros(ids.shape, np.float32)
    rotary = None if examples[0].rotary is None else np.zeros((3, *ids.shape), np.int64)
    labels = np.full((row_count, label_length), IGNORED)
    example_of_label = np.zeros_like(labels)
    branches = np.zeros_like(labels)
    for index, (example, row, offset) in enumerate(zip(examples, rows, offsets, strict=True)):
        span = slice(offset, offset + len(example.ids))
        ids[row, span] = example.ids
        mask[row, span] = True
        positions[row, span] = np.arange(len(example.ids)) if example.positions is None else example.positions
        if example.noise is not None:
            noise[row, span] = example.noise
        if rotary is not None and example.rotary is not None:
            rotary[:, row, span] = example.rotary
        label_span = slice(offset, offset + len(example.labels))
        labels[row, label_span] = example.labels
        example_of_label[row, label_span] = index
        if example.branches is not None:
            branches[row, label_span] = example.branches
    label_slots = np.flatnonzero(labels != IGNORED)

    # An example counts positions from its own start, and a batch from the start of the row.
    modalities = np.array([example.modalities for example in examples], np.int64)  # [E, M, 3]
    states = modalities[..., 0] + np.array(offsets)[:, None]
    starts = modalities[..., 1] + np.array(offsets)[:, None]
    counts = modalities[..., 2].copy()
    flat_offsets = np.array(rows) * length + offsets
    streams, slots, times = _collate_streams(examples, flat_offsets)
    return Batch(
        ids=torch.from_numpy(ids),
        mask=torch.from_numpy(mask),
        positions=torch.from_numpy(positions),
        labels=torch.from_numpy(labels),
        label_slots=torch.from_numpy(label_slots),
        label_examples=torch.from_numpy(example_of_label.flatten()[label_slots]),
        rows=torch.tensor(rows),
        states=torch.from_numpy(states),
        starts=torch.from_numpy(starts),
        counts=torch.from_numpy(counts),
        streams=streams,
        slots=slots,
        times=times,
        noise=None if examples[0].noise is None else torch.from_numpy(noise),
        rotary=None if rotary is None else torch.from_numpy(rotary),
        videos=torch.tensor([example.video for example in examples]),
        row_counts=tuple(zip(*(map(len, example.streams) for example in examples), strict=True)),
        moments=tuple(example.moments for example in examples),
        candidates=_candidates(examples, offsets, length) if examples[0].interleaved else None,
        branches=torch.from_numpy(branches) if has_branches else None,
        targets={
            name: torch.from_numpy(np.stack([example.targets[name] for example in examples]))
            for name in examples[0].targets
        },
    )


def _candidates(examples: Sequence[Example], offsets: list[int], length: int) -> Tensor:
    candidates = np.zeros((len(examples), len(examples[0].modalities), length), bool)
    for index, (example, offset) in enumerate(zip(examples, offsets, strict=True)):
        for modality, (_, start, count) in enumerate(example.modalities):
            is_stream = modality < len(example.streams)
            positions = example.row_positions(modality) if is_stream else np.arange(start, start + count)
            candidates[index, modality, offset + positions] = True
    return torch.from_numpy(candidates)


def _collate_streams(
    examples: Sequence[Example], flat_offsets: np.ndarray
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """A batch's `streams`, `slots` and `times`. `flat_offsets` [E] are the examples' starts in the flattened ids."""
    streams = []
    slots = []
    times = []
    for stream in range(len(examples[0].streams)):
        stream_features = []
        stream_slots = []
        stream_times = []
        for example, offset in zip(examples, flat_offsets, strict=True):
            positions = example.row_positions(stream)
            count = len(example.streams[stream])  # a connector may give the stream other than one position a row
            stream_features.append(example.streams[stream])
            stream_slots.append(positions + offset)
            stream_times.append((np.arange(count) + 0.5) / count)  # the middles of `count` equal intervals
        streams.append(torch.from_numpy(np.concatenate(stream_features)))
        slots.append(torch.from_numpy(np.concatenate(stream_slots)))
        times.append(torch.from_numpy(np.concatenate(stream_times)).float())
    return streams, slots, times


def _round_up(length: int, multiple: int, limit: int) -> int:
    """The length rounded up to a multiple. The padding stops at `limit`, but nothing is cut."""
    padding = -length % max(multiple, 1)
    return max(length, min(length + padding, limit))


def _pack(lengths: list[int], pack_length: int) -> tuple[list[int], list[int]]:
    """Each example's row, and its offset in that row, by first-fit packing. With a length of 0, no row is shared."""
    filled: list[int] = []  # the positions used so far in each row
    rows = []
    offsets = []
    for length in lengths:
        row = next((row for row, used in enumerate(filled) if used + length <= pack_length), None)
        if row is None:
            row = len(filled)
            filled.append(0)
        rows.append(row)
        offsets.append(filled[row])
        filled[row] += length
    return rows, offsets


# The candidates among which a learned time span is chosen, and what it is trained on.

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
