"""Every example of docs/extending.md runs, and does what the page says."""

import importlib
import inspect
import math
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import avdialog
from avdialog.demo import clips
from avdialog.models.build import ModelSpec
from tests.helpers import ROOT, blocks, chat_backbone, last, lines_of, metrics_of, read, spec_of, split_of
from tests.media import tiny_encoder
from tests.video_models import tiny_video_model

PAGE = "docs/extending.md"
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", (ROOT / PAGE).read_text(), re.MULTILINE | re.DOTALL))


@pytest.fixture
def my_ideas(workspace, monkeypatch):
    Path("my_ideas.py").write_text("\n".join(blocks(PAGE, "python")))
    monkeypatch.syspath_prepend(workspace)
    yield importlib.import_module("my_ideas")
    del sys.modules["my_ideas"]


@pytest.fixture
def follow(my_ideas, cli):
    """Runs a section's commands, with these further overrides, and gives the last one's result."""

    def run_section(heading, *overrides):
        result = None
        for line in "".join(re.findall(r"```sh\n(.*?)```", SECTIONS[heading], re.DOTALL)).splitlines():
            if line.startswith("avdialog "):
                result = cli(*shlex.split(line)[1:], "wandb.mode=disabled", *overrides)
            else:
                subprocess.run(line, shell=True, check=True)
        return result

    return run_section


@pytest.fixture
def distilgpt2(workspace):
    """A tiny random GPT-2, in a folder with the real one's name."""
    tokenizer = AutoTokenizer.from_pretrained("backbone")
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2}
    config = AutoConfig.for_model("gpt2", n_embd=32, n_layer=2, n_head=2, initializer_range=0.5, **tokens)
    torch.manual_seed(0)
    for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
        part.save_pretrained("distilbert/distilgpt2")


def test_each_section_with_commands_is_followed_here():
    followed = re.findall(r' follow\("([^"]+)"', Path(__file__).read_text())
    assert set(followed) == {heading for heading, text in SECTIONS.items() if "```sh" in text}


def test_the_memory_and_the_whole_model_are_short(my_ideas):
    imports = blocks(PAGE, "python")[0]
    assert len((imports + inspect.getsource(my_ideas.TurnMemory)).splitlines()) <= 30
    assert len((imports + inspect.getsource(my_ideas.Listener)).splitlines()) <= 50


@pytest.mark.slow
def test_the_memory_learns(follow):
    follow("A module")
    out = last("memory")["inserted.memory.out.weight"]
    assert out.shape == (48, 16) and out.any()  # it began at 0


@pytest.mark.slow
def test_the_compressor_learns_and_shortens_the_prompt(follow, cli, monkeypatch):
    monkeypatch.setattr(clips, "write_clips", partial(clips.write_clips, train=10, test=1))
    Path("config/demo.conf").unlink()  # the tutorial's folder has the shipped presets
    Path("config/clips.conf").write_text(blocks("docs/paper.md", "hocon")[0])
    cli("demo", "--clips")
    tiny = [*tiny_video_model("smolvlm"), f"extract.sound.model={tiny_encoder('whisper')}", "streams.sound.width=16"]

    follow("A connector", *tiny, "decode.max_length=4")
    assert last("compressed")["projections.0.module.score.weight"].any()  # it began at 0
    compressed = avdialog.Run("models/compressed").settings
    plain = avdialog.change_settings(compressed, {"streams.video.projection": "linear"})
    short, whole = (split_of(ModelSpec(settings)).example(0) for settings in (compressed, plain))
    tokens = len(whole.row_positions(0))
    assert tokens > 0 and len(whole.ids) - len(short.ids) == tokens * 3 / 4

    # The memory works in the same model.
    memory = ["modules.memory=my_ideas.TurnMemory", "train.max_steps=2", "wandb.mode=disabled"]
    cli("train", "--model", "smolvlm", "--benchmark", "clips", "--tag", "memory", *tiny, *memory)
    assert last("memory")["inserted.memory.out.weight"].any()


@pytest.mark.slow
def test_gpt2_trains_with_lora(follow, distilgpt2):
    follow("A backbone")
    adapters = [weight for name, weight in last("gpt2").items() if "lora_B" in name]
    assert adapters and all(weight.any() for weight in adapters)  # they began at 0


