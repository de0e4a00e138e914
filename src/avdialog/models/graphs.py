"""Learning graphs over G groups of k nodes: X is [E, G, k, d], and A and `edges` are [E, G, k, k].

E counts examples and d is the width. `edges` is true where both nodes are real.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.plugins import plugin
from avdialog.config.settings import MixerSettings
from avdialog.models.gnn import GNNS
from avdialog.models.layers import GroupedLinear, mlp
from avdialog.models.losses import Losses, add_losses, split_losses
from avdialog.models.mixer_kernels import weighted_dots

# A is not normalised, so at full scale Z would swamp the pretrained model.
WRITTEN_BACK_SCALE = 0.1


def edges_between(real: Tensor) -> Tensor:
    return real[..., :, None] & real[..., None, :]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def knn_graph(x: Tensor, edges: Tensor, neighbours: int) -> Tensor:
    """A0[m, n] = 1 where n is among the nodes most cosine-similar to m, itself included."""
    unit = F.normalize(at_least_float32(x.detach()), dim=-1)
    with torch.autocast(x.device.type, enabled=False):
        similarity = (unit @ unit.mT).masked_fill(~edges, -torch.inf)
    nearest = similarity.topk(min(neighbours, x.shape[-2]), dim=-1).indices
    return torch.zeros_like(similarity).scatter(-1, nearest, 1.0) * edges


def elbo(posterior: Tensor, prior: Tensor, edges: Tensor) -> Tensor:
    """Half the mean of KL(Bernoulli(sigmoid Aq) ‖ Bernoulli(sigmoid Ap)) over each group's real edges: [E, G]."""
    q, p = at_least_float32(posterior), at_least_float32(prior)
    divergence = q.sigmoid() * (q - p) + F.softplus(p) - F.softplus(q)
    return 0.5 * (divergence * edges).sum((-1, -2)) / edges.sum((-1, -2)).clamp_min(1)


class GraphLearner(nn.Module):
    """G(X)[m, n] = relu(mean over heads h of cos(w_h ⊙ x_m, w_h ⊙ x_n)); a local one first projects X."""

    def __init__(self, groups: int, width: int, heads: int, local: bool) -> None:
        super().__init__()
        self.project = GroupedLinear(groups, width) if local else nn.Identity()
        bound = (6 / (heads + width)) ** 0.5  # Xavier-uniform
        self.w = nn.Parameter(torch.empty(groups, heads, width).uniform_(-bound, bound))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        # (w ⊙ x_m) · (w ⊙ x_n), for each head: [E, G, heads, k, k]
        dots = at_least_float32(weighted_dots(self.project(x), self.w.square()))
        inverse_norms = dots.diagonal(dim1=-2, dim2=-1).clamp_min(1e-24).rsqrt()
        cosines = dots * inverse_norms[..., :, None] * inverse_norms[..., None, :]
        return F.relu(cosines.mean(2)) * edges


class RandomLearner(nn.Module):
    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return F.relu(torch.randn_like(edges, dtype=x.dtype)) * edges


class Inferred(NamedTuple):
    graph: Tensor  # A
    nodes: Tensor  # Z
    losses: Losses  # any that a custom GNN returned


class GraphNetwork(nn.Module):
    """A posterior, which is given an initial graph A0, or a prior, which is not.

    posterior(X, A0):                        prior(X):
      A1 = (1 - r) G1(X) + r A0                A1 = G1(X)
      Z1 = GNN(X, A1)                          Z1 = GNN(X, A1)
      Z2 = GNN(X, A0)                          Z2 = MLP(X)
      A2 = (1 - r) G2([Z1, Z2]) + r A0         A2 = G2([Z1, Z2])
    Both give A = (1 - s) A1 + s A2 and Z = (Z1 + Z2) / 2. r is `initial_ratio`, and s `second_ratio`.
    """

    def __init__(self, settings: MixerSettings, groups: int, width: int, *, local: bool, prior: bool) -> None:
        super().__init__()
        self.r, self.s = settings.initial_ratio, settings.second_ratio
        written_back = not local or settings.stages == "local"
        output_scale = WRITTEN_BACK_SCALE if written_back else 1.0
        self.learner1, self.learner2 = (
            RandomLearner() if settings.random_graphs else GraphLearner(groups, size, settings.learner_heads, local)
            for size in (width, 2 * width)
        )
        self.gnn = self.mlp = None
        if written_back or not settings.random_graphs:  # else nothing reads Z, and its weights would get no gradient
            self.gnn = plugin("mixer.gnn", settings.gnn, GNNS)(settings, groups, width, output_scale)
            self.mlp = mlp(groups, width, settings.mlp_layers, settings.dropout, output_scale) if prior else None

    def forward(self, x: Tensor, edges: Tensor, initial: Tensor | None = None) -> Inferred:
        def biased(graph: Tensor) -> Tensor:
            return graph if initial is None else (1 - self.r) * graph + self.r * initial

        a1 = biased(self.learner1(x, edges))
        z1 = z2 = x
        losses: Losses = {}
        if self.gnn is not None:
            z1, losses = split_losses(self.gnn(x, a1.to(x.dtype)))
            if self.mlp is not None:
                z2 = self.mlp(x)
            elif initial is not None:
                z2, more = split_losses(self.gnn(x, initial.to(x.dtype)))
                losses = add_losses(losses, more)
        a2 = biased(self.learner2(torch.cat([z1, z2], dim=-1), edges))
        return Inferred((1 - self.s) * a1 + self.s * a2, (z1 + z2) / 2, losses)
