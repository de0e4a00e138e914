"""Choosing the devices and the precision."""

import logging
import os
import shutil
import subprocess
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

from avdialog.errors import UserError

log = logging.getLogger(__name__)


def start_accelerator(cpu: bool) -> Accelerator:
    """Join the other processes, if a launcher started any. Precision is ours to set, as it is for FSDP."""
    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
    # Without `cpu=True`, processes on the CPU would each train alone, silently.
    accelerator = Accelerator(cpu=not use_gpu(cpu), mixed_precision="no", kwargs_handlers=[ddp])
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != launched:
        raise UserError(f"{launched} processes were launched, but {accelerator.num_processes} joined.")
    return accelerator


def best_device(cpu: bool) -> torch.device:
    return torch.device("cuda" if use_gpu(cpu) else "cpu")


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
        return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def fastest_precision(gpu: bool) -> str:
    if gpu:
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    processor = torch.cpu.get_capabilities()
    return "bfloat16" if processor.get("avx512_bf16") or processor.get("amx_bf16") else "float32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    half = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision)
    return torch.autocast(device.type, half, enabled=half is not None)
