"""A run keeps its state where two features meet."""

import importlib
import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from avdialog import Callback, Run
from avdialog.config.settings import WandbSettings
from avdialog.training.logger import WandbLog
from tests.helpers import QUICK, logged, pretrained_bart, read, write

pytestmark = pytest.mark.usefixtures("workspace")

TINY = [*QUICK, "train.max_steps=2", "train.samples=0", "dataset.max_val_examples=4", "train.precision=float32"]
STILL = ["optim.lr=0", "optim.backbone_lr=0", "optim.min_lr=0", "train.max_steps=1"]
CHANGED = "backbone.model.encoder.layers.0.fc1.base_layer.weight"
GNN = """
from torch import nn

class Gnn(nn.Module):
    def __init__(self, settings, groups, width, output_scale):
        super().__init__()

    def forward(self, nodes, graph):
        return graph @ nodes * {}
"""


class Rewrite(Callback):
    """Changes a weight in a way that keeps the sum of its bit patterns."""

    def __init__(self, how="halve"):
        self.how = how

    def on_step(self, state, metrics):
        if state.step == 1:
            weight = state.model.get_parameter(CHANGED)
            weight.data = rewritten(weight.data, self.how)


def rewritten(weight, how):
    return {"halve": weight / 2, "negate": -weight, "rows": weight.flip(0), "columns": weight.flip(1)}[how]


class PruneWithMask(Callback):
    def on_start(self, state):
        prune.l1_unstructured(state.model.layers[0].fc1, "weight", 0.5)


class Masked(nn.Module):
    """A loss with a mask of minus infinity, as attention has."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, batch, outputs):
        return (outputs.states["question"][:, :2] + self.mask).softmax(1)[:, 0]


def validation_loss(tag):
    return logged(tag)[-1]["val/gen_loss"]


@pytest.mark.parametrize("how", ["halve", "negate", "rows", "columns"])
def test_any_change_to_a_lora_runs_backbone_is_saved(cli, how):
    callback = f"callbacks.own={{path = {__name__}.Rewrite, how = {how}}}"
    cli("train", "--tag", "a", *TINY, *pretrained_bart(), "backbone.lora.rank=2", callback)
    model = Run("models/a").load("last")
    as_downloaded = model.backbone.from_pretrained("base").model.encoder.layers[0].fc1.weight
    assert model.get_parameter(CHANGED).equal(rewritten(as_downloaded, how))


def test_a_checkpoint_that_could_not_be_opened_is_refused(cli):
    message = cli.refuses("train", "--tag", "a", *TINY, f"callbacks.own={__name__}.PruneWithMask")
    assert "fc1.weight_mask" in message and "could not be opened" in message


def test_a_plugin_may_begin_with_an_infinite_buffer(cli):
    cli("train", "--tag", "a", *TINY, f"losses.masked={__name__}.Masked")
    assert Run("models/a").load().get_buffer("losses.masked.mask").tolist() == [0, -math.inf]


def test_adapters_keep_their_effect_under_another_alpha(cli):
    lora = [*pretrained_bart(), "backbone.lora.rank=2", "backbone.lora.alpha=4", "optim.lr=0.03"]
    cli("train", "--tag", "a", *TINY, *lora)
    cli("train", "--tag", "b", "--continue-from", "models/a", *STILL, "backbone.lora.alpha=64")
    assert validation_loss("b") == pytest.approx(validation_loss("a"), rel=1e-6)

    fewer = cli("train", "--tag", "c", "--continue-from", "models/a", *STILL, "backbone.lora.targets=[q_proj]")
    assert "warning: This run has no place for some adapters of models/a" in fewer.err


def test_continuing_names_a_change_to_the_backbones_configuration(cli):
    cli("train", "--tag", "a", *TINY)
    assert "warning" not in cli("train", "--tag", "b", "--continue-from", "models/a", *STILL).err
    write("backbone/config.json", read("backbone/config.json") | {"activation_function": "relu"})
    printed = cli("train", "--tag", "c", "--continue-from", "models/a", *STILL)
    assert "is not set up as it was for models/a: they differ in activation_function" in printed.err


def test_changed_code_is_named_on_loading_continuing_and_exporting(cli, monkeypatch, caplog):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("changing_gnn.py").write_text(GNN.format(1))
    cli("train", "--tag", "a", *TINY, "mixer.gnn=changing_gnn.Gnn")
    assert "has changed" not in cli("export", "--run", "models/a", "--out", "before").err
    Path("changing_gnn.py").write_text(GNN.format(100))
    importlib.reload(importlib.import_module("changing_gnn"))

    warning = "The code of mixer.gnn has changed since models/a was trained."
    assert warning in cli("train", "--tag", "b", "--continue-from", "models/a", *STILL).err
    assert warning in cli("export", "--run", "models/a", "--out", "after").err
    caplog.clear()
    Run("models/a").load()
    assert warning in caplog.text


@pytest.mark.parametrize(("has_key", "mode"), [(True, "online"), (False, "offline")])
def test_wandb_says_whether_it_has_a_key_and_never_asks_for_one(trained, monkeypatch, has_key, mode):
    def login(prompt=True, verify=True):
        assert not prompt and not verify
        return has_key

    modes = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("wandb.login", login)
    monkeypatch.setattr("wandb.init", lambda mode, **_: modes.append(mode))
    WandbLog(Path("metrics.jsonl")).start(Run(trained), WandbSettings(mode="online"))
    assert modes == [mode]
