"""Whether runs are seeds of one system: only if all else that shaped them is the same."""

import filecmp
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

from avdialog.config.experiment import SHAPING_ENTRIES, SHAPING_SETTINGS, orders_of, saved_setup
from avdialog.config.scopes import diff
from avdialog.errors import some_of
from avdialog.runs.run import Run

log = logging.getLogger(__name__)


def group_by_seed(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs, with those that differ in their seed alone in one group."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [group for group in groups if not any(why_not_seeds(other, run) for other in group)]
        if fitting:
            fitting[0].append(run)
            continue
        for other, *_ in groups:
            # The settings do not show this difference, so it would be a surprise.
            if list(diff(other.settings, run.settings, SHAPING_SETTINGS)) == ["seed"]:
                reason = why_not_seeds(other, run)
                log.warning("%s and %s are not taken as seeds of one system: %s.", other.folder, run.folder, reason)
        groups.append([run])
    return groups


def name_of_group(group: Sequence[Run]) -> str:
    """What the runs' names share, which may be nothing."""
    if len(group) == 1:
        return group[0].name
    return os.path.commonprefix([run.name for run in group]).rstrip("-_ ")  # noqa: RUF071


def why_not_seeds(first: Run, second: Run) -> str | None:
    """How two runs differ in more than their seed, or None if they do not."""
    if first.settings.seed == second.settings.seed:
        return "they have the same seed"
    if first.record.experiment != second.record.experiment:
        return _how_experiments_differ(first, second)
    if first.record.imported_from or second.record.imported_from:
        return "the training of an imported run is not known"
    if first.unfinished() != second.unfinished():
        return "they differ in their progress"
    return None


def _how_experiments_differ(first: Run, second: Run) -> str:
    settings = [name for name in diff(first.settings, second.settings, SHAPING_SETTINGS) if name != "seed"]
    if settings:
        return f"they differ in {some_of(settings, 3)}"
    entries = [SHAPING_ENTRIES[name] for name in _differing(dict(first.record), dict(second.record), SHAPING_ENTRIES)]
    if entries:
        return f"they differ in their {', '.join(entries)}"
    ours = saved_setup(first.folder / "backbone")
    theirs = saved_setup(second.folder / "backbone")
    setup = _differing(ours, theirs, ours | theirs)
    if setup:
        return f"their backbones differ in {some_of(setup, 3)}"
    if orders_of(first.settings) != orders_of(second.settings):
        return "they differ in the order of their plugins"
    return "they differ in something that their folders no longer show, such as what an export leaves out"


def _differing(first: dict[str, Any], second: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [name for name in names if first.get(name) != second.get(name)]


def is_copy(first: Run, second: Run) -> bool:
    """Whether two folders hold one run: the same record, and the same weights."""
    have_weights = all({"best", "last"} & set(run.checkpoints) for run in (first, second))
    if first.record != second.record or not have_weights:
        return False
    return filecmp.cmp(first.checkpoint(), second.checkpoint(), shallow=False)
