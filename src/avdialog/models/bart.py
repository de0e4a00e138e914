"""BART as the backbone: the mixer runs in the encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from avdialog.data.batch import IGNORED, Batch
from avdialog.data.layout import BartLayout
from avdialog.models.kernels import fast_kernels
from avdialog.models.model import Decoder, Model, Pass
from avdialog.models.shared_keys import SharedKeys


class BartModel(Model):
    auto_class = AutoModelForSeq2SeqLM
    layout_class = BartLayout

    @property
    def input_layers(self) -> nn.ModuleList:
        return self.backbone.model.encoder.layers

    @property
    def answer_attention(self) -> list[nn.Module]:
        return [layer.encoder_attn for layer in self.backbone.model.decoder.layers]

    def visible_from(self, batch: Batch, rows: Tensor, positions: Tensor) -> Tensor:
        return batch.mask[rows, None, :]

    def encode(self, current: Pass) -> Tensor:
        batch = current.batch
        encoder = self.backbone.model.encoder
        return encoder(inputs_embeds=self.embed(batch), attention_mask=batch.mask, watcher=current).last_hidden_state

    def answer_states(self, current: Pass) -> Tensor:
        batch = current.batch
        previous = batch.labels.masked_fill(batch.labels == IGNORED, self.layout.pad_id).roll(1, dims=1)
        previous[:, 0] = self.layout.end_id  # the decoder starts from </s>, with no <s>
        return self.backbone.model.decoder(
            input_ids=previous,
            encoder_hidden_states=self.encode(current),
            encoder_attention_mask=batch.mask,
            use_cache=False,
            watcher=current,
        ).last_hidden_state

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states).add_(self.backbone.final_logits_bias[0])

    def start(self, batch: Batch, copies: int = 1) -> Decoder:
        with fast_kernels(self.device):
            return _BartDecoder(self, batch, copies)


class _BartDecoder:
    def __init__(self, model: BartModel, batch: Batch, copies: int) -> None:
        self.model = model
        encoded = model.encode(Pass(model, batch, with_losses=False))

        def heads(projection: nn.Module, count: int) -> Tensor:
            return projection(encoded).unflatten(-1, (count, -1)).transpose(1, 2)

        modules: list[Any] = model.answer_attention
        inputs = {m: (heads(m.k_proj, m.num_heads), heads(m.v_proj, m.num_heads)) for m in modules}
        self.shared = SharedKeys(inputs, batch.mask, copies)
        # The library projects and caches whatever it is given as the encoder's output, so it is given one position.
        self.stand_in = encoded[:1, :1]
        self.cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            tokens = torch.full_like(self.shared.owners, self.model.layout.end_id)
        with fast_kernels(tokens.device):
            states = self.model.backbone.model.decoder(
                input_ids=tokens[:, None],
                encoder_hidden_states=self.stand_in,
                cache=self.cache,
                use_cache=True,
                shared=self.shared,
            ).last_hidden_state
            return self.model.logits(states[:, 0]).log_softmax(-1)

    def select(self, indices: Tensor) -> None:
        self.cache.self_attention_cache.reorder_cache(indices)
        self.shared.select(indices)
