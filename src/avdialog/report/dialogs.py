"""What a report shows of dialogs: where they first went wrong, and what own history costs at each turn."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from avdialog.errors import UserError
from avdialog.report.groups import Results, with_groups
from avdialog.report.render import Table, bracketed, label_of, points
from avdialog.runs.evaluations import Evaluation, way_from
from avdialog.runs.run import is_run
from avdialog.runs.siblings import HISTORY, other_settings, sibling_of
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.dialogs import RIGHT, RIGHT_OR_WRONG, answered_turns, first_wrong
from avdialog.scoring.scored import Scored

log = logging.getLogger(__name__)


def deciding_metric(scored: Scored, among: Collection[str]) -> str | None:
    """The best of these metrics that says of every answer whether it is right."""
    fitting = (name for name in RIGHT_OR_WRONG if name in among and scored.statistics[name].counted().all())
    return next(fitting, None)


def shown_metrics(scored: Scored, among: Collection[str]) -> list[str]:
    """Those that a report breaks down: the main one, and the one that tells right from wrong."""
    metrics = [scored.main_metric, deciding_metric(scored, among)]
    return [name for name in dict.fromkeys(metrics) if name and name in among]


# Where dialogs first went wrong.


class Place(NamedTuple):
    """Where a question stands in its dialog, for the list of questions."""

    dialog: int  # counted from 1
    is_right: bool
    is_first_wrong: bool


class Mistakes(NamedTuple):
    """Where a split's dialogs first went wrong. The counts leave out those with an unanswered turn."""

    metric: str
    places: dict[int, Place]  # by the question's index, dialog after dialog and turn after turn
    by_turn: list[tuple[int, int, int]]  # a turn, the dialogs that got there right, and how many went wrong there
    right_throughout: int
    dialogs: int


def find_mistakes(scored: Scored) -> Mistakes | None:
    """None unless several turns of a dialog are scored."""
    metric = deciding_metric(scored, scored.statistics)
    if not (scored.dialogs and metric):
        return None
    values = scored.values(metric)
    places = {}
    reached: Counter[int] = Counter()
    went_wrong: Counter[int] = Counter()
    for number, dialog in enumerate(scored.dialogs, 1):
        indices = answered_turns(dialog)
        wrong = first_wrong(dialog, values)
        for index in indices:
            places[index] = Place(number, (values[index] or 0) >= RIGHT, index == wrong)
        if None in dialog:
            continue
        if wrong is not None:
            indices = indices[: indices.index(wrong) + 1]
            went_wrong[scored.items[wrong].turn or 1] += 1
        reached.update(scored.items[index].turn or 1 for index in indices)
    by_turn = [(turn, reached[turn], went_wrong[turn]) for turn in sorted(reached)]
    whole = sum(None not in dialog for dialog in scored.dialogs)
    return Mistakes(metric, places, by_turn, whole - went_wrong.total(), whole)


# What own history costs.


class HistoryCost(NamedTuple):
    """An evaluation against its sibling with the other history."""

    sibling: str  # its folder's name
    tables: list[Table]  # one for each metric


def history_cost(evaluation: Evaluation, scored: Scored) -> HistoryCost | None:
    """None if the evaluation has no sibling that can be read."""
    sibling = sibling_of(evaluation)
    if sibling is None:
        return None
    try:
        by_history = {each.history: each for each in (scored, sibling.scored())}
    except UserError as error:
        log.warning("The report cannot show what own history costs: %s", error)
        return None
    systems = {history: [by_history[history]] for history in ("gold", "own")}
    results = with_groups(compare_scores(systems), systems, "turn")
    metrics = shown_metrics(scored, results["systems"]["own"]["scores"])
    return HistoryCost(sibling.folder.name, [_cost_table(results, metric, scored) for metric in metrics])


def _cost_table(results: Results, metric: str, scored: Scored) -> Table:
    rows = []
    for turn, group in results["groups"].items():
        if metric in group["questions"]:
            rows.append([turn, str(group["questions"][metric]), *_cost_cells(group, metric)])
    for label, name in (("all", metric), ("whole dialogs", f"Dialog_{metric}")):
        if name in results["systems"]["own"]["scores"]:
            rows.append([label, str(scored.statistics[name].counted().sum()), *_cost_cells(results, name)])
    return Table([f"{label_of(metric)} at turn", "n", "gold", "own", "own − gold"], rows)


def _cost_cells(results: Results, metric: str) -> list[str]:
    gold, own = results["systems"].values()
    difference = own["difference"][metric]
    cost = f"{points(difference['value'], '+')} {bracketed(difference['interval'], '+')}"
    return [points(gold["scores"][metric]), points(own["scores"][metric]), cost]


def command_for_gold(evaluation: Evaluation) -> str:
    """The command that evaluates the same with gold history. `…` stands for flags that the record does not tell."""
    record = evaluation.record
    parent = evaluation.folder.resolve().parent
    split = re.fullmatch(r"(val|test)-own|dstc(\d+)-own", record.split)
    is_plain = evaluation.folder.name == record.split and not other_settings(record.changed_settings)
    flags = "…"
    if split and is_plain and is_run(parent):
        run = shlex.quote(way_from(Path.cwd(), parent).as_posix())
        flags = f"--run {run} --split {split[1]}" if split[1] else f"--run {run} --dstc {split[2]}"
    return f"avdialog evaluate {flags} {HISTORY}=gold"
