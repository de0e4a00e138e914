"""Prefix caching: a decoder-only model reads a video's prompt once, for all the questions about it.

A prompt's introduction is its streams and its caption. The mixer acts only there, and attention looks only back, so
prompts with one introduction have the same keys and values for as long as their tokens agree.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.models.attention import Watch
from avdialog.models.backbones.causal import CausalDecoder, CausalModel
from avdialog.models.mst_mixer import Model, select_by_attention

KEPT_PROMPTS = 4  # the latest ones, for the next batch or the next turn of a few conversations


class Prefix(NamedTuple):
    """A prompt, or its start, that has been computed."""

    introduction: bytes  # a hash of it
    ids: list[int]
    keys_and_values: Tensor  # [positions, layers, 2, heads, d]


class PrefixCache:
    """Starts decoding as `model.start` does, but computes what prompts have in common only once."""

    def __init__(self, model: CausalModel) -> None:
        self.model = model
        self.latest: list[Prefix] = []  # each with another introduction
        self.slots: dict[int, Prefix] = {}  # the last prompt of each dialog that is answered side by side with others

    @classmethod
    def of(cls, model: Model) -> "PrefixCache | None":
        """None for an encoder, which reads both ways, and for a user's selector or module, which may do so too."""
        has_own_selector = model.tracker and model.tracker.select is not select_by_attention
        if isinstance(model, CausalModel) and not has_own_selector and not model.inserted:
            return cls(model)
        return None

    @property
    def kept(self) -> list[Prefix]:
        return [*self.slots.values(), *self.latest]

    def start(self, examples: Sequence[Example], slots: Sequence[int | None] = ()) -> CausalDecoder:
        """An example with a slot has its prompt kept there, until the slot's next."""
        hashes = [self._introduction(example) for example in examples]
        if len(set(hashes) - {each.introduction for each in self.kept}) == len(hashes):  # nothing is shared
            decoder = self.model.start(self._collate(examples))
        else:
            # The last token is always run, as it predicts the answer's first.
            prefixes, rest = self._split(examples, hashes, [len(each.ids) - 1 for each in examples])
            decoder = self.model.start_after(prefixes, rest)

        def prompt(row: int) -> Prefix:
            return Prefix(hashes[row], examples[row].ids, _keys_and_values(decoder.cache, row)[decoder.visible[row, 0]])

        for row, slot in enumerate(slots):
            if slot is not None:
                self.slots[slot] = prompt(row)
        others = [each for each in self.latest if each.introduction != hashes[-1]]
        self.latest = [*others, prompt(-1)][-KEPT_PROMPTS:]
        return decoder

    def attention(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Each example's attention [positions] from its answer, averaged over layers, heads and tokens."""
        hashes = [self._introduction(example) for example in examples]
        first_labels = [int(np.argmax(np.array(example.labels) != IGNORED)) for example in examples]
        prefixes, rest = self._split(examples, hashes, first_labels)
        watch = Watch()
        is_position = self.model.start_after(prefixes, rest, watch).visible[:, 0]
        by_layer = watch.probabilities
        is_answer = rest.labels != IGNORED
        attention = (sum(by_layer) * is_answer[..., None]).sum(1) / is_answer.sum(1, keepdim=True) / len(by_layer)
        return [weights[keys].cpu().numpy() for weights, keys in zip(attention, is_position, strict=True)]

    def _split(self, examples: Sequence[Example], hashes: list[bytes], limits: list[int]) -> tuple[list[Tensor], Batch]:
        """The keys and values of each example's longest known prefix, up to its limit, and a batch of the rest."""
        known = self.kept + self._read_new(examples, hashes, limits)
        prefixes = []
        for key, example, limit in zip(hashes, examples, limits, strict=True):
            alike = [each for each in known if each.introduction == key]
            shared = [each.keys_and_values[: _common_length(each.ids, example.ids)] for each in alike]
            prefixes.append(max(shared, key=len)[:limit])

        rests = [_rest_of(example, len(prefix)) for example, prefix in zip(examples, prefixes, strict=True)]
        return prefixes, self._collate(rests)

    def _read_new(self, examples: Sequence[Example], hashes: list[bytes], limits: list[int]) -> list[Prefix]:
        """For each introduction that is not kept, compute as much as its examples have in common."""
        kept = {each.introduction for each in self.kept}
        starts: dict[bytes, Example] = {}
        for key, example, limit in zip(hashes, examples, limits, strict=True):
            if key not in kept:
                start = starts.get(key, example)
                starts[key] = _start_of(start, min(limit, _common_length(start.ids, example.ids)))
        if not starts:
            return []
        computed = self.model.start(self._collate(list(starts.values()))).cache
        rows = enumerate(starts.items())
        return [Prefix(key, start.ids, _keys_and_values(computed, row)) for row, (key, start) in rows]

    def _introduction(self, example: Example) -> bytes:
        """A hash of the prompt up to the end of its last modality, with that one's state token."""
        end = max(start + count for _, start, count in example.modalities)
        if example.ids[end] in self.model.layout.state_ids.values():
            end += 1
        digest = hashlib.sha1(repr((example.ids[:end], example.modalities)).encode(), usedforsecurity=False)
        for rows in example.streams:
            digest.update(rows.tobytes())
        if example.rotary is not None:
            digest.update(example.rotary[:, :end].tobytes())
        return digest.digest()

    def _collate(self, examples: Sequence[Example]) -> Batch:
        return self.model.layout.collate(examples).to(self.model.device)


def _keys_and_values(cache: Any, row: int) -> Tensor:
    by_layer = [torch.stack([layer.keys[row], layer.values[row]]) for layer in cache.layers]
    return torch.stack(by_layer).movedim(3, 0)


def _common_length(first: list[int], second: list[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def _start_of(example: Example, length: int) -> Example:
    rotary = None if example.rotary is None else example.rotary[:, :length]
    return replace(example, ids=example.ids[:length], labels=example.labels[:length], rotary=rotary)


def _rest_of(example: Example, length: int) -> Example:
    """The text that follows so many positions. It has no streams."""
    rotary = None if example.rotary is None else example.rotary[:, length:]
    positions = np.arange(length, len(example.ids))
    return Example(example.ids[length:], example.labels[length:], [(0, 0, 0)], [], rotary=rotary, positions=positions)
