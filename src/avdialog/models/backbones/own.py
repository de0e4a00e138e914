"""A model that is wholly the user's: `DialogModel`, which they subclass, and what makes a backbone of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig

from avdialog.config.settings import Settings
from avdialog.data.batch import Example, Sequences
from avdialog.data.layout import NO_LIMIT
from avdialog.data.packing import take
from avdialog.data.vocabulary import TokenDialog, Vocabulary
from avdialog.errors import UserError
from avdialog.models.backbones.padded import PaddedLayout, PaddedModel
from avdialog.models.modules import call_module
from avdialog.runtime.execution import at_least_float32


class DialogModel(nn.Module):
    """The base class of a model of your own, which reads the streams and the dialog as one sequence.

    A subclass's constructor is given `tokens`, the size of the vocabulary, and any `backbone.family.OPTION`.
    """

    def __init__(self, tokens: int, width: int, positions: int | None = None) -> None:
        """`positions` is the most that the model can read, if it has a limit."""
        super().__init__()
        self.embeddings = nn.Embedding(tokens, width)
        self.output = nn.Linear(width, tokens)
        self.most_positions = positions

    def forward(self, hidden: Tensor, batch: Sequences) -> Tensor:
        """From the embedded tokens and rows [E, L, width], the states from which `output` predicts each next token."""
        raise UserError(f"backbone.family: {type(self).__name__} must define forward(self, hidden, batch).")


class OwnBackbone(nn.Module):
    """A `DialogModel`, with the names by which the library's models give their embeddings."""

    def __init__(self, own: DialogModel) -> None:
        super().__init__()
        self.own = own

    @property
    def config(self) -> Any:
        """What a layout must know of the model."""
        sizes: dict[str, Any] = {
            "hidden_size": self.own.embeddings.embedding_dim,
            "max_position_embeddings": self.own.most_positions,
        }
        return PreTrainedConfig(**sizes)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.own.embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.own.output


class OwnLayout(PaddedLayout):
    """Keeps a prompt and its answer together within the model's positions, if it has a limit."""

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        if self.max_length == self.positions:
            raise UserError(
                f"input.max_length = {self.max_length} leaves none of the model's positions for an answer. "
                "Lower it, or set it to null."
            )

    def _fit(self, dialog: TokenDialog, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]) -> Example:
        example = super()._fit(dialog, turns, streams, caption)
        if len(example.ids) > self.positions:
            raise UserError(
                f"a prompt and its answer take {len(example.ids)} positions, and the model reads {self.positions}. "
                "Lower input.max_length to leave the answer room"
            )
        return example

    def room_for_any_answer(self) -> int:
        if self.positions == NO_LIMIT:
            return NO_LIMIT
        return self.positions - self.max_length + 1  # the end token is predicted, and takes no position


class OwnModel(PaddedModel):
    """Trains and decodes a `DialogModel`, which has no layers that we know of, and no pretrained weights."""

    layout_class = OwnLayout

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        backbone = settings.backbone
        is_set = {
            "backbone.lora.rank": backbone.lora.rank,
            "backbone.config": backbone.config,
            "backbone.dtype": backbone.dtype not in ("auto", "float32"),
            "backbone.quantize": backbone.quantize,
            "modules": settings.modules,
            "train.parallel = fsdp": settings.train.parallel == "fsdp",
        }
        for name, value in is_set.items():
            if value:
                raise UserError(f"{name} is for a model of transformers, and {backbone.label} is your own.")

    @property
    def layers(self) -> nn.ModuleList:
        return nn.ModuleList()

    def read(self, embeddings: Tensor, batch: Sequences, positions: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        own = self.backbone.own
        hidden = call_module(self.layout.settings.backbone.label, own, embeddings, batch)
        return hidden, at_least_float32(own.output(take(hidden.flatten(0, 1), chosen)))
