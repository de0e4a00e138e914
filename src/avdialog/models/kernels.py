"""Faster CPU kernels for two operations, swapped in without touching the backbones' code.

Torch draws dropout masks one number at a time, and sends float32 products to MKL, which leaves half of an AMD
processor's vector width unused. oneDNN, which torch also ships, uses all of it.
"""

import ctypes
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    return _FastKernels() if device.type == "cpu" else nullcontext()


@cache
def prefers_onednn() -> bool:
    processor = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in processor["cpu_name"] and processor.get("avx512_f", False)


class _FastKernels(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            func = _REPLACEMENTS.get(func, func)
        return func(*args, **(kwargs or {}))


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout from 16 random bits for each entry, so `p` is met to within 1 / 65,536."""
    dropped = round(p * 65536)
    if not training or not 0 < dropped < 65536:
        return F.dropout(x, p, training, inplace)
    # Seeded from torch's generator, which activation checkpointing rewinds.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
    kept = torch.from_numpy((bits >= dropped).view(np.uint8)).view(x.shape)
    return _Mask.apply(x, kept, 65536 / (65536 - dropped))


class _Mask(torch.autograd.Function):
    """x ⊙ kept · scale, remembering one byte for each entry."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        return kept.to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # For small layers, building a kernel for each new shape costs more than it saves.
    return float32 and x.numel() > 0 and weight.shape[-1] * weight.shape[-2] >= 1 << 16 and prefers_onednn()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(input, weight):
        return F.linear(input, weight, bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)


def baddbmm(bias: Tensor, x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if options or bias.shape != (len(x), 1, weight.shape[-1]) or not _suits_onednn(x, weight):
        return torch.baddbmm(bias, x, weight, **options)
    return _Linear.apply(x, weight.mT, bias[:, 0])


class _Linear(torch.autograd.Function):
    """A linear layer on [n, in], or one for each group on [groups, n, in]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _for_each_group(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _for_each_group(gradient, weight.mT) if for_x else None,
            _for_each_group(gradient.mT, x.mT) if for_weight else None,
            gradient.sum(-2) if for_bias else None,
        )


def _for_each_group(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim == 2:
        return product(x, weight, bias)
    return torch.stack([product(x[g], weight[g], None if bias is None else bias[g]) for g in range(len(x))])


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.dropout: dropout,
    F.linear: linear,
    torch.baddbmm: baddbmm,
}


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns each to the system, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
