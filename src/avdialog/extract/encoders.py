"""What all extractors share: loading a pretrained model, and running it in batches."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AutoConfig

from avdialog.config.settings import ExtractorSettings
from avdialog.errors import UserError
from avdialog.extract.video import VideoFile
from avdialog.files.hub import from_pretrained, load_weights

Item = TypeVar("Item")


class ExtractedFeatures(NamedTuple):
    """What an extractor gives for one video."""

    rows: np.ndarray  # [rows, width]
    times: np.ndarray | None = None  # the second that each row stands for, if the rows have an order in time
    text: str | None = None  # a transcript


class Extractor(ABC):
    """A pretrained model that turns a video into a stream's features, or into a transcript."""

    shaped_by: tuple[str, ...] = ()  # the settings beside `kind` and `model` that change its output

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device

    @abstractmethod
    def extract(self, video: VideoFile) -> ExtractedFeatures: ...

    def batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        remaining = iter(items)
        while True:
            batch = list(itertools.islice(remaining, self.settings.batch_size))
            if not batch:
                return
            yield batch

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
        encoder = load_weights(model_class, name, **options)
        if config.is_encoder_decoder:
            encoder = encoder.get_encoder()
        if hasattr(encoder, "vision_model"):  # a model of images and text, such as SigLIP
            encoder = encoder.vision_model

        if encoder.main_input_name not in input_names:
            raise self.wrong_model_error(config)
        return encoder.to(self.device).eval()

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
        return output.last_hidden_state.mean(1)
    return pooler_output.flatten(1)
