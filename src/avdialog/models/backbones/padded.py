"""What the models share that run their own forward pass, on padded sequences, and not in a loop of ours.

Shapes: S sequences of up to L positions, T chosen positions, d width.
"""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Sequences
from avdialog.data.layout import Layout
from avdialog.errors import UserError
from avdialog.models.attention import Decoder
from avdialog.models.backbones.causal import ChatLayout
from avdialog.models.modules import GrowingSequences, after_layers
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Encoded


class PaddedLayout(ChatLayout):
    slides_windows = True


class PaddedModel(Model):
    """A model that predicts each next token of whole sequences. Each of a prompt's answers is a sequence of its own."""

    layout_class: ClassVar[type[Layout]] = PaddedLayout

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        name = settings.backbone.label
        if settings.train.compile:
            raise UserError(f"train.compile is not available for {name}.")
        if any(reward.path == "IoU" for reward in settings.rewards.values()) and not settings.train.spans:
            raise UserError(f"The reward IoU needs train.spans, as time spans cannot be read from {name}'s attention.")

    @abstractmethod
    def read(self, embeddings: Tensor, batch: Sequences, positions: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The last hidden states [S, L, d], and the logits [T, vocabulary] at the `chosen` of all S · L positions.

        `positions` are [S, L, axes], with three axes where the batch has `rotary` ones, and else one.
        """

    def padded(self, batch: Batch) -> tuple[Tensor, Sequences, Tensor]:
        """A batch as the first three arguments of `read`."""
        positions = batch.positions[..., None] if batch.rotary is None else batch.rotary.movedim(0, -1)
        return batch.apart.pad(self.embed(batch)), batch.sequences(), batch.apart.pad(batch.inputs.unpad(positions))

    def predict(self, batch: Batch, trace: bool) -> tuple[Tensor, Tensor, Encoded]:
        embeddings, sequences, positions = self.padded(batch)
        labels = batch.apart.places[batch.label_slots]
        with after_layers(self.layers, self.inserted.reader(sequences)):
            hidden, logits = self.read(embeddings, sequences, positions, labels)
        flat = batch.apart.unpad(hidden)
        return flat.index_select(0, batch.label_slots), logits, Encoded(flat, {}, [])

    def start(self, batch: Batch) -> Decoder:
        return RereadingDecoder(self, batch)


class RereadingDecoder(Decoder):
    """Decoding with no cache: for each token, the model reads every hypothesis again from the start of its prompt."""

    def __init__(self, model: PaddedModel, batch: Batch) -> None:
        self.model = model
        embeddings, sequences, positions = model.padded(batch)
        self.sequences = GrowingSequences(sequences)
        self.sequences.kept = {"embeddings": embeddings, "positions": positions}
        self._read()

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        self.sequences.extend(parents, tokens)
        assert self.sequences.newest
        rows, places = self.sequences.newest
        kept = self.sequences.kept
        kept["embeddings"][rows, places] = self.model.embed_tokens(tokens.flatten())
        kept["positions"][rows, places] = kept["positions"][rows, places - 1] + 1
        self._read()

    def keep(self, examples: Tensor) -> None:
        self.sequences.keep(examples)

    def _read(self) -> None:
        batch = self.sequences.batch
        kept = self.sequences.kept
        with after_layers(self.model.layers, self.model.inserted.reader(batch)):
            _, logits = self.model.read(kept["embeddings"], batch, kept["positions"], last_places(batch.mask))
        self.predict(logits.unflatten(0, (-1, self.sequences.hypotheses)))


def last_places(mask: Tensor) -> Tensor:
    """The index of each sequence's last token among all S · L positions, wherever its padding is."""
    places = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    return (places * mask).amax(1)
