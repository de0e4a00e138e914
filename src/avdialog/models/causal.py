"""A decoder-only model as the backbone.

The mixer's modalities are the streams and the caption, which all come before the dialog, so no answer can reach an
earlier position through it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache

from avdialog.data.batch import Batch
from avdialog.data.chat_layout import ChatLayout
from avdialog.models.kernels import fast_kernels
from avdialog.models.model import Decoder, Model, Pass
from avdialog.models.shared_keys import SharedKeys


class CausalModel(Model):
    auto_class = AutoModelForCausalLM
    layout_class = ChatLayout

    @property
    def input_layers(self) -> nn.ModuleList:
        return self.backbone.model.layers

    @property
    def answer_attention(self) -> list[nn.Module]:
        return [layer.self_attn for layer in self.backbone.model.layers]

    def visible_from(self, batch: Batch, rows: Tensor, positions: Tensor) -> Tensor:
        example_starts = positions - batch.positions[rows[:, None], positions]
        others = torch.arange(batch.ids.shape[1], device=positions.device)
        return (others >= example_starts[..., None]) & (others <= positions[..., None])

    def answer_states(self, current: Pass, cache: DynamicCache | None = None) -> Tensor:
        # Padding comes last, where nothing attends to it. In packed rows, the library reads the examples' bounds from
        # positions that restart, but only if it is given neither a mask nor a cache.
        batch = current.batch
        return self.backbone.model(
            inputs_embeds=self.embed(batch),
            position_ids=batch.positions if batch.packed else None,
            cache=cache,
            use_cache=cache is not None,
            watcher=current,
        ).last_hidden_state

    def start(self, batch: Batch, copies: int = 1) -> Decoder:
        with fast_kernels(self.device):
            return _CausalDecoder(self, batch, copies)


class _CausalDecoder:
    def __init__(self, model: CausalModel, batch: Batch, copies: int) -> None:
        self.model = model
        prompts = DynamicCache()
        states = model.answer_states(Pass(model, batch, with_losses=False), prompts)
        layers: list[Any] = prompts.layers
        inputs = {
            module: (layer.keys, layer.values) for module, layer in zip(model.answer_attention, layers, strict=True)
        }
        self.shared = SharedKeys(inputs, batch.mask, copies)
        self.positions = batch.mask.sum(1)[self.shared.owners]  # of each hypothesis's next token
        self.states = states[self.shared.owners, self.positions - 1]
        self.cache: Any = DynamicCache()  # the answers' own tokens

    def step(self, tokens: Tensor | None) -> Tensor:
        with fast_kernels(self.states.device):
            if tokens is not None:
                self.states = self.model.backbone.model(
                    input_ids=tokens[:, None],
                    position_ids=self.positions[:, None],
                    cache=self.cache,
                    use_cache=True,
                    shared=self.shared,
                ).last_hidden_state[:, 0]
                self.positions = self.positions + 1
            return self.model.logits(self.states).log_softmax(-1)

    def select(self, indices: Tensor) -> None:
        self.cache.reorder_cache(indices)
        self.shared.select(indices)
        self.positions, self.states = self.positions[indices], self.states[indices]
