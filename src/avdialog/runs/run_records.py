"""What a run and a checkpoint say about themselves: run.json, and the header of a safetensors file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict
from safetensors import SafetensorError, safe_open

from avdialog.config.settings import Settings
from avdialog.data.extracted import Origin
from avdialog.errors import UserError
from avdialog.records import Record


class RunRecord(Record):
    """A run's settings, and all else that shaped it. None stands for what it has no record of."""

    format = "run"

    settings: Settings
    experiment: str  # the id of all that shaped it but its seed

    # How it came about
    versions: dict[str, str]  # of avdialog and its libraries
    git_commit: str | None
    began_in_format: int  # which `migrate` goes by
    imported_from: str | None  # the name of the published program's checkpoint
    exported: bool
    unfinished: str | None  # for an export: how far its run had got, if not to the end

    # Its data
    plan: str | None  # a fingerprint of the training examples and the number of steps
    validation: str | None  # and one of the validation examples
    total_steps: int | None
    origins: dict[str, Origin | None]  # what made each stream's features
    saw_captions: bool
    answer_room: int  # the tokens that its answers may have

    # Its first weights
    backbone_checksum: str | None  # of the pretrained weights
    backbone_revision: str | None  # on the hub
    backbone_dtype: str
    parent: str | None  # the fingerprint of the weights of `train.init_from`

    # Its plugins
    code: dict[str, str | None]  # each one's fingerprint, by the setting that names it
    processes: int | None  # their number, if a plugin could tell it from its batches


@dataclass
class Progress:
    """How far a run is. With the weights and the optimiser's state, it is all that resuming needs."""

    plan: str  # a fingerprint of the training examples and the number of steps
    step: int = 0
    finished: bool = False
    unvalidated: dict[str, Any] | None = None  # the metrics of a step that is due for validation, until it is done
    best_value: float | None = None
    best_step: int | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    validation: str | None = None  # a fingerprint of the examples that `best_value` was measured on
    total_steps: int | None = None
    batch_size: int | None = None  # the one that was found to fit
    decode_batch_size: int | None = None  # the same, for sampling and for validation's answers
    recomputes: bool = False  # whether the layers' activations were found not to fit
    processes: int | None = None
    numbers: dict[str, bool] = field(default_factory=dict)  # an optimiser's states that are numbers, and if whole
    stopping: bool = False  # whether a callback has ended the run early
    callbacks: dict[str, Any] = field(default_factory=dict)  # each one's `state_dict()`, except its tensors
    toggled: list[str] | None = None  # the weights that callbacks have frozen or unfrozen


class CheckpointRecord(Record):
    """The header of a checkpoint."""

    format = "checkpoint"
    model_config = ConfigDict(ser_json_inf_nan="constants")  # a callback may keep an infinity

    checksum: str  # the id of its weights
    complete: bool  # False if it lacks the weights that never train, which the seed gives again
    progress: Progress | None  # None unless training wrote it
    mean_of: dict[str, int | None]  # for an average: its checkpoints, with the step that each had then


@contextmanager
def open_checkpoint(path: Path, framework: str) -> Iterator[tuple[Any, CheckpointRecord]]:
    """The open file and its record."""
    try:
        with safe_open(path, framework) as file:
            metadata = file.metadata() or {}
            yield file, CheckpointRecord.parse(json.loads(metadata.get("record", "null")), path)
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise UserError(f"The checkpoint {path} is damaged or unreadable: {error}.") from error


def read_checkpoint_record(path: Path) -> CheckpointRecord:
    with open_checkpoint(path, "numpy") as (_, record):
        return record


def weights_fingerprint(path: Path) -> str:
    """The id of a checkpoint's weights."""
    return read_checkpoint_record(path).checksum
