"""Training a decoder-only model on whole dialogs, against turn by turn: python -m benchmarks.one_pass"""

import argparse
import tempfile
import time
from pathlib import Path

from avdialog import load_settings
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.models.build import ModelSpec
from avdialog.runtime.devices import start_accelerator, synchronize
from avdialog.runtime.execution import reusing_freed_memory
from avdialog.training.step import Trainer
from benchmarks.data import show
from benchmarks.splits import open_split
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
            spec = ModelSpec(settings)
            sampler = StepSampler([open_split(Source(settings, "train"), spec.layout)], settings)
            steps[way] = sampler[0]
        trainer = Trainer(spec.build(), settings, sampler, start_accelerator(settings.cpu))
        print(f"{hardware(trainer.device.type)}, {trainer.precision}\n{settings.backbone.name}, {work}")
        rates: dict[str, list[float]] = {way: [] for way in steps}
        with reusing_freed_memory(trainer.cpu_speedups):  # as a run does
            trainer.step(steps["true"], 0)  # untimed: the optimiser's state
            for _ in range(ROUNDS):
                for way, batches in steps.items():
                    start = time.perf_counter()
                    trainer.step(batches, 0)
                    synchronize(trainer.device)
                    rates[way].append(10 * dialogs / (time.perf_counter() - start))
    show("turn by turn, turns/s", rates["false"])
    show("in one pass, turns/s", rates["true"])
    show("ratio", [ours / theirs for ours, theirs in zip(rates["true"], rates["false"], strict=True)])


if __name__ == "__main__":
    main()
