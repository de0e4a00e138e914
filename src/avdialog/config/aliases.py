"""The published MST-MIXER program's settings as ours: its flat names, its defaults, and where it keeps its pickles."""

import logging
from pathlib import Path
from typing import Any

from avdialog.config.hocon import Layer, flatten, merge, nested
from avdialog.config.settings import Settings
from avdialog.errors import UserError

log = logging.getLogger(__name__)

# The keys of the published program's model configuration, a JSON file beside each of its checkpoints.
MODEL_ALIASES = {
    "d_i3d_rgb": "streams.i3d_rgb.width",
    "d_i3d_flow": "streams.i3d_flow.width",
    "d_sam": "streams.sam.width",
    "d_audio": "streams.vggish.width",
    "top_k": "mixer.top_k",
    "num_nn": "mixer.neighbours",
    "gnn_type": "mixer.gnn",
    "gnn_K": "mixer.gnn_steps",
    "gnn_alpha": "mixer.teleport",
    "num_local_gr_learner_heads": "mixer.learner_heads",
    "num_global_gr_learner_heads": "mixer.learner_heads",
    "num_local_fc_layers": "mixer.mlp_layers",
    "num_global_fc_layers": "mixer.mlp_layers",
    "init_adj_ratio": "mixer.initial_ratio",
    "adj_ratio": "mixer.second_ratio",
    "alpha": "mixer.keep",
    "gnns_every": "mixer.every",
    "use_random_graphs": "mixer.random_graphs",
}

ALIASES = {
    **MODEL_ALIASES,
    "avsd_processed": "processed",
    "avsd_train": "dataset.train",
    "avsd_val": "dataset.val",
    "avsd_test_dstc7": "dataset.dstc7",
    "avsd_test_dstc8": "dataset.dstc8",
    "avsd_test_dstc10": "dataset.dstc10",
    "avsd_feature_path": "dataset.features",
    "avsd_i3d_rgb": "streams.i3d_rgb.path",
    "avsd_i3d_rgb_test": "streams.i3d_rgb.test_path",
    "avsd_i3d_flow": "streams.i3d_flow.path",
    "avsd_i3d_flow_test": "streams.i3d_flow.test_path",
    "avsd_audio": "streams.vggish.path",
    "avsd_audio_test": "streams.vggish.test_path",
    "avsd_objects": "streams.sam.path",
    "avsd_objects_test": "streams.sam.test_path",
    "dstc": "dataset.dstc",
    "references": "dataset.references",
    "overfit_size": "dataset.max_examples",
    "log_dir": "runs",
    "bart_size": "backbone.name",
    "cap_sum": "input.caption",
    "add_state_tokens": "input.state_tokens",
    "bart_max_input_len": "input.max_length",
    "n_history": "input.history",
    "caption_drop_rate": "input.caption_drop_rate",
    "vis_feat_length": "input.rows",
    "mlp_layers": "mixer.mlp_layers",
    "num_workers": "train.workers",
    "batch_size": "train.batch_size",
    "batch_multiply": "train.accumulation",
    "effective_batch": "train.effective_batch",
    "num_epochs": "train.epochs",
    "max_ckpt_to_keep": "train.keep_epochs",
    "random_seed": "seed",
    "use_cpu": "cpu",
    "warmup_ratio": "optim.warmup",
    "learning_rate_bart": "optim.backbone_lr",
    "learning_rate_other": "optim.lr",
    "min_lr": "optim.min_lr",
    "clip_grad_value": "optim.clip_value",
    "gen_coeff": "loss_weights.gen_loss",
    "elbo_local_coeff": "loss_weights.elbo_local",
    "elbo_global_coeff": "loss_weights.elbo_global",
    "gen_batch_size": "decode.batch_size",
    "beam_depth": "decode.beams",
    "max_generation_length": "decode.max_length",
    "min_generation_length": "decode.min_length",
    "length_penalty": "decode.length_reward",
}

# The published program's settings that are accepted here, and have no effect.
UNUSED = frozenset(
    """task nextqa_root nextqa_vid_feat avsd_bart_base_config avsd_bart_large_config nextqa_bart_large_config
    output_dir_dstc7 output_dir_dstc8 output_dir_dstc10 output_dir_nextqa start_ckpt_for_generating loads_start_path
    next_logging_pct save_ckpt skip_saving_ckpt stop_epochs stop_epoch resets_min_val_loss restarts uses_new_optimizer
    sets_new_lr expand_rnd dp_type skip_eval print_output eval_first master_port""".split()  # noqa: SIM905
)

# What the published program does unless its settings say otherwise, where our defaults differ.
PUBLISHED_DEFAULTS = Layer(
    "the published program",
    {
        "input": {"alignment": "shortest", "history": 3, "max_length": 1024},
        "decode": {"beams": 5, "max_length": 20, "length_reward": 0.3},
    },
)

# The published program keeps a model file for each size, which also sets the mixer.
_SIZES = {"base": {"every": 2, "mlp_layers": 2}, "large": {"every": 4, "mlp_layers": 1}}


def is_published(preset: Layer) -> bool:
    """Whether a preset was written for the published program, which alone has a use for these names."""
    return not preset.values.keys().isdisjoint({"bart_size", *UNUSED})


def translate(layer: Layer) -> Layer:
    """The same layer with every alias replaced by the setting's own name."""
    origin = layer.origin
    given = layer.values
    if given.get("task", "avsd") != "avsd":
        raise UserError(f"{origin}: task = {given['task']!r} is a preset here: use --model mixer_nextqa.")
    unused = [key for key in given if key in UNUSED]
    if unused:
        log.info("%s: these published settings have no effect here: %s.", origin, ", ".join(unused))

    values = {key: value for key, value in given.items() if key not in ALIASES and key not in UNUSED}
    for alias in given:
        if alias not in ALIASES:
            continue
        name = ALIASES[alias]
        value = _translate_value(alias, given[alias], origin)
        if flatten(values).get(name, value) != value:
            raise UserError(f"{origin}: {alias} and another setting give {name} two different values.")
        values = merge(values, nested(name, value))
    if "bart_size" in given:
        values = merge({"mixer": _SIZES[given["bart_size"]]}, values)
    return Layer(origin, values)


def _translate_value(alias: str, value: Any, origin: str) -> Any:
    """An alias's value, as the setting that it stands for takes it."""
    if alias == "overfit_size" and value == -1:
        return None
    if alias == "bart_size":
        if not isinstance(value, str) or value not in _SIZES:
            raise UserError(f"{origin}: bart_size must be base or large; backbone.name takes any other model.")
        return f"facebook/bart-{value}"
    return value


def with_turn_pickles(settings: Settings) -> Settings:
    """Where a split's dialog file is absent, read the published program's pickles of it instead."""
    dataset = settings.dataset
    if dataset.reader not in ("avsd", "turn_pickles"):
        return settings
    found: dict[str, Path] = {}
    for split in ("train", "val", "test"):
        source = dataset.source(split)
        pickles = settings.processed / f"hist_with_{settings.input.history}_rounds" / split
        if source and source.is_dir():
            found[split] = source
        elif source and not source.exists() and pickles.is_dir():
            log.info("%s is absent, so the %s split is read from the pickles in %s.", source, split, pickles)
            found[split] = pickles
    if not found:
        return settings
    dataset = dataset.model_copy(update={"reader": "turn_pickles", **found})
    return settings.model_copy(update={"dataset": dataset})
