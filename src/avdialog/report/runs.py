"""Many runs at once: the list of them, and the table for a paper."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.settings import FREE_ON_RESUME
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint, read_stamped
from avdialog.files.text import read_json
from avdialog.models.mst_mixer import GENERATION
from avdialog.report.tables import Table, bracketed, label_of, points
from avdialog.runs.run import Run, read_metrics
from avdialog.scoring.statistics import Scored
from avdialog.tasks import open_references
from avdialog.tasks.base import Scorer

Systems = dict[str, list[Run]]  # runs that differ in their seed alone, by name


def describe_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's state, progress, best validation value and scores, and the settings in which the runs differ."""
    described = []
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        records, criterion = read_metrics(run.folder), run.settings.train.select_by
        values = [record[f"val/{criterion}"] for record in records if f"val/{criterion}" in record]
        best = {criterion: (min if criterion == GENERATION else max)(values)} if values else {}
        progress = {"step": records[-1]["step"] if records else None, "steps": run.description.get("total_steps")}
        scores = {
            name: {main_metric(summary): summary["scores"][main_metric(summary)]}
            for name, summary in run.evaluations().items()
        }
        described.append(
            {
                "run": str(run.folder),
                "state": run.state,
                **progress,
                "best": best,
                "scores": scores,
                "settings": settings,
            }
        )
    return described


def main_metric(summary: dict[str, Any]) -> str:
    return summary.get("main_metric") or ("CIDEr" if "CIDEr" in summary["scores"] else next(iter(summary["scores"])))


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    flat = [flatten(run.settings.model_dump(mode="json", exclude={"wandb"})) for run in runs]
    keys = [
        key for key in dict.fromkeys(itertools.chain(*flat)) if any(each.get(key) != flat[0].get(key) for each in flat)
    ]
    return [{key: each.get(key) for key in keys} for each in flat]


def runs_table(described: list[dict[str, Any]]) -> Table:
    rows = [
        {"run": run["run"], "state": run["state"], "step": run["step"], "of": run["steps"]}
        | {f"best val {label}": f"{v:.4g}" if label == GENERATION else points(v) for label, v in run["best"].items()}
        | {f"{name} {label_of(m)}": points(v) for name, scores in run["scores"].items() for m, v in scores.items()}
        for run in described
    ]
    header = [*dict.fromkeys(itertools.chain(*rows))]
    cells = [[*map(row.get, header), *run["settings"].values()] for row, run in zip(rows, described, strict=True)]
    return Table(
        [*header, *described[0]["settings"]], [["" if cell is None else str(cell) for cell in row] for row in cells]
    )


def by_seed(runs: Sequence[Run]) -> Systems:
    """The runs, with those that differ in their seed alone as one system, named by what their folders' names share."""
    groups: dict[str, list[Run]] = {}
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        # The batch size stays in: it can set the size of a step, and a loss's negatives.
        free = ("seed", *(name for name in FREE_ON_RESUME if name not in ("train.batch_size", "train.accumulation")))
        learned = fingerprint({key: value for key, value in settings.items() if not key.startswith(free)})
        imported = "total_steps" not in run.description and not read_metrics(run.folder)
        repeated = any(other.settings.seed == run.settings.seed for other in groups.get(learned, ()))
        groups.setdefault(str(run.folder) if imported or repeated else learned, []).append(run)
    systems: Systems = {}
    for group in groups.values():
        names = [run.folder.resolve().name for run in group]
        name = os.path.commonprefix(names).rstrip("-_ ") if len(names) > 1 else names[0]  # noqa: RUF071
        systems[name if name and name not in systems else str(group[0].folder)] = group
    return systems


def rescore(evaluation: Path, meteor: bool, scorer: Scorer | None = None) -> Scored:
    """An evaluation's answers scored again, with its caveats: by `scorer`, or else by the references that it used."""
    summary = read_stamped(evaluation / "scores.json", "scores") if (evaluation / "scores.json").exists() else {}
    if scorer is None:
        if not (used := summary.get("references")):
            raise UserError(f"{evaluation} records no references. Name them with --references, or evaluate again.")
        file, durations, extra = (
            used.get(key) and Path(used[key]) for key in ("file", "durations", "extra_references")
        )
        scorer = open_references(file or evaluation / "own_references.json", used.get("dstc"), durations, extra)
    scored = scorer.score(read_json(evaluation / "answers.json"), evaluation / "answers.json", meteor)
    scored.marks += [mark for mark in summary.get("marks", ()) if mark not in scored.marks]
    return scored


def paper_table(comparisons: dict[str, dict[str, Any]], metrics: dict[str, list[str]]) -> Table:
    """Systems as rows, and each evaluation's metrics as columns. † marks p < 0.05 against the first row."""
    columns = [(name, metric) for name in comparisons for metric in metrics[name]]
    first = next(iter(comparisons.values()))["systems"]
    rows, bold = [], set()
    for row, system in enumerate(first):
        cells = [f"{system} ({first[system]['runs']} seeds)" if first[system]["runs"] > 1 else system]
        for name, metric in columns:
            result = comparisons[name]["systems"][system]
            differs = result.get("difference", {}).get(metric, {"p": 1})["p"] < 0.05
            if result["scores"][metric] == max(
                each["scores"][metric] for each in comparisons[name]["systems"].values()
            ):
                bold.add((row, len(cells)))
            cells.append(f"{points(result['scores'][metric])} {bracketed(result['intervals'][metric])}{'†' * differs}")
        rows.append(cells)
    for system in dict.fromkeys(system for comparison in comparisons.values() for system in comparison["published"]):
        values = (comparisons[name]["published"].get(system, {}).get(metric) for name, metric in columns)
        rows.append([f"{system}, published", *("–" if value is None else points(value) for value in values)])
    return Table(["system", *(f"{name} {label_of(metric)}" for name, metric in columns)], rows, bold)
