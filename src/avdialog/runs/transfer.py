"""Starting a model from another run's weights, which are matched by name: of the layer, the modality or the token."""

import logging

import torch
from torch import Tensor

from avdialog.config.settings import Settings
from avdialog.data.features import Origins
from avdialog.data.layout import Layout
from avdialog.errors import UserError
from avdialog.models.mst_mixer import Model
from avdialog.runs.run import Run
from avdialog.runs.weights import read_tensors, saved_tensors

log = logging.getLogger(__name__)


PER_TOKEN = {"shared.weight": 0, "embed_tokens.weight": 0, "lm_head.weight": 0, "final_logits_bias": 1}  # and its axis


@torch.no_grad()
def start_from(model: Model, settings: Settings, origins: Origins, other: Run) -> None:
    """Copy what the other run has for the same layers, modalities, features and tokens, and list the rest."""
    ours, layout = saved_tensors(model), other.blueprint().layout
    theirs = read_tensors(other.checkpoint(settings.train.init_checkpoint))
    modalities = _matches(model.layout.modalities, layout.modalities)
    tokens = _token_matches(model.layout, layout)
    added = model.layout.vocabulary.added_ids, layout.vocabulary.added_ids
    added_tokens = {added[0].index(a): added[1].index(b) for a, b in tokens.items() if a in added[0] and b in added[1]}
    projections = {
        index: their_index
        for index, their_index in _matches(list(settings.streams), list(other.settings.streams)).items()
        if _same_features(list(settings.streams)[index], settings, origins, other)
    }
    new = []
    for name, tensor in ours.items():
        source = theirs.get(name)
        if name.startswith("projections."):
            _, index, kind = name.split(".")
            source = theirs.get(f"projections.{projections.get(int(index))}.{kind}")
        axis = next((axis for ending, axis in PER_TOKEN.items() if name.endswith(ending)), None)
        if source is None:
            copied = False
        elif axis is not None:
            copied = _copy_rows(tensor.movedim(axis, 0), source.movedim(axis, 0), tokens)
        elif name == "added_embeddings":
            copied = _copy_rows(tensor, source, added_tokens)
        elif _is_per_modality(name, tensor, model.layout) and _is_per_modality(name, source, layout):
            copied = _copy_rows(tensor, source, modalities)
        elif copied := source.shape == tensor.shape:
            tensor.copy_(source)
        if not copied:
            new.append(name)
    if not any(name.startswith("backbone.") and not name.endswith("logits_bias") and name not in new for name in ours):
        raise UserError(
            f"train.init_from: {other.folder} has none of the backbone weights that this run trains. "
            "Both must have the same backbone, and both or neither must use LoRA."
        )
    new += [f"those of the modality {name}" for name in model.layout.modalities if name not in layout.modalities]
    if unmatched := len(model.layout.vocabulary) - len(tokens):
        new.append(f"the embeddings of {unmatched} tokens")
    log.info("Starting from %s. New weights: %s.", other.folder, ", ".join(new) or "none")


def _matches(ours: list[str], theirs: list[str]) -> dict[int, int]:
    return {index: theirs.index(name) for index, name in enumerate(ours) if name in theirs}


def _token_matches(ours: Layout, theirs: Layout) -> dict[int, int]:
    """Their id for each of our ids: by the token's text, but for a state token by its modality."""
    vocabulary = theirs.vocabulary.tokenizer.get_vocab()
    matches = {
        index: vocabulary[text] for text, index in ours.vocabulary.tokenizer.get_vocab().items() if text in vocabulary
    }
    for name, token in ours.state_ids.items():
        if name in theirs.state_ids:
            matches[token] = theirs.state_ids[name]
        elif matches.get(token) in theirs.state_ids.values():
            del matches[token]
    return matches


def _same_features(name: str, settings: Settings, origins: Origins, other: Run) -> bool:
    shaping = {"width", "columns", "standardize"}
    ours, theirs = (each.streams[name].model_dump(include=shaping) for each in (settings, other.settings))
    return ours == theirs and origins.get(name) == other.origins.get(name)


def _is_per_modality(name: str, tensor: Tensor, layout: Layout) -> bool:
    in_local_part = name.startswith("tracker.") and not name.startswith(("tracker.mixer.global_", "tracker.mixer.gnn."))
    return in_local_part and tensor.ndim > 1 and len(tensor) == len(layout.modalities)


def _copy_rows(target: Tensor, source: Tensor, matches: dict[int, int]) -> bool:
    if fits := target.shape[1:] == source.shape[1:]:
        target[list(matches)] = source[list(matches.values())].to(target.dtype)
    return fits
