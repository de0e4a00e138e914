"""Write a tiny workspace in today's formats, for later releases to open: python -m tests.stored.write NAME

Run it for each release that stores something new, with its number as the name. The folders that are here never change.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest

import avdialog
from avdialog.cli.main import run
from avdialog.data.extracted import write_extracted
from avdialog.demo.setup import make_demo_workspace
from avdialog.errors import Interrupted
from tests.helpers import ROOT, at_step, made_up_record, write
from tests.media import tiny_encoder
from tests.mock_server import MockServer, completion
from tests.video_models import tiny_video_model

SHORT = ["train.effective_batch=4", "train.max_steps=4", "decode.max_length=6", "wandb.mode=disabled"]
SETTINGS = [
    *("streams.i3d_rgb=null", "streams.i3d_flow=null", "input.rows=3", "mixer.top_k=2", "mixer.learner_heads=1"),
    "streams.vggish={standardize = true, time_embedding = true}",
    "backbone.config={d_model = 16, encoder_ffn_dim = 8, decoder_ffn_dim = 8, init_std = 1.0}",
    *("backbone.config.max_position_embeddings=96", "input.max_length=96", "decode.length_reward=2", *SHORT),
    *("losses.probe=kept_ideas.Probe", "callbacks.mean=kept_ideas.RunningMean", "metrics.brevity=kept_ideas.brevity"),
]


def write_workspace():
    for path in Path("data/features").glob("vggish*/*.npy"):  # as if `extract` had made this stream
        rows, origin = np.load(path)[:4], {"kind": "sound", "model": "made-up", "seconds": 1.0}
        write_extracted(
            path.with_suffix(".npz"), rows, made_up_record(origin, f"0-{path.stem}", 4.0, [0.5, 1.5, 2.5, 3.5])
        )
        path.unlink()
    shutil.copy(ROOT / "tests/ideas.py", "kept_ideas.py")
    settings = avdialog.load_settings("mixer", SETTINGS)
    avdialog.evaluate(avdialog.train(settings, "finished"), split="val", meteor=False)
    assert run(["sheets", "models/finished", "--out", "to-rate", "--questions", "2", "--raters", "1"]) == 0

    train_until_stopped(settings, "stopped")
    Path("settings.json").write_text(json.dumps(SETTINGS))


def write_preference_runs():
    """Runs with a connector and a span head. The stopped one's checkpoint also holds DPO's reference."""
    rows = [
        {"video": video, "question": f"what is {place} ?", "answer": "red", "rejected": "blue", "span": span}
        for video in ("TR0000", "TR0001")
        for place, span in (("first", [0, 1]), ("last", [2, 4]))
    ]
    write("pairs.json", rows)
    table = "dataset={reader = table, train = pairs.json, val = null, columns {rejected = rejected, span = span}}"
    overrides = [*SETTINGS, table, "train={objective = dpo, spans = true}", "streams.sam.projection=mlp"]
    settings = avdialog.load_settings("mixer", overrides)
    avdialog.train(settings, "preferred")
    train_until_stopped(settings, "preferred-stopped")
    write("preferences.json", overrides)


def write_module_run():
    """A run with a module of the user's, and its export, which carries that code."""
    shutil.copy(ROOT / "tests/models/modules.py", "kept_modules.py")
    plain = [setting for setting in SETTINGS if "kept_ideas" not in setting]
    trained = avdialog.train(avdialog.load_settings("mixer", [*plain, "modules.m=kept_modules.Causal"]), "module")
    avdialog.evaluate(trained, split="val", meteor=False)
    avdialog.export(trained, "with-code")
    Path("kept_modules.py").unlink()  # the run and its export have their copies


def train_until_stopped(settings, tag):
    with pytest.MonkeyPatch.context() as patch, suppress(Interrupted):
        at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        avdialog.train(settings, tag)


def write_video_workspace():
    """A video-language model with sound and LoRA, its features, and its export."""
    tiny_encoder("whisper")
    ears = "extract.sound.model=whisper", "streams.sound.width=16", "backbone.lora.rank=2", "train.precision=float32"
    settings = "--model", "smolvlm", *tiny_video_model("smolvlm", frames=2), *ears, *SHORT
    for command in (
        ["extract", "data/videos", *settings],
        ["train", "--tag", "finished", *settings],
        ["evaluate", "--split", "val", "--no-meteor"],
        ["export", "--run", "models/finished", "--out", "exported"],
    ):
        assert run(command) == 0


def write_served_baseline():
    """A served model's evaluation, with a served judge's verdicts."""
    with MockServer() as model, MockServer() as judge:
        model.usual = completion("It is red.")
        judge.usual = completion('{"correct": "yes", "score": 4}')
        served = "--pretrained", "made-up", "--url", model.url, "--videos", "data/videos"
        judging = ["--judge", "made-up", "--judge-url", judge.url]
        assert run(["evaluate", *served, *judging, "--split", "val", "--no-meteor"]) == 0
    write("judging.json", judging)


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1]).resolve()
    scripts = "train.py", "evaluate.py", "preprocess.py", "dataset.py", "__pycache__"
    unneeded = ".*", *scripts, "*.md", "*.html", "*_testset", "test_set*", "duration*.csv"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_demo_workspace(Path(), train=2, val=1, test=1)
        write_workspace()
        write_preference_runs()
        for checkpoint in Path("models").glob("*/best.safetensors"):
            checkpoint.unlink()
        write_module_run()
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(*unneeded, "i3d_*"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_demo_workspace(Path(), video=True, train=2, val=1, test=1)
        write_video_workspace()
        write_served_baseline()
        for name in ("backbone", "config", "whisper", "data/videos", "processed/avsd"):
            shutil.rmtree(name)
        ignored = shutil.ignore_patterns(*unneeded, "*.mp4", "last.safetensors")
        shutil.copytree(folder, target / "video", ignore=ignored)
