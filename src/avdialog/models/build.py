"""From settings to a model: pick the family, load the backbone, and add our tokens and modules."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from avdialog.config.settings import LoraSettings, Settings
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import PLACEHOLDER, Vocabulary
from avdialog.errors import UserError, first_line, import_extra, suggestion
from avdialog.files.hub import from_pretrained, load_tokenizer, load_weights
from avdialog.models import backbones
from avdialog.models.attention import IMPLEMENTATION
from avdialog.models.backbones.video import VideoModel
from avdialog.models.checksum import checksum
from avdialog.models.mst_mixer import Model


@cache
def families() -> dict[str, type[Model]]:
    """The `Model` for each `model_type`, from the files of `backbones/`."""
    found: dict[str, type[Model]] = {}
    for file in pkgutil.iter_modules(backbones.__path__):
        module = importlib.import_module(f"{backbones.__name__}.{file.name}")
        for family in vars(module).values():
            if isinstance(family, type) and issubclass(family, Model):
                found |= dict.fromkeys(vars(family).get("model_types", ()), family)  # its own, and none inherited
    return found


class ModelSpec:
    """A model without its weights: its configuration, vocabulary and layout, enough to prepare and check data."""

    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        """Read the configuration and tokenizer. `folder` is a run's copy of them."""
        self.settings = settings
        name = str(folder or settings.backbone.name)
        self.config = _load_config(name, settings.backbone.config)
        self.family = families()[self.config.model_type]
        if settings.video_stream and not issubclass(self.family, VideoModel):
            raise UserError(f"The stream {settings.video_stream} is a video-language model's own, and {name} is none.")
        if getattr(self.config, "encoder_layerdrop", 0) and settings.mixer.kind != "none":
            raise UserError("The mixer needs every layer to run: set backbone.config.encoder_layerdrop=0.")
        self.vocabulary = Vocabulary.load(settings, folder)
        self.layout: Layout = self.family.layout_class(settings, self.vocabulary, self.config)
        if settings.input.max_length > self.layout.positions:
            raise UserError(
                f"input.max_length is {settings.input.max_length}, but {name} reads {self.layout.positions} positions."
            )

    def save(self, folder: Path) -> None:
        """Write the backbone's configuration and the tokenizer."""
        self.config.save_pretrained(folder)
        try:
            self.vocabulary.tokenizer.save_pretrained(folder)
        except Exception as error:  # the library raises a plain one for a full disk
            raise OSError(first_line(error)) from error

    def build(self, pretrained: bool | None = None, dtype: str = "float32", revision: str | None = None) -> Model:
        """A new model, whose backbone's weights are of `dtype`. The same settings give the same new weights."""
        settings = self.settings
        pretrained = settings.backbone.pretrained if pretrained is None else pretrained
        uses_lora = settings.backbone.lora.rank > 0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            backbone = self._backbone(pretrained, dtype, revision)
            as_downloaded = checksum(backbone.parameters()) if pretrained else None
            # The backbone's own tokens keep their embeddings, even one that serves as a state token.
            known = len(load_tokenizer(settings.backbone.name)) if pretrained else self.vocabulary.id(PLACEHOLDER)
            self._add_tokens(backbone, known)
            embeddings = backbone.get_input_embeddings().weight
            noise = self._token_noise(known, embeddings.shape[1])
            model = self.family(backbone, settings, self.layout)
            # Each added token starts at the mean embedding plus noise of its own.
            added = embeddings.detach()[self.vocabulary.added_ids] + model.token_noise() * noise
            if uses_lora:
                _add_lora(backbone, settings.backbone.lora)
                model.added_embeddings = nn.Parameter(added)
            else:
                embeddings.data[self.vocabulary.added_ids] = added.to(embeddings.dtype)
        model.backbone_checksum = as_downloaded
        if pretrained and uses_lora:
            weights = backbone.named_parameters("backbone")
            model.pretrained_weights = {name for name, weight in weights if not weight.requires_grad}
        return model.eval()

    def _backbone(self, pretrained: bool, dtype: str, revision: str | None) -> Any:
        auto_class = self.family.auto_class
        options = {"dtype": getattr(torch, dtype), "attn_implementation": IMPLEMENTATION}
        config = type(self.config).from_dict(self.config.to_dict())  # a copy, as the library changes it
        if pretrained:
            return load_weights(auto_class, self.settings.backbone.name, config=config, revision=revision, **options)
        return auto_class.from_config(config, **options)

    def _add_tokens(self, backbone: Any, known: int) -> None:
        """Give the tokens from `known` on the mean of the others' embeddings."""
        known = min(known, backbone.get_input_embeddings().num_embeddings)
        self.family.make_room(backbone, len(self.vocabulary))
        for table in (backbone.get_input_embeddings(), backbone.get_output_embeddings()):
            table.weight.data[known : len(self.vocabulary)] = table.weight.data[:known].mean(0)

    def _token_noise(self, known: int, width: int) -> Tensor:
        """A row of noise for each added token, which is 0 for one that the backbone has already."""
        noise = torch.randn(len(self.vocabulary.added_ids), width)
        is_new = torch.tensor(self.vocabulary.added_ids) >= known
        return noise * is_new[:, None]


Blueprint = ModelSpec  # its name in 0.1.0 and 0.2.0, where `Run.load` takes one


def _load_config(name: str, changes: dict[str, Any]) -> Any:
    config = from_pretrained(AutoConfig.from_pretrained, name, trust_remote_code=False)
    if config.model_type not in families():
        raise UserError(f"{name} is a {config.model_type} model. Supported types: {', '.join(families())}.")
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UserError(f"backbone.config.{key} is unknown to {name}.{suggestion(key, config.to_dict())}")
        try:
            setattr(config, key, value)
        except Exception as error:  # the library validates with errors of its own
            cause = " ".join(str(error).split())
            raise UserError(f"backbone.config.{key} = {value!r} is not valid: {cause}") from error
    return config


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
