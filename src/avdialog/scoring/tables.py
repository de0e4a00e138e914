"""Tables for people, as text, Markdown, LaTeX or CSV. Scores are shown × 100."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def label_of(metric: str) -> str:
    return metric.replace("Bleu_", "BLEU-").replace("ROUGE_L", "ROUGE-L")


def points(value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}"


def bracketed(interval: Sequence[float], sign: str = "") -> str:
    return f"[{points(interval[0], sign)}, {points(interval[1], sign)}]"


def score_table(summary: dict[str, Any]) -> Table:
    rows = [
        [label_of(name), points(value), bracketed(summary["intervals"][name])]
        for name, value in summary["scores"].items()
    ]
    rows += [[f"WUPS, type {kind}", points(value), ""] for kind, value in summary.get("by_type", {}).items()]
    return Table(["metric", "score", "95% interval"], rows)


def whole_video_note(summary: dict[str, Any]) -> str | None:
    figures = summary.get("whole_video") or summary.get("whole_video_quoted")
    if not figures:
        return "For the whole-video guess to compare with, give --durations." if "IoU-1" in summary["scores"] else None
    quoted = "" if "whole_video" in summary else " (quoted; --durations measures it)"
    first, second = points(figures["IoU-1"]), points(figures["IoU-2"])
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
    return [
        Table(["blind test", label_of(metric), "drop", "95% interval"], tests),
        Table(["kind of question", "n", "needs most", "drop", "95% interval"], kinds),
    ]


def render(table: Table, style: str = "text") -> str:
    rows = [[" ".join(cell.split()) for cell in row] for row in [table.header, *table.rows]]
    if style == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([_not_a_formula(cell) for cell in row] for row in rows)
        return text.getvalue().rstrip("\n")
    if style == "latex":
        header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
        opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
        return "\n".join([opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])
    if style == "markdown":
        header, *body = ("| " + " | ".join(map(_markdown, row)) + " |" for row in rows)
        return "\n".join([header, "|---|" + "---:|" * (len(table.header) - 1), *body])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _not_a_formula(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+][\d.]+", cell) else cell


def _markdown(cell: str) -> str:
    return re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[]", r"\\\g<0>", cell)


_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "−": "$-$"},
}


def _latex(cell: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in cell)
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped  # else the line break before would take it
