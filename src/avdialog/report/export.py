"""Exporting a run as a folder to share: its weights, tokenizer, settings and a model card."""

import json
import re
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from avdialog.files.atomic import replacing, write_json, write_text
from avdialog.files.extracted import describe_origin
from avdialog.files.formats import stamp
from avdialog.files.tables import is_table
from avdialog.report.tables import Table, render, score_table
from avdialog.runs.run import Run, check_free
from avdialog.runs.weights import read_progress, read_tensors, write_checkpoint

CARD = """\
---
library_name: avdialog
tags: [audio-visual-dialog{tags}]
---

# {name}

An audio-visual dialog model on `{backbone}`, trained with avdialog {version}. {state}
It reads {streams}. `run.json` has all its settings.

## Data

{data}

{recipe}

## Scores

{scores}

## Use

With this folder, or its name on the Hugging Face hub, as `MODEL`:

```sh
avdialog chat --run MODEL{flags} --video {video}
{extract}avdialog evaluate --run MODEL{flags} --out results dataset.test=YOUR_DIALOGS dataset.features=YOUR_FEATURES
```
{notes}"""


def export(run: Run, out: Path, checkpoint: str | None = None) -> Path:
    """Write the folder, with no optimiser state, training text, path of this machine, or plugin of training alone."""
    check_free(out)
    weights = run.checkpoint(checkpoint)
    settings = run.settings.model_dump(
        mode="json", exclude={"losses", "callbacks", "metrics", "runs", "processed", "wandb"}
    )
    settings["loss_weights"] = {
        name: w for name, w in run.settings.loss_weights.items() if name not in run.settings.losses
    }
    if settings["train"]["select_by"] in run.settings.metrics:
        del settings["train"]["select_by"]
    settings["optim"] |= {"optimizer": "adamw", "optimizer_options": {}}
    for stream in settings["streams"].values():
        stream |= {
            k: f"{{features}}/{_without_paths(stream[k])}" for k in ("path", "test_path") if _leads_out(stream[k])
        }
    facts = {"settings": settings, "exported": True, "unfinished": run.unfinished()}
    with replacing(out) as draft:
        write_json(draft / "run.json", _without_paths(run.description | stamp("run") | facts))
        write_json(draft / "training_videos.json", run.training_videos())
        if run.settings.decode.method == "choose":  # it could not answer without them
            write_json(draft / "answer_sets.json", {run.settings.dataset.reader: run.answers_of(run.settings.dataset)})
        shutil.copytree(run.folder / "backbone", draft / "backbone")
        for path in draft.glob("backbone/*config.json"):
            write_json(path, _without_paths(json.loads(path.read_bytes())))
        tensors = {name: tensor for name, tensor in read_tensors(weights).items() if not name.startswith("losses.")}
        write_checkpoint(draft / "best.safetensors", tensors, {})
        summaries = {
            name: summary for name, summary in run.evaluations().items() if summary.get("checkpoint") == weights.stem
        }
        write_text(draft / "README.md", model_card(out.resolve().name, Run(draft), summaries, _recipe(run, weights)))
    return out


def _without_paths(value: Any) -> Any:
    """The value with each path that leads out of the workspace cut to its last part."""
    if isinstance(value, dict):
        return {key: _without_paths(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [*map(_without_paths, value)]
    return PureWindowsPath(value).name if _leads_out(value) else value


def _leads_out(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"(/|~|(\./)?\.\./|[A-Za-z]:[\\/])\S", value))


def _recipe(run: Run, weights: Path) -> str:
    """What the card says of the training, which the exported settings no longer tell."""
    step, parent = read_progress(weights).get("step"), run.settings.train.init_from
    sentences = [
        step and f"These are the weights after step {step}.",
        parent and f"Training began from the run `{parent.name}`, whose data is not listed here.",
        run.settings.losses and f"It was trained with losses of its author's own: {', '.join(run.settings.losses)}.",
    ]
    return " ".join(str(sentence) for sentence in sentences if sentence)


def model_card(name: str, run: Run, summaries: dict[str, dict[str, Any]], recipe: str) -> str:
    settings, code = run.settings, run.settings.named_code()
    extracts = settings.streams and all(map(run.origins.get, settings.streams))
    streams = [
        f"`{stream}`, {describe_origin(run.origins[stream]) if run.origins.get(stream) else 'rows'} of width {s.width}"
        for stream, s in settings.streams.items()
    ]
    data = [
        [
            d.train.name,
            "table" if d.reader == "avsd" and is_table(d.train) else d.reader,
            f"{d.holdout:g} of its videos" if d.holdout else d.val.name if d.val else "nothing",
        ]
        for d in settings.datasets.values()
    ]
    scores = [
        f"### {split}\n\n{render(score_table(summary), 'markdown')}\n\nSignature: `{summary['signature']}`"
        for split, summary in summaries.items()
    ]
    notes = [
        f"\nIt runs the code `{path}`, which is not in this folder. Read that before you trust it.\n"
        for path in code.values()
    ]
    if columns := settings.dataset.columns.model_dump(exclude_defaults=True):
        listed = render(
            Table(["setting", "column"], [[f"dataset.columns.{k}", v or ""] for k, v in columns.items()]), "markdown"
        )
        notes.append(f"\nUnless you set others, it reads a table by these columns:\n\n{listed}\n")
    if settings.backbone.lora.rank:
        notes.append("\nIt holds LoRA adapters only, and needs its backbone: `backbone.name=…` says where that is.\n")
    flags = " --trust-code" * bool(code)
    return CARD.format(
        tags=", mst-mixer" * (settings.mixer.kind == "mst"),
        name=name,
        backbone=settings.backbone.name,
        version=run.description["versions"]["avdialog"],
        state=f"Its training is unfinished: it stopped after {run.unfinished()}." if run.unfinished() else "",
        streams="; ".join([*streams, "the dialog"]),
        data=render(Table(["trained on", "reader", "validated on"], data), "markdown"),
        scores="\n\n".join(["Scores × 100, with bootstrap intervals over videos.", *scores])
        if scores
        else "Not evaluated.",
        flags=flags,
        extract=f"avdialog extract YOUR_VIDEOS --run MODEL{flags} --out YOUR_FEATURES\n" * bool(extracts),
        video="clip.mp4" if extracts else "VIDEO_NAME --features YOUR_FEATURES",
        recipe=recipe,
        notes="".join(notes),
    )
