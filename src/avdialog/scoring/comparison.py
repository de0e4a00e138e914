"""Comparing systems, each of which may have several runs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.scoring.scored import Scored
from avdialog.scoring.statistics import RESAMPLES, interval, paired_difference, resampled_scores

log = logging.getLogger(__name__)


def compare_scores(systems: Mapping[str, Sequence[Scored]], seed: int = 0, published: bool = False) -> dict[str, Any]:
    """Each system's scores, and its differences from the first. Resamples draw the videos, and a system's runs."""
    everyone = [scored for runs in systems.values() for scored in runs]
    first = everyone[0]
    check_same_references(everyone)
    if published and not first.published and any("not-comparable" in caveat for caveat in first.caveats):
        raise UserError(f"Published scores need the official references, and these are {first.signature}.")

    protocols = {caveat for scored in everyone for caveat in scored.caveats if caveat.startswith("choices:")}
    if "choices:circular" in protocols and not all("choices:circular" in scored.caveats for scored in everyone):
        protocols.add("one reply")  # which protocol that is by, a bare file of answers does not say
    if len(protocols) > 1:
        log.warning("These systems chose among the options in different ways: %s.", ", ".join(sorted(protocols)))

    metrics = _shared_metrics(everyone)
    samples = {name: _resampled_means(runs, metrics, seed) for name, runs in systems.items()}
    results = {name: _result(runs, samples[name]) for name, runs in systems.items()}
    reference, *others = systems
    for name in others:
        results[name]["difference"] = {}
        for metric in metrics:
            value = results[name]["scores"][metric] - results[reference]["scores"][metric]
            difference = paired_difference(value, samples[name][metric] - samples[reference][metric])
            results[name]["difference"][metric] = difference._asdict()
    return {
        "systems": results,
        "published": first.published if published else {},
        "floor": {first.main_metric: first.majority.score()} if first.majority else {},
        "floor_from": first.majority_from,
    }


def check_same_references(everyone: Sequence[Scored]) -> None:
    first = everyone[0]
    for other in everyone:
        if other.references != first.references:
            raise UserError(f"These were scored against different references: {first.signature} and {other.signature}.")


def paired_indices(everyone: Sequence[Scored]) -> list[tuple[int, ...]]:
    """For each question, its index in each of the tables. Their files may have the questions in other orders."""
    orders = []
    for scored in everyone:
        keys = [
            (video_key(item.video), item.turn or 0, sorted(item.references), item.question, item.key)
            for item in scored.items
        ]
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    return sorted(zip(*orders, strict=True))


def _shared_metrics(everyone: Sequence[Scored]) -> list[str]:
    """The metrics that all have, and that mean the same for all."""
    shared = []
    for metric in everyone[0].metrics:
        if not all(metric in scored.statistics for scored in everyone):
            continue
        signatures = {scored.metric_signatures[metric] for scored in everyone if metric in scored.metric_signatures}
        if len(signatures) > 1:
            log.warning(
                "%s is left out, as it was measured in several ways: %s.", metric, "; ".join(sorted(signatures))
            )
        else:
            shared.append(metric)
    return shared


def _result(runs: Sequence[Scored], samples: dict[str, np.ndarray]) -> dict[str, Any]:
    """One system's mean scores with their intervals, and the standard deviation over its runs."""
    values = {metric: [scored.statistics[metric].score() for scored in runs] for metric in samples}
    result = {
        "runs": len(runs),
        "scores": {metric: float(np.mean(values[metric])) for metric in samples},
        "intervals": {metric: interval(samples[metric]) for metric in samples},
        "signatures": sorted({scored.signature for scored in runs}),
    }
    if len(runs) > 1:
        result["spread"] = {metric: float(np.std(values[metric], ddof=1)) for metric in samples}
    return result


def _resampled_means(runs: Sequence[Scored], metrics: list[str], seed: int) -> dict[str, np.ndarray]:
    """Each metric's mean over the runs, for every resample of both videos and runs."""
    samples = [resampled_scores(scored.statistics, scored.videos, seed) for scored in runs]
    # Seeded by the scores: systems draw their runs independently, yet a system set against itself draws alike.
    total = sum(scored.statistics[scored.main_metric].score() for scored in runs)
    rng = np.random.default_rng([seed, int(abs(total) * 1e9)])
    drawn = rng.integers(len(runs), size=(len(runs), RESAMPLES))
    means = {}
    for metric in metrics:
        by_run = np.array([each[metric] for each in samples])
        means[metric] = np.take_along_axis(by_run, drawn, axis=0).mean(0)
    return means
