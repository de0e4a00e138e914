"""A head that learns which seconds of a video an answer rests on.

The video is cut into equal cells, and every run of cells is a candidate. The head predicts each candidate's IoU with
the true spans, and the best one is the answer's span. Regressing the two ends would average spans that lie apart.

Hidden states tell videos apart, so the head could recall each training video's span from them. In training its cells
and targets are therefore shifted at random, which the hidden states know nothing of. It must read the cells.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avdialog.config.settings import Settings
from avdialog.data.batch import CELLS, ENDS, STARTS, Batch
from avdialog.dialog.question import Timeline
from avdialog.models.outputs import Outputs
from avdialog.runtime.execution import at_least_float32
from avdialog.scoring.spans import Span

WIDTH = 64
# Changes start far stronger than contents, as a few hundred videos' contents are soon learned by heart.
CONTENT_SCALE = 0.1
CHANGE_SCALE = 3
WHOLE_VIDEO_IOU = 0.6  # about what it has on DSTC10
LOSS_SCALE = 10  # most of the cross-entropy is the targets' own entropy, and the rest is small beside gen_loss


class SpanHead(nn.Module):
    """logit(i, j) = prior(a)[i, j] + start(a, cell i) + end(a, cell j) + the mean of inside(a, cell) from i to j.

    a sums up the answer and the question. A cell has the timed streams' features there, and how much each stream
    changes at its two edges, which marks cuts and onsets whatever the video shows.
    """

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__()
        timed = {index: stream for index, stream in enumerate(settings.streams.values()) if stream.timed}
        self.streams = list(timed)
        self.answer = nn.Sequential(nn.Linear(2 * width, WIDTH), nn.GELU())
        self.contents = nn.ModuleDict({str(index): nn.Linear(stream.width, WIDTH) for index, stream in timed.items()})
        self.dropout = nn.Dropout(0.5)
        self.changes = nn.ModuleDict({str(index): nn.Linear(2, WIDTH) for index in timed})
        self.places = nn.Parameter(0.1 * torch.randn(CELLS, WIDTH))
        self.cell = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 3))
        self.prior = nn.Linear(WIDTH, len(STARTS))

        # [cells · 3, candidates]: how much each cell's start, end and inside count for each candidate.
        cells = np.arange(CELLS)[:, None]
        is_inside = (cells >= STARTS) & (cells < ENDS)
        parts = np.stack([cells == STARTS, cells == ENDS - 1, is_inside / (ENDS - STARTS)], 1)
        self.register_buffer("parts", torch.tensor(parts, dtype=torch.float32).flatten(0, 1), persistent=False)
        with torch.no_grad():  # it starts by choosing the whole video, which is hard to beat
            self.prior.weight.zero_()
            self.prior.bias.copy_(torch.tensor(WHOLE_VIDEO_IOU * (ENDS - STARTS) / CELLS).logit())
            self.cell[-1].weight.zero_()  # type: ignore[operator]
            self.cell[-1].bias.zero_()  # type: ignore[operator]

    def forward(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The logit of each candidate's IoU, [E, candidates]."""
        means = torch.stack([_mean_of_answer(batch, outputs), _mean_of_last_modality(batch, outputs)], 1)
        answer = self.answer(F.layer_norm(means, means.shape[-1:]).flatten(1))

        cells = self.places.expand(len(batch), -1, -1)
        for stream in self.streams:
            moments = [by_stream.get(stream) for by_stream in batch.moments]
            features = _in_cells(batch.streams[stream].to(means.dtype), batch.row_counts[stream], moments)
            if "span_cells" in batch.targets:
                features = features.take_along_dim(batch.targets["span_cells"][..., None], 1)
            features = features - features.mean(1, keepdim=True)  # what sets a moment apart from the rest of its video
            content = self.dropout(F.layer_norm(features, features.shape[-1:]))
            cells = cells + CONTENT_SCALE * self.contents[str(stream)](content)
            cells = cells + self.changes[str(stream)](CHANGE_SCALE * _changes(features))
        asked = answer[:, None].expand_as(cells)
        by_cell = self.cell(torch.cat([cells, asked, cells * asked], -1))  # [E, cells, 3]: start, end and inside
        return at_least_float32(self.prior(answer) + by_cell.flatten(1) @ self.get_buffer("parts"))

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        """The cross-entropy of the predicted IoUs, as a mean over candidates; 0 for an answer with no known span."""
        if "span_ious" not in batch.targets:
            return outputs.logits.new_zeros(len(batch))
        logits = self(batch, outputs)
        ious = batch.targets["span_ious"].to(logits.dtype)
        errors = F.binary_cross_entropy_with_logits(logits, ious, reduction="none")
        return LOSS_SCALE * errors.mean(1) * ious.any(1)

    def spans(self, batch: Batch, outputs: Outputs, timelines: Sequence[Timeline | None]) -> list[Span | None]:
        """Each example's best candidate in seconds, where its video's length is known."""
        spans: list[Span | None] = []
        for best, timeline in zip(self(batch, outputs).argmax(1).tolist(), timelines, strict=True):
            if timeline is None:
                spans.append(None)
                continue
            seconds = timeline.duration / CELLS
            spans.append((round(int(STARTS[best]) * seconds, 3), round(int(ENDS[best]) * seconds, 3)))
        return spans


def _mean_of_answer(batch: Batch, outputs: Outputs) -> Tensor:
    states = at_least_float32(outputs.answer_hidden)
    sums = states.new_zeros(len(batch), states.shape[1]).index_add(0, batch.label_examples, states)
    return sums / outputs.per_example(torch.ones_like(states[:, 0]))[:, None]


def _mean_of_last_modality(batch: Batch, outputs: Outputs) -> Tensor:
    """Of the question, or for a decoder-only model of the caption. Its answer's states have read the question."""
    hidden = at_least_float32(outputs.hidden)
    offsets = torch.arange(hidden.shape[1], device=hidden.device) - batch.starts[:, -1:]
    is_own = (offsets >= 0) & (offsets < batch.counts[:, -1:])
    return (hidden * is_own[..., None]).sum(1) / batch.counts[:, -1:].clamp_min(1)


def _in_cells(rows: Tensor, counts: tuple[int, ...], moments: Sequence[int | None]) -> Tensor:
    """Each example's mean row in each cell, [E, cells, width]; zeros where it lacks the stream."""
    cells = []
    for its_rows, its_moments in zip(rows.split(counts), moments, strict=True):
        by_time = its_rows.T if len(its_rows) else rows.new_zeros(rows.shape[1], 1)
        if its_moments:  # a frame's many tokens are one point in time
            by_time = F.adaptive_avg_pool1d(by_time, its_moments)
        cells.append(F.adaptive_avg_pool1d(by_time, CELLS).T)
    return torch.stack(cells)


def _changes(features: Tensor) -> Tensor:
    """The squared change at each cell's start and end [E, cells, 2], as a share of the video's largest."""
    changes = features.diff(dim=1).square().sum(-1)
    changes = changes / changes.amax(1, keepdim=True).clamp_min(1e-12)
    return torch.stack([F.pad(changes, (1, 0)), F.pad(changes, (0, 1))], -1)
