"""The mixer's two costly products, with backward passes that spare a CPU's memory bandwidth."""

from typing import Any

import torch
from torch import Tensor

from avdialog.models.onednn import product, suits_onednn


def weighted_dots(x: Tensor, weights: Tensor) -> Tensor:
    """Σ_d weights[h, d] x[m, d] x[n, d]: from x [E, G, k, d] and weights [G, heads, d], to [E, G, heads, k, k]."""
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        x = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
        return _WeightedDots.apply(x.contiguous(), weights.to(x.dtype))
    return ((weights.to(x.dtype)[:, :, None] * x[:, :, None]).flatten(2, 3) @ x.mT).unflatten(2, (weights.shape[1], -1))


class _WeightedDots(torch.autograd.Function):
    """One head at a time, which stays in the cache. By symmetry, one product gives both gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        return torch.stack([(x * head[:, None]) @ x.mT for head in weights.unbind(1)], dim=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = ctx.saved_tensors
        for_x, for_weights = torch.zeros_like(x), []
        for head, symmetric in zip(weights.unbind(1), (gradient + gradient.mT).unbind(2), strict=True):
            neighbours = symmetric @ x
            for_x.addcmul_(neighbours, head[:, None])
            for_weights.append(neighbours.mul_(x).sum(2).sum(0) / 2)
        return for_x, torch.stack(for_weights, dim=1)


class ReusedWeight:
    """A weight [G, in, out] that one forward pass applies several times, to few rows each time.

    Autograd would write and add up a whole gradient for each use. This keeps each use's rows, and makes one.
    """

    def __init__(self, weight: Tensor) -> None:
        autocast = torch.is_autocast_enabled("cpu") and weight.dtype == torch.float32
        self.matrix = weight.detach().to(torch.get_autocast_dtype("cpu") if autocast else weight.dtype)
        self.uses: list[tuple[Tensor, Tensor]] = []
        # Every use depends on this, so its backward pass comes after all of theirs.
        self.gate = _WeightGradient.apply(weight, self.uses)

    def __call__(self, x: Tensor, bias: Tensor) -> Tensor:
        return _Use.apply(x.to(self.matrix.dtype), self.matrix, self.gate, self.uses).add_(bias.to(self.matrix.dtype))


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, uses: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.uses = uses
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        x, gradient = (torch.cat(parts, dim=1) for parts in zip(*ctx.uses, strict=True))
        ctx.uses.clear()
        return _grouped_product(x.mT, gradient), None


class _Use(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, gate: Tensor, uses: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.save_for_backward(x, matrix, gate)
        ctx.uses = uses
        return _grouped_product(x, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        x, matrix, gate = ctx.saved_tensors
        ctx.uses.append((x.detach(), gradient))
        return _grouped_product(gradient, matrix.mT), None, torch.zeros_like(gate), None


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    if not suits_onednn(left, right):
        return torch.bmm(left, right)
    return torch.stack([product(rows, matrix.T) for rows, matrix in zip(left, right, strict=True)])
