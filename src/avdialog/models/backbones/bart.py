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
from avdialog.models.attention import (
    IMPLEMENTATION,
    Decoder,
    additive_mask,
    attention_probabilities,
    branching_mask,
    split_heads,
)
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Encoded
from avdialog.runtime.execution import at_least_float32, compute_dtype


class BartLayout(Layout):
    """BART's input.

    `<s1> rows <s0> rows … <s> <s4> caption </s> (</s> question </s> answer)* </s> <s5> question </s>`
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        self.start = [vocabulary.tokenizer.bos_token_id]
        self.end_id = vocabulary.tokenizer.eos_token_id
        self.decoder_start_id = self.end_id  # with no <s> after it
        self.history_state = self.state(self.input.history_token)
        self.question_state = self.state(self.input.question_token)
        self.modalities = list(settings.streams)
        if self.input.history_token:
            self.modalities.append("history")
        self.modalities.append("question")

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        (turn,) = turns
        end = self.end_id
        ids: list[int] = []
        modalities = []  # for each: its state token's position, its first candidate's, and its number of candidates
        for state, rows in zip(self.stream_states, streams, strict=True):
            modalities.append((len(ids), len(ids) + len(state), len(rows)))
            ids += state + [self.placeholder_id] * len(rows)

        if self.input.history_token:
            ids += self.start
            history_start = len(ids)
            ids += self.history_state
            if caption:
                ids += [*caption, end]
            for earlier in range(first, turn):
                earlier_answer = dialog.answers[earlier] or []
                ids += [end, *dialog.questions[earlier], end, *earlier_answer]
            ids.append(end)
            # As published, the history's state token is one of its own candidates.
            modalities.append((history_start, history_start, len(ids) - history_start))

        question = [*dialog.questions[turn], end]
        modalities.append((len(ids), len(ids) + len(self.question_state), len(question)))
        ids += self.question_state + question
        answer = dialog.answers[turn]
        labels = [] if answer is None else [*answer, end]
        return Example(ids, labels, modalities, streams), len(ids)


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
        layerdrop = self.backbone.model.encoder.layerdrop
        if self.training and layerdrop and torch.rand(()) < layerdrop:
            return hidden
        return layer(hidden, **arguments)

    @torch.no_grad()
    def attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], rows: Tensor, queries: Tensor) -> Tensor:
        module = layer.self_attn  # BART is post-norm, so queries and keys are linear maps of the layer's input
        query = split_heads(module.q_proj(hidden[rows[:, None], queries]), module.num_heads)
        key = split_heads(module.k_proj(hidden), module.num_heads)
        return attention_probabilities(query, key, arguments["attention_mask"], module.scaling)

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        encoded = self.encode(batch, trace=trace)
        dtype = encoded.hidden.dtype
        memory = self.memory(encoded).to(compute_dtype(self.device, dtype))  # cast once for all layers
        # Teacher forcing: the decoder reads the labels, shifted right by one.
        previous = batch.labels[:, :-1]
        previous = previous.masked_fill(previous == IGNORED, self.layout.pad_id)
        decoder_ids = F.pad(previous, (1, 0), value=self.layout.decoder_start_id)
        memory_mask = additive_mask(batch.mask[:, None, None], dtype)
        if batch.branches is not None:  # each answer starts afresh
            starts = batch.branches.diff(prepend=torch.zeros_like(batch.branches[:, :1])) != 0
            decoder_ids = decoder_ids.masked_fill(starts, self.layout.decoder_start_id)
            mask = branching_mask(batch.branches, dtype)
            return self.decode_branches(decoder_ids, starts, mask, memory, memory_mask), encoded

        length = batch.labels.shape[1]
        causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).tril()
        with self._eager_attention() if trace else nullcontext():
            output = self.backbone.get_decoder()(
                input_ids=decoder_ids,
                attention_mask=additive_mask(causal, dtype),
                encoder_hidden_states=memory,
                encoder_attention_mask=memory_mask,
                use_cache=False,
                output_attentions=trace,
            )
        cross_attentions = output.cross_attentions or ()  # only if traced
        attention = [at_least_float32(layer.detach()).mean(1) for layer in cross_attentions]
        return output.last_hidden_state, encoded._replace(attention=attention)

    def decode_branches(self, ids: Tensor, starts: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        """The decoder's states for several answers in a row, whose positions begin again at each of `starts`."""
        decoder = self.backbone.model.decoder
        places = torch.arange(ids.shape[1], device=self.device)
        positions = places - (places * starts).cummax(1).values
        positions = positions.clamp_max(self.layout.positions - 1)  # padding may be longer than any answer
        embeddings = decoder.embed_tokens(ids) + decoder.embed_positions(ids, position_ids=positions)[0]
        hidden = F.dropout(decoder.layernorm_embedding(embeddings), decoder.dropout, self.training)
        for layer in decoder.layers:
            hidden = layer(hidden, mask, memory, encoder_attention_mask=memory_mask, use_cache=False)
        return hidden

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
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        super().__init__(cache, visible=batch.mask[:, :0])  # the decoder has no keys of its own yet
        self.model = model
        self.encoded = model.memory(model.encode(batch, with_losses=False))
        self.encoder_mask = additive_mask(batch.mask[:, None, None], self.dtype)
        parents = batch.ids.new_zeros(len(batch), 1)
        self.extend(parents, torch.full_like(parents, model.layout.decoder_start_id))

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
