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

from avdialog.config.aliases import MODEL_ALIASES, PUBLISHED_DEFAULTS
from avdialog.config.hocon import Layer
from avdialog.config.load import from_layers
from avdialog.config.settings import Settings
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing
from avdialog.files.hub import load_tokenizer
from avdialog.files.text import read_json, refuse_lfs_pointer
from avdialog.models.build import ModelSpec
from avdialog.published.turn_pickles import TOKENIZER
from avdialog.runs.run import Run, check_free, create_run
from avdialog.runs.weights import load_strictly, saved_tensors, write_checkpoint

BATCH_NORM_EPSILON = 1e-5

# What their training loop saves beside the weights: numpy's scalars are data, not code.
_HARMLESS: list[Any] = [
    (np._core.multiarray.scalar, "numpy.core.multiarray.scalar"),  # type: ignore[attr-defined]
    np._core.multiarray.scalar,  # type: ignore[attr-defined]
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def import_checkpoint(checkpoint: str | Path, model_config: str | Path, out: str | Path) -> Run:
    """Write a run at `out` with the checkpoint's weights. Below, "theirs" is the published program's."""
    checkpoint, model_config, out = (Path(each).expanduser() for each in (checkpoint, model_config, out))
    check_free(out)
    config = read_json(model_config)
    settings = _settings(config, model_config)
    theirs = _read_weights(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        _bart_config(config, model_config).save_pretrained(folder)
        load_tokenizer(TOKENIZER).save_pretrained(folder)
        spec = ModelSpec(settings, Path(folder))
    model = spec.build(pretrained=False)
    try:
        _fold_batch_norms(theirs)
        ours = {name: _convert(name, theirs, settings) for name in saved_tensors(model)}
    except KeyError as error:
        raise UserError(f"{checkpoint} lacks the weight {error}. Is {model_config} its configuration?") from error
    our_names = model.state_dict().keys()
    left_over = [name for name in theirs if name.startswith("model.") and f"backbone.{name}" not in our_names]
    if left_over:
        raise UserError(f"{checkpoint} has weights that {model_config} has no place for: {some_of(left_over, 3)}.")
    if "lm_head.weight" in theirs and not torch.equal(theirs["lm_head.weight"], theirs["model.shared.weight"]):
        raise UserError(f"{checkpoint}: lm_head.weight differs from the embeddings, to which BART ties it.")
    load_strictly(model, ours, checkpoint)
    with replacing(out) as temporary:
        run = create_run(temporary, spec, imported_from=checkpoint.name)
        write_checkpoint(run.path("best"), saved_tensors(model))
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
    values["mixer"] = _mixer_settings(config)
    values["backbone"] = {"name": "facebook/bart-large" if config["d_model"] == 1024 else TOKENIZER}
    values["input"] = {"max_length": min(1024, config.get("max_position_embeddings", 1024))}
    return from_layers([PUBLISHED_DEFAULTS, Layer(str(path), values)])


def _mixer_settings(config: dict[str, Any]) -> dict[str, str]:
    """In the published program, switching a stage's elbo off removes that stage."""
    has_local = config.get("use_elbo_local", True)
    has_global = config.get("use_elbo_global", True)
    if has_local and has_global:
        return {"stages": "both"}
    if has_local:
        return {"stages": "local"}
    if has_global:
        return {"stages": "global"}
    return {"kind": "knn"}


def _bart_config(config: dict[str, Any], path: Path) -> BartConfig:
    """The entries that describe BART itself, without those for the mixer and for generation."""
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
    return {name.removeprefix("module."): weight for name, weight in weights.items()}  # DDP adds that prefix


def _fold_batch_norms(weights: dict[str, Tensor]) -> None:
    """Fold each MLP's batch norm, which in evaluation is a scale and a shift, into the linear layer after it.

    W (scale · x + shift) + b = (W · scale) x + (W shift + b)
    """
    ending = "batch_norms.0.running_var"
    mlps = [name.removesuffix(ending) for name in weights if name.endswith(ending)]
    for mlp in mlps:
        norm = f"{mlp}batch_norms.0"
        linear = f"{mlp}fcs.1"
        if f"{linear}.weight" not in weights:  # an MLP of one layer
            continue
        gain = weights[f"{norm}.weight"].double()
        offset = weights[f"{norm}.bias"].double()
        mean = weights[f"{norm}.running_mean"].double()
        variance = weights[f"{norm}.running_var"].double()
        scale = gain / (variance + BATCH_NORM_EPSILON).sqrt()
        shift = offset - mean * scale
        weight = weights[f"{linear}.weight"].double()
        weights[f"{linear}.bias"] = weights[f"{linear}.bias"] + weight @ shift
        weights[f"{linear}.weight"] = weight * scale


def _convert(name: str, theirs: dict[str, Tensor], settings: Settings) -> Tensor:
    """The tensor for one of our names."""
    if name.startswith("backbone."):
        return theirs[name.removeprefix("backbone.")]
    if name.startswith("projections."):
        _, index, kind = name.split(".")
        stream = list(settings.streams)[int(index)]
        return theirs[f"{stream}_linear.{kind}"]
    # They have a module for each modality. Our `GroupedLinear` stacks those, each as [in, out].
    their_names = _their_mixer_names(name, modalities=len(settings.state_tokens))
    stacked = torch.stack([theirs[their_name] for their_name in their_names])
    return stacked.mT if name.endswith(".weight") else stacked


def _their_mixer_names(name: str, modalities: int) -> list[str]:
    """Their names for one of our mixer's weights: one in the global stage, and one for each modality in the local.

    `tracker.mixer.local_prior.learner1.project.weight` is `pnet_local.mm_graph_learners_1.0.fc.weight` and so on.
    """
    name = name.replace("mixer.gnn", "mixer.global_posterior.gnn")  # where they keep the kNN ablation's GNN
    network, module, weight = name.removeprefix("tracker.mixer.").split(".", 2)
    stage, role = network.split("_")
    their_network = f"qnet_{stage}" if role == "posterior" else f"pnet_{stage}"
    if module == "mlp":  # we number all its layers, and they only the linear ones
        index, kind = weight.split(".")
        weight = f"fcs.{min(int(index), 1)}.{kind}"
    weight = weight.replace("project.", "fc.")

    if stage == "global":
        their_module = module.replace("learner", "graph_learner_")
        return [f"{their_network}.{their_module}.{weight}"]
    their_module = f"mm_graph_learners_{module[-1]}" if module.startswith("learner") else f"mm_{module}_modules"
    return [f"{their_network}.{their_module}.{index}.{weight}" for index in range(modalities)]
