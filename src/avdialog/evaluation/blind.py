"""Blind tests: what a run scores when part of its input is taken away, or is another video's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.arrays import resample
from avdialog.inference.answerer import Question
from avdialog.scoring.statistics import Scored, paired_difference
from avdialog.tasks.base import Dialog

# Each test's name, the one input that it removes or replaces (None for several), and the questions as it poses them.
BlindTest = tuple[str, str | None, list[Question]]


def blind_tests(questions: Sequence[Question], settings: Settings) -> Iterator[BlindTest]:
    questions = [question._replace(timeline=None) for question in questions]
    others = _other_videos_streams(questions, settings.seed)

    def with_streams(chosen: set[int], change: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[Question]:
        return [
            q._replace(streams=[change(own, other[n]) if n in chosen else own for n, own in enumerate(q.streams)])
            for q, other in zip(questions, others, strict=True)
        ]

    def with_dialogs(change: Callable[[Dialog], Dialog]) -> list[Question]:
        return [question._replace(dialog=change(question.dialog)) for question in questions]

    names = list(settings.streams)
    choices: list[tuple[str | None, set[int]]] = [(name, {index}) for index, name in enumerate(names)]
    for name, chosen in choices + [(None, set(range(len(names))))] * (len(names) > 1):
        yield f"no {name or 'streams'}", name, with_streams(chosen, lambda own, _: own[:0])
        if len({question.dialog.video for question in questions}) > 1:
            yield f"another video's {name or 'streams'}", name, with_streams(chosen, _in_place_of)
    if settings.input.caption != "none" and any(q.dialog.caption or q.dialog.summary for q in questions):
        yield "no caption", "caption", with_dialogs(lambda dialog: replace(dialog, caption="", summary=""))
    if settings.input.history != 0 and any(len(q.dialog.turns) > 1 for q in questions):
        yield "no history", "history", with_dialogs(lambda dialog: replace(dialog, turns=dialog.turns[-1:]))


def _in_place_of(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Another video's rows, resampled to as many as before, so that only their content changes."""
    return resample(other, len(own)) if len(other) else other


def _other_videos_streams(questions: Sequence[Question], seed: int) -> list[list[np.ndarray]]:
    streams = {question.dialog.video: question.streams for question in questions}
    ring = list(np.random.default_rng(seed).permutation(list(streams)))
    following = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    return [streams[following[question.dialog.video]] for question in questions]


def drop(full: Scored, blinded: Scored, metric: str, chosen: Sequence[int]) -> dict[str, Any]:
    """How far `metric` falls on the chosen questions, with a paired interval."""
    (before, samples_before), (after, samples_after) = (each.resampled(metric, chosen) for each in (full, blinded))
    value, interval, p = paired_difference(before - after, samples_before - samples_after)
    return {"score": after, "drop": value, "interval": interval, "p": p}


def summarise(full: Scored, results: list[tuple[str, str | None, Scored]]) -> dict[str, Any]:
    """Each test's drops, and for each kind of question the single input whose loss hurts most, if any surely does."""
    metric, everything = full.main_metric, range(len(full.items))
    tests = {
        name: {each: drop(full, scored, each, everything) for each in scored.metrics} for name, _, scored in results
    }
    by_kind = {}
    for kind, chosen in full.groups(lambda item: item.kind).items():
        drops = {name: drop(full, scored, metric, chosen) for name, _, scored in results}
        # Taking a stream away also unsettles the model, so an input counts by the smaller of its tests' drops.
        mildest = {changed: name for name, changed, _ in sorted(results, key=lambda r: -drops[r[0]]["drop"]) if changed}
        sure = [
            (drops[n]["drop"], changed, n)
            for changed, n in mildest.items()
            if drops[n]["drop"] > 0 and drops[n]["p"] < 0.05
        ]
        _, needs, test = max(sure, default=(0, None, None))
        exact = {
            name: scored.statistics["Exact"].score(chosen) for name, _, scored in [("full input", None, full), *results]
        }
        by_kind[kind] = {"questions": len(chosen), "needs": needs, "shown_by": test, "drops": drops, "Exact": exact}
    return {"metric": metric, "tests": tests, "by_kind": by_kind}
