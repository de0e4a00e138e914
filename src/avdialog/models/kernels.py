"""Faster CPU kernels, swapped in for the length of a forward pass without touching the backbones' code."""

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

from avdialog.models.mixer_kernels import ReusedWeight
from avdialog.models.onednn import linear


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    return _FastKernels() if device.type == "cpu" else nullcontext()


def without_fast_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """For compiled code, which has kernels of its own and cannot be traced through ours."""

    def plain(*args: Any) -> Any:
        active = isinstance(torch.overrides._get_current_function_mode(), _FastKernels)
        with torch.overrides._pop_mode_temporarily() if active else nullcontext():
            return function(*args)

    return plain


class _FastKernels(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._reused: dict[Tensor, ReusedWeight] = {}
        self._replacements: dict[Any, Any] = {F.dropout: dropout, F.linear: linear, torch.baddbmm: self._grouped_linear}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))

    def _grouped_linear(self, bias: Tensor, x: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if options or not isinstance(weight, torch.nn.Parameter):
            return torch.baddbmm(bias, x, weight, **options)
        if weight not in self._reused:
            self._reused[weight] = ReusedWeight(weight)
        return self._reused[weight](x, bias)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Torch draws a mask one number at a time. This takes 16 bits for each entry, so `p` is met within 1 / 65,536."""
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


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns each to the system, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
