"""The state of a run in progress: what callbacks are given, and what a checkpoint saves and restores."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.runs.run import Run
from avdialog.runs.weights import OPTIMIZER_PREFIX, read_tensors, saved_tensors, write_checkpoint
from avdialog.runtime.parallel import full_tensor
from avdialog.training.step import Metrics, Trainer


@dataclass
class Progress:
    """How far a run is. With the weights and the optimiser's state, it is all that resuming needs."""

    plan: str  # a fingerprint of the training examples and the number of steps
    step: int = 0
    finished: bool = False
    unvalidated: dict[str, float] | None = None  # the metrics of a step that is due for validation, until it is done
    best_value: float | None = None
    best_step: int | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    validation: str | None = None  # a fingerprint of the examples that `best_value` was measured on
    total_steps: int | None = None
    batch_size: int | None = None  # the one that was found to fit


class NotFiniteError(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, so training stopped. The last good checkpoint is kept. Try a lower learning rate.")


@dataclass
class TrainingState:
    """A run in progress."""

    run: Run
    trainer: Trainer
    validation: dict[str, DialogDataset]
    progress: Progress
    stop_signal: int = 0  # of Ctrl-C or SIGTERM, once any process has had one

    @property
    def is_main_process(self) -> bool:
        return self.trainer.accelerator.is_main_process

    @property
    def saves_now(self) -> bool:
        """Whether the step just taken is one to resume from. Any before a validation is, as that may be long."""
        progress = self.progress
        return bool(
            progress.unvalidated or self.stop_signal or progress.step % self.trainer.settings.train.save_every == 0
        )

    def save(self, checkpoint: str, with_optimizer: bool = False) -> None:
        """Write a checkpoint. Every process calls this, and the first one writes."""
        trainer, progress = self.trainer, self.progress
        tensors = saved_tensors(trainer.model)
        for name, weight in trainer.model.named_parameters() if with_optimizer else ():
            for kind, state in trainer.optimizer.state.get(weight, {}).items():
                tensors[f"{OPTIMIZER_PREFIX}{kind}/{name}"] = state
        progress.scaler = trainer.scaler.state_dict()
        progress.batch_size = trainer.sampler.batch_size if trainer.fits_batch else None
        on_host = {}
        for name, tensor in tensors.items():
            tensor = full_tensor(tensor.detach())
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise NotFiniteError(f"{name} is not finite after step {progress.step}")
            if self.is_main_process:
                on_host[name] = tensor.cpu()
        if self.is_main_process:
            write_checkpoint(self.run.path(checkpoint), on_host, {"progress": asdict(progress)})

    def restore(self) -> None:
        """Take up the optimiser's state from the last checkpoint, whose weights the model has."""
        trainer, weights = self.trainer, dict(self.trainer.model.named_parameters())
        for key, saved in read_tensors(self.run.path("last"), optimizer=True).items():
            kind, name = key.split("/", 1)
            weight: Tensor = weights[name]
            state = saved.to(weight.device, copy=True)
            if isinstance(weight, DTensor) and state.ndim:
                state = distribute_tensor(state, weight.device_mesh, weight.placements, src_data_rank=None)
            trainer.optimizer.state[weight][kind] = state
        if self.progress.scaler:
            trainer.scaler.load_state_dict(self.progress.scaler)
        if trainer.fits_batch and self.progress.batch_size:
            trainer.sampler.batch_size = self.progress.batch_size


def read_back(step: int, metrics: Metrics) -> dict[str, float]:
    """A step's metrics as numbers, which waits for the device. Raises if its loss is not finite."""
    numbers = {name: float(value) for name, value in metrics.items()}
    if not math.isfinite(numbers["loss"]):
        raise NotFiniteError(f"The loss is {numbers['loss']} at step {step}")
    return numbers
