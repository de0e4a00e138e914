"""One evaluation's scores as tables and notes."""

from typing import Any

from avdialog.report.tables import Table, bracketed, label_of, points
from avdialog.runs.evaluations import EvaluationRecord
from avdialog.scoring.summary import Summary

# By where the majority baseline's answers were counted.
MAJORITY_BASELINES = {"training": "majority baseline", "references": "majority baseline of these references"}


def score_table(summary: Summary) -> Table:
    rows = []
    for name, value in summary.scores.items():
        rows.append([label_of(name), points(value, metric=name), bracketed(summary.intervals[name], metric=name)])

    main = summary.main_metric
    majority = summary.floor
    if majority:
        label = f"{main} of the {MAJORITY_BASELINES[majority['from']]}"
        lead = majority["lead"]
        rows.append([label, points(majority["score"]), bracketed(majority["interval"])])
        rows.append(["lead over that baseline", points(lead["value"], "+"), bracketed(lead["interval"], "+")])
    for name, error in summary.standard_error.items():
        rows.append([f"{name}, standard error", f"{100 * error:.2f}", ""])
    for kind, value in summary.by_type.items():
        rows.append([f"{main}, type {kind}", points(value), ""])
    return Table(["metric", "score", "95% interval"], rows)


def score_notes(summary: Summary) -> list[str]:
    """How many replies or verdicts could not be parsed, and what guessing the whole video scores."""
    notes = []
    if summary.replies:
        unparsed, total = summary.replies["unparsed"], summary.replies["total"]
        notes.append(f"{unparsed} of {total} replies could not be parsed, and count as wrong.")
    for name, count in summary.without_value.items():
        notes.append(f"{count} answers got no value of {label_of(name)}, and are left out of it.")
    if "IoU-1" in summary.scores:
        notes.append(whole_video_note(summary.whole_video, summary.whole_video_quoted))
    return notes


def whole_video_note(measured: dict[str, float] | None, quoted: dict[str, float] | None) -> str:
    """What always guessing the whole video scores."""
    scores = measured or quoted
    if not scores:
        return "For the whole-video guess to compare with, give --durations."
    source = "" if measured else " (quoted; --durations measures it)"
    iou = f"IoU-1 {points(scores['IoU-1'])} and IoU-2 {points(scores['IoU-2'])}"
    return f"Guessing the whole video scores {iou}{source}."


def tokens_note(tokens: dict[str, int]) -> str:
    return f"The server counted {tokens['prompt']:,} tokens of prompts and {tokens['reply']:,} of replies."


def evaluation_notes(record: EvaluationRecord) -> list[str]:
    notes = score_notes(record)
    if record.tokens:
        notes.append(tokens_note(record.tokens))
    return notes


def blind_tables(record: EvaluationRecord) -> list[Table]:
    """The blind tests, if there are any: overall, what each kind of question needs most, and each kind's Exact."""
    blind = record.blind
    if not blind:
        return []
    metric = blind["metric"]
    overall = [_drops(blind["tests"], metric)]
    if all("IoU-1" in results for results in blind["tests"].values()):  # learned time spans
        overall.append(_drops(blind["tests"], "IoU-1"))

    needs = Table(["kind of question", "n", "needs most", "drop", "95% interval"], [])
    exact = {}
    for kind, results in blind["by_kind"].items():
        drop = results["drops"].get(results["shown_by"])
        needed = results["needs"] or "nothing for sure"
        if needed in record.streams:
            needed += f" ({record.streams[needed]})"
        needs.rows.append([kind, str(results["questions"]), needed, *_drop_cells(drop)])
        if results["Exact"]:
            exact[kind] = results["Exact"]
    if not exact:
        return [*overall, needs]

    by_kind = Table(["Exact, by kind of question", *exact], [])
    for test in next(iter(exact.values())):
        by_kind.rows.append([test, *(points(shares[test]) for shares in exact.values())])
    return [*overall, needs, by_kind]


def _drops(tests: dict[str, Any], metric: str) -> Table:
    table = Table(["blind test", label_of(metric), "drop", "95% interval"], [])
    for name, results in tests.items():
        table.rows.append([name, points(results[metric]["score"]), *_drop_cells(results[metric])])
    return table


def _drop_cells(result: dict[str, Any] | None) -> list[str]:
    if not result:
        return ["", ""]
    return [points(result["drop"]), bracketed(result["interval"])]
