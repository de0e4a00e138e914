"""One optimiser step, the same on one process or many. Nothing in it waits for the device."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.flop_counter import FlopCounterMode
from transformers import get_scheduler
from transformers.modeling_layers import GradientCheckpointingLayer

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import OptimSettings, Settings, TrainSettings, UnsetBatchSize
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Batch
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError, suggestion
from avdialog.inference.answerer import inference
from avdialog.models.mst_mixer import Model, add_losses, mean_losses, total_loss
from avdialog.models.outputs import Losses
from avdialog.runtime.devices import is_out_of_memory
from avdialog.runtime.execution import cast_once, choose_precision, compile_methods, computing
from avdialog.runtime.parallel import (
    copy_from_first_process,
    full_tensor,
    gathered,
    shard,
    sum_gradients,
    sum_on_host,
    sum_over_processes,
)

log = logging.getLogger(__name__)


Metrics = dict[str, Any]  # numbers, or tensors of one number that are still on the device


class Trainer:
    """A model with its optimiser, prepared for the device: in mixed precision, and perhaps compiled or sharded."""

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler, accelerator: Accelerator) -> None:
        self.model, self.settings, self.sampler, self.accelerator = model, settings, sampler, accelerator
        train, self.device = settings.train, accelerator.device
        self.precision = choose_precision(train.precision, self.device)
        self.sharded = train.parallel == "fsdp" and accelerator.num_processes > 1
        # With FSDP every batch is a meeting of all processes, so one of them cannot start over by itself.
        unset_on_gpu = isinstance(train.batch_size, UnsetBatchSize) and self.device.type == "cuda"
        self.fits_batch = not self.sharded and (train.batch_size == "auto" or unset_on_gpu)
        if self.fits_batch:
            sampler.batch_size = sampler.largest_share
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.precision == "float64":
            model.double()
        self.thawing = freeze(model, train)
        if train.checkpoint_activations:
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), self.computing())}
            model.backbone.activation_checkpointing_enable({"use_reentrant": False} if train.compile else options)
            model.backbone.disable_input_require_grads()
            for module in model.backbone.modules():  # T5's would then ask for a gradient that nothing needs
                if type(module).__name__ == "T5Attention":
                    module.gradient_checkpointing = False
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if train.compile:
            parts = [(model.tracker, name) for name in ("track", "mix", "write_back")] if model.tracker else []
            compile_methods([*parts, *((layer, "forward") for layer in layers)], train.cuda_graphs)
        if self.sharded:
            # Tracking calls the projections of the layer before the mixer by themselves, so those stay gathered.
            # So does the first, which in T5 holds the position bias of all.
            tracked = {model.layers[max(0, index - 1)] for index in [0, *model.mixed_layers]}
            shard(model, [layer for layer in layers if layer not in tracked], accelerator)
        else:
            copy_from_first_process(model.to(self.device))
        self.optimizer = make_optimizer(model, settings.optim)
        self.schedule = make_schedule(self.optimizer, settings.optim, len(sampler))
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")

    @property
    def cpu_speedups(self) -> bool:
        return self.settings.cpu_speedups and self.device.type == "cpu"

    def computing(self) -> AbstractContextManager[None]:
        # Compiled code has kernels of its own.
        return computing(self.device, self.precision, self.cpu_speedups and not self.settings.train.compile)

    def step(self, batches: list[Batch], step: int) -> Metrics:
        """Take the step that follows `step` finished ones, and give its metrics."""
        return self.compute_gradients(batches, step) | self.update(step)

    def compute_gradients(self, batches: list[Batch], step: int) -> Metrics:
        """Set the gradients of the step's loss, and give its parts. Out of memory, try again in smaller batches."""
        tokens, examples = sum_on_host(sum(len(batch.label_slots) for batch in batches), sum(map(len, batches)))
        while True:
            try:
                losses = self.accumulate(batches, step, tokens, examples)
                break
            except RuntimeError as error:
                if not (self.fits_batch and is_out_of_memory(error) and len(batches[0]) > 1):
                    raise
            self.sampler.batch_size = math.ceil(len(batches[0]) / 2)
            log.info(
                "A batch of %d does not fit in memory, so batches of %d follow.",
                len(batches[0]),
                self.sampler.batch_size,
            )
            batches = self.sampler[step]
        values = torch.stack(list(losses.values()))
        sum_over_processes([values])
        if self.accelerator.num_processes > 1 and not self.sharded:
            sum_gradients(self.model)
        return dict(zip(losses, values.unbind(), strict=True))

    def accumulate(self, batches: list[Batch], step: int, tokens: int, examples: int) -> Losses:
        """This process's part of the gradients and losses of a step that has so many label tokens and examples."""
        # Dropout is a function of the step, so resuming needs no generator state.
        rng = np.random.default_rng([self.settings.seed, 3, step, self.accelerator.process_index])
        torch.manual_seed(rng.integers(2**63))
        self.model.train().step = step
        self.optimizer.zero_grad()
        if self.settings.train.cuda_graphs and len(batches) > 1:  # a graph's own gradients last only until its next run
            for weight in filter(lambda weight: weight.requires_grad, self.model.parameters()):
                weight.grad = torch.zeros_like(weight)
        total: Losses = {}
        with cast_once(self.model, "" if self.sharded or self.settings.train.compile else self.precision):
            for batch in batches:
                if self.settings.train.cuda_graphs:
                    torch.compiler.cudagraph_mark_step_begin()
                with self.computing():
                    each = self.model(batch.to(self.device)).losses
                losses = mean_losses({name: loss.sum() for name, loss in each.items()}, tokens, examples)
                loss = total_loss(losses, self.settings.loss_weights)
                # FSDP averages the processes' gradients, and we want their sum.
                self.scaler.scale(loss * self.accelerator.num_processes if self.sharded else loss).backward()
                total = add_losses(total, {name: part.detach() for name, part in {"loss": loss, **losses}.items()})
        return total

    def update(self, step: int) -> Metrics:
        """Clip the gradients, and move the weights."""
        optim = self.settings.optim
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule(group["peak_lr"], step)
        for name in self.thawing if step < (self.settings.train.freeze_steps or 0) else ():
            self.model.get_parameter(name).grad = None
        self.scaler.unscale_(self.optimizer)
        weights = [weight for weight in self.model.parameters() if weight.grad is not None]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if optim.clip_norm:
            nn.utils.clip_grads_with_norm_(weights, optim.clip_norm, norm)
        if optim.clip_value:
            nn.utils.clip_grad_value_(weights, optim.clip_value)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        rates = {name: self.schedule(getattr(optim, name), step) for name in ("lr", "backbone_lr")}
        return rates | {"grad_norm": full_tensor(norm)}

    def flops_per_example(self) -> float:
        """The arithmetic of one example's forward and backward pass, without padding: a mean over a few."""
        examples = self.sampler.examples(0)
        batches = [self.model.layout.collate([examples[index]]) for index in row_indices(len(examples), 4)]
        # In evaluation mode, so that a plugin with running statistics is left as it is.
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
            for batch in batches:
                with self.computing():
                    losses = self.model.eval()(batch.to(self.device)).losses
                total_loss(losses, {}).sum().backward()
        self.optimizer.zero_grad()
        return counter.get_total_flops() / len(batches)

    @contextmanager
    def evaluating(self, decoding: bool = False) -> Iterator[Model]:
        """The model in evaluation mode and uncompiled, as validation has shapes of its own."""
        with torch.compiler.set_stance("force_eager"), gathered(self.model) if decoding else nullcontext():
            if decoding:  # the answerer sets its own precision
                yield self.model.eval()
            else:
                with inference(self.model, self.precision, self.cpu_speedups):
                    yield self.model.eval()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the root waits for a backward pass


