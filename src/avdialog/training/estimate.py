"""How much memory a run will take, by counting, and how much time, from a few steps with random weights."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from accelerate import Accelerator

from avdialog.config.load import change_settings
from avdialog.data.arrays import row_indices
from avdialog.data.sampler import StepSampler
from avdialog.errors import first_line
from avdialog.models.build import ModelSpec
from avdialog.runtime.cpu import reusing_freed_memory
from avdialog.runtime.devices import free_memory, start_accelerator, synchronize
from avdialog.runtime.execution import choose_precision
from avdialog.training.counting import UNCOMPILED, peak_bytes, without_weights
from avdialog.training.data import TrainingData
from avdialog.training.objectives import objective_class
from avdialog.training.setup import check_losses
from avdialog.training.step import Trainer, fits_batch

USABLE_SHARE = 0.9  # of the free memory; the rest is for workspaces and fragmentation


class WeightCounts(NamedTuple):
    """How many numbers a model has."""

    total: int
    trained: int
    saved: int  # in a checkpoint


class Memory(NamedTuple):
    """The bytes of a step, as a straight line through one batch size's."""

    size: int
    peak: int
    per_example: int

    def of(self, size: int) -> int:
        return self.peak + (size - self.size) * self.per_example

    def largest_batch(self, available: float) -> int:
        return max(0, self.size + int((available - self.peak) // self.per_example))


class Estimate(NamedTuple):
    """A sentence on memory or time."""

    fits: bool
    text: str


def count_weights(spec: ModelSpec) -> WeightCounts:
    weights = list(without_weights(spec.unquantised()).parameters())
    total = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    return WeightCounts(total, trained, trained if spec.settings.backbone.pretrained else total)


def estimate_run(spec: ModelSpec, data: TrainingData) -> Iterator[Estimate]:
    """A step's memory and the batch that fits, and then the run's time."""
    settings = spec.settings
    accelerator = start_accelerator(settings.cpu)
    device = accelerator.device
    sampler = StepSampler(data.training, settings)
    size = sampler.largest_share if fits_batch(settings.train, device) else sampler.batch_size
    try:
        memory = _count_memory(spec, data, accelerator, size)
    except RuntimeError as error:  # a plugin's shapes may depend on values
        yield Estimate(False, f"Memory cannot be counted for this model: {first_line(error)}")
        size = sampler.batch_size
    else:
        free = free_memory(device)
        fitting = memory.largest_batch(USABLE_SHARE * free)
        if fits_batch(settings.train, device):
            size = max(1, min(size, fitting))
        precision = choose_precision(settings.train.precision, device)
        yield Estimate(
            size <= fitting,
            f"Memory: about {as_size(memory.of(size))} for a batch of {size}, of the longest examples and in "
            f"{precision}. This {device.type} has {as_size(free)} free, which fits a batch of about {fitting:,}.",
        )
        if not fitting:
            return
        size = min(size, fitting)
        if device.type == "cpu":  # a large model's time grows with the batch there, so a part of one tells it
            size = min(size, max(4, 10**9 // memory.per_example))

    if objective_class(settings).makes_examples:
        yield Estimate(True, f"Time is not estimated for train.objective = {settings.train.objective}.")
        return
    model = spec.build(pretrained=False)
    check_losses(model, data, settings)
    trainer = Trainer(model, change_settings(settings, UNCOMPILED), sampler, accelerator)
    seconds = _seconds_per_step(trainer, size)
    yield Estimate(
        True,
        f"Time: about {_as_duration(seconds * len(sampler))} for {len(sampler):,} steps on one {device.type}, "
        f"at {sampler.effective_batch / seconds:,.1f} examples a second in batches of {size}, "
        "uncompiled and without validation.",
    )


def _count_memory(spec: ModelSpec, data: TrainingData, accelerator: Accelerator, size: int) -> Memory:
    """A step's memory, from counts at this batch size and at another."""
    dataset = max(data.training, key=lambda dataset: dataset.lengths.max())
    other = 1 if size > 1 else 2
    sampler = StepSampler(data.training, spec.settings)
    peak, other_peak = peak_bytes(spec, sampler, accelerator, dataset, int(dataset.lengths.argmax()), [size, other])
    return Memory(size, peak, per_example=max(1, (peak - other_peak) // (size - other)))


def _seconds_per_step(trainer: Trainer, batch_size: int) -> float:
    sampler = trainer.sampler
    seconds = []
    with reusing_freed_memory(trainer.cpu_speedups):
        for step in range(3):
            examples = sampler.examples(step)
            chosen = [examples[index] for index in row_indices(len(examples), batch_size)]
            batch = trainer.model.layout.collate(chosen, training=True).to(trainer.device)
            passes = _seconds(trainer.device, partial(trainer.compute_gradients, [batch], step))
            update = _seconds(trainer.device, partial(trainer.update, step))
            seconds.append(passes * sampler.effective_batch / batch_size + update)
    return min(seconds[1:])  # the first step builds kernels and the optimiser's state


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _as_duration(seconds: float) -> str:
    if seconds >= 7200:
        count, unit = seconds / 3600, "hours"
    elif seconds >= 120:
        count, unit = seconds / 60, "minutes"
    else:
        count, unit = seconds, "seconds"
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.1f} {unit}"


def as_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
