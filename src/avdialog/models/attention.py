"""Attention as the backbones' layers run it, its masks, and the few rows of probabilities that we read.

The layers compute all of a batch's tokens as one flat sequence. Only attention knows which example each belongs to.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from avdialog.data.packing import Packing, take
from avdialog.models.cpu_attention import attention_with_dropout
from avdialog.runtime.execution import HALF_TYPES, at_least_float32, compute_dtype

IMPLEMENTATION = "avdialog"  # the name that `attention` is registered under with `transformers`


class FlatMask:
    """What a layer is given in place of its mask, when its queries and keys are flat."""

    def __init__(self, queries: Packing, keys: Packing, mask: Tensor | None, is_plain: bool = False) -> None:
        """`mask` is the additive one of the padded examples, or None for a causal one.

        A plain one hides no more than padding, or than what comes later.
        """
        self.queries = queries
        self.keys = keys
        self.mask = mask
        self.is_plain = is_plain
        self.query_index = _example_and_position(queries)
        self.key_index = self.query_index if keys is queries else _example_and_position(keys)

    @classmethod
    def whole(cls, queries: Packing, keys: Packing, dtype: torch.dtype) -> "FlatMask":
        """Each query sees all the keys of its example."""
        return cls(queries, keys, additive_mask(keys.mask[:, None, None], dtype), is_plain=True)

    @classmethod
    def causal(cls, tokens: Packing, branches: Tensor | None, dtype: torch.dtype) -> "FlatMask":
        """Each token sees those before it, but none of another answer. Padding comes last, and so needs no mask."""
        if branches is None:
            return cls(tokens, tokens, None, is_plain=True)
        return cls(tokens, tokens, branching_mask(branches, dtype))


def _example_and_position(packing: Packing) -> tuple[Tensor, Tensor]:
    """Of each row. They index a padded tensor whatever its order in memory, which `places` would first copy."""
    length = packing.mask.shape[1]
    return packing.places // length, packing.places % length


class Watch:
    """Given to a layer as `watch`, it keeps the probabilities of each attention there, averaged over heads."""

    def __init__(self, positions: Tensor | None = None) -> None:
        """`positions` [E, Q] are the queries to watch, if not all."""
        self.positions = positions
        self.probabilities: list[Tensor] = []  # each [E, Q, keys]

    @torch.no_grad()
    def record(self, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        examples, _, length, _ = query.shape
        positions = self.positions
        if positions is None:
            positions = torch.arange(length, device=query.device).expand(examples, -1)
        watched = positions[:, None, :, None]
        if mask is None:
            mask = additive_mask(torch.arange(key.shape[2], device=key.device) <= watched, query.dtype)
        elif mask.shape[2] > 1:
            mask = mask.take_along_dim(watched, 2)
        self.probabilities.append(attention_probabilities(query.take_along_dim(watched, 2), key, mask, scaling))


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: FlatMask | Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attention on [1, heads, tokens, d] with a `FlatMask`, and else on [E, heads, positions, d]."""
    if not isinstance(mask, FlatMask):
        return _padded_attention(module, query, key, value, mask, **options), None

    dtype = compute_dtype(value.device, value.dtype)
    query, key, value = (heads.squeeze(0).transpose(0, 1).to(dtype) for heads in (query, key, value))
    if _fits_varlen_kernel(query, mask, options):
        return _varlen_attention(query, key, value, mask, options["scaling"])[None], None

    query = _Pad.apply(query, mask.queries.rows, *mask.query_index).transpose(1, 2)
    key = _Pad.apply(key, mask.keys.rows, *mask.key_index).transpose(1, 2)
    value = _Pad.apply(value, mask.keys.rows, *mask.key_index).transpose(1, 2)
    output = _padded_attention(module, query, key, value, mask.mask, **options)
    return _Unpad.apply(output, *mask.query_index)[None], None


AttentionInterface.register(IMPLEMENTATION, attention)


def _fits_varlen_kernel(query: Tensor, mask: FlatMask, options: dict[str, Any]) -> bool:
    """Whether torch's FlashAttention for unequal lengths can do it. That has no dropout, bias or mask of our own."""
    needs_more = options.get("dropout") or options.get("position_bias") is not None or options.get("watch")
    return mask.is_plain and not needs_more and has_varlen_kernel(query)


def has_varlen_kernel(query: Tensor) -> bool:
    """It is for half precision on Ampere and later cards, and for heads of the widths that all of those take."""
    width = query.shape[-1]
    takes_query = query.dtype in HALF_TYPES.values() and width % 8 == 0 and width <= 128
    return query.is_cuda and takes_query and _has_flash_attention(query.device.index)


