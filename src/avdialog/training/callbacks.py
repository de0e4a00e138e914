"""What happens beside the steps: early stopping, sample answers, logging and checkpoints."""

import json
import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import Settings, WandbSettings
from avdialog.data.arrays import row_indices
from avdialog.errors import UserError, suggestion
from avdialog.files.atomic import append_lines, write_text
from avdialog.inference.answerer import questions_of
from avdialog.progress import progress_bar
from avdialog.runs.run import FINISHED, Run, read_metrics
from avdialog.runtime.devices import peak_flops, peak_memory
from avdialog.runtime.execution import HALF_TYPES
from avdialog.training.state import NotFiniteError, TrainingState, read_back
from avdialog.training.step import Metrics

log = logging.getLogger(__name__)


# What the progress bar shows beside the time left.
SHOWN = {
    **{"loss": "loss {:.3f}", "grad_norm": "grad_norm {:.2g}", "lr": "lr {:.1e}", "backbone_lr": "backbone_lr {:.1e}"},
    **{"speed/examples_per_second": "{:.3g} examples/s", "speed/peak_memory_gb": "peak {:.1f} GB"},
    "speed/share_of_peak_flops": "{:.0%} of peak FLOPS",
}


class Callback:
    """Something that the training loop calls, in every process. Its attributes survive a resume."""

    def on_start(self, state: TrainingState) -> None:
        """Before the first step, and again whenever the run resumes."""

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        """After each step. The losses are still on the device, and reading one waits for it. Added keys are logged."""

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        """After each validation, with its metrics and those of the step before."""

    def on_end(self, state: TrainingState) -> None:
        """When the loop ends, finished or not."""


def own_callbacks(settings: Settings) -> dict[str, Callback]:
    """The callbacks that the settings ask for, by name."""
    callbacks: dict[str, Any] = {}
    for name, own in settings.callbacks.items():
        found = plugin(f"callbacks.{name}", own.path)
        if not (isinstance(found, type) and issubclass(found, Callback)):
            raise UserError(f"callbacks.{name} = {own.path!r} must name a subclass of avdialog.Callback.")
        if stray := [method for method in dir(found) if method.startswith("on_") and not hasattr(Callback, method)]:
            hint = suggestion(stray[0], vars(Callback))
            raise UserError(f"callbacks.{name} has {stray[0]}, which is never called.{hint}")
        callbacks[name] = with_options(f"callbacks.{name}", found, own.options, 0)()
    if settings.train.patience:
        callbacks["early stopping"] = EarlyStopping(settings.train.patience)
    return callbacks


class EarlyStopping(Callback):
    """Ends the run after so many validations in a row that are no better than the best."""

    def __init__(self, patience: int) -> None:
        self.patience, self.waited = patience, 0

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        self.waited = 0 if state.progress.best_step == state.step else self.waited + 1
        if self.waited >= self.patience:
            state.stop()

    def on_end(self, state: TrainingState) -> None:
        if self.waited >= self.patience:
            log.info("Stopped early: the best validation was after step %d.", state.progress.best_step)


class SampleAnswers(Callback):
    """Answers the same few validation questions at each validation."""

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        settings, dataset = state.trainer.settings, state.validation.get("dataset")
        if not (dataset and settings.train.samples) or state.trainer.sharded:  # decoding needs the whole model
            return
        questions, dialogs, _ = questions_of(dataset, settings)
        chosen = row_indices(len(questions), min(settings.train.samples, len(questions)))
        with state.trainer.evaluating(decoding=True) as model:
            answers = state.answerer(model, dataset).answer([questions[index] for index in chosen])
        asked = zip((dialogs[index].turns[-1] for index in chosen), answers, strict=True)
        metrics["samples"] = [
            {"question": t.question, "answer": answer.text, "reference": t.answer} for t, answer in asked
        ]


