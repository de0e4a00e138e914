"""BART as the backbone: the mixer runs in the encoder, and the decoder is the library's own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import TokenDialog, Vocabulary
from avdialog.models.attention import IMPLEMENTATION, additive_mask, attention_probabilities
from avdialog.models.decoder import Decoder
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Encoded
from avdialog.runtime.execution import at_least_float32, compute_dtype


class BartLayout(Layout):
    """BART's input.

    `<s1> rows <s0> rows … <s> <s4> caption </s> (</s> question </s> answer)* </s> <s5> question </s>`
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        self.start, self.end_id = [vocabulary.tokenizer.bos_token_id], vocabulary.tokenizer.eos_token_id
        self.decoder_start_id = self.end_id  # with no <s> after it
        self.history_state = self.state(self.input.history_token)
        self.question_state = self.state(self.input.question_token)
        self.modalities = [*settings.streams, *(["history"] if self.input.history_token else []), "question"]

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        (turn,) = turns
        end = self.end_id
        ids: list[int] = []
        modalities = []
        for state, rows in zip(self.stream_states, streams, strict=True):
            modalities.append((len(ids), len(ids) + len(state), len(rows)))
            ids += state + [self.placeholder_id] * len(rows)

        if self.input.history_token:
            ids += self.start
            history_start = len(ids)
            ids += self.history_state + ([*caption, end] if caption else [])
            for earlier in range(first, turn):
                ids += [end, *dialog.questions[earlier], end, *(dialog.answers[earlier] or [])]
            ids.append(end)
            modalities.append((history_start, history_start, len(ids) - history_start))

        modalities.append((len(ids), len(ids) + len(self.question_state), len(dialog.questions[turn]) + 1))
        ids += [*self.question_state, *dialog.questions[turn], end]
        answer = dialog.answers[turn]
        return Example(ids, [] if answer is None else [*answer, end], modalities, streams), len(ids)


class BartModel(Model):
    """MST-MIXER on BART."""

    model_types: ClassVar[tuple[str, ...]] = ("bart",)
    auto_class = AutoModelForSeq2SeqLM
    layout_class = BartLayout
    layout: BartLayout

    @property
    def layers(self) -> nn.ModuleList:
        return self.backbone.model.encoder.layers

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        encoder = self.backbone.model.encoder
        hidden = encoder.layernorm_embedding(embeddings + encoder.embed_positions(batch.ids))
        mask = additive_mask(batch.mask[:, None, None], hidden.dtype)
        return F.dropout(hidden, encoder.dropout, self.training), {"attention_mask": mask}

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        layerdrop = self.backbone.config.encoder_layerdrop
        return hidden if self.training and layerdrop and torch.rand(()) < layerdrop else layer(hidden, **arguments)

    @torch.no_grad()
    def attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], rows: Tensor, queries: Tensor) -> Tensor:
        module = layer.self_attn  # BART is post-norm, so queries and keys are linear maps of the layer's input
        query, key = (
            each.unflatten(-1, (module.num_heads, -1)).transpose(1, 2)
            for each in (module.q_proj(hidden[rows[:, None], queries]), module.k_proj(hidden))
        )
        return attention_probabilities(query, key, arguments["attention_mask"], module.scaling)

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        encoded = self.encode(batch, trace=trace)
        dtype, length = encoded.hidden.dtype, batch.labels.shape[1]
        labels = batch.labels[:, :-1]
        previous = labels.masked_fill(labels == IGNORED, self.layout.pad_id)
        causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).tril()
        with self._eager_attention() if trace else nullcontext():
            output = self.backbone.get_decoder()(
                input_ids=F.pad(previous, (1, 0), value=self.layout.decoder_start_id),
                attention_mask=additive_mask(causal, dtype),
                encoder_hidden_states=self.memory(encoded).to(compute_dtype(self.device, dtype)),  # once for all layers
                encoder_attention_mask=additive_mask(batch.mask[:, None, None], dtype),
                use_cache=False,
                output_attentions=trace,
            )
        attention = [at_least_float32(layer.detach()).mean(1) for layer in output.cross_attentions or ()]
        return output.last_hidden_state, encoded._replace(attention=attention)

    def memory(self, encoded: Encoded) -> Tensor:
        """What the decoder attends to."""
        return encoded.hidden

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states).add_(self.backbone.final_logits_bias[0])

    def start(self, batch: Batch) -> Decoder:
        return BartDecoder(self, batch)

    @contextmanager
    def _eager_attention(self) -> Iterator[None]:
        """Switch to the library's unfused attention, which returns its probabilities."""
        self.backbone.set_attn_implementation("eager")
        try:
            yield
        finally:
            self.backbone.set_attn_implementation(IMPLEMENTATION)


class BartDecoder(Decoder):
    """BART's decoder layers over the encoded input, whose keys the cache computes once."""

    def __init__(self, model: BartModel, batch: Batch) -> None:
        super().__init__(EncoderDecoderCache(DynamicCache(), DynamicCache()), batch.mask[:, :0])
        self.model, self.encoded = model, model.memory(model.encode(batch, with_losses=False))
        self.encoder_mask = additive_mask(batch.mask[:, None, None], self.dtype)
        first = batch.ids.new_zeros(len(batch), 1)
        self.extend(first, first + model.layout.decoder_start_id)

    @property
    def dtype(self) -> torch.dtype:
        return self.encoded.dtype

    def keep(self, examples: Tensor) -> None:
        super().keep(examples)
        self.encoder_mask = self.encoder_mask[examples]

    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        decoder = self.model.backbone.model.decoder
        position = decoder.embed_positions(tokens[:, :1], self.length)
        hidden = decoder.layernorm_embedding(decoder.embed_tokens(tokens) + position)
        for layer in decoder.layers:
            hidden = layer(hidden, attention_mask, self.encoded, self.encoder_mask, cache=self.cache)
        return self.model.logits(hidden)
