"""One optimiser step, the same on one process or many."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.errors import UserError
from avdialog.models.devices import autocast, fastest_precision
from avdialog.models.kernels import fast_kernels, keep_freed_memory, without_fast_kernels
from avdialog.models.losses import Losses, add_losses, count, means, weighted_sum
from avdialog.models.model import Model
from avdialog.training.optimizer import learning_rate, make_optimizer


class Engine:
    def __init__(self, model: Model, settings: Settings, accelerator: Accelerator) -> None:
        self.model, self.settings, self.accelerator = model, settings, accelerator
        train, device = settings.train, accelerator.device
        self.precision = fastest_precision(device.type == "cuda") if train.precision == "auto" else train.precision
        self.sharded = train.parallel == "fsdp" and accelerator.num_processes > 1
        keep_freed_memory()
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.precision == "float64":
            model.double()
        if device.type == "cpu" and accelerator.num_processes == 1:  # DDP would expect a sparse gradient
            model.use_sparse_lookups()
        if train.checkpoint_activations:
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), fast_kernels(device))}
            model.backbone.activation_checkpointing_enable(options)
            model.backbone.disable_input_require_grads()
        if train.compile and model.tracker is not None:
            compiled = torch.compile(model.tracker.forward, fullgraph=True, dynamic=True)
            model.tracker.forward = without_fast_kernels(compiled)  # type: ignore[method-assign]
        self.runner: nn.Module = _shard(model, accelerator) if self.sharded else accelerator.prepare_model(model)
        self.optimizer = make_optimizer(model, settings.optim)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "float16")

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.accelerator.device, self.precision)

    def total(self, *values: float) -> list[float]:
        """Each value summed over the processes."""
        if self.accelerator.num_processes == 1:
            return list(values)
        local = torch.tensor(values, dtype=torch.float64, device=self.accelerator.device)
        return self.accelerator.reduce(local, "sum").tolist()

    def compute_gradients(self, batches: list[Batch], step: int) -> dict[str, float]:
        """The gradients of the whole step's loss, and its parts as means over the step."""
        accelerator = self.accelerator
        tokens, examples = map(int, self.total(*count(batches)))
        # Dropout is a function of the step, so resuming needs no generator state.
        torch.manual_seed(
            np.random.default_rng([self.settings.seed, 3, step, accelerator.process_index]).integers(2**63)
        )
        self.model.train()
        self.optimizer.zero_grad()
        step_losses: Losses = {}
        for batch in batches:
            # FSDP must reduce after every batch, or it would hold whole gradients.
            with nullcontext() if batch is batches[-1] or self.sharded else accelerator.no_sync(self.runner):
                with self.autocast():
                    sums, _ = self.runner(batch.to(accelerator.device))
                losses = means(sums, tokens, examples)
                loss = weighted_sum(losses, self.settings.loss_weights)
                # The processes' gradients are averaged, and we want their sum.
                self.scaler.scale(loss * accelerator.num_processes).backward()
            step_losses = add_losses(
                step_losses, {name: part.detach() for name, part in {"loss": loss, **losses}.items()}
            )
        return dict(zip(step_losses, self.total(*map(float, step_losses.values())), strict=True))

    def step(self, batches: list[Batch], step: int, total_steps: int) -> dict[str, float]:
        figures = self.compute_gradients(batches, step)
        if not math.isfinite(figures["loss"]):
            raise NotFiniteError(f"The loss is {figures['loss']} at step {step + 1}")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(group["peak"], step, total_steps, self.settings.optim)
        self.scaler.unscale_(self.optimizer)
        if self.settings.optim.clip_value:
            nn.utils.clip_grad_value_(self.model.parameters(), self.settings.optim.clip_value)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return figures | {"rate": self.optimizer.param_groups[0]["lr"]}

    @contextmanager
    def evaluating(self, gathered: bool = False) -> Iterator[Model]:
        """With `gathered`, each process holds the whole model, so that each can decode at its own pace."""
        shards = [module for module in self.model.modules() if gathered and isinstance(module, FSDPModule)]
        for module in shards:
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
        with torch.no_grad(), self.autocast():
            yield self.model.eval()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the root waits for a backward pass
        for module in shards:
            module.reshard()
            module.set_reshard_after_forward(module is not self.model, recurse=False)


class NotFiniteError(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, so training stopped. The last good checkpoint is kept. Try a lower learning rate.")


def whole(tensor: Tensor) -> Tensor:
    """Every process must call this for a sharded tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _shard(model: Model, accelerator: Accelerator) -> Model:
    # By hand, as accelerate's FSDP plugin falls back on DDP on the CPU, silently.
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return model
