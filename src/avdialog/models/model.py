"""What every family of backbone shares: stream projections, the mixer's way in, and the loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch
from avdialog.data.layout import Layout
from avdialog.models.attention import mean_probabilities
from avdialog.models.graphs import at_least_float32
from avdialog.models.kernels import fast_kernels
from avdialog.models.losses import GENERATION, Losses
from avdialog.models.tracking import MixerCall, Tracker


class Decoder(Protocol):
    """Hypotheses being extended, grouped by example and in the examples' order."""

    def step(self, tokens: Tensor | None) -> Tensor:
        """Append a token to each hypothesis (None at first), and give its next token's log-probabilities."""

    def select(self, indices: Tensor) -> None:
        """Go on with these hypotheses; one may be named twice, or not at all."""


@dataclass
class Trace:
    """What the model looked at, for time spans and pictures."""

    calls: dict[int, MixerCall] = field(default_factory=dict)  # by the layer that each ran before
    answer_attention: list[Tensor] = field(default_factory=list)  # for each layer [E, L]: from the answer to the input
    logits: Tensor | None = None  # [label tokens, vocabulary]


class Pass:
    """The state of one forward pass. It travels down the backbone as the keyword argument `watcher`."""

    def __init__(self, model: "Model", batch: Batch, with_losses: bool, trace: Trace | None = None) -> None:
        self.model, self.batch, self.with_losses, self.trace = model, batch, with_losses, trace
        self.state_attention: dict[int, Tensor] = {}
        self.losses: Losses = {}

    def see(self, module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> None:
        batch, model = self.batch, self.model
        layer = model.tracked_attention.get(module)
        if layer is not None and layer not in self.state_attention:  # a checkpointed layer runs twice
            states = query.detach()[batch.rows[:, None], :, batch.states].transpose(1, 2)
            keys = key.detach()[batch.rows] if batch.packed else key
            visible = model.visible_from(batch, batch.rows, batch.states)
            self.state_attention[layer] = mean_probabilities(states, keys, visible, scaling)
        if self.trace is not None and module in model.answer_attention:
            answer = batch.labels != IGNORED
            everywhere = torch.arange(answer.shape[1], device=answer.device).expand_as(answer)
            rows = mean_probabilities(query, key, model.visible_from(batch, batch.rows, everywhere), scaling)
            self.trace.answer_attention.append((rows * answer[..., None]).sum(1) / answer.sum(1, keepdim=True))

    def mix(self, layer: int, hidden: Tensor) -> Tensor:
        counts = self.with_losses and layer == self.model.mixed_layers[-1]
        assert self.model.tracker is not None
        hidden, call = self.model.tracker(
            hidden, self.batch, self.state_attention.get(layer - 1), counts or self.trace is not None
        )
        if counts:
            self.losses = {name: loss.sum() for name, loss in call.mixed.losses.items()}
        if self.trace is not None:
            self.trace.calls[layer] = call
        return hidden


def _mix_before(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    current = kwargs.get("watcher")
    return None if current is None else ((current.mix(layer, args[0]), *args[1:]), kwargs)


class Model(nn.Module, ABC):
    auto_class: ClassVar[Any]
    layout_class: ClassVar[type[Layout]]

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        super().__init__()
        self.backbone = backbone
        self.layout = layout
        width = backbone.get_input_embeddings().embedding_dim
        self.projections = nn.ModuleList(nn.Linear(stream.width, width) for stream in settings.streams.values())
        self.register_buffer("added_ids", torch.tensor(layout.vocabulary.added_ids), persistent=False)
        self.added_embeddings: nn.Parameter | None = None  # where the backbone's own embeddings are frozen

        layers = self.input_layers
        self.tracker: Tracker | None = None
        self.mixed_layers: list[int] = []
        if settings.mixer.kind != "none":
            self.tracker = Tracker(settings.mixer, len(layout.modalities), width)
            self.mixed_layers = sorted({*range(0, len(layers), settings.mixer.every), len(layers) - 1})
        for index in self.mixed_layers:
            layers[index].register_forward_pre_hook(partial(_mix_before, index), with_kwargs=True)
        self.tracked_attention = {layers[index - 1].self_attn: index - 1 for index in self.mixed_layers if index}

    @property
    def device(self) -> torch.device:
        return self.get_buffer("added_ids").device

    def forward(self, batch: Batch, trace: bool = False) -> tuple[Losses, Trace | None]:
        """Named losses, each summed over the batch."""
        current = Pass(self, batch, with_losses=True, trace=Trace() if trace else None)
        with fast_kernels(self.device):
            labelled = batch.labels != IGNORED
            logits = self.logits(self.answer_states(current)[labelled])
            cross_entropy = F.cross_entropy(logits, batch.labels[labelled], reduction="sum")
        if current.trace is not None:
            current.trace.logits = logits
        return {GENERATION: cross_entropy, **current.losses}, current.trace

    def embed(self, batch: Batch) -> Tensor:
        """The token embeddings, with each stream's projected rows in place of its placeholders."""
        flat = self.backbone.get_input_embeddings()(batch.ids.flatten())
        if self.added_embeddings is not None:
            which = batch.ids.view(-1, 1) == self.get_buffer("added_ids")
            flat = torch.where(
                which.any(1, keepdim=True), F.embedding(which.int().argmax(1), self.added_embeddings), flat
            )
        if self.projections:
            rows = [project(rows.to(flat.dtype)) for project, rows in zip(self.projections, batch.streams, strict=True)]
            flat = flat.index_copy(0, torch.cat(batch.slots), torch.cat(rows).to(flat.dtype))
        return flat.unflatten(0, batch.ids.shape)

    def use_sparse_lookups(self) -> None:
        """Where the output layer gives the embeddings a dense gradient anyway, let lookups add just their rows."""
        for module in self.backbone.modules():
            if isinstance(module, nn.Embedding) and module.weight is self.backbone.lm_head.weight:
                module.sparse = True

    def logits(self, states: Tensor) -> Tensor:
        return at_least_float32(self.backbone.lm_head(states))

    @property
    @abstractmethod
    def input_layers(self) -> nn.ModuleList:
        """The layers that read the input, and that the mixer runs between."""

    @property
    @abstractmethod
    def answer_attention(self) -> list[nn.Module]:
        """The attention modules through which the answer reads the input."""

    @abstractmethod
    def visible_from(self, batch: Batch, rows: Tensor, positions: Tensor) -> Tensor:
        """Which input positions each of `positions` [E, Q] may attend to; broadcasts to [E, Q, L]."""

    @abstractmethod
    def answer_states(self, current: Pass) -> Tensor:
        """The last hidden states, one for each entry of the batch's labels."""

    @abstractmethod
    def start(self, batch: Batch, copies: int = 1) -> Decoder:
        """Read the prompts once, and begin so many empty hypotheses for each."""
