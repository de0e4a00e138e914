"""From settings to a model: pick the family, load the backbone, and add our tokens and modules."""

import copy
import importlib
import inspect
import pkgutil
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import LoraSettings, Settings
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import PLACEHOLDER, Vocabulary
from avdialog.errors import UserError, first_line, import_extra, suggestion
from avdialog.files.formats import fingerprint
from avdialog.files.hub import from_pretrained, load_tokenizer, load_weights
from avdialog.models import backbones
from avdialog.models.backbones.library import LibraryModel
from avdialog.models.backbones.own import DialogModel, OwnBackbone, OwnModel
from avdialog.models.backbones.video import TowerModel
from avdialog.models.frozen import quantize, read_without_a_call, store_in, widen
from avdialog.models.mst_mixer import Model
from avdialog.runtime.devices import best_device
from avdialog.runtime.execution import HALF_TYPES, choose_precision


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

    def __init__(
        self, settings: Settings, folder: Path | None = None, auto_dtype: str | None = None, is_baseline: bool = False
    ) -> None:
        """Read the configuration and tokenizer. `folder` is a run's copy of them.

        `auto_dtype` is what `backbone.dtype = auto` stands for, if not for the precision of a new run.
        """
        if settings.decode.thinking and not is_baseline:
            raise UserError("decode.thinking is for --pretrained. A run keeps the prompt that it is trained with.")
        self.settings = settings
        self.dtype = backbone_dtype(settings, auto_dtype)
        name = str(folder or settings.backbone.name)
        self.family: type[Model]
        self._make_own: Any = None  # the constructor of a model that is wholly the user's
        named = _named_class(settings)
        if named and issubclass(named, DialogModel):
            self.family = OwnModel
            self.vocabulary = Vocabulary.load(settings, folder)
            self._make_own = _with_options(named, settings, positional=0, tokens=len(self.vocabulary))
            with torch.random.fork_rng(devices=[]):  # only an instance tells its width
                self.config = OwnBackbone(self._make_own()).config
        else:
            config = from_pretrained(AutoConfig.from_pretrained, name, trust_remote_code=False)
            self.family = named or _family_of(config, settings)
            self.config = _changed(self.family.part_of(config), settings.backbone.config, name)
            self.vocabulary = Vocabulary.load(settings, folder)
        if not is_baseline:
            self.family.check(settings)
        if settings.video_stream and not issubclass(self.family, TowerModel):
            raise UserError(f"The stream {settings.video_stream} needs a video-language model, and {name} is none.")
        if settings.audio_stream and not hasattr(self.family, "encode_audio"):
            raise UserError(f"The stream {settings.audio_stream} needs a backbone that hears, and {name} does not.")
        if getattr(self.config, "encoder_layerdrop", 0) and settings.mixer.kind != "none":
            raise UserError("The mixer needs every layer to run: set backbone.config.encoder_layerdrop=0.")
        self.layout: Layout = self.family.layout_class(settings, self.vocabulary, self.config)
        if self.layout.max_length > self.layout.positions:
            raise UserError(
                f"input.max_length is {settings.input.max_length}, but {name} reads {self.layout.positions} positions."
            )

    def unquantised(self) -> "ModelSpec":
        """The same model with its linear layers whole, whose weights and arithmetic can be counted."""
        spec = copy.copy(self)
        backbone = self.settings.backbone.model_copy(update={"quantize": None})
        spec.settings = self.settings.model_copy(update={"backbone": backbone})
        return spec

    def save(self, folder: Path) -> None:
        """Write the backbone's configuration and the tokenizer."""
        self.config.save_pretrained(folder)
        try:
            self.vocabulary.tokenizer.save_pretrained(folder)
        except Exception as error:  # the library raises a plain one for a full disk
            raise OSError(first_line(error)) from error

    def build(self, pretrained: bool | None = None, revision: str | None = None) -> Model:
        """A new model, on the CPU. The same settings give the same new weights."""
        settings = self.settings
        if self._make_own:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.manual_seed(settings.seed)
                return OwnModel(OwnBackbone(self._make_own()), settings, self.layout).eval()
        pretrained = settings.backbone.pretrained if pretrained is None else pretrained
        uses_lora = settings.backbone.lora.rank > 0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            backbone = self._backbone(pretrained, self.dtype, revision)
            as_downloaded = checksum(backbone.parameters()) if pretrained else None
            # The backbone's own tokens keep their embeddings, even one that serves as a state token.
            known = len(load_tokenizer(settings.backbone.name)) if pretrained else self.vocabulary.id(PLACEHOLDER)
            self._add_tokens(backbone, known)
            table = backbone.get_input_embeddings()
            embeddings = table.weight
            noise = self._token_noise(known, embeddings.shape[1])
            with torch.device("cpu"):  # even beside a backbone on the meta device, as a user's part may need values
                model = _with_options(self.family, settings, positional=3)(backbone, settings, self.layout)
            # Each added token starts at the mean embedding plus noise of its own.
            added = embeddings.detach()[self.vocabulary.added_ids] + model.token_noise() * noise
            store_in(backbone, self.dtype)
            if uses_lora:
                _add_lora(backbone, settings.backbone.lora)
                model.added_embeddings = nn.Parameter(added * getattr(table, "embed_scale", 1))  # as Gemma's table does
            else:
                embeddings.data[self.vocabulary.added_ids] = added.to(embeddings.dtype)
        if settings.backbone.quantize:
            quantize(backbone, backbone.get_output_embeddings(), best_device(settings.cpu))
        model.backbone_checksum = as_downloaded
        if pretrained and uses_lora:
            weights = backbone.named_parameters("backbone")
            model.pretrained_weights = {name for name, weight in weights if not weight.requires_grad}
        return model.eval()

    def backbone_checksum(self, dtype: str, revision: str | None = None) -> str:
        """The checksum of the pretrained weights, as a model that has them in this type would record it."""
        return checksum(self._backbone(True, dtype, revision).parameters())

    def download(self) -> None:
        """Fetch the pretrained weights into the cache, without reading them."""
        load_tokenizer(self.settings.backbone.name)
        if not self._make_own:
            self._backbone(True, self.dtype, None, device_map="meta")

    def _backbone(self, pretrained: bool, dtype: str, revision: str | None, **options: Any) -> Any:
        auto_class = self.family.auto_class
        options |= {"dtype": getattr(torch, dtype), "attn_implementation": self.family.attention_name}
        config = type(self.config).from_dict(self.config.to_dict())  # a copy, as the library changes it
        if pretrained:
            return load_weights(auto_class, self.settings.backbone.name, config=config, revision=revision, **options)
        return auto_class.from_config(config, **options)

    def _add_tokens(self, backbone: Any, known: int) -> None:
        """Give the tokens from `known` on the mean of the others' embeddings."""
        known = min(known, backbone.get_input_embeddings().num_embeddings)
        self.family.make_room(backbone, len(self.vocabulary))
        for weight in token_weights(backbone):
            weight.data[known : len(self.vocabulary)] = weight.data[:known].mean(0)

    def _token_noise(self, known: int, width: int) -> Tensor:
        """A row of noise for each added token, which is 0 for one that the backbone has already."""
        noise = torch.randn(len(self.vocabulary.added_ids), width)
        is_new = torch.tensor(self.vocabulary.added_ids) >= known
        return noise * is_new[:, None]


