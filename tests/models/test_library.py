"""Any decoder-only model of `transformers` as the backbone, against the library's own forward pass and `generate`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from avdialog import UserError
from avdialog.config.settings import DecodeSettings
from avdialog.data.batch import Rounding
from avdialog.inference.decoding import beam_search
from avdialog.models.backbones.causal import CausalModel
from avdialog.models.backbones.library import LibraryModel
from avdialog.training.decoding_check import check_decoding
from tests.helpers import QUICK, chat_backbone, last, logged, random_example, read, same_weights, spec_of, split_of
from tests.models.test_modules import module
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")

WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "gemma2": WINDOWS | {"final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 2000},
    "phi": {"partial_rotary_factor": 0.5},
    "gpt2": {"template": None},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "mamba": {},
    "openai-gpt": {},  # it has no cache
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def backbone(family, *overrides):
    """The overrides for a tiny pretrained model, with LoRA."""
    written = chat_backbone(family, **FAMILIES[family])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(family)).save_pretrained(family)
    return [*written, "mixer.kind=none", "backbone.pretrained=true", "backbone.lora.rank=2", *overrides]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_and_answers_are_those_of_the_librarys_own_model(family):
    spec = spec_of(*backbone(family), "streams=null", "input.state_tokens=false")
    model, theirs = spec.build(), AutoModelForCausalLM.from_pretrained(family)
    tokens = theirs.config.vocab_size  # ours has a few more
    check_decoding(model)

    examples = [random_example(spec, seed) for seed in range(3)]
    assert len({len(example.ids) for example in examples}) == 3
    expected = [theirs(torch.tensor([each.ids])).logits[0, np.array(each.labels) >= 0] for each in examples]
    assert_close(model(spec.layout.collate(examples, Rounding())).logits[:, :tokens], torch.cat(expected))

    model.backbone.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits[..., :tokens])
    prompts = [random_example(spec, seed, answer=False) for seed in range(3)]
    end = spec.layout.end_id
    for beams in (1, 3):
        decoder = model.start(spec.layout.collate(prompts))
        found = beam_search(decoder, DecodeSettings(beams=beams, max_length=5, min_length=0), end, [])
        for prompt, (ids, _) in zip(prompts, found, strict=True):
            options = {"num_beams": beams, "max_new_tokens": 5, "eos_token_id": end, "do_sample": False}
            asked = torch.tensor([prompt.ids])
            written = theirs.generate(asked, attention_mask=torch.ones_like(asked), **options)[0, len(prompt.ids) :]
            assert ids == [token for token in written.tolist() if token != end]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_trains_on_a_backbone_in_half_precision(family):
    spec = spec_of(*backbone(family), "backbone.dtype=bfloat16")
    model = spec.build()
    check_decoding(model)
    model(spec.layout.collate([split_of(spec).example(0)])).losses["gen_loss"].sum().backward()
    weights = dict(model.named_parameters())
    trained = [name for name in weights if "lora_B" in name or name.startswith(("added_", "projections."))]
    assert len(trained) > 10 and all(weights[name].grad.any() for name in trained)
    matrices = [weight for weight in weights.values() if weight.ndim == 2 and not weight.requires_grad]
    assert family == "mamba" or {weight.dtype for weight in matrices} == {torch.bfloat16}  # it reads some directly


def test_added_tokens_are_as_large_with_lora_as_without_and_no_seed_changes_a_frozen_weight():
    overrides = backbone("gemma4_text")
    model, whole = spec_of(*overrides).build(), spec_of(*overrides, "backbone.lora.rank=0").build()
    assert_close(model.embed_tokens(model.added_ids), whole.embed_tokens(whole.added_ids))
    reseeded = spec_of(*overrides, "seed=1").build()
    assert all(model.get_parameter(name).equal(reseeded.get_parameter(name)) for name in model.pretrained_weights)


def test_a_model_with_no_chat_template_gets_a_plain_one():
    spec = spec_of(*chat_backbone("llama", template=None), "streams=null", "input.caption=none")
    example = split_of(spec).example(0)
    text = spec.vocabulary.decode(example.ids, skip_special_tokens=False)
    first = split_of(spec).dialog(0).turns[0]
    assert text.startswith(f"<|start|><s4>Question:\n{first.question}\nAnswer:\n{first.answer}<|end|>Question:\n")
    assert spec.layout.one_pass


def test_a_sliding_window_limits_only_our_own_loop():
    overrides = [*chat_backbone("mistral", sliding_window=300), "mixer.kind=none"]
    ours, theirs = spec_of(*overrides), spec_of(*overrides, "backbone.family=avdialog.LibraryModel")
    assert (ours.family, ours.layout.positions) == (CausalModel, 300)
    assert (theirs.family, theirs.layout.positions) == (LibraryModel, 512)


@torch.no_grad()
def test_an_answer_may_run_past_the_last_learned_position():
    spec = spec_of(*chat_backbone("gpt2", max_position_embeddings=64), "mixer.kind=none", "input.max_length=null")
    decoder = spec.build().start(spec.layout.collate([random_example(spec, 1, answer=False)]))
    (found,) = beam_search(decoder, DecodeSettings(max_length=64, min_length=63), spec.layout.end_id, [])
    assert len(found.ids) >= 63


def test_a_module_gets_the_same_gradient_when_activations_are_computed_again():
    spec = spec_of(*backbone("gemma2"), *module("Causal"))
    model, batch = spec.build().train(), spec.layout.collate([random_example(spec, seed) for seed in range(2)])

    def gradient():
        model.zero_grad()
        model(batch).losses["gen_loss"].sum().backward()
        return model.inserted.m.linear.weight.grad

    plain = gradient()
    model.backbone.activation_checkpointing_enable({"use_reentrant": False})
    assert_close(gradient(), plain)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gpt2", ["mixer.kind=mst"], "The mixer cannot run between the layers of gpt2"),
        ("gpt2", ["train.compile=true"], "train.compile is not available for gpt2"),
        ("gpt2", ["backbone.family=tests.helpers.read"], "must name a subclass of"),
        ("bert", [], "type bert, which is not a decoder-only"),
        ("vit", [], "type vit, which is not a decoder-only"),
        ("pegasus", [], "type pegasus, which is an encoder-decoder"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(family, overrides, message):
    written = chat_backbone("gpt2")
    if family != "gpt2":
        AutoConfig.for_model(family).save_pretrained("gpt2")
    with pytest.raises(UserError, match=message):
        spec_of(*written, "mixer.kind=none", *overrides)


class IgnoresPadding(LibraryModel):
    def arguments(self, ids, mask, positions):
        return super().arguments(ids, torch.ones_like(mask), positions)


def test_a_family_that_decodes_otherwise_than_it_trains_is_refused_unless_it_goes_without_a_cache(cli):
    overrides = backbone("gpt2", "backbone.family=tests.models.test_library.IgnoresPadding")
    assert "set backbone.config.use_cache=false" in cli.refuses("train", "--tag", "a", *QUICK, *overrides)
    assert not Path("models/a/run.json").exists()
    check_decoding(spec_of(*overrides, "backbone.config.use_cache=false").build())


class Granite(CausalModel):
    def embed(self, batch):
        return super().embed(batch) * self.backbone.config.embedding_multiplier

    def logits(self, states):
        return super().logits(states) / self.backbone.config.logits_scaling


def test_a_family_of_ones_own_has_the_mixer_and_the_librarys_logits():
    overrides = chat_backbone("granite", embedding_multiplier=3.0, logits_scaling=2.0)
    overrides += ["backbone.family=tests.models.test_library.Granite", "streams=null"]
    assert spec_of(*overrides).build().tracker
    spec = spec_of(*overrides, "mixer.kind=none")
    model, batch = spec.build(), spec.layout.collate([split_of(spec).example(0)])
    assert_close(model(batch).logits, model.backbone(batch.ids).logits[batch.labels >= 0])
    check_decoding(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt2", ["train.precision=bfloat16", "train.checkpoint_activations=true", "decode.method=consensus"]),
        ("qwen3_5_text", ["train.objective=grpo", "rewards.overlap=ROUGE_L", "grpo.group_size=2"]),
        ("gemma2", ["train.objective=dpo"]),
    ],
)
def test_it_trains_resumes_exports_and_answers(cli, family, more):
    settings = [*SHORT, *backbone(family), *module("Causal"), "decode.samples=3", "decode.beams=2", *more]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert logged("whole") == logged("resumed") and same_weights(last("whole"), last("resumed"))

    cli("export", "--run", "models/whole", "--out", "exported")
    for run in ("models/whole", "exported"):
        cli("evaluate", "--run", run, "--split", "val", "--no-meteor", "--trust-code")
    assert read("exported/val/answers.json") == read("models/whole/val/answers.json")
    assert "train.spans" in cli("evaluate", "--run", "models/whole", "--dstc", 10, "--no-meteor").err
