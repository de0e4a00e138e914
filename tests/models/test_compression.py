"""A connector for a video-language model's own tokens, which may make them fewer."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import avdialog
from avdialog import Dialog, Turn, UserError
from avdialog.data.batch import Rounding
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import Timeline, make_question
from avdialog.dialog.time import Stretch
from avdialog.inference.generator import Generator
from avdialog.inference.traces import trace_answer
from tests.helpers import QUICK, last, read, same_weights, spec_of, split_of
from tests.media import write_video
from tests.models.test_omni import tiny_omni
from tests.models.test_video_models import TURNS, clips, clips_once  # noqa: F401
from tests.training.test_state import PLUGINS, stop_at
from tests.video_models import FAMILIES, tiny_video_model

OF_A_MOMENT = 4


class First(nn.Module):
    def __init__(self, features, width, tokens=None):
        super().__init__()
        self.tokens = tokens

    def forward(self, rows):
        return rows[:, : self.tokens]


class Compressor(nn.Module):
    def __init__(self, features, width, tokens=3):
        super().__init__()
        self.scores = nn.Linear(features, tokens, bias=False)

    def forward(self, rows):
        return self.scores(rows).softmax(1).mT @ rows


class AcrossFrames(First):
    def forward(self, rows):
        return rows.mean(0, keepdim=True)


class ByContent(First):
    def forward(self, rows):
        return rows[:, : 1 + int(rows.any())]


def spec_with(family, connector=None, *overrides):
    if connector:
        overrides = f"streams.video.projection={__name__}.{connector.__name__}", *overrides
    return spec_of(*tiny_video_model(family), "streams.sound=null", *overrides, preset="smolvlm")


def video_of(spec, seed=0):
    """Random tokens for 8 seconds."""
    layout = spec.layout
    moments = layout.time_steps(Stretch(0, 8))
    times = np.repeat((np.arange(moments) + 0.5) * 8 / moments, OF_A_MOMENT)
    times = np.pad(times, (0, layout.closing_tokens), "edge")
    rows = np.random.default_rng(seed).normal(size=(len(times), spec.settings.streams["video"].width))
    return StreamMedia({"video": rows.astype(np.float32)}, Stretch(0, 8), Timeline(8, [times.tolist()]))


def example_of(spec, media):
    return spec.layout.example(make_question(Dialog("v", TURNS, "A clip."), media), "It is.")


def logits_of(spec, media):
    return spec.build()(spec.layout.collate([example_of(spec, media)])).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_keeping_some_tokens_is_the_model_on_those_tokens(family):
    plain = spec_with(family)
    media = video_of(plain)
    assert torch.equal(logits_of(spec_with(family, First), media), logits_of(plain, media))

    (rows,) = media.streams()
    kept = StreamMedia({"video": rows[::OF_A_MOMENT]}, media.stretch())  # with LLaVA's line break
    one_of_each = spec_with(family, First, "streams.video.projection.tokens=1")
    assert torch.equal(logits_of(one_of_each, media), logits_of(plain, kept))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_example_gets_the_same_loss_in_any_batch_and_the_connector_learns(family):
    spec = spec_with(family, Compressor)
    model = spec.build().double()
    blind = video_of(spec).replaced(["video"], None)
    examples = [example_of(spec, media) for media in (video_of(spec), blind, video_of(spec, 1))]
    alone = [model(spec.layout.collate([example])).losses["gen_loss"] for example in examples]
    assert_close(
        model(spec.layout.collate(examples, Rounding())).losses["gen_loss"], torch.cat(alone), atol=1e-4, rtol=0
    )
    seeing, unseeing = (torch.autograd.grad(loss, model.projections[0].module.scores.weight)[0] for loss in alone[:2])
    assert seeing.all() and not unseeing.any()


def test_any_number_of_tokens_fills_the_smallest_square():
    spec = spec_with("qwen2_vl", Compressor)
    example = example_of(spec, video_of(spec))
    slots = example.row_positions(0)
    grid = example.rotary[:, slots] - slots[0]
    assert grid.tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0]]
    assert example.rotary[:, slots[-1] + 1].tolist() == [slots[0] + 2] * 3


def test_positions_keep_their_frames_times_for_modules_spans_and_the_report():
    spec = spec_with("llava_onevision", Compressor, "decode.max_length=3")
    media = video_of(spec)
    batch = spec.layout.collate([example_of(spec, media)])
    assert batch.seconds[batch.modality["video"]].tolist() == [1] * 3 + [3] * 3 + [5] * 3 + [7] * 4

    generator = Generator(spec.build(), spec.settings)
    question = make_question(Dialog("v", (Turn("What?"),)), media, wants_span=True)
    (answer,) = generator.answer([question])
    (track, _) = trace_answer(generator, question, answer, media.timeline()).tracks
    assert [cell.text for cell in track.cells] == ["1.0 s", "3.0 s", "5.0 s", "7.0 s"]

    example = generator.example(question, answer.reply)
    attention = np.zeros(len(example.ids))
    attention[example.row_positions(0)[6:9]] = 1
    generator.prefixes.attention = lambda examples: [attention]
    assert generator.with_spans([question], [answer])[0].span == (4, 6)


def test_prompts_share_a_compressed_video():
    spec = spec_with("qwen3_vl", Compressor)
    model = spec.build().double()
    generator = Generator(model, spec.settings)
    questions = [make_question(Dialog("v", TURNS[:n]), video_of(spec, seed)) for n in (1, 2) for seed in (0, 1)]
    examples = [generator.example(question) for question in questions]
    with torch.no_grad():
        whole = model.start(spec.layout.collate(examples))
        assert_close(generator.prefixes.start(examples).log_probs, whole.log_probs, atol=1e-5, rtol=0)


def test_fewer_tokens_of_sound_keep_their_times():
    connectors = f"streams.sound.projection={__name__}.Compressor", "streams.sound.projection.tokens=4"
    spec = spec_of(*tiny_omni(), *connectors, f"streams.video.projection={__name__}.Compressor", preset="smolvlm")
    rows = np.random.default_rng(0).normal(size=(108, 32)).astype(np.float32)
    example = example_of(spec, StreamMedia({"video": rows[:8], "sound": rows[8:]}, Stretch(0, 4)))
    pictures, sounds = example.slots
    assert (pictures - pictures[0]).tolist() == [0, 1, 2, 5, 6, 7] and (sounds - pictures[0]).tolist() == [3, 4, 8, 9]
    assert (example.rotary[0, sounds] - example.rotary[0, pictures[0]]).tolist() == [0, 25, 50, 75]
    assert spec.build()(spec.layout.collate([example])).logits.isfinite().all()


def test_an_mlp_starts_as_the_pretrained_model_and_has_a_hidden_layer():
    plain, mlp = spec_with("smolvlm"), spec_with("smolvlm", None, "streams.video.projection=mlp")
    media = video_of(plain)
    assert torch.equal(logits_of(mlp, media), logits_of(plain, media))
    model = mlp.build()
    nn.init.normal_(model.projections[0].weight)
    model(mlp.layout.collate([example_of(mlp, media)])).losses["gen_loss"].backward()
    assert model.projections[0].hidden[0].weight.grad.any()


def test_a_connector_that_the_prompt_cannot_follow_is_refused():
    spec = spec_with("smolvlm", AcrossFrames)
    with pytest.raises(UserError, match=r"streams.video.projection must turn \[4, 4, 32\] into \[4, one or more, 32\]"):
        example_of(spec, video_of(spec))
    spec = spec_with("smolvlm", ByContent)
    with pytest.raises(
        UserError, match=r"streams.video.projection gave 8 embeddings, and for zeros of the same shape 4"
    ):
        logits_of(spec, video_of(spec))


@pytest.mark.slow
def test_such_a_run_trains_by_preferences_resumes_is_tested_blind_and_is_exported(cli):
    model = "--model", "smolvlm", *tiny_video_model("qwen3_vl"), "streams.sound=null", "extract.sound=null"
    model += ("extract.video.fps=0.5",)
    cli("extract", "data/videos", *model)
    settings = *model, *QUICK, f"streams.video.projection={__name__}.Compressor", f"callbacks.stop={PLUGINS}.Stop"
    settings += "train={objective = dpo, max_steps = 2, effective_batch = 4}", "dataset.val=null"
    cli("train", "--tag", "whole", *settings)
    stop_at(1, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole")) and "projections.0.module.scores.weight" in last("whole")
    cli("evaluate", "--run", "models/whole", "--no-meteor", "--blind", "--out", "own")
    assert {"no video", "another video's video"} <= read("own/scores.json")["blind"]["tests"].keys()
    cli("export", "--run", "models/whole", "--out", "shared")
    cli("evaluate", "--run", "shared", "--trust-code", "--no-meteor", "--out", "theirs")
    assert read("theirs/answers.json") == read("own/answers.json")
    assert avdialog.load_run("models/whole").open(Path("new_clip.mp4")).ask("What?").span


@pytest.mark.slow
def test_questions_with_times_get_as_many_frames_as_their_stretches_give(cli):
    turns = [{"question": "What?", "answer": "It is.", "time": time} for time in (1, 2, 3)]
    videos = [write_video(f"{name}.mp4").stem for name in "ab"]
    Path("timed.json").write_text(json.dumps({"dialogs": [{"image_id": video, "dialog": turns} for video in videos]}))
    settings = *tiny_video_model("smolvlm"), "streams.sound=null", "extract.sound=null", "extract.video.fps=1", *QUICK
    settings += "dataset={train = timed.json, val = null}", "train.max_steps=1"
    settings += (f"streams.video.projection={__name__}.Compressor",)
    cli("extract", "a.mp4", "b.mp4", "--model", "smolvlm", *settings)
    cli("train", "--tag", "a", "--model", "smolvlm", *settings)
    dataset = split_of(spec_of(*settings, preset="smolvlm"), "train")
    assert [len(dataset.example(turn).row_positions(0)) for turn in range(3)] == [3, 6, 9]
    assert 0 < avdialog.load_run("models/a").open("a.mp4").ask("What?", time=2).span[1] <= 2