def freeze(model: Model, settings: TrainSettings) -> list[str]:
    """Freeze the weights that `train.freeze` matches. With `freeze_steps`, give their names instead."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matched = set()
    for pattern in settings.freeze:
        found = {
            id(w) for name, w in weights.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not found:
            modules = (name for name, _ in model.named_modules())
            raise UserError(f"train.freeze: no weight matches {pattern}.{suggestion(pattern, modules)}")
        matched |= found
    names = [name for name, weight in trained.items() if id(weight) in matched]
    if len(names) == len(trained):
        raise UserError("train.freeze leaves no weight to train.")
    if settings.freeze_steps:
        return names
    model.frozen = set(names)
    for name in names:
        trained[name].requires_grad_(False)
    return []


def make_optimizer(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """The optimiser: a learning rate each for pretrained and new weights, and no decay on norms and biases."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            lr = settings.backbone_lr if name.startswith("backbone.") and "lora_" not in name else settings.lr
            decay = 0 if weight.ndim < 2 or name.endswith("bias") else settings.weight_decay
            groups.setdefault((lr, decay), []).append(weight)
    options = [
        {"params": weights, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), weights in groups.items()
    ]
    optimizer = plugin("optim.optimizer", settings.optimizer, {"adamw": torch.optim.AdamW})
    ours = {"betas": settings.betas, "eps": settings.eps, "fused": True} if optimizer is torch.optim.AdamW else {}
    if not ours and (settings.betas, settings.eps) != (OptimSettings().betas, OptimSettings().eps):
        raise UserError("optim.betas and optim.eps are AdamW's. For another optimiser, set optim.optimizer.OPTION.")
    if taken := settings.optimizer_options.keys() & {"lr", "weight_decay"}:
        raise UserError(f"Set optim.{min(taken)}, not optim.optimizer.{min(taken)}.")
    bound = with_options("optim.optimizer", optimizer, settings.optimizer_options, 1, **ours, lr=settings.lr or 1e-3)
    return bound(options)


def make_schedule(
    optimizer: torch.optim.Optimizer, settings: OptimSettings, steps: int
) -> Callable[[float, int], float]:
    """The function from a peak learning rate and the number of finished steps to the next step's rate."""
    warmup = int(settings.warmup * steps)
    try:
        scheduler: Any = get_scheduler(settings.schedule, optimizer, warmup, steps, settings.schedule_options)
    except TypeError as error:
        raise UserError(f"optim.schedule_options: {error}.") from error
    factor = scheduler.lr_lambdas[0]

    def learning_rate(peak: float, step: int) -> float:
        if step < warmup:
            return peak * (factor(step + 1) if step + 1 < warmup else 1)  # no step is wasted at a rate of 0
        floor = min(settings.min_lr, peak)
        return floor + (peak - floor) * factor(step)

    return learning_rate
