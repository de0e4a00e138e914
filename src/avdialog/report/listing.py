"""The list of runs and baselines: how far each is, its scores, and the settings in which the runs differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.settings import GENERATION_LOSS
from avdialog.lists import OneOrMore, as_list
from avdialog.report.render import Table, label_of, points
from avdialog.runs.evaluations import (
    Evaluation,
    by_split,
    current_evaluations,
    name_with_checkpoint,
    name_with_history,
    name_with_limit,
    runs_and_baselines,
)
from avdialog.runs.run import Run, read_metrics

Described = dict[str, Any]  # one entry of `avdialog runs --json`


def list_runs(places: OneOrMore[Run | str | Path] = ()) -> list[Described]:
    """Describe runs and baselines, or those in some folders; by default, in `models`."""
    places = as_list(places or "models")
    runs, baselines = runs_and_baselines(Path(place).expanduser() for place in places)
    all_settings = _differing_settings(runs)
    described = [_describe(run, settings) for run, settings in zip(runs, all_settings, strict=True)]
    no_settings = dict.fromkeys(all_settings[0]) if runs else {}
    for folder in baselines:
        about: Described = {"run": str(folder), "state": "pretrained", "step": None, "steps": None, "best": {}}
        scores = {_in_full(name, each): _main_score(each) for name, each in by_split(folder).items()}
        described.append(about | {"scores": scores, "settings": no_settings})
    return described


def _describe(run: Run, settings: dict[str, Any]) -> Described:
    records = read_metrics(run.folder)
    train = run.settings.train
    key = f"val/{train.criterion}"
    values = [record[key] for record in records if key in record]
    best = {}
    if values:
        best[train.criterion] = max(values) if train.selects_by_score else min(values)
    scores = {}
    for evaluation in current_evaluations(run):
        name = _in_full(name_with_checkpoint(evaluation, run), evaluation)
        scores[name] = _main_score(evaluation)
    return {
        "run": str(run.folder),
        "state": run.state,
        "step": records[-1]["step"] if records else None,
        "steps": run.record.total_steps,
        "best": best,
        "scores": scores,
        "settings": settings,
    }


def _in_full(name: str, evaluation: Evaluation) -> str:
    return name_with_limit(name_with_history(name, evaluation), evaluation)


def _main_score(evaluation: Evaluation) -> dict[str, float]:
    record = evaluation.record
    return {record.main_metric: record.scores[record.main_metric]}


def _differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    flat = [flatten(run.settings.model_dump(mode="json", exclude={"wandb"})) for run in runs]
    every_name = dict.fromkeys(name for settings in flat for name in settings)
    differing = [name for name in every_name if any(settings.get(name) != flat[0].get(name) for settings in flat)]
    return [{name: settings.get(name) for name in differing} for settings in flat]


def runs_table(described: list[Described], most_settings: int | None = None) -> Table:
    """The runs as rows. Of the settings, those come first that every run has and that tell most runs apart."""
    trained = [run for run in described if run["state"] != "pretrained"]

    def rank(name: str) -> tuple[bool, int]:
        values = [run["settings"][name] for run in trained]
        return None in values, -len({str(value) for value in values})

    shown = sorted(described[0]["settings"], key=rank)[:most_settings]
    results = [_result_cells(run) for run in described]
    header = list(dict.fromkeys(column for cells in results for column in cells))
    rows = []
    for run, cells in zip(described, results, strict=True):
        values = [cells.get(column) for column in header] + [run["settings"][name] for name in shown]
        rows.append(["" if value is None else str(value) for value in values])
    return Table(header + shown, rows)


def _result_cells(run: Described) -> dict[str, Any]:
    cells = {"run": run["run"], "state": run["state"], "step": run["step"], "of": run["steps"]}
    for name, value in run["best"].items():
        cells[f"best val {name}"] = f"{value:.4g}" if name == GENERATION_LOSS else points(value)
    for evaluation, scores in run["scores"].items():
        for metric, value in scores.items():
            cells[f"{evaluation} {label_of(metric)}"] = points(value)
    return cells
