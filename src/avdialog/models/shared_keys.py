"""Attention from many hypotheses to their example's input, whose keys are kept once instead of once for each."""

import torch
from torch import Tensor, nn

from avdialog.models.attention import additive


class SharedKeys:
    """Shapes: H hypotheses, E examples, L input positions, g heads of keys, d head width."""

    def __init__(self, inputs: dict[nn.Module, tuple[Tensor, Tensor]], mask: Tensor, copies: int) -> None:
        # For each attention module, the input's keys and values: [E, g, L, d].
        self.inputs = {module: (key.contiguous(), value.contiguous()) for module, (key, value) in inputs.items()}
        self.mask = mask[:, None, None, :]
        self.owners = torch.arange(len(mask), device=mask.device)  # [H], the example of each hypothesis
        self.select(self.owners.repeat_interleave(copies))

    def select(self, indices: Tensor) -> None:
        self.owners = self.owners[indices]
        live, dense, counts = self.owners.unique_consecutive(return_inverse=True, return_counts=True)
        if len(live) <= len(self.mask) // 2:  # letting go of finished examples takes a copy, so it waits until it pays
            self.inputs = {module: (key[live], value[live]) for module, (key, value) in self.inputs.items()}
            self.mask, self.owners = self.mask[live], dense
        self.seats = torch.arange(len(dense), device=dense.device) - (counts.cumsum(0) - counts)[dense]
        self.most = int(counts.max())

    def serves(self, module: nn.Module) -> bool:
        return module in self.inputs

    def attend(self, module: nn.Module, query: Tensor, own_key: Tensor, own_value: Tensor, scaling: float) -> Tensor:
        """One query [H, heads, 1, d] for each hypothesis. In causal self-attention it also reads its own tokens."""
        key, value = self.inputs[module]
        hypotheses, heads, _, width = query.shape
        query = (query * scaling).to(key.dtype).view(hypotheses, key.shape[1], -1, width)  # [H, g, heads / g, d]
        scores = self._by_hypothesis(self._by_example(query) @ key.mT + additive(self.mask, key.dtype))
        if module.is_causal:
            weights = torch.cat([scores, query @ own_key.to(key.dtype).mT], dim=-1).softmax(-1)
            weights, own_weights = weights.split([key.shape[2], own_key.shape[2]], dim=-1)
            output = self._by_hypothesis(self._by_example(weights) @ value) + own_weights @ own_value
        else:
            output = self._by_hypothesis(self._by_example(scores.softmax(-1)) @ value)
        return output.reshape(hypotheses, 1, heads, width)

    def _by_example(self, rows: Tensor) -> Tensor:
        """[H, g, r, n] -> [E, g, most · r, n], with zeros in the empty seats."""
        grid = rows.new_zeros(len(self.mask), rows.shape[1], self.most, *rows.shape[2:])
        grid[self.owners, :, self.seats] = rows
        return grid.flatten(2, 3)

    def _by_hypothesis(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self.most, -1))[self.owners, :, self.seats]
