"""One optimiser step, the same on one process or many. Nothing in it waits for the device."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from transformers import get_scheduler
from transformers.modeling_layers import GradientCheckpointingLayer

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import LOSS_WEIGHTS, OptimSettings, Settings, TrainSettings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Batch, Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError, suggestion
from avdialog.inference.generator import inference
from avdialog.models.mst_mixer import Model, add_losses, total_loss
from avdialog.models.outputs import Losses
from avdialog.runtime.devices import (
    copy_from_first_process,
    full_tensor,
    gathered,
    release_memory,
    release_root,
    shard,
    sum_gradients,
    sum_on_host,
    sum_over_processes,
)
from avdialog.runtime.execution import cast_once, choose_precision, compile_methods, compute_dtype, computing
from avdialog.runtime.memory import fits_batch, halved, is_out_of_memory
from avdialog.training.freezing import freeze, widen_unfrozen
from avdialog.training.objectives import Counts, make_objective

log = logging.getLogger(__name__)

Metrics = dict[str, Any]  # numbers, or tensors of one number that are still on the device

_DROPOUT = 3  # its entry in a step's seed; the sampler's uses have 0 to 2


def check_loss_weights(settings: Settings, losses: Collection[str]) -> None:
    """Refuse a weight for a loss that nothing returns, which would do nothing."""
    for name in sorted(settings.loss_weights.keys() - LOSS_WEIGHTS.keys() - set(losses)):
        hint = suggestion(name, losses) or f" It has: {', '.join(losses)}."
        raise UserError(f"loss_weights.{name}: the model has no such loss.{hint}")


@torch.no_grad()
def losses_that_compare_examples(model: Model, dataset: DialogDataset) -> list[str]:
    """The user's losses that give a few examples other values together than alone."""

    def losses_of(examples: list[Example]) -> Losses:
        return model(model.layout.collate(examples).to(model.device)).losses

    examples = [dataset.example(index) for index in row_indices(len(dataset), 4)]
    together = losses_of(examples)
    alone = [losses_of([example]) for example in examples]
    tolerance = 1e-3 if compute_dtype(model.device, torch.float32) == torch.float32 else 0.05  # half precision rounds
    dependent = []
    for name in sorted(together.keys() - LOSS_WEIGHTS.keys()):
        sum_alone = torch.cat([losses[name] for losses in alone]).sum()
        if not torch.isclose(together[name].sum(), sum_alone, rtol=tolerance, atol=1e-6):
            dependent.append(name)
    return dependent


def _trained_on(losses: Losses) -> Losses:
    """An objective's values without those that are only logged."""
    if not isinstance(losses, dict) or not all(getattr(value, "ndim", None) == 0 for value in losses.values()):
        raise UserError("An objective's `losses` must give a dict of tensors that are each one number, such as a sum.")
    trained = {name: value for name, value in losses.items() if "/" not in name}
    if not trained:
        raise UserError("An objective's `losses` must give a loss to train on, whose name has no slash.")
    return trained


