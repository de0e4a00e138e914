"""Float32 products by oneDNN, for AMD processors: MKL, torch's default, leaves half of their vector width unused."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@cache
def prefers_onednn() -> bool:
    processor = torch.cpu.get_capabilities()
    wide_amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return wide_amd and torch.backends.mkldnn.is_available()


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # For small layers, building a kernel for each new shape costs more than it saves.
    return float32 and x.numel() > 0 and weight.shape[-1] * weight.shape[-2] >= 1 << 15 and prefers_onednn()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not suits_onednn(input, weight):
        return F.linear(input, weight, bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_x else None,
            product(gradient.T, x.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
