"""The attention function that we register with `transformers`.

It computes what the library's own does, and serves two keyword arguments that the backbones hand down to it:
`watcher` is shown the queries and keys, and `shared` holds keys that several hypotheses have in common.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from avdialog.models.graphs import at_least_float32

IMPLEMENTATION = "avdialog"
# Not cuDNN's, which recent GPUs prefer: it compiles a plan for each new shape, and our batches have hundreds.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Watcher(Protocol):
    def see(self, module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None: ...


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    watcher: Watcher | None = None,
    shared: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Queries [R, heads, Q, d] give [R, Q, heads, d]."""
    if shared is not None and shared.serves(module):
        return shared.attend(module, query, key, value, scaling), None
    if watcher is not None:
        watcher.see(module, query, key, attention_mask, scaling)
    key, value = for_each_head(key, query), for_each_head(value, query)
    causal = bool(getattr(module, "is_causal", False)) and attention_mask is None and query.shape[2] > 1
    if dropout and query.device.type == "cpu":
        # The CPU has no fused kernel with dropout, and torch's fallback converts everything to float32.
        scores = (query * scaling) @ key.mT
        if causal:
            attention_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attention_mask is not None:
            scores += additive(attention_mask, scores.dtype)
        output = F.dropout(scores.softmax(-1), dropout) @ value
    else:
        with sdpa_kernel(BACKENDS):
            output = F.scaled_dot_product_attention(
                query, key, value, attention_mask, dropout_p=dropout, is_causal=causal, scale=scaling
            )
    return output.transpose(1, 2).contiguous(), None


def for_each_head(keys: Tensor, query: Tensor) -> Tensor:
    """Grouped-query attention has fewer heads of keys and values than of queries."""
    repeats = query.shape[1] // keys.shape[1]
    return keys if repeats == 1 else keys.repeat_interleave(repeats, dim=1)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


@torch.no_grad()
def mean_probabilities(query: Tensor, key: Tensor, visible: Tensor, scaling: float) -> Tensor:
    """A few rows of the attention matrix, averaged over heads: [E, Q, L]. `visible` broadcasts to that."""
    scores = at_least_float32(query.to(key.dtype) @ for_each_head(key, query).mT) * scaling
    return scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1).mean(1)


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
