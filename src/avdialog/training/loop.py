"""Training, from top to bottom: the data, the model, the run, and the loop."""

import logging
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from avdialog.config.load import refuse_stored_only
from avdialog.config.plugins import refuse_edited_since_import
from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.errors import Interrupted, UserError, counted
from avdialog.files.atomic import locked_by_first_process, remove_temporary_files
from avdialog.models.build import ModelSpec
from avdialog.runs.names import tag_of_settings
from avdialog.runs.run import Run
from avdialog.runs.run_records import Progress
from avdialog.runs.weights import load_model
from avdialog.runtime.devices import start_accelerator, sum_on_host
from avdialog.runtime.execution import reusing_freed_memory
from avdialog.training.callbacks import (
    Callback,
    Checkpointer,
    SampleAnswers,
    measure_validation,
    own_callbacks,
    update_best,
)
from avdialog.training.examples import TrainingSources
from avdialog.training.logger import Logger
from avdialog.training.module_check import check_modules
from avdialog.training.start import (
    Earlier,
    check_finished_with_same_code,
    check_losses,
    check_same_batches,
    check_same_data,
    check_same_plugins,
    earlier_run,
    new_model,
    record_new_run,
    record_resume,
)
from avdialog.training.state import TrainingState, read_back
from avdialog.training.step import Trainer, deterministic

log = logging.getLogger(__name__)

FEW_STEPS = 50  # too few to learn much


def train(settings: Settings, tag: str | None = None, given: Collection[str] = ()) -> Run:
    """Train the run `settings.runs / tag` to its end, from where it stopped if it exists.

    With no tag, the same settings and code give the same run, and any others another.
    `given` names the settings that a command line has set, which are never taken from the stopped run.
    """
    if tag is None:
        tag = tag_of_settings(settings)
    if not tag or tag.startswith(".") or Path(tag).name != tag:
        raise UserError(f"The tag {tag!r} must be a plain folder name. The setting `runs` says where it goes.")
    folder = settings.runs / tag
    with locked_by_first_process(folder), deterministic(settings.train.deterministic):
        settings, earlier = earlier_run(folder, settings, given)
        if earlier and earlier.progress.finished:
            check_finished_with_same_code(earlier.run)
            refuse_edited_since_import(settings.named_code().values())
            log.info("%s is finished, and stays as it is. For another run, give another --tag.", folder)
            return earlier.run
        state = set_up(folder, settings, earlier)
        _announce(state)
        fit(state, [SampleAnswers(), *state.callbacks.values()], [Logger(), Checkpointer()])
        state.trainer.accelerator.wait_for_everyone()
        if state.progress.best_step:
            log.info("Finished. The best checkpoint is that of step %d.", state.progress.best_step)
        return state.run


def set_up(folder: Path, settings: Settings, earlier: Earlier | None) -> TrainingState:
    """All that comes before the first step. Nothing is written to the run until all has been checked."""
    if earlier:
        check_same_plugins(earlier.run, settings)
    elif not settings.train.init_from:
        refuse_stored_only(settings)
    refuse_edited_since_import(settings.named_code().values())
    # Preprocessing comes before the processes join, so that no time limit applies to those that wait for it.
    sources = TrainingSources(settings, resuming=earlier is not None)
    callbacks = own_callbacks(settings)
    spec = earlier.run.model_spec(settings) if earlier else ModelSpec(settings)
    data = sources.open(spec.layout)
    check_modules(spec, data.datasets)
    if earlier:
        in_float64 = settings.train.precision == "float64"
        model = load_model(earlier.run.record, earlier.run.path("last"), spec, in_float64)
    else:
        model = new_model(spec, data)
    check_losses(model, data, settings)

    accelerator = start_accelerator(settings.cpu)
    sampler = StepSampler(data.training, settings, accelerator.process_index, accelerator.num_processes)
    progress = Progress(data.plan(sampler), validation=data.validation_id(), total_steps=len(sampler))
    if earlier:
        check_same_data(earlier, progress, data, sampler)
        check_same_batches(earlier, settings, accelerator.num_processes, model, data)
        progress = earlier.progress
    progress.processes = accelerator.num_processes
    trainer = Trainer(model, settings, sampler, accelerator)

    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        remove_temporary_files(folder.parent, folder.name)
        remove_temporary_files(folder)
        if earlier:
            record_resume(earlier.run, settings, accelerator.num_processes)
        else:
            record_new_run(folder, spec, model, data, progress)
    accelerator.wait_for_everyone()

    run = Run(folder)
    run.trusted = True  # its code is what the caller has named
    state = TrainingState(run, trainer, data.validation, progress, callbacks)
    if earlier:
        state.restore()
        log.info("Resuming %s after step %d.", folder, progress.step)
    return state


