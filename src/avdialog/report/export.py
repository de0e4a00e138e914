"""Exporting a run as a folder to share: its weights, tokenizer, settings and a model card."""

import os
import re
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from avdialog.config.settings import DatasetSettings, Settings
from avdialog.files.atomic import replacing, write_json, write_text
from avdialog.files.text import read_own_json
from avdialog.models.checksum import checksum
from avdialog.report.card import model_card
from avdialog.runs.checkpoints import CheckpointRecord, RunRecord, read_checkpoint_record
from avdialog.runs.create import SeenVideos, check_free
from avdialog.runs.leaks import chosen_on
from avdialog.runs.run import Run, warn_of_changed_model_code
from avdialog.runs.weights import read_tensors, write_tensors

LIBRARY_PATH_KEYS = ("name_or_path", "_file", "_path", "_dir")  # how `transformers` ends the names of paths


def export(run: Run, out: Path, checkpoint: str | None = None) -> Path:
    """Write the folder, with no optimiser state, path of this machine, or plugin of training alone."""
    check_free(out)
    weights = run.checkpoint(checkpoint)
    warn_of_changed_model_code(run)
    with replacing(out) as folder:
        _exported_record(run).write(folder / "run.json")
        _write_training_data(run, weights.stem, folder)
        shutil.copytree(run.folder / "backbone", folder / "backbone")
        for path in folder.glob("backbone/*config.json"):
            write_json(path, _library_config(read_own_json(path)))
        _write_weights(weights, folder / "best.safetensors")
        write_text(folder / "README.md", model_card(out.resolve().name, Run(folder), run, weights.stem))
    return out


def _write_weights(checkpoint: Path, out: Path) -> None:
    header = read_checkpoint_record(checkpoint)
    tensors = {name: tensor for name, tensor in read_tensors(checkpoint).items() if not name.startswith("losses.")}
    # Without its losses' weights it is still the same model, which a table must count once.
    weights = header.checksum if header.complete else checksum(tensors.values())
    write_tensors(out, tensors, CheckpointRecord(checksum=weights, complete=header.complete, progress=None, mean_of={}))


def _exported_record(run: Run) -> RunRecord:
    """The run's record, with the same experiment, although some of its settings are left out."""
    settings = _without_training_plugins(run.settings)
    _shorten_paths(settings, run.settings)
    settings["dataset"]["allow_overlap"] = False  # that is for each user to say
    origins = {}
    for name, origin in run.origins.items():
        origins[name] = origin and origin.at(_shortened(origin.model))
    record = run.record.model_copy()
    record.settings = Settings.model_validate(settings)
    record.origins = origins
    record.exported = True
    record.unfinished = run.unfinished()
    return record


def _without_training_plugins(settings: Settings) -> dict[str, Any]:
    """The settings, without those that would make a user trust code which answering does not need."""
    values = settings.model_dump(mode="json", exclude={"losses", "callbacks", "metrics", "runs", "processed", "wandb"})
    for name in settings.rewards:
        if f"rewards.{name}" in settings.named_code():
            del values["rewards"][name]
            values["reward_weights"].pop(name, None)
    values["loss_weights"] = {
        name: weight for name, weight in settings.loss_weights.items() if name not in settings.losses
    }
    if settings.train.select_by in settings.metrics:
        del values["train"]["select_by"]
    if "train.objective" in settings.named_code():
        del values["train"]["objective"]
        del values["train"]["objective_options"]
    del values["optim"]["optimizer"]
    del values["optim"]["optimizer_options"]
    return values


def _shorten_paths(values: dict[str, Any], settings: Settings) -> None:
    """Shorten the settings that are paths, in place. Any other text stays, whatever it looks like."""
    _shorten_dataset(values["dataset"], settings.dataset)
    for name, dataset in settings.mixture.items():
        _shorten_dataset(values["mixture"][name], dataset)
    for stream in values["streams"].values():
        for key in ("path", "test_path"):
            if stream[key] and _leads_out(stream[key]):
                stream[key] = "{features}/" + _shortened(stream[key])
        stream["projection_options"] = _plugin_options(stream["projection_options"])
        stream["pattern"] = _shortened(stream["pattern"])
    for extractor in values["extract"].values():
        extractor["model"] = _shortened(extractor["model"])
        extractor["speech_detector"] = _shortened(extractor["speech_detector"])
    if settings.train.init_from:
        values["train"]["init_from"] = _shortened(values["train"]["init_from"])
    values["backbone"]["name"] = _shortened(settings.backbone.name)
    values["backbone"]["config"] = _library_config(values["backbone"]["config"])
    for key in ("kind_options", "selector_options", "gnn_options"):
        values["mixer"][key] = _plugin_options(values["mixer"][key])


def _shorten_dataset(values: dict[str, Any], dataset: DatasetSettings) -> None:
    for name, value in dataset:
        if isinstance(value, Path):
            values[name] = _shortened(values[name])


def _library_config(config: dict[str, Any]) -> dict[str, Any]:
    shortened = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            shortened[key] = _library_config(value)
        elif isinstance(value, str) and key.endswith(LIBRARY_PATH_KEYS):
            shortened[key] = _shortened(value)
    return shortened


def _plugin_options(value: Any) -> Any:
    """A plugin's options have no declared kind, so a text is a path only if it names a place on this machine."""
    if isinstance(value, dict):
        return {key: _plugin_options(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_plugin_options(entry) for entry in value]
    if isinstance(value, str) and _names_a_place(value):
        return _shortened(value)
    return value


def _names_a_place(text: str) -> bool:
    """Whether there is such a file or folder, or at least the folder that it would be in."""
    # Unlike those of pathlib, these functions never raise.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return True
    # Any word after a slash would be in the root, and any after "../" in the folder above.
    return path.parent.name not in ("", "..") and os.path.isdir(path.parent)  # noqa: PTH112


def _shortened(path: str) -> str:
    """The path's last part, if it leads out of the workspace."""
    if not _leads_out(path):
        return path
    return PureWindowsPath(path).name or path  # it knows both kinds of slash


def _leads_out(path: str) -> bool:
    return bool(re.match(r"[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]", os.path.normpath(path)))


def _write_training_data(run: Run, checkpoint: str, folder: Path) -> None:
    """The names of the training videos, and only such training text as the run could not answer without."""
    videos = run.training_videos()
    if videos is not None:
        SeenVideos(videos, chosen_on(run, checkpoint), inherited={}).write(folder)
    dataset = run.settings.dataset
    if run.settings.decode.method == "choose":
        write_json(folder / "answer_sets.json", {dataset.reader: run.answers_of(dataset)})
    elif run.settings.decode.needs_training_answers:
        write_json(folder / "training_answers.json", run.training_answers())
