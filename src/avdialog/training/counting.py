"""Counting a step's memory and arithmetic on tensors that have shapes and no values, and so need no memory."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from avdialog.config.load import change_settings
from avdialog.config.settings import Settings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Rounding
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import StepSampler
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model, total_loss
from avdialog.training.freezing import freeze
from avdialog.training.step import Trainer

UNCOMPILED = ["train.compile=false", "train.cuda_graphs=false"]


def without_weights(spec: ModelSpec) -> Model:
    """The model on the meta device."""
    with torch.device("meta"):
        return spec.build(pretrained=False).to("meta")


def flops_per_example(spec: ModelSpec, sampler: StepSampler) -> float:
    """The arithmetic of one example's forward and backward pass, as MFU counts it: with no padding or recomputing."""
    model = without_weights(spec.unquantised())
    freeze(model, spec.settings.train)
    examples = sampler.examples(0)
    chosen = [examples[index] for index in row_indices(len(examples), 4)]
    with LiveBytes(), FlopCounterMode(display=False) as counter:
        for example in chosen:
            losses = model(model.layout.collate([example]).to(model.device)).losses
            total_loss(losses, {}).sum().backward()
    return counter.get_total_flops() / len(chosen)


def peak_bytes(
    spec: ModelSpec,
    settings: Settings,
    sampler: StepSampler,
    accelerator: Accelerator,
    dataset: DialogDataset,
    index: int,
    sizes: list[int],
) -> list[int]:
    """For each batch size, the most bytes that a step on copies of one example holds at once."""
    model = without_weights(spec)
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live:
        _make_fake(model, accelerator.device)
        trainer = Trainer(model, change_settings(settings, UNCOMPILED), sampler, accelerator)
        trainer.scaler = torch.amp.GradScaler(enabled=False)  # it reads values, and holds no memory
        # A first update makes the optimiser's state, which every later step holds.
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight) if weight.requires_grad else None
        trainer.update(0)

        peaks = []
        for size in sizes:
            live.peak = live.now
            with unset_fake_temporarily():  # collating reads its own values
                batch = model.layout.collate(trainer.objective.largest(dataset, index) * size, Rounding())
            accumulated = 2 if size < sampler.largest_share else 1  # a later batch runs beside the gradients so far
            trainer.accumulate(trainer.objective.completed([batch] * accumulated), 0, defaultdict(lambda: 1))
            trainer.update(0)
            peaks.append(live.peak)
    return peaks


def _make_fake(model: Model, device: torch.device) -> None:
    """Give a model on the meta device fake tensors on a real one."""
    fakes: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for module in model.modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor not in fakes:
                    fakes[tensor] = _fake(tensor, device)
                table[name] = fakes[tensor]
    vars(model)["_apply"] = lambda *arguments: model  # `Module.to` fails on fake tensors


def _fake(tensor: Tensor, device: torch.device) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


class LiveBytes(TorchDispatchMode):
    """The bytes of the tensors that were made in this context and are still alive. Any value that is read is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # by storage, which views share
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._add(tensor.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._remove, key)

    def _remove(self, key: int) -> None:
        self.now -= self.sizes.pop(key)
