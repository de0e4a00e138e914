"""The grouped linear layer that the mixer is built of, and the GNNs that the ablations put in place of APPNP.

A GNN maps nodes [E, G, n, d] and a graph [E, G, n, n] to new nodes. `graph[m, n]` is the weight of the edge from
node n to node m, and 0 wherever either is padding. Shapes: E examples, G groups, n nodes, d width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import MixerSettings


class GroupedLinear(nn.Module):
    """A linear layer with separate weights for each of G groups, run as one batched product on [E, G, n, d]."""

    half_precisions = ("bfloat16",)  # for `cast_once`: under float16, the mixer runs in float32

    def __init__(self, groups: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        bound = scale / width**0.5  # torch's default for a linear layer, scaled
        self.weight = nn.Parameter(torch.empty(groups, width, width).uniform_(-bound, bound))  # [G, in, out]
        self.bias = nn.Parameter(torch.empty(groups, width).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        examples, groups, nodes, width = x.shape
        by_group = x.transpose(0, 1).reshape(groups, examples * nodes, width)
        result = torch.baddbmm(self.bias[:, None], by_group, self.weight)
        return result.view(groups, examples, nodes, width).transpose(0, 1)


class GCN(nn.Module):
    """Kipf and Welling (2017): D^-1/2 (A + I) D^-1/2 X W."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.linear = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        graph = _with_self_loops(graph)
        scale = graph.sum(-1).rsqrt()  # D^-1/2
        normalised = scale[..., :, None] * graph * scale[..., None, :]
        return self.linear(normalised @ self.dropout(nodes))


class SAGE(nn.Module):
    """Hamilton et al. (2017): X W1 + (the weighted mean of the neighbours) W2."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.own = GroupedLinear(groups, width, output_scale)
        self.neighbours = GroupedLinear(groups, width, output_scale)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        nodes = self.dropout(nodes)
        from_itself = self.own(nodes)
        weights = graph / graph.sum(-1, keepdim=True).clamp_min(1e-4)
        return from_itself + self.neighbours(weights @ nodes)


class GAT(nn.Module):
    """Veličković et al. (2018), with one head. An edge's weight multiplies its attention, so the graph can learn."""

    def __init__(self, settings: MixerSettings, groups: int, width: int, output_scale: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.linear = GroupedLinear(groups, width, output_scale)
        self.attention = nn.Parameter(torch.randn(groups, width, 2) / width**0.5)

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        h = self.linear(self.dropout(nodes))
        as_target, as_source = (h @ self.attention).unbind(-1)
        graph = _with_self_loops(graph)
        scores = F.leaky_relu(as_target[..., :, None] + as_source[..., None, :], 0.2)
        scores = (scores + graph.clamp_min(1e-7).log()).masked_fill(graph <= 0, -torch.inf)
        return scores.softmax(-1) @ h


def _with_self_loops(graph: Tensor) -> Tensor:
    return graph + torch.eye(graph.shape[-1], dtype=graph.dtype, device=graph.device)
