"""Several processes: summing values and gradients over them, and sharding a model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from avdialog.runtime.execution import HALF_TYPES, runs_in

BUCKET_ELEMENTS = 1 << 26


def sum_on_host(*values: int) -> list[int]:
    """Each number summed over the processes, without waiting for a GPU."""
    if not dist.is_initialized():
        return list(values)
    total = torch.tensor(values)
    dist.all_reduce(total, group=_host_group())
    return total.tolist()


@cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(hours=6))


def sum_over_processes(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, in a few large messages."""
    if not dist.is_initialized():
        return
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in bucket])
        sums = [part.view_as(tensor) for part, tensor in zip(parts, bucket, strict=True)]
        torch._foreach_copy_(bucket, sums)


def _buckets(tensors: list[Tensor]) -> list[list[Tensor]]:
    """The tensors in consecutive groups of about `BUCKET_ELEMENTS` elements."""
    buckets: dict[int, list[Tensor]] = {}
    elements = 0
    for tensor in tensors:
        elements += tensor.numel()
        buckets.setdefault(elements // BUCKET_ELEMENTS, []).append(tensor)
    return list(buckets.values())


def sum_gradients(model: nn.Module) -> None:
    """Sum the gradients over the processes.

    Unlike DDP, this runs once after all of a step's batches, so the processes need not run equally many.
    """
    weights = list(model.parameters())
    has_gradient = [int(weight.grad is not None) for weight in weights]
    # A weight that no process used keeps None, so that the optimiser skips it as it does on one process.
    for weight, processes_with_gradient in zip(weights, sum_on_host(*has_gradient), strict=True):
        if processes_with_gradient and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    sum_over_processes([weight.grad for weight in weights if weight.grad is not None])


def copy_from_first_process(weights: Iterable[Tensor]) -> None:
    """Start every process from the same weights, even if a plugin's were drawn without torch's seed."""
    if not dist.is_initialized():
        return
    for weight in weights:
        dist.broadcast(weight.data, 0)


def shard(model: nn.Module, layers: Iterable[nn.Module], accelerator: Accelerator, precision: str) -> None:
    """Shard with FSDP. Each of `layers` is gathered only while it runs, and the rest for a whole pass.

    The layers are gathered in the training precision. If autocast converted them, the backward pass would keep
    every layer's copy.
    """
    # By hand, as accelerate's FSDP plugin falls back on DDP on the CPU, silently.
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    policy = MixedPrecisionPolicy()
    if precision in HALF_TYPES:
        policy = MixedPrecisionPolicy(HALF_TYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers:
        for module in _computing_in_float32(layer, precision):
            fully_shard(module, mesh=mesh)
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    root: Any = fully_shard(model, mesh=mesh)
    root._get_fsdp_state()._lazy_init()  # or the first layer that is called alone, as in sampling, becomes the root


def _computing_in_float32(layer: nn.Module, precision: str) -> list[nn.Module]:
    """The layer's parts, such as its norms, whose weights mixed precision leaves in float32."""
    if precision not in HALF_TYPES:
        return []
    parts = []
    for module in layer.modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.dtype == torch.float32 and not runs_in(module, precision):
            parts.append(module)
    return parts


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Let each process hold the whole of a sharded model, so that each can decode at its own pace."""
    shards = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in shards:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in shards:
        module.reshard()
        module.set_reshard_after_forward(module is not model, recurse=False)  # FSDP's default: all but the root


def release_root(model: nn.Module) -> None:
    """After a pass without gradients, shard again the part that FSDP keeps whole until a backward pass."""
    if isinstance(model, FSDPModule):
        model.reshard()


def full_tensor(tensor: Tensor) -> Tensor:
    """A tensor that may be sharded, gathered. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
