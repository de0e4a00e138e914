"""Devices and processes: choosing and measuring one, and sharing work among several."""

import gc
import logging
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from avdialog.errors import UserError
from avdialog.runtime.execution import HALF_TYPES, computes_in

log = logging.getLogger(__name__)

# Choosing a device, and measuring what it has.

# The makers' published rates of dense half-precision arithmetic, in operations a second, by part of a GPU's name.
# The first that matches counts. Model FLOPs utilisation (MFU) is measured against them.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
    "V100": 125e12,
}


def start_accelerator(cpu: bool) -> Accelerator:
    """Join the other processes, if a launcher started any. On CPUs only torchrun starts several."""
    # One process may validate or save for long while the others wait.
    long_timeout = InitProcessGroupKwargs(timeout=timedelta(hours=6))
    # Without `cpu=True`, processes on the CPU would each train alone, silently. Precision is ours to set.
    accelerator = Accelerator(cpu=not use_gpu(cpu), mixed_precision="no", kwargs_handlers=[long_timeout])
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != launched:
        raise UserError(f"{launched} processes were launched, but {accelerator.num_processes} joined.")
    return accelerator


def best_device(cpu: bool) -> torch.device:
    """The CPU, or this process's own GPU, also before a launcher's processes have joined."""
    if not use_gpu(cpu):
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def use_gpu(cpu: bool) -> bool:
    if cpu:
        return False
    if not torch.cuda.is_available() and _gpu_is_visible():
        log.warning(
            "THIS MACHINE HAS A GPU, BUT TORCH %s CANNOT USE IT. Running on the CPU, many times slower. "
            "Install a CUDA build of torch that suits the driver, or set cpu=true.",
            torch.__version__,
        )
    return torch.cuda.is_available()


def _gpu_is_visible() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return "GPU" in listing.stdout


def peak_flops(device: torch.device) -> float | None:
    """A GPU's published half-precision rate, if we know it."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    for model, rate in PEAK_FLOPS.items():
        if model in name:
            return rate
    return None


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def free_memory(device: torch.device) -> int:
    import psutil

    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return psutil.virtual_memory().available


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """After running out: what the failed pass left lies in blocks of the wrong sizes, and the next would fail too."""
    gc.collect()
    torch.cuda.empty_cache()


# Several processes: summing values and gradients over them, and sharding a model.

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
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise UserError(f"FSDP cannot shard {name}, which has no dimensions. Give it the shape (1,).")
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
        if weight is not None and weight.dtype == torch.float32 and not computes_in(module, precision):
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
