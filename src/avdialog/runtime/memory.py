"""Batches that fit themselves to the memory: they start large, and are halved when it runs out."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch

from avdialog.config.settings import DecodeSettings, TrainSettings
from avdialog.runtime.devices import release_memory

log = logging.getLogger(__name__)

FIRST_DECODE_BATCH_SIZE = 256  # on a GPU

Item = TypeVar("Item")
Result = TypeVar("Result")


def fits_batch(settings: TrainSettings, device: torch.device) -> bool:
    """Whether the settings leave training's batch size to the device."""
    size = settings.batch_size
    return size == "auto" or (size is None and device.type == "cuda")


@dataclass
class Batching:
    """Cuts work that needs no gradient into batches. If it `fits` itself, a batch that fails is run again in halves."""

    size: int
    fits: bool = False

    @classmethod
    def for_decoding(cls, settings: DecodeSettings, device: torch.device) -> Self:
        fits = settings.batch_size == "auto"
        return cls(FIRST_DECODE_BATCH_SIZE if fits and device.type == "cuda" else settings.fixed_batch_size, fits)

    def run(
        self, work: Callable[[list[Item]], Result], items: Sequence[Item], most: int = sys.maxsize
    ) -> Iterator[Result]:
        """The result of `work` for each batch of up to `most` items, in their order."""
        done = 0
        while done < len(items):
            batch = list(items[done : done + min(self.size, most)])
            try:
                result = work(batch)
            except RuntimeError as error:
                if not (self.fits and is_out_of_memory(error) and len(batch) > 1):
                    raise
            else:
                done += len(batch)
                yield result
                continue
            self.size = halved(len(batch))
            release_memory()  # outside `except`, where the error would still hold the tensors


def halved(too_large: int) -> int:
    """The batch size that follows one which did not fit."""
    size = math.ceil(too_large / 2)
    log.info("A batch of %d does not fit in memory, so batches of %d follow.", too_large, size)
    return size


def is_out_of_memory(error: RuntimeError) -> bool:
    """Also where it comes wrapped in another error, as it does from the compiler."""
    signs = "can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
