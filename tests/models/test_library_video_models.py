"""Qwen3.5 and Gemma 4 as video backbones, at a tiny random size."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

import avdialog
from avdialog import Dialog, UserError
from avdialog.data.batch import Rounding
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import make_question
from avdialog.dialog.time import Stretch
from avdialog.extract.decode import VideoFile
from avdialog.inference.generator import Generator
from avdialog.models.backbones.library import LibraryModel
from tests.helpers import QUICK, last, logged, read, spec_of
from tests.media import write_video
from tests.models.test_compression import Compressor
from tests.models.test_video_models import EARS, IN_FLOAT32, TURNS, clips, clips_once, tokens_of  # noqa: F401
from tests.video_models import LIBRARY_FAMILIES, SIZE, stock_inputs, tiny_video_model

STEPS = 6


def noise(time):
    return np.random.default_rng(round(10 * time)).integers(256, size=(48, 64, 3), dtype=np.uint8)


def stock_answer(family, inputs, end_id):
    """The ids and the logits of the library's greedy answer."""
    stock = AutoModelForImageTextToText.from_pretrained(family)
    options = {"do_sample": False, "max_new_tokens": STEPS, "eos_token_id": end_id}
    mask = torch.ones_like(inputs["input_ids"])
    made = stock.generate(**inputs, **options, attention_mask=mask, output_logits=True, return_dict_in_generate=True)
    return made.sequences[0, mask.shape[1] :], torch.cat(made.logits)


@pytest.mark.parametrize("family", LIBRARY_FAMILIES)
@torch.no_grad()
def test_untrained_on_stored_tokens_it_gives_the_stock_models_prompt_logits_and_answer(family):
    video = VideoFile(write_video("noise.mp4", np.arange(35) * 2, noise))  # over a minute, for the timestamps
    spec = spec_of(*tiny_video_model(family), "streams.sound=null", *IN_FLOAT32, preset="smolvlm")
    (rows, seconds), model, layout = tokens_of(spec, video.path), spec.build(), spec.layout
    question = make_question(Dialog("", TURNS, "A clip."), StreamMedia({"video": rows}, Stretch(0, seconds)))
    example = Generator(model, spec.settings).example(question)

    texts = ["A clip.\nWhat is it?", "It is a circle.", "What colour?", "3 red", "Is it?"]
    inputs = stock_inputs(family, list(video.pictures(video.even_times(4))), seconds, texts)
    ids = np.array(example.ids)
    ids[example.row_positions(0)] = spec.config.video_token_id
    assert ids.tolist() == inputs["input_ids"][0].tolist()

    answer, theirs = stock_answer(family, inputs, layout.end_id)
    trained_on = model(layout.collate([layout.with_answers(example, [answer.tolist()])])).logits
    assert_close(trained_on[:, : theirs.shape[1]], theirs, atol=1e-2, rtol=0)  # the tokens are stored in float16
    decoder = model.start(layout.collate([example]))
    for token, logits in zip(answer, theirs, strict=True):
        ours = decoder.log_probs[0, 0, : len(logits)]
        assert_close(ours.log_softmax(0), logits.log_softmax(0), atol=1e-2, rtol=0)
        assert ours.argmax() == token
        decoder.extend(torch.zeros(1, 1, dtype=torch.long), token.view(1, 1))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gemma4_large"])
