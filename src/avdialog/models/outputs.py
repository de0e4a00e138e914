"""The outputs of a forward pass, as a loss function is given them.

Shapes: E examples, L positions, N tokens of all inputs, T label tokens, M modalities, k nodes, d width.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from avdialog.data.batch import Batch, ByModality
from avdialog.data.packing import take

Losses = dict[str, Tensor]


class Mixed(NamedTuple):
    """What a mixer returns."""

    nodes: Tensor  # Z, [E, M, k, d]
    losses: Losses = {}  # noqa: RUF012  each [E]
    graphs: dict[str, Tensor] = {}  # noqa: RUF012  each [E, M, k, k] or [E, 1, M·k, M·k]


class Nodes(NamedTuple):
    """The nodes that tracking chose."""

    values: Tensor  # X, [E, M, k, d]
    positions: Tensor  # [E, M, k]
    mask: Tensor  # [E, M, k], false where a modality has fewer than k candidates
    losses: Losses  # any that a custom selector returned


class Encoded(NamedTuple):
    """The input after the backbone's layers."""

    hidden: Tensor  # [N, d]
    calls: dict[int, tuple[Nodes, Mixed]]  # the mixer's input and result, by the index of the layer after it
    attention: list[Tensor]  # if traced, for each layer [E, labels, L]: from the answer to the input


@dataclass
class Outputs:
    """The results of a forward pass. Values for each modality are dictionaries, keyed by the modality's name."""

    batch: Batch
    modalities: list[str]
    encoded: Encoded
    answer_hidden: Tensor  # [T, d], the last hidden state that each label is predicted from
    logits: Tensor  # [T, vocabulary]
    training: bool
    step: int  # the optimiser steps so far
    losses: Losses = field(default_factory=dict)  # each [E]; the cross-entropy is summed over an example's labels

    @property
    def labels(self) -> Tensor:
        """The token that each row of `logits` should predict, [T]."""
        return self.batch.at_labels(self.batch.labels)

    @cached_property
    def hidden(self) -> Tensor:
        """The input's last hidden states, [E, L, d]."""
        return self.batch.inputs.pad(self.encoded.hidden)

    @property
    def states(self) -> dict[str, Tensor]:
        """Each state token's last hidden state, [E, d]."""
        rows = self.batch.inputs.rows_at(self.batch.states)
        return self._by_name(take(self.encoded.hidden, rows))

    @property
    def present(self) -> dict[str, Tensor]:
        """Whether each example has the modality, [E]."""
        return self._by_name(self.batch.counts > 0)

    @property
    def last_call(self) -> tuple[Nodes, Mixed] | None:
        """The input and the result of the mixer's last call, if there is a mixer."""
        return next(reversed(self.encoded.calls.values()), None)

    @property
    def nodes(self) -> dict[str, Tensor]:
        """The nodes' new values Z in the mixer's last call, [E, k, d]."""
        if self.last_call is None:
            return {}
        _, mixed = self.last_call
        return self._by_name(mixed.nodes)

    @property
    def node_masks(self) -> dict[str, Tensor]:
        """Which of the nodes are not padding, [E, k]."""
        if self.last_call is None:
            return {}
        nodes, _ = self.last_call
        return self._by_name(nodes.mask)

    @property
    def graphs(self) -> dict[str, dict[str, Tensor]]:
        """The edges among each modality's nodes, [E, k, k], in each of the last call's graphs."""
        if self.last_call is None:
            return {}
        _, mixed = self.last_call
        by_modality: dict[str, dict[str, Tensor]] = {}
        for kind, graph in mixed.graphs.items():
            if graph.shape[1] != len(self.modalities):  # one graph over all nodes
                graph = _diagonal_blocks(graph, len(self.modalities))
            for name, edges in self._by_name(graph).items():
                by_modality.setdefault(name, {})[kind] = edges
        return by_modality

    def per_example(self, values: Tensor) -> Tensor:
        """Values for each label token [T], summed for each example [E]."""
        return values.new_zeros(len(self.batch)).index_add(0, self.batch.label_examples, values)

    def _by_name(self, tensor: Tensor) -> dict[str, Tensor]:
        return ByModality(zip(self.modalities, tensor.unbind(1), strict=True))


def _diagonal_blocks(graph: Tensor, modalities: int) -> Tensor:
    """[E, 1, M·k, M·k] -> [E, M, k, k]"""
    blocks = graph[:, 0].unflatten(2, (modalities, -1)).unflatten(1, (modalities, -1))  # [E, M, k, M, k]
    return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 1)
