"""Extractors of pictures: an encoder on frames, on their differences or on short clips, a tower, and SAM's objects."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.encoders import ExtractedFeatures, Extractor, pooled, takes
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
        is_video_encoder = hasattr(config, "num_frames") or hasattr(config, "frames_per_clip")
        if is_video_encoder != self.reads_clips:
            raise self.wrong_model_error(config)
        self.normalise = Normaliser(settings.model)
        # The first lets an encoder read any size of picture. The second runs V-JEPA's encoder alone.
        wanted = ("interpolate_pos_encoding", "skip_predictor")
        self.options = {option: True for option in wanted if takes(self.encoder.forward, option)}

    def extract(self, video: VideoFile) -> ExtractedFeatures:
        times = video.row_times(self.settings.seconds)
        features = []
        for batch in self.batches(self.inputs(video, times)):
            pixels = self.normalise(np.stack(batch), self.device)
            vectors = self.pool(self.encoder(pixels, **self.options))
            features.append(vectors.cpu().numpy().copy())  # a view would keep all the hidden states in memory
        return ExtractedFeatures(np.concatenate(features), times)

    def pool(self, output: Any) -> Tensor:
        return pooled(output)

    def inputs(self, video: VideoFile, times: np.ndarray) -> Iterator[np.ndarray]:
        """What the encoder reads for each time."""
        for (frame,) in self.clips(video, times, frames=1):
            yield frame

    def clips(self, video: VideoFile, times: np.ndarray, frames: int, span: float = 1) -> Iterator[np.ndarray]:
        """For each time, frames spread over the share `span` of its stretch: [frames, size, size, 3]."""
        positions = (np.arange(frames) + 0.5) / frames - 0.5  # evenly spread between -1/2 and 1/2
        offsets = positions * span * video.seconds / len(times)
        frame_times = (times[:, None] + offsets).ravel()
        pictures = video.pictures(frame_times)
        square = (self.settings.size, self.settings.size)  # squeezed, not cropped, so that the sides are seen too
        for _ in times:
            clip = [np.asarray(picture.resize(square)) for picture in itertools.islice(pictures, frames)]
            yield np.stack(clip)


class Differences(Frames):
    """The change over a quarter of each row's stretch, as a picture that is grey where nothing moves."""

    def inputs(self, video: VideoFile, times: np.ndarray) -> Iterator[np.ndarray]:
        for before, after in self.clips(video, times, frames=2, span=0.5):
            yield 127.5 + (after / 2 - before / 2)

    def pool(self, output: Any) -> Tensor:
        """Two means of the patches, weighted by how far down and how far right each lies.

        The encoder's own pooling would lose where the change is, and so the direction of a movement.
        """
        grid = output.last_hidden_state  # a convolutional network gives [batch, width, side, side]
        if grid.ndim == 3:  # a transformer gives [batch, tokens, width], with the patches last
            side = math.isqrt(grid.shape[1])
            patches = grid[:, -side * side :]
            grid = patches.mT.unflatten(2, (side, side))
        slope = torch.linspace(-3, 3, grid.shape[-1], device=grid.device)  # steep, as the two sides mostly cancel
        vertical = (grid * slope[:, None]).mean((2, 3))
        horizontal = (grid * slope).mean((2, 3))
        return torch.cat([vertical, horizontal], 1)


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
        processor = from_pretrained(_processor_settings, model)
        self.resample = processor.get("resample")  # Pillow's filter
        self.mean = torch.tensor(processor.get("image_mean") or 0.5)
        self.std = torch.tensor(processor.get("image_std") or 0.5)

    def __call__(self, pixels: np.ndarray, device: torch.device) -> Tensor:
        values = torch.tensor(pixels, device=device).float() / 255
        normalised = (values - self.mean.to(device)) / self.std.to(device)
        return normalised.movedim(-1, -3)


def _processor_settings(model: str, **options: Any) -> dict[str, Any]:
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
        path = cached_file(model, name, _raise_exceptions_for_missing_entries=False, **options)
        if path:
            content = read_json(Path(path))
            return content.get("image_processor") or content.get("video_processor") or content
    raise OSError("it has no preprocessor_config.json")


