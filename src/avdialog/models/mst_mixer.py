"""MST-MIXER (Abdessaied, Shi and Bulling, ECCV 2024): the whole method, with each formula beside its code.

    1. The model    `MixerModel.encode` is the loop: embed; for each layer, track, mix, write back, layer
    2. Input        `StreamProjection`
    3. Tracking     `select_by_attention`, `Tracker.track`, and the way back: `Tracker.write_back`
    4. Graphs       `knn_graph`, `learn_graphs`, `APPNP`, `posterior_and_prior`
    5. The mixer    `MSTMixer`: the local stage and the global stage
    6. Loss         `cross_entropy`, `elbo`, `total_loss`

Beam search is in `inference/decoding.py`. All modalities run as one dense tensor with a mask, so an example gets the
same result in any batch.

Shapes: E examples, L positions, N tokens of all the inputs together, T label tokens, d width, M modalities,
k nodes of a modality, and G groups of n nodes: M groups of k in the local stage, one of M·k in the global stage.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import GENERATION_LOSS, SPAN_LOSS, MixerSettings, Settings, StreamSettings
from avdialog.data.batch import Batch
from avdialog.data.layout import Layout, check_position_counts
from avdialog.data.packing import take
from avdialog.errors import UserError
from avdialog.models.attention import IMPLEMENTATION, Decoder, Watch
from avdialog.models.connectors import TIME_FREQUENCIES, Connector, embedding_scale, time_waves, whitening
from avdialog.models.gnn import GAT, GCN, SAGE, GroupedLinear
from avdialog.models.modules import Modules, Reader
from avdialog.models.outputs import Encoded, Losses, Mixed, Nodes, Outputs
from avdialog.models.span_head import SpanHead
from avdialog.runtime.execution import at_least_float32, compute_dtype, without_autocast

# The layers that give the written-back Z start small. The graphs are not normalised, so at the usual scale Z would
# swamp the pretrained model's hidden states.
WRITTEN_BACK_SCALE = 0.1


# 1. The model


class Model(nn.Module, ABC):
    """A backbone with stream projections, modules and losses. `backbones/` has a subclass for each family."""

    model_types: ClassVar[tuple[str, ...]] = ()  # the `config.model_type` of each backbone that a subclass takes
    auto_class: ClassVar[Any]
    layout_class: ClassVar[type[Layout]]
    attention_name: ClassVar[str | None] = None  # the backbone's `attn_implementation`, if not the library's choice

    def __init__(self, backbone: Any, settings: Settings, layout: Layout) -> None:
        super().__init__()
        self.backbone = backbone
        self.layout = layout
        table = backbone.get_input_embeddings()
        self.projections: Any = nn.ModuleList(self.projection(name, settings, table) for name in settings.streams)
        self.register_buffer("added_ids", torch.tensor(layout.vocabulary.added_ids), persistent=False)
        self.added_embeddings: nn.Parameter | None = None  # used where the backbone's own embeddings are frozen

        self.inserted = Modules(settings, table.embedding_dim, len(self.layers))
        self.tracker: Tracker | None = None
        self.add_mixer(settings.mixer, table.embedding_dim)

        self.step = 0  # the trainer keeps it up to date, for losses that change over a run
        self.loss_functions = loss_functions(settings, layout.modalities, table.embedding_dim)
        self.losses = nn.ModuleDict()  # those that have weights, so that they train and are saved
        for name, function in self.loss_functions.items():
            if isinstance(function, nn.Module):
                self.losses[name] = function
        self.span_head = SpanHead(settings, table.embedding_dim) if settings.train.spans else None
        if self.span_head:
            self.loss_functions[SPAN_LOSS] = self.span_head.loss
        self.backbone_checksum: str | None = None  # of its weights as they were downloaded
        self.pretrained_weights: set[str] = set()  # with LoRA, those that are still so; checkpoints leave them out

    @property
    def device(self) -> torch.device:
        return self.get_buffer("added_ids").device

    @property
    def can_trace(self) -> bool:
        """Whether its attention can be read, for time spans and the report."""
        return self.attention_name == IMPLEMENTATION

    @property
    def gives_spans(self) -> bool:
        return self.can_trace or self.span_head is not None

    def forward(self, batch: Batch, trace: bool = False) -> Outputs:
        """Predict the batch's labels, and give every loss. `trace` also keeps attention and each call's graphs."""
        states, logits, encoded = self.predict(batch, trace)
        outputs = Outputs(batch, self.layout.modalities, encoded, states, logits, self.training, self.step)
        outputs.losses = {name: function(batch, outputs) for name, function in self.loss_functions.items()}
        if outputs.last_call:  # a custom selector, GNN or mixer may return losses too
            nodes, mixed = outputs.last_call
            for losses in (nodes.losses, mixed.losses):
                outputs.losses = add_losses(outputs.losses, spread_over_examples(losses, len(batch)))
        check_loss_shapes(outputs.losses, len(batch))
        return outputs

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """The embeddings [N, d] of ids [N]."""
        flat = self.backbone.get_input_embeddings()(ids)
        if self.added_embeddings is None:
            return flat
        matches = ids[:, None] == self.get_buffer("added_ids")  # [N, added tokens]
        added = F.embedding(matches.int().argmax(1), self.added_embeddings)
        return torch.where(matches.any(1, keepdim=True), added, flat)

    def embed(self, batch: Batch) -> Tensor:
        """The token embeddings [N, d], with each stream's projected rows in place of its placeholders."""
        flat = self.embed_tokens(batch.inputs.unpad(batch.ids))
        if batch.streams:
            projected = [self.project(stream, batch, flat.dtype) for stream in range(len(batch.streams))]
            check_position_counts(self.layout.modalities, projected, batch.slots)
            flat = self.place(flat, projected, batch.slots)
        return flat

    def projection(self, name: str, settings: Settings, table: nn.Embedding) -> nn.Module:
        """A new projection for the stream of this name."""
        stream = settings.streams[name]
        if stream.projection == "linear":
            return StreamProjection(stream, table)
        return Connector(name, stream, table, settings.input.rows)

    def project(self, stream: int, batch: Batch, dtype: torch.dtype) -> Tensor:
        """The embedding of each of a stream's positions."""
        return self.projections[stream](batch.streams[stream].to(dtype), batch.times[stream], batch.row_counts[stream])

    def place(self, tokens: Tensor, projected: list[Tensor], slots: list[Tensor]) -> Tensor:
        """The tokens' embeddings, with each stream's at its slots."""
        return tokens.index_copy(0, torch.cat(slots), torch.cat(projected).to(tokens.dtype))

    def add_mixer(self, settings: MixerSettings, width: int) -> None:
        """Only a `MixerModel` has one."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuse the settings that this family cannot follow, before any weights are loaded."""
        if settings.mixer.kind != "none" and not issubclass(cls, MixerModel):
            name = settings.backbone.label
            raise UserError(f"The mixer cannot run between the layers of {name}. Set mixer.kind=none.")

    @staticmethod
    def part_of(config: Any) -> Any:
        """The configuration of the part of a pretrained model that is the backbone."""
        return config

    @staticmethod
    def make_room(backbone: Any, tokens: int) -> None:
        """Resize the backbone's embeddings and output layer, if they have fewer than `tokens` entries."""
        if tokens > backbone.get_input_embeddings().num_embeddings:
            backbone.resize_token_embeddings(tokens, mean_resizing=False)

    def token_noise(self) -> float:
        """The standard deviation of the noise in the added tokens' initial embeddings."""
        return 0.02

    @property
    @abstractmethod
    def layers(self) -> nn.ModuleList:
        """The layers that read the input. The mixer and the modules run between them."""

    @abstractmethod
    def predict(self, batch: Batch, trace: bool) -> tuple[Tensor, Tensor, Encoded]:
        """The hidden state [T, d] that each label is predicted from, its logits, and the input after `layers`."""

    @abstractmethod
    def start(self, batch: Batch) -> Decoder:
        """Encode the prompts, and begin one empty hypothesis for each."""


