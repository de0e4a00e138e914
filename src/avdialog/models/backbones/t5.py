"""T5 and Flan-T5 as the backbone. Unlike BART's, their layers are pre-norm, and positions are a bias on attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import Vocabulary
from avdialog.models.attention import Decoder, FlatMask
from avdialog.models.backbones.bart import BartDecoder, BartLayout, BartModel
from avdialog.models.frozen import LargeOutputLinear
from avdialog.models.mst_mixer import MixerModel, Model
from avdialog.models.outputs import Encoded


class T5Layout(BartLayout):
    """BART's input without `<s>`, which T5 lacks. The decoder starts from the padding token."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        self.start = []
        self.decoder_start_id = self.pad_id


class T5Model(BartModel):
    """MST-MIXER on T5."""

    model_types = ("t5",)
    layout_class = T5Layout

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        super().__init__(backbone, settings, layout)
        for name, layer in backbone.named_modules():
            if name.endswith(".wo"):  # the last layer of each MLP
                layer.__class__ = LargeOutputLinear

    @property
    def layers(self) -> nn.ModuleList:
        return self.backbone.encoder.block

    @property
    def decoder_layers(self) -> nn.ModuleList:
        return self.backbone.decoder.block

    @staticmethod
    def make_room(backbone: Any, tokens: int) -> None:
        """Resize, and keep Flan-T5's separate output layer, which resizing would tie to the embeddings."""
        head = backbone.lm_head.weight.detach().clone()
        Model.make_room(backbone, tokens)
        if not backbone.config.scale_decoder_outputs:  # Flan-T5, not the original T5
            added_rows = backbone.shared.weight.detach()[len(head) :]
            backbone.lm_head.weight = nn.Parameter(torch.cat([head, added_rows]))

    def token_noise(self) -> float:
        # T5's embeddings are far larger than BART's, so the noise is scaled to them.
        return 0.4 * self.backbone.shared.weight.detach().std()

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        mask = FlatMask.whole(batch.inputs, batch.inputs, embeddings.dtype)
        bias = _position_bias(self.layers, batch.ids.shape[1])
        return self.backbone.encoder.dropout(embeddings), {"attention_mask": mask, "position_bias": bias}

    def prepare_decoder(self, ids: Tensor, positions: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        """T5's positions are relative, so the mask is enough to keep several answers apart."""
        decoder = self.backbone.decoder
        hidden = decoder.dropout(decoder.embed_tokens(ids))
        length = batch.labels.shape[1]
        branches = batch.labels.new_zeros(1, length) if batch.branches is None else batch.branches
        mask = FlatMask.causal(batch.answers, branches, hidden.dtype)  # spelled out, as the bias is added to it
        return hidden, {
            "attention_mask": mask,
            "position_bias": _position_bias(self.decoder_layers, length),
            "encoder_decoder_position_bias": hidden.new_zeros(1),  # or the library makes zeros for all pairs of tokens
        }

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        hidden, *_ = layer(hidden.unsqueeze(0), **arguments)
        return hidden.squeeze(0)

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        states, encoded = super().answer_states(batch, trace)
        return self.backbone.decoder.dropout(self.backbone.decoder.final_layer_norm(states)), encoded

    def memory(self, encoded: Encoded) -> Tensor:
        return self.backbone.encoder.dropout(self.backbone.encoder.final_layer_norm(encoded.hidden))

    def logits(self, states: Tensor) -> Tensor:
        config = self.backbone.config
        if config.scale_decoder_outputs:
            states = states * config.d_model**-0.5
        return MixerModel.logits(self, states)  # not BART's, which adds a bias

    def start(self, batch: Batch) -> Decoder:
        return T5Decoder(self, batch)


def _position_bias(layers: Any, length: int) -> Tensor:
    """[1, heads, L, L]. The first layer holds that of all."""
    return layers[0].layer[0].SelfAttention.compute_bias(length, length)


class T5Decoder(BartDecoder):
    """T5's decoder layers over the encoded input."""

    def __init__(self, model: T5Model, batch: Batch) -> None:
        # The position in the answer of each key in the cache. Each step adds B keys with the same position.
        self.key_positions = batch.ids.new_empty(0)
        super().__init__(model, batch)

    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        decoder = self.model.backbone.decoder
        self.key_positions = F.pad(self.key_positions, (0, tokens.shape[1]), value=self.length)
        bias = decoder.block[0].layer[0].SelfAttention.compute_bias(1, self.length + 1, past_seen_tokens=self.length)
        bias = bias[..., self.key_positions]
        hidden = decoder.embed_tokens(tokens)
        for layer in decoder.block:
            hidden = layer(hidden, attention_mask, bias, self.encoded, self.encoder_mask, cache=self.cache)[0]
        return self.model.logits(decoder.final_layer_norm(hidden))
