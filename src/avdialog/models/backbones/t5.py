"""T5 and Flan-T5 as the backbone. Unlike BART's, their layers are pre-norm, and positions are a bias on attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch
from avdialog.data.vocabulary import Vocabulary
from avdialog.models.attention import additive_mask, attention_probabilities
from avdialog.models.backbones.bart import BartDecoder, BartLayout, BartModel
from avdialog.models.decoder import Decoder
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Encoded


class T5Layout(BartLayout):
    """BART's input without `<s>`, which T5 lacks. The decoder starts from the padding token."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        self.start, self.decoder_start_id = [], self.pad_id


class T5Model(BartModel):
    """MST-MIXER on T5."""

    model_types = ("t5",)
    layout_class = T5Layout

    @property
    def layers(self) -> nn.ModuleList:
        return self.backbone.encoder.block

    @staticmethod
    def make_room(backbone: Any, tokens: int) -> None:
        """Flan-T5 has an output layer of its own, which the library ties to the embeddings unless it loads both."""
        head = backbone.lm_head.weight.detach().clone()
        Model.make_room(backbone, tokens)
        if not backbone.config.scale_decoder_outputs:
            backbone.lm_head.weight = nn.Parameter(torch.cat([head, backbone.shared.weight.detach()[len(head) :]]))

    def token_noise(self) -> float:
        return 0.4 * self.backbone.shared.weight.detach().std()  # as for BART, whose embeddings are far smaller

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        length, mask = embeddings.shape[1], additive_mask(batch.mask[:, None, None], embeddings.dtype)
        bias = self.backbone.encoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
        return self.backbone.encoder.dropout(embeddings), {"attention_mask": mask, "position_bias": bias}

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        return layer(hidden, **arguments)[0]

    @torch.no_grad()
    def attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], rows: Tensor, queries: Tensor) -> Tensor:
        module, normed = layer.layer[0].SelfAttention, layer.layer[0].layer_norm(hidden)
        query, key = (
            each.unflatten(-1, (module.n_heads, -1)).transpose(1, 2)
            for each in (module.q(normed[rows[:, None], queries]), module.k(normed))
        )
        bias = arguments["position_bias"][0][:, queries].transpose(0, 1)
        return attention_probabilities(query, key, arguments["attention_mask"] + bias, module.scaling)

    def memory(self, encoded: Encoded) -> Tensor:
        return self.backbone.encoder.dropout(self.backbone.encoder.final_layer_norm(encoded.hidden))

    def logits(self, states: Tensor) -> Tensor:
        config = self.backbone.config
        return Model.logits(self, states * config.d_model**-0.5 if config.scale_decoder_outputs else states)

    def start(self, batch: Batch) -> Decoder:
        return T5Decoder(self, batch)


class T5Decoder(BartDecoder):
    """T5's decoder layers over the encoded input."""

    def __init__(self, model: T5Model, batch: Batch) -> None:
        self.key_positions = batch.ids.new_empty(0)  # the cache holds several hypotheses' keys for each position
        super().__init__(model, batch)

    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        decoder = self.model.backbone.decoder
        self.key_positions = F.pad(self.key_positions, (0, tokens.shape[1]), value=self.length)
        bias = decoder.block[0].layer[0].SelfAttention.compute_bias(1, self.length + 1, past_seen_tokens=self.length)
        hidden, bias = decoder.embed_tokens(tokens), bias[..., self.key_positions]
        for layer in decoder.block:
            hidden = layer(hidden, attention_mask, bias, self.encoded, self.encoder_mask, cache=self.cache)[0]
        return self.model.logits(decoder.final_layer_norm(hidden))
