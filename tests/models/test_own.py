"""A model that is wholly one's own."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from avdialog import Run, UserError
from avdialog.config.settings import OptimSettings
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.training.module_check import check_modules
from avdialog.training.step import parameter_groups
from tests.helpers import QUICK, last, logged, random_example, read, same_weights, spec_of, split_of
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")


def own(name="Recurrent", home="tests.models.own_models"):
    """The demo's backbone has no weights, so any attempt to load them would fail."""
    return [f"backbone.family={home}.{name}", "backbone.pretrained=true", "mixer.kind=none", "input.history=null"]


@torch.no_grad()
def test_decoding_gives_the_probabilities_of_training():
    spec = spec_of(*own(), "backbone.family.width=16", "streams.sam.projection=mlp")
    model, layout = spec.build(), spec.layout
    assert model.backbone.own.gru.hidden_size == 16
    prompts = [random_example(spec, seed, answer=False) for seed in range(3)]
    answers = [[7, 8, 9], [10, 11, 12]]
    alone = [model(layout.collate([layout.with_answers(prompt, answers)])).logits for prompt in prompts]
    expected = torch.stack(alone).log_softmax(-1).unflatten(1, (2, 3))

    decoder = model.start(layout.collate(prompts))
    assert_close(decoder.log_probs, expected[:, :1, 0])
    decoder.extend(torch.tensor([[0, 0]] * 3), torch.tensor([[7, 10]] * 3))
    decoder.keep(torch.tensor([0, 2]))
    decoder.extend(torch.tensor([[1, 0]] * 2), torch.tensor([[11, 8]] * 2))
    assert_close(decoder.log_probs, expected[[0, 2], :, 2].flip(1))


def test_a_prompt_and_its_answer_stay_within_its_positions():
    spec = spec_of(*own("WithPositions"), "input.max_length=null", "decode.max_length=null", "decode.min_length=15")
    questions = questions_of(split_of(spec), spec.settings).questions[:10]
    assert max(len(spec.layout.example(question).ids) for question in questions) > 100
    generator = Generator(spec.build(), spec.settings)
    assert generator.decode.max_length == 17 and all(answer.reply for answer in generator.answer(questions))


def test_all_its_weights_train_at_the_rate_of_new_ones():
    groups = parameter_groups(spec_of(*own()).build().named_parameters(), OptimSettings(lr=0.5, backbone_lr=0.1))
    assert {group["lr"] for group in groups} == {0.5}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (own("ReadsNextToken"), "ReadsNextToken lets a position read later tokens"),
        ([*own(), "backbone.family.both_ways=true"], "Recurrent gives an example other values in a batch"),
        ([*own(), "backbone.family.widht=8"], "Did you mean width"),
        ([*own(), "backbone.lora.rank=2"], "backbone.lora.rank is for a model of transformers"),
        ([*own("WithPositions"), "input.max_length=128"], "leaves none of the model's positions"),
        ([*own("WithPositions"), "input.max_length=127"], "Lower input.max_length to leave the answer room"),
        ([*own(), "mixer.kind=mst"], "Set mixer.kind=none"),
    ],
)
def test_a_fault_is_found_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        spec = spec_of(*overrides)
        check_modules(spec, [split_of(spec)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["decode.method=consensus", "decode.samples=3", "train.precision=bfloat16"],
        ["train.objective=grpo", "rewards.overlap=ROUGE_L", "grpo.group_size=2"],
    ],
)
def test_it_trains_resumes_and_answers_from_an_export_that_is_trusted(cli, monkeypatch, more):
    shutil.copy(Path(__file__).with_name("own_models.py"), "mine.py")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    settings = [*SHORT, *own(home="mine"), *more]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert logged("whole") == logged("resumed") and same_weights(last("whole"), last("resumed"))
    started = cli(
        "train", "--tag", "next", *QUICK, *own(home="mine"), "train.init_from=models/whole", "train.max_steps=1"
    )
    assert "New weights: none" in started.err

    cli("evaluate", "--run", "models/whole", "--split", "val", "--no-meteor")
    cli("export", "--run", "models/whole", "--out", "exported")
    Path("mine.py").unlink()
    with pytest.raises(UserError, match="trust"):
        Run("exported").model_spec()
    cli("evaluate", "--run", "exported", "--split", "val", "--no-meteor", "--trust-code")
    assert read("exported/val/answers.json") == read("models/whole/val/answers.json")
