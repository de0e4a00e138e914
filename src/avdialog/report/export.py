"""Exporting a run as a folder to share: its weights, tokenizer, settings, code and a model card."""

import logging
import os
import re
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from avdialog.config.carried import is_carried, top_level
from avdialog.config.hocon import merge
from avdialog.config.load import override_layer
from avdialog.config.settings import DatasetSettings, Settings
from avdialog.data.extracted import describe_origin
from avdialog.files.atomic import replacing, write_json, write_text
from avdialog.files.formats import fingerprint
from avdialog.files.text import read_own_json
from avdialog.models.build import checksum
from avdialog.report.render import Table, as_markdown, dialog_notes, render, score_table
from avdialog.runs.code import carry_code, notebook_fingerprints
from avdialog.runs.evaluations import current_evaluations
from avdialog.runs.leaks import chosen_on
from avdialog.runs.run import Run, SeenVideos, as_run, check_free, warn_of_changed_model_code
from avdialog.runs.run_records import CheckpointRecord, RunRecord, read_checkpoint_record
from avdialog.runs.siblings import other_settings
from avdialog.runs.weights import read_tensors, write_tensors
from avdialog.tasks import reader_of

log = logging.getLogger(__name__)

LIBRARY_PATH_KEYS = ("name_or_path", "_file", "_path", "_dir")  # how `transformers` ends the names of paths


def export(run: Run | str | Path, out: str | Path, checkpoint: str | None = None, *, trust_code: bool = False) -> Path:
    """Write the folder, with no optimiser state, path of this machine, or plugin of training alone."""
    run = as_run(run, trust_code)
    out = Path(out).expanduser()
    check_free(out)
    weights = run.checkpoint(checkpoint)
    warn_of_changed_model_code(run)
    with replacing(out) as folder:
        record = _exported_record(run, weights, carry_code(run, folder))
        record.code = record.code | notebook_fingerprints(record, folder)
        record.write(folder / "run.json")
        _write_training_data(run, weights.stem, record.settings.dataset.reader, folder)
        shutil.copytree(run.folder / "backbone", folder / "backbone")
        for path in folder.glob("backbone/*config.json"):
            write_json(path, _library_config(read_own_json(path)))
        _write_weights(weights, folder / "best.safetensors")
        write_text(folder / "README.md", model_card(out.resolve().name, Run(folder), run, weights.stem))
    code = _code_files(out)
    if code:
        log.warning("The export holds your code, so read it before you share it: %s.", ", ".join(code))
    return out


