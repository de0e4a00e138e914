"""What must hold before a run is used: settings that it can follow, and features that suit it."""

import logging
from collections.abc import Mapping
from pathlib import Path

from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import Settings
from avdialog.errors import UserError, some_of
from avdialog.files.extracted import TRANSCRIPT, Origin, describe_origin, is_same_origin
from avdialog.runs.run import Run

log = logging.getLogger(__name__)


def check_overrides(run: Run, settings: Settings) -> None:
    """Refuse changed settings that a trained model cannot follow, and name those that only training reads."""
    changes = diff(run.settings, settings, Scope.ANSWERS | Scope.SCORES)
    fixed = ["backbone.pretrained"]
    if not run.settings.backbone.lora.rank:  # a LoRA run loads its backbone by name, and that may have moved
        fixed.append("backbone.name")
    for name in fixed:
        if name in changes:
            raise UserError(
                f"{run.folder} has its own weights, from {name} = {changes[name].before}, so that cannot change."
            )
    if list(settings.streams) != list(run.settings.streams):
        raise UserError(
            f"{run.folder} was trained on the streams {', '.join(run.settings.streams) or '(none)'}. "
            "To mask some, name the others in dataset.streams."
        )
    if "dataset.val" in changes and settings.dataset.val and settings.dataset.holdout:
        raise UserError(f"{run.folder} validates on held-out videos. To use dataset.val, add dataset.holdout=0.")
    # The CPU speed-ups change rounding, which only training amplifies, but answering uses them too.
    unused = diff(run.settings, settings, Scope.LEARNING).keys() - changes.keys() - {"cpu_speedups"}
    if unused:
        log.warning("Only training reads these settings, so they change nothing here: %s.", some_of(sorted(unused)))


def check_origins(run: Run, found: Mapping[str, Origin | None], place: object) -> None:
    """Refuse features of another origin: at the same width, their answers would look right and mean nothing."""
    for name, origin in found.items():
        if name == TRANSCRIPT and name not in run.origins:
            continue  # a run that was trained on captions may be given any transcript in their place
        expected = run.origins.get(name)
        if run.is_export and expected and origin and expected.model == Path(origin.model).name:
            expected = expected.at(origin.model)  # an export keeps only the name of a model's folder
        if not is_same_origin(origin, expected):
            raise UserError(
                f"{run.folder} was trained on {describe_origin(run.origins.get(name))} as its stream {name}, "
                f"but {place} has {describe_origin(origin)}. Give it features that were made the same way."
            )
