"""Decoded sound of any rate and channels, as mono samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

_OPPOSITE_PHASE = -0.8  # channels that correlate less than this would mostly cancel


class Downmix:
    """A resampler to mono, in which a sound that is in every channel keeps its level."""

    def __init__(self, channels: int, rate: int) -> None:
        from av import AudioResampler

        self.rate, self.mono = rate, channels == 1
        # Unasked, FFmpeg normalises the mix only for integer samples.
        self.resampler = AudioResampler(
            "flt", "mono" if self.mono else "stereo", rate, options={"rematrix_maxval": "1"}
        )
        self.product = self.energy = 0.0  # of left and right, over about the last second

    def __call__(self, frame: Any) -> Iterator[np.ndarray]:
        """The samples that are ready. None asks for the rest."""
        for piece in self.resampler.resample(frame):
            samples = piece.to_ndarray()[0]
            yield samples if self.mono else self._from_stereo(samples)

    def _from_stereo(self, samples: np.ndarray) -> np.ndarray:
        left, right = samples[::2], samples[1::2]
        kept = math.exp(-len(left) / self.rate)
        self.product = kept * self.product + float(left @ right)
        self.energy = kept * self.energy + float(samples @ samples) / 2
        return (left - right if self.product < _OPPOSITE_PHASE * self.energy else left + right) / 2
