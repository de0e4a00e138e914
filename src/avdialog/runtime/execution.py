"""How a model's passes run: in mixed precision, with the weights cast once, or compiled."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from avdialog.runtime.cpu import fast_kernels

HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# Not cuDNN's, which recent GPUs prefer: it compiles a plan for each new shape, and our batches have hundreds.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MOST_GRAPHS = 256  # of one compiled function: it gets one for each padded length and batch size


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
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES.values() else tensor


@contextmanager
def cast_once(model: nn.Module, precision: str) -> Iterator[None]:
    """Give the linear layers half-precision copies of their weights, all made by one operation, with gradients."""
    layers = dict.fromkeys(_linear_layers(model, precision)) if precision in HALF_TYPES else ()
    weights = {(layer, name): getattr(layer, name) for layer in layers for name in ("weight", "bias")}
    places = [at for at, w in weights.items() if type(w) is nn.Parameter and w.dtype != HALF_TYPES[precision]]
    copies = _Cast.apply(HALF_TYPES[precision], *map(weights.get, places)) if places else ()
    try:
        for (layer, name), half in zip(places, copies, strict=True):
            vars(layer)[name] = half  # found before the parameter, which stays registered
        yield
    finally:
        for layer, name in places:
            vars(layer).pop(name, None)


def _linear_layers(module: nn.Module, precision: str) -> Iterator[nn.Module]:
    """All but those inside a plugin, which may read or change its weights in ways of its own."""
    if isinstance(module, nn.Linear) or precision in getattr(module, "half_precisions", ()):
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
        ctx.mark_non_differentiable(*(c for c, weight in zip(copies, weights, strict=True) if not weight.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_copies([gradient for gradient in gradients if gradient is not None], ctx.dtype))
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    sizes = [tensor.numel() + -tensor.numel() % 128 for tensor in tensors]  # fast kernels need aligned operands
    parts = tensors[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
    copies = [part[: tensor.numel()].view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def compile_methods(methods: Iterable[tuple[Any, str]], cuda_graphs: bool) -> None:
    """Compile each object's named method as one graph of fixed shapes. Layers of one class share their graphs."""
    torch._dynamo.config.recompile_limit = MOST_GRAPHS
    torch._dynamo.config.accumulated_recompile_limit = 8 * MOST_GRAPHS
    mode = "reduce-overhead" if cuda_graphs else None
    for owner, name in methods:
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False, mode=mode))
