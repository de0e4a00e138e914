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
        return fingerprint(sorted(threads.map(_crc, tensors)), 16)


def _crc(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
