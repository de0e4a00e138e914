"""Overrides as a dictionary."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from avdialog import UserError, change_settings, load_settings


class Memory(torch.nn.Module):
    pass


def test_a_dictionary_does_what_the_command_line_does():
    texts = ["train.max_steps=2", "backbone.lora.rank=4", "dataset.val=null", "runs=out", "train.freeze=[a, b]"]
    texts += ["streams=null", "streams.clip.width=512", "optim.lr=0.5", "batch_size=3"]
    values = {
        "train.max_steps": np.int64(2),
        "backbone": {"lora.rank": 4},
        "dataset": {"val": None},
        "runs": Path("out"),
        "train.freeze": ("a", "b"),
        "streams": None,
        "streams.clip": {"width": 512},
        "optim.lr": np.float32(0.5),
        "batch_size": 3,
    }
    assert load_settings("mixer", values) == load_settings("mixer", texts)
    assert change_settings(load_settings("mixer"), [values, "seed=1"]) == load_settings("mixer", [*texts, "seed=1"])


@pytest.mark.parametrize("text", ['"quoted"', "${HOME}", "a # b", " two\nlines ", "[1]", "null", "{a = 1}", "“so”"])
def test_text_stays_text(text):
    settings = load_settings("mixer", {"pretrained.instruction": text, "mixer.gnn.table": {"a.mp4": text}})
    settings = change_settings(settings, {"seed": 1})
    assert settings.pretrained.instruction == text
    assert settings.mixer.gnn_options == {"table": {"a.mp4": text}}


def test_a_class_stands_for_its_path():
    overrides = {"modules.memory": Memory, "modules.memory.slots": 4, "optim.optimizer": torch.optim.SGD}
    settings = load_settings("mixer", overrides)
    assert settings.named_code() == {"modules.memory": f"{__name__}.Memory", "optim.optimizer": "torch.optim.SGD"}
    assert settings.modules["memory"].options == {"slots": 4}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"losses.mine": lambda output: 0}, "cannot be found by its name"),
        ({"modules.memory": Memory()}, "not a Memory object"),
        ({"modules.memory": partial(Memory)}, "modules.memory.OPTION"),
        ({"seed": object()}, "seed cannot be a"),
        ({"seed=1": 1}, "Expected a setting's name"),
        ({"train.epoch": 1}, "The overrides: unknown setting train.epoch. Did you mean train.epochs"),
        ([("seed", 1)], "or a dictionary"),
    ],
)
def test_what_is_no_setting_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_settings("mixer", overrides)


def test_a_benchmark_comes_before_the_overrides():
    settings = load_settings("mixer", {"dataset.test": "mine.json"}, benchmark="daily_omni")
    assert (settings.dataset.name, settings.dataset.test) == ("daily_omni", Path("mine.json"))
    assert settings.dataset.reader != load_settings("mixer").dataset.reader
    assert change_settings(load_settings("mixer"), {"dataset.test": "mine.json"}, benchmark="daily_omni") == settings


@pytest.mark.parametrize(("text", "seconds"), [("1:30", 90), ("1:02:03.5", 3723.5), ("2 minutes", 120)])
def test_a_duration_may_be_given_as_on_a_clock(text, seconds):
    assert load_settings("mixer", [f"input.window={text}"]).input.window == seconds
