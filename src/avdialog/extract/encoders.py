"""What all extractors share: loading a pretrained model, and the steps from a video to its features."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AutoConfig

from avdialog.config.settings import ExtractorSettings
from avdialog.errors import UserError
from avdialog.extract.video import VideoFile
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.models.frozen import store_in
from avdialog.runtime.execution import choose_precision

if TYPE_CHECKING:
    from PIL.Image import Image


class ExtractedFeatures(NamedTuple):
    """What an extractor gives for one video."""

    rows: np.ndarray  # [rows, width]
    times: np.ndarray | None = None  # the second that each row stands for, if the rows have an order in time
    text: str | None = None  # a transcript


class Extractor(ABC):
    """A pretrained model that turns a video into a stream's features, or into a transcript.

    It works in three steps, so that the device need not wait. A worker thread makes a video's inputs, `encode` runs
    batches of them from any videos, and `finish` joins one video's outputs.
    """

    shaped_by: tuple[str, ...] = ()  # the settings beside `kind` and `model` that change its output

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.precision = choose_precision(settings.precision, device)
        self.batch_size = settings.batch_size  # in inputs

    def frame_times(self, video: VideoFile) -> np.ndarray | None:
        """The seconds [inputs, frames] whose pictures make each input, if it looks."""
        return None

    def from_pictures(self, pictures: list["Image"]) -> Any:
        """One input."""
        raise NotImplementedError

    @property
    def sound_rate(self) -> int | None:
        """The samples a second that it takes, if it listens."""
        return None

    def windows(self, video: VideoFile, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The sound, cut into the stretches that make each input."""
        raise NotImplementedError

    def from_sound(self, video: VideoFile, window: np.ndarray) -> Any:
        """One input, or None to leave the window out."""
        raise NotImplementedError

    @abstractmethod
    def encode(self, inputs: list[Any]) -> list[Any]:
        """An output for each input, on the CPU."""

    @abstractmethod
    def finish(self, video: VideoFile, outputs: list[Any]) -> ExtractedFeatures: ...

    def load_weights(self, model_class: Any, **options: Any) -> Any:
        """The pretrained model. For the meta device it is only downloaded."""
        if self.device.type == "meta":
            options["device_map"] = "meta"
        return load_weights(model_class, self.settings.model, **{"dtype": self.precision} | options)

    def on_device(self, model: Any) -> Any:
        store_in(model.requires_grad_(False), self.precision)
        return model.to(self.device).eval()

    def load_encoder(self, *input_names: str) -> Any:
        """The part of the model whose input is one of `input_names`, without a task's head."""
        name = self.settings.model
        config = from_pretrained(AutoConfig.from_pretrained, name)
        if type(config) not in MODEL_MAPPING:
            raise self.wrong_model_error(config)
        model_class: Any = MODEL_MAPPING[type(config)]

        options = {}
        if takes(model_class.__init__, "add_pooling_layer"):
            # Classifiers such as ViT's are saved without the pooler that their encoder would add.
            options["add_pooling_layer"] = False
        encoder = self.load_weights(model_class, **options)
        if config.is_encoder_decoder:
            encoder = encoder.get_encoder()
        if hasattr(encoder, "vision_model"):  # a model of images and text, such as SigLIP
            encoder = encoder.vision_model

        if encoder.main_input_name not in input_names:
            raise self.wrong_model_error(config)
        return self.on_device(encoder)

    def wrong_model_error(self, config: Any) -> UserError:
        return UserError(
            f"{self.settings.model} is a {config.model_type} model, "
            f"which an extractor of kind {self.settings.kind} cannot use."
        )


def takes(function: Any, parameter: str) -> bool:
    """Whether the function has a parameter of this name."""
    return parameter in inspect.signature(function).parameters


def pooled(output: Any) -> Tensor:
    """One vector for each input of a batch: the model's pooler output, or else the mean of its hidden states."""
    pooler_output = getattr(output, "pooler_output", None)
    if pooler_output is None:
        return output.last_hidden_state.float().mean(1)
    return pooler_output.float().flatten(1)


def on_host(tensor: Tensor) -> list[np.ndarray]:
    """A batch's entries in float32. They are copies, as a view would keep all the hidden states in memory."""
    return [entry.copy() for entry in tensor.float().cpu().numpy()]
