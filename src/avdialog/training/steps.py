"""The batches of each optimiser step, for one process."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from avdialog.config.settings import Settings, TrainSettings
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.plan import mixture_shares, plan, slices
from avdialog.errors import UserError


class Steps(Dataset[list[Batch]]):
    def __init__(self, datasets: list[DialogDataset], settings: Settings, rank: int = 0, processes: int = 1) -> None:
        self.datasets, self.seed, self.train = datasets, settings.seed, settings.train
        self.lengths = np.concatenate([dataset.lengths for dataset in datasets])
        self.offsets = np.cumsum([0, *map(len, datasets)])
        self.shares = mixture_shares([len(d) for d in datasets], [d.settings.weight for d in datasets])
        self.epoch_size = sum(quota for _, quota in self.shares)
        self.effective_batch = effective_batch(settings.train, processes)
        self.slices = slices(self.effective_batch, settings.train.batch_size, rank, processes)
        if len(self.slices) * processes > self.effective_batch:
            raise UserError(
                f"An effective batch of {self.effective_batch} cannot be shared among {processes} processes "
                f"in batches of {settings.train.batch_size}."
            )

    def __len__(self) -> int:
        all_epochs = math.ceil(self.train.epochs * self.epoch_size / self.effective_batch)
        return min(all_epochs, self.train.max_steps or all_epochs)

    def __getitem__(self, step: int) -> list[Batch]:
        ids = plan(self.lengths, self.seed, step, self.effective_batch, self.shares)
        layout = self.datasets[0].layout
        return [
            layout.collate([self._example(ids[p], step, p) for p in places], training=True) for places in self.slices
        ]

    def epochs_after(self, steps: int) -> float:
        return steps * self.effective_batch / self.epoch_size

    def ends_epoch(self, steps: int) -> bool:
        return steps == len(self) or int(self.epochs_after(steps)) > int(self.epochs_after(steps - 1))

    @contextmanager
    def load_from(self, step: int, pinned: bool) -> Iterator[Iterator[list[Batch]]]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(step, len(self)),
            num_workers=self.train.workers or int(pinned),  # a GPU should never wait for a batch
            pin_memory=pinned,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )
        batches: Any = iter(loader)
        try:
            yield batches
        finally:
            if loader.num_workers:
                batches._shutdown_workers()  # they ignore the signal that Python ends them with at exit

    def _example(self, index: int, step: int, place: int) -> Example:
        dataset = int(np.searchsorted(self.offsets, index, side="right")) - 1
        # An example's randomness depends on its place in the step, not on the process or the batch that runs it.
        rng = np.random.default_rng([self.seed, 2, step, place])
        return self.datasets[dataset].example(index - self.offsets[dataset], rng)


def effective_batch(train: TrainSettings, processes: int) -> int:
    implied = train.batch_size * processes * (train.accumulation or 1)
    if train.effective_batch and train.accumulation and implied != train.effective_batch:
        raise UserError(
            f"effective_batch is {train.effective_batch}, but batch_size {train.batch_size} × accumulation "
            f"(batch_multiply) {train.accumulation} × {processes} processes is {implied}. Set only one of the two."
        )
    return train.effective_batch or implied


def _ignore_stop_signals(worker: int) -> None:
    """The main process needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
