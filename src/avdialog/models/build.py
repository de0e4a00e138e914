"""From settings to a model: pick the family, load the backbone, and add our tokens and parts."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from avdialog.config.settings import LoraSettings, Settings
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import Vocabulary
from avdialog.errors import UserError, import_extra, suggestion
from avdialog.files.hub import from_pretrained, load_weights
from avdialog.models.attention import IMPLEMENTATION
from avdialog.models.bart import BartModel
from avdialog.models.causal import CausalModel
from avdialog.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "bart": BartModel,
    "llama": CausalModel,
    "mistral": CausalModel,
    "qwen2": CausalModel,
    "qwen3": CausalModel,
}


class Blueprint:
    """All of a model but its weights: enough to lay out and check data before they are loaded."""

    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        """`folder` is a run's copy of the backbone's configuration and tokenizer."""
        self.settings = settings
        name = str(folder or settings.backbone.name)
        self.config: Any = from_pretrained(AutoConfig.from_pretrained, name)
        if self.config.model_type not in FAMILIES:
            raise UserError(f"{name} is a {self.config.model_type} model. Supported types: {', '.join(FAMILIES)}.")
        for key, value in settings.backbone.config.items():
            if not hasattr(self.config, key):
                raise UserError(f"backbone.config.{key} is unknown to {name}.{suggestion(key, self.config.to_dict())}")
            try:
                setattr(self.config, key, value)
            except Exception as error:  # the library validates with errors of its own
                raise UserError(
                    f"backbone.config.{key} = {value!r} is not valid: {' '.join(str(error).split())}"
                ) from error
        self.family = FAMILIES[self.config.model_type]
        self.positions = min(
            self.config.max_position_embeddings, getattr(self.config, "sliding_window", None) or 1 << 30
        )
        if settings.input.max_length > self.positions:
            raise UserError(
                f"input.max_length is {settings.input.max_length}, but {name} reads {self.positions} positions."
            )
        if getattr(self.config, "encoder_layerdrop", 0) and settings.mixer.kind != "none":
            raise UserError("The mixer needs every layer to run: set backbone.config.encoder_layerdrop=0.")
        self.vocabulary = Vocabulary.load(settings, folder)
        self.layout: Layout = self.family.layout_class(settings, self.vocabulary)

    def build(self, pretrained: bool | None = None) -> Model:
        """A new model, in float32. The same settings give the same new weights."""
        settings = self.settings
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            backbone = self._backbone(settings.backbone.pretrained if pretrained is None else pretrained)
            embeddings = backbone.get_input_embeddings().weight
            noise = 0.02 * torch.randn(len(self.vocabulary.added_ids), embeddings.shape[1])
            model = self.family(backbone, settings, self.layout)
            added = embeddings.detach()[self.vocabulary.added_ids] + noise
            if settings.backbone.lora.rank:
                _add_lora(backbone, settings.backbone.lora)
                model.added_embeddings = nn.Parameter(added)
            else:
                embeddings.data[self.vocabulary.added_ids] = added
        return model.eval()

    def _backbone(self, pretrained: bool) -> Any:
        auto, name = self.family.auto_class, self.settings.backbone.name
        options = {"dtype": torch.float32, "attn_implementation": IMPLEMENTATION}
        config = type(self.config).from_dict(self.config.to_dict())
        if pretrained:
            backbone = load_weights(auto, name, config=config, **options)
        else:
            backbone = auto.from_config(config, **options)
        known = min(backbone.get_input_embeddings().num_embeddings, *self.vocabulary.added_ids)
        if len(self.vocabulary) > backbone.get_input_embeddings().num_embeddings:
            backbone.resize_token_embeddings(len(self.vocabulary), mean_resizing=False)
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