def backbone_dtype(settings: Settings, auto: str | None = None) -> str:
    """The type that the backbone's matrices are loaded and kept in."""
    backbone = settings.backbone
    if backbone.dtype != "auto":
        return backbone.dtype
    if auto is None and backbone.lora.rank:
        auto = choose_precision(settings.train.precision, best_device(settings.cpu))
    if auto in HALF_TYPES:
        return auto
    return "bfloat16" if backbone.quantize else "float32"  # who quantises has no room for float32


def token_weights(backbone: Any) -> list[Tensor]:
    """The weights that have a row for each token. Gemma 4 has a table for its layers too, and Phi a bias."""
    output = backbone.get_output_embeddings()
    per_layer = [table for name, table in backbone.named_modules() if name.endswith("embed_tokens_per_layer")]
    tables = [backbone.get_input_embeddings(), output, *per_layer]
    weights = [getattr(table, name, None) for table in tables for name in ("weight", "bias")]
    return [weight for weight in weights if weight is not None]


def _named_class(settings: Settings) -> Any:
    """The class that `backbone.family` names, if it is set."""
    path = settings.backbone.family
    if not path:
        return None
    found = plugin("backbone.family", path)
    if not (isinstance(found, type) and issubclass(found, Model | DialogModel)) or inspect.isabstract(found):
        raise UserError(
            f"backbone.family = {path!r} must name a subclass of avdialog.DialogModel, LibraryModel or CausalModel."
        )
    return found


def _with_options(family: type, settings: Settings, positional: int, **offered: Any) -> Any:
    return with_options("backbone.family", family, settings.backbone.family_options, positional, **offered)


def _family_of(config: Any, settings: Settings) -> type[Model]:
    """The family that is written for this type of model, or else the one for any decoder-only model."""
    reads_both_ways = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_decoder_only = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not (config.is_encoder_decoder or reads_both_ways)
    family = families().get(config.model_type)
    # With no stream of its own tower, a model such as Gemma 4 serves as a language model.
    if family and not (is_decoder_only and issubclass(family, TowerModel) and not settings.video_stream):
        return family
    if is_decoder_only:
        return LibraryModel
    kind = "an encoder-decoder" if config.is_encoder_decoder else "not a decoder-only language model"
    raise UserError(
        f"{settings.backbone.name} is of the type {config.model_type}, which is {kind}. A backbone is any decoder-only "
        f"model of transformers, or one of: {', '.join(families())}."
    )


def _changed(config: Any, changes: dict[str, Any], name: str) -> Any:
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
        exclude_modules=None if settings.targets else list(read_without_a_call(backbone)),
    )
    try:
        peft.inject_adapter_in_model(config, backbone)
    except ValueError as error:
        raise UserError(f"backbone.lora.targets: {error}") from error
    widen(weight for weight in backbone.parameters() if weight.requires_grad)  # the library gives them the layer's type


# A checksum of weights, to tell later whether they are still the same.


def checksum(tensors: Iterable[Tensor]) -> str:
    """A hash of every value of tensors on the CPU. Their names, their order and their files do not count."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return fingerprint(sorted(threads.map(crc, tensors)), 16)


def crc(tensor: Tensor) -> int:
    values = tensor.detach().contiguous().reshape(-1)
    return zlib.crc32(values.view(torch.uint8).numpy().data)
