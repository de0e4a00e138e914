"""AdamW, its groups of weights, and its schedule."""

from typing import Any

import torch
from torch import nn

from avdialog.config.settings import OptimSettings


def make_optimizer(model: nn.Module, settings: OptimSettings) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            pretrained = name.startswith("backbone.") and "lora_" not in name
            is_norm_or_bias = weight.ndim < 2 or name.endswith("bias")
            key = (
                settings.backbone_rate if pretrained else settings.rate,
                0 if is_norm_or_bias else settings.weight_decay,
            )
            groups.setdefault(key, []).append(weight)
    options: list[dict[str, Any]] = [
        {"params": weights, "lr": rate, "peak": rate, "weight_decay": decay}
        for (rate, decay), weights in groups.items()
    ]
    return torch.optim.AdamW(options, fused=True)


def learning_rate(peak: float, step: int, total: int, settings: OptimSettings) -> float:
    """The rate of the step that follows `step` finished ones. No step is wasted at a rate of 0."""
    warmup = int(settings.warmup * total)
    if step < warmup:
        return peak * (step + 1) / warmup
    floor = min(settings.min_rate, peak)
    return floor + (peak - floor) * (total - step) / (total - warmup)
