"""What is applied to a model from outside, for training: activation checkpointing, compiling and sharding."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from avdialog.config.settings import TrainSettings
from avdialog.models.mst_mixer import Model
from avdialog.runtime.execution import compile_methods
from avdialog.runtime.parallel import copy_from_first_process, shard

Context = Callable[[], AbstractContextManager[None]]


def prepare_model(
    model: Model, settings: TrainSettings, accelerator: Accelerator, precision: str, computing: Context
) -> None:
    """Put the model on its devices, as the settings ask. `computing` is the context of its forward passes."""
    if settings.checkpoint_activations:
        _checkpoint_activations(model, None if settings.compile else computing)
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


def _checkpoint_activations(model: Model, computing: Context | None) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if computing:  # the backward pass must compute a layer again with the same kernels
        options["context_fn"] = lambda: (nullcontext(), computing())
    model.backbone.activation_checkpointing_enable(options)
    model.backbone.disable_input_require_grads()
    for module in model.backbone.modules():  # T5's would then ask for a gradient that nothing needs
        if type(module).__name__ == "T5Attention":
            module.gradient_checkpointing = False


def _compile(model: Model, cuda_graphs: bool) -> None:
    methods: list[tuple[nn.Module, str]] = []
    if model.tracker:
        methods += [(model.tracker, name) for name in ("track", "mix", "write_back")]
    methods += [(layer, "forward") for layer in _backbone_layers(model)]
    compile_methods(methods, cuda_graphs)


def _shard(model: Model, accelerator: Accelerator, precision: str) -> None:
    # Tracking calls the projections of the layer before the mixer by themselves, so those stay gathered.
    # So does the first layer, which in T5 holds the position bias of all.
    gathered = {model.layers[0]}
    gathered |= {model.layers[index - 1] for index in model.mixed_layers if index > 0}
    shard(model, [layer for layer in _backbone_layers(model) if layer not in gathered], accelerator, precision)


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
