"""T5 as the backbone."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import QUICK, blueprint_of, logged, random_example, read, t5_backbone

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("flan", [False, True])
def test_our_loop_and_attention_rows_are_the_librarys(flan):
    blueprint = blueprint_of(*t5_backbone(flan), "mixer.kind=none")
    model, batch = blueprint.build(), blueprint.layout.collate([random_example(blueprint, seed) for seed in range(3)])
    ours, embeddings = model(batch), model.embed(batch)
    hidden, arguments = model.prepare(embeddings, batch, None)
    rows = model.attention(model.layers[0], hidden, arguments, batch.rows, batch.states)
    model.backbone.set_attn_implementation("eager")
    theirs = model.backbone(
        inputs_embeds=embeddings, attention_mask=batch.mask, labels=batch.labels, output_attentions=True
    )
    assert_close(ours.logits, theirs.logits[batch.labels >= 0], atol=1e-4, rtol=1e-4)
    assert_close(rows, theirs.encoder_attentions[0].mean(1)[batch.rows[:, None], batch.states])


def test_an_example_is_the_same_alone_and_in_a_batch():
    blueprint = blueprint_of(*t5_backbone())
    model, examples = blueprint.build().double(), [random_example(blueprint, seed) for seed in range(4)]
    alone = [model(blueprint.layout.collate([example])).losses for example in examples]
    for name, loss in model(blueprint.layout.collate(examples)).losses.items():
        assert_close(loss, torch.cat([each[name] for each in alone]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("more", ["train.precision=bfloat16", "backbone.lora.rank=2"])
def test_it_trains_reloads_and_answers(cli, more):
    cli("train", "--tag", "a", *QUICK, *t5_backbone(), more, "backbone.config.dropout_rate=0.1", "train.max_steps=3")
    cli("evaluate", "--split", "val", "--no-meteor")
    assert read("models/a/val/scores.json")["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"], rel=2e-2)
    assert "IoU-1" in cli("evaluate", "--dstc", 10, "--no-meteor").out and Path("models/a/dstc10/report.html").exists()
