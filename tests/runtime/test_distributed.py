"""Two processes on loopback, against one. All jobs share one launch, as a launch takes longer than they do."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from avdialog.runs.weights import read_tensors
from tests.helpers import QUICK, ROOT, chat_backbone, last, logged, read, same_weights, t5_backbone, write
from tests.runtime import distributed_worker
from tests.training.test_own_ideas import EVERYTHING

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]

EXACT = ["train.precision=float64", "streams.vggish.optional=true", "train.effective_batch=7", "batch_size=2"]
TRAIN = [*QUICK, *EXACT, "train.max_steps=5", "overfit_size=20", "train.select_by=CIDEr", "dataset.max_val_examples=3"]
TRAIN += ["train.samples=0"]
WAYS = ["ddp", "fsdp"]
OBJECTIVES = {
    "grpo": ["train.objective=grpo", "rewards.overlap=ROUGE_L", "grpo.group_size=3", "train.max_steps=3"],
    "dpo": ["train.objective=dpo", "train.max_steps=3", "streams.vggish.projection=ideas.Pooling"],
}
OBJECTIVES["grpo"] += ["streams.i3d_rgb.projection=ideas.Restless"]


def launch(launcher, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = subprocess.run(
        [sys.executable, "-m", *launcher(port), *map(str, arguments)], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def torchrun(port):
    return ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


@pytest.fixture(scope="module")
def launched(corpus, tmp_path_factory):
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("distributed") / "work space")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for path in sorted(Path("data/features/vggish").iterdir())[2:]:
            path.unlink()
        models = {
            "bart": [],
            "t5": [*t5_backbone(), "mixer.kind=none"],
            "llama": [*chat_backbone("llama"), "backbone.lora.rank=2", "train.checkpoint_activations=true"],
        }
        jobs = {}
        for way in WAYS:
            jobs |= {
                f"{way} {name}": ["gradients", [*EXACT, *more, f"train.parallel={way}"]]
                for name, more in models.items()
            }
            train = ["train", *TRAIN, f"train.parallel={way}"]
            jobs[f"{way} train"] = ["command", [*train, "--tag", way]]
            jobs[f"{way} stop"] = ["command", [*train, "--tag", f"{way}-stopped"], 2]
            jobs[f"{way} resume"] = ["command", [*train, "--tag", f"{way}-stopped"]]
        shutil.copy(ROOT / "tests/ideas.py", folder)
        for way in WAYS:
            jobs[f"{way} options"] = [
                "command",
                ["train", *TRAIN, *EVERYTHING, f"train.parallel={way}", "--tag", f"{way}-options"],
            ]
        for name, more in OBJECTIVES.items():
            for way in WAYS:
                train = ["train", *TRAIN, *more, f"train.parallel={way}"]
                jobs[f"{way} {name}"] = ["command", [*train, "--tag", f"{way}-{name}"]]
                jobs[f"{way} {name} stop"] = ["command", [*train, "--tag", f"{way}-{name}-stopped"], 1]
                jobs[f"{way} {name} resume"] = ["command", [*train, "--tag", f"{way}-{name}-stopped"]]
        for name in ("bart", "llama"):
            half = [*EXACT, *models[name], "mixer.kind=none", "train.precision=bfloat16"]
            for way in WAYS:
                jobs[f"{way} half {name}"] = ["gradients", [*half, f"train.parallel={way}"]]
        jobs["half"] = [
            "command",
            ["train", *TRAIN, "train.precision=bfloat16", "train.parallel=fsdp", "--tag", "half"],
        ]
        jobs["lora"] = ["command", ["train", *TRAIN, *models["llama"], "train.parallel=fsdp", "--tag", "lora"]]
        jobs["evaluate"] = ["command", ["evaluate", "--run", "models/ddp", "--out", "two", "--no-meteor"]]
        launch(torchrun, distributed_worker.__file__, write("jobs.json", jobs))
        yield models, [torch.load(f"results{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("name", ["bart", "t5", "llama"])
@pytest.mark.parametrize("way", WAYS)
def test_two_processes_give_the_gradients_of_one(launched, way, name):
    models, results = launched
    first, second = (result[f"{way} {name}"] for result in results)
    assert (first["processes"], first["sharded"]) == (2, way == "fsdp") and first["tokens"] != second["tokens"]
    alone = distributed_worker.gradients([*EXACT, *models[name]])["gradients"]
    assert_close(first["gradients"], alone, atol=1e-9, rtol=0)
    assert same_weights(first["gradients"], second["gradients"])


@pytest.mark.parametrize("way", WAYS)
def test_a_whole_run_equals_one_processs_and_resumes_after_a_signal_to_one(launched, way, cli):
    assert [[result[f"{way} {job}"]["code"] for job in ("train", "stop", "resume")] for result in launched[1]] == [
        [0, 143, 0]
    ] * 2
    assert same_weights(*(read_tensors(Path(f"models/{tag}/last.safetensors")) for tag in (way, f"{way}-stopped")))
    cli("train", "--tag", "alone", *TRAIN)
    for ours, alone in zip(*(logged(tag) for tag in (way, "alone")), strict=True):
        assert ours == pytest.approx(alone, abs=1e-7)


@pytest.mark.parametrize("way", WAYS)
def test_two_processes_agree_with_one_on_a_users_losses_and_every_option(launched, way, cli):
    cli("train", "--tag", "options", *TRAIN, *EVERYTHING)
    assert_close(last(f"{way}-options"), last("options"), atol=1e-6, rtol=0)
    assert logged(f"{way}-options")[-1]["mean_loss"] == pytest.approx(logged("options")[-1]["mean_loss"])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_rewards_and_preferences_train_as_on_one_process_and_resume(launched, name, cli):
    cli("train", "--tag", name, *TRAIN, *OBJECTIVES[name])
    for way in WAYS:
        assert_close(last(f"{way}-{name}"), last(name), atol=1e-6, rtol=0)
        assert same_weights(last(f"{way}-{name}-stopped"), last(f"{way}-{name}"))


@pytest.mark.parametrize("name", ["bart", "llama"])
def test_layers_that_are_gathered_in_half_precision_give_the_gradients_of_whole_ones(launched, name):
    results = launched[1][0]
    sharded, whole = (results[f"{way} half {name}"] for way in ("fsdp", "ddp"))
    assert_close(sharded["gradients"], whole["gradients"], atol=2e-3, rtol=0.05)
    assert sharded["last layer"] == {torch.bfloat16} and results["half"]["code"] == 0


def test_a_sharded_lora_run_answers(launched, cli):
    assert launched[1][0]["lora"]["code"] == 0
    assert "CIDEr" in cli("evaluate", "--run", "models/lora", "--no-meteor").out


def test_evaluation_answers_each_question_once(launched, cli):
    first, second = (result["evaluate"]["answered"] for result in launched[1])
    assert len(first) == len(second) == 7 and len({*first, *second}) == 14
    cli("evaluate", "--run", "models/ddp", "--out", "one", "--no-meteor")
    assert read("one/answers.json") == read("two/answers.json")


def test_accelerate_launches_two_processes(workspace):
    def accelerate(port):
        # On the CPU, accelerate starts several processes only by way of its GPU launcher.
        return [
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes=2",
            "--main_process_ip=127.0.0.1",
            f"--main_process_port={port}",
        ]

    result = launch(accelerate, "train.py", *QUICK, "cpu=true", "train.max_steps=2")
    assert "on 2 × cpu" in result.stderr and len(list(Path("processed/avsd").glob("store-*"))) == 2


def test_torchrun_with_one_process(workspace):
    result = launch(
        lambda port: [part.replace("node=2", "node=1") for part in torchrun(port)],
        "train.py",
        *QUICK,
        "train.max_steps=2",
    )
    assert "on 1 × cpu" in result.stderr
