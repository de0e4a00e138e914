"""Keeping frozen weights small: in half precision, or in the 4 bits of NF4 (Dettmers et al., 2023).

Only the matrices of linear layers and embeddings are small. Norms, biases and hidden states stay in float32.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from avdialog.errors import import_extra
from avdialog.runtime.execution import HALF_TYPES, at_least_float32, compute_dtype, without_autocast

NF4_BLOCK = 64  # so many weights share a scale


class CastingLinear(nn.Linear):
    """A linear layer whose weight is stored in one type, and converted to another only while it is used."""

    half_precisions: tuple[str, ...] = ()  # those for which `cast_once` may keep a copy

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(_type_to_compute_in(x))
        if self.weight.dtype == x.dtype or self.weight.requires_grad:
            return F.linear(x, self.weight.to(x.dtype), self.bias)
        # The bias goes in too, so that a layer rounds alike whether it is frozen or not.
        return _FrozenLinear.apply(x, self.weight, None if self.bias is None else self.bias.to(x.dtype))


class LargeOutputLinear(CastingLinear):
    """A linear layer whose output would overflow float16, and which runs in float32 instead."""

    half_precisions = ("bfloat16",)

    def forward(self, x: Tensor) -> Tensor:
        if _type_to_compute_in(x) != torch.float16:
            return super().forward(x)
        with without_autocast(x.device):
            return super().forward(x)


class _FrozenLinear(torch.autograd.Function):
    """x @ weight.T + bias in the type of x. Autograd's own would keep the converted weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (weight,) = ctx.saved_tensors
        of_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return gradient @ weight.to(gradient.dtype), None, of_bias


class NF4Linear(nn.Module):
    """A frozen linear layer in NF4, by bitsandbytes.

    The library's own layer keeps the type of its first input for ever, and on some processors repacks its weights
    when it answers, after which it cannot train.
    """

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        """`device` does the quantising, and the result goes back to where the layer was."""
        super().__init__()
        bitsandbytes = import_extra("bitsandbytes", "nf4", "backbone.quantize")
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        weight = layer.weight.detach()
        on_device = weight if weight.is_meta else weight.to(device)
        packed, state = bitsandbytes.functional.quantize_4bit(on_device, blocksize=NF4_BLOCK, quant_type="nf4")
        self.weight = nn.Parameter(packed.to(weight.device), requires_grad=False)
        self.scales = nn.Buffer(state.absmax.to(weight.device), persistent=False)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        import bitsandbytes

        x = x.to(compute_dtype(x.device, x.dtype))
        shape = torch.Size([self.out_features, self.in_features])
        state = bitsandbytes.functional.QuantState(
            self.scales, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=x.dtype
        )
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return bitsandbytes.matmul_4bit(x, self.weight, state, bias=bias)


def replace_conv1d(model: nn.Module) -> None:
    """Turn GPT-2's `Conv1D`, a linear layer with a transposed weight, into torch's, which all that follows knows."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = nn.Parameter(layer.weight.detach().T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(name, linear)


def read_without_a_call(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers whose weights Mamba's mixers use directly. They can be neither adapted nor kept small."""
    found = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Mixer"):
            for part in ("dt_proj", "out_proj"):
                if hasattr(module, part):
                    found[f"{name}.{part}"] = getattr(module, part)
    return found


def store_in(model: nn.Module, dtype: str) -> None:
    """Keep the model's matrices in this type, and all else in float32. It can then compute in any precision."""
    small = set()
    if dtype in HALF_TYPES:
        whole = set(read_without_a_call(model).values())
        for layer in model.modules():
            if _is_kept_small(layer, dtype) and layer not in whole:
                _make_casting(layer)
                small.add(layer.weight)
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor in small:
            tensor.data = tensor.data.to(HALF_TYPES[dtype])
        else:
            tensor.data = at_least_float32(tensor.data)


def _is_kept_small(layer: nn.Module, dtype: str) -> bool:
    if isinstance(layer, LargeOutputLinear):
        return dtype in layer.half_precisions
    return type(layer) is nn.Linear or isinstance(layer, nn.Embedding)


def _make_casting(layer: nn.Module) -> None:
    if type(layer) is nn.Linear:
        layer.__class__ = CastingLinear
    elif isinstance(layer, nn.Embedding):
        layer.register_forward_hook(_in_float32)


def _in_float32(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return at_least_float32(output)


def quantize(model: nn.Module, output_layer: nn.Module, device: torch.device) -> None:
    """Put the model's linear layers in NF4, one at a time. Adapters and the output layer stay as they are."""
    names = [name for name, layer in model.named_modules() if type(layer) in (nn.Linear, CastingLinear)]
    whole = {output_layer, *read_without_a_call(model).values()}
    for name in names:
        layer: Any = model.get_submodule(name)
        if layer not in whole and ".lora_" not in name:
            model.set_submodule(name, NF4Linear(layer, device))


def widen(weights: Iterable[Tensor]) -> None:
    """Put weights that are to train in float32. In half precision, a step's small change would be rounded away."""
    for weight in weights:
        if weight.dtype in HALF_TYPES.values():
            weight.data = weight.data.float()


def _type_to_compute_in(x: Tensor) -> torch.dtype:
    return compute_dtype(x.device, torch.promote_types(x.dtype, torch.float32))
