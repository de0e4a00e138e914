"""Attention as the backbones' layers run it, its masks, and the few rows of probabilities that we read."""

from abc import ABC, abstractmethod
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
    """The fused attention of `transformers`, except where that would copy large tensors, or not be fused."""
    rows, heads, length, _ = query.shape
    key_heads = key.shape[1]
    groups = heads // key_heads  # the query heads that share each key head
    scaling = options["scaling"]
    dropout = options.get("dropout", 0)
    if mask is not None and options.get("position_bias") is not None:  # T5's
        # The bias has its heads last in memory, and the fused kernels need the keys there.
        mask = (mask + options.pop("position_bias").to(mask.dtype)).contiguous()
    if mask is not None and groups > 1 and length < key.shape[2]:
        # Decoding with grouped-query attention. A group's heads run as more queries, so the cache is not repeated.
        grouped = query.reshape(rows, key_heads, groups * length, -1)
        output = F.scaled_dot_product_attention(grouped, key, value, mask.repeat(1, 1, groups, 1), scale=scaling)
        output = output.reshape(rows, heads, length, -1)
    elif mask is not None and groups == 1 and dropout and query.device.type == "cpu":
        # Dropout on a CPU, for which torch would convert everything to float32.
        probabilities = torch.add(mask, query @ key.mT, alpha=scaling).softmax(-1)
        probabilities, _ = torch.native_dropout(probabilities, dropout, True)
        output = probabilities @ value
    elif mask is None and groups > 1 and query.is_cuda and compute_dtype(key.device, key.dtype) != torch.bfloat16:
        # Only FlashAttention takes grouped queries, and it runs neither in float32 nor on cards without bfloat16.
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
        output = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=length > 1, scale=scaling)
    else:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return output.transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, attention)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible`, and -inf elsewhere, in the type that attention runs in, so that no layer converts it."""
    mask = torch.zeros_like(visible, dtype=compute_dtype(visible.device, dtype))
    return mask.masked_fill_(~visible, -torch.inf)


def branching_mask(branches: Tensor, dtype: torch.dtype) -> Tensor:
    """The causal mask [R, 1, L, L] in which each of several answers sees only itself and the prompt, branch 0."""
    length = branches.shape[1]
    causal = torch.ones(length, length, dtype=torch.bool, device=branches.device).tril()
    keys = branches[:, None]
    return additive_mask((causal & ((keys == 0) | (keys == branches[..., None])))[:, None], dtype)


def attention_probabilities(query: Tensor, key: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """softmax(q kᵀ) averaged over heads, [E, Q, L], from queries [E, heads, Q, d] and keys [E, key heads, L, d]."""
    examples, heads, queries, _ = query.shape
    key_heads = key.shape[1]
    grouped = query.unflatten(1, (key_heads, -1)).flatten(2, 3)  # heads that share keys run as more queries
    scores = at_least_float32(grouped.to(key.dtype) @ key.mT).view(examples, heads, queries, -1)
    return (scores * scaling + mask).softmax(-1).mean(1)


def split_heads(projected: Tensor, heads: int) -> Tensor:
    """[E, L, heads·d] -> [E, heads, L, d]"""
    return projected.unflatten(-1, (heads, -1)).transpose(1, 2)


# Generating token by token with a cache: all that beam search and sampling see of a model.


class Decoder(ABC):
    """B hypotheses for each of E examples, extended one token at a time.

    An example's hypotheses run as B positions of one sequence, and a mask shows each its own ancestors. So the
    input's keys are kept once for all of them, and choosing hypotheses never copies the cache.
    """

    log_probs: Tensor  # [E, B, vocabulary], of each hypothesis's next token
    offsets: Tensor  # [E, B, 1], what turns those back into logits

    def __init__(self, cache: Any, visible: Tensor) -> None:
        """`visible` [E, keys] marks the keys in the cache that the first hypothesis attends to."""
        self.cache = cache
        self.visible = visible[:, None]  # [E, B, keys]
        self.length = 0

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Go on with new hypotheses: each of `tokens` [E, B] appended to the present one that `parents` names."""
        examples, hypotheses = tokens.shape
        ancestors = self.visible.take_along_dim(parents[..., None], 1)
        itself = torch.eye(hypotheses, dtype=torch.bool, device=tokens.device).expand(examples, -1, -1)
        self.visible = torch.cat([ancestors, itself], -1)
        attention_mask = additive_mask(self.visible[:, None], self.dtype)
        self.predict(self.logits(tokens, attention_mask))
        self.length += 1

    def predict(self, logits: Tensor) -> None:
        """Take up the logits [E, B, vocabulary] of each hypothesis's next token."""
        self.log_probs = logits.log_softmax(-1)
        self.offsets = logits[..., :1] - self.log_probs[..., :1]

    def keep(self, examples: Tensor) -> None:
        """Drop all examples but these, before the next `extend`."""
        self.cache.batch_select_indices(examples)
        self.visible = self.visible[examples]

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type of the model's hidden states."""

    @abstractmethod
    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """Run one more token of each hypothesis, after `length` earlier ones, through the model and its cache."""
