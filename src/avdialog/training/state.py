"""The state of a run in progress: what callbacks are given, and what a checkpoint saves and restores."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.inference.answerer import ModelAnswerer
from avdialog.models.mst_mixer import Model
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
    unvalidated: dict[str, Any] | None = None  # the metrics of a step that is due for validation, until it is done
    best_value: float | None = None
    best_step: int | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    validation: str | None = None  # a fingerprint of the examples that `best_value` was measured on
    total_steps: int | None = None
    batch_size: int | None = None  # the one that was found to fit
    numbers: dict[str, bool] = field(default_factory=dict)  # an optimiser's states that are numbers, and if whole
    stopping: bool = False  # whether a callback has ended the run early
    callbacks: dict[str, Any] = field(default_factory=dict)  # their attributes, except tensors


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
    callbacks: dict[str, Any]  # those whose attributes are saved
    stop_signal: int = 0  # of Ctrl-C or SIGTERM, once any process has had one

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def model(self) -> Model:
        return self.trainer.model

    def stop(self) -> None:
        """End the run early: it validates once more if it has not just done so, and is then finished."""
        self.progress.stopping = True

    @property
    def is_main_process(self) -> bool:
        return self.trainer.accelerator.is_main_process

    @property
    def saves_now(self) -> bool:
        """Whether the step just taken is one to resume from. Any before a validation is, as that may be long."""
        every = self.trainer.settings.train.save_every
        return bool(self.progress.unvalidated or self.stop_signal or self.step % every == 0)

    def answerer(self, model: Model, dataset: DialogDataset) -> ModelAnswerer:
        """What validation answers with: the closed set where the run chooses, and else beam search."""
        settings = self.trainer.settings
        closed = settings.decode.method == "choose" and self.run.answers_of(dataset.settings).get("closed_set")
        decode = settings.decode.model_copy(update={"method": "choose" if closed else "beam"})
        return ModelAnswerer(model, settings.model_copy(update={"decode": decode}), closed or ())

    def callback_attributes(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {name: _set_apart(vars(each), f"callbacks.{name}", tensors) for name, each in self.callbacks.items()}

    def save(self, checkpoint: str, with_optimizer: bool = False) -> None:
        """Write a checkpoint. Every process calls this, and the first one writes."""
        trainer, progress = self.trainer, self.progress
        tensors = saved_tensors(trainer.model)
        for name, weight in trainer.model.named_parameters() if with_optimizer else ():
            for kind, state in trainer.optimizer.state.get(weight, {}).items():
                if state is None:
                    continue
                if not isinstance(state, Tensor):
                    progress.numbers[kind] = isinstance(state, int)
                    state = torch.tensor(state, dtype=torch.float64)
                tensors[f"{OPTIMIZER_PREFIX}{kind}/{name}"] = state
        own: dict[str, Tensor] = {}
        progress.callbacks = self.callback_attributes(own)
        if with_optimizer:
            tensors |= {f"{OPTIMIZER_PREFIX}callback/{name}": tensor.clone() for name, tensor in own.items()}
        progress.scaler = trainer.scaler.state_dict()
        progress.batch_size = trainer.sampler.batch_size if trainer.fits_batch else None
        on_host = {}
        for name, tensor in tensors.items():
            tensor = full_tensor(tensor.detach())
            if "/callback/" not in name and not torch.stack(tensor.aminmax()).isfinite().all():
                raise NotFiniteError(f"{name} is not finite after step {progress.step}")
            if self.is_main_process:
                on_host[name] = tensor.cpu()
        if self.is_main_process:
            write_checkpoint(self.run.path(checkpoint), on_host, {"progress": asdict(progress)})

    def restore(self) -> None:
        """Take up the optimiser's state from the last checkpoint, whose weights the model has."""
        trainer, weights = self.trainer, dict(self.trainer.model.named_parameters())
        tensors = read_tensors(self.run.path("last"), optimizer=True)
        for name, callback in self.callbacks.items():
            vars(callback).update(_put_back(self.progress.callbacks.get(name, {}), tensors, trainer.device))
        for key, saved in tensors.items():
            kind, name = key.split("/", 1)
            if kind == "callback":
                continue
            weight: Tensor = weights[name]
            # An unfused optimiser reads its count of steps, which on a GPU would make the host wait.
            counts_on_host = kind == "step" and not any(map(trainer.optimizer.defaults.get, ("fused", "capturable")))
            state: Any = saved.to("cpu" if counts_on_host else weight.device, copy=True)
            if isinstance(weight, DTensor) and state.ndim:
                state = distribute_tensor(state, weight.device_mesh, weight.placements, src_data_rank=None)
            if kind in self.progress.numbers:
                state = int(state) if self.progress.numbers[kind] else float(state)
            trainer.optimizer.state[weight][kind] = state
        if self.progress.scaler:
            trainer.scaler.load_state_dict(self.progress.scaler)
        if trainer.fits_batch and self.progress.batch_size:
            trainer.sampler.batch_size = self.progress.batch_size


def _set_apart(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """A callback's attributes as JSON, with each tensor moved to `tensors`. Names that start with `_` are left out."""
    if isinstance(value, Tensor):
        tensors[place] = value
        return {"__tensor__": place, "on_cpu": value.is_cpu}
    if isinstance(value, dict):
        if others := [key for key in value if not isinstance(key, str)]:
            raise UserError(f"{place} has the key {others[0]!r}, and a checkpoint holds only keys that are text.")
        return {key: _set_apart(v, f"{place}.{key}", tensors) for key, v in value.items() if not key.startswith("_")}
    if isinstance(value, list | tuple):
        return [_set_apart(entry, f"{place}.{index}", tensors) for index, entry in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"{place} is a {type(value).__name__}, which a checkpoint cannot hold. Start its name with _.")


def _put_back(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if isinstance(value, dict) and "__tensor__" in value:
        return tensors[f"callback/{value['__tensor__']}"].to("cpu" if value["on_cpu"] else device, copy=True)
    if isinstance(value, dict):
        return {key: _put_back(entry, tensors, device) for key, entry in value.items()}
    return [_put_back(entry, tensors, device) for entry in value] if isinstance(value, list) else value


def read_back(step: int, metrics: Metrics) -> Metrics:
    """A step's metrics as plain values, which waits for the device. Raises if its loss is not finite."""
    numbers = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
    if not math.isfinite(numbers["loss"]):
        raise NotFiniteError(f"The loss is {numbers['loss']} at step {step}")
    # JSON has no infinity, which is the norm of a gradient that float16 skips.
    return {name: value for name, value in numbers.items() if not isinstance(value, float) or math.isfinite(value)}
