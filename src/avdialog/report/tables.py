"""Tables of results, as text, Markdown, LaTeX or CSV. Scores are shown × 100."""

import csv
import io
import re
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from tabulate import tabulate

FLOORS = {"training": "commonest training answer", "references": "commonest answer of these references"}


class Table(NamedTuple):
    """A header and rows of text."""

    header: list[str]
    rows: list[list[str]]
    bold: Set[tuple[int, int]] = frozenset()  # by row and column, in the styles that have bold


def label_of(metric: str) -> str:
    """The readable name of a score, or of anything that training logs."""
    labels = {
        "ROUGE_L": "ROUGE-L",
        "loss": "total loss",
        "gen_loss": "cross-entropy of the answers",
        "elbo_local": "ELBO loss of the local graphs",
        "elbo_global": "ELBO loss of the global graph",
        "lr": "learning rate",
        "backbone_lr": "learning rate of the backbone",
        "grad_norm": "gradient norm",
    }
    return labels.get(metric, metric.replace("Bleu_", "BLEU-").replace("_", " "))


def points(value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}"


def bracketed(interval: Sequence[float], sign: str = "") -> str:
    return f"[{points(interval[0], sign)}, {points(interval[1], sign)}]"


def score_table(summary: dict[str, Any]) -> Table:
    rows = [
        [label_of(name), points(value), bracketed(summary["intervals"][name])]
        for name, value in summary["scores"].items()
    ]
    main = summary.get("main_metric", "WUPS")
    if floor := summary.get("floor"):
        rows.append([f"{main} of the {FLOORS[floor['from']]}", points(floor["score"]), bracketed(floor["interval"])])
        rows.append(
            ["lead over that floor", points(floor["lead"]["value"], "+"), bracketed(floor["lead"]["interval"], "+")]
        )
    rows += [[f"{name}, standard error", f"{100 * v:.2f}", ""] for name, v in summary.get("standard_error", {}).items()]
    rows += [[f"{main}, type {kind}", points(value), ""] for kind, value in summary.get("by_type", {}).items()]
    return Table(["metric", "score", "95% interval"], rows)


def whole_video_note(summary: dict[str, Any]) -> str | None:
    scores = summary.get("whole_video") or summary.get("whole_video_quoted")
    if not scores:
        return "For the whole-video guess to compare with, give --durations." if "IoU-1" in summary["scores"] else None
    quoted = "" if "whole_video" in summary else " (quoted; --durations measures it)"
    first, second = points(scores["IoU-1"]), points(scores["IoU-2"])
    return f"Guessing the whole video scores IoU-1 {first} and IoU-2 {second}{quoted}."


def blind_tables(blind: dict[str, Any]) -> list[Table]:
    metric = blind["metric"]

    def drop(result: dict[str, Any] | None) -> list[str]:
        return [points(result["drop"]), bracketed(result["interval"])] if result else ["", ""]

    tests = [[name, points(result[metric]["score"]), *drop(result[metric])] for name, result in blind["tests"].items()]
    kinds = [
        [
            kind,
            str(found["questions"]),
            found["needs"] or "nothing for sure",
            *drop(found["drops"].get(found["shown_by"])),
        ]
        for kind, found in blind["by_kind"].items()
    ]
    tables = [
        Table(["blind test", label_of(metric), "drop", "95% interval"], tests),
        Table(["kind of question", "n", "needs most", "drop", "95% interval"], kinds),
    ]
    exact = {kind: found["Exact"] for kind, found in blind["by_kind"].items() if "Exact" in found}
    rows = [[test, *(points(shares[test]) for shares in exact.values())] for test in next(iter(exact.values()), ())]
    return tables + [Table(["Exact, by kind of question", *exact], rows)] * bool(rows)


def quoted_rows(comparison: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The rows that are no system of the comparison: the floor, and published scores."""
    floor = {f"{FLOORS[comparison['floor_from']]}, floor": comparison["floor"]} if comparison["floor"] else {}
    return floor | {f"{name}, published": scores for name, scores in comparison["published"].items()}


def comparison_table(comparison: dict[str, Any], metrics: Sequence[str]) -> Table:
    """A comparison for reading: a row for each system, then one for each difference from the first."""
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
    for label, scores in quoted_rows(comparison).items():
        rows.append([label, *(points(scores[m]) if m in scores else "–" for m in metrics)])
    return Table(["system", *map(label_of, metrics)], rows)


def comparison_records(comparison: dict[str, Any], metrics: Sequence[str]) -> Table:
    """A comparison for a spreadsheet: a row for each system, with one number in each cell."""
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
    for label, scores in quoted_rows(comparison).items():
        rows.append(
            [*label.rsplit(", ", 1), "", *(_number(None if part else scores.get(m)) for m in metrics for part in parts)]
        )
    return Table(["system", "source", "runs", *(label_of(metric) + part for metric in metrics for part in parts)], rows)


def _p(p: float) -> str:
    return "p<0.001" if p < 0.001 else f"p={p:.3f}"


def _number(value: float | None, scale: int = 100) -> str:
    return "" if value is None else f"{round(scale * value, 4):g}"


def render(table: Table, style: str = "text") -> str:
    """The table in one of the styles, with every cell escaped so that it stays text."""
    header, *rows = ([" ".join(cell.split()) for cell in row] for row in [table.header, *table.rows])
    if style == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*map(_not_a_formula, row)] for row in [header, *rows])
        return text.getvalue().rstrip("\n")
    if style == "markdown":
        header, *rows = (
            [re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[]", r"\\\g<0>", cell) for cell in row] for row in [header, *rows]
        )
    opening, closing = {"markdown": ("**", "**"), "latex": ("⟦", "⟧")}.get(style, ("", ""))
    for row, column in table.bold:
        rows[row][column] = opening + rows[row][column] + closing
    alignment = ["left"] + ["left" if style == "text" else "right"] * (len(header) - 1)
    layout = {"text": "plain", "markdown": "pipe", "latex": "latex"}[style]
    drawn = tabulate(rows, header, layout, disable_numparse=True, colalign=alignment if rows else None)
    if style == "latex":  # what tabulate leaves: a few symbols, and a row's start that the line break would swallow
        drawn = drawn.translate(
            str.maketrans(
                {"|": r"\textbar{}", "±": r"$\pm$", "−": "$-$", "†": r"$^\dagger$", "⟦": r"\textbf{", "⟧": "}"}
            )
        )
        drawn = re.sub(r"(?m)^ (?=[\[*])", " {}", drawn)
    return drawn


def _not_a_formula(cell: str) -> str:
    """The cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+][\d.]+", cell) else cell