def test_with_ears_and_a_compressor_an_example_gets_the_same_in_any_batch(family):
    compressor = f"streams.video.projection={Compressor.__module__}.Compressor"
    spec = spec_of(*tiny_video_model(family), *EARS, *IN_FLOAT32, compressor, preset="smolvlm")
    model, layout, (rows, _) = spec.build(), spec.layout, tokens_of(spec)
    sound = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)
    given = [(TURNS, rows, sound, 9), (TURNS[:1], -rows, sound[:0], 700), (TURNS[:2], rows[:0], sound, 9)]
    questions = [
        make_question(Dialog("", turns), StreamMedia({"video": video, "sound": heard}, Stretch(0, seconds)))
        for turns, video, heard, seconds in given
    ]
    examples = [layout.example(question, "It is.") for question in questions]
    alone = torch.cat([model(layout.collate([example])).losses["gen_loss"] for example in examples])
    assert_close(model(layout.collate(examples, Rounding())).losses["gen_loss"], alone, atol=1e-3, rtol=0)
    alone.sum().backward()
    assert model.projections[0].module.scores.weight.grad.any()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)

    with torch.no_grad():
        decoder = model.start(layout.collate([layout.example(question) for question in questions]))
        decoded = torch.zeros(3)
        for token in layout.answer_ids("It is."):
            decoded -= decoder.log_probs[:, 0, token]
            decoder.extend(torch.zeros(3, 1, dtype=torch.long), torch.full((3, 1), token))
    assert_close(decoded, alone.detach(), atol=1e-3, rtol=0)


def test_only_a_frames_tokens_attend_both_ways():
    spec = spec_of(*tiny_video_model("gemma4_large"), *EARS, preset="smolvlm")
    media = StreamMedia(
        {"video": np.zeros((16, 32), np.float32), "sound": np.zeros((3, 16), np.float32)}, Stretch(0, 9)
    )
    batch = spec.layout.collate([spec.layout.example(make_question(Dialog("", TURNS), media))])
    marked = spec.build().arguments(batch.ids, batch.mask, batch.positions)["mm_token_type_ids"]
    assert torch.equal(marked > 0, batch.modality["video"]) and batch.modality["sound"].sum() == 3


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_mixer_is_refused_and_without_its_tower_it_is_a_language_model(family):
    overrides = tiny_video_model(family)
    with pytest.raises(UserError, match=f"The mixer cannot run between the layers of {family}"):
        spec_of(*overrides, "mixer.kind=mst", preset="smolvlm")
    assert spec_of(f"backbone.name={family}", "mixer.kind=none", preset="mixer_smollm").family is LibraryModel


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_large"])
def test_pretrained_gives_the_stock_models_answer(family):
    tiny_video_model(family)
    video = VideoFile(write_video("noise.mp4", np.arange(20) / 2, noise))
    overrides = [f"extract.video={{kind = tower, size = {SIZE}, frames = 4}}", "extract.transcript=null"]
    overrides += ['pretrained.instruction=""', f"decode={{max_length = {STEPS}, beams = 1, precision = float32}}"]
    assistant = avdialog.load_pretrained(family, overrides)
    answer = assistant.open(video.path).ask("What is it?")

    layout = assistant.answerer.generator.layout
    inputs = stock_inputs(family, list(video.pictures(video.even_times(4))), video.seconds, ["What is it?"])
    theirs, _ = stock_answer(family, inputs, layout.end_id)
    assert answer.reply == layout.vocabulary.decode(theirs.tolist()).strip() != ""


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
@pytest.mark.slow
def test_it_extracts_trains_with_lora_evaluates_and_is_exported(cli, family):
    model = "--model", "smolvlm", *tiny_video_model(family), "streams.sound=null", "extract.sound=null"
    cli("extract", "data/videos", *model)
    cli("train", "--tag", "a", *model, *QUICK, "train.max_steps=2", "train.checkpoint_activations=true")
    assert any("lora_B" in name and weight.any() for name, weight in last("a").items())
    assert not any("vis" in name for name in last("a"))
    cli("evaluate", "--split", "val", "--blind", "--no-meteor")
    summary = read("models/a/val/scores.json")
    assert summary["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"], rel=1e-2)
    assert "no video" in summary["blind"]["tests"]
    cli("export", "--run", "models/a", "--out", "shared")
    ours, theirs = (avdialog.load_run(run).open("new_clip.mp4").ask("What?") for run in ("models/a", "shared"))
    assert ours == theirs
