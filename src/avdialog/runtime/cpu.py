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

_LEVELS = 1 << 16  # of the random number that dropout draws for each entry
_LEAST_WEIGHTS_FOR_ONEDNN = 1 << 15  # for smaller layers, building a kernel for each shape costs more than it saves

# The options of glibc's `mallopt`, from malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def fast_kernels(enabled: bool = True) -> AbstractContextManager[Any]:
    """A context in which dropout and linear layers run on faster kernels."""
    return _FastKernels() if enabled else nullcontext()


class _FastKernels(TorchFunctionMode):
    """The mode that swaps our kernels in, without touching the models' code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout with a mask of 16 random bits for each entry, so `p` is met within 1 / 65,536. Torch's is far slower."""
    threshold = round(p * _LEVELS)
    if not training or not 0 < threshold < _LEVELS:
        return F.dropout(x, p, training, inplace)
    # Seeded from torch's generator, which activation checkpointing rewinds.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((x.numel() + 3) // 4)  # each has 64 bits, and so serves four entries
    levels = draws.view(np.uint16)[: x.numel()]
    kept = torch.from_numpy((levels >= threshold).view(np.uint8)).view(x.shape)
    return _Mask.apply(x, kept, _LEVELS / (_LEVELS - threshold))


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
    """`F.linear`, by oneDNN where that is faster: for large float32 layers on some AMD processors."""
    is_float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_float32 or not prefers_onednn():
        return F.linear(input, weight, bias)
    is_large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS_FOR_ONEDNN
    if not is_large or input.numel() == 0:
        return F.linear(input, weight, bias)
    output = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return output.view(*input.shape[:-1], -1)


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, on which MKL, torch's default, uses only half the vector width."""
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "")
    return is_amd and processor.get("avx512_f", False) and torch.backends.mkldnn.is_available()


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
        x_needs_gradient, weight_needs_gradient, bias_needs_gradient = ctx.needs_input_grad
        x_gradient = product(gradient, weight.T) if x_needs_gradient else None
        weight_gradient = product(gradient.T, x.T) if weight_needs_gradient else None
        bias_gradient = gradient.sum(0) if bias_needs_gradient else None
        return x_gradient, weight_gradient, bias_gradient


_REPLACEMENTS: dict[Any, Any] = {
    F.dropout: dropout,
    torch.native_dropout: lambda *arguments: (dropout(*arguments), None),  # attention's, which ignores the mask
    F.linear: linear,
}


# Uses of `reusing_freed_memory` nest, as validation does in training. Only the outermost, which holds this, acts.
_reusing = threading.Lock()


@contextmanager
def reusing_freed_memory(enabled: bool = True) -> Iterator[None]:
    """Have glibc reuse large blocks. By default it returns each to the system, and every step faults them in again."""
    if not enabled or platform.libc_ver()[0] != "glibc" or not _reusing.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)  # keep freed memory
    libc.mallopt(_M_MMAP_MAX, 0)  # take large blocks from the heap too
    try:
        yield
    finally:
        # After any `mallopt`, glibc no longer raises its thresholds as it goes. So set the highest that it would reach.
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.malloc_trim(0)
        _reusing.release()
