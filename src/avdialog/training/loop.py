"""Training, from top to bottom: the data, the model, the run, and the loop."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.errors import Interrupted, UserError
from avdialog.evaluation.splits import measure_losses, measure_scores
from avdialog.files.atomic import locked_by_first_process, remove_temporary_files
from avdialog.models.build import Blueprint
from avdialog.models.mst_mixer import GENERATION
from avdialog.runs.run import Run
from avdialog.runtime.cpu import reusing_freed_memory
from avdialog.runtime.devices import start_accelerator
from avdialog.runtime.parallel import sum_on_host
from avdialog.training.callbacks import Callback, Checkpointer, Logger, SampleAnswers, own_callbacks
from avdialog.training.setup import TrainingSources, check_losses, check_same_data, earlier_run, new_model
from avdialog.training.state import Progress, TrainingState, read_back
from avdialog.training.step import Trainer

log = logging.getLogger(__name__)

FEW_STEPS = 50  # too few to learn much


def train(settings: Settings, tag: str) -> Run:
    """Train the run `settings.runs / tag` to its end, from where it stopped if it exists."""
    if not tag or tag.startswith(".") or Path(tag).name != tag:
        raise UserError(f"The tag {tag!r} must be a plain folder name. The setting `runs` says where it goes.")
    folder = settings.runs / tag
    with locked_by_first_process(folder):
        settings, run, progress = earlier_run(folder, settings)
        if run and progress and progress.finished:
            log.info("%s is finished, and stays as it is. For another run, give another --tag.", folder)
            return run

        # Preprocessing comes before the processes join, so that no time limit applies to those that wait for it.
        sources, callbacks = TrainingSources(settings), own_callbacks(settings)
        blueprint = run.blueprint(settings) if run else Blueprint(settings)
        data = sources.open(blueprint.layout)
        if run and progress:
            model = run.load("last", blueprint, settings.train.precision == "float64")
        else:
            model = new_model(blueprint, data)
        check_losses(model, data, settings)

        accelerator = start_accelerator(settings.cpu)
        sampler = StepSampler(data.training, settings, accelerator.process_index, accelerator.num_processes)
        fresh = Progress(data.plan(sampler), validation=data.validation_fingerprint(), total_steps=len(sampler))
        if progress:
            check_same_data(folder, progress, fresh)
        trainer = Trainer(model, settings, sampler, accelerator)

        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            remove_temporary_files(folder.parent, folder.name)
            remove_temporary_files(folder)
            if not run:
                Run.create(
                    folder,
                    blueprint,
                    data.answers(),
                    data.videos,
                    data.answer_sets(),
                    saw_captions=data.has_captions,
                    origins=data.origins,
                    total_steps=len(sampler),
                )
        accelerator.wait_for_everyone()
        state = TrainingState(Run(folder), trainer, data.validation, progress or fresh, callbacks)
        if progress:
            state.restore()
            log.info("Resuming %s after step %d.", folder, progress.step)
        log.info(
            "Training %s: %d steps of %d examples in batches of up to %d, on %d × %s, in %s.",
            *(folder, len(sampler), sampler.effective_batch, sampler.batch_size),
            *(accelerator.num_processes, accelerator.device.type, trainer.precision),
        )
        if len(sampler) < FEW_STEPS and not settings.train.max_steps:
            log.warning(
                "%d examples make only %d steps. Raise train.epochs, or lower train.effective_batch.",
                sampler.epoch_size,
                len(sampler),
            )
        fit(state, [SampleAnswers(), *callbacks.values()], [Logger(), Checkpointer()])
        accelerator.wait_for_everyone()
        return state.run


def fit(state: TrainingState, callbacks: list[Callback], recorders: list[Callback]) -> None:
    """The training loop. `callbacks` may change a step's metrics or stop the run; `recorders` then keep the result."""
    trainer, sampler, progress = state.trainer, state.trainer.sampler, state.progress
    every = trainer.settings.train.validate_every
    with ExitStack() as stack:
        signals = stack.enter_context(stop_requests())
        stack.enter_context(reusing_freed_memory(trainer.cpu_speedups))
        for callback in callbacks + recorders:
            callback.on_start(state)
            stack.callback(callback.on_end, state)
        if progress.unvalidated:
            validate(state, callbacks, recorders)

        loader = stack.enter_context(closing(sampler.load_from(progress.step, trainer.device)))
        while not progress.finished:
            metrics = trainer.step(next(loader), progress.step)
            progress.step += 1
            metrics["epoch"] = sampler.epochs_after(progress.step)
            for callback in callbacks:
                callback.on_step(state, metrics)
            signalled, stopping = sum_on_host(len(signals), progress.stopping)  # any process stops them all
            state.stop_signal, progress.stopping = signalled and (*signals, signal.SIGTERM)[0], bool(stopping)
            if sampler.ends_epoch(progress.step) or stopping or (every and progress.step % every == 0):
                progress.unvalidated = read_back(progress.step, metrics)
            for callback in recorders:
                callback.on_step(state, metrics)
            if state.stop_signal:
                trainer.accelerator.wait_for_everyone()
                message = f"Saved {state.run.folder} after step {progress.step}. The same command resumes it."
                raise Interrupted(message, state.stop_signal)
            if progress.unvalidated:
                validate(state, callbacks, recorders)


def validate(state: TrainingState, callbacks: list[Callback], recorders: list[Callback]) -> None:
    """Measure each dataset, as `val/gen_loss` for the main one and `val/NAME/gen_loss` for the others."""
    trainer, settings, progress = state.trainer, state.trainer.settings, state.progress
    metrics, criterion = dict(progress.unvalidated or {}), settings.train.select_by
    trainer.model.step = progress.step
    batch_size = settings.train.fixed_batch_size
    if trainer.fits_batch:
        batch_size = min(batch_size, trainer.sampler.batch_size)
    for name, dataset in state.validation.items():
        with trainer.evaluating() as model:
            found = measure_losses(model, dataset, batch_size, trainer.accelerator)
        if criterion != GENERATION:
            with trainer.evaluating(decoding=True) as model:
                found |= measure_scores(state.answerer(model, dataset), dataset, trainer.accelerator)
        metrics |= {f"val/{key}" if name == "dataset" else f"val/{name}/{key}": value for key, value in found.items()}

    value, sign = metrics.get(f"val/{criterion}"), -1 if criterion == GENERATION else 1
    if value is not None and (progress.best_value is None or sign * value > sign * progress.best_value):
        progress.best_value, progress.best_step = value, progress.step
    for callback in callbacks:
        callback.on_validation(state, metrics)
    progress.unvalidated = None
    progress.finished = progress.step == len(trainer.sampler) or bool(sum_on_host(progress.stopping)[0])
    for callback in recorders:
        callback.on_validation(state, metrics)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Catch Ctrl-C and SIGTERM, so that the step can end and be saved. Yields a list of the signals so far."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    earlier = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)
