"""The mixers: new values for the chosen nodes of all modalities. They know no backbone.

`forward(nodes [E, M, k, d], real [E, M, k], last) -> Mixed`. Only the `last` call's losses count.
Shapes: E examples, M modalities, k nodes, d width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from avdialog.config.plugins import plugin
from avdialog.config.settings import MixerSettings
from avdialog.models.gnn import GNNS
from avdialog.models.graphs import WRITTEN_BACK_SCALE, GraphNetwork, Inferred, edges_between, elbo, knn_graph
from avdialog.models.losses import Losses, add_losses, split_losses


class Mixed(NamedTuple):
    nodes: Tensor  # Z, [E, M, k, d]
    losses: Losses = {}  # noqa: RUF012  each [E]
    graphs: dict[str, Tensor] = {}  # noqa: RUF012  each [E, G, n, n], for pictures


class MstMixer(nn.Module):
    """A local stage learns a graph within each modality; from those, a global stage learns one over all nodes."""

    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.settings = settings
        if settings.stages != "global":
            self.local_posterior = GraphNetwork(settings, modalities, width, local=True, prior=False)
            self.local_prior = GraphNetwork(settings, modalities, width, local=True, prior=True)
        if settings.stages != "local":
            self.global_posterior = GraphNetwork(settings, 1, width, local=False, prior=False)
            self.global_prior = GraphNetwork(settings, 1, width, local=False, prior=True)

    def forward(self, nodes: Tensor, real: Tensor, last: bool) -> Mixed:
        if self.settings.stages == "global":
            return self._global_stage(nodes, real, None)
        local = self._local_stage(nodes, real, with_prior=last or self.settings.stages == "local")
        if self.settings.stages == "local":
            return local
        mixed = self._global_stage(nodes, real, _block_diagonal(local.graphs["local_posterior"]))
        return Mixed(mixed.nodes, add_losses(local.losses, mixed.losses), local.graphs | mixed.graphs)

    def _local_stage(self, x: Tensor, real: Tensor, with_prior: bool) -> Mixed:
        edges = edges_between(real)
        q = self._run_local(self.local_posterior, x, edges, knn_graph(x, edges, self.settings.neighbours))
        if not with_prior:  # it feeds the loss alone
            return Mixed(q.nodes, {}, {"local_posterior": q.graph})
        p = self._run_local(self.local_prior, x, edges)
        present = real.any(-1).sum(-1).clamp_min(1)
        losses = add_losses({"elbo_local": elbo(q.graph, p.graph, edges).sum(-1) / present}, q.losses, p.losses)
        return Mixed((q.nodes + p.nodes) / 2, losses, {"local_posterior": q.graph, "local_prior": p.graph})

    def _run_local(self, network: GraphNetwork, *inputs: Tensor) -> Inferred:
        if not self.settings.conditioning:
            return network(*inputs)
        # Conditioning: every modality's nodes go through every modality's network, and the results are averaged.
        examples, modalities = inputs[0].shape[:2]
        graph, nodes, losses = network(*(part.flatten(0, 1)[:, None].expand(-1, modalities, -1, -1) for part in inputs))
        graph, nodes = (part.mean(1).unflatten(0, (examples, modalities)) for part in (graph, nodes))
        return Inferred(graph, nodes, {name: loss.view(examples, -1).mean(1) for name, loss in losses.items()})

    def _global_stage(self, nodes: Tensor, real: Tensor, initial: Tensor | None) -> Mixed:
        x, edges = _as_one_group(nodes, real)
        q = self.global_posterior(
            x, edges, knn_graph(x, edges, self.settings.neighbours) if initial is None else initial
        )
        p = self.global_prior(x, edges)
        losses = add_losses({"elbo_global": elbo(q.graph, p.graph, edges)[:, 0]}, q.losses, p.losses)
        graphs = {"global_posterior": q.graph, "global_prior": p.graph}
        return Mixed(((q.nodes + p.nodes) / 2).reshape(nodes.shape), losses, graphs)


class KnnMixer(nn.Module):
    """The ablation with no learners and no elbo: Z = GNN(X, the kNN graph of X)."""

    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.neighbours = settings.neighbours
        self.gnn = plugin("mixer.gnn", settings.gnn, GNNS)(settings, 1, width, WRITTEN_BACK_SCALE)

    def forward(self, nodes: Tensor, real: Tensor, last: bool) -> Mixed:
        x, edges = _as_one_group(nodes, real)
        graph = knn_graph(x, edges, self.neighbours)
        mixed, losses = split_losses(self.gnn(x, graph.to(x.dtype)))
        return Mixed(mixed.reshape(nodes.shape), losses, {"knn": graph})


def _as_one_group(nodes: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    return nodes.flatten(1, 2)[:, None], edges_between(real.flatten(1)[:, None])


def _block_diagonal(graphs: Tensor) -> Tensor:
    """[E, M, k, k] -> [E, 1, M k, M k]"""
    examples, modalities, k, _ = graphs.shape
    same = torch.eye(modalities, dtype=graphs.dtype, device=graphs.device)
    return (graphs[:, :, :, None, :] * same[:, None, :, None]).reshape(examples, 1, modalities * k, modalities * k)


MIXERS = {"mst": MstMixer, "knn": KnnMixer}
