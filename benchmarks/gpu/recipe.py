"""The published recipe through `train.py` and `evaluate.py` themselves, watched from outside."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from avdialog import Run
from avdialog.runs.run import read_metrics
from benchmarks.contestants import ANSWER_TOKENS
from benchmarks.gpu.rows import Row, Setup
from benchmarks.workload import random_backbone, spread, with_range, write_workload

ROOT = Path(__file__).parents[2]
RUN = Path("models/recipe")
ANSWERS = Path("answers")
AIM = "500, and better 930, on an H100"
TURNS = 10  # of a dialog
LOOK_SECONDS = 0.1


class Work(NamedTuple):
    """How much is run."""

    backbone: str
    videos: int  # half for training, and half for the test
    examples: int  # in a step
    steps: int
    warm_up: int  # the first steps, which are not timed
    log_every: int
    questions: int


FULL = Work("large", videos=100, examples=96, steps=120, warm_up=20, log_every=10, questions=3000)
TINY = Work("tiny", videos=2, examples=4, steps=3, warm_up=1, log_every=1, questions=20)


def recipe(setup: Setup) -> Iterator[Row]:
    work = TINY if setup.is_tiny else FULL
    yield _train("the published recipe, train.py", setup, work)
    yield _evaluate(setup, work)


def compiled(setup: Setup) -> Iterator[Row]:
    setup = setup._replace(overrides=["train.compile=true", *setup.overrides])
    yield _train("the published recipe, compiled", setup, TINY if setup.is_tiny else FULL)


def _train(what: str, setup: Setup, work: Work) -> Row:
    """The speed is the one that the run itself logs."""
    settings = [*_write_data(work), f"train.effective_batch={work.examples}", f"train.max_steps={work.steps}"]
    settings += [f"train.log_every={work.log_every}", f"cpu={setup.device == 'cpu'}", *setup.overrides]
    command = ["train.py", "--model", "mixer", "--tag", RUN.name, *settings]
    looks = follow(command, lambda: _lines_in(RUN), setup.device)

    logged = [record for record in read_metrics(RUN) if "speed/examples_per_second" in record]
    timed = [record for record in logged if record["step"] > work.warm_up]
    rates = spread([record["speed/examples_per_second"] for record in timed])
    # The last line waits for a checkpoint, so the time up to it does not count.
    steady = [look for look in looks if work.warm_up <= look.done < work.steps - work.log_every]
    warm = next(look for look in looks if look.done >= work.warm_up)
    run = Run(RUN)
    details = [
        _busy_in_words(steady, setup.device),
        f"steps {work.warm_up + 1} to {timed[-1]['step']}, which begin after {warm.seconds:.0f} s",
        f"batches of {run.progress().batch_size or min(run.settings.train.fixed_batch_size, work.examples)}",
        f"peak {timed[-1]['speed/peak_memory_gb']:.1f} GB",
    ]
    if "speed/share_of_peak_flops" in timed[-1]:
        details.append(f"MFU {statistics.median(record['speed/share_of_peak_flops'] for record in timed):.0%}")
    return Row(f"{what}: examples a second", with_range(rates, ",.0f"), AIM, "; ".join(details))


def _evaluate(setup: Setup, work: Work) -> Row:
    """Every answer has the length of a real one, which random weights would not choose."""
    lengths = f"decode.min_length={ANSWER_TOKENS}", f"decode.max_length={ANSWER_TOKENS + 1}"
    command = ["evaluate.py", "--run", str(RUN), "--out", str(ANSWERS), "--no-meteor", *lengths]
    looks = follow(command, lambda: _lines_in(ANSWERS), setup.device)

    count = json.loads((ANSWERS / "scores.json").read_text())["protocol"]["count"]
    decode = Run(RUN).settings.decode
    details = [
        f"{count:,} answers of {ANSWER_TOKENS} tokens, with {decode.beams} beams in {decode.precision}",
        f"{looks[-1].seconds:.0f} s with start-up, scores and report",
    ]
    answering = _while_growing(looks)
    if answering:
        first, last = answering[0], answering[-1]
        details.append(f"{(last.done - first.done) / (last.seconds - first.seconds):,.0f} a second while it answers")
        details.append(_busy_in_words(answering, setup.device))
    rate = count / looks[-1].seconds
    return Row("the published recipe, evaluate.py: questions a second", f"{rate:,.1f}", "", "; ".join(details))


def _write_data(work: Work) -> list[str]:
    """Give the overrides that read it. Dialogs come many times, so that no epoch ends on the way."""
    overrides, _ = write_workload(Path.cwd(), work.videos, made_up=True)
    dialogs = json.loads(Path("dialogs.json").read_text())["dialogs"]
    half = len(dialogs) // 2
    splits = {"train": (dialogs[:half], work.steps * work.examples + TURNS), "test": (dialogs[half:], work.questions)}
    for split, (its_dialogs, turns) in splits.items():
        repeated = [its_dialogs[number % len(its_dialogs)] for number in range(turns // TURNS)]
        Path(f"{split}.json").write_text(json.dumps({"dialogs": repeated}))
        overrides.append(f"dataset.{split}={split}.json")
    return [*overrides, "dataset.val=null", *random_backbone(Path.cwd(), work.backbone)]


# Watching a command: how far it is, and how busy it keeps the device.


class Look(NamedTuple):
    """One look at a running command."""

    seconds: float  # since its start
    done: int
    busy: float | None  # the share of the last moment in which the device worked


def follow(command: Sequence[str], progress: Callable[[], int], device: str) -> list[Look]:
    """Run one of the repository's scripts, and look at it several times a second, and once when it has ended."""
    script, *arguments = command
    card = f"GPU-{torch.cuda.get_device_properties(0).uuid}" if device == "cuda" else None
    looks = []
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, ROOT / script, *arguments], stdout=sys.stderr) as process:
        while process.poll() is None:
            busy = gpu_busy(card) if card else psutil.cpu_percent() / 100
            looks.append(Look(time.perf_counter() - start, progress(), busy))
            time.sleep(LOOK_SECONDS)
    if process.returncode:
        raise RuntimeError(f"{script} ended with the exit code {process.returncode}")
    return [*looks, Look(time.perf_counter() - start, progress(), None)]


def gpu_busy(card: str) -> float | None:
    """NVML's utilisation: the share of time in which any kernel ran. A part of a partitioned card has none."""
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    try:
        return float(subprocess.run(query, capture_output=True, text=True, timeout=10).stdout) / 100
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _lines_in(folder: Path) -> int:
    """A run logs a line for each step, and an evaluation keeps one for each answer until it ends."""
    with suppress(OSError):  # a file may go while it is looked at
        return sum(path.read_bytes().count(b"\n") for path in folder.glob("**/*.jsonl") if "wandb" not in path.parts)
    return 0


def _while_growing(looks: list[Look]) -> list[Look]:
    """The looks from the first that saw any work done to the first that saw most. None if those are the same."""
    counts = [look.done for look in looks]
    first = next((index for index, count in enumerate(counts) if count), 0)
    last = counts.index(max(counts))
    return looks[first : last + 1] if first < last else []


def _busy_in_words(looks: list[Look], device: str) -> str:
    name = "GPU" if device == "cuda" else "CPU"
    shares = [look.busy for look in looks if look.busy is not None]
    return f"the {name} is busy {statistics.mean(shares):.0%} of the time" if shares else f"no reading of the {name}"
