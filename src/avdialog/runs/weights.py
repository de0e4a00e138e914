"""A model's weights: writing them to a checkpoint, averaging them, and loading them again."""

import json
import logging
from collections.abc import Set
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing
from avdialog.files.hub import hub_revision
from avdialog.models.build import ModelSpec, checksum
from avdialog.models.frozen import widen
from avdialog.models.mst_mixer import Model
from avdialog.runs.run_records import CheckpointRecord, Progress, RunRecord, open_checkpoint, read_checkpoint_record

log = logging.getLogger(__name__)

OPTIMIZER_PREFIX = "optimizer/"  # marks the tensors that only resuming needs


def saved_tensors(model: Model) -> dict[str, Tensor]:
    """The tensors of a checkpoint: the persistent buffers, and every weight that cannot be downloaded again."""
    weights = {name: weight for name, weight in model.named_parameters() if name not in model.pretrained_weights}
    return weights | saved_buffers(model)


def saved_buffers(model: Model) -> dict[str, Tensor]:
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def write_checkpoint(path: Path, tensors: dict[str, Tensor], progress: Progress | None = None) -> None:
    weights = [tensor for name, tensor in tensors.items() if not name.startswith(OPTIMIZER_PREFIX)]
    record = CheckpointRecord(checksum=checksum(weights), complete=True, progress=progress, mean_of={})
    write_tensors(path, tensors, record)


def write_tensors(path: Path, tensors: dict[str, Tensor], record: CheckpointRecord) -> None:
    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as temporary:
        try:
            save_file(contiguous, temporary, {"record": json.dumps(record.as_json())})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(path.parent.stat().st_mode & 0o666)  # the library makes its files private


def read_tensors(path: Path, optimizer: bool = False) -> dict[str, Tensor]:
    """The model's tensors, or the optimiser's."""
    with open_checkpoint(path, "pt") as (file, _):
        names = [name for name in file.keys() if name.startswith(OPTIMIZER_PREFIX) == optimizer]  # noqa: SIM118
        return {name.removeprefix(OPTIMIZER_PREFIX): file.get_tensor(name) for name in names}


def make_room_for_trained(model: Model, tensors: dict[str, Tensor]) -> None:
    """Put in float32 those frozen weights that a checkpoint has in float32, as a callback had unfrozen them."""
    trained = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    widen(weight for name, weight in model.named_parameters() if name in trained)


def load_strictly(model: Model, tensors: dict[str, Tensor], origin: Path, may_lack: Set[str] = frozenset()) -> None:
    """Copy a checkpoint's tensors into a model, or say how they do not fit."""
    model.pretrained_weights -= tensors.keys()  # training has changed those
    targets = saved_tensors(model)
    shared = targets.keys() & tensors.keys()
    problems = {
        "lacks": targets.keys() - tensors.keys() - may_lack,
        "has the unknown weights": tensors.keys() - targets.keys(),
        "has other shapes for": {name for name in shared if targets[name].shape != tensors[name].shape},
    }
    if any(problems.values()):
        found = "; it ".join(f"{problem} {some_of(sorted(names), 3)}" for problem, names in problems.items() if names)
        raise UserError(f"{origin} does not fit the model that the settings describe: it {found}.")
    with torch.no_grad():
        for name in shared:
            targets[name].copy_(tensors[name])


def write_average(path: Path, checkpoints: list[Path]) -> None:
    """Write the mean of some checkpoints as another."""
    total: dict[str, Tensor] = {}
    for checkpoint in checkpoints:
        tensors = read_tensors(checkpoint)
        if total and tensors.keys() != total.keys():
            pair = f"{checkpoints[0].stem} and {checkpoint.stem}"
            differing = some_of(sorted(tensors.keys() ^ total.keys()), 3)
            raise UserError(f"{pair} cannot be averaged, as only one of them holds {differing}.")
        total = {name: total.get(name, 0) + tensor.double() for name, tensor in tensors.items()}
    mean = {name: (tensor / len(checkpoints)).to(tensors[name].dtype) for name, tensor in total.items()}

    headers = {checkpoint.stem: read_checkpoint_record(checkpoint) for checkpoint in checkpoints}
    record = CheckpointRecord(
        checksum=checksum(mean.values()),
        complete=all(header.complete for header in headers.values()),
        progress=None,
        # Further training replaces `best` and `last`, so their names alone would not say what this holds.
        mean_of={name: header.progress.step if header.progress else None for name, header in headers.items()},
    )
    write_tensors(path, mean, record)


# A run's model, with the weights of one of its checkpoints.


def load_model(run: RunRecord, checkpoint: Path, spec: ModelSpec, float64: bool = False) -> Model:
    """The model that `spec` describes, with the weights of one of the run's checkpoints. It imports any plugins."""
    model = _before_training(run, checkpoint.parent, spec)
    if float64:
        model.double()

    header = read_checkpoint_record(checkpoint)
    may_lack = set()
    if not header.complete:
        may_lack = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    tensors = read_tensors(checkpoint)
    if run.settings.backbone.lora.rank:
        make_room_for_trained(model, tensors)
    load_strictly(model, tensors, checkpoint, may_lack)
    model.step = header.progress.step if header.progress else 0
    return model


def _before_training(run: RunRecord, folder: Path, spec: ModelSpec) -> Model:
    """The model that a checkpoint's weights are put into."""
    backbone = run.settings.backbone
    if backbone.pretrained and backbone.lora.rank:
        return _on_its_backbone(run, folder, spec)
    if spec.settings.backbone.quantize:
        raise UserError(f"backbone.quantize is for LoRA runs and pretrained models, and {folder} is neither.")
    return spec.build(pretrained=False)  # the checkpoint has every weight


def has_backbone_of(run: RunRecord, spec: ModelSpec, model: Model, revision: str | None = None) -> bool:
    """Whether a new model has the pretrained weights that the run recorded."""
    found = model.backbone_checksum
    if found and spec.dtype != run.backbone_dtype:  # another type has another checksum
        found = spec.backbone_checksum(run.backbone_dtype, revision)
    return found == run.backbone_checksum


def _on_its_backbone(run: RunRecord, folder: Path, spec: ModelSpec) -> Model:
    """A LoRA run's model, on the very weights that its adapters were trained on."""
    name = spec.settings.backbone.name
    model = spec.build(pretrained=True)
    if not run.backbone_checksum:
        log.info("%s does not record its backbone's weights, so a change to %s would go unnoticed.", folder, name)
        return model
    if has_backbone_of(run, spec, model):
        return model

    revision = run.backbone_revision
    problem = f"The weights of {name} are not those that the adapters of {folder} were trained on."
    if revision and name == run.settings.backbone.name and hub_revision(name) not in (None, revision):
        log.info("%s has changed on the hub, so its revision %s is loaded.", name, revision)
        del model  # two may not fit in memory
        try:
            model = spec.build(pretrained=True, revision=revision)
        except UserError as error:
            raise UserError(f"{problem} Those are its revision {revision}. {error}") from error
        if has_backbone_of(run, spec, model, revision):
            return model
    hint = f" Those were the hub's revision {revision}." if revision else ""
    raise UserError(f"{problem}{hint} Put them back, or say where they are with backbone.name.")
