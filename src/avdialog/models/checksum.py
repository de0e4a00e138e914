"""A checksum of weights, to tell later whether they are still the same."""

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from avdialog.files.formats import fingerprint


def checksum(tensors: Iterable[Tensor]) -> str:
    """A hash of every value of tensors on the CPU. Their names, their order and their files do not count."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return fingerprint(sorted(threads.map(crc, tensors)), 16)


def crc(tensor: Tensor) -> int:
    values = tensor.detach().contiguous().reshape(-1)
    return zlib.crc32(values.view(torch.uint8).numpy().data)
