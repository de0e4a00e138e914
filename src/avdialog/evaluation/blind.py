"""Blind tests: what a run scores when part of its input is taken away, or is another video's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.arrays import resample
from avdialog.evaluation.answerer import Question
from avdialog.evaluation.kinds import groups, kind_of
from avdialog.scoring.bootstrap import paired_difference, resampled_scores
from avdialog.scoring.scored import Scored
from avdialog.scoring.statistic import Statistic

# Each test's name, the one input that it spoils (None for several), and the questions as it poses them.
BlindTest = tuple[str, str | None, list[Question]]


def blind_tests(questions: Sequence[Question], settings: Settings) -> Iterator[BlindTest]:
    questions = [question._replace(timeline=None) for question in questions]
    strangers = _other_videos_streams(questions, settings.seed)

    def with_streams(chosen: set[int], change: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[Question]:
        return [
            q._replace(
                streams=[
                    change(*both) if n in chosen else both[0]
                    for n, both in enumerate(zip(q.streams, theirs, strict=True))
                ]
            )
            for q, theirs in zip(questions, strangers, strict=True)
        ]

    names = list(settings.streams)
    choices: list[tuple[str | None, set[int]]] = [(name, {index}) for index, name in enumerate(names)]
    for name, chosen in choices + [(None, set(range(len(names))))] * (len(names) > 1):
        yield f"no {name or 'streams'}", name, with_streams(chosen, lambda own, _: own[:0])
        if len({question.dialog.video for question in questions}) > 1:
            yield f"another video's {name or 'streams'}", name, with_streams(chosen, _in_place_of)
    if settings.input.caption != "none" and any(q.dialog.caption or q.dialog.summary for q in questions):
        yield "no caption", "caption", [q._replace(dialog=replace(q.dialog, caption="", summary="")) for q in questions]
    if settings.input.history != 0 and any(len(q.dialog.turns) > 1 for q in questions):
        yield (
            "no history",
            "history",
            [q._replace(dialog=replace(q.dialog, turns=q.dialog.turns[-1:])) for q in questions],
        )


def _in_place_of(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """As many rows as before, so that only their content changes."""
    return resample(other, len(own)) if len(other) else other


def _other_videos_streams(questions: Sequence[Question], seed: int) -> list[list[np.ndarray]]:
    streams = {question.dialog.video: question.streams for question in questions}
    ring = list(np.random.default_rng(seed).permutation(list(streams)))
    following = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    return [streams[following[question.dialog.video]] for question in questions]


def drop(full: Scored, blinded: Scored, metric: str, chosen: Sequence[int] | None = None) -> dict[str, Any]:
    """How far `metric` falls, on all questions or the chosen ones, with a paired interval."""
    chosen = range(len(full.items)) if chosen is None else chosen
    both = {
        name: Statistic(scored.statistics[metric].rows[chosen], scored.statistics[metric].combine)
        for name, scored in (("full", full), ("blinded", blinded))
    }
    samples = resampled_scores(both, [full.items[index].video for index in chosen], seed=0)
    value, interval, p = paired_difference(
        both["full"].score() - both["blinded"].score(), samples["full"] - samples["blinded"]
    )
    return {"score": both["blinded"].score(), "drop": value, "interval": interval, "p": p}


def summarise(full: Scored, results: list[tuple[str, str | None, Scored]]) -> dict[str, Any]:
    """Each test's drops, and for each kind of question the single input whose loss hurts most, if any surely does."""
    metric = full.main_metric
    tests = {name: {each: drop(full, scored, each) for each in scored.metrics} for name, _, scored in results}
    by_kind = {}
    for kind, chosen in groups(full.items, kind_of).items():
        drops = {name: drop(full, scored, metric, chosen) for name, _, scored in results}
        # Taking a stream away also unsettles the model, so an input counts by the smaller of its tests' drops.
        mildest: dict[str, str] = {}
        for name, spoiled, _ in sorted(results, key=lambda result: -drops[result[0]]["drop"]):
            if spoiled:
                mildest[spoiled] = name
        sure = [
            (drops[n]["drop"], spoiled, n)
            for spoiled, n in mildest.items()
            if drops[n]["drop"] > 0 and drops[n]["p"] < 0.05
        ]
        _, needs, test = max(sure, default=(0, None, None))
        by_kind[kind] = {"questions": len(chosen), "needs": needs, "shown_by": test, "drops": drops}
    return {"metric": metric, "tests": tests, "by_kind": by_kind}
