"""Checkpoints: one safetensors file each, with a record of where in training it was made."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing
from avdialog.files.formats import check_stamp, stamp

OPTIMIZER_PREFIX = "optimizer/"  # marks the tensors that only resuming needs


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of a checkpoint: each trained weight once, and the persistent buffers."""
    stored = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    frozen = getattr(model, "frozen", ())
    return {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad or name in frozen
    } | buffers


def write_checkpoint(path: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    with replacing(path) as draft:
        try:
            contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, draft, {"record": json.dumps(stamp("checkpoint") | record)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(path.parent.stat().st_mode & 0o666)  # the library makes its files private


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get("record", "null"))
            check_stamp(record, "checkpoint", path)
            yield file, record
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise UserError(f"The checkpoint {path} is damaged or unreadable: {error}.") from error


def read_checkpoint_record(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, record):
        return record


def read_progress(path: Path) -> dict[str, Any]:
    """Where in training a checkpoint was made. An imported or averaged one has no such record."""
    return read_checkpoint_record(path).get("progress", {})


def read_tensors(path: Path, optimizer: bool = False) -> dict[str, Tensor]:
    """The model's tensors, or the optimiser's."""
    with _opened(path) as (file, _):
        names = [name for name in file.keys() if name.startswith(OPTIMIZER_PREFIX) == optimizer]  # noqa: SIM118
        return {name.removeprefix(OPTIMIZER_PREFIX): file.get_tensor(name) for name in names}


def load_strictly(model: nn.Module, tensors: dict[str, Tensor], origin: Path) -> None:
    """Copy a checkpoint's tensors into a model, or say how they do not fit."""
    targets = saved_tensors(model)
    problems = {
        "lacks": targets.keys() - tensors.keys(),
        "has the unknown weights": tensors.keys() - targets.keys(),
        "has other shapes for": {n for n in targets.keys() & tensors.keys() if targets[n].shape != tensors[n].shape},
    }
    if any(problems.values()):
        found = "; it ".join(f"{problem} {some_of(sorted(names), 3)}" for problem, names in problems.items() if names)
        raise UserError(f"{origin} does not fit the model that the settings describe: it {found}.")
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(tensors[name])
