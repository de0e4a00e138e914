"""A new run: its name, its first weights, and the record of all that shapes it."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from avdialog.config.aliases import RENAMED
from avdialog.config.code import code_fingerprint
from avdialog.config.hocon import flatten
from avdialog.config.load import override_layer
from avdialog.config.settings import LOSS_WEIGHTS, Settings
from avdialog.data.dataset import stream_rows
from avdialog.errors import some_of
from avdialog.files.formats import fingerprint
from avdialog.files.hub import hub_revision
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model
from avdialog.runs.backbone import backbone_setup, saved_setup, setup_differences
from avdialog.runs.checkpoints import weights_fingerprint
from avdialog.runs.create import create_run, update_description, write_training_data
from avdialog.runs.loading import model_spec
from avdialog.runs.run import Run, is_run
from avdialog.runs.transfer import start_from
from avdialog.runs.trust import check_trusted
from avdialog.runs.versions import for_a_new_run
from avdialog.training.data import TrainingData
from avdialog.training.objectives import Objective, objective_class
from avdialog.training.state import Progress
from avdialog.training.step import check_loss_weights

log = logging.getLogger(__name__)


def default_tag(preset: str, overrides: Sequence[str], settings: Settings) -> str:
    """The preset's name and a hash of the overrides, so that the same command resumes and another is another run."""
    released = {name: alias for alias, name in RENAMED.items()}  # a renamed setting keeps its runs' tags
    changes = {released.get(key, key): value for key, value in flatten(override_layer(overrides).values).items()}
    if not changes:
        return preset
    tag = f"{preset}-{fingerprint(changes, 6)}"
    folder = settings.runs / tag
    if is_run(folder) and _order(Run(folder).settings) != _order(settings):
        return f"{tag}-{fingerprint(_order(settings), 6)}"  # the first hash is blind to the order
    return tag


def _order(settings: Settings) -> dict[str, list[str]]:
    return {"the order of streams": list(settings.streams), "the order of mixture": list(settings.mixture)}


def continued_settings(run: Run) -> Settings:
    """The settings of a new run that goes on from this one's last weights, with a new schedule and order."""
    is_bart = saved_setup(run.folder / "backbone").get("model_type") == "bart"
    settings = for_a_new_run(run.settings, run.description["version"], is_bart)
    check_trusted(run, settings, to_train=True)
    changes: dict[str, Any] = {
        "init_from": run.folder,
        "init_checkpoint": "last" if "last" in run.checkpoints else None,
    }
    if settings.train.freeze_steps:  # those steps are over
        changes |= {"freeze": (), "freeze_steps": None}
    train = settings.train.model_copy(update=changes)
    return settings.model_copy(update={"train": train, "seed": (settings.seed + 1) % 2**32})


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
        start_from(model, spec, data.origins, parent)
        _warn_of_changed_backbone(spec, parent)
    return model


def _warn_of_changed_backbone(spec: ModelSpec, parent: Run) -> None:
    """Say if the backbone's files have changed since the parent began. The same weights may then act otherwise."""
    backbone = spec.settings.backbone
    differing = setup_differences(_setup_of(spec), _setup_of(model_spec(parent)))
    unasked = [name for name in differing if name.partition(".")[0] not in backbone.config]
    if unasked:
        message = "%s is not set up as it was for %s: they differ in %s."
        log.warning(message, backbone.name, parent.folder, some_of(unasked, 3))


def _setup_of(spec: ModelSpec) -> dict[str, Any]:
    config = json.loads(spec.config.to_json_string(use_diff=False))
    return backbone_setup(config, spec.vocabulary.tokenizer.chat_template)


@torch.no_grad()
def check_losses(model: Model, data: TrainingData, settings: Settings) -> None:
    """Try the user's losses once, so that a fault in one, or in a weight's name, shows before a run is made."""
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
    facts = {
        "saw_captions": data.has_captions,
        "origins": data.origins,
        "backbone_dtype": spec.dtype,
        "answer_room": spec.layout.answer_room,
        "total_steps": progress.total_steps,
        "data": {"plan": progress.plan, "validation": progress.validation},
        "code": {setting: [code_fingerprint(path)] for setting, path in settings.named_code().items()},
    }
    if model.backbone_checksum:
        facts["backbone"] = {"checksum": model.backbone_checksum, "revision": hub_revision(settings.backbone.name)}
    if settings.train.init_from:
        parent = Run(settings.train.init_from)
        facts["parent"] = weights_fingerprint(parent.checkpoint(settings.train.init_checkpoint))

    if is_run(folder):
        spec.save(folder / "backbone")
        write_training_data(folder, data.answers(), data.videos, data.answer_sets())
        update_description(Run(folder), settings=settings.model_dump(mode="json"), **facts)
    else:
        create_run(folder, spec, data.answers(), data.videos, data.answer_sets(), **facts)
