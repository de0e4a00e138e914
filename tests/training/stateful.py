"""Plugins that change a run beside its steps."""

import collections
import os
import signal

import torch
import torch.nn.functional as F
from torch import nn

from avdialog import Callback

STOP = {"at": None}
Pair = collections.namedtuple("Pair", "step loss")


class Stop(Callback):
    def on_step(self, state, metrics):
        if state.step == STOP["at"]:
            os.kill(os.getpid(), signal.SIGTERM)


def first_layer(state):
    return state.model.layers[0]


class FreezeLater(Callback):
    def on_step(self, state, metrics):
        if state.step == 1:
            first_layer(state).requires_grad_(False)


class UnfreezeLater(Callback):
    """With LoRA, that includes weights of the backbone which the optimiser has never seen."""

    def on_start(self, state):
        first_layer(state).requires_grad_(False)

    def on_step(self, state, metrics):
        if state.step == 1:
            first_layer(state).requires_grad_(True)


class Prune(Callback):
    def on_step(self, state, metrics):
        if state.step == 1:
            for weight in first_layer(state).parameters():
                weight.data[..., 0] = 0


class Keeper(Callback):
    def __init__(self):
        self.lists = collections.defaultdict(list)
        self.nested = collections.defaultdict(lambda: collections.defaultdict(lambda: 10))
        self.counts = collections.Counter()
        self.recent = collections.deque(maxlen=2)
        self.pair = Pair(0, 0.0)
        self.seen = set()
        self.by_step = {}

    def on_step(self, state, metrics):
        self.lists[state.step % 3].append((state.step, metrics["loss"]))
        self.nested[state.step % 2][state.step] += 1
        self.counts["_odd" if state.step % 2 else "even"] += 1
        self.recent.append(state.step)
        self.pair = self.pair._replace(step=state.step)
        self.seen.add(state.step % 2)
        self.by_step[state.step, "a"] = float("inf")
        nested = {key: dict(values) for key, values in self.nested.items()}
        others = self.counts.most_common(), self.recent, self.pair, sorted(self.seen), self.by_step
        metrics["kept"] = repr([dict(self.lists), nested, *others])


class Dice(Callback):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def on_step(self, state, metrics):
        metrics["drawn"] = torch.rand((), generator=self.generator)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class OnlySaves(Callback):
    def state_dict(self):
        return {"count": 1}


class ModuleFirst(nn.Module, Callback):
    pass


class Unrestorable(Callback):
    def on_step(self, state, metrics):
        self.late = collections.defaultdict(lambda: 1)


class Teacher(nn.Module):
    """A loss with weights that need no gradient: some follow the others, and some are drawn without torch's seed."""

    def __init__(self, width):
        super().__init__()
        self.student = nn.Linear(width, 2)
        self.teacher = nn.Linear(width, 2).requires_grad_(False)

    def forward(self, batch, outputs):
        states = outputs.states["question"] if "question" in outputs.states else outputs.states["caption"]
        if outputs.training:
            self.teacher.weight.data = self.teacher.weight.data.lerp(self.student.weight.data, 0.1)
        return (self.student(states) - self.teacher(states)).square().mean(1)


class UnseededGnn(nn.Module):
    def __init__(self, settings, groups, width, output_scale):
        super().__init__()
        generator = torch.Generator()
        generator.seed()
        self.fixed = nn.Parameter(0.1 * torch.randn(width, generator=generator), requires_grad=False)

    def forward(self, nodes, graph):
        return graph @ nodes * self.fixed


def contrast(batch, outputs):
    sight = F.normalize(outputs.states["i3d_rgb"].float(), dim=-1)
    sound = F.normalize(outputs.states["vggish"].float(), dim=-1)
    return F.cross_entropy(sight @ sound.T / 0.07, torch.arange(len(batch)), reduction="none")


def size(batch, outputs):
    return outputs.states["vggish"].square().mean(1)
