"""From settings to a model: pick the family, load the backbone, and add our tokens and modules."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from avdialog.config.settings import LoraSettings, Settings
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import PLACEHOLDER, Vocabulary
from avdialog.errors import UserError, first_line, import_extra, suggestion
from avdialog.files.hub import from_pretrained, load_tokenizer, load_weights
from avdialog.models import backbones
from avdialog.models.attention import IMPLEMENTATION
from avdialog.models.backbones.video import VideoModel
from avdialog.models.mst_mixer import Model


@cache
def families() -> dict[str, type[Model]]:
    """The `Model` for each `model_type`, from the files of `backbones/`."""
    names = (f"{backbones.__name__}.{module.name}" for module in pkgutil.iter_modules(backbones.__path__))
    found = (each for name in names for each in vars(importlib.import_module(name)).values() if isinstance(each, type))
    return {model_type: each for each in found for model_type in vars(each).get("model_types", ())}


class Blueprint:
    """A model without its weights: its configuration, vocabulary and layout, enough to prepare and check data."""

    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        """Read the configuration and tokenizer. `folder` is a run's copy of them."""
        self.settings = settings
        name = str(folder or settings.backbone.name)
        self.config: Any = from_pretrained(AutoConfig.from_pretrained, name, trust_remote_code=False)
        if self.config.model_type not in families():
            raise UserError(f"{name} is a {self.config.model_type} model. Supported types: {', '.join(families())}.")
        for key, value in settings.backbone.config.items():
            if not hasattr(self.config, key):
                raise UserError(f"backbone.config.{key} is unknown to {name}.{suggestion(key, self.config.to_dict())}")
            try:
                setattr(self.config, key, value)
            except Exception as error:  # the library validates with errors of its own
                raise UserError(
                    f"backbone.config.{key} = {value!r} is not valid: {' '.join(str(error).split())}"
                ) from error
        self.family = families()[self.config.model_type]
        if settings.video_stream and not issubclass(self.family, VideoModel):
            raise UserError(f"The stream {settings.video_stream} is a video-language model's own, and {name} is none.")
        if getattr(self.config, "encoder_layerdrop", 0) and settings.mixer.kind != "none":
            raise UserError("The mixer needs every layer to run: set backbone.config.encoder_layerdrop=0.")
        self.vocabulary = Vocabulary.load(settings, folder)
        self.layout: Layout = self.family.layout_class(settings, self.vocabulary, self.config)
        if settings.input.max_length > (most := self.layout.positions):
            raise UserError(f"input.max_length is {settings.input.max_length}, but {name} reads {most} positions.")

    def save(self, folder: Path) -> None:
        """Write the backbone's configuration and the tokenizer."""
        self.config.save_pretrained(folder)
        try:
            self.vocabulary.tokenizer.save_pretrained(folder)
        except Exception as error:  # the library raises a plain one for a full disk
            raise OSError(first_line(error)) from error

    def build(self, pretrained: bool | None = None, dtype: str = "float32") -> Model:
        """A new model, whose backbone's weights are of `dtype`. The same settings give the same new weights."""
        settings = self.settings
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            pretrained = settings.backbone.pretrained if pretrained is None else pretrained
            # The backbone's own tokens keep their embeddings, even one that serves as a state token.
            known = len(load_tokenizer(settings.backbone.name)) if pretrained else self.vocabulary.id(PLACEHOLDER)
            backbone = self._backbone(pretrained, known, dtype)
            embeddings = backbone.get_input_embeddings().weight
            # Each added token starts at the mean embedding plus noise of its own.
            noise = torch.randn(len(self.vocabulary.added_ids), embeddings.shape[1])
            noise *= torch.tensor(self.vocabulary.added_ids)[:, None] >= known
            model = self.family(backbone, settings, self.layout)
            added = embeddings.detach()[self.vocabulary.added_ids] + model.token_noise() * noise
            if settings.backbone.lora.rank:
                _add_lora(backbone, settings.backbone.lora)
                model.added_embeddings = nn.Parameter(added)
            else:
                embeddings.data[self.vocabulary.added_ids] = added.to(embeddings.dtype)
        return model.eval()

    def _backbone(self, pretrained: bool, known: int, dtype: str) -> Any:
        auto, name = self.family.auto_class, self.settings.backbone.name
        options = {"dtype": getattr(torch, dtype), "attn_implementation": IMPLEMENTATION}
        config = type(self.config).from_dict(self.config.to_dict())
        if pretrained:
            backbone = load_weights(auto, name, config=config, **options)
        else:
            backbone = auto.from_config(config, **options)
        known = min(known, backbone.get_input_embeddings().num_embeddings)
        self.family.make_room(backbone, len(self.vocabulary))
        for table in (backbone.get_input_embeddings(), backbone.get_output_embeddings()):
            table.weight.data[known : len(self.vocabulary)] = table.weight.data[:known].mean(0)
        return backbone


def _add_lora(backbone: Any, settings: LoraSettings) -> None:
    peft = import_extra("peft", "lora", "LoRA")
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=list(settings.targets) if settings.targets else "all-linear",
    )
    try:
        peft.inject_adapter_in_model(config, backbone)
    except ValueError as error:
        raise UserError(f"backbone.lora.targets: {error}") from error
