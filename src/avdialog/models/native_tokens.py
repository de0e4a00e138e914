"""The way from a video-language model's own towers into its language model, with a user's connector if there is one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import StreamSettings
from avdialog.data.layout import BUILT_IN, build_custom_connector
from avdialog.models.mst_mixer import StreamProjection


class NativeTokenProjection(StreamProjection):
    """For a model's own tokens, which are embeddings already: connector(x + a projection of x).

    The projection starts at 0, so the model starts as it was pretrained. What tells frames apart is a small part of x,
    which a model finds far sooner once it is whitened. The stream's settings shape the projection alone, so a connector
    that returns its input changes nothing.
    """

    def __init__(self, name: str, stream: StreamSettings, table: nn.Embedding, closing_tokens: int = 0) -> None:
        """`closing_tokens` follow a video's last frame, and pass the connector by."""
        width = table.embedding_dim
        super().__init__(stream.model_copy(update={"width": width}), table)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        self.hidden: nn.Module = nn.Identity()
        if stream.projection == "mlp":
            self.hidden = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.module: Any = None
        if stream.projection not in BUILT_IN:
            self.module = build_custom_connector(name, stream, stream.width)
        self.closing_tokens = closing_tokens

    def fit(self, rows: Tensor) -> None:
        tokens = rows[:, : self.in_features]
        super().fit(tokens)
        self.scale.copy_(tokens.std())

    def transform(self, rows: Tensor) -> Tensor:
        return F.linear(self.hidden(self.dropout(rows)), self.weight, self.bias)

    def forward(  # type: ignore[override]
        self, rows: Tensor, times: Tensor, counts: tuple[int, ...], moments: Sequence[int] = ()
    ) -> Tensor:
        """`counts` are each example's rows. A picture's are those of so many `moments`, and a sound's are one group."""
        correction = super().forward(rows[:, : self.in_features], times)
        deeper_columns = rows.shape[1] - self.in_features  # for later layers, as in Qwen3-VL
        rows = rows + F.pad(correction, (0, deeper_columns))
        if self.module is None:
            return rows
        if not len(rows):  # FSDP needs every process to have every gradient
            return rows + sum(weight.sum() for weight in self.module.parameters())
        videos = zip(rows.split(counts), moments or [1] * len(counts), strict=True)
        return torch.cat([self._connect(tokens, its_moments) for tokens, its_moments in videos if len(tokens)])

    def _connect(self, tokens: Tensor, moments: int) -> Tensor:
        """One video runs at a time, so the connector may compare its frames, and never meets another video's."""
        frames, closing = tokens.split([len(tokens) - self.closing_tokens, self.closing_tokens])
        connected = self.module(frames.unflatten(0, (moments, -1)))
        return torch.cat([connected.flatten(0, 1), closing])
