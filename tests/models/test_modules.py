"""A module of one's own between the layers: what it is told, and that answering computes what training did."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from avdialog import Dialog, Turn, UserError, check, load_settings
from avdialog.data.batch import Rounding
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import make_question
from avdialog.dialog.time import Stretch
from avdialog.training.module_check import check_modules
from tests.helpers import QUICK, chat_backbone, last, logged, read, same_weights, spec_of, split_of, t5_backbone
from tests.training.test_state import SHORT, stop_at
from tests.video_models import tiny_video_model

pytestmark = pytest.mark.usefixtures("workspace")

TURNS = Turn("what is it ?", "a dog", time=12.0), Turn("is it red ?", "no", time=16.0), Turn("why ?", time=18.0)


def module(name, *options):
    return [f"modules.m=tests.models.modules.{name}", *(f"modules.m.{option}" for option in options)]


def spec_for(family, *overrides):
    if family in ("smolvlm", "qwen3_vl"):
        return spec_of(*tiny_video_model(family), "streams.sound=null", *overrides, preset="smolvlm")
    if family in ("gpt2", "mamba"):
        return spec_of(*chat_backbone(family), "mixer.kind=none", *overrides)
    backbone = {"bart": list, "t5": t5_backbone}.get(family, lambda: chat_backbone(family))()
    return spec_of(*backbone, "input.history=null", *overrides)


def question_for(spec, turns=TURNS):
    rows = 16 if "smolvlm" in spec.settings.backbone.name else 8
    rng = np.random.default_rng(0)
    streams = {name: rng.normal(size=(rows, stream.width)) for name, stream in spec.settings.streams.items()}
    return make_question(Dialog("v", turns, "a kitchen ."), StreamMedia(streams, Stretch(10, 18)))


@pytest.mark.parametrize("family", ["bart", "t5", "llama", "smolvlm"])
def test_the_batch_says_each_positions_turn_modality_and_time(family):
    spec = spec_for(family)
    batch = spec.layout.collate([spec.layout.example(question_for(spec), "because")])

    def text(modality, turn):
        return spec.vocabulary.decode(batch.ids[batch.modality[modality] & (batch.turns == turn)].tolist()).strip()

    assert text("caption", 0) == "a kitchen ."
    assert [text("question", turn) for turn in range(4)] == ["", *(turn.question for turn in TURNS)]
    last_answer = "" if family in ("bart", "t5") else "because"  # an encoder never reads it
    assert [text("answer", turn) for turn in range(4)] == ["", "a dog", "no", last_answer]
    assert (batch.turns.diff() >= 0).all()
    assert [batch.seconds[batch.turns == turn].unique().item() for turn in (1, 2, 3)] == [12, 16, 18]

    stream = batch.modality[next(iter(spec.settings.streams))]
    assert (batch.ids[stream] == spec.layout.placeholder_id).all() and not batch.turns[stream].any()
    assert batch.seconds[stream].tolist() == (
        [11] * 4 + [13] * 4 + [15] * 4 + [17] * 4 if family == "smolvlm" else list(np.arange(10.5, 18))
    )
    with pytest.raises(KeyError, match="no modality smell"):
        batch.modality["smell"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("bart", "WholeTurn"),
        ("llama", "Causal"),
        ("llama", "WholePrompt"),
        ("smolvlm", "Causal"),
        ("qwen3_vl", "Causal"),
        ("gpt2", "WholePrompt"),
        ("mamba", "Causal"),
    ],
)
@torch.no_grad()
def test_decoding_and_shared_prompts_give_the_probabilities_of_training(family, name):
    spec = spec_for(family, *module(name, "layers=[0, -1]"), "modules.n=tests.models.modules.Causal")
    model, layout = spec.build().double(), spec.layout
    questions = [question_for(spec, TURNS[start:]) for start in (0, 2, 1)]
    prompts = [layout.example(question) for question in questions]
    answers = [layout.answer_ids(answer) for answer in ("it is a dog", "no it is not")]

    def trained(example):
        return model(layout.collate([example])).logits.log_softmax(-1)

    expected = [[trained(layout.example(q, text)) for text in ("it is a dog", "no it is not")] for q in questions]
    shared = model(layout.collate([layout.with_answers(prompt, answers) for prompt in prompts], Rounding()))
    assert_close(shared.logits.log_softmax(-1), torch.cat([torch.cat(each) for each in expected]), atol=1e-5, rtol=0)

    decoder = model.start(layout.collate(prompts))
    kept, order = [0, 1, 2], [0, 1]
    for step in range(3):
        if step == 2:
            kept = [0, 2]
            decoder.keep(torch.tensor(kept))
        parents = [0, 0] if step == 0 else [1, 0]  # the hypotheses change places at each step
        order = order[::-1]
        tokens = [answers[answer][step] for answer in order]
        decoder.extend(torch.tensor([parents] * len(kept)), torch.tensor([tokens] * len(kept)))
        wanted = [torch.stack([expected[example][answer][step + 1] for answer in order]) for example in kept]
        assert_close(decoder.log_probs, torch.stack(wanted), atol=1e-5, rtol=0)

    model.inserted.m.gate.zero_()
    assert not torch.allclose(trained(layout.example(questions[0], "it is a dog")), expected[0][0], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", module("Causal"), None),
        ("bart", module("WholeTurn"), None),
        ("bart", module("Normed"), None),
        ("llama", [*module("WholePrompt"), "input.one_pass=false"], None),
        ("llama", module("WholePrompt", "start=0"), "Set input.one_pass=false"),
        ("llama", [*module("WholeTurn", "start=0"), "input.one_pass=false"], "later tokens of the answer"),
        ("llama", module("Normed"), "later tokens of the answer"),
        ("bart", module("WithPadding", "start=0"), "other values in a batch than alone"),
        ("llama", module("Unusual"), None),
        *[
            ("llama", [*module("NextToken", f"gate={gate}"), "input.one_pass=false"], "later tokens of the answer")
            for gate in ("training", "buffer", "above", "below")
        ],
        ("bart", module("NotFiniteAtPadding"), "not finite"),
        ("llama", module("MeanOfRows"), "not finite for a question with no streams"),
        ("gpt2", module("MeanOfRows"), "not finite for a question with no streams"),
        ("bart", module("Shorter"), "must give hidden states of the shape"),
    ],
)
def test_a_module_that_would_answer_otherwise_than_it_trains_is_found(family, overrides, message):
    spec = spec_for(family, *overrides)
    if message:
        with pytest.raises(UserError, match=message):
            check_modules(spec, [split_of(spec)])
    else:
        check_modules(spec, [split_of(spec)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (module("Causal", "layers=2"), "the backbone has 2 layers"),
        (module("Causal", "strat=1"), "Did you mean start"),
        (["modules.m=tests.helpers.read"], "must name a subclass of torch.nn.Module"),
        (["modules.keys=tests.models.modules.Causal"], "Choose another"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        spec_of(*overrides).build()


def test_no_run_is_made_with_a_module_that_reads_ahead(cli, workspace):
    assert "later tokens" in cli.refuses("train", "--tag", "a", *QUICK, *chat_backbone("llama"), *module("WholeTurn"))
    assert not (workspace / "models/a/run.json").exists()


def test_check_and_validation_in_one_pass_are_covered_too(cli):
    settings = *QUICK, *chat_backbone("llama"), *module("WholePrompt"), "input.history_drop_rate=0.1"
    assert "input.one_pass=false" in cli.refuses("train", "--tag", "a", *settings)
    with pytest.raises(UserError):
        check(load_settings("mixer", [*settings, "train.objective=dpo"]), measure=False)
    check(load_settings("mixer", [*settings, "train.objective=dpo", "input.one_pass=false"]), measure=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["train.checkpoint_activations=true", "train.precision=bfloat16"],
        ["backbone.lora.rank=2", "train.objective=grpo", "rewards.overlap=ROUGE_L", "grpo.group_size=2"],
        ["backbone.lora.rank=2", "train.objective=dpo"],
    ],
)
def test_it_trains_resumes_exports_and_answers(cli, more):
    settings = [*SHORT, *chat_backbone("llama"), *module("Causal"), *more]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    halfway = last("resumed")
    cli("train", "--tag", "resumed", *settings)
    assert logged("whole") == logged("resumed") and same_weights(last("whole"), last("resumed"))
    assert not last("whole")["inserted.m.linear.weight"].equal(halfway["inserted.m.linear.weight"])

    cli("export", "--run", "models/whole", "--out", "exported")
    for run in ("models/whole", "exported"):
        cli("evaluate", "--run", run, "--split", "val", "--no-meteor", "--trust-code")
    assert read("exported/val/answers.json") == read("models/whole/val/answers.json")


def test_a_module_that_needs_values_is_checked_and_trained_where_it_cannot_be_counted(cli, monkeypatch):
    monkeypatch.setattr("avdialog.training.logger.peak_flops", lambda device: 1e15)  # as on a GPU
    overrides = [*QUICK, *module("NeedsValues"), "train.precision=bfloat16", "train.max_steps=1", "train.samples=0"]
    report = cli("check", *overrides).out
    assert "Memory cannot be counted" in report and "Ready to train" in report
    assert "MFU is not shown" in cli("train", "--tag", "a", *overrides).err
    assert len(logged("a")) == 1
