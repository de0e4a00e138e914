"""Training and answering, against stock `transformers`: python -m benchmarks.speed [--json]"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from avdialog import load_settings
from avdialog.config.settings import Settings
from avdialog.scoring.tables import Table, render
from benchmarks.workload import hardware, random_backbone, spread, write_workload

STEP_EXAMPLES = 48
QUESTIONS = 24
ROUNDS = 3
LAST_ROUND_ENDS_BY = 480  # seconds; a slow machine runs fewer rounds

_contestant: Any = None


def _start(kind: str, settings: Settings) -> None:
    global _contestant
    from benchmarks import contestants

    _contestant = getattr(contestants, kind)(settings)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_contestant, method)(*arguments)


class Side(ProcessPoolExecutor):
    """A contestant in a process of its own, so that its memory is its own."""

    def __init__(self, kind: str, settings: Settings) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (kind, settings))

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self.submit(_call, method, *arguments).result()


def measure(settings: Settings, started: float) -> dict[str, Any]:
    from avdialog.models.devices import fastest_precision

    precisions = ["float32"] + ["bfloat16"] * (fastest_precision(not settings.cpu) == "bfloat16")
    rates: dict[str, list[float]] = defaultdict(list)
    shares: dict[str, list[float]] = defaultdict(list)
    memory = {}
    with Side("Baseline", settings) as baseline, Side("Ours", settings) as ours:
        for side in (baseline, ours):  # untimed: the optimiser's state, and first use of every kernel
            side("train", ROUNDS, 8)
            side("answer", ROUNDS, 1)
        round_seconds = 0.0
        for step in range(ROUNDS):
            began = time.monotonic()
            if step and began - started + round_seconds > LAST_ROUND_ENDS_BY:
                break
            print(f"Round {step + 1} of {ROUNDS}", file=sys.stderr)
            rates["train_baseline"].append(STEP_EXAMPLES / baseline("timed", "train", step, STEP_EXAMPLES))
            memory["baseline"] = baseline("peak_megabytes")
            for precision in precisions:
                seconds = ours("timed", "train", step, STEP_EXAMPLES, precision)
                rates[f"train_{precision}"].append(STEP_EXAMPLES / seconds)
                if precision == "float32":
                    shares["matmul_rate"].append(ours("last_flops") / seconds / ours("matmul_rate"))
                shares[f"mixer_{precision}"].append(ours("mixer_seconds", step, STEP_EXAMPLES, precision) / seconds)
            memory["ours"] = ours("peak_megabytes")
            rates["answer_baseline"].append(QUESTIONS / baseline("timed", "answer", step, QUESTIONS))
            for precision in precisions:
                rates[f"answer_{precision}"].append(QUESTIONS / ours("timed", "answer", step, QUESTIONS, precision))
            round_seconds = time.monotonic() - began

    train = settings.train.model_copy(update={"checkpoint_activations": True})
    with Side("Ours", settings.model_copy(update={"train": train})) as checkpointed:
        checkpointed("train", ROUNDS, 8)
        checkpointed("train", 0, STEP_EXAMPLES)
        memory["checkpointed"] = checkpointed("peak_megabytes")

    ratios = {
        name: spread([a / b for a, b in zip(values, rates[f"{name.partition('_')[0]}_baseline"], strict=True)])
        for name, values in rates.items()
        if not name.endswith("baseline")
    }
    return {
        "rounds": len(rates["train_baseline"]),
        "examples_per_second": {name: spread(values) for name, values in rates.items()},
        "ratios": {name: ratio["median"] for name, ratio in ratios.items()}
        | {
            "memory": memory["ours"] / memory["baseline"],
            "memory_checkpointed": memory["checkpointed"] / memory["baseline"],
        },
        "ratio_spread": ratios,
        "shares": {name: spread(values) for name, values in shares.items()},
        "peak_megabytes": memory,
    }


def describe(results: dict[str, Any]) -> str:
    def cell(figures: dict[str, float] | None, style: str = ".2f") -> str:
        return (
            ""
            if figures is None
            else f"{figures['median']:{style}} ({figures['least']:{style}} to {figures['most']:{style}})"
        )

    rates = [
        [name, cell(rate), cell(results["ratio_spread"].get(name))]
        for name, rate in results["examples_per_second"].items()
    ]
    memory = results["peak_megabytes"]
    tables = [
        Table(["", "examples/s", "× baseline"], rates),
        Table(["", "share"], [[name, cell(share, ".1%")] for name, share in results["shares"].items()]),
        Table(
            ["", "peak MB", "× baseline"],
            [[n, f"{mb:.0f}", f"{mb / memory['baseline']:.2f}"] for n, mb in memory.items()],
        ),
    ]
    method = f"Medians of {results['rounds']} rounds (least to most), in {results['seconds']:.0f} s"
    return "\n\n".join([f"{results['hardware']}\n{results['work']}\n{method}", *map(render, tables)])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--random", choices=["tiny", "base", "large"], help="random weights and made-up dialogs: no network"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(arguments)
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        overrides, work = write_workload(Path(name), 20 if args.random == "tiny" else 100, made_up=bool(args.random))
        overrides += random_backbone(Path(name), args.random) if args.random else []
        overrides += ["cpu=true", "train.batch_size=8"] if args.device == "cpu" else []
        settings = load_settings(
            "mixer" if args.random == "large" else "mixer_base", [*overrides, "train.precision=float32"]
        )
        results = measure(settings, started)
    weights = f"random weights of BART's {args.random} size" if args.random else "pretrained bart-base"
    results = {
        "hardware": hardware(args.device),
        "work": f"{weights}, {work}",
        "seconds": time.monotonic() - started,
        **results,
    }
    print(json.dumps(results, indent=1) if args.json else describe(results))


if __name__ == "__main__":
    main()
