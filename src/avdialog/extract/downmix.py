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

        self.rate = rate
        self.is_mono = channels == 1
        layout = "mono" if self.is_mono else "stereo"
        # By default, FFmpeg normalises the mix only for integer samples.
        self.resampler = AudioResampler("flt", layout, rate, options={"rematrix_maxval": "1"})
        # Running sums over about the last second. Their ratio is the correlation of left and right.
        self.product = 0.0
        self.energy = 0.0

    def __call__(self, frame: Any) -> Iterator[np.ndarray]:
        """The samples that are ready after this frame. A frame of None flushes the resampler."""
        for piece in self.resampler.resample(frame):
            samples = piece.to_ndarray()[0]
            if self.is_mono:
                yield samples
            else:
                yield self._from_stereo(samples)

    def _from_stereo(self, interleaved: np.ndarray) -> np.ndarray:
        left = interleaved[::2]
        right = interleaved[1::2]
        decay = math.exp(-len(left) / self.rate)
        self.product = decay * self.product + float(left @ right)
        self.energy = decay * self.energy + float(interleaved @ interleaved) / 2
        if self.product < _OPPOSITE_PHASE * self.energy:
            return (left - right) / 2
        return (left + right) / 2
