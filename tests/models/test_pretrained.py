"""Pretrained BART, with made-up streams of the real widths."""

import math
from pathlib import Path

import numpy as np
import pytest

from avdialog.config.settings import AVSD_STREAMS
from avdialog.files.atomic import read_lines
from tests.helpers import read, write

pytestmark = pytest.mark.slow

# `facebook/bart-large-cnn` has bart-large's shape, and generation settings that would show if they leaked:
# a forced <s>, and at least 56 tokens.
LARGE = "facebook/bart-large-cnn"
WORDS = ["red", "green", "blue", "black"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_split(name, count, rows, seed):
    """Every question is the same; a pattern in the noise of one stream decides its answer."""
    patterns, rng = np.random.default_rng(0).normal(size=(len(WORDS), 2048)), np.random.default_rng(seed)
    dialogs = []
    for number in range(count):
        video, word = f"{name}{number}", number % len(WORDS)
        for stream, settings in AVSD_STREAMS.items():
            Path("data/features", stream).mkdir(parents=True, exist_ok=True)
            planted = patterns[word] if stream == "i3d_flow" else 0
            np.save(f"data/features/{stream}/{video}.npy", rng.normal(size=(rows, settings["width"])) + planted)
        dialogs.append({"image_id": video, "dialog": [{"question": "what colour ?", "answer": WORDS[word]}]})
    return write(f"{name}.json", {"dialogs": dialogs})


def answers():
    return [dialog["dialog"][-1]["answer"] for dialog in read("out/answers.json")["dialogs"]]


def test_mixer_base_learns_a_signal_planted_in_a_stream(cli):
    files = (
        f"avsd_train={write_split('train', 320, 2, 1)}",
        "avsd_val=null",
        f"dataset.test={write_split('test', 40, 2, 2)}",
    )
    recipe = "num_epochs=1", "effective_batch=8", "optim.backbone_lr=5e-5", "optim.lr=5e-4", "wandb.mode=disabled"
    cli("train", "--model", "mixer_base", *files, *recipe)
    cli("evaluate", "--out", "out", "--no-meteor", "decode.max_length=4")
    assert np.mean([answer == WORDS[n % len(WORDS)] for n, answer in enumerate(answers())]) >= 0.9


def test_the_published_recipe_steps_and_decodes_at_full_size(cli):
    files = (
        f"avsd_train={write_split('train', 4, 50, 1)}",
        "avsd_val=null",
        f"dataset.test={write_split('test', 2, 50, 2)}",
    )
    cli(
        "train",
        "--tag",
        "a",
        f"backbone.name={LARGE}",
        *files,
        "effective_batch=2",
        "train.max_steps=2",
        "wandb.mode=disabled",
    )
    assert [math.isfinite(record["loss"]) for record in read_lines(Path("models/a/metrics.jsonl"))] == [True, True]
    cli("evaluate", "--out", "out", "--no-meteor")
    assert len(answers()) == 2 and all(len(answer.split()) < 20 for answer in answers())
