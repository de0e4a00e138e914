"""What each CPU speed-up gains by itself on a training step of bart-base: python -m benchmarks.cpu_speedups"""

import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F

from avdialog import load_settings
from avdialog.runtime import execution
from benchmarks.contestants import Ours
from benchmarks.workload import hardware, spread, with_range, write_workload

ROUNDS = 3
KERNELS = {"dropout": [F.dropout, torch.Tensor.bernoulli_], "oneDNN": [F.linear]}


def seconds(ours: Ours, step: int, speedup: str | None) -> float:
    """A step's time with only this speed-up on."""
    kernels = {function: execution._REPLACEMENTS[function] for function in KERNELS.get(speedup or "", ())}
    with patch.object(execution, "_REPLACEMENTS", kernels), execution.reusing_freed_memory(speedup == "freed memory"):
        batches, start = ours.sampler[step], time.perf_counter()
        ours.trainer.step(batches, step)
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        files, work = write_workload(Path(name), 20)
        ours = Ours(load_settings("mixer_base", [*files, "cpu=true", "train.effective_batch=16", *sys.argv[1:]]))
        print(
            f"{hardware()}\n{work}; {ours.precision}; times as fast as with none, medians of {ROUNDS} (least to most)"
        )
        speedups = [None, *KERNELS, "freed memory"]
        seconds(ours, 0, None)
        rounds = [{speedup: seconds(ours, 0, speedup) for speedup in speedups} for _ in range(ROUNDS)]
    for speedup in speedups[1:]:
        print(f"{speedup}: {with_range(spread([times[None] / times[speedup] for times in rounds]))}")


if __name__ == "__main__":
    main()