class Trainer:
    """A model on its devices, with its objective and optimiser."""

    def __init__(self, model: Model, settings: Settings, sampler: StepSampler, accelerator: Accelerator) -> None:
        self.model = model
        self.settings = settings
        self.sampler = sampler
        self.accelerator = accelerator
        self.device = accelerator.device
        self.precision = choose_precision(settings.train.precision, self.device)
        self.sharded = is_sharded(settings.train, accelerator)
        if self.fits_batch:
            sampler.batch_size = sampler.largest_share

        if self.precision == "float64":
            model.double()
        self.frozen_at_first = freeze(model, settings.train)
        self.recomputes = False
        wanted = settings.train.checkpoint_activations
        # A sharded run cannot find out by trying, and is sharded because memory is short.
        if wanted is True or (wanted == "auto" and self.sharded and can_recompute(model)):
            self.recompute_layers()
        prepare_model(model, settings.train, accelerator, self.precision)
        self.objective = make_objective(model, settings, sampler)
        self.optimizer = make_optimizer(model, settings.optim)
        self.schedule = make_schedule(self.optimizer, settings.optim, len(sampler))
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")

    @property
    def fits_batch(self) -> bool:
        """Whether a batch is as large as fits in memory: the whole step at first, and halved whenever that fails."""
        # When sharded, every batch is a meeting of all processes, so one of them cannot start over by itself.
        return not self.sharded and fits_batch(self.settings.train, self.device)

    @property
    def fits_recomputing(self) -> bool:
        """Whether the layers are computed twice from when the smallest batch is found not to fit otherwise."""
        return self.settings.train.checkpoint_activations == "auto" and not self.sharded and can_recompute(self.model)

    def recompute_layers(self) -> None:
        """Activation checkpointing: from now on, the backward pass computes each of the backbone's layers again."""
        if not can_recompute(self.model):
            raise UserError("This backbone has no activation checkpointing. Set train.checkpoint_activations=auto.")
        options: dict[str, Any] = {"use_reentrant": False}
        if not self.settings.train.compile:  # it must do so with the same kernels
            options["context_fn"] = lambda: (nullcontext(), self.computing())
        self.model.backbone.activation_checkpointing_enable(options)
        self.model.backbone.disable_input_require_grads()
        self.recomputes = True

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
        """Set the gradients of the step's loss, and give its parts. Out of memory, try again with less."""
        counts = self.objective.counts(batches)
        totals = dict(zip(counts, sum_on_host(*counts.values()), strict=True))
        widen_unfrozen(self.model, self.sharded)
        while True:
            size = min(len(batches[0]), self.sampler.batch_size)
            can_halve = self.fits_batch and size > 1
            try:
                losses = self.accumulate(self.objective.completed(batches), step, totals)
                break
            except RuntimeError as error:
                can_use_less = can_halve or (self.fits_recomputing and not self.recomputes)
                if not (is_out_of_memory(error) and can_use_less):
                    raise
            self.optimizer.zero_grad()
            release_memory()  # outside `except`, where the error would still hold the tensors
            if can_halve:
                self._halve_batch(size)
            else:
                log.info("A batch of %d does not fit in memory, so the layers are computed twice from now on.", size)
                self.recompute_layers()
            batches = self.objective.cut_again(step)

        values = torch.stack(list(losses.values()))
        sum_over_processes([values])
        if self.accelerator.num_processes > 1 and not self.sharded:
            sum_gradients(self.model)
        return dict(zip(losses, values.unbind(), strict=True))

    def _halve_batch(self, too_large: int) -> None:
        if self.settings.code_that_sees_batches():
            with self.evaluating() as model:
                dependent = losses_that_compare_examples(model, self.sampler.datasets[0])
            if dependent:
                raise UserError(
                    f"A batch of {too_large} does not fit in memory, and a smaller one would change the loss "
                    f"{dependent[0]}, which compares a batch's examples. Choose one with train.batch_size."
                )
        self.sampler.batch_size = halved(too_large)

    def accumulate(self, batches: list[Batch], step: int, totals: Counts) -> Losses:
        """Gradient accumulation: this process's part of the step's gradients and losses."""
        train = self.settings.train
        # Dropout is a function of the step, so resuming needs no generator state.
        rng = np.random.default_rng([self.settings.seed, _DROPOUT, step, self.accelerator.process_index])
        torch.manual_seed(rng.integers(2**63))
        self.model.train()
        self.model.step = step
        self.optimizer.zero_grad()
        if train.cuda_graphs and len(batches) > 1:  # a graph's own gradients last only until its next run
            for weight in self.model.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None

        total: Losses = {}
        with ExitStack() as stack:
            if not (self.sharded or train.compile):
                stack.enter_context(cast_once(self.model, self.precision))
            for batch in batches:
                total = add_losses(total, self._forward_and_backward(batch, totals))
        return total

    def _forward_and_backward(self, batch: Batch, totals: Counts) -> Losses:
        if self.settings.train.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.computing():
            losses = self.objective.losses(batch.to(self.device), totals)
        trained = _trained_on(losses)
        check_loss_weights(self.settings, trained)
        loss = total_loss(trained, self.settings.loss_weights)
        # FSDP averages the processes' gradients, and we want their sum.
        summed = loss * self.accelerator.num_processes if self.sharded else loss
        self.scaler.scale(summed).backward()
        return {name: value.detach() for name, value in {"loss": loss, **losses}.items()}

    def update(self, step: int) -> Metrics:
        """Clip the gradients, and move the weights."""
        optim = self.settings.optim
        if step < (self.settings.train.freeze_steps or 0):
            for name in self.frozen_at_first:
                self.model.get_parameter(name).grad = None
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.grad is not None}
        self._add_unfrozen(weights)
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule(group["peak_lr"], step)

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([weight.grad for weight in weights.values() if weight.grad is not None])
        if optim.clip_norm:
            nn.utils.clip_grads_with_norm_(weights.values(), optim.clip_norm, norm)
        if optim.clip_value:
            nn.utils.clip_grad_value_(weights.values(), optim.clip_value)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {
            "lr": self.schedule(optim.lr, step),
            "backbone_lr": self.schedule(optim.backbone_lr, step),
            "grad_norm": full_tensor(norm),
        }

    def _add_unfrozen(self, weights: dict[str, nn.Parameter]) -> None:
        """Give the optimiser those of the weights that were frozen when it was made."""
        known = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        unfrozen = [(name, weight) for name, weight in weights.items() if id(weight) not in known]
        for group in parameter_groups(unfrozen, self.settings.optim):
            self.optimizer.add_param_group(group)

    @contextmanager
    def evaluating(self, decoding: bool = False) -> Iterator[Model]:
        """The model in evaluation mode and uncompiled, as validation has shapes of its own."""
        with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
            if decoding:  # the generator sets its own precision
                stack.enter_context(gathered(self.model))
            else:
                stack.enter_context(inference(self.model, self.precision, self.cpu_speedups))
            yield self.model.eval()
        release_root(self.model)


