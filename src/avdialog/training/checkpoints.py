"""Saving a run in progress, and taking it up again."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from avdialog.data.origins import Origins
from avdialog.errors import UserError
from avdialog.models.model import Model
from avdialog.models.run import Run
from avdialog.models.weights import OPTIMIZER_PREFIX, read_tensors, saved_tensors, write_checkpoint
from avdialog.training.engine import Engine, NotFiniteError, whole

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """With the weights and the optimiser's moments, all that resuming needs."""

    plan: str  # a fingerprint of the examples and the number of steps
    step: int = 0
    finished: bool = False
    unvalidated: dict[str, float] | None = None  # the figures of a step that ended an epoch, until it is validated
    best_value: float | None = None
    best_step: int | None = None
    scaler: dict[str, Any] = field(default_factory=dict)


def save(path: Path, engine: Engine, progress: Progress, with_optimizer: bool = False) -> None:
    """Every process calls this, and the first one writes."""
    tensors = saved_tensors(engine.model)
    if with_optimizer:
        for name, weight in engine.model.named_parameters():
            for kind, state in engine.optimizer.state.get(weight, {}).items():
                tensors[f"{OPTIMIZER_PREFIX}{kind}/{name}"] = state
    progress.scaler = engine.scaler.state_dict()
    gathered = {}
    for name, tensor in tensors.items():
        tensor = whole(tensor.detach())
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise NotFiniteError(f"{name} is not finite after step {progress.step}")
        if engine.accelerator.is_main_process:
            gathered[name] = tensor.cpu()
    if engine.accelerator.is_main_process:
        write_checkpoint(path, gathered, {"progress": asdict(progress)})


def restore_optimizer(path: Path, engine: Engine, progress: Progress) -> None:
    weights = dict(engine.model.named_parameters())
    for key, saved in read_tensors(path, optimizer=True).items():
        kind, name = key.split("/", 1)
        weight: Tensor = weights[name]
        state = saved.to(weight.device, copy=True)
        if isinstance(weight, DTensor) and kind != "step":
            state = distribute_tensor(state, weight.device_mesh, weight.placements, src_data_rank=None)
        engine.optimizer.state[weight][kind] = state
    if progress.scaler:
        engine.scaler.load_state_dict(progress.scaler)


def start_from(model: Model, other: Run, streams: list[str], origins: Origins) -> None:
    """Copy the weights that another run has in the same shape and for the same features, and list the rest."""
    theirs = read_tensors(other.checkpoint())
    projections = {name: theirs.pop(name) for name in list(theirs) if name.startswith("projections.")}
    for name, tensor in projections.items():  # they are numbered, and the streams may have moved
        _, index, kind = name.split(".")
        stream = list(other.settings.streams)[int(index)]
        if stream in streams and origins.get(stream) == other.origins.get(stream):
            theirs[f"projections.{streams.index(stream)}.{kind}"] = tensor
    ours = saved_tensors(model)
    new = [name for name, tensor in ours.items() if name not in theirs or theirs[name].shape != tensor.shape]
    if not any(name.startswith("backbone.model.") and name not in new for name in ours):
        raise UserError(
            f"train.init_from: {other.folder} has none of the backbone weights that this run trains. "
            "Both must have the same backbone, and both or neither must use LoRA."
        )
    with torch.no_grad():
        for name in ours.keys() - new:
            ours[name].copy_(theirs[name])
        for name in new:
            if name in theirs and _only_gained_tokens(name, ours[name], theirs[name]):
                ours[name][tuple(map(slice, theirs[name].shape))] = theirs[name]
    log.info("Starting from %s. New weights: %s.", other.folder, ", ".join(new) or "none")


def _only_gained_tokens(name: str, ours: Tensor, theirs: Tensor) -> bool:
    per_token = name.endswith(("shared.weight", "embed_tokens.weight", "lm_head.weight", "final_logits_bias"))
    return per_token and all(mine >= other for mine, other in zip(ours.shape, theirs.shape, strict=True))


def average(run: Run, names: list[str] | None = None) -> Path:
    """Write the mean of some checkpoints, by default of the kept epochs, as the checkpoint `average`."""
    names = names or [name for name in run.checkpoints if name.startswith("epoch-")]
    if len(names) < 2:
        raise UserError(
            f"Averaging needs two or more checkpoints; {run.folder} has {', '.join(run.checkpoints)}. "
            "Name them, or train with train.keep_epochs."
        )
    total: dict[str, Tensor] = {}
    for name in names:
        tensors = read_tensors(run.checkpoint(name))
        total = {key: total.get(key, 0) + tensor.double() for key, tensor in tensors.items()}
    mean = {key: (tensor / len(names)).to(tensors[key].dtype) for key, tensor in total.items()}
    write_checkpoint(run.path("average"), mean, {"mean_of": names})
    return run.path("average")