def test_the_new_family_gives_the_librarys_logits_and_takes_the_mixer(my_ideas):
    overrides = chat_backbone("granite", embedding_multiplier=3.0, logits_scaling=2.0)
    overrides.append("backbone.family=my_ideas.Granite")
    spec = spec_of(*overrides, "mixer.kind=none", "streams=null")
    model, batch = spec.build(), spec.layout.collate([split_of(spec).example(0)])
    assert_close(model(batch).logits, model.backbone(batch.ids).logits[batch.labels >= 0])

    spec = spec_of(*overrides)
    assert spec.build()(spec.layout.collate([split_of(spec).example(0)])).nodes


@pytest.mark.slow
def test_the_whole_model_learns_and_answers(follow):
    follow("A whole model", "decode.max_length=4")
    first, *_, validation = metrics_of("own")
    assert "backbone.own.writer.weight_hh_l0" in last("own") and validation["val/gen_loss"] < first["gen_loss"]
    assert len(lines_of("models/own/dstc7/questions.jsonl")) == 14


@pytest.mark.slow
def test_another_repositorys_model_answers_three_dialogs(follow, distilgpt2):
    follow("Any other repository's model")
    (questions,) = Path("models").glob("pretrained-my_ideas.Baseline*/dstc7-first3*/questions.jsonl")
    assert [bool(line["answer"]) for line in lines_of(questions)] == [True] * 3


def weighted_elbos(record):
    return 100 * (record["elbo_local"] + record["elbo_global"])


@pytest.mark.slow
def test_the_loss_is_added_with_its_weight(follow):
    follow("A loss")
    first, *_, validation = metrics_of("contrast")
    assert first["contrast"] > 0 and "val/contrast" in validation
    total = first["gen_loss"] + weighted_elbos(first) + 0.5 * first["contrast"]
    assert math.isclose(first["loss"], total, rel_tol=1e-5)


@pytest.mark.slow
def test_the_objective_replaces_the_cross_entropy(follow):
    follow("An objective")
    first = metrics_of("focal")[0]
    assert first["focal"] > 0 and math.isclose(first["loss"], first["focal"] + weighted_elbos(first), rel_tol=1e-5)


@pytest.mark.slow
def test_the_metric_is_validated_and_scored(follow):
    follow("A metric", "decode.max_length=4")
    assert "val/recall" in metrics_of("recall")[-1] and "recall" in read("models/recall/dstc7/scores.json")["scores"]


@pytest.mark.slow
def test_the_reader_gives_the_mixture_its_dialog(follow):
    follow("A dataset")
    settings = avdialog.Run("models/quiz").settings
    assert [store.dialogs for store in avdialog.preprocess(settings, "train")] == [12, 1]


@pytest.mark.slow
def test_the_task_is_scored_by_accuracy(follow):
    follow("A task")
    (line,) = lines_of(next(Path("models/task").glob("*/questions.jsonl")))
    assert line["question"] == "is it dark ?" and line["kind"] == "is" and "Accuracy" in line


@pytest.mark.slow
def test_the_callback_stops_the_run_after_one_step(follow):
    follow("A callback")
    records = metrics_of("good")
    assert [record["best_so_far"] for record in records] == [records[0]["val/gen_loss"]]


@pytest.mark.slow
def test_the_losses_of_the_mixers_parts_are_added(follow):
    result = follow("The mixer's parts")
    assert "New weights: tracker.mixer.linear.weight, tracker.mixer.linear.bias." in result.err
    mean = metrics_of("mean")[0]
    assert mean["shift"] > 0 and math.isclose(mean["loss"], mean["gen_loss"] + mean["shift"], rel_tol=1e-5)

    first = metrics_of("hop")[0]
    total = first["gen_loss"] + weighted_elbos(first) + 0.5 * first["density"]
    assert first["density"] > 0 and math.isclose(first["loss"], total, rel_tol=1e-5)


def test_options_are_read_from_a_file(my_ideas):
    Path("config/mine.conf").write_text(f"mine {{\n{blocks(PAGE, 'hocon')[0]}}}")
    contrast = avdialog.load_settings("mine").losses["contrast"]
    assert (contrast.path, contrast.options) == ("my_ideas.contrast", {"temperature": 0.1})


@pytest.mark.slow
def test_a_class_stands_for_its_path(my_ideas):
    names = dict(vars(my_ideas))
    exec(blocks(PAGE, "py")[0], names)
    assert last(names["run"].folder.name)["inserted.memory.out.weight"].any()
