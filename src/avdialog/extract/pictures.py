"""Appearance and motion: an encoder on frames, on their differences, or on short clips."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import cached_file

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.encoders import Extractor, Found, pooled, takes
from avdialog.extract.video import VideoFile
from avdialog.files.hub import from_pretrained
from avdialog.files.text import read_json


class Frames(Extractor):
    """The frame in the middle of each row's stretch."""

    shaped_by: tuple[str, ...] = ("seconds", "size")
    reads_clips = False

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.encoder = self.load_encoder("pixel_values", "pixel_values_videos")
        config = self.encoder.config
        if any(hasattr(config, key) for key in ("num_frames", "frames_per_clip")) != self.reads_clips:
            raise self.unsuited(config)
        self.normalise = Normaliser(settings.model)
        wanted = ("interpolate_pos_encoding", "skip_predictor")  # any size of picture; V-JEPA's encoder alone
        self.options = {option: True for option in wanted if takes(self.encoder.forward, option)}

    def extract(self, video: VideoFile) -> Found:
        times = video.row_times(self.settings.seconds)
        rows = []
        for batch in self.batches(self.inputs(video, times)):
            output = self.encoder(self.normalise(np.stack(batch), self.device), **self.options)
            rows.append(self.pool(output).cpu().numpy().copy())  # a view would keep all the states in memory
        return Found(np.concatenate(rows), times)

    def pool(self, output: Any) -> Tensor:
        return pooled(output)

    def inputs(self, video: VideoFile, times: np.ndarray) -> Iterator[np.ndarray]:
        return (clip[0] for clip in self.clips(video, times, 1))

    def clips(self, video: VideoFile, times: np.ndarray, frames: int, span: float = 1) -> Iterator[np.ndarray]:
        """For each time, frames spread over the share `span` of its stretch: [frames, size, size, 3]."""
        offsets = ((np.arange(frames) + 0.5) / frames - 0.5) * span * video.seconds / len(times)
        pictures = video.pictures(time + offset for time in times for offset in offsets)
        square = self.settings.size, self.settings.size  # squeezed, not cropped, so that the sides are seen too
        for _ in times:
            yield np.stack([np.asarray(picture.resize(square)) for picture in itertools.islice(pictures, frames)])


class Differences(Frames):
    """The change over a quarter of each row's stretch, as a picture that is grey where nothing moves."""

    def inputs(self, video: VideoFile, times: np.ndarray) -> Iterator[np.ndarray]:
        return (127.5 + (after / 2 - before / 2) for before, after in self.clips(video, times, 2, span=0.5))

    def pool(self, output: Any) -> Tensor:
        """How the patches lean down and right. An encoder's summary is trained to be the same for a mirror image."""
        grid = output.last_hidden_state
        if grid.ndim == 3:  # tokens, with any that are not patches in front
            side = math.isqrt(grid.shape[1])
            grid = grid[:, -side * side :].mT.unflatten(2, (side, side))
        slope = torch.linspace(-3, 3, grid.shape[-1], device=grid.device)  # steep, as the two sides mostly cancel
        return torch.cat([(grid * slope[:, None]).mean((2, 3)), (grid * slope).mean((2, 3))], 1)


class Clips(Frames):
    shaped_by = ("seconds", "size", "frames")
    reads_clips = True

    def inputs(self, video: VideoFile, times: np.ndarray) -> Iterator[np.ndarray]:
        return self.clips(video, times, self.settings.frames)


class Normaliser:
    """From bytes [..., height, width, 3] to a model's input [..., 3, height, width].

    It reads the processor's file itself, as the library's video processors need torchvision.
    """

    def __init__(self, model: str) -> None:
        found = from_pretrained(_processor_settings, model)
        self.mean, self.spread = (torch.tensor(found.get(key) or 0.5) for key in ("image_mean", "image_std"))

    def __call__(self, pixels: np.ndarray, device: torch.device) -> Tensor:
        values = torch.tensor(pixels, device=device).float() / 255
        return ((values - self.mean.to(device)) / self.spread.to(device)).movedim(-1, -3)


def _processor_settings(model: str, **options: Any) -> dict[str, Any]:
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
        if path := cached_file(model, name, _raise_exceptions_for_missing_entries=False, **options):
            found = read_json(Path(path))
            return found.get("image_processor") or found.get("video_processor") or found
    raise OSError("it has no preprocessor_config.json")
