"""Generating token by token with a cache: all that beam search and sampling see of a model."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from avdialog.models.attention import additive_mask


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
