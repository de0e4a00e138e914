"""Losses, options and callbacks of a user's own, and what every trainer has."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from avdialog import Run
from avdialog.cli.main import run
from avdialog.runs.run_records import read_checkpoint_record
from avdialog.runs.weights import saved_tensors
from tests.helpers import (
    DROPOUT,
    QUICK,
    at_step,
    chat_backbone,
    last,
    logged,
    metrics_of,
    random_example,
    read,
    same_weights,
    selected_by,
    spec_of,
)

pytestmark = pytest.mark.usefixtures("ideas")

EVERYTHING = [
    *(
        "losses.probe=ideas.Probe",
        "losses.probe.hidden=5",
        "loss_weights.probe=0.5",
        "losses.late=ideas.Late",
        "callbacks.mean=ideas.RunningMean",
    ),
    *("train.label_smoothing=0.1", "optim.schedule=cosine", "optim.clip_norm=0.5", "optim.betas=[0.8, 0.9]"),
    *('train.freeze=["*.fc1.*"]', "train.freeze_steps=3", "train.validate_every=2", "train.patience=9"),
    *("input.stream_drop_rate=0.2", "streams.sam.standardize=true", "dataset.max_val_examples=3", "train.samples=1"),
]


def test_a_loss_is_given_each_modality_by_name():
    spec = spec_of()
    model, batch = spec.build(), spec.layout.collate([random_example(spec, seed) for seed in range(3)])
    outputs = model(batch)
    nodes, mixed = outputs.last_call
    assert list(outputs.states) == ["i3d_rgb", "i3d_flow", "sam", "vggish", "history", "question"]
    with pytest.raises(KeyError, match="This model has: i3d_rgb, i3d_flow"):
        outputs.states["audio"]
    assert torch.equal(outputs.states["sam"][1], outputs.hidden[1, batch.states[1, 2]])
    assert torch.equal(outputs.nodes["sam"], mixed.nodes[:, 2]) and torch.equal(
        outputs.node_masks["sam"], nodes.mask[:, 2]
    )
    assert torch.equal(outputs.graphs["sam"]["local_prior"], mixed.graphs["local_prior"][:, 2])
    assert torch.equal(outputs.graphs["sam"]["global_prior"], mixed.graphs["global_prior"][:, 0, 6:9, 6:9])
    assert outputs.present["sam"].tolist() == (batch.counts[:, 2] > 0).tolist()
    assert torch.equal(outputs.per_example(torch.ones(len(outputs.labels))), (batch.labels >= 0).sum(1).float())


@pytest.mark.parametrize("family", ["mixer", "bart", "llama"])
def test_a_module_is_weighted_logged_trained_and_saved(cli, family):
    backbone = {"mixer": [], "bart": ["mixer.kind=none"], "llama": chat_backbone("llama")}[family]
    own = "losses.probe=ideas.Probe", "losses.probe.hidden=5", "loss_weights.probe=0.5", "losses.clock=ideas.clock"
    cli("train", "--tag", "a", *QUICK, *backbone, *own, "train.max_steps=2", "dataset.max_val_examples=2")
    first, second = logged("a")[0], logged("a")[-1]
    elbos = 100 * (first.get("elbo_local", 0) + first.get("elbo_global", 0))
    assert first["loss"] == pytest.approx(first["gen_loss"] + elbos + 0.5 * first["probe"]) and first["probe"] > 0
    assert (first["clock"], second["clock"], second["val/clock"]) == (0, 1, 2)
    trained, fresh = Run("models/a").load().losses["probe"], Run("models/a").model_spec().build().losses["probe"]
    assert trained.linear.weight.shape == (5, 48) and not torch.equal(trained.linear.weight, fresh.linear.weight)
    assert read("models/a/run.json")["settings"]["losses"]["probe"] == {"path": "ideas.Probe", "hidden": 5}


def test_a_selector_gnn_and_mixer_take_options():
    overrides = "mixer.gnn.hops=3", "mixer.gnn=ideas.Hops", "mixer.selector={path = ideas.shifted, by = 1}"
    spec = spec_of(*overrides)
    model, batch = spec.build(), spec.layout.collate([random_example(spec, 1)])
    assert model.tracker.mixer.global_prior.gnn.hops == 3 and spec.settings.mixer.gnn == "ideas.Hops"
    assert model(batch).last_call[0].positions[0, -1, 0] == batch.starts[0, -1] + 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("losses.p=ideas.Probe losses.p.hiden=3", "losses.p.hiden: Probe has no such parameter. Did you mean hidden?"),
        ("losses.p=ideas.Probe losses.p.hidden=many", "losses.p.hidden = 'many': Input should be a valid integer"),
        ("losses.p=ideas.one_number", "shape (2,) for this batch, not ()"),
        ("losses.p=ideaz.clock", "Put its file in the current folder"),
        ("losses.gen_loss=ideas.clock", "cannot be named gen_loss"),
        ("losses.p.hidden=3", "losses.p.path"),
        ("mixer.gnn=ideas.Hops", "mixer.gnn.hops must be set"),
        ("mixer.kind.depth=2", "MSTMixer has no such parameter"),
        ("callbacks.c=ideas.clock", "subclass of avdialog.Callback"),
        ("callbacks.c=ideas.Misnamed", "on_steps, which is never called. Did you mean on_step?"),
        ("optim.optimizer=torch.optim.SGD optim.optimizer.momentun=0.9", "Did you mean momentum?"),
        ("optim.optimizer=torch.optim.SGD optim.eps=0.1", "are AdamW's"),
        ("optim.schedule=cosine optim.schedule_options.cycles=2", "optim.schedule_options"),
        ("train.freeze=[backbone.model.encodr]", "Did you mean backbone.model.encoder?"),
        ('train.freeze=["*"]', "leaves no weight"),
        ("train.freeze_steps=3", "needs train.freeze"),
        ("train.patience=2 dataset.val=null", "need dataset.val"),
    ],
)
def test_mistakes_are_named_before_any_training(cli, overrides, message):
    assert message in cli.refuses("train", "--tag", "a", *overrides.split()) and not Path("models/a").exists()


@pytest.mark.parametrize(
    "optimizer", [[], ["optim.optimizer=torch.optim.SGD", "optim.optimizer.momentum=0.9", "optim.betas=[0.9, 0.999]"]]
)
def test_a_run_with_every_option_resumes_to_the_same_weights(cli, monkeypatch, optimizer):
    settings = [*QUICK, *DROPOUT, *EVERYTHING, *optimizer, "train.max_steps=6"]
    cli("train", "--tag", "unbroken", *settings)
    for step in (2, 3):  # before a validation, and between two
        at_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert run(["train", "--tag", "broken", *settings]) == 143
    cli("train", "--tag", "broken", *settings)
    assert same_weights(last("broken"), last("unbroken")) and logged("broken") == logged("unbroken")
    records = logged("broken")
    assert records[-1]["mean_loss"] == pytest.approx(np.mean([record["loss"] for record in records]))
    assert [record["step"] for record in records if "val/gen_loss" in record] == [2, 4, 6]


def test_counting_a_steps_arithmetic_leaves_a_plugin_as_it_is(cli, monkeypatch):
    settings = [*QUICK, "losses.n=ideas.Normed", "train.max_steps=1", "dataset.val=null", "train.precision=bfloat16"]
    cli("train", "--tag", "plain", *settings)
    monkeypatch.setattr("avdialog.training.logger.peak_flops", lambda device: 1e12)
    cli("train", "--tag", "counted", *settings)
    assert same_weights(last("counted"), last("plain"))
    assert metrics_of("counted")[0]["speed/share_of_peak_flops"] > 0


def test_a_selectors_loss_may_be_a_sum_and_a_callbacks_metric_text(cli):
    own = "mixer.selector=ideas.summed", "callbacks.notes=ideas.Notes"
    cli("train", "--tag", "a", *QUICK, *own, "train.max_steps=1", "dataset.max_val_examples=3")
    assert [logged("a")[0][key] for key in ("count", "val/count", "phase")] == [3, 3, "warm"]


def test_label_smoothing_is_for_training_alone():
    spec = spec_of("train.label_smoothing=0.2", "mixer.kind=none")
    model, batch = spec.build(), spec.layout.collate([random_example(spec, 1)])
    for training, smoothing in ((True, 0.2), (False, 0)):
        outputs = model.train(training)(batch)
        expected = F.cross_entropy(outputs.logits, outputs.labels, reduction="sum", label_smoothing=smoothing)
        assert_close(outputs.losses["gen_loss"][0], expected)


def test_the_schedule_and_the_gradients_norm(cli):
    plain = (
        "optim.optimizer=torch.optim.SGD",
        "optim.lr=1",
        "optim.backbone_lr=1",
        "optim.weight_decay=0",
        "avsd_val=null",
    )
    cli("train", "--tag", "a", *QUICK, *plain, "optim.clip_norm=0.01", "train.max_steps=1")
    fresh, (record,) = saved_tensors(Run("models/a").model_spec().build()), logged("a")
    moved = torch.cat([(tensor - fresh[name]).flatten() for name, tensor in last("a").items()])
    assert record["grad_norm"] > 1 and moved.norm().item() == pytest.approx(0.01, rel=0.01)
    cli("train", "--tag", "b", *QUICK, *plain, "optim.clip_norm=0.01", "optim.schedule=cosine", "train.max_steps=3")
    assert [record["lr"] for record in logged("b")] == pytest.approx([1, 0.75, 0.25])


@pytest.mark.parametrize(("steps", "moves"), [("null", False), ("2", False), ("1", True)])
def test_freezing(cli, steps, moves):
    freezing = "train.freeze=[backbone.model.encoder]", f"train.freeze_steps={steps}"
    cli("train", "--tag", "a", *QUICK, *freezing, "train.max_steps=2", "avsd_val=null")
    ours, fresh = Run("models/a").load().state_dict(), Run("models/a").model_spec().build().state_dict()
    moved = {name for name in ours if not torch.equal(ours[name], fresh[name])}
    assert any(".encoder." in name for name in moved) == moves and "backbone.model.decoder.layers.0.fc1.weight" in moved


def test_early_stopping_keeps_the_best_and_finishes(cli):
    patient = "train.validate_every=1", "train.patience=2", "train.samples=0"
    settings = "train", "--tag", "a", *QUICK, *patient, *selected_by([1, 2, 1.5, 2, 3])  # a tie is no better
    assert "the best validation was after step 2" in cli(*settings).err
    assert len(logged("a")) == 4 and read_checkpoint_record(Run("models/a").path("best")).progress.step == 2
    assert "is finished" in cli(*settings).err and Run("models/a").state == "finished"


def test_a_callback_can_stop_a_run_at_a_step(cli):
    cli("train", "--tag", "a", *QUICK, "callbacks.stop=ideas.StopAt", "callbacks.stop.step=3")
    assert [("val/gen_loss" in record) for record in logged("a")] == [False, False, True]


def test_validation_shows_the_same_questions_and_a_short_run_is_warned_of(cli):
    shown = cli("train", "--tag", "a", *QUICK, "overfit_size=8").err
    first, second = (record["samples"] for record in logged("a"))
    assert len(first) == 3 and [sample["question"] for sample in first] == [sample["question"] for sample in second]
    assert f"{second[0]['question']!r} -> {second[0]['answer']!r}" in shown and "8 examples make only 2 steps" in shown
    assert shown.count(" -> ") == 3 + sum(sample not in first for sample in second)
    assert metrics_of("a")[-1]["speed/seconds_left"] == 0


def test_a_finished_run_goes_on_as_a_new_one(trained, cli):
    before = (trained / "last.safetensors").read_bytes()
    folder = cli(
        "train", "--continue-from", trained, "train.max_steps=1", "optim.lr=0", "optim.backbone_lr=0"
    ).out.strip()
    assert folder.startswith("models/small-continued-") and Run(folder).settings.decode.max_length == 8
    assert (
        same_weights(last(Path(folder).name), last("small")) and (trained / "last.safetensors").read_bytes() == before
    )
    assert "cannot go with --model" in cli.refuses("train", "--continue-from", trained, "--model", "bart")
