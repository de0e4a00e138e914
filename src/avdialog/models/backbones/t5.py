"""T5 and Flan-T5 as the backbone. Unlike BART's, their layers are pre-norm, and positions are a bias on attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.layout import Layout
from avdialog.data.vocabulary import Vocabulary
from avdialog.models.attention import Decoder, additive_mask, attention_probabilities, split_heads
from avdialog.models.backbones.bart import BartDecoder, BartLayout, BartModel
from avdialog.models.frozen import LargeOutputLinear
from avdialog.models.mst_mixer import Model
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
        length = embeddings.shape[1]
        mask = additive_mask(batch.mask[:, None, None], embeddings.dtype)
        # The first layer holds the position bias of all layers.
        bias = self.backbone.encoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
        return self.backbone.encoder.dropout(embeddings), {"attention_mask": mask, "position_bias": bias}

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        return layer(hidden, **arguments)[0]

    @torch.no_grad()
    def attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], rows: Tensor, queries: Tensor) -> Tensor:
        module = layer.layer[0].SelfAttention
        normed = layer.layer[0].layer_norm(hidden)
        query = split_heads(module.q(normed[rows[:, None], queries]), module.n_heads)
        key = split_heads(module.k(normed), module.n_heads)
        bias = arguments["position_bias"][0][:, queries].transpose(0, 1)  # [E, heads, Q, L]
        return attention_probabilities(query, key, arguments["attention_mask"] + bias, module.scaling)

    def decode_branches(self, ids: Tensor, starts: Tensor, mask: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        """T5's positions are relative, so the mask is enough."""
        output = self.backbone.decoder(
            ids, mask, encoder_hidden_states=memory, encoder_attention_mask=memory_mask, use_cache=False
        )
        return output.last_hidden_state

    def memory(self, encoded: Encoded) -> Tensor:
        return self.backbone.encoder.dropout(self.backbone.encoder.final_layer_norm(encoded.hidden))

    def logits(self, states: Tensor) -> Tensor:
        config = self.backbone.config
        if config.scale_decoder_outputs:
            states = states * config.d_model**-0.5
        return Model.logits(self, states)  # not BART's, which adds a bias

    def start(self, batch: Batch) -> Decoder:
        return T5Decoder(self, batch)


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
