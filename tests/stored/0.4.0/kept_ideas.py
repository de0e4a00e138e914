"""Plugins for the tests, which copy this file into their workspace."""

import torch
from torch import nn

from avdialog import Callback, GroupedLinear, QuestionTask, Reference


class Probe(nn.Module):
    def __init__(self, width, hidden: int = 4):
        super().__init__()
        self.linear = nn.Linear(width, hidden)

    def forward(self, batch, outputs):
        return self.linear(outputs.states["sam"]).square().mean(1) * outputs.present["sam"]


def clock(batch, outputs):
    return outputs.logits.new_full([len(batch)], outputs.step)


def one_number(batch, outputs):
    return outputs.logits.mean()


def shifted(hidden, batch, attention, k, by=0):
    return (batch.starts[..., None] + by + torch.arange(k)).clamp_max(hidden.shape[1] - 1)


class Hops(nn.Module):
    def __init__(self, settings, groups, width, output_scale, hops):
        super().__init__()
        self.hops, self.linear = hops, GroupedLinear(groups, width, output_scale)

    def forward(self, nodes, graph):
        return self.linear(graph.matrix_power(self.hops) @ nodes)


class RunningMean(Callback):
    def __init__(self):
        self.sums, self.count = {"loss": 0}, 0

    def on_step(self, state, metrics):
        self.sums["loss"], self.count = self.sums["loss"] + metrics["loss"], self.count + 1
        metrics["mean_loss"] = self.sums["loss"] / self.count


class ReadAt(Callback):
    """Gives every step the same tensor, which holds the current step. So the log shows when each was read."""

    def __init__(self):
        self._now = torch.zeros(())

    def on_step(self, state, metrics):
        metrics["read_at"] = self._now.fill_(state.step)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, state, metrics):
        if state.step == self.step:
            state.stop()


class Notes(Callback):
    def on_step(self, state, metrics):
        metrics["phase"] = "warm"


class Normed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def forward(self, batch, outputs):
        return self.norm(outputs.states["sam"])[:, 0].square()


class Late(Probe):
    def forward(self, batch, outputs):
        return super().forward(batch, outputs) if outputs.step > 99 else outputs.logits.new_zeros(len(batch))


def summed(hidden, batch, attention, k):
    return shifted(hidden, batch, attention, k), {"count": hidden.new_tensor(3.0 * len(batch))}


class Misnamed(Callback):
    def on_steps(self, state, metrics):
        pass


def brevity(answer, references, question, target=3):
    return -abs(len(answer.split()) - target) - (question == "")


def not_a_number(answer, references):
    return "high"


class Quiz(QuestionTask):
    benchmark = "quiz"

    @classmethod
    def read_references(cls, path):
        for number, line in enumerate(path.read_text().splitlines()):
            video, question, answer, *options = line.split("|")
            yield Reference(number, video, question, answer, question.split()[0], tuple(options))


KEPT = {}  # what `keep_loss_arguments` and `KeepState` were last given


def keep_loss_arguments(batch, outputs):
    if outputs.training:
        KEPT.update(batch=batch, outputs=outputs)
    return outputs.logits.new_zeros(len(batch))


class KeepState(Callback):
    def on_step(self, state, metrics):
        KEPT["state"] = state


def scripted(answer, references, values):
    """A metric whose value after step n is the nth of `values`. It needs the callback `KeepState`."""
    return values[KEPT["state"].step - 1]


class Pooling(torch.nn.Linear):
    """A connector that makes one position of all rows."""

    def __init__(self, features, width):
        super().__init__(features, width)

    def forward(self, rows):
        return super().forward(rows.mean(1, keepdim=True))


class Restless(nn.Module):
    """A connector with every kind of layer that runs otherwise in training, or from one pass to the next."""

    def __init__(self, features, width):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(features, width))
        self.norm = nn.BatchNorm1d(width)
        self.slope = nn.RReLU()
        self.recurrent = nn.GRU(width, width, 2, batch_first=True, dropout=0.5)
        self.mask = nn.Buffer(torch.tensor([0, -torch.inf]))

    def forward(self, rows):
        rows = self.norm(self.linear(rows).mT).mT
        rows = nn.functional.dropout1d(self.slope(rows), 0.3, self.training)
        return self.recurrent(rows)[0]


class Drifting(nn.Linear):
    """A connector that draws noise and moves its buffers even when it answers."""

    def __init__(self, features, width):
        super().__init__(features, width)
        self.mean = nn.Buffer(torch.zeros(features))
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, rows):
        self.mean = 0.9 * self.mean + 0.1 * rows.detach().mean((0, 1))
        self.calls += 1
        return super().forward(rows - self.mean + torch.randn_like(rows) + self.calls.sin())