class MixerModel(Model):
    """A backbone whose layers run in a loop of ours, on the real tokens alone, with the mixer between them."""

    attention_name = IMPLEMENTATION
    mixed_layers: tuple[int, ...] = ()

    def add_mixer(self, settings: MixerSettings, width: int) -> None:
        """One mixer, with one set of weights, runs before every `mixer.every`-th layer and before the last."""
        if settings.kind != "none":
            self.tracker = Tracker(settings, len(self.layout.modalities), width)
            self.mixed_layers = tuple(sorted({*range(0, len(self.layers), settings.every), len(self.layers) - 1}))

    def encode(
        self,
        batch: Batch,
        *,
        with_losses: bool = True,
        trace: bool = False,
        cache: Any = None,
        reader: Reader | None = None,
    ) -> Encoded:
        """Run the input through the layers. Answering passes a `cache` and a `reader`, to go on from there."""
        hidden, arguments = self.prepare(self.embed(batch), batch, cache)
        if self.inserted and not reader:
            reader = self.inserted.reader(batch.sequences())
        calls = {}
        traced = []
        state_attention = None
        for index, layer in enumerate(self.layers):
            if self.tracker and index in self.mixed_layers:
                last = trace or (with_losses and index == self.mixed_layers[-1])
                nodes = self.tracker.track(hidden, batch, state_attention)
                mixed = self.tracker.mix(nodes, last)
                hidden = self.tracker.write_back(hidden, batch, nodes, mixed.nodes)
                calls[index] = nodes, mixed

            if trace:
                hidden, attention = self.watch_layer(layer, hidden, arguments, None)
                state_attention = attention.take_along_dim(batch.states[..., None], 1)
                traced.append(attention)
            elif index + 1 in self.mixed_layers:  # only the state tokens' rows, so the rest can stay fused
                hidden, state_attention = self.watch_layer(layer, hidden, arguments, batch.states)
            else:
                hidden = self.run_layer(layer, hidden, arguments)

            if reader and index in reader.layers:
                hidden = batch.apart.unpad(reader.read(index, batch.apart.pad(hidden)))
        return Encoded(hidden, calls, traced)

    def watch_layer(
        self, layer: Any, hidden: Tensor, arguments: dict[str, Any], positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A layer's output, and its last attention [E, Q, L] from some positions [E, Q], or from all."""
        watch = Watch(positions)
        hidden = self.run_layer(layer, hidden, arguments | {"watch": watch})
        return hidden, watch.probabilities[-1]

    def run_layer(self, layer: Any, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        """The library's layer takes the N tokens for one sequence."""
        return layer(hidden.unsqueeze(0), **arguments).squeeze(0)

    def predict(self, batch: Batch, trace: bool) -> tuple[Tensor, Tensor, Encoded]:
        states, encoded = self.answer_states(batch, trace)
        return states, self.logits(states), encoded

    def logits(self, states: Tensor) -> Tensor:
        return at_least_float32(self.backbone.lm_head(states))

    @abstractmethod
    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        """The first layer's input [N, d], and the keyword arguments of every layer."""

    @abstractmethod
    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        """The last hidden state [T, d] that each label is predicted from, and the result of `encode`."""


# 2. Input


class StreamProjection(nn.Linear):
    """The linear layer that turns a stream's rows into embeddings. As published, it is just W x + b.

    Raw features can be many times the size of a token, and mostly their mean and a few directions. So with
    `standardize` it is σ (W P (x - mean) + b), where P whitens the rows and σ is the spread of the token embeddings.
    With `time_embedding`, a learned function of the row's time t, from 0 to 1, is added: σ Σ_j u_j cos(π j t) / j.
    """

    def __init__(self, stream: StreamSettings, table: nn.Embedding) -> None:
        super().__init__(stream.width, table.embedding_dim)
        self.standardize = stream.standardize
        self.dropout = nn.Dropout(stream.dropout)
        timed = stream.time_embedding and stream.timed
        self.time = None
        if timed:  # about the size of the projected rows, so that neither drowns the other
            self.time = nn.Parameter(0.7 * torch.randn(TIME_FREQUENCIES, table.embedding_dim))
        if self.standardize or timed:
            self.scale = nn.Buffer(embedding_scale(table))
        if self.standardize:
            self.mean = nn.Buffer(torch.zeros(stream.width))
            self.whitening = nn.Buffer(torch.eye(stream.width))  # P

    def fit(self, rows: Tensor) -> None:
        """Set the mean and P from training rows."""
        self.mean[:], self.whitening[:] = whitening(rows)

    def forward(self, rows: Tensor, times: Tensor, counts: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        if self.standardize:
            embeddings = self.scale * self.transform((rows - self.mean) @ self.whitening)
        else:
            embeddings = self.transform(rows)
        if self.time is None:
            return embeddings
        return embeddings + (self.scale * time_waves(times, self.time.dtype)) @ self.time

    def transform(self, rows: Tensor) -> Tensor:
        return F.linear(self.dropout(rows), self.weight, self.bias)


# 3. Tracking and write-back


def select_by_attention(hidden: Tensor, batch: Batch, attention: Tensor | None, k: int) -> Tensor:
    """The positions [E, M, k] of the k candidates that each state token attended to most in the layer before.

    The first layer has no `attention` [E, M, L]. It takes distinct random candidates in training, and otherwise
    those at round(linspace(0, c - 1, k)). With c < k candidates, only the first c positions count.
    """
    if attention is not None:
        scores = attention
    elif batch.noise is not None:
        scores = batch.noise[:, None]
    else:
        gaps = (batch.counts.clamp_max(k) - 1).clamp_min(1)
        step = (batch.counts - 1).double() / gaps  # in numpy.linspace's arithmetic, which decides the halves
        evenly_spaced = (torch.arange(k, device=hidden.device) * step[..., None]).round().long()
        if batch.candidates is not None:
            return torch.searchsorted(batch.candidates.cumsum(-1), evenly_spaced + 1)
        return batch.starts[..., None] + evenly_spaced
    candidates = batch.candidates
    if candidates is None:  # each modality is one stretch
        offsets = torch.arange(batch.ids.shape[1], device=hidden.device) - batch.starts[..., None]
        candidates = (offsets >= 0) & (offsets < batch.counts[..., None])
    return torch.where(candidates, scores, -1.0).topk(k, dim=-1).indices


class Tracker(nn.Module):
    """State tracking: it takes each modality's nodes out of the hidden states H, and writes the mixer's Z back."""

    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.top_k = settings.top_k
        self.keep = settings.keep
        self.select = build_plugin(settings, "selector", SELECTORS, arguments=4)
        mixer_class = build_plugin(settings, "kind", MIXERS, arguments=3)
        self.mixer = mixer_class(settings, modalities, width)

    def track(self, hidden: Tensor, batch: Batch, attention: Tensor | None) -> Nodes:
        """X_i: the rows of H at modality i's min(top_k, candidates) nodes."""
        k = min(self.top_k, batch.ids.shape[1])
        shown = hidden if self.select is select_by_attention else batch.inputs.pad(hidden)  # ours reads no states
        positions, losses = split_losses(self.select(shown, batch, attention, k))
        mask = torch.arange(k, device=hidden.device) < batch.counts[..., None]
        positions = positions * mask  # padding points at position 0, which always exists
        return Nodes(take(hidden, batch.inputs.rows_at(positions)), positions, mask, losses)

    def mix(self, nodes: Nodes, last: bool) -> Mixed:
        """Z, the mixer's new values for the nodes."""
        x = nodes.values
        # A decoder-only model's hidden states reach tens of thousands, and their products would overflow float16.
        in_float16 = compute_dtype(x.device, x.dtype) == torch.float16
        with without_autocast(x.device) if in_float16 else nullcontext():
            return Mixed(*self.mixer(x, nodes.mask, last))

    def write_back(self, hidden: Tensor, batch: Batch, nodes: Nodes, z: Tensor) -> Tensor:
        """keep · H + (1 - keep) · H', with keep = 0.9.

        H' is H, but for each node's row, which is its row of Z, and each state token's, which is the mean of its
        modality's rows of Z. A state token that is itself a node takes the node's value, and that of an absent
        modality stays as it is.
        """
        z = torch.where(nodes.mask[..., None], z.to(hidden.dtype), 0)
        node_counts = nodes.mask.sum(2).clamp_min(1)
        means = z.sum(2, keepdim=True) / node_counts[..., None, None]
        states = batch.states[..., None]
        state_is_node = (nodes.mask & (nodes.positions == states)).any(2, keepdim=True)
        present = nodes.mask[..., :1]

        # Each modality has k + 1 targets: its nodes, and then its state token.
        written = torch.cat([nodes.mask, present & ~state_is_node], 2)
        positions = torch.cat([nodes.positions, states], 2)
        targets = torch.cat([z, means], 2)
        rows = batch.inputs.rows_at(positions)
        # The formula equals H + (1 - keep) · (H' - H), and H' - H is 0 but for those few rows.
        changes = (targets - take(hidden, rows)) * written[..., None]
        return hidden.index_add(0, rows.flatten(), changes.flatten(0, 2), alpha=1 - self.keep)


# 4. Graphs. X is [E, G, n, d], `mask` [E, G, n] and a graph [E, G, n, n], with 0 wherever a node is padding.


@torch.no_grad()
def knn_graph(x: Tensor, mask: Tensor, neighbours: int) -> Tensor:
    """A0[m, n] = 1 where n is among the nodes most cosine-similar to m, itself included. It is not made symmetric."""
    unit = F.normalize(at_least_float32(x), dim=-1)
    edges = edge_mask(mask)
    with without_autocast(x.device):  # half precision would make ties of close neighbours
        similarity = torch.where(edges, unit @ unit.mT, -torch.inf)
    nearest = similarity.topk(min(neighbours, x.shape[-2]), dim=-1).indices
    return torch.zeros_like(similarity).scatter_(-1, nearest, 1.0) * edges


class GraphLearner(nn.Module):
    """The weights of a graph learner: w, and for a local one the square linear layer that X passes through first."""

    def __init__(self, groups: int, width: int, heads: int, local: bool) -> None:
        super().__init__()
        self.project = GroupedLinear(groups, width) if local else nn.Identity()
        bound = (6 / (heads + width)) ** 0.5  # Xavier-uniform
        self.w = nn.Parameter(torch.empty(groups, heads, width).uniform_(-bound, bound))


def learn_graphs(learners: list[Any], inputs: list[Tensor], mask: Tensor) -> tuple[Tensor, ...]:
    """G(X)[m, n] = relu(mean over heads h of cos(w_h ⊙ x_m, w_h ⊙ x_n)), for several learners in one product."""
    if learners[0] is None:  # the ablation with random graphs
        return tuple(random_graph(x, mask) for x in inputs)
    projected = [learner.project(each) for learner, each in zip(learners, inputs, strict=True)]
    x = torch.stack(projected)  # [learners, E, G, n, d]
    w = torch.stack([learner.w for learner in learners]).to(x.dtype)
    w = w[:, None, :, :, None]  # [learners, 1, G, heads, 1, d]
    # (w_h ⊙ x_m) · (w_h ⊙ x_n) = (w_h² ⊙ x_m) · x_n, so all heads share one product with X.
    weighted = (w * w * x[:, :, :, None]).flatten(3, 4)  # [learners, E, G, heads·n, d]
    dots = (weighted @ x.mT).unflatten(3, (-1, x.shape[3]))  # [learners, E, G, heads, n, n]
    dots = at_least_float32(dots)
    squared_norms = dots.diagonal(dim1=-2, dim2=-1)
    # Padding gets an infinite norm, and so no edges. A row of zeros gets a tiny one, and so a finite gradient.
    inverse_norms = (squared_norms + torch.where(mask[:, :, None], 1e-20, torch.inf)).rsqrt()
    cosines = dots * inverse_norms[..., :, None] * inverse_norms[..., None, :]
    return F.relu(cosines.mean(3)).unbind()


def random_graph(x: Tensor, mask: Tensor) -> Tensor:
    """relu of a standard normal number for each edge."""
    edges = edge_mask(mask)
    return F.relu(torch.randn_like(edges, dtype=at_least_float32(x).dtype)) * edges


class APPNP(nn.Module):
    """The GNN: h = lin2(relu(lin1(X))); x = h; K times, x = 0.9 A x + 0.1 h; the result is x / K."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.steps = settings.gnn_steps
        self.teleport = settings.teleport
        self.dropout = nn.Dropout(settings.dropout)
        self.lin1 = GroupedLinear(groups, width)
        self.lin2 = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        h = F.relu(self.lin1(self.dropout(nodes)))
        h = self.lin2(self.dropout(h))
        x = h.flatten(0, 1) / self.steps  # all that follows is linear in h, so the division by K can come first
        spread = (1 - self.teleport) * graph.to(x.dtype).flatten(0, 1)
        restart = self.teleport * x
        for _ in range(self.steps):
            x = torch.baddbmm(restart, spread, x)  # restart + spread @ x
        return x.view(h.shape)


def mlp(groups: int, width: int, layers: int, dropout: float, output_scale: float) -> nn.Sequential:
    """The prior's MLP: one linear layer, or linear, GELU, dropout, linear."""
    hidden = [GroupedLinear(groups, width), nn.GELU(), nn.Dropout(dropout)] if layers == 2 else []
    return nn.Sequential(*hidden, GroupedLinear(groups, width, output_scale))


class GraphNetwork(nn.Module):
    """The weights of a posterior or a prior: the learners G1 and G2, a GNN, and for a prior an MLP."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, *, local: bool, prior: bool) -> None:
        super().__init__()
        written_back = not local or settings.stages == "local"
        output_scale = WRITTEN_BACK_SCALE if written_back else 1.0
        self.learner1: GraphLearner | None = None
        self.learner2: GraphLearner | None = None
        if not settings.random_graphs:
            self.learner1 = GraphLearner(groups, width, settings.learner_heads, local)
            self.learner2 = GraphLearner(groups, 2 * width, settings.learner_heads, local)
        self.gnn = None
        self.mlp = None
        if written_back or not settings.random_graphs:  # else nothing reads Z, and its weights would get no gradient
            self.gnn = build_gnn(settings, groups, width, output_scale)
            if prior:
                self.mlp = mlp(groups, width, settings.mlp_layers, settings.dropout, output_scale)

    def propagate(self, x: Tensor, a1: Tensor, a0: Tensor) -> tuple[Tensor, Losses]:
        """[Z1, Z2], joined along the features: Z1 = GNN(X, A1), and Z2 = MLP(X) in a prior or else GNN(X, A0)."""
        if self.gnn is None:
            return torch.cat([x, x], -1), {}
        if self.mlp is not None:
            z1, losses = split_losses(self.gnn(x, a1.to(x.dtype)))
            return torch.cat([z1, self.mlp(x)], -1), losses
        # Z1 and Z2 come from one call, on a batch of twice the size.
        both_x = torch.cat([x, x])
        both_graphs = torch.cat([a1, a0]).to(x.dtype)
        both_z, both_losses = split_losses(self.gnn(both_x, both_graphs))
        z = torch.cat(both_z.chunk(2), -1)
        return z, {name: loss.view(2, -1).sum(0) for name, loss in both_losses.items()}


def posterior_and_prior(
    networks: list[GraphNetwork], x: Tensor, mask: Tensor, a0: Tensor, r: float, s: float
) -> tuple[Tensor, list[Tensor], Losses]:
    """Run a posterior, and a prior if there is a second network. Gives the mean of their Z, and each one's A.

    posterior(X, A0):                        prior(X):
      A1 = (1 - r) G1(X) + r A0                A1 = G1(X)
      Z1 = GNN(X, A1)                          Z1 = GNN(X, A1)
      Z2 = GNN(X, A0)                          Z2 = MLP(X)
      A2 = (1 - r) G2([Z1, Z2]) + r A0         A2 = G2([Z1, Z2])

    Both give A = (1 - s) A1 + s A2 and Z = (Z1 + Z2) / 2.
    """

    def biased(posterior: Tensor, *prior: Tensor) -> list[Tensor]:
        return [torch.lerp(posterior, a0, r), *prior]

    x = x.to(compute_dtype(x.device, x.dtype))  # once for all the products
    a1 = biased(*learn_graphs([net.learner1 for net in networks], [x] * len(networks), mask))
    z = []  # each network's [Z1, Z2]
    losses = []
    for net, graph in zip(networks, a1, strict=True):
        its_z, its_losses = net.propagate(x, graph, a0)
        z.append(its_z)
        losses.append(its_losses)
    a2 = biased(*learn_graphs([net.learner2 for net in networks], z, mask))
    graphs = [torch.lerp(first, second, s) for first, second in zip(a1, a2, strict=True)]
    mean_z = torch.stack(z).unflatten(-1, (2, -1)).mean((0, -2))  # over the networks, and over Z1 and Z2
    return mean_z, graphs, add_losses(*losses)


# 5. The mixer


class MSTMixer(nn.Module):
    """A local stage learns a graph within each modality; from those, a global stage learns one over all nodes."""

    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.stages = settings.stages
        self.neighbours = settings.neighbours
        self.conditioning = settings.conditioning
        self.ratios = settings.initial_ratio, settings.second_ratio  # r and s
        if self.stages != "global":
            self.local_posterior = GraphNetwork(settings, modalities, width, local=True, prior=False)
            self.local_prior = GraphNetwork(settings, modalities, width, local=True, prior=True)
        if self.stages != "local":
            self.global_posterior = GraphNetwork(settings, 1, width, local=False, prior=False)
            self.global_prior = GraphNetwork(settings, 1, width, local=False, prior=True)

    def forward(self, nodes: Tensor, mask: Tensor, last: bool) -> Mixed:
        """New values Z for the nodes [E, M, k, d]. Only the `last` call's graphs count in the loss."""
        if self.stages == "global":
            return self.global_stage(nodes, mask, None)
        local = self.local_stage(nodes, mask, last)
        if self.stages == "local":
            return local
        mixed = self.global_stage(nodes, mask, local.graphs["local_posterior"])
        return Mixed(mixed.nodes, add_losses(local.losses, mixed.losses), local.graphs | mixed.graphs)

    def local_stage(self, x: Tensor, mask: Tensor, last: bool) -> Mixed:
        """Each modality has a posterior and a prior of its own, and A0 is the kNN graph of its nodes."""
        networks = [self.local_posterior, self.local_prior]
        if not last and self.stages == "both":  # the local Z are unused, so the prior feeds the loss alone
            networks.pop()
        a0 = knn_graph(x, mask, self.neighbours)
        if self.conditioning:
            z, graphs, losses = self.conditioned(networks, x, mask, a0)
        else:
            z, graphs, losses = posterior_and_prior(networks, x, mask, a0, *self.ratios)
        names = ["local_posterior", "local_prior"]
        return Mixed(z, losses, dict(zip(names, graphs, strict=False)))

    def global_stage(self, nodes: Tensor, mask: Tensor, local_graphs: Tensor | None) -> Mixed:
        """X stacks all nodes, A0 is the block diagonal of the local posteriors' A, and Z = (Zq + Zp) / 2."""
        x = as_one_group(nodes)
        mask = as_one_group(mask)
        a0 = knn_graph(x, mask, self.neighbours) if local_graphs is None else block_diagonal(local_graphs)
        z, (q, p), losses = posterior_and_prior([self.global_posterior, self.global_prior], x, mask, a0, *self.ratios)
        return Mixed(z.reshape(nodes.shape), losses, {"global_posterior": q, "global_prior": p})

    def conditioned(
        self, networks: list[GraphNetwork], x: Tensor, mask: Tensor, a0: Tensor
    ) -> tuple[Tensor, list[Tensor], Losses]:
        """Multi-modal conditioning: modality i's result is the mean, over all j, of what j's network gives for X_i."""
        examples, modalities = x.shape[:2]

        def to_every_network(tensor: Tensor) -> Tensor:  # [E, M, …] -> [E·M, M, …]
            return tensor.flatten(0, 1)[:, None].expand(-1, modalities, *tensor.shape[2:])

        def mean_over_networks(tensor: Tensor) -> Tensor:  # [E·M, M, …] -> [E, M, …]
            return tensor.mean(1).unflatten(0, (examples, modalities))

        z, graphs, losses = posterior_and_prior(
            networks, to_every_network(x), to_every_network(mask), to_every_network(a0), *self.ratios
        )
        z = mean_over_networks(z)
        graphs = [mean_over_networks(graph) for graph in graphs]
        losses = {name: loss.view(examples, modalities).mean(1) for name, loss in losses.items()}
        return z, graphs, losses


class KnnMixer(nn.Module):
    """The ablation with no learners and no elbo: Z = GNN(X, the kNN graph of X)."""

    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.neighbours = settings.neighbours
        self.gnn = build_gnn(settings, 1, width, WRITTEN_BACK_SCALE)

    def forward(self, nodes: Tensor, mask: Tensor, last: bool) -> Mixed:
        x = as_one_group(nodes)
        graph = knn_graph(x, as_one_group(mask), self.neighbours)
        z, losses = split_losses(self.gnn(x, graph.to(x.dtype)))
        return Mixed(z.reshape(nodes.shape), losses, {"knn": graph})


SELECTORS = {"attention": select_by_attention}
GNNS = {"appnp": APPNP, "gcn": GCN, "sage": SAGE, "gat": GAT}
MIXERS = {"mst": MSTMixer, "knn": KnnMixer}


def build_plugin(settings: MixerSettings, name: str, built_in: dict[str, Any], arguments: int) -> Any:
    """The selector, GNN class or mixer class that `mixer.NAME` names, built-in or custom, with its options bound.

    `arguments` is the number of positional arguments that it will be called with.
    """
    found = plugin(f"mixer.{name}", getattr(settings, name), built_in)
    options = getattr(settings, f"{name}_options")
    return with_options(f"mixer.{name}", found, options, arguments)


def build_gnn(settings: MixerSettings, groups: int, width: int, output_scale: float) -> Any:
    gnn_class = build_plugin(settings, "gnn", GNNS, arguments=4)
    return gnn_class(settings, groups, width, output_scale)


# 6. Loss. Each loss is a function of the batch and the outputs, and gives one value for each example.


def loss_functions(settings: Settings, modalities: list[str], width: int) -> dict[str, Any]:
    """The built-in losses, and the custom ones that `losses.NAME` adds, by name."""
    functions: dict[str, Any] = {
        GENERATION_LOSS: partial(cross_entropy, label_smoothing=settings.train.label_smoothing)
    }
    if settings.mixer.kind == "mst":
        if settings.mixer.stages in ("local", "both"):
            functions["elbo_local"] = elbo_local
        if settings.mixer.stages in ("global", "both"):
            functions["elbo_global"] = elbo_global
    offered = {"width": width, "modalities": modalities}
    for name, custom in settings.losses.items():
        setting = f"losses.{name}"
        found = plugin(setting, custom.path)
        if isinstance(found, type):  # a module, which may have weights that train
            loss_class = with_options(setting, found, custom.options, positional=0, **offered)
            functions[name] = loss_class()
        else:  # a function of the batch and the outputs
            functions[name] = with_options(setting, found, custom.options, positional=2, **offered)
    return functions


def cross_entropy(batch: Batch, outputs: Outputs, label_smoothing: float = 0) -> Tensor:
    """The cross-entropy, summed over an example's label tokens."""
    smoothing = label_smoothing if outputs.training else 0
    per_token = F.cross_entropy(outputs.logits, outputs.labels, reduction="none", label_smoothing=smoothing)
    return outputs.per_example(per_token)


def elbo_local(batch: Batch, outputs: Outputs) -> Tensor:
    """The elbo of the last call's local graphs, as a mean over the modalities that an example has."""
    assert outputs.last_call
    nodes, mixed = outputs.last_call
    per_modality = elbo(mixed.graphs["local_posterior"], mixed.graphs["local_prior"], nodes.mask)
    present = nodes.mask[..., 0]
    return per_modality.sum(-1) / present.sum(-1).clamp_min(1)


def elbo_global(batch: Batch, outputs: Outputs) -> Tensor:
    """The elbo of the last call's global graphs."""
    assert outputs.last_call
    nodes, mixed = outputs.last_call
    return elbo(mixed.graphs["global_posterior"], mixed.graphs["global_prior"], as_one_group(nodes.mask))[:, 0]


def elbo(q: Tensor, p: Tensor, mask: Tensor) -> Tensor:
    """0.5 · the mean over a group's edges of KL(Bernoulli(sigmoid Aq) ‖ Bernoulli(sigmoid Ap)): [E, G]."""
    divergence = q.sigmoid() * (q - p) + F.softplus(p) - F.softplus(q)  # 0 at padding, where both graphs are 0
    edge_counts = mask.sum(-1).square().clamp_min(1)
    return 0.5 * divergence.sum((-1, -2)) / edge_counts


def mean_losses(sums: Mapping[str, Any], tokens: int, examples: int) -> dict[str, Any]:
    """The cross-entropy as a mean over label tokens, and every other loss as a mean over examples."""
    means = {}
    for name, loss in sums.items():
        count = tokens if name == GENERATION_LOSS else examples
        means[name] = loss / count
    return means


def total_loss(losses: Losses, weights: Mapping[str, float]) -> Tensor:
    """cross-entropy + 100 · elbo_local + 100 · elbo_global, with the default `loss_weights`."""
    weighted = [weights.get(name, 1.0) * loss for name, loss in losses.items()]
    return sum(weighted[1:], start=weighted[0])


def split_losses(output: Tensor | tuple[Tensor, Losses]) -> tuple[Tensor, Losses]:
    """A GNN's or selector's result, and the named losses that it may return with it."""
    return output if isinstance(output, tuple) else (output, {})


def spread_over_examples(losses: Losses, examples: int) -> Losses:
    """Losses of shape [E]. One that is a single number is a sum over the batch, and is shared out equally."""
    spread = {}
    for name, loss in losses.items():
        spread[name] = loss.expand(examples) / examples if loss.ndim == 0 else loss
    return spread


def check_loss_shapes(losses: Losses, examples: int) -> None:
    for name, loss in losses.items():
        if getattr(loss, "shape", None) != (examples,):
            found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(
                f"losses.{name} must give one value for each example: shape ({examples},) for this batch, not "
                f"{found}. outputs.per_example sums values that are for each token."
            )


def add_losses(*several: Losses) -> Losses:
    """All the losses in one dictionary, with those of the same name summed."""
    total: Losses = {}
    for losses in several:
        for name, loss in losses.items():
            total[name] = total[name] + loss if name in total else loss
    return total


# Tensor helpers


def edge_mask(mask: Tensor) -> Tensor:
    """[…, n] -> […, n, n], true where neither node is padding."""
    return mask[..., :, None] & mask[..., None, :]


def as_one_group(tensor: Tensor) -> Tensor:
    """[E, M, k, …] -> [E, 1, M·k, …]"""
    return tensor.flatten(1, 2)[:, None]


def block_diagonal(graphs: Tensor) -> Tensor:
    """[E, M, k, k] -> [E, 1, M·k, M·k]"""
    examples, modalities, k, _ = graphs.shape
    same_modality = torch.eye(modalities, dtype=graphs.dtype, device=graphs.device)
    blocks = graphs[:, :, :, None, :] * same_modality[:, None, :, None]  # [E, M, k, M, k]
    return blocks.reshape(examples, 1, modalities * k, modalities * k)
