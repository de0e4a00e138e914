"""Examples, and the batch that they are collated into.

Shapes: E examples, L positions, M modalities, T label tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avdialog.data.packing import Ladder, Packing, branches_apart, pack, take
from avdialog.dialog.time import Stretch
from avdialog.scoring.spans import Span

IGNORED = -100  # a label that takes no part in the loss
UNKNOWN = Stretch(0, 0)
TEXTS = ("caption", "question", "answer")  # what a position can hold, beside a stream's row and a template's token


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
    # Where the caption starts and ends, and then each question and each answer.
    texts: Sequence[tuple[int, int]] = ()
    stretch: Stretch = UNKNOWN  # of the video that the streams are of
    turn_times: Sequence[float | None] = ()  # when each of the dialog's turns is asked, also those that were cut

    def row_positions(self, stream: int) -> np.ndarray:
        """The positions in `ids` at which a stream's features go."""
        if self.slots:
            return self.slots[stream]
        _, start, count = self.modalities[stream]
        return np.arange(start, start + count)

    def position_moments(self, stream: int) -> tuple[np.ndarray, int]:
        """The moment of each of a stream's positions, and the number of moments. Any left over are in the last."""
        count = len(self.row_positions(stream))
        moments = max(1, min(self.moments.get(stream) or count, count))
        return np.minimum(np.arange(count) // (count // moments), moments - 1), moments

    def position_times(self, stream: int, row_times: list[float] | None) -> list[float] | None:
        """When each of a stream's positions is. None if a connector has mixed rows of different times."""
        moment_of, moments = self.position_moments(stream)
        if not row_times or len(row_times) == len(moment_of):
            return row_times
        if stream not in self.moments or not len(moment_of):
            return None
        return [row_times[moment * len(row_times) // moments] for moment in moment_of]


@dataclass(frozen=True)
class Sequences:
    """What is known of each position of some inputs, both in training and in answering. Each tensor is [E, L]."""

    ids: Tensor
    mask: Tensor  # false at padding
    turns: Tensor  # each position's turn, from 1, with 0 before the dialog
    seconds: Tensor  # when in the video a stream's row is, or a turn is asked
    contents: Tensor  # 0 for a template's token, and else the number of what it is in `content_names`, from 1
    content_names: tuple[str, ...]  # the streams', and `TEXTS`

    @property
    def modality(self) -> dict[str, Tensor]:
        """For each stream, and for `caption`, `question` and `answer`, which positions hold it."""
        return ByModality((name, self.contents == number) for number, name in enumerate(self.content_names, 1))

    def each(self, change: Callable[[Tensor], Tensor]) -> "Sequences":
        """The sequences with the same change to each tensor."""
        tensors = self.ids, self.mask, self.turns, self.seconds, self.contents
        ids, mask, turns, seconds, contents = map(change, tensors)
        return Sequences(ids, mask, turns, seconds, contents, self.content_names)


class ByModality(dict[str, Tensor]):
    """A dictionary that answers a misspelt name with the names that it has."""

    def __missing__(self, name: str) -> Tensor:
        raise KeyError(f"There is no modality {name}. This model has: {', '.join(self)}.")


@dataclass(frozen=True)
class Batch(Sequences):
    """Examples as padded tensors, with the places of their tokens in the flat tensors that a model computes.

    All indices are worked out here, so that the model never reads one from a GPU.
    """

    positions: Tensor  # [E, L], counted from each example's start
    labels: Tensor  # [E, answer length], or [E, L] for a decoder-only model
    inputs: Packing  # of `ids`
    answers: Packing  # of `labels`
    apart: Packing  # the rows of `inputs` as plain sequences: where answers share a prompt, each with its own copy
    label_slots: Tensor  # [T], the row of each label in `answers`
    label_examples: Tensor  # [T], the example that each belongs to
    states: Tensor  # [E, M], each state token's position
    starts: Tensor  # [E, M], each modality's first candidate
    counts: Tensor  # [E, M], each modality's number of candidates: 0 for an absent stream
    streams: list[Tensor]  # for each stream [n, width], the features of all examples
    slots: list[Tensor]  # for each stream [n], each feature's row in `inputs`
    times: list[Tensor]  # for each stream [n], each feature's time, from 0 at its video's start to 1 at its end
    noise: Tensor | None  # [E, L], uniform numbers that choose the first nodes in training
    rotary: Tensor | None = None  # [3, E, L], in place of `positions` in the rotary embedding
    videos: Tensor | None = None  # [E], equal for examples of one video
    row_counts: tuple[tuple[int, ...], ...] = ()  # for each stream, each example's features; these stay on the host
    moments: tuple[Mapping[int, int], ...] = ()  # each example's
    candidates: Tensor | None = None  # [E, M, L], each modality's positions, where they are not one stretch
    branches: Tensor | None = None  # like `labels`: with several answers after a prompt, which one each is in
    targets: dict[str, Tensor] = field(default_factory=dict)  # the examples' targets, each [E, …]

    def __len__(self) -> int:
        return len(self.ids)

    def at_labels(self, values: Tensor) -> Tensor:
        """Of values that are laid out like `labels`, those [T] of the label tokens."""
        return take(self.answers.unpad(values), self.label_slots)

    def sequences(self) -> Sequences:
        """The inputs as `apart` has them, and without anything that answering lacks, such as the labels."""
        return self.each(lambda values: self.apart.pad(self.inputs.unpad(values)))

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with each of its tensors changed."""
        changed: dict[int, Tensor] = {}  # several fields may hold one tensor

        def apply(value: Any) -> Any:
            if isinstance(value, Packing):
                return Packing(*map(apply, value))
            if isinstance(value, list):
                return [apply(part) for part in value]
            if isinstance(value, dict):
                return {name: apply(part) for name, part in value.items()}
            if isinstance(value, Tensor) and id(value) not in changed:
                changed[id(value)] = change(value)
            return changed.get(id(value), value)

        return Batch(*(apply(getattr(self, each.name)) for each in fields(self)))


class Rounding(NamedTuple):
    """How a training batch's sizes are rounded up. Kernels are built for each new shape, so a run keeps to a few."""

    inputs: Ladder = Ladder()
    answers: Ladder = Ladder()


def collate(
    examples: Sequence[Example], pad_id: int, stream_names: Sequence[str], rounding: Rounding | None = None
) -> Batch:
    first = examples[0]
    inputs = pack([len(example.ids) for example in examples], rounding.inputs if rounding else None)
    # A decoder-only model has a label for each position. An encoder-decoder's labels are a sequence of their own.
    answers = inputs
    if any(len(example.labels) != len(example.ids) for example in examples):
        answers = pack([len(example.labels) for example in examples], rounding.answers if rounding else None)

    def padded(values: Sequence[Any], fill: float = 0, like: Packing = inputs, dtype: type = np.int64) -> Tensor:
        """Each example's values along its positions, as one tensor."""
        array: np.ndarray = np.full(like.mask.shape, fill, dtype)
        array[like.mask.numpy()] = np.concatenate(values)
        return torch.from_numpy(array)

    labels = padded([example.labels for example in examples], IGNORED, answers)
    is_label = labels != IGNORED
    branches = None
    apart = inputs
    if first.branches is not None:
        branches = padded([example.branches for example in examples], like=answers)
    if branches is not None and first.positions is not None:  # the answers are part of the input
        apart = branches_apart(inputs, branches.numpy())
    rotary = None
    if first.rotary is not None:
        axes = zip(*(np.asarray(example.rotary) for example in examples), strict=True)
        rotary = torch.stack([padded(axis) for axis in axes])

    turns, seconds, contents = zip(*map(_describe_positions, examples), strict=True)
    positions = [np.arange(len(each.ids)) if each.positions is None else each.positions for each in examples]
    states, starts, counts = torch.tensor([example.modalities for example in examples]).movedim(-1, 0).contiguous()
    streams, slots, times = _collate_streams(examples, inputs.rows.numpy())
    return Batch(
        ids=padded([example.ids for example in examples], pad_id),
        mask=inputs.mask,
        turns=padded(turns),
        seconds=padded(seconds, dtype=np.float32),
        contents=padded(contents),
        content_names=(*stream_names, *TEXTS),
        positions=padded(positions),
        labels=labels,
        inputs=inputs,
        answers=answers,
        apart=apart,
        label_slots=answers.rows[is_label],
        label_examples=is_label.nonzero()[:, 0].contiguous(),
        states=states,
        starts=starts,
        counts=counts,
        streams=streams,
        slots=slots,
        times=times,
        noise=None if first.noise is None else padded([example.noise for example in examples], dtype=np.float32),
        rotary=rotary,
        videos=torch.tensor([example.video for example in examples]),
        row_counts=tuple(zip(*(map(len, example.streams) for example in examples), strict=True)),
        moments=tuple(example.moments for example in examples),
        candidates=_candidates(examples, inputs.mask.shape[1]) if first.interleaved else None,
        branches=branches,
        targets={
            name: torch.from_numpy(np.stack([example.targets[name] for example in examples])) for name in first.targets
        },
    )


def _describe_positions(example: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each position's turn, second and content. A video of unknown length counts as lasting one second."""
    length = len(example.ids)
    turns = np.zeros(length, np.int64)
    seconds = np.zeros(length, np.float32)
    contents = np.zeros(length, np.int64)
    stretch = example.stretch if example.stretch.seconds else Stretch(0, 1)

    for stream in range(len(example.streams)):
        positions = example.row_positions(stream)
        moment_of, moments = example.position_moments(stream)
        middles = (moment_of + 0.5) / moments
        seconds[positions] = stretch.start + middles * stretch.seconds
        contents[positions] = stream + 1

    caption, question, answer = range(len(example.streams) + 1, len(example.streams) + 4)
    for start, end in example.texts[:1]:
        contents[start:end] = caption
    questions = example.texts[1::2]
    times = example.turn_times[-len(questions) :] or [None] * len(questions)
    for turn, ((start, end), time) in enumerate(zip(questions, times, strict=False), 1):
        turns[start:] = turn
        seconds[start:] = stretch.end if time is None else time
        contents[start:end] = question
    for start, end in example.texts[2::2]:
        contents[start:end] = answer
    if example.positions is not None and example.branches is not None:
        # Each of several answers begins with the prompt's last token.
        last_of_prompt = np.argmax(example.branches > 0)
        contents[last_of_prompt:] = np.where(
            example.positions[last_of_prompt:] == last_of_prompt, contents[last_of_prompt], answer
        )
    return turns, seconds, contents


def _candidates(examples: Sequence[Example], length: int) -> Tensor:
    candidates = np.zeros((len(examples), len(examples[0].modalities), length), bool)
    for index, example in enumerate(examples):
        for modality, (_, start, count) in enumerate(example.modalities):
            is_stream = modality < len(example.streams)
            positions = example.row_positions(modality) if is_stream else np.arange(start, start + count)
            candidates[index, modality, positions] = True
    return torch.from_numpy(candidates)


def _collate_streams(examples: Sequence[Example], rows: np.ndarray) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """A batch's `streams`, `slots` and `times`. `rows` [E, L] are those of the input's packing."""
    streams = []
    slots = []
    times = []
    for stream in range(len(examples[0].streams)):
        stream_features = []
        stream_slots = []
        stream_times = []
        for example, its_rows in zip(examples, rows, strict=True):
            count = len(example.streams[stream])  # a connector may give the stream other than one position a row
            stream_features.append(example.streams[stream])
            stream_slots.append(its_rows[example.row_positions(stream)])
            stream_times.append((np.arange(count) + 0.5) / count)  # the middles of `count` equal intervals
        streams.append(torch.from_numpy(np.concatenate(stream_features)))
        slots.append(torch.from_numpy(np.concatenate(stream_slots)))
        times.append(torch.from_numpy(np.concatenate(stream_times)).float())
    return streams, slots, times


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
