"""Writing a model's weights to a checkpoint, reading them back, and averaging them."""

import json
from collections.abc import Set
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing
from avdialog.models.checksum import checksum
from avdialog.models.frozen import widen
from avdialog.models.mst_mixer import Model
from avdialog.runs.checkpoints import CheckpointRecord, Progress, open_checkpoint, read_checkpoint_record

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
