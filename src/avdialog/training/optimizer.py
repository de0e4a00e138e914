"""The optimiser, and the schedule of its learning rates."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import OptimSettings
from avdialog.errors import UserError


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
        is_pretrained = name.startswith("backbone.") and "lora_" not in name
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
