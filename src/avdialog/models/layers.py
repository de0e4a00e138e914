"""Layers with separate weights for each of G groups of nodes, run as one product. Inputs are [E, G, k, d]."""

import torch
from torch import Tensor, nn


class GroupedLinear(nn.Module):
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


def mlp(groups: int, width: int, layers: int, dropout: float, output_scale: float) -> nn.Sequential:
    hidden = [GroupedLinear(groups, width), nn.GELU(), nn.Dropout(dropout)] if layers == 2 else []
    return nn.Sequential(*hidden, GroupedLinear(groups, width, output_scale))
