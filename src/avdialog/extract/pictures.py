"""Extractors of pictures: an encoder on frames, on their differences or on short clips, and SAM's objects."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import cached_file

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.decode import Video
from avdialog.extract.encoders import PROCESSOR_FILES, ExtractedFeatures, Extractor, on_host, pooled, takes
from avdialog.files.hub import from_pretrained
from avdialog.files.text import read_own_json
from avdialog.runtime.execution import without_autocast

if TYPE_CHECKING:
    from PIL.Image import Image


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

    def frame_times(self, video: Video) -> np.ndarray:
        return self.spread_frames(video, frames=1)

    def spread_frames(self, video: Video, frames: int, span: float = 1) -> np.ndarray:
        """For each row, the times of frames that are spread over the share `span` of its stretch."""
        times = video.row_times(self.settings.seconds)
        positions = (np.arange(frames) + 0.5) / frames - 0.5  # evenly spread between -1/2 and 1/2
        return times[:, None] + positions * span * video.seconds / video.row_count(self.settings.seconds)

    def from_pictures(self, pictures: list["Image"]) -> np.ndarray:
        return as_squares(pictures, self.settings.size)

    def encode(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        clips = torch.from_numpy(np.stack(inputs)).to(self.device)
        pixels = self.normalise(self.shown(clips), self.device)
        return on_host(self.pool(self.encoder(pixels, **self.options)))

    def finish(self, video: Video, outputs: list[np.ndarray]) -> ExtractedFeatures:
        return ExtractedFeatures(np.stack(outputs), video.row_times(self.settings.seconds))

    def shown(self, clips: Tensor) -> Tensor:
        """What the encoder is shown of each row's frames [rows, frames, size, size, 3]."""
        return clips[:, 0]

    def pool(self, output: Any) -> Tensor:
        return pooled(output)


def as_squares(pictures: list["Image"], size: int, resample: int | None = None) -> np.ndarray:
    """The pictures as bytes [frames, size, size, 3]: squeezed, not cropped, so that the sides are seen too."""
    return np.stack([np.asarray(picture.resize((size, size), resample)) for picture in pictures])


class Differences(Frames):
    """The change over a quarter of each row's stretch, as a picture that is grey where nothing moves."""

    def frame_times(self, video: Video) -> np.ndarray:
        return self.spread_frames(video, frames=2, span=0.5)

    def shown(self, clips: Tensor) -> Tensor:
        before, after = clips.unbind(1)
        return 127.5 + (after / 2 - before / 2)

    def pool(self, output: Any) -> Tensor:
        """Two means of the patches, weighted by how far down and how far right each lies.

        The encoder's own pooling would lose where the change is, and so the direction of a movement.
        """
        grid = output.last_hidden_state.float()  # a convolutional network gives [batch, width, side, side]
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

    def frame_times(self, video: Video) -> np.ndarray:
        return self.spread_frames(video, self.settings.frames)

    def shown(self, clips: Tensor) -> Tensor:
        return clips


class Normaliser:
    """From bytes [..., height, width, 3] to a model's input [..., 3, height, width].

    It reads the processor's file itself, as the library's video processors need torchvision.
    """

    def __init__(self, model: str) -> None:
        processor = from_pretrained(_processor_settings, model)
        self.processor = processor
        self.resample = processor.get("resample")  # Pillow's filter
        self.mean = torch.tensor(processor.get("image_mean") or 0.5).view(-1, 1, 1)
        self.std = torch.tensor(processor.get("image_std") or 0.5).view(-1, 1, 1)

    def __call__(self, pixels: np.ndarray | Tensor, device: torch.device) -> Tensor:
        values = torch.as_tensor(pixels, device=device).movedim(-1, -3).contiguous() / 255
        return values.sub_(self.mean.to(device)).div_(self.std.to(device))


def _processor_settings(model: str, **options: Any) -> dict[str, Any]:
    for name in PROCESSOR_FILES:
        path = cached_file(model, name, _raise_exceptions_for_missing_entries=False, **options)
        if path:
            content = read_own_json(Path(path))
            return content.get("image_processor") or content.get("video_processor") or content
    raise OSError("it has no preprocessor_config.json")


MOST_OBJECTS = 36
LEAST_QUALITY = 0.88  # SAM's own estimate of a mask's IoU with the true one
LEAST_STABILITY = 0.9  # the IoU of a mask with itself at a stricter and at a looser threshold
MOST_OVERLAP = 0.7  # an IoU above which two masks are one object


class Objects(Extractor):
    """SAM's masks on the middle frame, or for a question that is asked now on the last. Each is pooled to a row."""

    shaped_by = ("points",)

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.sam = self.load_encoder("pixel_values")
        if self.sam.config.model_type != "sam":
            raise self.wrong_model_error(self.sam.config)
        self.batch_size = 1  # one picture fills a device, and the setting counts points
        self.side = self.sam.config.vision_config.image_size
        self.normalise = Normaliser(settings.model)

    def frame_times(self, video: Video) -> np.ndarray:
        return video.frame_times(1)[None]

    def from_pictures(self, pictures: list["Image"]) -> np.ndarray:
        # SAM reads a square: the picture is scaled to fit, and padded on the right or below.
        (picture,) = pictures
        width = max(1, round(picture.width * self.side / max(picture.size)))
        height = max(1, round(picture.height * self.side / max(picture.size)))
        return np.array(picture.resize((width, height)))

    def encode(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [self._objects(picture) for picture in inputs]

    def finish(self, video: Video, outputs: list[np.ndarray]) -> ExtractedFeatures:
        (objects,) = outputs
        return ExtractedFeatures(objects[video.kept_rows(len(objects))])

    def _objects(self, picture: np.ndarray) -> np.ndarray:
        height, width, _ = picture.shape
        pixels = self.normalise(picture, self.device)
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
        with without_autocast(self.device):  # areas are counts, beyond half precision's digits
            objects = distinct(torch.cat(masks), torch.cat(qualities))
            return pool(objects, embeddings[0].float()).cpu().numpy()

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
