import errno
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from avdialog import Run, UserError
from avdialog.data.sampler import StepSampler
from avdialog.files.atomic import locked
from avdialog.runs import weights
from avdialog.runs.run_records import read_checkpoint_record
from avdialog.runs.weights import read_tensors
from avdialog.runtime import devices
from avdialog.training.step import Trainer
from tests.helpers import (
    DROPOUT,
    QUICK,
    at_step,
    last,
    logged,
    read,
    same_weights,
    selected_by,
    spec_of,
    split_of,
    write,
)

pytestmark = pytest.mark.usefixtures("workspace")

SHORT = [*QUICK, *DROPOUT, "caption_drop_rate=0.3", "batch_size=3", "train.max_steps=14", "train.save_every=3"]
SHORT += ["train.deterministic=true"] * torch.cuda.is_available()


def test_a_run_learns_and_describes_itself(trained):
    records, run = logged("small"), Run(trained)
    validated = {record["step"]: record["val/gen_loss"] for record in records if "val/gen_loss" in record}
    assert list(validated) == [12, 24] and validated[24] < validated[12] < records[0]["gen_loss"]
    assert run.checkpoints == ["best", "epoch-1", "epoch-2", "last"]
    assert read_checkpoint_record(run.path("best")).progress.step == 24
    assert set(run.record.versions) == {"avdialog", "torch", "transformers"} and len(run.training_answers()) == 96


def test_the_default_tag_follows_the_overrides(cli):
    common = *QUICK, "train.max_steps=1"
    first, reordered, other = (
        cli("train", *common, "seed=1"),
        cli("train", "random_seed=1", *common),
        cli("train", *common, "seed=2"),
    )
    assert first.out == reordered.out != other.out and first.out.startswith("models/mixer-")