def _code_files(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.py"))


def _write_weights(checkpoint: Path, out: Path) -> None:
    header = read_checkpoint_record(checkpoint)
    tensors = {name: tensor for name, tensor in read_tensors(checkpoint).items() if not name.startswith("losses.")}
    # Without its losses' weights it is still the same model, which a table must count once.
    weights = header.checksum if header.complete else checksum(tensors.values())
    write_tensors(out, tensors, CheckpointRecord(checksum=weights, complete=header.complete, progress=None, mean_of={}))


def _exported_record(run: Run, weights: Path, code_paths: dict[str, str]) -> RunRecord:
    """The run's record, with the same experiment, although some of its settings are left out."""
    settings = _without_training_plugins(run.settings)
    _shorten_paths(settings, run.settings)
    settings = merge(settings, override_layer(code_paths).values)
    settings["dataset"]["allow_overlap"] = False  # that is for each user to say
    origins = {}
    for name, origin in run.origins.items():
        origins[name] = origin and origin.at(_shortened(origin.model))
    record = run.record.model_copy()
    record.settings = Settings.model_validate(settings)
    record.origins = origins
    record.exported = True
    if weights.stem not in ("best", "last") or (weights.stem == "last" and "best" in run.checkpoints):
        # Every export's checkpoint is named `best`, so nothing else would keep it from being another's seed.
        averaged = sorted(read_checkpoint_record(weights).mean_of)
        record.experiment = fingerprint([record.experiment, weights.stem, averaged])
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
    values["backbone"]["family_options"] = _plugin_options(values["backbone"]["family_options"])
    values["modules"] = _plugin_options(values["modules"])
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


def _write_training_data(run: Run, checkpoint: str, reader: str, folder: Path) -> None:
    """The names of the training videos, and only such training text as the run could not answer without."""
    videos = run.training_videos()
    if videos is not None:
        SeenVideos(videos, chosen_on(run, checkpoint), inherited={}).write(folder)
    dataset = run.settings.dataset
    if run.settings.decode.method == "choose":
        write_json(folder / "answer_sets.json", {reader: run.answers_of(dataset)})
    elif run.settings.decode.needs_training_answers:
        write_json(folder / "training_answers.json", run.training_answers())


# An export's model card: what the model is, what it was trained on, its scores, and how to use it.

CARD = """\
---
library_name: avdialog
tags: [{tags}]
---

# {name}

An audio-visual dialog model {backbone}, trained with avdialog {version}. {state}
It reads {streams}. `run.json` has all its settings.

## Data

{data}

{recipe}

## Scores

{scores}

## Use

With this folder, or its name on the Hugging Face hub, as `MODEL`:

```sh
{commands}
```
{notes}"""


def model_card(name: str, exported: Run, original: Run, checkpoint: str) -> str:
    """The card of a checkpoint of the `original` run. Paths come from the export, which has no private ones."""
    settings = exported.settings
    tags = ["audio-visual-dialog"]
    if settings.mixer.kind == "mst":
        tags.append("mst-mixer")
    unfinished = exported.unfinished()
    data = Table(["trained on", "reader", "validated on"], [_data_row(each) for each in settings.datasets.values()])
    return CARD.format(
        tags=", ".join(tags),
        name=_text(name),
        backbone=_backbone(exported),
        version=exported.record.versions["avdialog"],
        state=f"Its training is unfinished: it stopped after {unfinished}." if unfinished else "",
        streams=_streams(exported),
        data=render(data, "markdown"),
        recipe=_recipe(original, checkpoint),
        scores=_scores(original, checkpoint),
        commands=_commands(exported),
        notes="".join(f"\n{note}\n" for note in _notes(exported)),
    )


def _text(text: str) -> str:
    return as_markdown(" ".join(text.split()))


def _code(text: str) -> str:
    """The text as inline code, inside more backticks than it holds in a row."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest + 1)
    padding = " " if longest else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _backbone(run: Run) -> str:
    name = _code(run.settings.backbone.name)
    if run.settings.backbone.family and not run.record.backbone_checksum:
        return f"as the class {_code(run.settings.backbone.family)}, with the tokenizer of {name}"
    if run.settings.train.init_from or run.record.imported_from:  # its first weights were another's
        return f"with the architecture of {name}"
    if not run.settings.backbone.pretrained:
        return f"with the architecture of {name} but none of its weights, begun from random ones"
    return f"on {name}"


def _streams(run: Run) -> str:
    parts = []
    for name, stream in run.settings.streams.items():
        origin = run.origins.get(name)
        parts.append(f"`{name}`, {_text(describe_origin(origin)) if origin else 'rows'} of width {stream.width}")
    return "; ".join([*parts, "the dialog"])


def _data_row(dataset: DatasetSettings) -> list[str]:
    validated_on = dataset.val.name if dataset.val else "nothing"
    if dataset.holdout:
        validated_on = f"{dataset.holdout:g} of its videos"
    return [dataset.train.name if dataset.train else "", reader_of(dataset, "train"), validated_on]


def _recipe(run: Run, checkpoint: str) -> str:
    """What the exported settings no longer tell of the training."""
    sentences = []
    header = read_checkpoint_record(run.path(checkpoint))
    if header.progress:
        sentences.append(f"These are the weights after step {header.progress.step}.")
    averaged = [step for step in header.mean_of.values() if step]
    if averaged and len(averaged) == len(header.mean_of):
        sentences.append(f"These are the mean of the weights after steps {', '.join(map(str, sorted(averaged)))}.")
    parent = run.settings.train.init_from
    if parent:
        sentences.append(f"Training began from the run {_code(parent.name)}, whose data is not listed here.")
    objective = run.settings.train.objective
    if objective != "supervised":
        rewards = ", ".join(reward.path for reward in run.settings.rewards.values())
        sentences.append(
            f"Its objective was {_code(objective)}{f', on the rewards {_code(rewards)}' if rewards else ''}."
        )
    for name, module in run.settings.modules.items():
        sentences.append(f"Its module {_code(name)} is {_code(module.path.rpartition('.')[2])}.")
    if run.settings.input.window:
        sentences.append(f"A question with a time gets the {run.settings.input.window:g} seconds before it.")
    if run.settings.losses:
        sentences.append(f"It was trained with losses of its author's own: {_text(', '.join(run.settings.losses))}.")
    return " ".join(sentences)


def _scores(run: Run, checkpoint: str) -> str:
    """The scores of these very weights."""
    sections = []
    for evaluation in current_evaluations(run):
        record = evaluation.record
        if record.checkpoint == checkpoint and not record.limit:
            sections.append(f"### {_text(evaluation.folder.name)}")
            if record.protocol.history == "own":
                sections.append("With own history: the earlier turns had the model's own answers.")
            changed = other_settings(record.changed_settings)
            if changed:  # their values may be paths
                names = ", ".join(map(_code, changed))
                sections.append(f"Evaluated with other settings than the model's own: {names}.")
            sections.append(render(score_table(record), "markdown"))
            sections += dialog_notes(record.scores)
            sections.append(f"Signature: {_code(record.signature)}")
    if not sections:
        return "Not evaluated."
    return "\n\n".join(["Scores × 100, with bootstrap intervals over videos.", *sections])


def _commands(run: Run) -> str:
    model = "--run MODEL --trust-code" if run.settings.named_code() else "--run MODEL"
    evaluate = f"avdialog evaluate {model} --out results dataset.test=YOUR_DIALOGS dataset.features=YOUR_FEATURES"
    if run.settings.dataset.test_turns:  # the export has it anyway, and it changes the scores
        evaluate += f" dataset.test_turns={run.settings.dataset.test_turns}"
    can_extract = run.settings.streams and all(run.origins.get(name) for name in run.settings.streams)
    if not can_extract:
        return f"avdialog chat {model} --video VIDEO_NAME --features YOUR_FEATURES\n{evaluate}"
    extract = f"avdialog extract YOUR_VIDEOS {model} --out YOUR_FEATURES"
    return f"avdialog chat {model} --video clip.mp4\n{extract}\n{evaluate}"


def _notes(run: Run) -> list[str]:
    settings = run.settings
    notes = []
    files = _code_files(run.folder)
    if files:
        notes.append(f"It runs its author's code. Read that before you trust it: {', '.join(map(_code, files))}.")
    for path in dict.fromkeys(settings.named_code().values()):
        if not is_carried(path):
            notes.append(f"It names the code {_code(path)}, so you need {_code(top_level(path))}, which is not here.")
    columns = settings.dataset.columns.model_dump(exclude_defaults=True)
    if columns:
        rows = [[f"dataset.columns.{setting}", column or ""] for setting, column in columns.items()]
        listed = render(Table(["setting", "column"], rows), "markdown")
        notes.append(f"Unless you set others, it reads a table by these columns:\n\n{listed}")
    if settings.backbone.lora.rank and settings.backbone.pretrained:
        revision = run.record.backbone_revision
        at = f", at the revision {_code(revision)}" if revision else ""
        notes.append(f"It holds LoRA adapters only, and needs its backbone{at}: `backbone.name=…` says where that is.")
    return notes
