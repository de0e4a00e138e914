"""Comparing systems, each of which may have several runs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.error_bars import difference, interval
from avdialog.scoring.scored import Scored
from avdialog.scoring.statistics import Estimate, estimates, mean_of_runs

log = logging.getLogger(__name__)

FEWEST_VIDEOS = 10  # for a p

# Why a difference has no p.
FEW_VIDEOS = "few videos"
ONE_SEED = "one seed"


def compare_scores(
    systems: Mapping[str, Sequence[Scored]], seed: int = 0, published: bool = False, one_seed: Collection[str] = ()
) -> dict[str, Any]:
    """Each system's scores, and its differences from the first. `one_seed` names those that were trained only once."""
    everyone = [scored for runs in systems.values() for scored in runs]
    first = everyone[0]
    check_same_questions(everyone)
    for name, runs in systems.items():
        if len({scored.history for scored in runs}) > 1:
            raise UserError(f"{name} has runs with gold history and with their own. Make a system of each kind.")
    if published and not (first.published or first.official):
        raise UserError(f"Published scores need the official references, and these are {first.signature}.")

    choices = {scored.choices for scored in everyone}
    if "circular" not in choices:  # a bare file of answers does not say which other way it was
        choices.discard(None)
    if len(choices) > 1:
        ways = sorted(f"choices:{way}" if way else "one reply" for way in choices)
        log.warning("These systems chose among the options in different ways: %s.", ", ".join(ways))

    results = compare_in(_shared_metrics(everyone), systems, seed, one_seed)
    for name, runs in systems.items():
        results["systems"][name]["signatures"] = sorted({scored.signature for scored in runs})
    return results | {"published": first.published if published else {}}


def compare_in(
    metrics: Sequence[str], systems: Mapping[str, Sequence[Scored]], seed: int, one_seed: Collection[str]
) -> dict[str, Any]:
    """The same in these metrics, for systems that are known to be comparable."""
    first = next(iter(systems.values()))[0]
    found = {name: _estimates(runs, metrics, seed) for name, runs in systems.items()}
    results = {name: _result(runs, found[name]) for name, runs in systems.items()}
    reference, *others = systems
    for name in others:
        has_one_seed = name in one_seed or reference in one_seed
        results[name]["difference"] = {
            metric: _difference(found[name][metric], found[reference][metric], has_one_seed) for metric in metrics
        }
    return {
        "systems": results,
        "published": {},
        "floor": {first.main_metric: first.majority.score()} if first.majority and first.main_metric in metrics else {},
        "floor_from": first.majority_from,
    }


def check_same_questions(everyone: Sequence[Scored]) -> None:
    for first, other in combinations(everyone, 2):
        signatures = f"{first.signature} and {other.signature}"
        if other.references == first.references and other.benchmark != first.benchmark:
            raise UserError(f"These were scored by different rules: {signatures}.")
        if other.references != first.references:
            raise UserError(f"These were scored against different references: {signatures}.")
        if not first.protocol.asks_the_same(other.protocol):
            raise UserError(
                f"These have the same references, but other questions, options, time spans or code of your task: "
                f"{signatures}. To set them against each other all the same, give `compare` their --references."
            )


def paired_indices(everyone: Sequence[Scored]) -> list[tuple[int, ...]]:
    """For each question, its index in each of the tables. Their files may have the questions in other orders."""
    have_turns = all(item.turn for scored in everyone for item in scored.items)
    orders = []
    for scored in everyone:
        keys = []
        for item in scored.items:
            turn = item.turn if have_turns else 0
            keys.append((video_key(item.video), turn, sorted(item.references), item.question, item.key))
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    return sorted(zip(*orders, strict=True))


def _shared_metrics(everyone: Sequence[Scored]) -> list[str]:
    """The metrics that all have, and that mean the same for all."""
    shared = []
    for metric in everyone[0].metrics:
        if not all(metric in scored.statistics for scored in everyone):
            continue
        signed = DIALOG_SCORES.get(metric, metric)
        signatures = {scored.metric_signatures[signed] for scored in everyone if signed in scored.metric_signatures}
        if len(signatures) > 1:
            log.warning(
                "%s is left out, as it was measured in several ways: %s.", metric, "; ".join(sorted(signatures))
            )
        else:
            shared.append(metric)
    return shared


def _estimates(runs: Sequence[Scored], metrics: Sequence[str], seed: int) -> dict[str, Estimate]:
    by_run = [estimates(scored.statistics, scored.videos, seed) for scored in runs]
    return {metric: mean_of_runs([run[metric] for run in by_run]) for metric in metrics}


def _result(runs: Sequence[Scored], found: dict[str, Estimate]) -> dict[str, Any]:
    """One system's mean scores with their intervals, and the standard deviation over its runs."""
    result = {
        "runs": len(runs),
        "scores": {metric: estimate.score for metric, estimate in found.items()},
        "intervals": {metric: interval(estimate) for metric, estimate in found.items()},
        "leaked": any(scored.leaked for scored in runs),
        "history": runs[0].history,
    }
    if len(runs) > 1:
        result["spread"] = {metric: float(np.std(estimate.runs, ddof=1)) for metric, estimate in found.items()}
    return result


def _difference(system: Estimate, reference: Estimate, has_one_seed: bool) -> dict[str, Any]:
    """The difference with its interval and p, or with the reason why no p can say which system is better."""
    result = difference(system, reference)._asdict()
    if min(system.videos, reference.videos) < FEWEST_VIDEOS:
        return result | {"p": None, "untested": FEW_VIDEOS}
    if has_one_seed:
        return result | {"p": None, "untested": ONE_SEED}
    return result