def test_a_finished_run_is_never_overwritten(trained, cli):
    same = "train", "--tag", "small", *QUICK, "train.max_steps=24", "train.keep_epochs=2"
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    assert "is finished" in cli(*same).err
    assert "seed was 54" in cli.refuses(*same, "seed=1")
    assert before == {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    (trained / "last.safetensors").unlink()
    assert "is finished" in cli.refuses(*same)
    Path("models/mine").mkdir()
    Path("models/mine/notes.txt").touch()
    assert "not empty" in cli.refuses("train", "--tag", "mine")


def test_two_commands_cannot_train_one_run(cli):
    with locked(Path("models/a"), wait=False):
        assert "Another command" in cli.refuses("train", "--tag", "a")


@pytest.mark.parametrize(
    ("number", "precision"), [(signal.SIGTERM, "float32"), (signal.SIGINT, "float16"), (signal.SIGINT, "float64")]
)
@pytest.mark.slow
def test_a_signal_saves_and_resuming_is_bit_identical(cli, monkeypatch, number, precision):
    from avdialog.cli.main import run

    settings = [*SHORT, f"train.precision={precision}", "train.max_steps=7"]
    cli("train", "--tag", "unbroken", *settings)
    at_step(monkeypatch, 4, lambda _: os.kill(os.getpid(), number))
    assert run(["train", "--tag", "broken", *settings]) == 128 + number
    assert "after step 4" in cli("train", "--tag", "broken", *settings, "train.workers=1").err
    assert same_weights(last("broken"), last("unbroken")) and logged("broken") == logged("unbroken")


KILLED_WHILE_SAVING = """
import os, sys
from avdialog.cli.main import run
from avdialog.runs import weights
save, saves = weights.save_file, []
def dying(tensors, path, metadata):
    save(tensors, path, metadata)
    saves.append(path)
    if len(saves) == 6:  # `last` at the epoch's end, just after `best`
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)
weights.save_file = dying
run(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_loses_nothing(cli):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, "train", "--tag", "broken", *SHORT], env=os.environ | threads
    )
    assert killed.returncode == -9 and list(Path("models/broken").glob(".last*.partial"))
    assert "after step 12" in cli("train", "--tag", "broken", *SHORT).err
    cli("train", "--tag", "unbroken", *SHORT)
    assert same_weights(last("broken"), last("unbroken")) and logged("broken") == logged("unbroken")
    assert not list(Path("models/broken").glob(".*"))


def test_a_run_does_not_resume_on_other_data(cli, monkeypatch):
    at_step(monkeypatch, 4, lambda trainer: trainer.model.projections[0].bias.data.fill_(torch.nan))
    cli.refuses("train", "--tag", "a", *SHORT)
    np.save("data/features/sam/TR0000.npy", np.load("data/features/sam/TR0000.npy") + 1)
    assert "other training data" in cli.refuses("train", "--tag", "a", *SHORT)


def test_a_full_disk_keeps_the_last_checkpoint(cli, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(monkeypatch, 5, lambda _: monkeypatch.setattr(weights, "save_file", fill))
    assert "No space left" in cli.refuses("train", "--tag", "a", *SHORT)
    assert read_checkpoint_record(Path("models/a/last.safetensors")).progress.step == 3


def test_a_loss_that_is_not_finite_stops_the_run(cli, monkeypatch):
    at_step(monkeypatch, 6, lambda trainer: trainer.model.projections[0].bias.data.fill_(torch.nan))
    assert "nan at step 6" in cli.refuses("train", "--tag", "a", *SHORT, "train.workers=1")
    assert not multiprocessing.active_children() and logged("a")[-1]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in last("a").values())


def gradients(*overrides):
    spec = spec_of("train.precision=float64", "effective_batch=8", *overrides)
    sampler = StepSampler([split_of(spec, "train")], spec.settings)
    trainer = Trainer(spec.build(), spec.settings, sampler, devices.start_accelerator(cpu=False))
    trainer.compute_gradients(sampler[0], 0)
    return {name: weight.grad for name, weight in trainer.model.named_parameters()}


def test_slicing_and_activation_checkpointing_leave_the_gradients_alone():
    assert_close(gradients("batch_size=3"), gradients("batch_size=8"), atol=1e-10, rtol=0)
    assert_close(gradients(*DROPOUT, "train.checkpoint_activations=true"), gradients(*DROPOUT), atol=1e-10, rtol=0)


def test_the_best_checkpoint_can_be_chosen_by_a_score(cli):
    three_epochs = "overfit_size=8", "num_epochs=3", "train.keep_epochs=2"
    cli("train", "--tag", "a", *QUICK, *three_epochs, *selected_by([1, 3, 2]))
    run = Run("models/a")
    assert run.checkpoints == ["best", "epoch-2", "epoch-3", "last"] and "val/ROUGE_L" in logged("a")[0]
    best = run.load("best").state_dict()
    assert same_weights(best, run.load("epoch-2").state_dict())
    assert not same_weights(best, run.load("epoch-3").state_dict())


def test_averaging(trained, cli):
    cli("average", "--run", trained)
    first, second, mean = (read_tensors(trained / f"{name}.safetensors") for name in ("epoch-1", "epoch-2", "average"))
    assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})
    assert "models/small/dstc7-average" in cli("evaluate", "--checkpoint", "average", "--no-meteor").err


def test_init_from_lists_the_new_weights_and_keeps_the_rest(trained, cli):
    fifth = ["streams.sam=null", "streams.depth={width=16, path=data/features/sam}"]
    frozen = ["optim.lr=0", "optim.backbone_lr=0", "train.max_steps=1"]
    message = cli("train", "--tag", "b", *QUICK, *fifth, *frozen, "train.init_from=models/small").err
    listed = message.partition("New weights: ")[2].splitlines()[0]
    assert "projections.3.weight" in listed and "projections.2" not in listed and "layers" not in listed
    ours, theirs = last("b"), read_tensors(trained / "best.safetensors")
    assert torch.equal(ours["projections.2.weight"], theirs["projections.3.weight"])
    assert torch.equal(ours["backbone.model.shared.weight"][:-1], theirs["backbone.model.shared.weight"])


def test_wandb_logs_offline_in_the_run_and_never_asks_for_a_login(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    message = cli("train", "--tag", "a", "--wandb_mode", "online", "--wandb_project", "p", "train.max_steps=2").err
    assert "logs offline" in message and list(Path("models/a/wandb").glob("offline-run-*/*.wandb"))


def test_a_failure_of_wandb_does_not_stop_training(cli, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert "wandb failed" in cli("train", "--tag", "a", "train.max_steps=2").err
    assert len(logged("a")) == 2


def test_a_gpu_that_torch_cannot_use_gets_a_loud_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: made up'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert not devices.use_gpu(cpu=False) and "HAS A GPU" in caplog.text


@pytest.mark.slow
def test_with_no_network_an_uncached_model_is_one_clear_message(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = {"HF_HOME": str(tmp_path / "empty"), "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        result = subprocess.run(
            [sys.executable, "train.py", "--model", "mixer_text"],
            capture_output=True,
            text=True,
            env=environment,
            timeout=120,
        )
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
    assert "facebook/bart-base" in result.stderr and "--download" in result.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("backbone.name=./nowhere", "does not exist"),
        ("backbone.config.droput=0", "Did you mean dropout"),
        ("input.max_length=999", "reads 256 positions"),
        ("streams.sam.width=17", "width 16; the stream sam has 17"),
        ("mixer.gnn=gnc", "expected appnp, gcn"),
        ("mixer.kind=nowhere.Mixer", "cannot be imported"),
        ("loss_weights.elbo_locl=1", "Did you mean elbo_local"),
    ],
)
def test_mistakes_stop_the_command_before_any_training(cli, override, message):
    assert message in cli.refuses("train", "--tag", "a", override)
    assert not Path("models/a").exists()


def test_damaged_and_newer_runs_are_refused_by_name(trained):
    (trained / "best.safetensors").write_bytes((trained / "best.safetensors").read_bytes()[:-10])
    with pytest.raises(UserError, match=r"best\.safetensors is damaged"):
        Run(trained).load()
    write(trained / "run.json", read(trained / "run.json") | {"version": 99})
    with pytest.raises(UserError, match="run format 99, from a newer"):
        Run(trained)
