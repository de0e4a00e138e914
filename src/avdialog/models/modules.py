"""The user's own modules between a backbone's layers, in training and in answering.

A module always sees whole sequences. So for each token that a decoder-only model writes, it runs again on all the
positions so far, and computes what it computed in training, provided that no position reads a later one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import Settings
from avdialog.data.batch import Batch, Sequences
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

    def reader(self, batch: Batch) -> "Reader | None":
        """What runs the modules on this batch, if there are any."""
        return Reader(self, batch.sequences()) if self else None


def call_module(name: str, module: nn.Module, hidden: Tensor, batch: Sequences) -> Tensor:
    """A module's new hidden states. It gets a copy of the old ones, with zeros at padding."""
    output = module(at_least_float32(hidden) * batch.mask[..., None], batch)
    if getattr(output, "shape", None) != hidden.shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(f"modules.{name} must give hidden states of the shape {list(hidden.shape)}, and gave {found}.")
    return output.to(hidden.dtype)


class Reader:
    """Runs the modules on some sequences, and keeps their inputs, so that the sequences can grow token by token.

    Shapes: E examples with B hypotheses each, which are E·B sequences of up to L positions.
    """

    def __init__(self, modules: Modules, batch: Sequences) -> None:
        self.modules = modules
        self.layers = modules.names_after.keys()
        self.batch = batch
        self.inputs: dict[tuple[int, str], Tensor] = {}  # [E·B, L, d], by layer and module
        self.hypotheses = 1
        self.newest: tuple[Tensor, Tensor] | None = None  # once they have grown, the index of each one's last position

    def read(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's output after its modules: at first of whole sequences, and after `extend` of the new tokens."""
        for name in self.modules.names_after[layer]:
            if self.newest is None:
                self.inputs[layer, name] = hidden
                hidden = call_module(name, self.modules[name], hidden, self.batch)
            else:
                inputs = self.inputs[layer, name]
                inputs[self.newest] = hidden.flatten(0, -2).to(inputs.dtype)
                outputs = call_module(name, self.modules[name], inputs, self.batch)
                hidden = outputs[self.newest].view_as(hidden).to(hidden.dtype)
        return hidden

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Go on with new hypotheses: each of `tokens` [E, B] appended to the present one that `parents` names."""
        first_of_example = self.hypotheses * torch.arange(len(parents), device=parents.device)
        self._select((first_of_example[:, None] + parents).flatten())
        self.hypotheses = parents.shape[1]
        self.inputs = {key: F.pad(inputs, (0, 0, 0, 1)) for key, inputs in self.inputs.items()}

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
        hypotheses = torch.arange(self.hypotheses, device=examples.device)
        self._select((examples[:, None] * self.hypotheses + hypotheses).flatten())

    def _select(self, sequences: Tensor) -> None:
        self.batch = self.batch.each(lambda values: values[sequences])
        self.inputs = {key: inputs[sequences] for key, inputs in self.inputs.items()}


def _repeat_last(values: Tensor, lengths: Tensor) -> Tensor:
    """[E, L] -> [E, L + 1], with each sequence's last value once more."""
    last = values.gather(1, lengths[:, None] - 1)
    return F.pad(values, (0, 1)).scatter(1, lengths[:, None], last)


@contextmanager
def after_layers(layers: nn.ModuleList, reader: Reader | None) -> Iterator[None]:
    """Have the modules run where it is the library that calls the layers."""

    def hook(reader: Reader, index: int, layer: nn.Module, arguments: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return reader.read(index, output)
        return reader.read(index, output[0]), *output[1:]

    with ExitStack() as stack:
        if reader:
            for index in reader.layers:
                stack.enter_context(layers[index].register_forward_hook(partial(hook, reader, index)))
        yield
