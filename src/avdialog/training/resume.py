"""Going on with a stopped run: all that shaped it so far must still be the same."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.code import code_fingerprint
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import Settings
from avdialog.errors import UserError, some_of
from avdialog.models.mst_mixer import Model
from avdialog.runs.checkpoints import read_progress
from avdialog.runs.checks import changed_code
from avdialog.runs.create import check_free, update_description
from avdialog.runs.run import FINISHED, Run, is_run
from avdialog.runs.versions import as_it_began
from avdialog.training.data import TrainingData
from avdialog.training.state import Progress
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
    settings = as_it_began(settings, run.settings, run.description["version"], given)
    changes = diff(run.settings, settings, Scope.STORE | Scope.LEARNING)
    if changes or run.is_export or "imported_from" in run.description:
        differences = some_of(f"{name} was {change.before}" for name, change in changes.items())
        cause = differences or "it was not trained here"
        raise UserError(f"{folder} is a run with other settings ({cause}). Give another --tag.")
    run.trusted = True  # the command names the same code
    if run.path("last").exists():
        return settings, Earlier(run, Progress(**read_progress(run.path("last"))))
    if (folder / FINISHED).exists():
        raise UserError(f"{folder} is finished, though last.safetensors is gone. Give another --tag.")
    return settings, None


def check_same_data(earlier: Earlier, fresh: Progress) -> None:
    """Refuse to resume on other data, and fill in what an earlier release did not record."""
    run, progress = earlier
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


def record_resume(run: Run, settings: Settings) -> None:
    """Note in run.json what has changed since the run stopped: its batches, how it will be tested, and its code."""
    facts: dict[str, Any] = {}
    if diff(run.settings, settings, Scope.BATCHES | Scope.ANSWERS | Scope.SCORES):
        # `cpu` was this machine's choice, and would hold for every later evaluation.
        facts["settings"] = settings.model_dump(mode="json") | {"cpu": run.settings.cpu}
    named = settings.named_code()
    changed = changed_code(run, named)
    if changed:
        log.warning(
            "The code of %s has changed since %s stopped, and it goes on with the new.", some_of(changed), run.folder
        )
        facts["code"] = dict(run.description["code"])
        for setting in changed:
            facts["code"][setting] = [*facts["code"][setting], code_fingerprint(named[setting])]
    if facts:
        update_description(run, **facts)
