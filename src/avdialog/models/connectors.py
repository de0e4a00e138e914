"""Connectors other than the paper's linear layer, and the preparation of features that all connectors share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avdialog.config.settings import StreamSettings
from avdialog.data.layout import build_custom_connector
from avdialog.runtime.execution import at_least_float32

TIME_FREQUENCIES = 4


def whitening(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' mean, and P, which gives each column unit variance and then multiplies by (C + I)^-1/2.

    C is the columns' correlation, and I keeps its weak directions from being blown up. The result has unit power.
    """
    mean = rows.mean(0)
    std = rows.std(0, correction=0)
    if std.any():
        least_std = 0.1 * std[std > 0].median()  # so that columns which hardly vary are not blown up
        std = std.clamp_min(least_std)
    else:
        std = torch.ones_like(std)
    standard = (rows - mean) / std
    correlation = (standard.T @ standard).double() / len(rows)
    variances, directions = torch.linalg.eigh(correlation)
    power = (variances / (variances + 1)).mean().clamp_min(1e-2)  # the mean variance after (C + I)^-1/2
    gains = ((variances + 1) * power).rsqrt()
    return mean, (directions * gains) @ directions.T / std[:, None]


def time_waves(times: Tensor, dtype: torch.dtype) -> Tensor:
    """cos(π j t) / j for each row's time t, from 0 to 1, and each frequency j."""
    j = torch.arange(1, TIME_FREQUENCIES + 1, dtype=dtype, device=times.device)
    return torch.cos(torch.pi * j * times[:, None]) / j


def embedding_scale(table: nn.Embedding) -> Tensor:
    """The spread of the token embeddings."""
    return at_least_float32(table.weight.detach().std()) * getattr(table, "embed_scale", 1)


class Connector(nn.Module):
    """A stream's MLP, or a user's module, from a video's rows [videos, n, features] to embeddings [videos, m, d].

    As for the linear layer, `standardize` whitens the input and scales the output. The rows' times are added to the
    input, since a resampler's output has none.
    """

    def __init__(self, name: str, stream: StreamSettings, table: nn.Embedding, most_rows: int) -> None:
        super().__init__()
        width = table.embedding_dim
        self.module: Any
        self.is_row_by_row = stream.projection == "mlp"
        if self.is_row_by_row:
            self.module = nn.Sequential(nn.Linear(stream.width, width), nn.GELU(), nn.Linear(width, width))
        else:
            self.module = build_custom_connector(name, stream, width)
        self.most_rows = most_rows
        self.dropout = nn.Dropout(stream.dropout)
        self.time = None
        if stream.time_embedding and stream.timed:
            self.time = nn.Parameter(0.7 * torch.randn(TIME_FREQUENCIES, stream.width))
        self.standardize = stream.standardize
        if self.standardize:
            self.scale = nn.Buffer(embedding_scale(table))
            self.mean = nn.Buffer(torch.zeros(stream.width))
            self.whitening = nn.Buffer(torch.eye(stream.width))

    def fit(self, rows: Tensor) -> None:
        self.mean[:], self.whitening[:] = whitening(rows)

    def forward(self, rows: Tensor, times: Tensor, counts: tuple[int, ...]) -> Tensor:
        """`rows` are those of all examples, one after another, and `counts` say how many each has."""
        if self.standardize:
            rows = (rows - self.mean) @ self.whitening
        rows = self.dropout(rows)
        if self.time is not None:
            rows = rows + time_waves(times, self.time.dtype) @ self.time
        embeddings = self.module(rows) if self.is_row_by_row else self._video_by_video(rows, counts)
        return self.scale * embeddings if self.standardize else embeddings

    def _video_by_video(self, rows: Tensor, counts: tuple[int, ...]) -> Tensor:
        """Videos of equal length run together, so the module never meets padding."""
        if not len(rows):  # it runs all the same, as FSDP needs every process to have every gradient
            zero = rows.sum()  # through which the time embedding gets its gradient too
            blank = zero.expand(2, self.most_rows, rows.shape[1])
            return self.module(blank)[0, :0]
        videos = rows.split(counts)
        outputs: dict[int, Tensor] = {}
        for count in sorted(set(counts) - {0}):
            alike = np.flatnonzero(np.array(counts) == count)
            outputs |= dict(zip(alike, self.module(torch.stack([videos[index] for index in alike])), strict=True))
        return torch.cat([outputs[index] for index in sorted(outputs)])