class Tower(Extractor):
    """A video-language model's vision tower on a few frames. The model reads these tokens when it is the backbone."""

    shaped_by = ("frames", "size", "pool")

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        config = from_pretrained(AutoConfig.from_pretrained, settings.model)
        family = families().get(config.model_type)
        if family is None or not issubclass(family, VideoModel):
            raise self.wrong_model_error(config)
        self.encode_video = family.encode_video

        # To save memory, the weights keep their stored precision until the language model is dropped.
        self.model = load_weights(family.auto_class, settings.model, dtype="auto").model
        for name, _ in list(self.model.named_children()):
            if name in LANGUAGE_MODELS:
                delattr(self.model, name)
        self.model.to(device, torch.float32)
        self.normalise = Normaliser(settings.model)

    def extract(self, video: VideoFile) -> ExtractedFeatures:
        frame_times = video.even_times(self.settings.frames)
        square = (self.settings.size, self.settings.size)
        frames = []
        for picture in video.pictures(frame_times):
            frames.append(np.asarray(picture.resize(square, self.normalise.resample)))
        pixels = self.normalise(np.stack(frames), self.device)
        grid, closing_tokens = self.encode_video(self.model, pixels)  # [moments, side, side, width]

        side = math.ceil(grid.shape[1] / self.settings.pool)
        pooled_grid = F.adaptive_avg_pool2d(grid.movedim(-1, 1), side).movedim(1, -1)
        tokens = pooled_grid.flatten(0, 2)

        # A moment is one frame, or for Qwen's models two.
        moment_times = [group.mean() for group in np.array_split(frame_times, len(grid))]
        times = np.repeat(moment_times, side * side)
        if closing_tokens is not None:
            tokens = torch.cat([tokens, closing_tokens])
            times = np.pad(times, (0, len(closing_tokens)), "edge")
        # float16 has more digits than training in bfloat16 keeps.
        return ExtractedFeatures(tokens.half().cpu().numpy(), times)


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
            raise self.wrong_model_error(self.sam.config)
        self.side = self.sam.config.vision_config.image_size
        self.normalise = Normaliser(settings.model)

    def extract(self, video: VideoFile) -> ExtractedFeatures:
        # SAM reads a square: the picture is scaled to fit, and padded on the right or below.
        (picture,) = video.pictures([video.seconds / 2])
        width = max(1, round(picture.width * self.side / max(picture.size)))
        height = max(1, round(picture.height * self.side / max(picture.size)))
        pixels = self.normalise(np.asarray(picture.resize((width, height))), self.device)
        padded = F.pad(pixels, (0, self.side - width, 0, self.side - height))
        embeddings = self.sam.get_image_embeddings(padded[None])

        steps = (torch.arange(self.settings.points, device=self.device) + 0.5) / self.settings.points
        point_grid = torch.cartesian_prod(steps * width, steps * height)
        masks = []
        qualities = []
        for points in point_grid.split(self.settings.batch_size):
            good_masks, their_qualities = self._masks_at(points, embeddings, width, height)
            masks.append(good_masks)
            qualities.append(their_qualities)
        objects = distinct(torch.cat(masks), torch.cat(qualities))
        return ExtractedFeatures(pool(objects, embeddings[0]).cpu().numpy())

    def _masks_at(self, points: Tensor, embeddings: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
        """The good masks that SAM finds when it is prompted with each point, and their qualities."""
        output = self.sam(image_embeddings=embeddings, input_points=points[None, :, None], multimask_output=True)
        logits = output.pred_masks.flatten(0, 2)
        quality = output.iou_scores.flatten()

        # The padding is no part of any object.
        scale = logits.shape[-1] / self.side
        logits[:, max(1, round(height * scale)) :] = -torch.inf
        logits[:, :, max(1, round(width * scale)) :] = -torch.inf

        masks = logits > 0
        stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
        has_area = masks.flatten(1).any(1)
        good = (quality >= LEAST_QUALITY) & (stability >= LEAST_STABILITY) & has_area
        return masks[good], quality[good]


def distinct(masks: Tensor, qualities: Tensor) -> Tensor:
    """Non-maximum suppression: the best masks [n, height, width], without any that repeats a better one."""
    masks = masks[qualities.argsort(descending=True, stable=True)]
    flat = masks.flatten(1).float()
    intersections = flat @ flat.T
    areas = flat.sum(1)
    iou = (intersections / (areas[:, None] + areas - intersections)).cpu()
    kept: list[int] = []
    for index in range(len(masks)):
        if not (iou[index, kept] > MOST_OVERLAP).any():
            kept.append(index)
    return masks[kept[:MOST_OBJECTS]]


def pool(masks: Tensor, embeddings: Tensor) -> Tensor:
    """The mean of the embeddings [width, side, side] under each mask."""
    coverage = F.adaptive_avg_pool2d(masks[:, None].float(), embeddings.shape[-1]).flatten(1)
    weights = coverage / coverage.sum(1, keepdim=True)
    return weights @ embeddings.flatten(1).T
