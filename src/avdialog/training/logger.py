"""Logging each step's metrics: to the progress bar, to `metrics.jsonl`, and to wandb."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from avdialog.config.settings import WandbSettings
from avdialog.errors import first_line
from avdialog.files.atomic import append_lines, write_lines
from avdialog.progress import progress_bar
from avdialog.runs.run import Run, read_metrics
from avdialog.runtime.devices import peak_flops, peak_memory
from avdialog.runtime.execution import HALF_TYPES
from avdialog.training.callbacks import Callback
from avdialog.training.counting import flops_per_example
from avdialog.training.state import NotFiniteError, TrainingState, read_back
from avdialog.training.step import Metrics

log = logging.getLogger(__name__)

# What the progress bar shows beside the time left.
SHOWN = {
    "loss": "loss {:.3f}",
    "grpo/reward": "reward {:.3g}",
    "grpo/divergence": "KL {:.2g}",
    "grpo/length": "length {:.1f}",
    "grpo/groups_without_signal": "{:.0%} of groups without signal",
    "dpo/accuracy": "{:.0%} of pairs right",
    "grad_norm": "grad_norm {:.2g}",
    "lr": "lr {:.1e}",
    "backbone_lr": "backbone_lr {:.1e}",
    "speed/examples_per_second": "{:.3g} examples/s",
    "speed/peak_memory_gb": "peak {:.1f} GB",
    "speed/share_of_peak_flops": "{:.0%} of peak FLOPS",
}


class Logger(Callback):
    """Metrics stay on the device for `train.log_every` steps, and are then read and written together."""

    def on_start(self, state: TrainingState) -> None:
        trainer = state.trainer
        self.path = state.run.folder / "metrics.jsonl"
        self.pending: list[tuple[int, Metrics]] = []
        self.speed: dict[str, float] = {}
        self.samples: list[dict[str, str]] = []  # of the last validation
        self.peak_rate = _examples_per_second_at_peak(state)
        self.wandb = WandbLog(self.path)
        if state.is_main_process:
            self._drop_repeated_steps(state)
            self.wandb.start(state.run, trainer.settings.wandb)
        is_announced = log.isEnabledFor(logging.INFO)  # in a notebook, the bar may be all that is shown
        title = "Training" if is_announced else f"Training {state.run.folder.name}"
        self.bar = progress_bar(title, "step", keep=True, initial=state.step, total=len(trainer.sampler))
        self._restart_clock(state)

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        self.bar.update()
        self.pending.append((state.step, metrics))
        if not (state.saves_now or state.step % state.trainer.settings.train.log_every == 0):
            return
        records = self._read_pending(state)
        self.speed = self._speed(state)
        latest = records[-1]
        latest |= self.speed
        shown = [form.format(latest[name]) for name, form in SHOWN.items() if name in latest]
        self.bar.set_postfix_str(", ".join(shown), refresh=False)
        if state.progress.unvalidated:
            records.pop()  # it waits for its validation
        self._write(state, records)

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        metrics = read_back(state.step, metrics)
        self._write(state, [{"step": state.step, **metrics, **self.speed}])
        shown = [
            f"{name.removeprefix('val/')} {value:.4g}" for name, value in metrics.items() if name.startswith("val/")
        ]
        samples = metrics.get("samples", [])
        with self.bar.external_write_mode(sys.stderr):  # or a user's own handler would write on the bar's line
            if shown:
                log.info("Validation after step %d: %s", state.step, ", ".join(shown))
            for sample in samples:
                if sample not in self.samples:
                    log.info("  %r -> %r (reference: %r)", *sample.values())
        self.samples = samples
        self._restart_clock(state)

    def on_end(self, state: TrainingState) -> None:
        self.bar.close()
        self.wandb.finish()

    def _drop_repeated_steps(self, state: TrainingState) -> None:
        """Keep only the lines up to the checkpoint. The later steps are about to be taken again."""
        last_kept = state.step - 1 if state.progress.unvalidated else state.step
        kept = [record for record in read_metrics(state.run.folder) if record["step"] <= last_kept]
        write_lines(self.path, kept)

    def _read_pending(self, state: TrainingState) -> list[Metrics]:
        records: list[Metrics] = []
        for step, metrics in self.pending:
            try:
                records.append({"step": step, **read_back(step, metrics)})
            except NotFiniteError:
                self._write(state, records)  # the steps that led to it
                raise
        self.pending = []
        return records

    def _restart_clock(self, state: TrainingState) -> None:
        self.clock_time = time.perf_counter()
        self.clock_step = state.step

    def _speed(self, state: TrainingState) -> dict[str, float]:
        """The speed since the last call, and the peak memory."""
        sampler = state.trainer.sampler
        steps_per_second = (state.step - self.clock_step) / (time.perf_counter() - self.clock_time)
        self._restart_clock(state)
        rate = steps_per_second * sampler.effective_batch
        speed = {
            "speed/examples_per_second": rate,
            "speed/peak_memory_gb": peak_memory(state.trainer.device) / 1e9,
            "speed/seconds_left": (len(sampler) - state.step) / steps_per_second,
        }
        if self.peak_rate:
            speed["speed/share_of_peak_flops"] = rate / self.peak_rate  # model FLOPs utilisation, or MFU
        return speed

    def _write(self, state: TrainingState, records: list[Metrics]) -> None:
        if state.is_main_process:
            append_lines(self.path, records)
        for record in records:
            self.wandb.log(record)


def _examples_per_second_at_peak(state: TrainingState) -> float | None:
    """The speed if the devices did nothing but arithmetic. It is known for some GPUs, in half precision."""
    trainer = state.trainer
    flops = peak_flops(trainer.device) if trainer.precision in HALF_TYPES else None
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in trainer.model.modules())  # slow to count
    if not flops or trainer.objective.makes_examples or is_recurrent:
        return None
    try:
        per_example = flops_per_example(state.run.model_spec(trainer.settings), trainer.sampler)
    except Exception as error:  # a plugin may need real values, for its shapes or its own checks
        log.info("MFU is not shown, as the model's arithmetic cannot be counted: %s", first_line(error))
        return None
    return flops * trainer.accelerator.num_processes / per_example


# Logging to Weights & Biases, for as long as that works.


class WandbLog:
    """A wandb run. It does nothing until it is started, or after a failure."""

    def __init__(self, metrics_file: Path) -> None:
        self.metrics_file = metrics_file
        self.run: Any = None

    def start(self, run: Run, settings: WandbSettings) -> None:
        if settings.mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        with self._tolerating_failure():
            import wandb

            mode = settings.mode
            # At a terminal, `init` would ask for a key that it lacks, and wait for ever.
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                log.warning(
                    "wandb has no key (set WANDB_API_KEY, or run `wandb login`) or is itself set not to connect, "
                    "so it logs offline."
                )
                mode = "offline"
            self.run = _init(run, settings.project, mode)

    def log(self, record: dict[str, Any]) -> None:
        if not self.run:
            return
        with self._tolerating_failure():
            import wandb

            samples = record.get("samples")
            if samples:
                table = wandb.Table(list(samples[0]), [list(sample.values()) for sample in samples])
                record = record | {"samples": table}
            self.run.log(record, step=record["step"])

    def finish(self) -> None:
        if self.run:
            with self._tolerating_failure():
                self.run.finish()

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, it is not worth a training run
            log.warning("wandb failed (%s). Training goes on; metrics are in %s.", error, self.metrics_file)
            self.run = None


def _init(run: Run, project: str, mode: Any) -> Any:
    import wandb

    options = wandb.Settings(console="off", init_timeout=30, x_disable_stats=mode == "offline")
    return wandb.init(
        mode=mode,
        project=project,
        name=run.folder.name,
        group=run.folder.name,  # a resumed run is a new wandb run in the same group
        dir=run.folder.resolve(),
        config=run.settings.model_dump(mode="json"),
        settings=options,
    )