def _announce(state: TrainingState) -> None:
    trainer = state.trainer
    sampler = trainer.sampler
    steps = counted(len(sampler), "step")
    work = f"{steps} of {counted(sampler.effective_batch, 'example')} in batches of up to {sampler.batch_size}"
    devices = f"{trainer.accelerator.num_processes} × {trainer.device.type}"
    log.info("Training %s: %s, on %s, in %s.", state.run.folder, work, devices, trainer.precision)
    if len(sampler) < FEW_STEPS and not trainer.settings.train.max_steps:
        message = "%d examples make only %s. Raise train.epochs, or lower train.effective_batch."
        log.warning(message, sampler.epoch_size, steps)


def fit(state: TrainingState, callbacks: list[Callback], recorders: list[Callback]) -> None:
    """The training loop. `callbacks` may change a step's metrics or stop the run; `recorders` then keep the result."""
    trainer = state.trainer
    progress = state.progress
    with ExitStack() as stack:
        signals = stack.enter_context(stop_requests())
        stack.enter_context(reusing_freed_memory(trainer.cpu_speedups))
        for callback in callbacks + recorders:
            callback.on_start(state)
            stack.callback(callback.on_end, state)
        state.restore_freezing()
        if progress.unvalidated:
            validate(state, callbacks, recorders)

        steps = stack.enter_context(closing(trainer.objective.steps(progress.step, trainer.device)))
        while not progress.finished:
            metrics = trainer.step(next(steps), progress.step)
            progress.step += 1
            metrics["epoch"] = trainer.sampler.epochs_after(progress.step)
            for callback in callbacks:
                callback.on_step(state, metrics)
            _agree_on_stopping(state, signals)
            if _validation_is_due(state):
                progress.unvalidated = read_back(progress.step, metrics)
            for callback in recorders:
                callback.on_step(state, metrics)
            if state.stop_signal:
                trainer.accelerator.wait_for_everyone()
                message = f"Saved {state.run.folder} after step {progress.step}. The same command resumes it."
                raise Interrupted(message, state.stop_signal)
            if progress.unvalidated:
                validate(state, callbacks, recorders)


def _agree_on_stopping(state: TrainingState, signals: list[int]) -> None:
    """A signal to any process, or a callback's wish in any, stops them all."""
    signalled, stopping = sum_on_host(len(signals), state.progress.stopping)
    state.progress.stopping = bool(stopping)
    if signalled:
        state.stop_signal = signals[0] if signals else signal.SIGTERM


def _validation_is_due(state: TrainingState) -> bool:
    every = state.trainer.settings.train.validate_every
    if every and state.step % every == 0:
        return True
    return state.trainer.sampler.ends_epoch(state.step) or state.progress.stopping


def validate(state: TrainingState, callbacks: list[Callback], recorders: list[Callback]) -> None:
    progress = state.progress
    metrics = (progress.unvalidated or {}) | measure_validation(state)
    update_best(state, metrics)
    for callback in callbacks:
        callback.on_validation(state, metrics)
    progress.unvalidated = None
    (stopping,) = sum_on_host(progress.stopping)
    progress.finished = bool(stopping) or progress.step == len(state.trainer.sampler)
    for callback in recorders:
        callback.on_validation(state, metrics)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Catch Ctrl-C and SIGTERM, so that the step can end and be saved. Yields a list of the signals so far."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
