"""Attention with dropout on a CPU, for which torch has no fused kernel.

Its time goes to the tensors [E · heads, queries, keys]. Torch's own way converts them to float32, and passes over them
twice as often as this, where each scaling is part of a product and the gradient is masked in place.
"""

from typing import Any

import torch
from torch import Tensor


def attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, rate: float
) -> Tensor:
    """dropout(softmax(scaling · q kᵀ + mask)) v, for [E, heads, positions, d]."""
    examples, heads, queries, _ = query.shape
    dropped = query.new_empty(examples * heads, queries, key.shape[2], dtype=torch.bool).bernoulli_(rate)
    by_head = [tensor.flatten(0, 1) for tensor in (query, key, value)]
    output = _Attention.apply(*by_head, mask, dropped, heads, scaling, 1 / (1 - rate) if rate < 1 else 0)
    return output.unflatten(0, (examples, heads))


def _product(first: Tensor, second: Tensor, scale: float) -> Tensor:
    """scale · first @ second"""
    return torch.baddbmm(first[..., :1], first, second, beta=0, alpha=scale)  # with beta = 0, nothing is added


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        dropped: Tensor,
        heads: int,
        scaling: float,
        gain: float,
    ) -> Tensor:
        scores = _product(query, key.mT, scaling)
        scores.unflatten(0, (-1, heads)).add_(mask)
        probabilities = scores.softmax(-1)
        kept = probabilities.masked_fill(dropped, 0)
        ctx.save_for_backward(query, key, value, probabilities, kept, dropped)
        ctx.constants = mask.shape, heads, scaling, gain
        return _product(kept, value, gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, probabilities, kept, dropped = ctx.saved_tensors
        mask_shape, heads, scaling, gain = ctx.constants
        of_probabilities = _product(gradient, value.mT, gain).masked_fill_(dropped, 0)
        of_scores = torch.ops.aten._softmax_backward_data(of_probabilities, probabilities, -1, probabilities.dtype)
        of_query = _product(of_scores, key, scaling)
        of_key = _product(of_scores.mT, query, scaling)
        of_value = _product(kept.mT, gradient, gain)
        of_mask = None
        if ctx.needs_input_grad[3]:  # T5's holds its position bias
            of_mask = of_scores.unflatten(0, (-1, heads)).sum_to_size(mask_shape)
        return of_query, of_key, of_value, of_mask, None, None, None, None
