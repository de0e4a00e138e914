"""Finding the run that a command means."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from avdialog.errors import UserError, some_of
from avdialog.runs.evaluations import Evaluation, is_baseline
from avdialog.runs.run import Run, is_run, runs_in

log = logging.getLogger(__name__)


def named_run(folder: Path) -> Run:
    """The run in the folder. A preset's name also stands for its only run, whose tag ends in a hash of overrides."""
    tag = re.compile(re.escape(folder.name) + "-[0-9a-f]{6}")
    hashed = [run for run in runs_in(folder.parent) if tag.fullmatch(run.name)]
    if folder.exists() or len(hashed) != 1:
        return Run(folder)
    log.info("Using %s, the only run of %s.", hashed[0], folder.name)
    return Run(hashed[0])


def only_run(root: Path) -> Run:
    folders = runs_in(root)
    if not folders:
        raise UserError(f"There is no run in {root}. Train one, name one with --run, or try `avdialog demo`.")
    if len(folders) > 1:
        raise UserError(f"There are several runs; choose one with --run: {some_of(folders, 30)}.")
    return Run(folders[0])


def runs_and_baselines(places: Iterable[Path]) -> tuple[list[Run], list[Path]]:
    """The runs and the baselines' folders that the places are or hold. One that is named twice comes once."""
    folders = []
    for place in places:
        baselines = [folder for folder in sorted(place.glob("pretrained-*")) if is_baseline(folder)]
        inside = [] if is_run(place) else runs_in(place) + baselines
        folders += inside or [place]
    runs = []
    baselines = []
    for folder in each_once(folders):
        if is_baseline(folder):
            baselines.append(folder)
        else:
            runs.append(Run(folder))
    return runs, baselines


def name_with_checkpoint(evaluation: Evaluation, run: Run) -> str:
    """The name of an evaluation's folder, with its checkpoint if that is an unusual one which --out has hidden."""
    name = evaluation.folder.name
    checkpoint = evaluation.record.checkpoint
    usual = [None, "best"]  # even if its file has since been deleted
    if "best" not in run.checkpoints:
        usual.append("last")
    if checkpoint in usual or f"-{checkpoint}-" in f"-{name}-":
        return name
    return f"{name}-{checkpoint}"


def each_once(paths: Iterable[Path]) -> list[Path]:
    """The paths, without those that lead to the same place as an earlier one."""
    found: dict[Path, Path] = {}
    for path in paths:
        found.setdefault(path.resolve(), path)
    return list(found.values())
