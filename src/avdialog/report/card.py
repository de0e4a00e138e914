"""An export's model card: what the model is, what it was trained on, its scores, and how to use it."""

import re

from avdialog.config.settings import DatasetSettings
from avdialog.files.extracted import describe_origin
from avdialog.report.results import score_table
from avdialog.report.tables import Table, as_markdown, render
from avdialog.runs.checkpoints import read_checkpoint_record
from avdialog.runs.evaluations import current_evaluations
from avdialog.runs.run import Run
from avdialog.tasks import reader_of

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
    if run.settings.losses:
        sentences.append(f"It was trained with losses of its author's own: {_text(', '.join(run.settings.losses))}.")
    return " ".join(sentences)


def _scores(run: Run, checkpoint: str) -> str:
    """The scores of these very weights."""
    sections = []
    for evaluation in current_evaluations(run):
        record = evaluation.record
        if record.checkpoint == checkpoint:
            sections.append(f"### {_text(evaluation.folder.name)}")
            changed = record.changed_settings
            if changed:  # their values may be paths
                names = ", ".join(map(_code, changed))
                sections.append(f"Evaluated with other settings than the model's own: {names}.")
            sections.append(render(score_table(record), "markdown"))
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
    for path in settings.named_code().values():
        notes.append(
            f"It runs the code {_code(path)}, whose file is looked for in this folder first. "
            "Read that before you trust it."
        )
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
