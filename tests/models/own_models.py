"""Whole models for the tests, both sound and faulty."""

import torch
from torch import nn

import avdialog


class Recurrent(avdialog.DialogModel):
    def __init__(self, tokens, width=24, both_ways=False):
        super().__init__(tokens, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.both_ways = both_ways

    def forward(self, hidden, batch):
        states = self.gru(hidden + batch.turns[..., None] + batch.modality["answer"][..., None])[0]
        return states + self.gru(hidden.flip(1))[0].flip(1) if self.both_ways else states


class ReadsNextToken(Recurrent):
    """Its gate starts closed, so only other weights show what it reads."""

    def __init__(self, tokens):
        super().__init__(tokens)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, hidden, batch):
        following = self.embeddings(batch.ids) * batch.mask[..., None]
        return super().forward(hidden, batch) + self.gate * nn.functional.pad(following[:, 1:], (0, 0, 0, 1))


class WithPositions(Recurrent):
    def __init__(self, tokens, positions=128):
        super().__init__(tokens)
        self.most_positions = positions
        self.places = nn.Embedding(positions, 24)

    def forward(self, hidden, batch):
        return super().forward(hidden + self.places(torch.arange(hidden.shape[1])), batch)
