"""Choosing and loading the examples of each optimiser step.

They depend only on the seed and the step's number, so a resumed run sees the same data as an unbroken one.
"""

import math
import signal
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from avdialog.config.settings import Settings, TrainSettings
from avdialog.data.batch import Batch, Example, Rounding
from avdialog.data.dataset import DialogDataset
from avdialog.data.packing import Ladder
from avdialog.errors import UserError

Share = tuple[int, int]  # a dataset's size, and its quota: how many of its examples an epoch draws

# Each use of random numbers has its own entry in the seed, so that they are independent.
_DATASET_ORDER = 0
_EPOCH_ORDER = 1
_EXAMPLE_NOISE = 2

_PROBED_STEPS = 32  # whose sizes tell what a run's usual ones are


class Draw(NamedTuple):
    """An example that a step takes, with random numbers of its own."""

    dataset: DialogDataset
    number: int
    rng: np.random.Generator


def sample_step(
    lengths: np.ndarray, seed: int, step: int, effective_batch: int, shares: Sequence[Share] = ()
) -> np.ndarray:
    """The examples of an optimiser step, longest first.

    Shuffled epochs are laid end to end, and each step takes the next `effective_batch` examples, so every step is full.
    With `shares`, the ids count through several datasets, one after the other.
    """
    if not shares:
        shares = [(len(lengths), len(lengths))]
    shares = tuple(shares)  # as a key of the cache
    epoch_size = sum(quota for _, quota in shares)
    drawn = []
    for draw in range(step * effective_batch, (step + 1) * effective_batch):
        epoch, place = divmod(draw, epoch_size)
        drawn.append(_shuffled_epoch(seed, epoch, shares)[place])
    ids = np.array(drawn)
    return ids[np.argsort(-lengths[ids], kind="stable")]


@lru_cache(maxsize=4)
def _shuffled_epoch(seed: int, epoch: int, shares: tuple[Share, ...]) -> np.ndarray:
    """The ids of an epoch's examples, in random order.

    Each dataset is read in shuffled passes, laid end to end, of which an epoch takes the next `quota` examples. So no
    example comes again before all of its dataset have come, however many epochs that takes.
    """
    parts = []
    first_id = 0
    for dataset, (size, quota) in enumerate(shares):
        first_pass, used = divmod(epoch * quota, size)  # earlier epochs have `used` this much of that pass
        pass_count = math.ceil((used + quota) / size)
        passes = []
        for number in range(first_pass, first_pass + pass_count):
            rng = np.random.default_rng([seed, _DATASET_ORDER, dataset, number])
            passes.append(rng.permutation(size))
        parts.append(first_id + np.concatenate(passes)[used : used + quota])
        first_id += size
    rng = np.random.default_rng([seed, _EPOCH_ORDER, epoch])
    return rng.permutation(np.concatenate(parts))


def mixture_shares(sizes: Sequence[int], weights: Sequence[float | None]) -> list[Share]:
    """Divide an epoch, which is as long as all datasets together, by their weights. The default weight is the size."""
    all_weights = [size if weight is None else weight for size, weight in zip(sizes, weights, strict=True)]
    shares = []
    for size, weight in zip(sizes, all_weights, strict=True):
        quota = round(sum(sizes) * weight / sum(all_weights))
        shares.append((size, max(1, quota)))
    return shares


def effective_batch(train: TrainSettings, processes: int) -> int:
    """The number of examples in an optimiser step, over all processes and all batches of gradient accumulation."""
    implied = train.fixed_batch_size * processes * (train.accumulation or 1)
    if train.effective_batch and train.accumulation and implied != train.effective_batch:
        raise UserError(
            f"effective_batch is {train.effective_batch}, but batch_size {train.fixed_batch_size} × accumulation "
            f"(batch_multiply) {train.accumulation} × {processes} processes is {implied}. Set only one of the two."
        )
    return train.effective_batch or implied


