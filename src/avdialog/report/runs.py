"""Many runs at once: the list of them, and the table for a paper."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from avdialog.config.hocon import flatten
from avdialog.config.settings import FREE_ON_RESUME
from avdialog.errors import UserError
from avdialog.files.atomic import write_json
from avdialog.files.formats import fingerprint, read_stamped
from avdialog.files.text import read_json
from avdialog.models.mst_mixer import GENERATION
from avdialog.report.tables import Table, bracketed, comparison_records, label_of, points, quoted_rows
from avdialog.runs.run import Run, read_metrics
from avdialog.scoring.statistics import Item, Scored, mean_of
from avdialog.tasks import open_references
from avdialog.tasks.base import Scorer

log = logging.getLogger(__name__)

OWN_SCORES = "own_scores.json"

Systems = dict[str, list[Run]]  # runs that differ in their seed alone, by name


def describe_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's state, progress, best validation value and scores, and the settings in which the runs differ."""
    described = []
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        records, criterion = read_metrics(run.folder), run.settings.train.select_by
        values = [record[f"val/{criterion}"] for record in records if f"val/{criterion}" in record]
        best = {criterion: (min if criterion == GENERATION else max)(values)} if values else {}
        progress = {"step": records[-1]["step"] if records else None, "steps": run.description.get("total_steps")}
        scores = {name: _main_score(summary) for name, summary in run.evaluations().items()}
        about = {"run": str(run.folder), "state": run.state, **progress}
        described.append(about | {"best": best, "scores": scores, "settings": settings})
    return described


def _main_score(summary: dict[str, Any]) -> dict[str, float]:
    scores = summary["scores"]
    metric = summary.get("main_metric") or ("CIDEr" if "CIDEr" in scores else next(iter(scores)))
    return {metric: scores[metric]}


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    flat = [flatten(run.settings.model_dump(mode="json", exclude={"wandb"})) for run in runs]
    every_key = dict.fromkeys(itertools.chain(*flat))
    keys = [key for key in every_key if any(each.get(key) != flat[0].get(key) for each in flat)]
    return [{key: each.get(key) for key in keys} for each in flat]


def runs_table(described: list[dict[str, Any]], most_settings: int | None = None) -> Table:
    """The runs as rows. Of the settings, those come first that every run has and that tell most runs apart."""
    values = {key: [run["settings"][key] for run in described] for key in described[0]["settings"]}
    keys = sorted(values, key=lambda key: (None in values[key], -len({*map(str, values[key])})))[:most_settings]
    rows = [
        {"run": run["run"], "state": run["state"], "step": run["step"], "of": run["steps"]}
        | {f"best val {label}": f"{v:.4g}" if label == GENERATION else points(v) for label, v in run["best"].items()}
        | {f"{name} {label_of(m)}": points(v) for name, scores in run["scores"].items() for m, v in scores.items()}
        for run in described
    ]
    header = [*dict.fromkeys(itertools.chain(*rows))]
    cells = [[*map(row.get, header), *map(run["settings"].get, keys)] for row, run in zip(rows, described, strict=True)]
    texts = [["" if cell is None else str(cell) for cell in row] for row in cells]
    return Table([*header, *keys], texts)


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


def write_own_scores(evaluation: Path, scored: Scored, names: list[str]) -> None:
    """Keep each question's values of the user's own metrics and task, so that comparing runs imports no code."""
    own = {key: getattr(scored, key) for key in ("benchmark", "references", "main_metric", "items", "floor_from")}
    kept = [*scored.statistics] if scored.floor else names
    own |= {"values": {name: scored.statistics[name].each().tolist() for name in kept}}
    write_json(evaluation / OWN_SCORES, own | {"floor": scored.floor and scored.floor.each().tolist()})


def rescore(evaluation: Path, meteor: bool, scorer: Scorer | None = None) -> Scored:
    """An evaluation's answers scored again, with its caveats: by `scorer`, or else by the references that it used."""
    summary = read_stamped(evaluation / "scores.json", "scores") if (evaluation / "scores.json").exists() else {}
    own = read_json(evaluation / OWN_SCORES) if (evaluation / OWN_SCORES).exists() else {}
    answers, used = read_json(evaluation / "answers.json"), summary.get("references", {})
    if scorer is None and not used:
        raise UserError(f"{evaluation} records no references. Name them with --references, or evaluate again.")
    if scorer is None and not used.get("own_task"):
        file, durations, extra = (_path(used.get(key)) for key in ("file", "durations", "extra_references"))
        file = file or evaluation / "own_references.json"
        scorer = open_references(file, used.get("dstc"), durations, extra, answers)
        scorer.references_used |= used
    if scorer:
        scored = scorer.score(answers, evaluation / "answers.json", meteor)
    else:
        items, floor = [Item(*item) for item in own["items"]], mean_of(own["floor"])
        scored = Scored(own["benchmark"], items, {}, own["references"], main_metric=own["main_metric"], floor=floor)
        scored.floor_from = own["floor_from"]
    if own.get("references") == scored.references:
        scored.statistics = {name: mean_of(values) for name, values in own["values"].items()} | scored.statistics
    scored.marks += [mark for mark in summary.get("marks", ()) if mark not in scored.marks]
    return scored


