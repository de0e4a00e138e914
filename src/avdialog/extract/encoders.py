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


class Found(NamedTuple):
    """What an extractor gives for one video."""

    rows: np.ndarray
    times: np.ndarray | None = None
    text: str | None = None


class Extractor(ABC):
    """A pretrained model that turns a video into a stream's rows, or into a transcript."""

    shaped_by: tuple[str, ...] = ()  # the settings beside `kind` and `model` that change what it gives

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device

    @abstractmethod
    def extract(self, video: VideoFile) -> Found: ...

    def batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, self.settings.batch_size)):
            yield batch

    def load_encoder(self, *inputs: str) -> Any:
        """The part of the model that reads one of `inputs`, without a task's head."""
        name = self.settings.model
        config = from_pretrained(AutoConfig.from_pretrained, name)
        if type(config) not in MODEL_MAPPING:
            raise self.unsuited(config)
        model_class: Any = MODEL_MAPPING[type(config)]
        # Classifiers such as ViT's are saved without the pooler that their encoder would add.
        unpooled = {"add_pooling_layer": False} if takes(model_class.__init__, "add_pooling_layer") else {}
        model = load_weights(model_class, name, **unpooled)
        whole = model.get_encoder() if config.is_encoder_decoder else model
        encoder = getattr(whole, "vision_model", whole)  # of a model of images and text
        if encoder.main_input_name not in inputs:
            raise self.unsuited(config)
        return encoder.to(self.device).eval()

    def unsuited(self, config: Any) -> UserError:
        kind, name = self.settings.kind, self.settings.model
        return UserError(f"{name} is a {config.model_type} model, which an extractor of kind {kind} cannot use.")


def takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def pooled(output: Any) -> Tensor:
    """One row for each input: the model's own summary, or else the mean of its states."""
    summary = getattr(output, "pooler_output", None)
    return output.last_hidden_state.mean(1) if summary is None else summary.flatten(1)
