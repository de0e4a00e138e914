"""The state of a run in progress: what callbacks are given, and what a checkpoint saves and restores."""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from avdialog.data.dataset import DialogDataset
from avdialog.errors import UserError
from avdialog.inference.generator import Generator
from avdialog.models.mst_mixer import Model
from avdialog.runs.run import Run
from avdialog.runs.run_records import Progress
from avdialog.runs.weights import OPTIMIZER_PREFIX, read_tensors, saved_tensors, write_checkpoint
from avdialog.runtime.devices import full_tensor
from avdialog.runtime.execution import HALF_TYPES
from avdialog.training.freezing import WeightChanges
from avdialog.training.step import Metrics, Trainer

CALLBACK_PREFIX = "callback/"  # marks the callbacks' tensors among the optimiser's
OBJECTIVE_PREFIX = "objective/"  # and the objective's


class NotFiniteError(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, so training stopped. The last good checkpoint is kept. Try a lower learning rate.")


class TrainingState:
    """A run in progress."""

    def __init__(
        self,
        run: Run,
        trainer: Trainer,
        validation: dict[str, DialogDataset],
        progress: Progress,
        callbacks: dict[str, Any],
    ) -> None:
        self.run = run
        self.trainer = trainer
        self.validation = validation
        self.progress = progress
        self.callbacks = callbacks  # those whose state is saved
        self.stop_signal = 0  # of Ctrl-C or SIGTERM, once any process has had one
        self.weight_changes = WeightChanges(trainer.model, has_plugins=bool(trainer.settings.named_code()))
        # Such a buffer, like a mask of minus infinity, is no sign that training has diverged.
        self._infinite_at_first = {name for name, buffer in trainer.model.named_buffers() if buffer.isinf().any()}
        self._fresh_states = {name: callback.state_dict() for name, callback in callbacks.items()}
        # Copies of what the constructors made, since the callbacks go on to change it.
        tensors: dict[str, Tensor] = {}
        saved = self.callback_states(tensors)
        empty = dict.fromkeys(tensors, torch.empty(0))
        self._fresh_states = {name: self._restored(name, saved[name], empty) for name in callbacks}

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

    def generator(self, dataset: DialogDataset) -> Generator:
        """What validation answers with: the closed set where the run chooses, and else beam search."""
        settings = self.trainer.settings
        closed_set: list[str] = []
        if settings.decode.method == "choose":
            closed_set = self.run.answers_of(dataset.settings).get("closed_set") or []
        decode = settings.decode.model_copy(update={"method": "choose" if closed_set else "beam"})
        if self.trainer.sharded and self.trainer.precision in HALF_TYPES:  # its layers are gathered so
            decode = decode.model_copy(update={"precision": self.trainer.precision})
        settings = settings.model_copy(update={"decode": decode})
        return Generator(self.model, settings, closed_set, batching=self.trainer.objective.decode_batching)

    # Saving

    def save(self, checkpoint: str, with_optimizer: bool = False) -> None:
        """Write a checkpoint. Every process calls this, and the first one writes."""
        trainer = self.trainer
        progress = self.progress
        callback_tensors: dict[str, Tensor] = {}
        progress.callbacks = self.callback_states(callback_tensors)
        progress.scaler = trainer.scaler.state_dict()
        self._note_what_fits()
        progress.toggled = self.weight_changes.toggled()

        self.weight_changes.check_shapes()
        self.model.pretrained_weights -= self.weight_changes.changed_pretrained()
        tensors = saved_tensors(self.model)
        if with_optimizer:
            tensors |= self._optimizer_tensors()
            tensors |= {
                OPTIMIZER_PREFIX + OBJECTIVE_PREFIX + name: kept for name, kept in trainer.objective.kept.items()
            }
        on_host = self._gathered_if_finite(tensors)
        if with_optimizer:
            for name, tensor in callback_tensors.items():
                whole = full_tensor(tensor.detach())
                on_host[OPTIMIZER_PREFIX + CALLBACK_PREFIX + name] = whole.to("cpu", copy=True)
        if self.is_main_process:
            write_checkpoint(self.run.path(checkpoint), on_host, progress)

    def _note_what_fits(self) -> None:
        """Keep what was found by running out of memory, so that a resumed run rounds as this one does."""
        trainer = self.trainer
        decoding = trainer.objective.decode_batching
        self.progress.batch_size = trainer.sampler.batch_size if trainer.fits_batch else None
        self.progress.decode_batch_size = decoding.size if decoding.fits else None
        self.progress.recomputes = trainer.recomputes and trainer.fits_recomputing

    def callback_states(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Each callback's state as JSON, with its tensors put into `tensors`."""
        saved: dict[str, Any] = {}
        for name, callback in self.callbacks.items():
            entries = callback.state_dict().items()
            saved[name] = {key: to_json(value, f"callbacks.{name}.{key}", tensors) for key, value in entries}
            # What could not be restored fails now, and not when the run is resumed.
            self._restored(name, saved[name], dict.fromkeys(tensors, torch.empty(0)))
        return saved

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, weight in self.model.named_parameters():
            for kind, state in self.trainer.optimizer.state.get(weight, {}).items():
                if state is None:
                    continue
                if not isinstance(state, Tensor):
                    self.progress.numbers[kind] = isinstance(state, int)
                    state = torch.tensor(state, dtype=torch.float64)
                tensors[f"{OPTIMIZER_PREFIX}{kind}/{name}"] = state
        return tensors

    def _gathered_if_finite(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The whole tensors on the first process's host. One at a time, as all may not fit on a device."""
        on_host = {}
        for name, tensor in tensors.items():
            whole = full_tensor(tensor.detach())
            original = name.removeprefix(OPTIMIZER_PREFIX + OBJECTIVE_PREFIX)  # an objective may keep a copy
            if _has_diverged(whole, may_be_infinite=original in self._infinite_at_first):
                raise NotFiniteError(f"{name} is not finite after step {self.step}")
            if self.is_main_process:
                on_host[name] = whole.cpu()
        return on_host

    # Restoring

    def restore(self) -> None:
        """Take up the optimiser's and the callbacks' state from the last checkpoint, whose weights the model has."""
        trainer = self.trainer
        callback_tensors = {}
        weights = dict(self.model.named_parameters())
        for key, tensor in read_tensors(self.run.path("last"), optimizer=True).items():
            if key.startswith(CALLBACK_PREFIX):
                callback_tensors[key.removeprefix(CALLBACK_PREFIX)] = tensor
            elif key.startswith(OBJECTIVE_PREFIX):
                name = key.removeprefix(OBJECTIVE_PREFIX)
                trainer.objective.kept[name] = self._placed(tensor, like=weights.get(name))
            else:
                kind, name = key.split("/", 1)
                self._restore_optimizer_state(self.model.get_parameter(name), kind, tensor)
        for name, callback in self.callbacks.items():
            callback.load_state_dict(self._restored(name, self.progress.callbacks[name], callback_tensors))
        if self.progress.scaler:
            trainer.scaler.load_state_dict(self.progress.scaler)
        self._restore_what_fits()

    def _restore_what_fits(self) -> None:
        trainer = self.trainer
        decoding = trainer.objective.decode_batching
        if trainer.fits_batch and self.progress.batch_size:
            trainer.sampler.batch_size = self.progress.batch_size
        if decoding.fits and self.progress.decode_batch_size:
            decoding.size = min(decoding.size, self.progress.decode_batch_size)
        if trainer.fits_recomputing and self.progress.recomputes:
            trainer.recompute_layers()

    def restore_freezing(self) -> None:
        """Freeze and unfreeze as at the checkpoint. It follows `on_start`, which may do so as for the first step."""
        if self.progress.toggled is not None:
            self.weight_changes.restore(self.progress.toggled)

    def _restored(self, callback: str, saved: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
        fresh = self._fresh_states[callback]
        state = {}
        for key, value in saved.items():
            place = f"callbacks.{callback}.{key}"
            state[key] = from_json(value, fresh.get(key), place, tensors, self.trainer.device)
        return state

    def _restore_optimizer_state(self, weight: Tensor, kind: str, saved: Tensor) -> None:
        optimizer = self.trainer.optimizer
        state: Any
        if kind in self.progress.numbers:
            state = int(saved) if self.progress.numbers[kind] else float(saved)
        elif kind == "step" and not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")):
            state = saved.clone()  # such an optimiser reads its count, which on a GPU would make the host wait
        else:
            state = self._placed(saved, like=weight)
        optimizer.state[weight][kind] = state

    def _placed(self, saved: Tensor, like: Tensor | None) -> Tensor:
        """A saved tensor on the device, and sharded if the weight that it belongs to is."""
        placed = saved.to(self.trainer.device, copy=True)
        if isinstance(like, DTensor) and placed.ndim:
            return distribute_tensor(placed, like.device_mesh, like.placements, src_data_rank=None)
        return placed


def _has_diverged(tensor: Tensor, may_be_infinite: bool) -> bool:
    if not tensor.numel():
        return False
    extremes = torch.stack(tensor.aminmax())
    if may_be_infinite:
        return bool(extremes.isnan().any())
    return not extremes.isfinite().all()


def read_back(step: int, metrics: Metrics) -> Metrics:
    """A step's metrics as plain values, which waits for the device. Raises if its loss is not finite."""
    numbers = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
    if not math.isfinite(numbers["loss"]):
        raise NotFiniteError(f"The loss is {numbers['loss']} at step {step}")
    # JSON has no infinity, which is the norm of a gradient that float16 skips.
    return {name: value for name, value in numbers.items() if not isinstance(value, float) or math.isfinite(value)}


# A callback's state as JSON and tensors for a checkpoint, and back again with the types that they had.

CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, list, tuple, set, frozenset)}
FACTORIES = {kind.__name__: kind for kind in (int, float, str, bool, *CONTAINERS.values())}  # of a defaultdict


def to_json(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """The value as JSON, with its tensors put into `tensors`. `place` names it, such as `callbacks.ema.weights`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        name = f"{place}#{len(tensors)}"  # the keys 1 and "1" have one place
        tensors[name] = value
        return {"__tensor__": name, "on_cpu": value.is_cpu}

    saved: dict[str, Any] = {"__type__": type(value).__name__}
    if isinstance(value, dict):
        saved["keys"] = [to_json(key, place, tensors) for key in value]
        saved["values"] = [to_json(entry, f"{place}.{key}", tensors) for key, entry in value.items()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        saved["values"] = [to_json(entry, f"{place}.{index}", tensors) for index, entry in enumerate(value)]
    else:
        raise UserError(
            f"{place} is a {type(value).__name__}, which a checkpoint cannot hold. Start its name with _, and if it "
            "must survive a resume, give the callback a state_dict and a load_state_dict."
        )
    if isinstance(value, deque):
        saved["maxlen"] = value.maxlen
    if isinstance(value, defaultdict):
        saved["factory"] = getattr(value.default_factory, "__name__", None)
    return saved


def from_json(saved: Any, fresh: Any, place: str, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """The value that `to_json` saved. `fresh` is what the callback's constructor makes in its place, if anything."""
    if not isinstance(saved, dict):
        return saved
    if "__tensor__" in saved:
        return tensors[saved["__tensor__"]].to("cpu" if saved["on_cpu"] else device, copy=True)
    if saved["__type__"] is None:
        saved = saved | {"__type__": _likely_type(saved, fresh).__name__}

    def restored(entry: Any, key: Any, like: Any) -> Any:
        return from_json(entry, _fresh_entry(like, key), f"{place}.{key}", tensors, device)

    if "keys" in saved:
        mapping = _empty(saved, fresh, place)
        like = fresh if isinstance(fresh, dict) else mapping
        for saved_key, entry in zip(saved["keys"], saved["values"], strict=True):
            key = from_json(saved_key, None, place, tensors, device)
            mapping[key] = restored(entry, key, like)
        return mapping

    entries = [restored(entry, index, fresh) for index, entry in enumerate(saved["values"])]
    kind = saved["__type__"]
    if kind == "deque":
        return deque(entries, saved["maxlen"])
    if kind in CONTAINERS:
        return CONTAINERS[kind](entries)
    if kind != type(fresh).__name__:
        raise _cannot_restore(place, kind)
    is_named_tuple = hasattr(fresh, "_make")
    return fresh._make(entries) if is_named_tuple else type(fresh)(entries)


def _likely_type(saved: dict[str, Any], fresh: Any) -> type:
    """For a container whose type is not on record: that of the constructor's, if it can hold the entries."""
    if "keys" in saved:
        return type(fresh) if isinstance(fresh, dict) else dict
    return type(fresh) if isinstance(fresh, tuple) else list


def _empty(saved: dict[str, Any], fresh: Any, place: str) -> dict[Any, Any]:
    """An empty mapping of the saved type."""
    kind = saved["__type__"]
    if kind in CONTAINERS:
        return CONTAINERS[kind]()  # type: ignore[return-value]
    if saved.get("factory") in FACTORIES:
        return defaultdict(FACTORIES[saved["factory"]])
    if kind != type(fresh).__name__:
        raise _cannot_restore(place, kind)
    empty = copy.copy(fresh)  # with its factory, which may be any function
    empty.clear()
    return empty


def _fresh_entry(fresh: Any, key: Any) -> Any:
    """What a fresh container has, or would make, under the key."""
    if isinstance(fresh, defaultdict) and fresh.default_factory and key not in fresh:
        return fresh.default_factory()
    if isinstance(fresh, dict):
        return fresh.get(key)
    if isinstance(fresh, list | tuple) and key < len(fresh):
        return fresh[key]
    return None


def _cannot_restore(place: str, kind: str) -> UserError:
    return UserError(
        f"{place} is a {kind}, which a resumed run could not make again. "
        "Make it in the callback's constructor, use a plain dict or list, or start its name with _."
    )
