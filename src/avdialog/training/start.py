"""Beginning a new run, or going on with a stopped one."""

import json
import logging
import re
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from avdialog.config.experiment import orders_of, shaping_config
from avdialog.config.plugins import refuse_edited_since_import
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import LOSS_WEIGHTS, Settings
from avdialog.data.dataset import stream_rows
from avdialog.data.sampler import StepSampler
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing, write_json
from avdialog.files.hub import hub_revision
from avdialog.migrate import as_it_began, data_ids_up_to_date
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model
from avdialog.runs.code import keep_code
from avdialog.runs.run import (
    FINISHED,
    Run,
    changed_code,
    check_free,
    is_run,
    needs_no_more_trust,
    new_record,
    write_with_experiment,
)
from avdialog.runs.run_records import Progress, read_checkpoint_record, weights_fingerprint
from avdialog.runs.transfer import start_from
from avdialog.training.decoding_check import check_decoding
from avdialog.training.examples import TrainingData
from avdialog.training.objectives import Objective, objective_class
from avdialog.training.step import check_loss_weights, losses_that_compare_examples

log = logging.getLogger(__name__)

# A new run: its first weights, and the record of all that shapes it.


def new_model(spec: ModelSpec, data: TrainingData) -> Model:
    """The model before its first step, with the statistics of the streams that it standardises."""
    settings = spec.settings
    model = spec.build()
    for index, projection in enumerate(model.projections):
        if not projection.standardize:
            continue
        rows = stream_rows(data.training, index)
        if len(rows):
            projection.fit(torch.from_numpy(rows))
    if settings.train.precision == "float64":  # before another run's weights are copied, which would be rounded
        model.double()
    if settings.train.init_from:
        parent = Run(settings.train.init_from)
        parent.trusted = needs_no_more_trust(parent, settings)
        start_from(model, spec, data.origins, parent)
        _warn_of_changed_backbone(spec, parent)
    return model


def _warn_of_changed_backbone(spec: ModelSpec, parent: Run) -> None:
    """Say if the backbone's files have changed since the parent began. The same weights may then act otherwise."""
    backbone = spec.settings.backbone
    ours = _setup_of(spec)
    theirs = _setup_of(parent.model_spec())
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    unasked = [name for name in differing if name.partition(".")[0] not in backbone.config]
    if unasked:
        message = "%s is not set up as it was for %s: they differ in %s."
        log.warning(message, backbone.name, parent.folder, some_of(unasked, 3))


def _setup_of(spec: ModelSpec) -> dict[str, Any]:
    config = json.loads(spec.config.to_json_string(use_diff=False))
    return shaping_config(config) | {"the chat template": spec.vocabulary.tokenizer.chat_template}


@torch.no_grad()
def check_losses(model: Model, data: TrainingData, settings: Settings) -> None:
    """Try the backbone, the user's losses and the names of their weights, before a run exists."""
    check_decoding(model)
    weighted = settings.loss_weights.keys() - LOSS_WEIGHTS.keys()
    if not (weighted or settings.losses):
        return
    dataset = data.training[0]
    losses = model(model.layout.collate([dataset.example(0), dataset.example(len(dataset) - 1)])).losses
    if objective_class(settings) is Objective:  # another's losses are known only in its first step
        check_loss_weights(settings, losses)


def record_new_run(folder: Path, spec: ModelSpec, model: Model, data: TrainingData, progress: Progress) -> None:
    """Make the run's folder. If an earlier try got no further than that, its record is replaced."""
    settings = spec.settings
    refuse_edited_since_import(settings.named_code().values())  # while the data was prepared
    record = new_record(spec)
    record.plan = progress.plan
    record.validation = progress.validation
    record.total_steps = progress.total_steps
    record.origins = data.origins
    record.saw_captions = data.has_captions
    if model.backbone_checksum:
        record.backbone_checksum = model.backbone_checksum
        record.backbone_revision = hub_revision(settings.backbone.name)
    if settings.train.init_from:
        parent = Run(settings.train.init_from)
        record.parent = weights_fingerprint(parent.checkpoint(settings.train.init_checkpoint))
    if settings.code_that_sees_batches():
        record.processes = progress.processes

    with nullcontext(folder) if is_run(folder) else replacing(folder) as target:
        spec.save(target / "backbone")
        keep_code(settings, target)
        write_json(target / "training_answers.json", data.answers())
        write_json(target / "answer_sets.json", data.answer_sets())
        data.videos.write(target)
        write_with_experiment(target, record)


# Going on with a stopped run: all that shaped it so far must still be the same.


DATA_PLACE = re.compile(r"(dataset|mixture\.[^.]+)\.(train|val|features)|streams\.\w+\.path")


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
    if _can_tell_its_data(run):  # by its content, so that may have moved
        changes = {name: change for name, change in changes.items() if not DATA_PLACE.fullmatch(name)}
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


def _can_tell_its_data(run: Run) -> bool:
    """Whether the run will go on, and so have its training and validation data compared with those that it had."""
    progress = run.progress() if run.path("last").exists() else None
    return bool(progress and not progress.finished and progress.validation)


def check_finished_with_same_code(run: Run) -> None:
    """Refuse to give a finished run for what other code would train."""
    changed = changed_code(run, run.settings.named_code())
    if changed:
        raise UserError(
            f"{run.folder} is finished, and the code of {some_of(changed)} has changed since. "
            "To train with the new code, give another --tag."
        )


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
    """Note in run.json how the run goes on: in which batches, where its data is, and how it will be tested."""
    record = run.record.model_copy()
    if diff(run.settings, settings, Scope.ALL):
        # `cpu` was this machine's choice, and would hold for every later evaluation.
        record.settings = settings.model_copy(update={"cpu": run.settings.cpu})
    if record.processes:
        record.processes = processes
    if diff(run.settings, settings, Scope.BATCHES) or record.processes != run.record.processes:
        write_with_experiment(run.folder, record)
    else:
        record.write(run.folder / "run.json")
