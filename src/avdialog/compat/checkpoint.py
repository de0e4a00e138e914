"""Importing a checkpoint of the published program as a run."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BartConfig

from avdialog.compat.turn_pickles import TOKENIZER
from avdialog.config.aliases import MODEL_ALIASES
from avdialog.config.hocon import Layer
from avdialog.config.load import from_layers
from avdialog.config.settings import Settings
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing
from avdialog.files.hub import load_tokenizer
from avdialog.files.text import read_json, refuse_lfs_pointer
from avdialog.models.build import Blueprint
from avdialog.runs.run import Run, check_free
from avdialog.runs.weights import load_strictly, saved_tensors, write_checkpoint

BATCH_NORM_EPSILON = 1e-5

# What their training loop saves beside the weights: numpy's scalars are data, not code.
_HARMLESS: list[Any] = [
    (np._core.multiarray.scalar, "numpy.core.multiarray.scalar"),  # type: ignore[attr-defined]
    np._core.multiarray.scalar,  # type: ignore[attr-defined]
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def import_checkpoint(checkpoint: Path, model_config: Path, out: Path) -> Run:
    check_free(out)
    config = read_json(model_config)
    settings = _settings(config, model_config)
    theirs = _read_weights(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        _bart_config(config, model_config).save_pretrained(folder)
        load_tokenizer(TOKENIZER).save_pretrained(folder)
        blueprint = Blueprint(settings, Path(folder))
    model = blueprint.build(pretrained=False)
    try:
        _fold_batch_norms(theirs)
        ours = {name: _convert(name, theirs, settings) for name in saved_tensors(model)}
    except KeyError as error:
        raise UserError(f"{checkpoint} lacks the weight {error}. Is {model_config} its configuration?") from error
    if layers := [
        name for name in theirs if name.startswith("model.") and f"backbone.{name}" not in model.state_dict()
    ]:
        raise UserError(f"{checkpoint} has weights that {model_config} has no place for: {some_of(layers, 3)}.")
    if not torch.equal(theirs.get("lm_head.weight", theirs["model.shared.weight"]), theirs["model.shared.weight"]):
        raise UserError(f"{checkpoint}: lm_head.weight differs from the embeddings, to which BART ties it.")
    load_strictly(model, ours, checkpoint)
    with replacing(out) as draft:
        run = Run.create(draft, blueprint, imported_from=checkpoint.name)
        write_checkpoint(run.path("best"), saved_tensors(model), {})
    return Run(out)


def _settings(config: Any, path: Path) -> Settings:
    if not isinstance(config, dict) or not {"d_model", "top_k", "gnns_every"} <= config.keys():
        raise UserError(
            f"{path} is not a model configuration of the published program: no d_model, top_k or gnns_every."
        )
    if not config.get("integrate_all_gnn_features", True):
        raise UserError(f"{path}: integrate_all_gnn_features = false is not supported.")
    if config.get("gnn_type", "appnp") != "appnp":
        raise UserError(f"{path}: only checkpoints with gnn_type = appnp can be imported.")
    values = {key: config[key] for key in MODEL_ALIASES if key in config}
    stages = {(True, True): "both", (True, False): "local", (False, True): "global"}.get(
        (bool(config.get("use_elbo_local", True)), bool(config.get("use_elbo_global", True)))
    )
    values["mixer"] = {"stages": stages} if stages else {"kind": "knn"}
    values["backbone"] = {"name": "facebook/bart-large" if config["d_model"] == 1024 else TOKENIZER}
    values["input"] = {"max_length": min(1024, config.get("max_position_embeddings", 1024))}
    return from_layers([Layer(str(path), values)])


def _bart_config(config: dict[str, Any], path: Path) -> BartConfig:
    """BART's own entries; the generation settings are left behind."""
    known = BartConfig().to_dict().keys() - {"forced_eos_token_id"}
    try:
        return BartConfig.from_dict({key: value for key, value in config.items() if key in known})
    except Exception as error:  # the library validates with errors of its own
        raise UserError(f"{path}: {' '.join(str(error).split())}") from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"The checkpoint {path} does not exist.")
    refuse_lfs_pointer(path)
    try:
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks for {refused[1]}, which is not allowed" if refused else "it is damaged, or not torch's format"
        raise UserError(f"Cannot read the checkpoint {path}: {cause}.") from error
    weights = content.get("model_state_dict", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise UserError(f"{path} has no model_state_dict.")
    return {name.removeprefix("module."): weight for name, weight in weights.items()}


def _fold_batch_norms(weights: dict[str, Tensor]) -> None:
    """Fold each MLP's batch norm, which in evaluation is a scale and a shift, into the linear layer after it."""
    for mlp in [
        name.removesuffix("batch_norms.0.running_var") for name in weights if name.endswith("batch_norms.0.running_var")
    ]:
        if f"{mlp}fcs.1.weight" not in weights:
            continue
        gain, offset, mean, variance = (
            weights[f"{mlp}batch_norms.0.{part}"].double() for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / (variance + BATCH_NORM_EPSILON).sqrt()
        weight = weights[f"{mlp}fcs.1.weight"].double()
        weights[f"{mlp}fcs.1.bias"] = weights[f"{mlp}fcs.1.bias"] + weight @ (offset - mean * scale)
        weights[f"{mlp}fcs.1.weight"] = weight * scale


def _convert(name: str, theirs: dict[str, Tensor], settings: Settings) -> Tensor:
    """The tensor for one of our names."""
    if name.startswith("backbone."):
        return theirs[name.removeprefix("backbone.")]
    if name.startswith("projections."):
        _, index, kind = name.split(".")
        return theirs[f"{list(settings.streams)[int(index)]}_linear.{kind}"]
    network, part, rest = name.replace("mixer.gnn", "mixer.global_posterior.gnn").split(".", 4)[2:]
    stage, role = network.split("_")
    prefix = f"{'q' if role == 'posterior' else 'p'}net_{stage}"
    if part == "mlp":
        index, kind = rest.split(".")
        rest = f"fcs.{min(int(index), 1)}.{kind}"
    rest = rest.replace("project.", "fc.")
    if stage == "global":
        names = [f"{prefix}.{part.replace('learner', 'graph_learner_')}.{rest}"]
    else:
        module = f"mm_graph_learners_{part[-1]}" if part.startswith("learner") else f"mm_{part}_modules"
        names = [f"{prefix}.{module}.{index}.{rest}" for index in range(len(settings.state_tokens))]
    stacked = torch.stack([theirs[name] for name in names])
    return stacked.mT if name.endswith(".weight") else stacked
