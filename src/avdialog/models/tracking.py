"""State tracking: choose each modality's nodes, let the mixer rewrite them, and write them back.

Shapes: E examples, R rows of the batch, L positions, M modalities, k nodes, d width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from avdialog.config.plugins import plugin
from avdialog.config.settings import MixerSettings
from avdialog.data.batch import Batch
from avdialog.models.losses import Losses, add_losses, split_losses
from avdialog.models.mixer import MIXERS, Mixed


def select_by_attention(hidden: Tensor, batch: Batch, attention: Tensor | None, k: int) -> Tensor:
    """The positions [E, M, k] of the nodes; with c < k candidates, only the first c count.

    `attention` [E, M, L] is each state token's in the layer before. The first layer has none, and takes
    random candidates in training and evenly spaced ones otherwise.
    """
    if attention is not None:
        scores = attention
    elif batch.noise is not None:
        scores = batch.noise[batch.rows, None]
    else:
        gaps = (batch.counts.clamp_max(k) - 1).clamp_min(1)
        step = (batch.counts - 1).double() / gaps  # in numpy.linspace's arithmetic, which decides the halves
        return batch.starts[..., None] + (torch.arange(k, device=hidden.device) * step[..., None]).round().long()
    offsets = torch.arange(hidden.shape[1], device=hidden.device) - batch.starts[..., None]
    candidates = (offsets >= 0) & (offsets < batch.counts[..., None])
    return torch.where(candidates, scores, -1.0).topk(k, dim=-1).indices


SELECTORS = {"attention": select_by_attention}


class MixerCall(NamedTuple):
    positions: Tensor  # [E, M, k]
    real: Tensor  # [E, M, k]
    mixed: Mixed


class Tracker(nn.Module):
    def __init__(self, settings: MixerSettings, modalities: int, width: int) -> None:
        super().__init__()
        self.top_k, self.keep = settings.top_k, settings.keep
        self.select = plugin("mixer.selector", settings.selector, SELECTORS)
        self.mixer = plugin("mixer.kind", settings.kind, MIXERS)(settings, modalities, width)

    def forward(self, hidden: Tensor, batch: Batch, attention: Tensor | None, last: bool) -> tuple[Tensor, MixerCall]:
        """`hidden` [R, L, d], rewritten."""
        k = min(self.top_k, hidden.shape[1])
        positions, selector_losses = split_losses(self.select(hidden, batch, attention, k))
        real = torch.arange(k, device=hidden.device) < batch.counts[..., None]
        positions = positions * real

        flat = hidden.flatten(0, 1)
        row_starts = batch.rows[:, None] * hidden.shape[1]
        node_slots, state_slots = row_starts[..., None] + positions, row_starts + batch.states
        nodes = _take(flat, node_slots)
        mixed = Mixed(*self.mixer(nodes, real, last))

        # Write-back: H + (1 - keep) (H' - H), where H' holds Z at the nodes, and at each state token the mean of its
        # modality's Z. A state token that is itself a node takes the node's value.
        z = torch.where(real[..., None], mixed.nodes.to(hidden.dtype), 0)
        states = z.sum(2) / real.sum(2, keepdim=True).clamp_min(1)
        writes_state = real.any(2) & ~(real & (positions == batch.states[..., None])).any(2)
        node_changes = (z - nodes) * real[..., None]
        state_changes = (states - _take(flat, state_slots)) * writes_state[..., None]
        slots = torch.cat([node_slots.flatten(), state_slots.flatten()])
        changes = torch.cat([node_changes.flatten(0, 2), state_changes.flatten(0, 1)])
        rewritten = flat.index_add(0, slots, changes, alpha=1 - self.keep).view_as(hidden)

        losses: Losses = add_losses(mixed.losses, selector_losses)
        return rewritten, MixerCall(positions, real, mixed._replace(losses=losses))


def _take(flat: Tensor, slots: Tensor) -> Tensor:
    # Unlike indexing, index_select sums its gradient in a fixed order on the CPU.
    return flat.index_select(0, slots.flatten()).unflatten(0, slots.shape)
