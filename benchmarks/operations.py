"""The operations that one training step dispatches, which is what a GPU waits for: python -m benchmarks.operations"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from avdialog import load_settings
from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.models.build import ModelSpec
from avdialog.runtime.devices import start_accelerator
from avdialog.training.step import Trainer
from benchmarks.splits import open_split
from benchmarks.workload import random_backbone, write_workload

aten = torch.ops.aten
# On a GPU, each of these would make the host wait: it reads a value, or its result's shape depends on one.
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Operations(TorchDispatchMode):
    """Counts the operations that are not views, and those that would wait for a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if not operation.is_view and operation.overloadpacket is not aten._unsafe_view:
            self.counts[name] += 1
        if operation.overloadpacket in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool(_WAITING & set(operation.tags))
        if waits:
            self.waits[name] += 1
        return operation(*args, **(kwargs or {}))


def count_step(settings: Settings) -> Operations:
    """The operations of a run's second step. The first also makes the optimiser's state."""
    spec = ModelSpec(settings)
    sampler = StepSampler([open_split(Source(settings, "train"), spec.layout)], settings)
    trainer = Trainer(spec.build(), settings, sampler, start_accelerator(settings.cpu))
    trainer.step(sampler[0], 0)
    batches = sampler[1]
    with Operations() as operations:
        trainer.step(batches, 1)
    return operations


def count_recipe(*overrides: str) -> Operations:
    """A step of the published recipe in one batch, at bart-large's depth. The width does not change the count."""
    with tempfile.TemporaryDirectory() as name:
        files = write_workload(Path(name), 10, made_up=True)[0] + random_backbone(Path(name), "deep")
        plain = ["cpu=true", "cpu_speedups=false", "train.batch_size=96", "train.precision=bfloat16", "input.rows=12"]
        return count_step(load_settings("mixer", [*files, *plain, *overrides]))


def main() -> None:
    for title, overrides in (("with the mixer", sys.argv[1:]), ("without it", [*sys.argv[1:], "mixer.kind=none"])):
        operations = count_recipe(*overrides)
        print(
            f"{title}: {operations.counts.total():,} operations, of which {operations.waits.total()} wait for the host"
        )
        print("  " + ", ".join(f"{name} {count}" for name, count in operations.counts.most_common(12)))


if __name__ == "__main__":
    main()
