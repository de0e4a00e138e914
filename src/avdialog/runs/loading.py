"""A run's model, with the weights of one of its checkpoints."""

import logging

from avdialog.config.settings import Settings
from avdialog.errors import UserError
from avdialog.files.hub import hub_revision
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model
from avdialog.runs.checkpoints import is_complete, read_progress
from avdialog.runs.run import Run
from avdialog.runs.trust import check_trusted
from avdialog.runs.weights import load_strictly, make_room_for_trained, read_tensors

log = logging.getLogger(__name__)


def model_spec(run: Run, settings: Settings | None = None) -> ModelSpec:
    """The run's model without its weights, from the run's own copy of the configuration and tokenizer."""
    spec = ModelSpec(settings or run.settings, run.folder / "backbone", auto_dtype=run.backbone_dtype)
    spec.layout.answer_room = run.description.get("answer_room", spec.layout.answer_room)
    return spec


def load_model(run: Run, checkpoint: str | None = None, spec: ModelSpec | None = None, float64: bool = False) -> Model:
    path = run.checkpoint(checkpoint)
    spec = spec or model_spec(run)
    check_trusted(run, spec.settings)
    model = _before_training(run, spec)
    if float64:
        model.double()

    may_lack = set()
    if not is_complete(path):
        may_lack = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    tensors = read_tensors(path)
    if run.settings.backbone.lora.rank:
        make_room_for_trained(model, tensors)
    load_strictly(model, tensors, path, may_lack)
    model.step = read_progress(path).get("step", 0)
    return model


def _before_training(run: Run, spec: ModelSpec) -> Model:
    """The model that a checkpoint's weights are put into."""
    backbone = run.settings.backbone
    if backbone.pretrained and backbone.lora.rank:
        return _on_its_backbone(run, spec)
    if spec.settings.backbone.quantize:
        raise UserError(f"backbone.quantize is for LoRA runs and pretrained models, and {run.folder} is neither.")
    return spec.build(pretrained=False)  # the checkpoint has every weight


def has_backbone_of(run: Run, spec: ModelSpec, model: Model, revision: str | None = None) -> bool:
    """Whether a new model has the pretrained weights that the run recorded."""
    found = model.backbone_checksum
    if found and spec.dtype != run.backbone_dtype:  # another type has another checksum
        found = spec.backbone_checksum(run.backbone_dtype, revision)
    return found == run.description["backbone"]["checksum"]


def _on_its_backbone(run: Run, spec: ModelSpec) -> Model:
    """A LoRA run's model, on the very weights that its adapters were trained on."""
    name = spec.settings.backbone.name
    recorded = run.description.get("backbone")
    model = spec.build(pretrained=True)
    if not recorded:
        log.info("%s does not record its backbone's weights, so a change to %s would go unnoticed.", run.folder, name)
        return model
    if has_backbone_of(run, spec, model):
        return model

    revision = recorded["revision"]
    problem = f"The weights of {name} are not those that the adapters of {run.folder} were trained on."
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
