"""The core needs no extra, and a feature that does need one says how to get it."""

import subprocess
import sys

import pytest

from tests.helpers import QUICK, pretrained_bart

EXTRAS = ["pycocoevalcap", "datasets", "h5py", "nltk", "peft", "av", "gradio", "openai", "pyarrow", "pandas"]
EXTRAS += ["bitsandbytes", "num2words"]
WITHOUT_EXTRAS = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
from avdialog.cli.main import run
chat = ["chat", "--video", "TE0000", "--features", "data/features", "--question", "what ?"]
sys.exit(run(["preprocess"]) or run(["train", "--tag", "a", *sys.argv[1:]]) or run(["evaluate"]) or run(chat))
"""


@pytest.mark.slow
def test_the_core_runs_with_no_extra(workspace):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *QUICK, "train.max_steps=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "CIDEr" in result.stdout and 'pip install "avdialog[meteor]"' in result.stderr


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("av", "video", "extract train.py"),
        ("av", "video", "demo --video"),
        ("gradio", "app", "serve"),
        ("openai", "served", "chat --pretrained m --url http://127.0.0.1:9 --video train.py"),
        ("peft", "lora", "train backbone.lora.rank=2"),
        ("datasets", "datasets", "preprocess --split train dataset.reader=table dataset.train=backbone"),
    ],
)
def test_a_feature_names_its_extra(workspace, cli, monkeypatch, module, extra, command):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'-m pip install "avdialog[{extra}]"' in cli.refuses(*command.split())


def test_nf4_names_its_extra(workspace, cli, monkeypatch):
    settings = [*pretrained_bart(), "backbone.lora.rank=2", "backbone.quantize=nf4"]
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert '-m pip install "avdialog[nf4]"' in cli.refuses("train", *settings)
