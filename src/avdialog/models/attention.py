"""Attention as the backbones' layers run it, its masks, and the few rows of probabilities that we read."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from avdialog.runtime.execution import at_least_float32, compute_dtype

IMPLEMENTATION = "avdialog"  # the name that `attention` is registered under with `transformers`


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """The library's fused attention, except in two cases in which it has no fused kernel and would copy a lot."""
    rows, heads, length, _ = query.shape
    scaling, dropout, groups = options["scaling"], options.get("dropout", 0), heads // key.shape[1]
    if mask is not None and options.get("position_bias") is not None:  # T5's
        mask = mask + options.pop("position_bias").to(mask.dtype)
    if mask is not None and groups > 1 and length < key.shape[2]:
        # Decoding with heads that share keys: they become more queries, so the cache is not repeated for each.
        grouped = query.reshape(rows, key.shape[1], groups * length, -1)
        output = F.scaled_dot_product_attention(grouped, key, value, mask.repeat(1, 1, groups, 1), scale=scaling)
        output = output.reshape(rows, heads, length, -1)
    elif mask is not None and groups == 1 and dropout and query.device.type == "cpu":
        # Dropout on a CPU, for which torch would convert everything to float32.
        probabilities = torch.add(mask, query @ key.mT, alpha=scaling).softmax(-1)
        output = torch.native_dropout(probabilities, dropout, True)[0] @ value
    else:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, attention)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible`, and -inf elsewhere, in the type that attention runs in, so that no layer converts it."""
    mask = torch.zeros_like(visible, dtype=compute_dtype(visible.device, dtype))
    return mask.masked_fill_(~visible, -torch.inf)


def attention_probabilities(query: Tensor, key: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """softmax(q kᵀ) averaged over heads, [E, Q, L], from queries [E, heads, Q, d] and keys [E, key heads, L, d]."""
    scores = query.unflatten(1, (key.shape[1], -1)).flatten(2, 3).to(key.dtype) @ key.mT  # heads may share keys
    return (at_least_float32(scores).view(*query.shape[:3], -1) * scaling + mask).softmax(-1).mean(1)
