"""Extractors that are a video-language model's own towers. It reads their tokens when it is the backbone."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoFeatureExtractor

from avdialog.config.settings import TOWER_SHAPED_BY, ExtractorSettings
from avdialog.extract.decode import Video
from avdialog.extract.encoders import ExtractedFeatures, Extractor
from avdialog.extract.pictures import Normaliser, as_squares
from avdialog.extract.sound import SHORTEST_SECONDS, in_windows
from avdialog.files.hub import from_pretrained
from avdialog.models.backbones.video import LANGUAGE_MODELS
from avdialog.models.build import families

if TYPE_CHECKING:
    from PIL.Image import Image

AUDIO_TOWER = "audio_tower"  # what the library calls that part


class _PartOfBackbone(Extractor):
    def load_part(self, method: str, hears: bool) -> None:
        """Load the audio tower, or all that reads pictures, of a family that has the method."""
        config = from_pretrained(AutoConfig.from_pretrained, self.settings.model)
        family: Any = families().get(config.model_type)
        self.family = family
        if not hasattr(self.family, method):
            raise self.wrong_model_error(config)
        # To save memory, the weights keep their stored precision until the other parts are dropped.
        model = self.load_weights(self.family.auto_class, config=self.family.part_of(config), dtype="auto").model
        for name, _ in list(model.named_children()):
            if name in LANGUAGE_MODELS or (name == AUDIO_TOWER) != hears:
                delattr(model, name)
        self.model = self.on_device(model)


class Tower(_PartOfBackbone):
    """The vision tower, on a few frames."""

    shaped_by = TOWER_SHAPED_BY
    dtype = torch.float16  # of its tokens. It has more digits than training in bfloat16 keeps.

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.load_part("encode_videos", hears=False)
        self.batch_size = max(1, settings.batch_size // settings.frames)  # an input is a whole video's frames
        self.normalise = Normaliser(settings.model)

    def frame_times(self, video: Video) -> np.ndarray:
        return video.frame_times(self.settings.frames, self.settings.fps)[None]

    def from_pictures(self, pictures: list["Image"]) -> np.ndarray:
        return as_squares(pictures, self.settings.size, self.normalise.resample)

    def encode(self, inputs: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each video's grid of tokens [moments, side, side, width], and any tokens that follow it."""
        encoded = []
        for _, alike in itertools.groupby(inputs, len):  # with `fps`, videos differ in their number of frames
            encoded += self.family.encode_videos(self.model, self.normalise(np.stack(list(alike)), self.device))
        outputs = []
        for grid, closing_tokens in encoded:
            side = math.ceil(grid.shape[1] / self.settings.pool)
            pooled_grid = F.adaptive_avg_pool2d(grid.float().movedim(-1, 1), side).movedim(1, -1)
            if closing_tokens is None:
                closing_tokens = grid[0, 0, :0]
            outputs.append((pooled_grid.to("cpu", self.dtype).numpy(), closing_tokens.to("cpu", self.dtype).numpy()))
        return outputs

    def finish(self, video: Video, outputs: list[tuple[np.ndarray, np.ndarray]]) -> ExtractedFeatures:
        ((grid, closing_tokens),) = outputs
        moments, side, _, width = grid.shape
        # A moment is one frame, or for Qwen's models two.
        moment_times = [group.mean() for group in np.array_split(self.frame_times(video)[0], moments)]
        times = np.pad(np.repeat(moment_times, side * side), (0, len(closing_tokens)), "edge")
        return ExtractedFeatures(np.concatenate([grid.reshape(-1, width), closing_tokens]), times)


class BaselineTower(Tower):
    """The same for a pretrained model, which should answer as in its library: roundings can turn a close choice."""

    dtype = torch.float32

    def from_pictures(self, pictures: list["Image"]) -> np.ndarray:
        resized = self.family.resize_as_processor(pictures, self.settings.size, self.normalise.processor)
        return super().from_pictures(pictures) if resized is None else resized


class AudioTower(_PartOfBackbone):
    """The audio tower, on the whole sound track. One that is longer than its processor's window comes in several."""

    more_files = ("processor_config.json",)

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.load_part("encode_audio", hears=True)
        self.processor: Any = from_pretrained(AutoFeatureExtractor.from_pretrained, settings.model)

    @property
    def sound_rate(self) -> int:
        return self.processor.sampling_rate

    def windows(self, video: Video, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return in_windows(pieces, self.processor.n_samples)

    def from_sound(self, video: Video, window: np.ndarray) -> Tensor:
        """The spectrogram [frames, bands]."""
        window = np.pad(window, (0, max(0, int(SHORTEST_SECONDS * self.sound_rate) - len(window))))
        # The processor pads to its whole window of minutes. A little silence gives the same frames.
        length = min(self.processor.n_samples, len(window) + self.processor.n_fft)
        length += -length % self.processor.hop_length
        made = self.processor(
            [window], sampling_rate=self.sound_rate, max_length=length, return_attention_mask=True, return_tensors="pt"
        )
        return made.input_features[0].T[made.attention_mask[0].bool()]

    def encode(self, inputs: list[Tensor]) -> list[np.ndarray]:
        spectrograms = pad_sequence(inputs, batch_first=True).mT.to(self.device)
        mask = pad_sequence([torch.ones(len(each), dtype=torch.long) for each in inputs], batch_first=True)
        tokens = self.family.encode_audio(self.model, spectrograms, mask.to(self.device))
        return [each.half().cpu().numpy() for each in tokens]

    def finish(self, video: Video, outputs: list[np.ndarray]) -> ExtractedFeatures:
        if not outputs:
            return ExtractedFeatures(np.empty((0, 0), np.float16), np.empty(0))
        tokens = np.concatenate(outputs)
        return ExtractedFeatures(tokens, (np.arange(len(tokens)) + 0.5) / self.model.config.position_id_per_seconds)
