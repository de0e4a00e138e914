"""Frozen weights are kept small, and a run with such weights does all that others do."""

import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from avdialog import Run
from avdialog.files import hub
from avdialog.models import build
from avdialog.models.frozen import CastingLinear, NF4Linear
from avdialog.runtime.execution import cast_once, computing
from tests.helpers import (
    QUICK,
    chat_backbone,
    last,
    pretrained_bart,
    random_example,
    same_weights,
    spec_of,
    t5_backbone,
)
from tests.training.test_state import PLUGINS, SHORT, VAL, assert_continues_and_exports_exactly, stop_at

pytestmark = pytest.mark.usefixtures("workspace")

CPU = torch.device("cpu")
LORA = "backbone.lora.rank=2"


def pretrained_llama():
    overrides = chat_backbone("llama", hidden_size=64, head_dim=16)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("llama")).save_pretrained("llama")
    return [*overrides, "backbone.pretrained=true"]


BACKBONES = {"bart": pretrained_bart, "llama": pretrained_llama, "t5": t5_backbone}


def frozen_types(model):
    return {weight.dtype for weight in model.parameters() if not weight.requires_grad and weight.ndim == 2}


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        (["train.precision=bfloat16"], torch.bfloat16),
        (["train.precision=float16"], torch.float16),
        (["train.precision=float32"], torch.float32),
        (["train.precision=float32", "backbone.dtype=bfloat16"], torch.bfloat16),
        (["train.precision=bfloat16", "backbone.dtype=float32"], torch.float32),
    ],
)
def test_the_backbone_is_loaded_in_its_type_and_all_that_trains_in_float32(overrides, dtype, monkeypatch):
    loaded = []

    def noting(*arguments, **options):
        loaded.append(options["dtype"])
        return hub.load_weights(*arguments, **options)

    monkeypatch.setattr(build, "load_weights", noting)
    model = spec_of(*pretrained_llama(), LORA, *overrides).build()
    assert loaded == [dtype] and frozen_types(model) == {dtype}
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


@pytest.mark.parametrize("family", BACKBONES)
def test_in_float32_small_weights_give_what_their_values_give_and_are_not_kept_twice(family):
    spec = spec_of(*BACKBONES[family](), LORA, "backbone.dtype=bfloat16", "mixer.kind=none")
    batch = spec.layout.collate([random_example(spec, seed) for seed in range(3)])
    small = spec.build()
    whole = spec.build().float()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = small(batch).losses["gen_loss"].sum()
    head = small.backbone.lm_head.weight
    assert {tensor.dtype for tensor in saved if tensor.shape in (head.shape, head.T.shape)} == {torch.bfloat16}

    expected = whole(batch).losses["gen_loss"].sum()
    tolerance = {"rtol": 3e-2, "atol": 3e-2} if family == "t5" else {}  # T5 rounds to its last layers' type
    assert_close(loss, expected, **tolerance)
    (gradient,) = torch.autograd.grad(loss, small.added_embeddings)
    assert_close(gradient, torch.autograd.grad(expected, whole.added_embeddings)[0], **tolerance)


