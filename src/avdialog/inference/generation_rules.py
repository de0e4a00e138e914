"""What a pretrained model's own generation settings ask of a search, so that ours finds what `generate` would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from avdialog.models.decoder import Decoder


class GenerationRules:
    """A model's end tokens, suppressed tokens and penalties on repeats, for one batch of prompts."""

    def __init__(self, config: Any, prompts: Sequence[list[int]], added_ids: list[int], beams: int) -> None:
        """`config` is the model's `generation_config`, and `added_ids` are our tokens, which the model never had."""
        ends = config.eos_token_id
        self.end_ids: list[int] = [ends] if isinstance(ends, int) else ends or []
        self.added_ids = added_ids
        self.suppressed: list[int] = config.suppress_tokens or []
        self.is_greedy = beams == 1
        self.penalties = LogitsProcessorList()
        if config.repetition_penalty not in (None, 1):
            self.penalties.append(RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
        if config.no_repeat_ngram_size:
            self.penalties.append(NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        longest = max(map(len, prompts))
        self.prompts = torch.tensor([added_ids[:1] * (longest - len(ids)) + ids for ids in prompts])

    def log_probs(self, decoder: Decoder, examples: Tensor, written: Tensor) -> Tensor:
        """The scores [E, B, vocabulary] of the next token, after the `written` ones [E, B, length] of some examples."""
        scores = decoder.log_probs + decoder.offsets
        scores[..., self.added_ids] = -torch.inf
        if not self.is_greedy:  # the library penalises logits in greedy decoding, and log-probabilities in a search
            scores = scores.log_softmax(-1)
        scores[..., self.suppressed] = -torch.inf
        if not self.penalties:
            return scores
        prompts = self.prompts.to(written.device)[examples, None].expand(-1, written.shape[1], -1)
        so_far: Any = torch.cat([prompts, written], -1).flatten(0, 1)
        flat: Any = scores.flatten(0, 1)
        return self.penalties(so_far, flat).view_as(scores)
