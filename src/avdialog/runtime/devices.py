"""Choosing a device, and measuring what it has."""

import gc
import logging
import os
import resource
import shutil
import subprocess
import sys
from datetime import timedelta

import torch
from accelerate import Accelerator
from accelerate.utils import InitProcessGroupKwargs

from avdialog.errors import UserError

log = logging.getLogger(__name__)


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
    """Join the other processes, if a launcher started any."""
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


def is_out_of_memory(error: RuntimeError) -> bool:
    signs = "can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
