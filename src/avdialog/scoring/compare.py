"""Comparing systems on the same questions. A system is one set of answers, or several from different seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from avdialog.errors import UserError
from avdialog.scoring.bootstrap import RESAMPLES, interval, paired_difference, resampled_scores
from avdialog.scoring.papers import published_scores
from avdialog.scoring.scored import Scored
from avdialog.scoring.tables import Table, bracketed, label_of, points


def compare(systems: Mapping[str, Sequence[Scored]], seed: int = 0, published: bool = False) -> dict[str, Any]:
    """Each system's scores, and its differences from the first. Resamples draw the videos, and a system's seeds."""
    everyone = [scored for runs in systems.values() for scored in runs]
    first = everyone[0]
    metrics = [metric for metric in first.metrics if all(metric in scored.statistics for scored in everyone)]
    results: dict[str, Any] = {}
    baseline = None
    for name, runs in systems.items():
        samples = _resampled_means(runs, metrics, seed)
        values = {metric: [scored.statistics[metric].score() for scored in runs] for metric in metrics}
        means = {metric: float(np.mean(values[metric])) for metric in metrics}
        results[name] = {
            "runs": len(runs),
            "scores": means,
            "intervals": {metric: interval(samples[metric]) for metric in metrics},
            "signatures": sorted({scored.signature for scored in runs}),
        }
        if len(runs) > 1:
            results[name]["spread"] = {metric: float(np.std(values[metric], ddof=1)) for metric in metrics}
        if baseline is None:
            baseline = means, samples
        else:
            results[name]["difference"] = {
                metric: paired_difference(
                    means[metric] - baseline[0][metric], samples[metric] - baseline[1][metric]
                )._asdict()
                for metric in metrics
            }
    if published and any("not-comparable" in mark for mark in first.marks):
        raise UserError(f"Published scores need the official references, and these are {first.signature}.")
    return {"systems": results, "published": published_scores(first.benchmark) if published else {}}


def _resampled_means(runs: Sequence[Scored], metrics: list[str], seed: int) -> dict[str, np.ndarray]:
    samples = [resampled_scores(scored.statistics, scored.videos, seed) for scored in runs]
    # Seeded by the answers: systems draw their runs independently, yet a system set against itself draws alike.
    identity = int(abs(sum(scored.statistics[scored.main_metric].score() for scored in runs)) * 1e9)
    drawn = np.random.default_rng([seed, identity]).integers(len(runs), size=(len(runs), RESAMPLES))
    return {
        metric: np.take_along_axis(np.array([s[metric] for s in samples]), drawn, axis=0).mean(0) for metric in metrics
    }


def comparison_table(comparison: dict[str, Any], metrics: Sequence[str]) -> Table:
    """For reading: a row for each system, then a row for each difference from the first."""
    systems = comparison["systems"]
    rows = []
    for name, system in systems.items():
        spread = {metric: f" ± {points(value)}" for metric, value in system.get("spread", {}).items()}
        cells = [
            f"{points(system['scores'][m])}{spread.get(m, '')} {bracketed(system['intervals'][m])}" for m in metrics
        ]
        rows.append([f"{name} ({system['runs']} runs)" if spread else name, *cells])
    for name, system in list(systems.items())[1:]:
        differences = [system["difference"][metric] for metric in metrics]
        cells = [f"{points(d['value'], '+')} {bracketed(d['interval'], '+')} {_p(d['p'])}" for d in differences]
        rows.append([f"{name} − {next(iter(systems))}", *cells])
    for name, scores in comparison["published"].items():
        rows.append([f"{name}, published", *(points(scores[m]) if m in scores else "–" for m in metrics)])
    return Table(["system", *map(label_of, metrics)], rows)


def comparison_records(comparison: dict[str, Any], metrics: Sequence[str]) -> Table:
    """For a spreadsheet: a row for each system, with one number in each cell."""
    parts = ["", " low", " high", " spread", " difference", " difference low", " difference high", " p"]
    rows = []
    for name, system in comparison["systems"].items():
        row = [name, "measured", str(system["runs"])]
        for metric in metrics:
            change = system.get("difference", {}).get(metric, {"value": None, "interval": (None, None), "p": None})
            values = [system["scores"][metric], *system["intervals"][metric], system.get("spread", {}).get(metric)]
            row += [
                *(_number(value) for value in [*values, change["value"], *change["interval"]]),
                _number(change["p"], 1),
            ]
        rows.append(row)
    for name, scores in comparison["published"].items():
        rows.append(
            [name, "published", "", *(_number(None if part else scores.get(m)) for m in metrics for part in parts)]
        )
    return Table(["system", "source", "runs", *(label_of(metric) + part for metric in metrics for part in parts)], rows)


def _p(p: float) -> str:
    return "p<0.001" if p < 0.001 else f"p={p:.3f}"


def _number(value: float | None, scale: int = 100) -> str:
    return "" if value is None else f"{round(scale * value, 4):g}"
