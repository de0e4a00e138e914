"""T5 as the backbone."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from avdialog import UserError
from tests.helpers import QUICK, logged, random_example, read, spec_of, t5_backbone, write

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("flan", [False, True])
def test_our_loop_and_attention_rows_are_the_librarys(flan):
    spec = spec_of(*t5_backbone(flan), "mixer.kind=none")
    model, batch = spec.build(), spec.layout.collate([random_example(spec, seed) for seed in range(3)])
    ours, embeddings = model(batch, trace=True), batch.inputs.pad(model.embed(batch))
    _, rows = model.watch_layer(model.layers[0], *model.prepare(model.embed(batch), batch, None), batch.states)
    model.backbone.set_attn_implementation("eager")
    theirs = model.backbone(
        inputs_embeds=embeddings, attention_mask=batch.mask, labels=batch.labels, output_attentions=True
    )
    assert_close(ours.logits, theirs.logits[batch.labels >= 0], atol=1e-4, rtol=1e-4)
    assert_close(rows, theirs.encoder_attentions[0].mean(1).take_along_dim(batch.states[..., None], 1))
    for found, expected in zip(ours.encoded.attention, theirs.cross_attentions, strict=True):
        assert_close(found[batch.labels >= 0], expected.mean(1)[batch.labels >= 0])


def test_an_example_is_the_same_alone_and_in_a_batch():
    spec = spec_of(*t5_backbone())
    model, examples = spec.build().double(), [random_example(spec, seed) for seed in range(4)]
    alone = [model(spec.layout.collate([example])).losses for example in examples]
    for name, loss in model(spec.layout.collate(examples)).losses.items():
        assert_close(loss, torch.cat([each[name] for each in alone]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("more", ["train.precision=bfloat16", "backbone.lora.rank=2"])
@pytest.mark.slow
def test_it_trains_reloads_and_answers(cli, more):
    cli("train", "--tag", "a", *QUICK, *t5_backbone(), more, "backbone.config.dropout_rate=0.1", "train.max_steps=3")
    cli("evaluate", "--split", "val", "--no-meteor")
    assert read("models/a/val/scores.json")["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"], rel=2e-2)
    assert "IoU-1" in cli("evaluate", "--dstc", 10, "--no-meteor").out and Path("models/a/dstc10/report.html").exists()


@pytest.mark.parametrize("spare_rows", [0, 20])
def test_flans_own_output_layer_is_kept_trained_and_loaded_again(cli, spare_rows):
    overrides = *t5_backbone(), "backbone.pretrained=true"
    config = AutoConfig.from_pretrained("t5")
    config.vocab_size += spare_rows
    weights = {name: t.clone() for name, t in AutoModelForSeq2SeqLM.from_config(config).state_dict().items()}
    head = weights["lm_head.weight"].normal_()
    save_file(weights, "t5/model.safetensors")
    write("t5/config.json", read("t5/config.json") | {"vocab_size": config.vocab_size, "tie_word_embeddings": False})
    assert torch.equal(spec_of(*overrides).build().backbone.lm_head.weight[:100], head[:100])
    cli("train", "--tag", "a", *QUICK, *overrides, "train.max_steps=1", "train.checkpoint_activations=true")
    cli("evaluate", "--split", "val", "--no-meteor")
    assert read("models/a/val/scores.json")["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"])


def test_a_folder_without_its_tokenizer_is_refused():
    AutoConfig.for_model("t5").save_pretrained("bare")
    with pytest.raises(UserError, match="tokenizer files are missing"):
        spec_of("backbone.name=bare")
