"""The training loop."""

import logging
import math
import signal
from contextlib import ExitStack, closing

from avdialog.data.dataset import DialogDataset
from avdialog.errors import Interrupted
from avdialog.evaluation.validation import measure_losses, measure_scores
from avdialog.files.atomic import write_text
from avdialog.models.losses import GENERATION
from avdialog.models.run import Run
from avdialog.progress import progress_bar
from avdialog.training.checkpoints import Progress, save
from avdialog.training.engine import Engine
from avdialog.training.metrics import Metrics
from avdialog.training.steps import Steps
from avdialog.training.stopping import stop_requests

log = logging.getLogger(__name__)

FINISHED = "finished"  # guards a run whose last checkpoint has been deleted to save space


def run_loop(run: Run, engine: Engine, steps: Steps, validation: dict[str, DialogDataset], progress: Progress) -> None:
    settings, accelerator = engine.settings, engine.accelerator
    log.info(
        "Training %s: %d steps of %d examples, on %d × %s, in %s.",
        *(run.folder, len(steps), steps.effective_batch, accelerator.num_processes, accelerator.device.type),
        engine.precision,
    )
    with ExitStack() as stack:
        signals = stack.enter_context(stop_requests())
        logged_steps = progress.step - (progress.unvalidated is not None)
        metrics = stack.enter_context(closing(Metrics(run, settings.wandb, logged_steps, accelerator.is_main_process)))
        loader = stack.enter_context(steps.load_from(progress.step, pinned=accelerator.device.type == "cuda"))
        bar = stack.enter_context(progress_bar("Training", "step", keep=True, initial=progress.step, total=len(steps)))

        def end_epoch(step_figures: dict[str, float]) -> None:
            figures = step_figures | _validate(engine, validation)
            metrics.log(progress.step, figures)
            progress.unvalidated, progress.finished = None, progress.step == len(steps)
            _keep_best(run, engine, progress, figures)
            _keep_epoch(run, engine, progress, math.floor(steps.epochs_after(progress.step - 1)) + 1)
            save(run.path("last"), engine, progress, with_optimizer=not progress.finished)

        if progress.unvalidated:
            end_epoch(progress.unvalidated)
        for batches in loader:
            figures = engine.step(batches, progress.step, len(steps))
            progress.step += 1
            figures["epoch"] = steps.epochs_after(progress.step)
            bar.set_postfix(loss=f"{figures['loss']:.3f}", refresh=False)
            bar.update()
            if steps.ends_epoch(progress.step):
                progress.unvalidated = figures
            else:
                metrics.log(progress.step, figures)

            # Saving comes before validation, which can take longer than a scheduler waits.
            (stopping,) = engine.total(len(signals))  # a signal to any process stops them all
            if progress.unvalidated or stopping or progress.step % settings.train.save_every == 0:
                save(run.path("last"), engine, progress, with_optimizer=True)
            if stopping:
                accelerator.wait_for_everyone()
                message = f"Saved {run.folder} after step {progress.step}. The same command resumes it."
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)
            if progress.unvalidated:
                end_epoch(progress.unvalidated)
    if accelerator.is_main_process:
        write_text(run.folder / FINISHED, f"{progress.step} steps\n")
    accelerator.wait_for_everyone()


def _validate(engine: Engine, validation: dict[str, DialogDataset]) -> dict[str, float]:
    """Each dataset's figures, as `val/gen_loss` for the main one and `val/NAME/gen_loss` for the others."""
    figures: dict[str, float] = {}
    for name, dataset in validation.items():
        with engine.evaluating() as model:
            found = measure_losses(model, dataset, engine.settings.train.batch_size, engine.accelerator)
        if engine.settings.train.select_by != GENERATION:
            with engine.evaluating(gathered=True) as model:
                found |= measure_scores(model, dataset, engine.settings, engine.accelerator)
        prefix = "val/" if name == "dataset" else f"val/{name}/"
        figures |= {prefix + key: value for key, value in found.items()}
    if figures:
        log.info("Validation: %s", ", ".join(f"{key[4:]} {value:.4g}" for key, value in figures.items()))
    return figures


def _keep_best(run: Run, engine: Engine, progress: Progress, figures: dict[str, float]) -> None:
    criterion = engine.settings.train.select_by
    value = figures.get(f"val/{criterion}")
    sign = -1 if criterion == GENERATION else 1
    if (
        value is not None
        and math.isfinite(value)
        and (progress.best_value is None or sign * value > sign * progress.best_value)
    ):
        progress.best_value, progress.best_step = value, progress.step
        save(run.path("best"), engine, progress)


def _keep_epoch(run: Run, engine: Engine, progress: Progress, epoch: int) -> None:
    if kept := engine.settings.train.keep_epochs:
        save(run.path(f"epoch-{epoch}"), engine, progress)
        if engine.accelerator.is_main_process:
            run.path(f"epoch-{epoch - kept}").unlink(missing_ok=True)
