"""How much memory and time a run will take, from a few steps with random weights on this device."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from avdialog.config.load import change_settings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Example
from avdialog.data.sampler import StepSampler
from avdialog.models.build import ModelSpec
from avdialog.runtime.cpu import reusing_freed_memory
from avdialog.runtime.devices import free_memory, start_accelerator, synchronize
from avdialog.training.data import TrainingData
from avdialog.training.setup import check_losses
from avdialog.training.step import Trainer

USABLE_SHARE = 0.8  # of the free memory; the rest is for temporaries and fragmentation


class WeightCounts(NamedTuple):
    """How many numbers a model has."""

    total: int
    trained: int
    saved: int  # in a checkpoint


class Estimate(NamedTuple):
    """A sentence on memory or time."""

    fits: bool
    text: str


def count_weights(spec: ModelSpec) -> WeightCounts:
    with torch.device("meta"):
        weights = list(spec.build(pretrained=False).parameters())
    total = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    return WeightCounts(total, trained, trained if spec.settings.backbone.pretrained else total)


def estimate_run(spec: ModelSpec, data: TrainingData, weights: WeightCounts) -> Iterator[Estimate]:
    """A step's memory and the batch that fits, and then the run's time."""
    settings = spec.settings
    accelerator = start_accelerator(settings.cpu)
    device = accelerator.device
    free = free_memory(device)
    # Each weight that trains also has a gradient, two moments, and a half-precision copy with its gradient.
    fixed = 4 * weights.total + 16 * weights.trained
    if fixed > free:
        needs = f"The weights and optimiser need {as_size(fixed)}"
        yield Estimate(False, f"{needs}, and this {device.type} has {as_size(free)} free.")
        return

    model = spec.build(pretrained=False)
    check_losses(model, data, settings)
    sampler = StepSampler(data.training, settings)
    uncompiled = change_settings(settings, ["train.compile=false", "train.cuda_graphs=false"])
    trainer = Trainer(model, uncompiled, sampler, accelerator)

    per_example = _bytes_per_example(trainer, data)
    fitting = int(USABLE_SHARE * (free - fixed) / per_example)
    if trainer.fits_batch:
        sampler.batch_size = max(1, min(sampler.batch_size, fitting))
    yield Estimate(
        sampler.batch_size <= fitting,
        f"Memory: about {as_size(fixed + sampler.batch_size * per_example)} for a batch of {sampler.batch_size}, "
        f"of the longest examples and in {trainer.precision}. "
        f"This {device.type} has {as_size(free)} free, which fits a batch of about {fitting:,}.",
    )
    if not fitting:
        return

    size = min(sampler.batch_size, fitting)
    if device.type == "cpu":  # a large model's time grows with the batch there, so a part of one tells it
        size = min(size, max(4, 10**9 // per_example))
    seconds = _seconds_per_step(trainer, size)
    yield Estimate(
        True,
        f"Time: about {_as_duration(seconds * len(sampler))} for {len(sampler):,} steps on one {device.type}, "
        f"at {sampler.effective_batch / seconds:,.1f} examples a second in batches of {size}, "
        "uncompiled and without validation.",
    )


def _bytes_per_example(trainer: Trainer, data: TrainingData) -> int:
    """What one more of the longest example adds to a batch."""
    candidates = [dataset.example(int(dataset.lengths.argmax())) for dataset in data.training]
    longest = max(candidates, key=lambda example: len(example.ids))
    return max(1, _activation_bytes(trainer, [longest, longest]) - _activation_bytes(trainer, [longest]))


def _activation_bytes(trainer: Trainer, examples: list[Example]) -> int:
    """The bytes that a forward pass keeps for the backward pass."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = trainer.model.layout.collate(examples, training=True).to(trainer.device)
    trainer.model.train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), trainer.computing():
        trainer.model(batch)
    return sum(sizes.values())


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
