"""Which weights train: those that `train.freeze` holds still, and what callbacks change about that."""

from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from avdialog.config.settings import Settings, TrainSettings
from avdialog.errors import UserError, some_of, suggestion
from avdialog.models.build import crc
from avdialog.models.frozen import widen
from avdialog.models.mst_mixer import Model
from avdialog.runs.weights import saved_tensors
from avdialog.runtime.devices import sum_on_host
from avdialog.runtime.execution import HALF_TYPES


def check_frozen_weights(settings: Settings) -> None:
    """Refuse a way to keep the backbone small that training cannot follow."""
    backbone = settings.backbone
    if not backbone.lora.rank and (backbone.quantize or backbone.dtype in HALF_TYPES):
        raise UserError(
            "backbone.dtype and backbone.quantize are for frozen weights, and without backbone.lora.rank the backbone "
            "trains. To compute in half precision, set train.precision."
        )
    if backbone.quantize and settings.train.parallel == "fsdp":
        raise UserError("A quantised backbone cannot be sharded. Set train.parallel=ddp.")
    if backbone.quantize and settings.train.precision == "float64":
        raise UserError("A quantised backbone cannot compute in float64.")


def widen_unfrozen(model: Model, sharded: bool) -> None:
    """Put in float32 the weights of a LoRA run's backbone that a callback has unfrozen."""
    small = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in HALF_TYPES.values()]
    if small and sharded:
        raise UserError("To unfreeze weights of a sharded LoRA run, set backbone.dtype=float32.")
    widen(small)


def freeze(model: Model, settings: TrainSettings) -> list[str]:
    """Freeze the weights that `train.freeze` matches. With `freeze_steps`, give their names instead."""
    matched = set()
    for pattern in settings.freeze:
        matched |= _matching(model, pattern)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    names = [name for name, weight in trained.items() if weight in matched]
    if len(names) == len(trained):
        raise UserError("train.freeze leaves no weight to train.")
    if settings.freeze_steps:
        return names
    for name in names:
        trained[name].requires_grad_(False)
    return []


def _matching(model: Model, pattern: str) -> set[Tensor]:
    """The weights that the pattern matches, or whose module it does. A tied weight goes by any of its names."""
    found: set[Tensor] = set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"):
            found.add(weight)
    if not found:
        modules = [name for name, _ in model.named_modules()]
        raise UserError(f"train.freeze: no weight matches {pattern}.{suggestion(pattern, modules)}")
    return found


class WeightChanges:
    """What has been done to a model's weights beside the steps, as by a callback. A checkpoint must hold that too."""

    def __init__(self, model: Model, has_plugins: bool) -> None:
        self.model = model
        self._needed_gradient = {name: weight.requires_grad for name, weight in model.named_parameters()}
        watched = model.pretrained_weights if has_plugins else ()  # nothing else changes a frozen weight
        self._checksums = {name: _own_part_crc(model.get_parameter(name)) for name in watched}
        self._shapes = _shapes(model)

    def toggled(self) -> list[str]:
        """The weights that have been frozen or unfrozen."""
        weights = self.model.named_parameters()
        return [name for name, weight in weights if weight.requires_grad != self._needed_gradient.get(name)]

    def restore(self, toggled: list[str]) -> None:
        """Freeze and unfreeze as it was when `toggled` was recorded."""
        for name, weight in self.model.named_parameters():
            at_first = self._needed_gradient.get(name, False)
            weight.requires_grad_(not at_first if name in toggled else at_first)

    def changed_pretrained(self) -> set[str]:
        """The weights of a LoRA run's backbone that are no longer as downloaded. Every process must call this."""
        names = sorted(self.model.pretrained_weights & self._checksums.keys())
        if not names:
            return set()
        differs = [int(_own_part_crc(self.model.get_parameter(name)) != self._checksums[name]) for name in names]
        return {name for name, processes in zip(names, sum_on_host(*differs), strict=True) if processes}

    def check_shapes(self) -> None:
        """Refuse a model that its settings no longer describe, since its checkpoints would not load."""
        shapes = _shapes(self.model)
        changed = [name for name in self._shapes | shapes if self._shapes.get(name) != shapes.get(name)]
        if changed:
            raise UserError(
                f"Training has added, removed or resized {some_of(changed, 3)}, so a checkpoint could not be opened. "
                "A plugin may change the values of weights and buffers, but must keep their names and shapes."
            )


def _shapes(model: Model) -> dict[str, torch.Size]:
    tensors = dict(model.named_parameters()) | saved_tensors(model)
    return {name: tensor.shape for name, tensor in tensors.items()}


def _own_part_crc(weight: Tensor) -> int:
    """A checksum of this process's part of a weight. Torch's version counter misses a change through `.data`."""
    part = weight.to_local() if isinstance(weight, DTensor) else weight
    return crc(part.detach().cpu())
