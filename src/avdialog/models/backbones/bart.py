"""BART as the backbone: the mixer runs in the encoder, and the decoder's layers follow as they are."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.data.layout import Layout
from avdialog.data.packing import take
from avdialog.data.vocabulary import TokenDialog, Vocabulary
from avdialog.models.attention import Decoder, FlatMask, TreeDecoder, additive_mask
from avdialog.models.mst_mixer import MixerModel
from avdialog.models.outputs import Encoded
from avdialog.runtime.execution import compute_dtype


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

        texts = [(0, 0)]  # where the caption, and each question and answer, start and end
        if self.input.history_token:
            ids += self.start
            history_start = len(ids)
            ids += self.history_state
            if caption:
                texts = [(len(ids), len(ids) + len(caption))]
                ids += [*caption, end]
            for earlier in range(first, turn):
                for utterance in (dialog.questions[earlier], dialog.answers[earlier] or []):
                    texts.append((len(ids), len(ids) + 1 + len(utterance)))
                    ids += [end, *utterance]
            ids.append(end)
            # As published, the history's state token is one of its own candidates.
            modalities.append((history_start, history_start, len(ids) - history_start))

        question = [*dialog.questions[turn], end]
        modalities.append((len(ids), len(ids) + len(self.question_state), len(question)))
        texts.append((len(ids), len(ids) + len(self.question_state + question)))
        ids += self.question_state + question
        answer = dialog.answers[turn]
        labels = [] if answer is None else [*answer, end]
        return Example(ids, labels, modalities, streams, texts=texts), len(ids)


class BartModel(MixerModel):
    """MST-MIXER on BART."""

    model_types: ClassVar[tuple[str, ...]] = ("bart",)
    auto_class = AutoModelForSeq2SeqLM
    layout_class = BartLayout
    layout: BartLayout

    @property
    def layers(self) -> nn.ModuleList:
        return self.backbone.model.encoder.layers

    @property
    def decoder_layers(self) -> nn.ModuleList:
        return self.backbone.model.decoder.layers

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        hidden = self._with_positions(self.backbone.model.encoder, embeddings, batch.inputs.unpad(batch.positions))
        return hidden, {"attention_mask": FlatMask.whole(batch.inputs, batch.inputs, hidden.dtype)}

    def prepare_decoder(self, ids: Tensor, positions: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        """The same for the decoder, from the ids and the positions of all answers' tokens."""
        decoder = self.backbone.model.decoder
        hidden = self._with_positions(decoder, decoder.embed_tokens(ids), positions)
        return hidden, {"attention_mask": FlatMask.causal(batch.answers, batch.branches, hidden.dtype)}

    def _with_positions(self, stack: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
        """The input of the encoder's or the decoder's first layer."""
        hidden = embeddings + stack.embed_positions(positions, position_ids=positions).squeeze(0)
        return F.dropout(stack.layernorm_embedding(hidden), stack.dropout, self.training)

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        model = self.backbone.model
        layerdrop = model.decoder.layerdrop if layer.self_attn.is_decoder else model.encoder.layerdrop
        is_kept = not (self.training and layerdrop) or torch.rand(()) >= layerdrop
        return super().run_layer(layer, hidden, arguments) if is_kept else hidden

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        encoded = self.encode(batch, trace=trace)
        dtype = encoded.hidden.dtype
        memory = self.memory(encoded).to(compute_dtype(self.device, dtype))  # cast once for all layers
        hidden, arguments = self.prepare_decoder(*self._teacher_forced(batch), batch)
        arguments["encoder_hidden_states"] = memory.unsqueeze(0)
        arguments["encoder_attention_mask"] = FlatMask.whole(batch.answers, batch.inputs, dtype)

        cross_attention = []
        for layer in self.decoder_layers:
            if trace:
                hidden, attention = self.watch_layer(layer, hidden, arguments, None)
                cross_attention.append(attention)
            else:
                hidden = self.run_layer(layer, hidden, arguments)
        return take(hidden, batch.label_slots), encoded._replace(attention=cross_attention)

    def _teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The flat ids and positions that the decoder reads: each answer's labels, shifted right by one."""
        places = torch.arange(batch.labels.shape[1], device=self.device)
        starts = places == 0
        if batch.branches is not None:  # each answer starts afresh
            starts = starts | (batch.branches != batch.branches.roll(1, 1))
        starts = starts | (batch.labels == IGNORED)  # and so does each position of padding
        ids = batch.labels.roll(1, 1).masked_fill(starts, self.layout.decoder_start_id)
        positions = places - (places * starts).cummax(1).values
        return batch.answers.unpad(ids), batch.answers.unpad(positions)

    def memory(self, encoded: Encoded) -> Tensor:
        """What the decoder attends to."""
        return encoded.hidden

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states).add_(self.backbone.final_logits_bias[0])

    def start(self, batch: Batch) -> Decoder:
        return BartDecoder(self, batch)


class BartDecoder(TreeDecoder):
    """BART's decoder layers over the encoded input, whose keys the cache computes once."""

    def __init__(self, model: BartModel, batch: Batch) -> None:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        super().__init__(cache, visible=batch.mask[:, :0])  # the decoder has no keys of its own yet
        self.model = model
        self.encoded = batch.inputs.pad(model.memory(model.encode(batch, with_losses=False)))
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
