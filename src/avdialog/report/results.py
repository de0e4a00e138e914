"""One evaluation's scores as tables and notes, from the content of its `scores.json`."""

from typing import Any

from avdialog.report.tables import Table, bracketed, label_of, points

# By where the majority baseline's answers were counted.
MAJORITY_BASELINES = {"training": "majority baseline", "references": "majority baseline of these references"}


def score_table(summary: dict[str, Any]) -> Table:
    rows = []
    for name, value in summary["scores"].items():
        rows.append([label_of(name), points(value, metric=name), bracketed(summary["intervals"][name], metric=name)])

    main = summary.get("main_metric", "WUPS")  # in 0.1.0, only NExT-QA had what follows
    majority = summary.get("floor")
    if majority:
        label = f"{main} of the {MAJORITY_BASELINES[majority['from']]}"
        lead = majority["lead"]
        rows.append([label, points(majority["score"]), bracketed(majority["interval"])])
        rows.append(["lead over that baseline", points(lead["value"], "+"), bracketed(lead["interval"], "+")])
    for name, error in summary.get("standard_error", {}).items():
        rows.append([f"{name}, standard error", f"{100 * error:.2f}", ""])
    for kind, value in summary.get("by_type", {}).items():
        rows.append([f"{main}, type {kind}", points(value), ""])
    return Table(["metric", "score", "95% interval"], rows)


def whole_video_note(summary: dict[str, Any]) -> str | None:
    """What always guessing the whole video scores, if time spans were scored."""
    if "IoU-1" not in summary["scores"]:
        return None
    scores = summary.get("whole_video") or summary.get("whole_video_quoted")
    if not scores:
        return "For the whole-video guess to compare with, give --durations."
    quoted = "" if "whole_video" in summary else " (quoted; --durations measures it)"
    return (
        f"Guessing the whole video scores IoU-1 {points(scores['IoU-1'])} and IoU-2 {points(scores['IoU-2'])}{quoted}."
    )


def reply_notes(summary: dict[str, Any]) -> list[str]:
    """How many replies or verdicts could not be parsed, and how many tokens a server counted."""
    notes = []
    replies = summary.get("replies")
    if replies:
        notes.append(
            f"{replies['unparsed']:.0f} of {replies['total']:.0f} replies could not be parsed, and count as wrong."
        )
    for name, count in summary.get("without_value", {}).items():
        notes.append(f"{count} answers got no value of {label_of(name)}, and are left out of it.")
    tokens = summary.get("tokens")
    if tokens:
        notes.append(f"The server counted {tokens['prompt']:,} tokens of prompts and {tokens['reply']:,} of replies.")
    return notes


def blind_tables(summary: dict[str, Any]) -> list[Table]:
    """The blind tests, if there are any: overall, what each kind of question needs most, and each kind's Exact."""
    blind = summary.get("blind")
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
        if needed in summary.get("streams", {}):
            needed += f" ({summary['streams'][needed]})"
        needs.rows.append([kind, str(results["questions"]), needed, *_drop_cells(drop)])
        if "Exact" in results:  # 0.1.0 did not record it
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
