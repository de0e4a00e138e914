"""What all extractors share: loading a pretrained model, and the steps from a video to its features."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import MODEL_MAPPING, AutoConfig

from avdialog.config.settings import ExtractorSettings
from avdialog.errors import UserError
from avdialog.extract.decode import Video
from avdialog.files.formats import content_id, fingerprint
from avdialog.files.hub import ADAPTER_CONFIG, from_pretrained, load_weights
from avdialog.files.text import read_json
from avdialog.models.frozen import store_in
from avdialog.runtime.execution import choose_precision

if TYPE_CHECKING:
    from PIL.Image import Image

# Of each list, the library reads the first that a model has.
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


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
    more_files: tuple[str, ...] = ()  # those of its model that do, beside weights, configuration and preprocessor

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.precision = choose_precision(settings.precision, device)
        self.batch_size = settings.batch_size  # in inputs

    def weights_id(self) -> str | None:
        return model_files_id(self.settings.model, self.more_files)

    def frame_times(self, video: Video) -> np.ndarray | None:
        """The seconds [inputs, frames] whose pictures make each input, if it looks."""
        return None

    def from_pictures(self, pictures: list["Image"]) -> Any:
        """One input."""
        raise NotImplementedError

    @property
    def sound_rate(self) -> int | None:
        """The samples a second that it takes, if it listens."""
        return None

    def windows(self, video: Video, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The sound, cut into the stretches that make each input."""
        raise NotImplementedError

    def needs_window(self, video: Video, number: int) -> bool:
        """Whether any of the rows that are to be made comes from the window of this number."""
        return True

    def from_sound(self, video: Video, window: np.ndarray) -> Any:
        """One input, or None to leave the window out."""
        raise NotImplementedError

    @abstractmethod
    def encode(self, inputs: list[Any]) -> list[Any]:
        """An output for each input, on the CPU."""

    @abstractmethod
    def finish(self, video: Video, outputs: list[Any]) -> ExtractedFeatures: ...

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


def model_files_id(model: str, more_files: Iterable[str] = ()) -> str | None:
    """The id of the files that shape what a model gives, wherever they lie. None if its weights are not at hand.

    Other files do not count, so a hub model keeps its id in a folder, and at a revision that changes only its card.
    """
    folder = _model_folder(model)
    weights = _first_matches(folder, WEIGHT_FILES) if folder else []
    if not (folder and weights):
        return None
    files = weights + _first_matches(folder, PROCESSOR_FILES)
    for pattern in ("config.json", "adapter_*", *more_files):
        files += folder.glob(pattern)
    ids: dict[str, str | None] = {path.name: content_id(path) for path in files}
    if ADAPTER_CONFIG in ids and "config.json" not in ids:  # an adapter alone names the model that it is put on
        ids["base"] = model_files_id(read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"], more_files)
    return fingerprint(ids, 16)


def _model_folder(model: str) -> Path | None:
    """The folder of this name, or that of a hub model in the cache."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    config = try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _first_matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files of the first pattern that has any."""
    for pattern in patterns:
        files = list(folder.glob(pattern))
        if files:
            return files
    return []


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
