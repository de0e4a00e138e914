"""Comparing systems on each group of a split's questions: by turn, or by type."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from avdialog.errors import UserError, counted
from avdialog.scoring.comparison import compare_in, paired_indices
from avdialog.scoring.dialogs import DIALOG_SCORES, right_so_far
from avdialog.scoring.scored import Scored
from avdialog.scoring.statistics import mean_of_some
from avdialog.tasks.music_avqa import MusicAvqaTask
from avdialog.tasks.nextqa import NextQaChoiceTask, kind_groups

# Each way to group questions, with why a benchmark may lack it.
GROUPINGS = {
    "turn": "no question follows an earlier turn, as far as the scores record. To join a table's rows into dialogs, "
    "set dataset.columns.dialog",
    "type": "no question has a type. Name a table's column of types with dataset.columns.type",
}
NO_TYPE = "no type"

# The benchmarks whose types also count in wider ones.
WIDER_TYPES: dict[str, Callable[[str], list[str]]] = {
    "nextqa": kind_groups,
    NextQaChoiceTask.benchmark: kind_groups,
    MusicAvqaTask.benchmark: MusicAvqaTask.groups,
}

Results = dict[str, Any]  # a comparison, as `compare --json` prints one


def check_grouping(by: str | None, published: bool) -> None:
    if by is not None and by not in GROUPINGS:
        raise UserError(f"by must be one of {', '.join(GROUPINGS)}, not {by!r}.")
    if by and published:
        raise UserError(f"Published scores are of all questions, so --published cannot go with --by {by}.")


def groups_of(scored: Scored, by: str) -> dict[str, list[int]]:
    """The indices of each group's questions, in the groups' order. Empty if the benchmark lacks the grouping."""
    members = defaultdict(list)
    if by == "turn" and any((item.turn or 1) > 1 for item in scored.items):
        for index, item in enumerate(scored.items):
            members[str(item.turn or 1)].append(index)
    if by == "type" and any(item.kind for item in scored.items):
        counts_in = WIDER_TYPES.get(scored.benchmark, lambda kind: [kind])
        for index, item in enumerate(scored.items):
            for kind in set(counts_in(item.kind)):
                members[kind or NO_TYPE].append(index)
    return {label: members[label] for label in sorted(members, key=numbers_by_value)}


def with_groups(
    results: Results, systems: Mapping[str, Sequence[Scored]], by: str, seed: int = 0, one_seed: Collection[str] = ()
) -> Results:
    """The systems' comparison with one more for each group, if they have the grouping."""
    everyone = [scored for runs in systems.values() for scored in runs]
    # One table sorts the questions for all, as a system that rewords them may have other guesses at their types.
    lead = min(everyone, key=lambda scored: (not groups_of(scored, by), scored.guessed_types))
    pairs = [indices[1:] for indices in paired_indices([lead, *everyone])]
    metrics = list(next(iter(results["systems"].values()))["scores"])

    groups = {}
    for label, members in groups_of(lead, by).items():
        chosen = zip(*(pairs[index] for index in members), strict=True)  # each table's indices of these questions
        parts = {name: [_part(run, list(next(chosen)), by) for run in runs] for name, runs in systems.items()}
        counts = {metric: _count(parts, metric) for metric in metrics}
        questions = {metric: count for metric, count in counts.items() if count}
        groups[label] = compare_in(list(questions), parts, seed, one_seed) | {"questions": questions}
    return results | {"by": by, "groups": groups, "guessed_types": lead.guessed_types if by == "type" else 0}


def _part(scored: Scored, chosen: list[int], by: str) -> Scored:
    """A group's table. At a turn, a score of dialogs is the share that are right up to it. A type has no such score."""
    part = scored.only(chosen)
    for name, metric in DIALOG_SCORES.items():
        if by == "turn" and name in scored.statistics:
            so_far = right_so_far(scored.dialogs, scored.values(metric))
            part.statistics[name] = mean_of_some([so_far[index] for index in chosen])
    return part


def _count(parts: Mapping[str, Sequence[Scored]], metric: str) -> int:
    """How many of a group's questions have a part in the metric."""
    counted = [run.statistics[metric].counted() for runs in parts.values() for run in runs if metric in run.statistics]
    return int(np.any(counted, axis=0).sum())


def lacks_grouping(what: str, by: str) -> UserError:
    return UserError(f"There are no scores by {by} for {what}: {GROUPINGS[by]}.")


def group_title(comparisons: Sequence[Results]) -> str:
    return group_name(comparisons[0]["by"], sum(results["guessed_types"] for results in comparisons))


def group_name(by: str, guessed_types: int) -> str:
    """What heads the groups' labels. It says if types are guessed, as a table is pasted without its notes."""
    return f"{by} (guessed)" if guessed_types else by


def group_labels(comparisons: Sequence[Results]) -> list[str]:
    return sorted({label for results in comparisons for label in results["groups"]}, key=numbers_by_value)


def group_notes(comparisons: Mapping[str, Results], metrics: Collection[str]) -> list[str]:
    """How to read the groups of these comparisons, which go by their names if there are several."""
    notes = ["Each group is tested by itself, so among many, a small p may be chance."]
    for name, results in comparisons.items():
        if results["guessed_types"]:
            notes.append(guessed_types_note(results["guessed_types"], f" of {name}" if len(comparisons) > 1 else ""))
    if any(results["by"] == "turn" for results in comparisons.values()) and DIALOG_SCORES.keys() & set(metrics):
        notes.append(
            "At a turn, a score of dialogs is of those that have that turn: the share that are right up to it."
        )
    return notes


def guessed_types_note(count: int, where: str = "") -> str:
    questions = counted(count, "question")
    return f"The data gives no type for {questions}{where}, so we have guessed roughly from keywords."


def numbers_by_value(name: str) -> str:
    """A key by which dstc7 comes before dstc10, and turn 2 before turn 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