# The optimiser, and the schedule of its learning rates.


def make_optimizer(model: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """The optimiser of the weights that need a gradient now."""
    optimizer_class = plugin("optim.optimizer", settings.optimizer, {"adamw": torch.optim.AdamW})
    offered: dict[str, Any] = {"lr": settings.lr or 1e-3}  # each group has its own, but some classes refuse 0
    defaults = OptimSettings()
    if optimizer_class is torch.optim.AdamW:
        offered |= {"betas": settings.betas, "eps": settings.eps, "fused": True}
    elif settings.betas != defaults.betas or settings.eps != defaults.eps:
        raise UserError("optim.betas and optim.eps are AdamW's. For another optimiser, set optim.optimizer.OPTION.")
    for name in ("lr", "weight_decay"):
        if name in settings.optimizer_options:
            raise UserError(f"Set optim.{name}, not optim.optimizer.{name}.")

    make = with_options("optim.optimizer", optimizer_class, settings.optimizer_options, 1, **offered)
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    return make(parameter_groups(trained, settings))


def parameter_groups(weights: Iterable[tuple[str, nn.Parameter]], settings: OptimSettings) -> list[dict[str, Any]]:
    """A learning rate each for pretrained and new weights, and no decay on norms and biases."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, weight in weights:
        is_pretrained = name.startswith("backbone.") and not name.startswith("backbone.own.") and "lora_" not in name
        is_norm_or_bias = weight.ndim < 2 or name.endswith("bias")
        lr = settings.backbone_lr if is_pretrained else settings.lr
        decay = 0 if is_norm_or_bias else settings.weight_decay
        group = groups.setdefault((lr, decay), {"params": [], "lr": lr, "peak_lr": lr, "weight_decay": decay})
        group["params"].append(weight)
    return list(groups.values())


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
        if step + 1 < warmup:
            return peak * factor(step + 1)  # one ahead, so that no step is wasted at a rate of 0
        if step < warmup:
            return peak
        lowest = min(settings.min_lr, peak)
        return lowest + (peak - lowest) * factor(step)

    return learning_rate


# What is applied to a model from outside, for training: compiling and sharding.


def prepare_model(model: Model, settings: TrainSettings, accelerator: Accelerator, precision: str) -> None:
    """Put the model on its devices, as the settings ask."""
    if settings.compile:
        _compile(model, settings.cuda_graphs)
    if is_sharded(settings, accelerator):
        _shard(model, accelerator, precision)
    else:
        model.to(accelerator.device)
        weights = model.named_parameters()
        copy_from_first_process(weight for name, weight in weights if name not in model.pretrained_weights)


def is_sharded(settings: TrainSettings, accelerator: Accelerator) -> bool:
    return settings.parallel == "fsdp" and accelerator.num_processes > 1


def _backbone_layers(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def can_recompute(model: Model) -> bool:
    return getattr(model.backbone, "supports_gradient_checkpointing", False)


def _compile(model: Model, cuda_graphs: bool) -> None:
    methods: list[tuple[nn.Module, str]] = []
    if model.tracker:
        methods += [(model.tracker, name) for name in ("track", "mix", "write_back")]
    methods += [(layer, "forward") for layer in _backbone_layers(model)]
    compile_methods(methods, cuda_graphs)


def _shard(model: Model, accelerator: Accelerator, precision: str) -> None:
    # A first layer stays gathered, as in T5 it holds the position bias of all.
    first_layers = {stack[0] for stack in model.backbone.modules() if isinstance(stack, nn.ModuleList) and len(stack)}
    shard(model, [layer for layer in _backbone_layers(model) if layer not in first_layers], accelerator, precision)


@contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """Use only kernels that repeat to the last bit, if that is wanted, and then leave torch as it was."""
    if not wanted:
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    variable = "CUBLAS_WORKSPACE_CONFIG"
    was_set = variable in os.environ
    os.environ.setdefault(variable, ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        if not was_set:
            del os.environ[variable]