def test_nf4_is_the_librarys_and_keeps_an_eighth():
    import bitsandbytes

    layer = torch.nn.Linear(128, 64)
    theirs = bitsandbytes.nn.LinearNF4(128, 64, compress_statistics=False)
    theirs.load_state_dict(layer.state_dict())
    ours = NF4Linear(layer, CPU)
    x = torch.randn(5, 128, requires_grad=True)
    outputs = ours(x), theirs.to("cpu")(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), x)[0] for output in outputs))
    assert ours.weight.nbytes == layer.weight.nbytes / 8 and not torch.allclose(ours(x), layer(x), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ["backbone.quantize=nf4", "train.checkpoint_activations=true"]),
        ("bart", ["backbone.quantize=nf4", "train.precision=bfloat16"]),
        ("bart", ["backbone.dtype=bfloat16", f"callbacks.own={PLUGINS}.UnfreezeLater"]),
    ],
)
@pytest.mark.slow
def test_such_a_run_resumes_continues_and_exports(cli, family, more):
    settings = [*SHORT, *BACKBONES[family](), LORA, "train.precision=float32", *more]
    cli("train", "--tag", "whole", *settings)
    stop_at(3, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole"))
    assert {tensor.dtype for tensor in last("whole").values()} == {torch.float32}
    assert frozen_types(Run("models/whole").load()) <= {torch.bfloat16, torch.uint8, torch.float32}

    assert_continues_and_exports_exactly(cli)


def test_a_run_answers_in_the_type_that_it_trained_in_or_in_another_on_the_same_weights(cli):
    cli("train", "--tag", "a", *SHORT, *pretrained_bart(), LORA, "train.precision=bfloat16")
    assert frozen_types(Run("models/a").load()) == {torch.bfloat16}
    for other in ("backbone.dtype=float32", "backbone.quantize=nf4"):
        cli("evaluate", *VAL, other)
    assert len(list(Path("models/a").glob("val-*"))) == 2
    pretrained_bart(seed=1)
    assert "not those that the adapters" in cli.refuses("evaluate", *VAL, "backbone.dtype=float32")


def test_what_cannot_be_kept_small_is_refused(cli):
    train = "train", *QUICK, *pretrained_bart()
    assert "without backbone.lora.rank" in cli.refuses(*train, "backbone.dtype=bfloat16")
    assert "without backbone.lora.rank" in cli.refuses(*train, "backbone.quantize=nf4")
    assert "cannot be sharded" in cli.refuses(*train, LORA, "backbone.quantize=nf4", "train.parallel=fsdp")
    assert "needs backbone.pretrained" in cli.refuses("train", LORA, "backbone.quantize=nf4")


@pytest.mark.parametrize("lora", [[], [LORA]])
def test_t5_stays_finite_in_float16_where_its_mlps_overflow(lora):
    spec = spec_of(*t5_backbone(), *lora, "train.precision=float16")
    model = spec.build()
    batch = spec.layout.collate([random_example(spec, 0)])
    for name, weight in model.named_parameters():
        if re.search(r"encoder.*\.wo(\.base_layer)?\.weight", name):
            weight.data *= 1e6  # the pretrained models' outputs pass 65,504 there
    with cast_once(model, "float16"), computing(CPU, "float16", False):
        loss = model(batch).losses["gen_loss"]
    assert_close(loss, model(batch).losses["gen_loss"], rtol=0.02, atol=0)


@pytest.mark.slow
def test_check_counts_and_downloads_with_no_weights(cli, monkeypatch):
    devices = []
    built = build.ModelSpec._backbone

    def noting(*arguments, **options):
        backbone = built(*arguments, **options)
        devices.append(backbone.device.type)
        return backbone

    monkeypatch.setattr(build.ModelSpec, "_backbone", noting)
    monkeypatch.setattr("avdialog.training.dry_run.free_memory", lambda device: 1000)
    settings = *pretrained_llama(), LORA, "train.batch_size=1", "streams=null", "mixer.kind=none", "input.history=0"
    sizes = []
    for small in ([], ["backbone.dtype=bfloat16"], ["backbone.quantize=nf4"]):
        report = cli("check", "--download", *settings, "train.precision=float32", *small).out
        sizes.append(float(re.search(r"Memory: about ([\d.]+) MB", report)[1]))
    assert set(devices) == {"meta"} and sizes[0] > sizes[1] >= sizes[2]


def test_a_frozen_layer_rounds_as_one_that_trains_and_its_bias_may_still_train():
    torch.manual_seed(0)
    plain = torch.nn.Linear(16, 8)
    frozen = CastingLinear(16, 8)
    frozen.load_state_dict(plain.state_dict())
    frozen.weight.requires_grad_(False)
    x = torch.randn(2, 3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [layer(x) for layer in (plain, frozen)]
    assert torch.equal(*outputs)
    for output in outputs:
        output.square().sum().backward()
    assert_close(frozen.bias.grad, plain.bias.grad)
