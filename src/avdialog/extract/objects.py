"""Objects: SAM's masks on the middle frame, each pooled to a row."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.encoders import Extractor, Found
from avdialog.extract.pictures import Normaliser
from avdialog.extract.video import VideoFile

MOST_OBJECTS = 36
LEAST_QUALITY = 0.88  # SAM's own estimate of a mask's IoU with the true one
LEAST_STABILITY = 0.9  # the IoU of a mask with itself at a stricter and at a looser threshold
MOST_OVERLAP = 0.7  # an IoU above which two masks are one object


class Objects(Extractor):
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
        embeddings = self.sam.get_image_embeddings(functional.pad(pixels, (0, side - width, 0, side - height))[None])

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
    weights = functional.adaptive_avg_pool2d(masks[:, None].float(), embeddings.shape[-1]).flatten(1)
    return weights / weights.sum(1, keepdim=True) @ embeddings.flatten(1).T
