"""Graph neural networks: `forward(nodes [E, G, k, d], graph [E, G, k, k]) -> [E, G, k, d]`.

`graph[m, n]` is the weight with which node m hears node n. It is 0 wherever either is padding.
Shapes: E examples, G groups, k nodes, d width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import MixerSettings
from avdialog.models.layers import GroupedLinear


class APPNP(nn.Module):
    """h = lin2(relu(lin1(X))); K times, x = (1 - teleport) A x + teleport h; the result is x / K."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.steps, self.teleport = settings.gnn_steps, settings.teleport
        self.dropout = nn.Dropout(settings.dropout)
        self.lin1 = GroupedLinear(groups, width)
        self.lin2 = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        x = h = self.lin2(self.dropout(F.relu(self.lin1(self.dropout(nodes)))))
        for _ in range(self.steps):
            x = torch.lerp(graph @ x, h, self.teleport)
        return x / self.steps


class GCN(nn.Module):
    """Kipf and Welling (2017): D^-1/2 (A + I) D^-1/2 X W."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.linear = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        graph = _with_self_loops(graph)
        scale = graph.sum(-1).rsqrt()
        return self.linear((scale[..., :, None] * graph * scale[..., None, :]) @ self.dropout(nodes))


class SAGE(nn.Module):
    """Hamilton et al. (2017): X W1 + (the weighted mean of the neighbours) W2."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.own = GroupedLinear(groups, width, output_scale)
        self.neighbours = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        nodes = self.dropout(nodes)
        return self.own(nodes) + self.neighbours(graph / graph.sum(-1, keepdim=True).clamp_min(1e-4) @ nodes)


class GAT(nn.Module):
    """Veličković et al. (2018), with one head. An edge's weight multiplies its attention, so the graph can learn."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.linear = GroupedLinear(groups, width, output_scale)
        self.attention = nn.Parameter(torch.randn(groups, width, 2) / width**0.5)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        h = self.linear(self.dropout(nodes))
        as_listener, as_speaker = (h @ self.attention).unbind(-1)
        graph = _with_self_loops(graph)
        scores = F.leaky_relu(as_listener[..., :, None] + as_speaker[..., None, :], 0.2)
        scores = (scores + graph.clamp_min(1e-7).log()).masked_fill(graph <= 0, -torch.inf)
        return scores.softmax(-1) @ h


def _with_self_loops(graph: Tensor) -> Tensor:
    return graph + torch.eye(graph.shape[-1], dtype=graph.dtype, device=graph.device)


GNNS = {"appnp": APPNP, "gcn": GCN, "sage": SAGE, "gat": GAT}
