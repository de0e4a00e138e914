"""The CPU speed-ups behind the setting `cpu_speedups`. docs/performance.md gives what each one gains."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def fast_kernels(enabled: bool = True) -> AbstractContextManager[Any]:
    """A context in which dropout and linear layers run on faster kernels."""
    return _FastKernels() if enabled else nullcontext()


class _FastKernels(TorchFunctionMode):
    """The mode that swaps our kernels in, without touching the models' code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout with a mask of 16 random bits for each entry, so `p` is met within 1 / 65,536. Torch's is far slower."""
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


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Float32 products by oneDNN on AMD processors, of whose vector width MKL, torch's default, uses only half."""
    float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # For small layers, building a kernel for each new shape costs more than it saves.
    if not (float32 and input.numel() and weight.ndim == 2 and weight.numel() >= 1 << 15 and prefers_onednn()):
        return F.linear(input, weight, bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)


@cache
def prefers_onednn() -> bool:
    processor = torch.cpu.get_capabilities()
    wide_amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return wide_amd and torch.backends.mkldnn.is_available()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """A linear layer on oneDNN's product, forwards and backwards."""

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


_REPLACEMENTS: dict[Any, Any] = {
    F.dropout: dropout,
    torch.native_dropout: lambda *arguments: (dropout(*arguments), None),  # attention's, which ignores the mask
    F.linear: linear,
}


_reusing = threading.Lock()  # held by the outermost use: a validation must not end it for the training around it


@contextmanager
def reusing_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Have glibc reuse large blocks. By default it returns each to the system, and every step faults them in again."""
    if not (enabled and platform.libc_ver()[0] == "glibc" and _reusing.acquire(blocking=False)):
        yield
        return
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)
    try:
        yield
    finally:  # glibc no longer adapts its thresholds, so they are left where that would have ended
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(mmap_max, 65536)
        libc.malloc_trim(0)
        _reusing.release()
