"""Extractors of pictures: an encoder on frames, on their differences or on short clips, a tower, and SAM's objects."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.encoders import Extractor, Found, pooled, takes
from avdialog.extract.video import VideoFile
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.files.text import read_json
from avdialog.models.backbones.video import LANGUAGE_MODELS, VideoModel
from avdialog.models.build import families


class Frames(Extractor):
    """An image encoder on the frame in the middle of each row's stretch of time."""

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
        """The patches' means, weighted by how far down and right each lies. An encoder's summary ignores that."""
        grid = output.last_hidden_state
        if grid.ndim == 3:  # tokens, with any that are not patches in front
            side = math.isqrt(grid.shape[1])
            grid = grid[:, -side * side :].mT.unflatten(2, (side, side))
        slope = torch.linspace(-3, 3, grid.shape[-1], device=grid.device)  # steep, as the two sides mostly cancel
        return torch.cat([(grid * slope[:, None]).mean((2, 3)), (grid * slope).mean((2, 3))], 1)


class Clips(Frames):
    """A video encoder on a few frames of each row's stretch."""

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
        self.resample = found.get("resample")  # Pillow's filter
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


class Tower(Extractor):
    """A video-language model's own tokens for a few frames, which it reads when it is the backbone."""

    shaped_by = ("frames", "size", "pool")

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        config = from_pretrained(AutoConfig.from_pretrained, settings.model)
        family = families().get(config.model_type)
        if not (family and issubclass(family, VideoModel)):
            raise self.unsuited(config)
        self.model = load_weights(family.auto_class, settings.model, dtype="auto").model  # as stored, to save memory
        for name in LANGUAGE_MODELS & dict(self.model.named_children()).keys():
            delattr(self.model, name)
        self.watch = partial(family.watch, self.model.to(device, torch.float32))
        self.normalise = Normaliser(settings.model)

    def extract(self, video: VideoFile) -> Found:
        times, square = video.even_times(self.settings.frames), (self.settings.size, self.settings.size)
        frames = [np.asarray(picture.resize(square, self.normalise.resample)) for picture in video.pictures(times)]
        grid, closing = self.watch(self.normalise(np.stack(frames), self.device))
        side = math.ceil(grid.shape[1] / self.settings.pool)
        rows = F.adaptive_avg_pool2d(grid.movedim(-1, 1), side).movedim(1, -1).flatten(0, 2)
        times = np.repeat([group.mean() for group in np.array_split(times, len(grid))], side * side)
        if closing is not None:
            rows, times = torch.cat([rows, closing]), np.pad(times, (0, len(closing)), "edge")
        return Found(rows.half().cpu().numpy(), times)  # more digits than training in bfloat16 keeps


MOST_OBJECTS = 36
LEAST_QUALITY = 0.88  # SAM's own estimate of a mask's IoU with the true one
LEAST_STABILITY = 0.9  # the IoU of a mask with itself at a stricter and at a looser threshold
MOST_OVERLAP = 0.7  # an IoU above which two masks are one object


class Objects(Extractor):
    """SAM's masks on the middle frame, each pooled to a row."""

    shaped_by = ("points",)

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.sam = self.load_encoder("pixel_values")
        if self.sam.config.model_type != "sam":
            raise self.unsuited(self.sam.config)
        self.normalise = Normaliser(settings.model)

    def extract(self, video: VideoFile) -> Found:
        (picture,) = video.pictures([video.seconds / 2])
        side = self.sam.config.vision_config.image_size
        width, height = (max(1, round(length * side / max(picture.size))) for length in picture.size)
        pixels = self.normalise(np.asarray(picture.resize((width, height))), self.device)
        embeddings = self.sam.get_image_embeddings(F.pad(pixels, (0, side - width, 0, side - height))[None])

        steps = (torch.arange(self.settings.points, device=self.device) + 0.5) / self.settings.points
        masks, qualities = [], []
        for points in torch.cartesian_prod(steps * width, steps * height).split(self.settings.batch_size):
            output = self.sam(image_embeddings=embeddings, input_points=points[None, :, None], multimask_output=True)
            logits, quality = output.pred_masks.flatten(0, 2), output.iou_scores.flatten()
            scale = logits.shape[-1] / side
            logits[:, max(1, round(height * scale)) :] = logits[:, :, max(1, round(width * scale)) :] = -torch.inf
            stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
            good = (quality >= LEAST_QUALITY) & (stability >= LEAST_STABILITY) & (logits > 0).flatten(1).any(1)
            masks.append(logits[good] > 0)
            qualities.append(quality[good])
        return Found(pool(distinct(torch.cat(masks), torch.cat(qualities)), embeddings[0]).cpu().numpy())


def distinct(masks: Tensor, qualities: Tensor) -> Tensor:
    """The best masks [n, height, width], leaving out each that repeats a better one."""
    masks = masks[qualities.argsort(descending=True, stable=True)]
    flat = masks.flatten(1).float()
    shared, areas = flat @ flat.T, flat.sum(1)
    overlap = (shared / (areas[:, None] + areas - shared)).cpu()
    kept: list[int] = []
    for index in range(len(masks)):
        if not (overlap[index, kept] > MOST_OVERLAP).any():
            kept.append(index)
    return masks[kept[:MOST_OBJECTS]]


def pool(masks: Tensor, embeddings: Tensor) -> Tensor:
    """The mean of the embeddings [width, side, side] under each mask."""
    weights = F.adaptive_avg_pool2d(masks[:, None].float(), embeddings.shape[-1]).flatten(1)
    return weights / weights.sum(1, keepdim=True) @ embeddings.flatten(1).T