@torch.compiler.assume_constant_result
def _has_flash_attention(card: int) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return is_built and torch.cuda.get_device_capability(card) >= (8, 0)


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, mask: FlatMask, scaling: float) -> Tensor:
    """Attention on flat [tokens, heads, d]."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1:  # only recent releases of the kernel take grouped queries
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
    bounds = mask.queries.bounds, mask.keys.bounds
    longest = mask.queries.mask.shape[1], mask.keys.mask.shape[1]
    window = (-1, 0) if mask.mask is None else (-1, -1)  # how far it looks back and ahead, where -1 is no limit
    output: Any = varlen_attn(query, key, value, *bounds, *longest, scale=scaling, window_size=window)
    return output


class _Pad(torch.autograd.Function):
    """[N, …] -> [E, L, …]. Padding is hidden or dropped, and so has no gradient: the way back needs no sums."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, rows: Tensor, examples: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(examples, positions)
        return take(flat, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        examples, positions = ctx.saved_tensors
        return gradient[examples, positions], None, None, None


class _Unpad(torch.autograd.Function):
    """[E, L, …] -> [N, …]. No position is taken twice, so again the way back needs no sums."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, examples: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(examples, positions)
        ctx.shape = padded.shape
        return padded[examples, positions]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        padded = gradient.new_zeros(ctx.shape)
        return padded.index_put_(ctx.saved_tensors, gradient), None, None


def _padded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    watch: Watch | None = None,
    **options: Any,
) -> Tensor:
    """[E, positions, heads, d] by the fused attention of `transformers`, unless that would copy much, or not fuse."""
    rows, heads, length, _ = query.shape
    key_heads = key.shape[1]
    groups = heads // key_heads  # the query heads that share each key head
    scaling = options["scaling"]
    dropout = options.get("dropout", 0)
    if mask is not None and options.get("position_bias") is not None:  # T5's
        # The bias has its heads last in memory, and the fused kernels need the keys there.
        mask = (mask + options.pop("position_bias").to(mask.dtype)).contiguous()
    if watch:
        watch.record(query, key, mask, scaling)
    if mask is not None and groups > 1 and length < key.shape[2]:
        # Decoding with grouped-query attention. A group's heads run as more queries, so the cache is not repeated.
        grouped = query.reshape(rows, key_heads, groups * length, -1)
        output = F.scaled_dot_product_attention(grouped, key, value, mask.repeat(1, 1, groups, 1), scale=scaling)
        output = output.reshape(rows, heads, length, -1)
    elif mask is not None and groups == 1 and dropout and query.device.type == "cpu":
        output = attention_with_dropout(query, key, value, mask, scaling, dropout)
    elif mask is None and groups > 1 and query.is_cuda and compute_dtype(key.device, key.dtype) != torch.bfloat16:
        # Only FlashAttention takes grouped queries, and it runs neither in float32 nor on cards without bfloat16.
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
        output = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=length > 1, scale=scaling)
    else:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    return output.transpose(1, 2)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible`, and -inf elsewhere, in the type that attention runs in, so that no layer converts it."""
    mask = torch.zeros_like(visible, dtype=compute_dtype(visible.device, dtype))
    return mask.masked_fill_(~visible, -torch.inf)


def branching_mask(branches: Tensor, dtype: torch.dtype) -> Tensor:
    """The causal mask [E, 1, L, L] in which each of several answers sees only itself and the prompt, branch 0."""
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


# Generating token by token with a cache: all that beam search and sampling see of a model.


class Decoder(ABC):
    """B hypotheses for each of E examples, extended one token at a time."""

    log_probs: Tensor  # [E, B, vocabulary], of each hypothesis's next token
    offsets: Tensor  # [E, B, 1], what turns those back into logits

    def predict(self, logits: Tensor) -> None:
        """Take up the logits [E, B, vocabulary] of each hypothesis's next token."""
        self.log_probs = logits.log_softmax(-1)
        self.offsets = logits[..., :1] - self.log_probs[..., :1]

    @abstractmethod
    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Go on with new hypotheses: each of `tokens` [E, B] appended to the present one that `parents` names."""

    @abstractmethod
    def keep(self, examples: Tensor) -> None:
        """Drop all examples but these, before the next `extend`."""


class TreeDecoder(Decoder):
    """An example's hypotheses run as B positions of one sequence, and a mask shows each its own ancestors.

    So the input's keys are kept once for all of them, and choosing hypotheses never copies the cache.
    """

    def __init__(self, cache: Any, visible: Tensor) -> None:
        """`visible` [E, keys] marks the keys in the cache that the first hypothesis attends to."""
        self.cache = cache
        self.visible = visible[:, None]  # [E, B, keys]
        self.length = 0

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        examples, hypotheses = tokens.shape
        ancestors = self.visible.take_along_dim(parents[..., None], 1)
        itself = torch.eye(hypotheses, dtype=torch.bool, device=tokens.device).expand(examples, -1, -1)
        self.visible = torch.cat([ancestors, itself], -1)
        attention_mask = additive_mask(self.visible[:, None], self.dtype)
        self.predict(self.logits(tokens, attention_mask))
        self.length += 1

    def keep(self, examples: Tensor) -> None:
        self.cache.batch_select_indices(examples)
        self.visible = self.visible[examples]

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type of the model's hidden states."""

    @abstractmethod
    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """Run one more token of each hypothesis, after `length` earlier ones, through the model and its cache."""
