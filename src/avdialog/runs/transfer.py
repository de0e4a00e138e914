"""Starting a model from another run's weights, which are matched by name: of the layer, the modality or the token."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from avdialog.config.settings import Settings
from avdialog.data.extracted import Origins, is_same_origin
from avdialog.data.layout import Layout
from avdialog.errors import UserError, some_of
from avdialog.models.build import ModelSpec, token_weights
from avdialog.models.mst_mixer import Model
from avdialog.runs.run import Run, warn_of_changed_model_code
from avdialog.runs.run_records import read_checkpoint_record
from avdialog.runs.weights import has_backbone_of, make_room_for_trained, read_tensors, saved_tensors

log = logging.getLogger(__name__)

Matches = dict[int, int]  # for each of our indices, the other run's


@torch.no_grad()
def start_from(model: Model, spec: ModelSpec, origins: Origins, other: Run) -> None:
    """Copy what the other run has for the same layers, modalities, features and tokens, and list the rest."""
    settings = spec.settings
    _check_backbone(model, spec, other)
    warn_of_changed_model_code(other)
    ours = model.layout
    theirs = other.model_spec().layout
    sources = _their_tensors(other, settings.train.init_checkpoint)
    model.pretrained_weights -= sources.keys()  # the other run has changed those
    make_room_for_trained(model, sources)
    _fit_adapters(sources, model, settings, other)

    modalities = _name_matches(ours.modalities, theirs.modalities)
    tokens = _token_matches(ours, theirs)
    by_token = set(token_weights(model.backbone))
    added_tokens = _added_token_matches(ours, theirs, tokens)
    streams = _stream_matches(settings, origins, other)

    def copy(name: str, target: Tensor) -> bool:
        source = sources.get(_their_name(name, streams))
        if source is None:
            return False
        if target in by_token:
            return _copy_rows(target, source, tokens)
        if name.endswith("final_logits_bias"):  # BART's, [1, tokens]
            return _copy_rows(target.T, source.T, tokens)
        if name == "added_embeddings":
            return _copy_rows(target, source, added_tokens)
        if _is_per_modality(name, target, ours) and _is_per_modality(name, source, theirs):
            return _copy_rows(target, source, modalities)
        if source.shape != target.shape:
            return False
        target.copy_(source)
        return True

    copied = {name: copy(name, target) for name, target in saved_tensors(model).items()}
    in_backbone = [name for name in copied if name.startswith("backbone.") and not name.endswith("logits_bias")]
    if not any(copied[name] for name in in_backbone):
        raise _other_backbone(other)

    new = [name for name in copied if not copied[name]]
    new += [f"those of the modality {name}" for name in ours.modalities if name not in theirs.modalities]
    if len(tokens) < len(ours.vocabulary):
        new.append(f"the embeddings of {len(ours.vocabulary) - len(tokens)} tokens")
    log.info("Starting from %s. New weights: %s.", other.folder, ", ".join(new) or "none")


def _check_backbone(model: Model, spec: ModelSpec, other: Run) -> None:
    """Refuse to put the other run's adapters on weights that they were not trained on."""
    ours = spec.settings.backbone
    theirs = other.settings.backbone
    if bool(ours.lora.rank) != bool(theirs.lora.rank):
        raise _other_backbone(other)
    if not ours.lora.rank:
        return
    recorded = other.record
    if recorded.backbone_checksum:
        same = has_backbone_of(recorded, spec, model)
    else:  # only the name is known, as of a random backbone
        same = ours.pretrained == theirs.pretrained and Path(ours.name).name == Path(theirs.name).name
    if not same:
        revision = f" at the hub's revision {recorded.backbone_revision}" if recorded.backbone_revision else ""
        raise UserError(
            f"train.init_from: the weights of {ours.name} are not those that the adapters of {other.folder} "
            f"were trained on, which were {theirs.name}{revision}."
        )


