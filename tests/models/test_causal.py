"""Decoder-only backbones, and LoRA."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import SentencePieceBPETokenizer, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

from avdialog import Dialog, Run, Turn
from avdialog.data.batch import Rounding
from avdialog.data.vocabulary import TokenDialog
from avdialog.files.atomic import read_lines
from avdialog.inference.generator import inference
from avdialog.runs.weights import read_tensors
from tests.helpers import CHAT_TEMPLATE, QUICK, chat_backbone, read, spec_of, split_of, summed_losses

pytestmark = pytest.mark.usefixtures("workspace")

FAMILIES = ["llama", "mistral", "qwen2"]


def test_each_state_token_follows_its_rows_and_only_answers_are_labels():
    spec = spec_of(*chat_backbone("llama"), "streams.i3d_flow=null", "streams.vggish=null")
    encode, decode = spec.vocabulary.encode, spec.vocabulary.tokenizer.decode
    dialog = TokenDialog([encode("one ?"), encode("<|end|> @@1@@ ?")], [encode("yes"), encode("no")], encode("cap"), [])
    example = spec.layout.encode(dialog, [0, 1], [np.zeros((2, 32), np.float32), np.zeros((0, 16), np.float32)])
    assert decode(example.ids) == (
        "<|start|><place_holder><place_holder><s1><s2>cap<s4>"
        "<|user|>\none ?<|end|>\n<|assistant|>\nyes<|end|>\n<|user|>\n<|end|> @@1@@ ?<|end|>\n<|assistant|>\nno"
    )
    assert example.ids.count(spec.layout.end_id) == 3
    assert decode([label for label in example.labels if label >= 0]) == "yes<|end|>no<|end|>"
    assert all(label in (-100, following) for label, following in zip(example.labels, example.ids[1:], strict=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_dialogs_in_one_pass_equal_their_turns_one_by_one(family):
    overrides = chat_backbone(family)
    spec, by_turn = spec_of(*overrides), spec_of(*overrides, "input.one_pass=false")
    model, whole, turns = spec.build().double(), split_of(spec), split_of(by_turn)
    packed = spec.layout.collate([whole.example(n) for n in range(3)], Rounding())
    assert (len(whole), len(turns), len(packed)) == (3, 24, 3)
    ours = summed_losses(model, packed)
    alone = [summed_losses(model, spec.layout.collate([turns.example(n)])) for n in range(24)]
    assert_close(ours["gen_loss"], sum(losses["gen_loss"] for losses in alone), atol=1e-4, rtol=0)
    assert_close(ours["elbo_global"], sum(losses["elbo_global"] for losses in alone) / 8, atol=1e-7, rtol=0)


def test_no_answer_token_affects_an_earlier_logit():
    spec = spec_of(*chat_backbone("llama"))
    model, example = spec.build(), split_of(spec).example(0)
    labelled = [position for position, label in enumerate(example.labels) if label >= 0]

    def logits(ids):
        return model(spec.layout.collate([replace(example, ids=ids)])).logits

    for count in (1, 9, len(labelled) - 2):
        position = labelled[count - 1] + 1
        changed, original = (
            logits([*example.ids[:position], *[77] * (len(example.ids) - position)]),
            logits(example.ids),
        )
        assert torch.equal(changed[:count], original[:count]) and not torch.equal(changed[count:], original[count:])


def test_a_template_that_rewrites_earlier_turns_is_trained_turn_by_turn(caplog):
    rewriting = CHAT_TEMPLATE.replace("{{ m.content }}", "{% if loop.last %}now: {% endif %}{{ m.content }}")
    with caplog.at_level("INFO", "avdialog"):
        assert len(split_of(spec_of(*chat_backbone("llama", rewriting)))) == 24
    assert "turn by turn" in caplog.text


def test_a_dialog_too_long_for_one_pass_loses_no_turn():
    dataset = split_of(spec_of(*chat_backbone("llama"), "input.max_length=130"))
    assert 3 < len(dataset) < 24 and sum(len(turns) for _, turns in dataset.items) == 24


@pytest.mark.parametrize(
    ("family", "more"),
    [("llama", "decode.method=beam"), ("mistral", "mixer.kind=none"), ("qwen2", "decode.method=consensus")],
)
@pytest.mark.slow
def test_it_trains_reloads_and_answers(cli, family, more):
    cli("train", "--tag", "a", *QUICK, *chat_backbone(family), more, "decode.samples=3")
    cli("evaluate", "--split", "val", "--no-meteor")
    records = read_lines(Path("models/a/metrics.jsonl"))
    assert read("models/a/val/scores.json")["gen_loss"] == pytest.approx(records[-1]["val/gen_loss"])
    assert records[-1]["gen_loss"] < records[0]["gen_loss"]
    assert "IoU-1" in cli("evaluate", "--dstc", 10, "--no-meteor").out


@pytest.mark.parametrize("family", ["bart", "llama"])
def test_lora_saves_only_what_it_trained(cli, family):
    spec = spec_of(*([] if family == "bart" else chat_backbone(family)))
    spec.family.auto_class.from_config(spec.config).save_pretrained(spec.settings.backbone.name)
    overrides = [
        f"backbone.name={spec.settings.backbone.name}",
        "backbone.pretrained=true",
        "backbone.lora.rank=2",
    ]
    cli("train", "--tag", "a", *QUICK, *overrides, "train.max_steps=3")
    saved, fresh = read_tensors(Path("models/a/best.safetensors")), Run("models/a").model_spec().build().state_dict()
    assert all("lora_" in name or name.endswith("logits_bias") for name in saved if name.startswith("backbone."))
    for part in ("lora_B", "added_embeddings", "projections.0.weight", "tracker"):
        assert any(part in name and not torch.equal(tensor, fresh[name]) for name, tensor in saved.items())
    assert not Run("models/a").load().backbone.use_kernels  # on a GPU, it would fetch code from the hub
    cli("evaluate", "--split", "val", "--no-meteor")
    assert read("models/a/val/scores.json")["gen_loss"] == pytest.approx(
        read_lines(Path("models/a/metrics.jsonl"))[-1]["val/gen_loss"]
    )


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3"])
def test_our_loop_and_attention_rows_are_the_librarys(family):
    spec = spec_of(*chat_backbone(family), "mixer.kind=none", "streams=null")
    model, batch = spec.build(), spec.layout.collate([split_of(spec).example(0)])
    ours = model(batch, trace=True)
    model.backbone.set_attn_implementation("eager")
    theirs = model.backbone(batch.ids, output_attentions=True)
    assert_close(ours.logits, theirs.logits[batch.labels >= 0])
    assert_close(ours.encoded.attention, [layer.mean(1) for layer in theirs.attentions])


def test_a_tokenizer_that_adds_a_space_gives_the_ids_of_the_whole_prompt():
    overrides = chat_backbone("mistral")
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator(
        ["[INST] one two ? [/INST] yes no a"] * 3, special_tokens=["<s>", "</s>"], show_progress=False
    )
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer.save_pretrained("mistral")
    layout = spec_of(*overrides, "streams=null", "mixer.kind=none", "input.state_tokens=false").layout
    dialog = layout.vocabulary.encode_dialog(Dialog("", (Turn("one ?", "yes"), Turn("two ?", "no"))))
    whole = tokenizer.encode("<s>[INST] one ?[/INST] yes</s>[INST] two ?[/INST] no", add_special_tokens=False)
    assert layout.one_pass and layout.encode(dialog, [0, 1], []).ids == whole


def test_a_templates_thinking_is_turned_off():
    thinking = CHAT_TEMPLATE.replace(
        "<|assistant|>\n{% endif", "<|assistant|>\n{% if enable_thinking is false %}done{% endif %}{% endif"
    )
    layout = spec_of(*chat_backbone("qwen3", thinking), "streams=null").layout
    assert layout.vocabulary.decode(layout.encode(TokenDialog([[9]], [None], [], []), [0], []).ids).endswith("done")


def test_large_hidden_states_do_not_overflow_the_mixer_in_float16():
    spec = spec_of(*chat_backbone("llama"))
    model, batch = spec.build(), spec.layout.collate([split_of(spec).example(0)])
    model.backbone.get_input_embeddings().weight.data[:, 0] = 30_000
    with inference(model, "float16", cpu_speedups=False):
        assert all(loss.isfinite().all() for loss in model(batch).losses.values())
