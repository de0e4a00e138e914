"""Everything before the first step: checks, data, the model, and the run to begin or resume."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from avdialog.config.resolve import flatten
from avdialog.config.settings import Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.origins import OriginCheck
from avdialog.data.preprocess import Source
from avdialog.errors import UserError, some_of, suggestion
from avdialog.evaluation.datasets import open_split
from avdialog.files.atomic import locked_by_first_process, remove_drafts
from avdialog.files.formats import fingerprint
from avdialog.models.build import Blueprint
from avdialog.models.devices import start_accelerator
from avdialog.models.model import Model
from avdialog.models.run import Run, check_free, is_run
from avdialog.models.weights import read_record
from avdialog.training.checkpoints import Progress, restore_optimizer, start_from
from avdialog.training.engine import Engine
from avdialog.training.loop import FINISHED, run_loop
from avdialog.training.steps import Steps, effective_batch

log = logging.getLogger(__name__)

# A run may resume with other values of these, as they do not change what it learns.
_FREE_ON_RESUME = (
    *(
        "cpu",
        "runs",
        "processed",
        "wandb.",
        "extract.",
        "pretrained.",
        "decode.batch_size",
        "train.workers",
        "train.save_every",
    ),
    *("train.batch_size", "train.accumulation", "train.parallel", "train.checkpoint_activations", "train.compile"),
)


def default_tag(preset: str, overrides: dict[str, Any]) -> str:
    """The same command resumes, and another seed is another run."""
    changes = flatten(overrides)
    return f"{preset}-{fingerprint(changes, 6)}" if changes else preset


def train(settings: Settings, tag: str) -> Run:
    """Train the run `settings.runs / tag` to its end, from where it stopped if it exists."""
    if not tag or tag.startswith(".") or Path(tag).name != tag:
        raise UserError(f"The tag {tag!r} must be a plain folder name. The setting `runs` says where it goes.")
    folder = settings.runs / tag
    with locked_by_first_process(folder):
        run, progress = _earlier_run(folder, settings)
        if run and progress and progress.finished:
            log.info("%s is finished, and stays as it is. For another run, give another --tag.", folder)
            return run
        effective_batch(settings.train, int(os.environ.get("WORLD_SIZE", 1)))

        # Preprocessing comes before the processes join, so that no time limit applies to those that wait for it.
        sources = [Source(settings, dataset, "train") for dataset in settings.datasets.values()]
        val_sources = {name: Source(settings, d, "val") for name, d in settings.datasets.items() if d.source("val")}
        blueprint = run.blueprint(settings) if run else Blueprint(settings)
        training = [open_split(source, blueprint) for source in sources]
        validation = {name: open_split(source, blueprint) for name, source in val_sources.items()}
        found = OriginCheck()
        for data in [*training, *validation.values()]:
            found.add(str(data.source), data.store.origins)
        for source in [*sources, *val_sources.values()]:
            found.add(str(source.path), source.transcribed_by)
        model = (
            run.load("last", blueprint, settings.train.precision == "float64")
            if run and progress
            else blueprint.build()
        )
        if settings.train.init_from and not progress:
            start_from(model, Run(settings.train.init_from), list(settings.streams), found.origins)
        _check_loss_weights(model, training[0], settings)

        accelerator = start_accelerator(settings.cpu)
        steps = Steps(training, settings, accelerator.process_index, accelerator.num_processes)
        plan = fingerprint([[data.store.manifest["checksums"] for data in training], len(steps), steps.effective_batch])
        if progress and progress.plan != plan:
            raise UserError(f"{folder} began with other training data or another effective batch. Give another --tag.")
        engine = Engine(model, settings, accelerator)

        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            remove_drafts(folder.parent, folder.name)
            remove_drafts(folder)
            if not run:
                answers = [answer for dataset in training for answer in dataset.answers()]
                captions = any(dialog.caption or dialog.summary for source in sources for dialog in source.dialogs)
                Run.create(folder, blueprint, answers, saw_captions=captions, origins=found.origins)
        accelerator.wait_for_everyone()
        run = Run(folder)
        if progress:
            restore_optimizer(run.path("last"), engine, progress)
            log.info("Resuming %s after step %d.", folder, progress.step)
        run_loop(run, engine, steps, validation, progress or Progress(plan))
        return run


def _earlier_run(folder: Path, settings: Settings) -> tuple[Run | None, Progress | None]:
    if not is_run(folder):
        check_free(folder)
        return None, None
    run = Run(folder)
    before, now = (flatten(each.model_dump(mode="json")) for each in (run.settings, settings))
    changed = [key for key in before | now if before.get(key) != now.get(key) and not key.startswith(_FREE_ON_RESUME)]
    if changed or "imported_from" in run.description:
        differences = some_of(f"{key} was {before.get(key)}" for key in changed) or "it was imported"
        raise UserError(f"{folder} is a run with other settings ({differences}). Give another --tag.")
    if not run.path("last").exists():
        if (folder / FINISHED).exists():
            raise UserError(f"{folder} is finished, though last.safetensors is gone. Give another --tag.")
        return run, None
    return run, Progress(**read_record(run.path("last"))["progress"])


@torch.no_grad()
def _check_loss_weights(model: Model, dataset: DialogDataset, settings: Settings) -> None:
    """A weight for a loss that nothing returns would do nothing, silently."""
    if custom := settings.loss_weights.keys() - Settings().loss_weights.keys():
        losses, _ = model(model.layout.collate([dataset.example(0)]))
        for name in sorted(custom - losses.keys()):
            raise UserError(f"loss_weights.{name}: the model has no such loss.{suggestion(name, losses)}")
