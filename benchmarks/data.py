"""Preprocessing, loading, scoring and start-up: python -m benchmarks.data [--scale]"""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from avdialog import load_settings
from avdialog.config.settings import AVSD_STREAMS
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.models.build import ModelSpec
from benchmarks.splits import open_split
from benchmarks.workload import dialogs, hardware, peak_megabytes, real_file, spread, with_range, write_workload

AVSD_TRAINING_DIALOGS = 7659


def timed(work: Callable[[], object], repeats: int = 5) -> list[float]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def show(what: str, values: list[float], style: str = ".2f") -> None:
    print(f"{what}: {with_range(spread(values), style)}", flush=True)


def store_and_load(folder: Path) -> None:
    overrides, work = write_workload(folder, 100)
    print(work)
    settings = load_settings("mixer_base", overrides)
    spec = ModelSpec(settings)

    def preprocess() -> None:
        shutil.rmtree(settings.processed, ignore_errors=True)
        Source(settings, "train").store()

    show("preprocessing 100 dialogs, s", timed(preprocess))
    print(f"their store, MB: {sum(path.stat().st_size for path in settings.processed.rglob('*')) / 1e6:.1f}")
    steps = StepSampler([open_split(Source(settings, "train"), spec.layout)], settings)
    seconds = timed(lambda: sum(len(steps[step]) for step in range(20)))
    show("loading and collating, examples/s", [20 * steps.effective_batch / each for each in seconds], ".0f")


def commands() -> None:
    def command(*arguments: object) -> list[float]:
        line = [sys.executable, "-m", "avdialog", *map(str, arguments)]
        return timed(lambda: subprocess.run(line, check=True, capture_output=True))

    show("avdialog --help, s", command("--help"))
    references, answers = real_file("test_set4DSTC7-AVSD_multiref.json"), real_file("lbl_test_set4DSTC7-AVSD.json")
    if references and answers:
        show("scoring DSTC7 without METEOR, s", command("score", answers, "--references", references, "--no-meteor"))


def _preprocess_alone(overrides: list[str]) -> tuple[float, float, float]:
    settings = load_settings("mixer_base", overrides)
    at_start = peak_megabytes()
    (seconds,) = timed(lambda: Source(settings, "train").store(), repeats=1)
    return seconds, at_start, peak_megabytes()


def scale(folder: Path) -> None:
    """Four narrow streams, which all read one folder of files."""
    (folder / "narrow").mkdir()
    overrides = [f"dataset.train={folder}/many.json", f"processed={folder}/many"]
    overrides += [
        f"streams.{name}.{change}" for name in AVSD_STREAMS for change in ("width=8", f"path={folder}/narrow")
    ]
    for times in (1, 10):
        chosen, _ = dialogs(times * AVSD_TRAINING_DIALOGS)
        (folder / "many.json").write_text(json.dumps({"dialogs": chosen}))
        for dialog in chosen:
            np.save(folder / f"narrow/{dialog['image_id']}.npy", np.ones((100, 8), np.float32))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
            seconds, at_start, peak = alone.submit(_preprocess_alone, overrides).result()
        print(f"{times} × AVSD, {len(chosen):,} dialogs: {seconds:.1f} s, peak {peak:.0f} MB", end=" ")
        print(f"({at_start:.0f} MB after start-up)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="preprocess 1 and 10 times AVSD's training set instead")
    args = parser.parse_args()
    print(f"{hardware()}\nMedians of 5 (least to most)" if not args.scale else hardware())
    with tempfile.TemporaryDirectory() as name:
        (scale if args.scale else store_and_load)(Path(name))
    if not args.scale:
        commands()


if __name__ == "__main__":
    main()