def _path(text: str | None) -> Path | None:
    return Path(text) if text else None


def evaluations_of(run: Run) -> dict[str, Path]:
    """A run's scored evaluations by their columns' names: `dstc7`, or with the benchmark in front, `simmc2-val`."""
    found = {}
    for name, summary in run.evaluations().items():
        benchmark = summary["signature"].partition("|")[0]
        column = name if benchmark == "plain" or name.startswith(benchmark) else f"{benchmark}-{name}"
        found[column] = run.results / name
    return found


def table_columns(systems: Systems, asked: Sequence[str]) -> dict[str, dict[str, list[Path]]]:
    """For each column, each system's evaluations. Unasked, one with changed settings counts only if all have it."""
    have = {run.folder: evaluations_of(run) for runs in systems.values() for run in runs}
    folders = {name: path.name for theirs in have.values() for name, path in theirs.items()}
    names = [name for wanted in asked for name in sorted(folders) if wanted in (name, folders[name])] or [
        name
        for name in sorted(folders, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(4), name))
        if not asked and (not re.search(r"-[0-9a-f]{6}$", name) or all(name in theirs for theirs in have.values()))
    ]
    if not asked and (others := sorted(folders.keys() - set(names))):
        log.info("Left out, as only some runs have them; --on names them: %s.", ", ".join(others))
    unknown = set(asked) - {*folders, *folders.values()}
    if unknown or any(theirs.keys().isdisjoint(names) for theirs in have.values()):
        found = "; ".join(f"{folder} has {', '.join(theirs) or 'none'}" for folder, theirs in have.items())
        raise UserError(
            f"The runs do not share {' and '.join(asked or ['any evaluation'])}: {found}. "
            "Run `avdialog evaluate`, or name only the runs for the table."
        )
    return {
        name: {
            system: paths
            for system, runs in systems.items()
            if (paths := [have[r.folder][name] for r in runs if name in have[r.folder]])
        }
        for name in names
    }


def paper_table(names: Sequence[str], comparisons: dict[str, Any], metrics: dict[str, list[str]]) -> Table:
    """Systems as rows, and each evaluation's metrics as columns. † marks p < 0.05 against a column's first system."""
    columns = [(comparisons[name], metric) for name in comparisons for metric in metrics[name]]
    rows, bold = [], set()
    for row, system in enumerate(names):
        seeds = {each["systems"][system]["runs"] for each in comparisons.values() if system in each["systems"]}
        cells = [f"{system} ({max(seeds)} seeds)" if len(seeds) == 1 and max(seeds) > 1 else system]
        for comparison, metric in columns:
            if not (result := comparison["systems"].get(system)):
                cells.append("–")
                continue
            score, differs = result["scores"][metric], result.get("difference", {}).get(metric, {"p": 1})["p"] < 0.05
            if score == max(each["scores"][metric] for each in comparison["systems"].values()):
                bold.add((row, len(cells)))
            count = f" (n={result['runs']})" * (len(seeds) > 1)
            cells.append(f"{points(score)} {bracketed(result['intervals'][metric])}{'†' * differs}{count}")
        rows.append(cells)
    for label in dict.fromkeys(label for comparison in comparisons.values() for label in quoted_rows(comparison)):
        values = (quoted_rows(comparison).get(label, {}).get(metric) for comparison, metric in columns)
        rows.append([label, *("–" if value is None else points(value) for value in values)])
    return Table(["system", *(f"{name} {label_of(m)}" for name in comparisons for m in metrics[name])], rows, bold)


def paper_records(comparisons: dict[str, Any], metrics: dict[str, list[str]]) -> Table:
    """The same table for a spreadsheet, with one number in each cell."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for name, comparison in comparisons.items():
        header, records, _ = comparison_records(comparison, metrics[name])
        for system, source, *cells in records:
            rows.setdefault((system, source), {}).update(zip((f"{name} {h}" for h in header[2:]), cells, strict=True))
    header = [*dict.fromkeys(itertools.chain(*rows.values()))]
    return Table(
        ["system", "source", *header], [[*key, *(row.get(h, "") for h in header)] for key, row in rows.items()]
    )
