"""The examples of each optimiser step, a pure function of the seed and the step, and loading them ahead."""

import math
import signal
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from avdialog.config.settings import Settings, TrainSettings
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError

Share = tuple[int, int]  # a dataset's size, and how many of its examples an epoch draws


def sample_step(
    lengths: np.ndarray, seed: int, step: int, effective_batch: int, shares: Sequence[Share] = ()
) -> np.ndarray:
    """The examples of an optimiser step, longest first.

    Steps are consecutive stretches of one shuffled epoch after another, so each is full and a uniformly random draw.
    With `shares`, ids run through several datasets, one after the other.
    """
    shares = tuple(shares) or ((len(lengths), len(lengths)),)
    epoch_size = sum(quota for _, quota in shares)
    draws = (divmod(draw, epoch_size) for draw in range(step * effective_batch, (step + 1) * effective_batch))
    ids = np.array([_epoch(seed, epoch, shares)[place] for epoch, place in draws])
    return ids[np.argsort(-lengths[ids], kind="stable")]


@lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, shares: tuple[Share, ...]) -> np.ndarray:
    """An epoch's examples. Each dataset goes through all of its own, over however many epochs, before it repeats."""
    parts, offset = [], 0
    for dataset, (size, quota) in enumerate(shares):
        first_pass, skipped = divmod(epoch * quota, size)
        passes = range(first_pass, first_pass + math.ceil((skipped + quota) / size))
        order = np.concatenate([np.random.default_rng([seed, 0, dataset, n]).permutation(size) for n in passes])
        parts.append(offset + order[skipped : skipped + quota])
        offset += size
    return np.random.default_rng([seed, 1, epoch]).permutation(np.concatenate(parts))


def mixture_shares(sizes: Sequence[int], weights: Sequence[float | None]) -> list[Share]:
    stated = [size if weight is None else weight for size, weight in zip(sizes, weights, strict=True)]
    return [(size, max(1, round(sum(sizes) * w / sum(stated)))) for size, w in zip(sizes, stated, strict=True)]


def effective_batch(train: TrainSettings, processes: int) -> int:
    """The number of examples in an optimiser step."""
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
        self.datasets, self.seed, self.train = datasets, settings.seed, settings.train
        self.lengths = np.concatenate([dataset.lengths for dataset in datasets])
        self.offsets = np.cumsum([0, *map(len, datasets)])
        self.shares = mixture_shares([len(d) for d in datasets], [d.settings.weight for d in datasets])
        self.epoch_size = sum(quota for _, quota in self.shares)
        self.effective_batch = effective_batch(settings.train, processes)
        self.places = np.arange(self.effective_batch)[rank::processes]  # of this process's examples in a step
        self.largest_share = math.ceil(self.effective_batch / processes)
        self.batch_size = min(settings.train.fixed_batch_size, self.largest_share)
        # FSDP needs as many batches in every process.
        if self.effective_batch // processes < (self.batch_count if self.train.parallel == "fsdp" else 1):
            raise UserError(
                f"An effective batch of {self.effective_batch} cannot be shared among {processes} processes "
                f"in batches of {self.batch_size}."
            )

    def __len__(self) -> int:
        all_epochs = math.ceil(self.train.epochs * self.epoch_size / self.effective_batch)
        return min(all_epochs, self.train.max_steps or all_epochs)

    def __getitem__(self, step: int) -> list[Batch]:
        examples, collate = self.examples(step), self.datasets[0].layout.collate
        parts = np.array_split(np.arange(len(examples)), min(self.batch_count, len(examples)))
        return [collate([examples[index] for index in part], training=True) for part in parts]

    @property
    def batch_count(self) -> int:
        return math.ceil(self.largest_share / self.batch_size)

    def examples(self, step: int) -> list[Example]:
        """This process's examples of a step, longest first."""
        ids = sample_step(self.lengths, self.seed, step, self.effective_batch, self.shares)
        examples = []
        for place in self.places:
            dataset = int(np.searchsorted(self.offsets, ids[place], side="right")) - 1
            # An example's randomness depends on its place in the step, not on the process or the batch that runs it.
            rng = np.random.default_rng([self.seed, 2, step, place])
            examples.append(self.datasets[dataset].example(ids[place] - self.offsets[dataset], rng))
        return examples

    def epochs_after(self, steps: int) -> float:
        return steps * self.effective_batch / self.epoch_size

    def ends_epoch(self, steps: int) -> bool:
        return steps == len(self) or int(self.epochs_after(steps)) > int(self.epochs_after(steps - 1))

    def load_from(self, step: int, device: torch.device) -> Generator[list[Batch], None, None]:
        """The batches of each step from this one on. For a GPU, a thread pins and copies them a step ahead."""
        while step < len(self):
            options: dict[str, Any] = {"num_workers": self.train.workers, "worker_init_fn": _ignore_stop_signals}
            loader = DataLoader(self, None, sampler=range(step, len(self)), generator=torch.Generator(), **options)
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
                    if self.batch_size != batch_size:  # those that are loaded ahead no longer fit
                        break


def _copied_ahead(steps: Iterator[list[Batch]], device: torch.device) -> Generator[list[Batch], None, None]:
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        copied = tensor.pin_memory().to(device, non_blocking=True)
        copied.record_stream(computing)  # so that its memory is not reused while the step still reads it
        return copied

    def load() -> tuple[list[Batch], torch.cuda.Event]:
        with torch.cuda.stream(copying):
            return [batch.map(copy) for batch in next(steps, [])], copying.record_event()

    # A thread, as a worker process would need shared memory, of which a container may have little.
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(copying.device,)) as thread:
        ahead = thread.submit(load)
        while (loaded := ahead.result())[0]:
            ahead = thread.submit(load)
            computing.wait_event(loaded[1])
            yield loaded[0]


def _ignore_stop_signals(worker: int) -> None:
    """Keep a worker alive through Ctrl-C and SIGTERM: the main process needs it until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
