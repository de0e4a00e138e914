"""Going on with a stopped run: all that shaped it so far must still be the same."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from avdialog.config.experiment import orders_of
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError, some_of
from avdialog.migrate.features import data_ids_up_to_date
from avdialog.migrate.runs import as_it_began
from avdialog.models.mst_mixer import Model
from avdialog.runs.checkpoints import Progress, read_checkpoint_record
from avdialog.runs.create import check_free, write_with_experiment
from avdialog.runs.run import FINISHED, Run, changed_code, is_run
from avdialog.training.data import TrainingData
from avdialog.training.step import losses_that_compare_examples

log = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """A run that has a checkpoint to go on from."""

    run: Run
    progress: Progress


def earlier_run(folder: Path, settings: Settings, given: Collection[str]) -> tuple[Settings, Earlier | None]:
    """The settings to train with, and the run in the folder if it has got as far as a checkpoint."""
    if not is_run(folder):
        check_free(folder)
        return settings, None
    run = Run(folder)
    as_begun = as_it_began(settings, run.settings, run.record.began_in_format, given)
    changes = diff(run.settings, as_begun, Scope.STORE | Scope.LEARNING)
    if changes or run.is_export or run.record.imported_from:
        differences = some_of(f"{name} was {change.before}" for name, change in changes.items())
        cause = differences or "it was not trained here"
        raise UserError(f"{folder} is a run with other settings ({cause}). Give another --tag.")
    run.trusted = True  # the command names the same code
    if run.path("last").exists():
        progress = read_checkpoint_record(run.path("last")).progress
        if progress is None:
            raise UserError(f"{run.path('last')} was not written by training, so it cannot be resumed.")
        return as_begun, Earlier(run, progress)
    if (folder / FINISHED).exists():
        raise UserError(f"{folder} is finished, though last.safetensors is gone. Give another --tag.")
    return settings, None


def check_same_plugins(run: Run, settings: Settings) -> None:
    """Refuse to resume with other code, or in another order. No one command would give the weights that followed."""
    changed = changed_code(run, settings.named_code())
    if changed:
        raise UserError(
            f"The code of {some_of(changed)} has changed since {run.folder} stopped. Put that code back to resume it, "
            f"or go on with the new code as a new run: `avdialog train --continue-from {run.folder}`."
        )
    for name, order in orders_of(run.settings).items():
        if order != orders_of(settings)[name]:
            raise UserError(f"{run.folder} began with its {name} in the order {', '.join(order)}. Give another --tag.")


def check_same_data(earlier: Earlier, fresh: Progress, data: TrainingData, sampler: StepSampler) -> None:
    """Refuse to resume on other data, and fill in what an earlier release did not record."""
    run, progress = earlier
    if progress.plan != fresh.plan:
        progress.plan, progress.validation = data_ids_up_to_date(progress.plan, progress.validation, data, sampler)
    if progress.plan != fresh.plan:
        raise UserError(f"{run.folder} began with other training data or another effective batch. Give another --tag.")
    if progress.validation not in (None, fresh.validation):
        raise UserError(
            f"{run.folder} began with other validation data, which picks its best checkpoint. Give another --tag."
        )
    progress.validation = fresh.validation
    progress.total_steps = fresh.total_steps


def check_same_batches(earlier: Earlier, settings: Settings, processes: int, model: Model, data: TrainingData) -> None:
    """Refuse to cut the steps into other batches, if a loss would notice. No built-in one does."""
    run, progress = earlier
    changes = [f"{name} was {change.before}" for name, change in diff(run.settings, settings, Scope.BATCHES).items()]
    if progress.processes not in (None, processes):
        changes.append(f"the number of processes was {progress.processes}")
    plugins = settings.code_that_sees_batches()
    if not (changes and plugins):
        return
    dependent = losses_that_compare_examples(model, data.training[0])
    if dependent:
        raise UserError(
            f"{run.folder} began with other batches ({', '.join(changes)}), and its loss {dependent[0]} depends on "
            "which examples share a batch. Resume it as it began, or give another --tag."
        )
    log.warning(
        "%s goes on with other batches (%s). If %s compares a batch's examples, that changes what it learns.",
        run.folder,
        ", ".join(changes),
        " or ".join(plugins),
    )


def record_resume(run: Run, settings: Settings, processes: int) -> None:
    """Note in run.json how the run goes on: in which batches, and how it will be tested."""
    record = run.record.model_copy()
    if diff(run.settings, settings, Scope.BATCHES | Scope.ANSWERS | Scope.SCORES):
        # `cpu` was this machine's choice, and would hold for every later evaluation.
        record.settings = settings.model_copy(update={"cpu": run.settings.cpu})
    if record.processes:
        record.processes = processes
    if diff(run.settings, settings, Scope.BATCHES) or record.processes != run.record.processes:
        write_with_experiment(run.folder, record)
    else:
        record.write(run.folder / "run.json")
