"""Training and answering, against tuned stock `transformers`: python -m benchmarks.speed [--json] [key=value …]"""

import argparse
import json
import multiprocessing
import os
import pkgutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from avdialog import change_settings, load_settings
from avdialog.config.settings import Settings
from avdialog.data.sampler import effective_batch
from avdialog.report.render import Table, render
from benchmarks.workload import hardware, random_backbone, spread, with_range, write_workload

ROUNDS = 3

_contestant: Any = None


def _start(kind: str, *arguments: Any) -> None:
    global _contestant
    _contestant = pkgutil.resolve_name(kind)(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_contestant, method)(*arguments)


class Side(ProcessPoolExecutor):
    """A contestant in a process of its own, so that its memory is its own."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (kind, *arguments))

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self.submit(_call, method, *arguments).result()


def measure(settings: Settings, precision: str, profile: Path | None) -> dict[str, Any]:
    """After an untimed round, the two sides take turns on the same steps and questions."""
    at_once = settings.decode.fixed_batch_size
    settings = change_settings(settings, [f"decode.batch_size={at_once}"])  # the same on both sides
    steps, questions = (1, at_once) if settings.cpu else (10, 4 * at_once)
    examples = steps * effective_batch(settings.train, 1)
    rates: dict[str, list[float]] = defaultdict(list)
    with Side("benchmarks.contestants.Ours", settings) as ours:
        ours("train", 0, steps * ROUNDS if settings.train.compile else steps)  # every shape is compiled before timing
        batch_size = ours("batch_size")
        with Side(
            "benchmarks.contestants.Tuned", change_settings(settings, [f"train.batch_size={batch_size}"])
        ) as tuned:
            tuned("train", 0, steps)
            sides = {"tuned": tuned, "ours": ours}
            for number in range(ROUNDS):
                print(f"Training, round {number + 1} of {ROUNDS}", file=sys.stderr)
                for name, side in sides.items():
                    rates[f"train_{name}"].append(examples / side("timed", "train", number * steps, steps))
            memory = {name: side("peak_megabytes") for name, side in sides.items()}
            for side in sides.values():
                side("answer", ROUNDS, 2)
            for number in range(ROUNDS):
                print(f"Answering, round {number + 1} of {ROUNDS}", file=sys.stderr)
                for name, side in sides.items():
                    rates[f"answer_{name}"].append(questions / side("timed", "answer", number, questions))
        if profile:
            ours("profile", profile)

    ratios = {
        f"{job}_vs_tuned": spread([a / b for a, b in zip(rates[f"{job}_ours"], rates[f"{job}_tuned"], strict=True)])
        for job in ("train", "answer")
    }
    return {
        "precision": precision,
        "batch_sizes": {"step": examples // steps, "train": batch_size, "answer": at_once},
        "examples_per_second": {name: spread(values) for name, values in rates.items()},
        "ratios": {name: ratio["median"] for name, ratio in ratios.items()}
        | {"memory": memory["ours"] / memory["tuned"]},
        "ratio_spread": ratios,
        "peak_training_megabytes": memory,
    }


def describe(results: dict[str, Any]) -> str:
    rates, memory, sizes = results["examples_per_second"], results["peak_training_megabytes"], results["batch_sizes"]
    rows = [
        [
            f"{job}, examples/s",
            *map(with_range, (rates[f"{job}_tuned"], rates[f"{job}_ours"], results["ratio_spread"][f"{job}_vs_tuned"])),
        ]
        for job in ("train", "answer")
    ]
    rows.append(
        [
            "peak training memory, MB",
            f"{memory['tuned']:.0f}",
            f"{memory['ours']:.0f}",
            f"{results['ratios']['memory']:.2f}",
        ]
    )
    method = (
        f"{results['precision']}; steps of {sizes['step']} in batches of {sizes['train']}; answers in batches of "
        f"{sizes['answer']}; medians of {ROUNDS} rounds (least to most)"
    )
    return (
        f"{results['hardware']}\n{results['work']}\n{method}\n\n{render(Table(['', 'tuned', 'ours', 'ratio'], rows))}"
    )


def benchmark(
    device: str, random: str | None, overrides: Sequence[str] = (), profile: Path | None = None
) -> dict[str, Any]:
    import torch

    from avdialog.runtime.execution import choose_precision

    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as name:
        files, work = write_workload(Path(name), 20 if random == "tiny" else 100, made_up=bool(random))
        files += random_backbone(Path(name), random) if random else []
        if device == "cpu":  # a step of 96 takes too long, and the stock model cannot have our CPU speed-ups
            files += ["cpu=true", "train.effective_batch=48", "cpu_speedups=false"]
        settings = load_settings("mixer" if random == "large" else "mixer_base", [*files, *overrides])
        results = measure(settings, choose_precision(settings.train.precision, torch.device(device)), profile)
    weights = f"random weights of BART's {random} size" if random else "pretrained bart-base"
    return {"hardware": hardware(device), "work": f"{weights}, {work}", **results}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--random", choices=["tiny", "base", "large"], help="random weights and made-up dialogs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="write a trace of two of our steps, for Perfetto")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args(arguments)
    results = benchmark(args.device, args.random, args.overrides, args.profile)
    print(json.dumps(results, indent=1) if args.json else describe(results))


if __name__ == "__main__":
    main()
