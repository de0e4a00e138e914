"""How a model's passes run: in mixed precision, with the weights cast once, or compiled."""

import ctypes
import math
import platform
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# Not cuDNN's, which recent GPUs prefer: it compiles a plan for each new shape, and our batches have hundreds.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MAX_GRAPHS = 256  # of one compiled function: it gets one for each shape of batch
_ALIGNMENT = 128  # elements; fast kernels need their operands aligned in memory


def choose_precision(setting: str, device: torch.device) -> str:
    """The precision that a setting names, where `auto` is the fastest that the device has."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    processor = torch.cpu.get_capabilities()
    return "bfloat16" if processor.get("avx512_bf16") or processor.get("amx_bf16") else "float32"


@contextmanager
def computing(device: torch.device, precision: str, cpu_speedups: bool) -> Iterator[None]:
    """The context of every forward pass: autocast, our choice of attention kernels, and the CPU speed-ups."""
    half = HALF_TYPES.get(precision)
    # Autocast's cache would hand a copy that was made under `no_grad` to a later use, which then has no gradient.
    with (
        torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False),
        sdpa_kernel(ATTENTION_BACKENDS),
        fast_kernels(cpu_speedups and device.type == "cpu"),
    ):
        yield


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type that a matrix product on tensors of `dtype` runs in."""
    return torch.get_autocast_dtype(device.type) if _is_autocast(device) else dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which products run in their operands' own type."""
    return torch.autocast(device.type, enabled=False) if _is_autocast(device) else nullcontext()


def _is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)  # where arithmetic is counted


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES.values() else tensor


@contextmanager
def cast_once(model: nn.Module, precision: str) -> Iterator[None]:
    """Let the linear layers use half-precision copies of their weights, through which gradients flow back.

    Autocast would cast each weight at each use. Here one operation casts them all.
    """
    weights = _weights_to_cast(model, precision)
    copies = _Cast.apply(HALF_TYPES[precision], *weights.values()) if weights else ()
    try:
        for (layer, name), copy in zip(weights, copies, strict=True):
            vars(layer)[name] = copy  # Python finds this before the parameter, which stays registered
        yield
    finally:
        for layer, name in weights:
            vars(layer).pop(name, None)


def _weights_to_cast(model: nn.Module, precision: str) -> dict[tuple[nn.Module, str], Tensor]:
    """The linear layers' weights and biases that are not yet in that precision, by their layer and name."""
    if precision not in HALF_TYPES:
        return {}
    weights: dict[tuple[nn.Module, str], Tensor] = {}
    for layer in _linear_layers(model, precision):
        for name in ("weight", "bias"):
            weight = getattr(layer, name)
            if (
                isinstance(weight, nn.Parameter)
                and not isinstance(weight, DTensor)
                and weight.dtype != HALF_TYPES[precision]
            ):
                weights[layer, name] = weight
    return weights


def computes_in(module: nn.Module, precision: str) -> bool:
    """Whether the module is a linear layer that may be given its weights in this half precision."""
    by_default = HALF_TYPES if isinstance(module, nn.Linear) else ()
    return precision in getattr(module, "half_precisions", by_default)


def _linear_layers(module: nn.Module, precision: str) -> Iterator[nn.Module]:
    """The linear layers, but not those inside a plugin, which may read or change its weights in ways of its own."""
    if computes_in(module, precision):
        yield module
    elif type(module).__module__.startswith(("avdialog.", "torch.", "transformers.", "peft.")):
        for child in module.children():
            yield from _linear_layers(child, precision)


class _Cast(torch.autograd.Function):
    """Many tensors cast to one type, forwards and backwards, by one kernel each way."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _copies(weights, dtype)
        ctx.dtype = weights[0].dtype
        ctx.set_materialize_grads(False)
        frozen = [copy for copy, weight in zip(copies, weights, strict=True) if not weight.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in gradients if gradient is not None]  # an unused weight has none
        copies = iter(_copies(present, ctx.dtype))
        for_weights = [None if gradient is None else next(copies) for gradient in gradients]
        return None, *for_weights  # the first is for the argument `dtype`


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The tensors in another type, as views of one buffer."""
    sizes = [math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    parts = tensors[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
    copies = [part[: tensor.numel()].view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def compile_methods(methods: Iterable[tuple[Any, str]], cuda_graphs: bool) -> None:
    """Compile each object's named method as one graph of fixed shapes. Layers of one class share their graphs."""
    torch._dynamo.config.recompile_limit = MAX_GRAPHS
    torch._dynamo.config.accumulated_recompile_limit = 8 * MAX_GRAPHS
    # A checkpointed layer may hand its attention to the mixer, which need not happen again in the backward pass.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    mode = "reduce-overhead" if cuda_graphs else None
    for owner, name in methods:
        compiled = torch.compile(getattr(owner, name), fullgraph=True, dynamic=False, mode=mode)
        setattr(owner, name, compiled)


# The CPU speed-ups behind the setting `cpu_speedups`. `python -m benchmarks.cpu_speedups` measures each.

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
    kept = _random_levels(x.numel()) >= threshold
    return _Mask.apply(x, torch.from_numpy(kept.view(np.uint8)).view(x.shape), _LEVELS / (_LEVELS - threshold))


def bernoulli_(x: Tensor, p: Any = 0.5, **options: Any) -> Tensor:
    """`Tensor.bernoulli_`, in the same way for a boolean mask such as attention's."""
    if x.dtype != torch.bool or options or not isinstance(p, float):
        return x.bernoulli_(p, **options)
    return x.copy_(torch.from_numpy(_random_levels(x.numel()) < round(p * _LEVELS)).view(x.shape))


def _random_levels(count: int) -> np.ndarray:
    # Seeded from torch's generator, which activation checkpointing rewinds.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((count + 3) // 4)  # each has 64 bits, and so serves four entries
    return draws.view(np.uint16)[:count]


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
    torch.Tensor.bernoulli_: bernoulli_,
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
