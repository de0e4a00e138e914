"""Tables as text, Markdown, LaTeX or CSV, and how numbers are written in them. Scores are shown × 100."""

import csv
import io
import re
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from tabulate import tabulate

LABELS = {
    "ROUGE_L": "ROUGE-L",
    "Judge_accuracy": "judged right",
    "Judge_score": "judged score (0 to 5)",
    "Yes_share": "share of yes",
    "loss": "total loss",
    "gen_loss": "cross-entropy of the answers",
    "elbo_local": "ELBO loss of the local graphs",
    "elbo_global": "ELBO loss of the global graph",
    "lr": "learning rate",
    "backbone_lr": "learning rate of the backbone",
    "grad_norm": "gradient norm",
}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"^": r"\^{}", "~": r"\textasciitilde{}", "\\": r"\textbackslash{}", "|": r"\textbar{}"}
    | {"<": r"\ensuremath{<}", ">": r"\ensuremath{>}", "±": r"$\pm$", "−": "$-$", "†": r"$^\dagger$"}
    | {"–": "--"}
)


class Table(NamedTuple):
    """A header and rows of text."""

    header: list[str]
    rows: list[list[str]]
    bold: Set[tuple[int, int]] = frozenset()  # by row and column, in the styles that have bold
    latex_names: Set[int] = frozenset()  # the rows whose first cell is LaTeX already
    rules: Set[int] = frozenset()  # the rows that LaTeX draws a line above


def label_of(metric: str) -> str:
    """The readable name of a score, or of anything that training logs."""
    return LABELS.get(metric, metric.replace("Bleu_", "BLEU-").replace("_", " "))


def scale_of(metric: str) -> int:
    """What a score is multiplied by to be shown."""
    return 1 if metric in ("Judge_score", "Rating") else 100


def points(value: float, sign: str = "", metric: str = "") -> str:
    scale = scale_of(metric)
    decimals = 2 if scale == 1 else 1
    return f"{scale * value:{sign}.{decimals}f}"


def bracketed(interval: Sequence[float], sign: str = "", metric: str = "") -> str:
    return f"[{points(interval[0], sign, metric)}, {points(interval[1], sign, metric)}]"


def render(table: Table, style: str = "text") -> str:
    """The table in one of the styles, with every cell escaped so that it stays text."""
    escape = _ESCAPES[style]
    lines = []
    for row in [table.header, *table.rows]:
        lines.append([escape(" ".join(cell.split())) for cell in row])
    if style == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(lines)
        return text.getvalue().rstrip("\n")

    header, *rows = lines
    if style == "latex":
        for row_index in table.latex_names:
            rows[row_index][0] = "{}" + table.rows[row_index][0]
    before, after = {"text": ("", ""), "markdown": ("**", "**"), "latex": (r"\textbf{", "}")}[style]
    for row_index, column in table.bold:
        rows[row_index][column] = before + rows[row_index][column] + after
    if style == "latex":
        return _booktabs(header, rows, table.rules)
    alignment = ["left"] + ["left" if style == "text" else "right"] * (len(header) - 1)
    layout = {"text": "plain", "markdown": "pipe"}[style]
    return tabulate(rows, header, layout, disable_numparse=True, colalign=alignment if rows else None)


def _booktabs(header: list[str], rows: list[list[str]], rules: Set[int]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: list[str]) -> str:
        return " & ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + r" \\"

    lines = [r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}", r"\toprule", line(header)]
    for index, row in enumerate(rows):
        if index == 0 or index in rules:
            lines.append(r"\midrule")
        lines.append(line(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def as_markdown(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[]", r"\\\g<0>", text)


def _as_latex(cell: str) -> str:
    escaped = cell.translate(_LATEX)
    if escaped.startswith(("[", "*", "(")):  # at a row's start, the line break or rule before it would swallow that
        return "{}" + escaped
    return escaped


def _not_a_formula(cell: str) -> str:
    """The cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    is_number = re.fullmatch(r"[-+][\d.]+", cell)
    if cell.startswith(("=", "+", "-", "@")) and not is_number:
        return f"'{cell}"
    return cell


_ESCAPES: dict[str, Callable[[str], str]] = {
    "text": str,
    "csv": _not_a_formula,
    "markdown": as_markdown,
    "latex": _as_latex,
}