class Logger(Callback):
    """Writes each step's metrics to the progress bar, to `metrics.jsonl`, and to wandb for as long as that works."""

    def on_start(self, state: TrainingState) -> None:
        trainer, progress = state.trainer, state.progress
        self.path, self.total_steps = state.run.folder / "metrics.jsonl", len(trainer.sampler)
        self.wandb: Any = None
        self.pending: list[tuple[int, Metrics]] = []
        self.speed: dict[str, float] = {}
        peak = peak_flops(trainer.device) if trainer.precision in HALF_TYPES else None
        self.peak_rate = peak and peak * trainer.accelerator.num_processes / trainer.flops_per_example()
        if state.is_main_process:
            logged = progress.step - (progress.unvalidated is not None)  # later steps are about to be taken again
            kept = [record for record in read_metrics(state.run.folder) if record["step"] <= logged]
            write_text(self.path, "".join(json.dumps(record) + "\n" for record in kept))
            if trainer.settings.wandb.mode != "disabled":
                self.wandb = self._guarded(lambda: _start_wandb(state.run, trainer.settings.wandb))
        self.bar = progress_bar("Training", "step", keep=True, initial=progress.step, total=self.total_steps)
        self.clock = time.perf_counter(), progress.step

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        progress = state.progress
        self.bar.update()
        self.pending.append((progress.step, metrics))
        if state.saves_now or progress.step % state.trainer.settings.train.log_every == 0:
            records: list[Metrics] = []
            try:
                records.extend({"step": step, **read_back(step, each)} for step, each in self.pending)
            except NotFiniteError:
                self._write(state, records)  # the steps that led to it
                raise
            self.pending, self.speed = [], self._speed(state)
            records[-1] |= self.speed
            self.bar.set_postfix_str(
                ", ".join(form.format(records[-1][key]) for key, form in SHOWN.items() if key in records[-1]),
                refresh=False,
            )
            self._write(state, records[:-1] if progress.unvalidated else records)  # that one waits for its validation

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        metrics = read_back(state.step, metrics)
        self._write(state, [{"step": state.progress.step, **metrics, **self.speed}])
        if validated := [f"{name[4:]} {value:.4g}" for name, value in metrics.items() if name.startswith("val/")]:
            log.info("Validation after step %d: %s", state.step, ", ".join(validated))
        for sample in metrics.get("samples", ()):
            log.info("  %r -> %r (reference: %r)", *sample.values())
        self.clock = time.perf_counter(), state.progress.step

    def on_end(self, state: TrainingState) -> None:
        self.bar.close()
        if self.wandb:
            self._guarded(self.wandb.finish)

    def _speed(self, state: TrainingState) -> dict[str, float]:
        """The speed since the last call, and the peak memory."""
        (then, earlier), self.clock = self.clock, (time.perf_counter(), state.progress.step)
        rate = (state.progress.step - earlier) * state.trainer.sampler.effective_batch / (self.clock[0] - then)
        speed = {"speed/examples_per_second": rate, "speed/peak_memory_gb": peak_memory(state.trainer.device) / 1e9}
        speed["speed/seconds_left"] = (self.total_steps - state.step) * state.trainer.sampler.effective_batch / rate
        return speed | ({"speed/share_of_peak_flops": rate / self.peak_rate} if self.peak_rate else {})

    def _write(self, state: TrainingState, records: list[dict[str, Any]]) -> None:
        if state.is_main_process:
            append_lines(self.path, records)
        for record in records:
            if self.wandb:
                self._guarded(partial(_log_to_wandb, self.wandb, record))

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # whatever it is, it is not worth a training run
            log.warning("wandb failed (%s). Training goes on; metrics are in %s.", error, self.path)
            self.wandb = None
            return None


def _start_wandb(run: Run, settings: WandbSettings) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb
    from requests.utils import get_netrc_auth

    mode = settings.mode
    # Asked for a key that it lacks, wandb would prompt for one, which a batch job cannot answer.
    if mode == "online" and not (os.environ.get("WANDB_API_KEY") or get_netrc_auth(wandb.Settings().base_url)):
        log.warning("wandb has no key (set WANDB_API_KEY, or run `wandb login`), so it logs offline.")
        mode = "offline"
    return wandb.init(
        mode=mode,
        project=settings.project,
        name=run.folder.name,
        group=run.folder.name,  # a resumed run is a new wandb run in the same group
        dir=run.folder.resolve(),
        config=run.description["settings"],
        settings=wandb.Settings(console="off", init_timeout=30, x_disable_stats=mode == "offline"),
    )


def _log_to_wandb(run: Any, record: dict[str, Any]) -> None:
    import wandb

    if samples := record.get("samples"):
        record = record | {"samples": wandb.Table(list(samples[0]), [list(sample.values()) for sample in samples])}
    run.log(record, step=record["step"])


class Checkpointer(Callback):
    """Saves `last` to resume from, `best`, and the epochs that `train.keep_epochs` keeps."""

    def on_step(self, state: TrainingState, metrics: Metrics) -> None:
        if state.step == 1:
            state.callback_attributes({})  # one that cannot be saved fails now, not hundreds of steps later
        if state.saves_now:
            state.save("last", with_optimizer=True)

    def on_validation(self, state: TrainingState, metrics: Metrics) -> None:
        progress, sampler = state.progress, state.trainer.sampler
        if progress.best_step == progress.step:
            state.save("best")
        if (kept := state.trainer.settings.train.keep_epochs) and sampler.ends_epoch(progress.step):
            epoch = math.floor(sampler.epochs_after(progress.step - 1)) + 1
            state.save(f"epoch-{epoch}")
            if state.is_main_process:
                state.run.path(f"epoch-{epoch - kept}").unlink(missing_ok=True)
        state.save("last", with_optimizer=not progress.finished)
        if progress.finished and state.is_main_process:
            write_text(state.run.folder / FINISHED, f"{progress.step} steps\n")
