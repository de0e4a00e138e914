"""A step is cheap to launch, fits itself to the memory, and does not depend on how it is cut."""

import os
import re
import signal
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

from avdialog import load_settings
from avdialog.cli.main import run
from avdialog.config.settings import DecodeSettings, OptimSettings
from avdialog.data.sampler import StepSampler
from avdialog.inference.decoding import beam_search
from avdialog.models.mst_mixer import Model
from avdialog.training.counting import flops_per_example
from avdialog.training.step import make_optimizer, make_schedule
from benchmarks.operations import Operations, count_recipe, count_step
from tests.helpers import (
    DROPOUT,
    QUICK,
    at_step,
    chat_backbone,
    last,
    logged,
    metrics_of,
    random_example,
    same_weights,
    spec_of,
    split_of,
    summed_losses,
)
from tests.training.test_training import gradients

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.slow
def test_the_published_step_dispatches_few_operations(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # away from the demo's presets
    operations = count_recipe("input.history=0", "input.caption=none", "input.rows=10")  # shorter, with the same count
    # Within a tenth of the 4,470 that the step takes on padded batches: attention gathers its rows.
    assert 3000 < operations.counts.total() <= 4917 and not operations.waits


@pytest.mark.parametrize("family", ["bart", "llama"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_no_step_waits_for_the_host(family, precision):
    backbone = DROPOUT if family == "bart" else [*chat_backbone("llama"), "backbone.lora.rank=2"]
    own_stream = "streams.sam.standardize=true", "streams.sam.time_embedding=true"
    overrides = [*QUICK, *backbone, *own_stream, "batch_size=4", f"train.precision={precision}", "cpu_speedups=false"]
    assert count_step(load_settings("mixer", overrides)).waits == {}


def test_waiting_is_noticed():
    x = torch.arange(3.0)
    with Operations() as operations:
        x.sum().item(), x[x > 0], x.unique(), x[torch.tensor([0])]
    assert operations.waits.total() == 3


def test_metrics_stay_on_the_device_until_they_are_logged(ideas, cli):
    eight_steps = "train.max_steps=8", "avsd_val=null", "train.log_every=5"
    cli("train", "--tag", "a", *QUICK, *eight_steps, "callbacks.clock=ideas.ReadAt")
    assert [record["step"] for record in logged("a")] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert [record["read_at"] for record in logged("a")] == [5, 5, 5, 5, 5, 8, 8, 8]
    speeds = [record for record in metrics_of("a") if "speed/examples_per_second" in record]
    assert [record["step"] for record in speeds] == [5, 8] and speeds[0]["speed/peak_memory_gb"] > 0.1


def test_the_batches_of_a_step_share_one_half_precision_copy_of_each_weight():
    weights_seen = defaultdict(list)

    def note_weight(module, _):
        if type(module) is torch.nn.Linear:
            weights_seen[module].append(module.weight)

    with register_module_forward_pre_hook(note_weight):
        gradients("batch_size=2", "train.precision=bfloat16")
    assert len(weights_seen) > 20
    for first, *later in weights_seen.values():
        assert first.dtype == torch.bfloat16
        assert len(later) >= 3 and all(weight is first for weight in later)


def test_a_half_precision_step_gives_the_gradients_of_plain_autocast():
    spec = spec_of("effective_batch=8", "batch_size=2")
    model = spec.build().train()
    batches = StepSampler([split_of(spec, "train")], spec.settings)[0]
    tokens = sum((batch.labels >= 0).sum() for batch in batches)
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            losses = summed_losses(model, batch)
        elbos = losses["elbo_local"] + losses["elbo_global"]
        (losses["gen_loss"] / tokens + 100 * elbos / 8).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])

    found = gradients("batch_size=2", "train.precision=bfloat16")
    ours = torch.cat([gradient.flatten() for gradient in found.values()])
    assert ours.dtype == torch.float32 and (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("reward", [0, 0.3])
def test_beam_search_reads_one_value_in_each_step(reward):
    spec = spec_of()
    model, batch = (
        spec.build(),
        spec.layout.collate([random_example(spec, n, answer=False) for n in range(3)]),
    )
    decode = DecodeSettings(beams=5, max_length=6, min_length=5, length_reward=reward)
    with torch.no_grad(), Operations() as operations:
        beam_search(model.start(batch), decode, 2, [3])
    assert operations.waits == {"_local_scalar_dense": 5}


def test_a_result_does_not_depend_on_how_a_step_is_cut():
    overrides = "caption_drop_rate=0.3", "input.stream_drop_rate=0.3", "streams.sam.time_embedding=true"
    whole = gradients(*overrides, "batch_size=8")

    @examples(max_examples=5)
    @given(st.integers(1, 7))
    def check(size):
        assert_close(gradients(*overrides, f"batch_size={size}"), whole, atol=1e-10, rtol=0)

    check()


@pytest.fixture
def room_for_three(monkeypatch):
    """A device whose memory runs out in the backward pass of more than three examples."""
    forward, sizes = Model.forward, []

    def out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(model, batch, trace=False):
        outputs = forward(model, batch, trace)
        if model.training:
            sizes.append(len(batch))
            if len(batch) > 3:
                outputs.encoded.hidden.register_hook(out_of_memory)
        return outputs

    monkeypatch.setattr(Model, "forward", limited)
    return sizes


def test_an_automatic_batch_does_not_halve_under_a_loss_that_would_change(cli, room_for_three):
    Path("sizes.py").write_text(
        "def compares(batch, outputs):\n    return outputs.states['question'][:, 0].abs() / len(batch)\n"
        "def alone(batch, outputs):\n    return outputs.states['question'][:, 0].abs() / 2\n"
    )
    train = "train", *QUICK, "train.max_steps=1", "train.samples=0", "train.batch_size=auto"
    assert "would change the loss own" in cli.refuses(*train, "losses.own=sizes.compares")
    assert "batches of 2 follow" in cli(*train, "losses.own=sizes.alone").err


@pytest.mark.slow
def test_an_automatic_batch_halves_until_it_fits_and_loses_no_step(cli, room_for_three, monkeypatch):
    settings = [*QUICK, *DROPOUT, "train.max_steps=4"]
    assert "batches of 2 follow" in cli("train", "--tag", "auto", *settings, "train.batch_size=auto").err
    assert room_for_three == [8, 4, *[2] * 16]
    cli("train", "--tag", "fixed", *settings, "train.batch_size=2")
    assert same_weights(last("auto"), last("fixed")) and logged("auto") == logged("fixed")
    assert "out of memory" in cli.refuses("train", "--tag", "large", *settings, "train.batch_size=4")

    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run(["train", "--tag", "stopped", *settings, "train.batch_size=auto", "train.workers=1"]) == 143
    assert "batches of up to 2" in cli("train", "--tag", "stopped", *settings, "train.batch_size=auto").err
    assert same_weights(last("stopped"), last("fixed"))


TEACHER = """
import torch, avdialog
class Mixer(torch.nn.Module):
    def __init__(self, settings, modalities, width):
        super().__init__()
        self.grouped, self.linear = avdialog.GroupedLinear(modalities, width), torch.nn.Linear(width, width)
    def forward(self, nodes, mask, last):
        with torch.no_grad():
            self.linear(self.grouped(nodes))
        return avdialog.Mixed(self.linear(self.grouped(nodes)))
"""


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_layer_that_first_runs_without_gradients_still_gets_them(precision, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("with_teacher.py").write_text(TEACHER)
    found = gradients("mixer.kind=with_teacher.Mixer", f"train.precision={precision}")
    assert all(found[f"tracker.mixer.{layer}.weight"].any() for layer in ("grouped", "linear"))


def test_a_steps_arithmetic_is_counted():
    spec = spec_of("mixer.kind=none", "streams=null")
    sampler = StepSampler([split_of(spec, "train")], spec.settings)
    encoder = 6 * sum(weight.numel() for weight in spec.build().layers.parameters()) * sampler.lengths.mean()
    flops = flops_per_example(spec, sampler)
    assert encoder < flops < 3 * encoder
    recomputing = spec_of("mixer.kind=none", "streams=null", "train.checkpoint_activations=true")
    assert flops_per_example(recomputing, sampler) == flops


@pytest.mark.slow
def test_check_plans_memory_and_time_and_writes_nothing(cli):
    before = set(Path().rglob("*"))

    def memory(*overrides):
        report = cli("check", *overrides).out
        assert re.search(r"Time: about [\d.]+ \w+ for 6 steps", report) and "fits a batch of at least" in report
        return float(re.search(r"Memory: about ([\d.]+) MB", report)[1])

    assert memory("batch_size=32") > 1.5 * memory("batch_size=8") and set(Path().rglob("*")) == before
    assert memory("train.precision=float16") > 0
    assert "Time" not in cli("check", "--no-measure").out


def test_rates_and_decay_go_to_the_right_weights():
    model = spec_of().build()
    groups = {
        id(w): (g["lr"], g["weight_decay"])
        for g in make_optimizer(model, OptimSettings()).param_groups
        for w in g["params"]
    }
    found = {name: groups[id(weight)] for name, weight in model.named_parameters()}
    assert found["backbone.model.shared.weight"] == (1e-5, 0.01)
    assert found["backbone.model.encoder.layernorm_embedding.weight"] == (1e-5, 0)
    assert found["projections.0.weight"] == (1e-4, 0.01) and found["tracker.mixer.local_prior.gnn.lin1.bias"] == (
        1e-4,
        0,
    )
    schedule = make_schedule(make_optimizer(model, OptimSettings()), OptimSettings(min_lr=0.1), 20)
    rates = [schedule(1, step) for step in (0, 1, 2, 11, 19)]
    assert rates == pytest.approx([0.5, 1, 1, 0.55, 0.15])
