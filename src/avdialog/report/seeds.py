"""Whether runs are seeds of one system: only if all else that shaped them is the same."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.scopes import Scope, diff
from avdialog.errors import some_of
from avdialog.files.formats import fingerprint
from avdialog.runs.backbone import saved_setup, setup_differences
from avdialog.runs.checkpoints import read_checkpoint_record
from avdialog.runs.evaluations import Evaluation
from avdialog.runs.run import Run, is_run

log = logging.getLogger(__name__)

# How the settings begin that an export leaves out.
TRAINING_PLUGINS = (
    "losses.",
    "loss_weights.",
    "callbacks.",
    "rewards.",
    "metrics.",
    "optim.optimizer",
    "train.objective",
    "train.select_by",
)


def group_by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs, with those that differ in their seed alone in one group."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [group for group in groups if _are_all_seeds(group, run)]
        if fitting:
            fitting[0].append(run)
            continue
        for other, *_ in groups:
            # The settings do not show this difference, so it would be a surprise.
            if _changed_settings(other, run) == ["seed"]:
                reason = why_not_seeds(other, run)
                log.warning("%s and %s are not taken as seeds of one system: %s.", other.folder, run.folder, reason)
        groups.append([run])
    return groups


def _are_all_seeds(group: Sequence[Run], run: Run) -> bool:
    return all(why_not_seeds(other, run) is None for other in group)


def name_of_group(group: Sequence[Run]) -> str:
    """What the runs' names share, which may be nothing."""
    if len(group) == 1:
        return group[0].name
    return os.path.commonprefix([run.name for run in group]).rstrip("-_ ")  # noqa: RUF071


def why_not_seeds(first: Run, second: Run) -> str | None:
    """How two runs differ in more than their seed, or None if they do not."""
    changed = _changed_settings(first, second)
    if "seed" not in changed:
        return "they have the same seed"
    changed.remove("seed")
    if changed:
        return f"they differ in {some_of(changed, 3)}"
    if "imported_from" in first.description or "imported_from" in second.description:
        return "the training of an imported run is not known"

    ours = _records(first)
    theirs = _records(second)
    # What an earlier release did not record cannot be compared.
    differing = [what for what in ours if None not in (ours[what], theirs[what]) and ours[what] != theirs[what]]
    if differing:
        return f"they differ in their {', '.join(differing)}"
    differing = setup_differences(saved_setup(first.folder / "backbone"), saved_setup(second.folder / "backbone"))
    if differing:
        return f"their backbones differ in {some_of(differing, 3)}"
    return None


def training_plugins(run: Run) -> str | None:
    """A fingerprint of the settings that an export leaves out. An export has its run's."""
    if run.is_export:
        return run.description.get("training_plugins")
    values = flatten(run.settings.model_dump(mode="json"))
    values["train.select_by"] = run.settings.train.criterion
    return fingerprint({name: values[name] for name in sorted(values) if name.startswith(TRAINING_PLUGINS)})


def is_copy(first: Run, second: Run) -> bool:
    """Whether two folders hold one run: the same description, and the same weights."""
    if first.description != second.description:
        return False
    weights = _weights_record(first)
    return weights is not None and weights == _weights_record(second)


def _weights_record(run: Run) -> dict[str, Any] | None:
    """What the run's usual checkpoint says of itself, if that tells its weights from others."""
    if not {"best", "last"} & set(run.checkpoints):
        return None
    record = read_checkpoint_record(run.checkpoint())
    return record if "checksum" in record or "progress" in record else None


def is_one_seed(evaluations: Sequence[Evaluation]) -> bool:
    """Whether all are of weights that were trained with the same seed, and so cannot show the luck of training."""
    seeds = {_seed_of(evaluation) for evaluation in evaluations}
    return len(seeds) == 1 and None not in seeds


def _seed_of(evaluation: Evaluation) -> int | Path | None:
    """None for a pretrained model. Where its run is not at hand, the evaluation's folder stands in."""
    if evaluation.fact("pretrained"):
        return None
    if is_run(evaluation.folder.parent):
        return Run(evaluation.folder.parent).settings.seed
    details = evaluation.details()
    if details and details.run and is_run(evaluation.folder / details.run):
        return Run(evaluation.folder / details.run).settings.seed
    is_trained = evaluation.summary or (details and details.run)
    return evaluation.folder if is_trained else None


def why_not_alike(first: Evaluation, second: Evaluation) -> str | None:
    """How two runs were evaluated differently, or None if they were not."""
    facts = {"changed_settings": "settings", "data": "dialogs or features", "checkpoint": "checkpoints"}
    for fact, what in facts.items():
        if None not in (first.fact(fact), second.fact(fact)) and first.fact(fact) != second.fact(fact):
            return f"they were evaluated with other {what}"
    return None


def _changed_settings(first: Run, second: Run) -> list[str]:
    return list(diff(first.settings, second.settings, Scope.LEARNING | Scope.BATCHES))


def _records(run: Run) -> dict[str, Any]:
    """What shaped a run beside its settings."""
    description = run.description
    data = description.get("data") or run.progress()  # before 0.3.0, only checkpoints recorded it
    processes = None
    if run.settings.code_that_sees_batches():
        processes = run.progress().get("processes")
    return {
        "training data or steps": data.get("plan"),
        "validation data": data.get("validation"),
        "features": description.get("origins"),
        "backbone's weights": description.get("backbone", {}).get("checksum"),
        "backbone's type": run.backbone_dtype,
        "first weights": description.get("parent"),
        "plugins' code": description.get("code"),
        "settings of training that an export leaves out": training_plugins(run),
        "number of processes": processes,
        "progress": run.unfinished() or "finished",
    }
