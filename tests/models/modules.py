"""Modules for the tests, both sound and faulty."""

import torch
from torch import nn


class Weighted(nn.Module):
    """Adds a mean over the positions that `reads` allows, [E, L, L], with all that the batch says of them."""

    def __init__(self, width, start=0.5):
        super().__init__()
        self.linear = nn.Linear(width + 5, width)
        self.gate = nn.Parameter(torch.tensor(float(start)))

    def forward(self, hidden, batch):
        known = [batch.turns, batch.seconds, batch.ids % 3, batch.modality["answer"], batch.modality["question"]]
        values = self.linear(torch.cat([hidden, torch.stack([each.to(hidden) for each in known], -1)], -1))
        weights = self.reads(batch).to(hidden)
        return hidden + self.gate * (weights / weights.sum(-1, keepdim=True).clamp_min(1)) @ values


class Causal(Weighted):
    def reads(self, batch):
        return batch.mask[:, None].expand(-1, batch.mask.shape[1], -1).tril()


class WholeTurn(Weighted):
    def reads(self, batch):
        return batch.mask[:, None] & (batch.turns[:, None] == batch.turns[..., None])


class WholePrompt(Weighted):
    def reads(self, batch):
        is_last_answer = batch.modality["answer"] & (batch.turns == batch.turns.amax(1, keepdim=True))
        return (batch.mask & ~is_last_answer)[:, None]


class WithPadding(Weighted):
    def reads(self, batch):
        return torch.ones_like(batch.mask)[:, None]


class Normed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, hidden, batch):
        return self.norm(hidden.mT).mT


class Shorter(nn.Module):
    def forward(self, hidden, batch):
        return hidden[:, 1:]


class NextToken(nn.Module):
    """Reads the next position, behind a gate that is shut at first."""

    def __init__(self, gate="training"):
        super().__init__()
        self.kind = gate
        self.weight = nn.Parameter(torch.zeros(()))
        self.warmth = nn.Buffer(torch.zeros(()))

    def forward(self, hidden, batch):
        gates = {"training": self.training, "buffer": self.warmth, "above": self.weight.relu()}
        gate = gates.get(self.kind, (-self.weight).relu())
        return hidden + gate * nn.functional.pad(hidden[:, 1:], (0, 0, 0, 1))


class NotFiniteAtPadding(nn.Module):
    def forward(self, hidden, batch):
        return hidden / batch.mask[..., None]


class Unusual(nn.Module):
    """Sound, though its weight must be positive, it cannot be copied, and it is random in training."""

    def __init__(self, width):
        super().__init__()
        self.variance = nn.Parameter(torch.full((width,), 0.3))
        self.linear = nn.utils.weight_norm(nn.Linear(width, width))

    def forward(self, hidden, batch):
        return hidden + nn.functional.dropout(self.linear(hidden), 0.5, self.training) * self.variance.sqrt()


class NeedsValues(nn.Module):
    """Reads values in its constructor, as timm's blocks do, and checks its input."""

    def __init__(self, width):
        super().__init__()
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 2)]
        self.linear = nn.Linear(width, width)

    def forward(self, hidden, batch):
        assert not hidden.isnan().any()
        return hidden + self.linear(hidden)


class MeanOfRows(nn.Module):
    def forward(self, hidden, batch):
        rows = batch.modality["i3d_rgb"][..., None]
        return hidden + (hidden * rows).sum(1, keepdim=True) / rows.sum(1, keepdim=True)