class StepSampler(Dataset[list[Batch]]):
    """For one process, the batches of each optimiser step."""

    def __init__(self, datasets: list[DialogDataset], settings: Settings, rank: int = 0, processes: int = 1) -> None:
        self.datasets = datasets
        self.seed = settings.seed
        self.train = settings.train

        sizes = [len(dataset) for dataset in datasets]
        self.lengths = np.concatenate([dataset.lengths for dataset in datasets])
        self.offsets = np.cumsum([0, *sizes])  # each dataset's first id
        self.shares = mixture_shares(sizes, [dataset.settings.weight for dataset in datasets])
        self.epoch_size = sum(quota for _, quota in self.shares)

        self.effective_batch = effective_batch(settings.train, processes)
        self.places = np.arange(self.effective_batch)[rank::processes]  # which of a step's examples this process runs
        self.largest_share = math.ceil(self.effective_batch / processes)  # the most examples that any process runs
        self.batch_size = min(settings.train.fixed_batch_size, self.largest_share)
        # Every process needs an example. With FSDP it needs one for each batch, as all must run equally many.
        needed = self.batch_count if self.train.parallel == "fsdp" else 1
        if self.effective_batch // processes < needed:
            raise UserError(
                f"An effective batch of {self.effective_batch} cannot be shared among {processes} processes "
                f"in batches of {self.batch_size}."
            )
        self.rounding = self._rounding_to_compile() if self.train.compile else Rounding()

    def __len__(self) -> int:
        """The number of optimiser steps in the run."""
        steps = math.ceil(self.train.epochs * self.epoch_size / self.effective_batch)
        if self.train.max_steps:
            return min(steps, self.train.max_steps)
        return steps

    def __getitem__(self, step: int) -> list[Batch]:
        return self.in_batches([[example] for example in self.examples(step)])

    def in_batches(self, groups: Sequence[Sequence[Example]]) -> list[Batch]:
        """A step's examples as batches. Each group counts as one example, and stays in one batch."""
        layout = self.datasets[0].layout
        batches = []
        for indices in np.array_split(np.arange(len(groups)), min(self.batch_count, len(groups))):
            batches.append(layout.collate([example for index in indices for example in groups[index]], self.rounding))
        return batches

    def _rounding_to_compile(self) -> Rounding:
        """Sizes that nearly every step fits, as each new shape is compiled again.

        A step's count of tokens hardly varies. Its longest example does, so attention pads to the longest of all.
        """
        steps = [self.examples(step) for step in range(min(len(self), _PROBED_STEPS))]
        most_tokens = max(sum(len(example.ids) for example in step) for step in steps)
        most_labels = max(sum(len(example.labels) for example in step) for step in steps)
        answers = {answer for dataset in self.datasets for answer in dataset.answers()}
        longest_answer = max(len(self.datasets[0].layout.answer_ids(answer)) for answer in answers)
        return Rounding(
            inputs=Ladder(int(self.lengths.max()), math.ceil(1.02 * most_tokens), ratio=1.1),
            answers=Ladder(longest_answer, math.ceil(1.06 * most_labels), ratio=1.4),
        )

    @property
    def batch_count(self) -> int:
        """The number of batches whose gradients a step accumulates."""
        return math.ceil(self.largest_share / self.batch_size)

    def examples(self, step: int) -> list[Example]:
        """This process's examples of a step, longest first."""
        return [dataset.example(index, rng) for dataset, index, rng in self.draws(step)]

    def draws(self, step: int) -> list[Draw]:
        """Which examples those are."""
        ids = sample_step(self.lengths, self.seed, step, self.effective_batch, self.shares)
        draws = []
        for place in self.places:
            dataset = int(np.searchsorted(self.offsets, ids[place], side="right")) - 1
            # An example's randomness depends on its place in the step, not on the process or the batch that runs it.
            rng = np.random.default_rng([self.seed, _EXAMPLE_NOISE, step, place])
            draws.append(Draw(self.datasets[dataset], int(ids[place] - self.offsets[dataset]), rng))
        return draws

    def epochs_after(self, steps: int) -> float:
        return steps * self.effective_batch / self.epoch_size

    def ends_epoch(self, steps: int) -> bool:
        return steps == len(self) or int(self.epochs_after(steps)) > int(self.epochs_after(steps - 1))

    def load_from(self, step: int, device: torch.device) -> Generator[list[Batch], None, None]:
        """The batches of each step from this one on. For a GPU, a thread pins and copies them a step ahead."""
        while step < len(self):
            loader = DataLoader(
                self,
                batch_size=None,
                sampler=range(step, len(self)),
                num_workers=self.train.workers,
                worker_init_fn=_ignore_stop_signals,
                generator=torch.Generator(),  # or it would draw its seed from the generator that dropout uses
            )
            loaded: Any = iter(loader)
            batch_size = self.batch_size
            with ExitStack() as stack:
                if self.train.workers:
                    stack.callback(loaded._shutdown_workers)  # they ignore the signal that Python ends them with
                if device.type == "cuda":
                    loaded = stack.enter_context(closing(_copied_ahead(loaded, device)))
                for batches in loaded:
                    yield batches
                    step += 1
                    # The trainer lowers the batch size when memory runs out. What was loaded ahead is then too large.
                    if self.batch_size != batch_size:
                        break


def _copied_ahead(steps: Iterator[list[Batch]], device: torch.device) -> Generator[list[Batch], None, None]:
    """Each step's batches on the GPU. Those of the next step are copied while this one computes."""
    copying = torch.cuda.Stream(device)
    computing = torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        copied = tensor.pin_memory().to(device, non_blocking=True)
        copied.record_stream(computing)  # so that its memory is not reused while the step still reads it
        return copied

    def load() -> tuple[list[Batch], torch.cuda.Event]:
        batches = next(steps, [])
        with torch.cuda.stream(copying):
            # If the step under way has filled the card, they stay on the host, and the trainer copies each in turn.
            with suppress(torch.OutOfMemoryError):
                batches = [batch.map(copy) for batch in batches]
            return batches, copying.record_event()

    # A thread, as a worker process would need shared memory, of which a container may have little.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(copying.device,)) as thread:
        ahead = thread.submit(load)
        while True:
            batches, copy_finished = ahead.result()
            if not batches:
                return
            ahead = thread.submit(load)
            computing.wait_event(copy_finished)
            yield batches


def _ignore_stop_signals(worker: int) -> None:
    """Keep a worker alive through Ctrl-C and SIGTERM: the main process needs it until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
