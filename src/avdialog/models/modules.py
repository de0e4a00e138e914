"""The user's own modules between a backbone's layers, in training and in answering.

A module always sees whole sequences. So for each token that a decoder-only model writes, it runs again on all the
positions so far, and computes what it computed in training, provided that no position reads a later one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import Settings
from avdialog.data.batch import Sequences
from avdialog.data.packing import roll_each
from avdialog.errors import UserError
from avdialog.runtime.execution import at_least_float32


class Modules(nn.ModuleDict):
    """The modules that `modules.NAME` names."""

    def __init__(self, settings: Settings, width: int, layers: int) -> None:
        super().__init__()
        self.names_after: dict[int, list[str]] = {}  # by the layer's index
        for name, custom in settings.modules.items():
            setting = f"modules.{name}"
            found = plugin(setting, custom.path)
            if not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise UserError(f"{setting} = {custom.path!r} must name a subclass of torch.nn.Module.")
            if hasattr(self, name):
                raise UserError(f"{setting}: torch has its own use for the name {name}. Choose another.")
            self[name] = with_options(setting, found, custom.options, positional=0, width=width)()
            if not all(-layers <= layer < layers for layer in custom.layers):
                raise UserError(f"{setting}.layers: the backbone has {layers} layers, which count from 0.")
            for layer in {layer % layers for layer in custom.layers}:
                self.names_after.setdefault(layer, []).append(name)

    def reader(self, batch: Sequences, left_padding: Tensor | None = None) -> "Reader | None":
        """What runs the modules on these sequences, if there are any."""
        if not self:
            return None
        return Reader(self, batch, left_padding)


def call_module(name: str, module: nn.Module, hidden: Tensor, batch: Sequences) -> Tensor:
    """A module's new hidden states. It gets a copy of the old ones, with zeros at padding. Errors call it `name`."""
    output = module(at_least_float32(hidden) * batch.mask[..., None], batch)
    if getattr(output, "shape", None) != hidden.shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(f"{name} must give hidden states of the shape {list(hidden.shape)}, and gave {found}.")
    return output.to(hidden.dtype)


class GrowingSequences:
    """Sequences that grow token by token, with tensors that are kept for each of their positions.

    Shapes: E examples with B hypotheses each, which are E·B sequences of up to L positions, padded on the right.
    """

    def __init__(self, batch: Sequences) -> None:
        self.batch = batch
        self.kept: dict[Any, Tensor] = {}  # each [E·B, L, d]
        self.hypotheses = 1
        self.newest: tuple[Tensor, Tensor] | None = None  # once they have grown, the index of each one's last position

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Go on with new hypotheses: each of `tokens` [E, B] appended to the present one that `parents` names."""
        self._select(parent_rows(parents, self.hypotheses))
        self.hypotheses = parents.shape[1]
        self.kept = {key: F.pad(values, (0, 0, 0, 1)) for key, values in self.kept.items()}

        sequences = torch.arange(tokens.numel(), device=tokens.device)
        lengths = self.batch.mask.sum(1)
        self.newest = sequences, lengths
        grown = self.batch.each(lambda values: _repeat_last(values, lengths))  # it is in the last turn, at its time
        answer = torch.full_like(lengths, len(grown.content_names))
        self.batch = replace(
            grown,
            ids=grown.ids.index_put(self.newest, tokens.flatten()),
            contents=grown.contents.index_put(self.newest, answer),
        )

    def keep(self, examples: Tensor) -> None:
        """Drop all examples but these."""
        self._select(rows_of_examples(examples, self.hypotheses))

    def _select(self, sequences: Tensor) -> None:
        self.batch = self.batch.each(lambda values: values[sequences])
        self.kept = {key: values[sequences] for key, values in self.kept.items()}


class Reader(GrowingSequences):
    """Runs the modules on some sequences, and keeps their inputs, so that the sequences can grow."""

    def __init__(self, modules: Modules, batch: Sequences, left_padding: Tensor | None = None) -> None:
        """`left_padding` [E] is for layers that have the prompts' padding before them. A module never does."""
        super().__init__(batch)
        self.modules = modules
        self.layers = modules.names_after.keys()
        self.left_padding = left_padding

    def read(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's output after its modules: at first of whole sequences, and after `extend` of the new tokens."""
        if self.newest:
            return self._read_newest(layer, hidden, self.newest)
        if self.left_padding is None:
            return self._read_whole(layer, hidden)
        return roll_each(self._read_whole(layer, roll_each(hidden, -self.left_padding)), self.left_padding)

    def _read_whole(self, layer: int, hidden: Tensor) -> Tensor:
        for name in self.modules.names_after[layer]:
            self.kept[layer, name] = hidden
            hidden = call_module(f"modules.{name}", self.modules[name], hidden, self.batch)
        return hidden

    def _read_newest(self, layer: int, hidden: Tensor, newest: tuple[Tensor, Tensor]) -> Tensor:
        for name in self.modules.names_after[layer]:
            inputs = self.kept[layer, name]
            inputs[newest] = hidden.flatten(0, -2).to(inputs.dtype)
            outputs = call_module(f"modules.{name}", self.modules[name], inputs, self.batch)
            hidden = outputs[newest].view_as(hidden).to(hidden.dtype)
        return hidden


def parent_rows(parents: Tensor, hypotheses: int) -> Tensor:
    """The row of each of `parents` [E, B], where each example has rows for so many hypotheses."""
    first_of_example = hypotheses * torch.arange(len(parents), device=parents.device)
    return (first_of_example[:, None] + parents).flatten()


def rows_of_examples(examples: Tensor, hypotheses: int) -> Tensor:
    """The rows of all the hypotheses of some examples."""
    return (examples[:, None] * hypotheses + torch.arange(hypotheses, device=examples.device)).flatten()


def _repeat_last(values: Tensor, lengths: Tensor) -> Tensor:
    """[E, L] -> [E, L + 1], with each sequence's last value once more."""
    last = values.gather(1, lengths[:, None] - 1)
    return F.pad(values, (0, 1)).scatter(1, lengths[:, None], last)


class _LayerWithModules(nn.Module):
    """Stands in for a layer during one pass. A hook would be gone when a checkpointed layer is computed again."""

    def __init__(self, layer: nn.Module, index: int, reader: Reader) -> None:
        super().__init__()
        vars(self).update(layer=layer, index=index, reader=reader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)  # such as its kind of attention, which the library's loop asks for

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self.layer(*arguments, **options)
        if isinstance(output, Tensor):
            return self.reader.read(self.index, output)
        return self.reader.read(self.index, output[0]), *output[1:]


@contextmanager
def after_layers(layers: nn.ModuleList, reader: Reader | None) -> Iterator[None]:
    """Have the modules run where it is the library that calls the layers."""
    originals = {}
    try:
        if reader:
            for index in reader.layers:
                originals[index] = layers[index]
                layers[index] = _LayerWithModules(layers[index], index, reader)
        yield
    finally:
        for index, layer in originals.items():
            layers[index] = layer
