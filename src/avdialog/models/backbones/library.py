"""Any decoder-only model of `transformers` as the backbone, with its own forward pass, attention and cache.

It is given token ids, and two hooks do the rest: one puts our embeddings in place of its own, and the other shows its
output layer only the positions that predict something. So all that a family does with ids, embeddings or logits, such
as scaling and soft-capping, stays the library's.

Shapes: S sequences of up to L positions; in decoding, E examples with B hypotheses each.
"""

import inspect
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Sequences
from avdialog.data.layout import Layout
from avdialog.data.packing import roll_each, take
from avdialog.models.attention import Decoder
from avdialog.models.backbones.padded import PaddedModel, last_places
from avdialog.models.frozen import replace_conv1d
from avdialog.models.modules import after_layers, parent_rows, rows_of_examples
from avdialog.runtime.execution import at_least_float32


class LibraryModel(PaddedModel):
    """A decoder-only model, as the library runs it. A subclass may override `arguments`."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        _drop_towers(backbone)
        replace_conv1d(backbone)
        super().__init__(backbone, settings, layout)
        self.takes_positions = "position_ids" in inspect.signature(backbone.forward).parameters
        # Only our setting turns it off. Many fine-tuned models' own configuration says false, left from their training.
        self.uses_cache = backbone._supports_default_dynamic_cache() and settings.backbone.config.get("use_cache", True)

    @property
    def layers(self) -> nn.ModuleList:
        """The language model's largest list of layers, as families have many names for it."""
        decoder = self.backbone.base_model.get_decoder()
        lists = [part for part in decoder.children() if isinstance(part, nn.ModuleList)]
        return max(lists, key=len, default=nn.ModuleList())

    def arguments(self, ids: Tensor, mask: Tensor, positions: Tensor) -> dict[str, Any]:
        """The keyword arguments of the backbone's forward pass, in training and in answering.

        `positions` are [S, L], or [3, S, L] where the batch has `rotary` ones. In a step of decoding, L is 1, and
        `mask` also covers all that is in the cache.
        """
        arguments = {"input_ids": ids, "attention_mask": mask.long()}
        if self.takes_positions:  # an answer may run past the end of a table of positions
            arguments["position_ids"] = positions.clamp_max(self.layout.positions - 1)
        return arguments

    def read(self, embeddings: Tensor, batch: Sequences, positions: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        arguments = self.arguments(batch.ids, batch.mask, _axes_first(positions))
        hidden, logits, _ = self.run(embeddings, chosen, arguments | {"use_cache": False})
        return hidden, logits

    def run(self, embeddings: Tensor, chosen: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
        """The backbone's forward pass on these embeddings. It gives what `read` does, and the cache."""
        hidden = []

        def use_our_embeddings(table: nn.Module, inputs: Any, own: Tensor) -> Tensor:
            return embeddings if own.shape == embeddings.shape else own  # a family may also look up single tokens

        def keep_chosen(output_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0])
            return take(inputs[0].flatten(0, 1), chosen[None])

        with (
            self.backbone.get_input_embeddings().register_forward_hook(use_our_embeddings),
            self.backbone.get_output_embeddings().register_forward_pre_hook(keep_chosen),
        ):
            output = self.backbone(**arguments)
        return hidden[0], at_least_float32(output.logits[0]), output.get("cache")

    def start(self, batch: Batch) -> Decoder:
        if self.uses_cache:
            decoder = LibraryDecoder(self, batch)
            if decoder.cache is not None:
                return decoder
            self.uses_cache = False  # the family has none to give
        return super().start(batch)


class LibraryDecoder(Decoder):
    """Decoding as `generate` does it: prompts are padded on the left, and each hypothesis has a row of the cache."""

    def __init__(self, model: LibraryModel, batch: Batch) -> None:
        self.model = model
        self.hypotheses = 1
        embeddings, sequences, positions = model.padded(batch)
        padding = (~sequences.mask).sum(1)
        self.reader = model.inserted.reader(sequences, left_padding=padding)
        self.mask = roll_each(sequences.mask, padding)  # [E·B, all positions so far]
        positions = roll_each(positions, padding)
        self.positions = positions[:, -1:]  # [E·B, 1, axes], of each hypothesis's last token
        arguments = model.arguments(roll_each(sequences.ids, padding), self.mask, _axes_first(positions))
        self._run(roll_each(embeddings, padding), last_places(self.mask), arguments | {"use_cache": True})

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        if self.reader:
            self.reader.extend(parents, tokens)
        if self.hypotheses > 1 or parents.shape[1] > 1:  # greedy decoding need not copy the cache
            self._select(parent_rows(parents, self.hypotheses))
        self.hypotheses = parents.shape[1]
        self.mask = F.pad(self.mask, (0, 1), value=True)
        self.positions = self.positions + 1

        ids = tokens.flatten()
        arguments = self.model.arguments(ids[:, None], self.mask, _axes_first(self.positions))
        arguments = self.model.backbone.prepare_inputs_for_generation(**arguments, cache=self.cache, use_cache=True)
        self._run(self.model.embed_tokens(ids)[:, None], torch.arange(len(ids), device=ids.device), arguments)

    def keep(self, examples: Tensor) -> None:
        self._select(rows_of_examples(examples, self.hypotheses))
        if self.reader:
            self.reader.keep(examples)

    def _select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]
        self.positions = self.positions[rows]

    def _run(self, embeddings: Tensor, chosen: Tensor, arguments: dict[str, Any]) -> None:
        with after_layers(self.model.layers, self.reader):
            _, logits, self.cache = self.model.run(embeddings, chosen, arguments)
        self.predict(logits.unflatten(0, (-1, self.hypotheses)))


def _axes_first(positions: Tensor) -> Tensor:
    """[S, L, axes] -> [axes, S, L], or [S, L] where there is one."""
    return positions[..., 0] if positions.shape[-1] == 1 else positions.movedim(-1, 0)


def _drop_towers(backbone: Any) -> None:
    """Of a model that also sees or hears, such as Gemma 3, keep the language model. Streams take the towers' place."""
    parts = backbone.base_model
    language_model = parts.get_decoder()
    if language_model is not parts:
        for name, part in list(parts.named_children()):
            if isinstance(part, PreTrainedModel) and part is not language_model:
                setattr(parts, name, None)