def _fit_adapters(sources: dict[str, Tensor], model: Model, settings: Settings, other: Run) -> None:
    """Scale the other run's adapters to have the same effect under our alpha, and name those that are lost."""
    scale = other.settings.backbone.lora.alpha / settings.backbone.lora.alpha
    ours = dict(model.named_parameters())
    lost = []
    for name in sources:
        if not (".lora_B." in name or ".lora_embedding_B." in name):  # each adapter has one such factor
            continue
        sources[name] = sources[name] * scale
        if name not in ours:
            lost.append(name.partition(".lora_")[0])
    if lost:
        log.warning("This run has no place for some adapters of %s: %s.", other.folder, some_of(lost, 3))


def _other_backbone(other: Run) -> UserError:
    return UserError(
        f"train.init_from: {other.folder} has none of the backbone weights that this run trains. "
        "Both must have the same backbone, and both or neither must use LoRA."
    )


def _their_tensors(other: Run, checkpoint: str | None) -> dict[str, Tensor]:
    path = other.checkpoint(checkpoint)
    backbone = other.settings.backbone
    has_random_frozen_backbone = backbone.lora.rank and not backbone.pretrained
    if has_random_frozen_backbone and not read_checkpoint_record(path).complete:
        return saved_tensors(other.load(checkpoint)) | read_tensors(path)  # the file's may be in float64
    return read_tensors(path)


def _their_name(name: str, streams: Matches) -> str:
    """A weight's name in the other run, where a stream may have another place."""
    match = re.fullmatch(r"(projections|span_head\.contents|span_head\.changes)\.(\d+)\.(.*)", name)
    if match is None:
        return name
    part, index, rest = match.groups()
    return f"{part}.{streams.get(int(index))}.{rest}"


def _name_matches(ours: list[str], theirs: list[str]) -> Matches:
    return {index: theirs.index(name) for index, name in enumerate(ours) if name in theirs}


def _token_matches(ours: Layout, theirs: Layout) -> Matches:
    """Their id for each of our ids: by the token's text, but for a state token by its modality."""
    our_ids = ours.vocabulary.tokenizer.get_vocab()
    their_ids = theirs.vocabulary.tokenizer.get_vocab()
    matches = {index: their_ids[text] for text, index in our_ids.items() if text in their_ids}
    for name, token in ours.state_ids.items():
        if name in theirs.state_ids:
            matches[token] = theirs.state_ids[name]
        elif matches.get(token) in theirs.state_ids.values():
            del matches[token]
    return matches


def _added_token_matches(ours: Layout, theirs: Layout, tokens: Matches) -> Matches:
    """The same, as places among the added tokens."""
    their_added = theirs.vocabulary.added_ids
    matches = {}
    for place, token in enumerate(ours.vocabulary.added_ids):
        if tokens.get(token) in their_added:
            matches[place] = their_added.index(tokens[token])
    return matches


def _stream_matches(settings: Settings, origins: Origins, other: Run) -> Matches:
    """The streams that have the same name and the same kind of features in both runs."""
    shaping = {"width", "columns", "standardize", "projection", "projection_options"}
    their_names = list(other.settings.streams)
    matches = {}
    for index, (name, stream) in enumerate(settings.streams.items()):
        if name not in their_names or not is_same_origin(origins.get(name), other.origins.get(name)):
            continue
        if stream.model_dump(include=shaping) == other.settings.streams[name].model_dump(include=shaping):
            matches[index] = their_names.index(name)
    return matches


def _is_per_modality(name: str, tensor: Tensor, layout: Layout) -> bool:
    in_local_part = name.startswith("tracker.") and not name.startswith(("tracker.mixer.global_", "tracker.mixer.gnn."))
    return in_local_part and tensor.ndim > 1 and len(tensor) == len(layout.modalities)


def _copy_rows(target: Tensor, source: Tensor, matches: Matches) -> bool:
    if target.shape[1:] != source.shape[1:]:
        return False
    target[list(matches)] = source[list(matches.values())].to(target.dtype)
    return True
