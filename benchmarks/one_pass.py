"""Training a decoder-only model on whole dialogs, against turn by turn: python -m benchmarks.one_pass"""

import argparse
import tempfile
import time
from pathlib import Path

from avdialog import load_settings
from avdialog.data.preprocess import Source
from avdialog.evaluation.datasets import open_split
from avdialog.models.build import Blueprint
from avdialog.models.devices import start_accelerator
from avdialog.training.engine import Engine
from avdialog.training.steps import Steps
from benchmarks.data import show
from benchmarks.workload import hardware, write_workload

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dialogs", type=int, default=2, help="in a step (default: 2)")
    dialogs = parser.parse_args().dialogs
    with tempfile.TemporaryDirectory() as name:
        overrides, work = write_workload(Path(name), dialogs)
        steps = {}
        for way, examples in (("false", 10 * dialogs), ("true", dialogs)):  # either way, a step is the same turns
            settings = load_settings(
                "mixer_smollm", [*overrides, f"input.one_pass={way}", f"train.effective_batch={examples}"]
            )
            blueprint = Blueprint(settings)
            steps[way] = Steps([open_split(Source(settings, settings.dataset, "train"), blueprint)], settings)[0]
        engine = Engine(blueprint.build(), settings, start_accelerator(settings.cpu))
        print(f"{hardware(engine.accelerator.device.type)}, {engine.precision}\n{settings.backbone.name}, {work}")
        engine.step(steps["true"], 0, 1000)  # untimed: the optimiser's state
        rates: dict[str, list[float]] = {way: [] for way in steps}
        for step in range(ROUNDS):
            for way, batches in steps.items():
                start = time.perf_counter()
                engine.step(batches, step, 1000)
                rates[way].append(10 * dialogs / (time.perf_counter() - start))
    show("turn by turn, turns/s", rates["false"])
    show("in one pass, turns/s", rates["true"])
    show("ratio", [ours / theirs for ours, theirs in zip(rates["true"], rates["false"], strict=True)])


if __name__ == "__main__":
    main()
