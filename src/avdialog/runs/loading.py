"""A run's model, with the weights of one of its checkpoints."""

import logging
from pathlib import Path

from avdialog.errors import UserError
from avdialog.files.hub import hub_revision
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model
from avdialog.runs.checkpoints import RunRecord, read_checkpoint_record
from avdialog.runs.weights import load_strictly, make_room_for_trained, read_tensors

log = logging.getLogger(__name__)


def load_model(run: RunRecord, checkpoint: Path, spec: ModelSpec, float64: bool = False) -> Model:
    """The model that `spec` describes, with the weights of one of the run's checkpoints. It imports any plugins."""
    model = _before_training(run, checkpoint.parent, spec)
    if float64:
        model.double()

    header = read_checkpoint_record(checkpoint)
    may_lack = set()
    if not header.complete:
        may_lack = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    tensors = read_tensors(checkpoint)
    if run.settings.backbone.lora.rank:
        make_room_for_trained(model, tensors)
    load_strictly(model, tensors, checkpoint, may_lack)
    model.step = header.progress.step if header.progress else 0
    return model


def _before_training(run: RunRecord, folder: Path, spec: ModelSpec) -> Model:
    """The model that a checkpoint's weights are put into."""
    backbone = run.settings.backbone
    if backbone.pretrained and backbone.lora.rank:
        return _on_its_backbone(run, folder, spec)
    if spec.settings.backbone.quantize:
        raise UserError(f"backbone.quantize is for LoRA runs and pretrained models, and {folder} is neither.")
    return spec.build(pretrained=False)  # the checkpoint has every weight


def has_backbone_of(run: RunRecord, spec: ModelSpec, model: Model, revision: str | None = None) -> bool:
    """Whether a new model has the pretrained weights that the run recorded."""
    found = model.backbone_checksum
    if found and spec.dtype != run.backbone_dtype:  # another type has another checksum
        found = spec.backbone_checksum(run.backbone_dtype, revision)
    return found == run.backbone_checksum


def _on_its_backbone(run: RunRecord, folder: Path, spec: ModelSpec) -> Model:
    """A LoRA run's model, on the very weights that its adapters were trained on."""
    name = spec.settings.backbone.name
    model = spec.build(pretrained=True)
    if not run.backbone_checksum:
        log.info("%s does not record its backbone's weights, so a change to %s would go unnoticed.", folder, name)
        return model
    if has_backbone_of(run, spec, model):
        return model

    revision = run.backbone_revision
    problem = f"The weights of {name} are not those that the adapters of {folder} were trained on."
    if revision and name == run.settings.backbone.name and hub_revision(name) not in (None, revision):
        log.info("%s has changed on the hub, so its revision %s is loaded.", name, revision)
        del model  # two may not fit in memory
        try:
            model = spec.build(pretrained=True, revision=revision)
        except UserError as error:
            raise UserError(f"{problem} Those are its revision {revision}. {error}") from error
        if has_backbone_of(run, spec, model, revision):
            return model
    hint = f" Those were the hub's revision {revision}." if revision else ""
    raise UserError(f"{problem}{hint} Put them back, or say where they are with backbone.name.")
