"""Tables as text, Markdown, LaTeX or CSV, and how numbers are written in them. Scores are shown × 100."""

import csv
import io
import re
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from tabulate import tabulate

LABELS = {
    "ROUGE_L": "ROUGE-L",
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
)


class Table(NamedTuple):
    """A header and rows of text."""

    header: list[str]
    rows: list[list[str]]
    bold: Set[tuple[int, int]] = frozenset()  # by row and column, in the styles that have bold


def label_of(metric: str) -> str:
    """The readable name of a score, or of anything that training logs."""
    return LABELS.get(metric, metric.replace("Bleu_", "BLEU-").replace("_", " "))


def points(value: float, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}"


def bracketed(interval: Sequence[float], sign: str = "") -> str:
    return f"[{points(interval[0], sign)}, {points(interval[1], sign)}]"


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
    before, after = {"text": ("", ""), "markdown": ("**", "**"), "latex": (r"\textbf{", "}")}[style]
    for row_index, column in table.bold:
        rows[row_index][column] = before + rows[row_index][column] + after
    alignment = ["left"] + ["left" if style == "text" else "right"] * (len(header) - 1)
    layout = {"text": "plain", "markdown": "pipe", "latex": "latex_raw"}[style]
    return tabulate(rows, header, layout, disable_numparse=True, colalign=alignment if rows else None)


def as_markdown(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_|<>&~$]|(?<=\])[(\[]", r"\\\g<0>", text)


def _as_latex(cell: str) -> str:
    escaped = cell.translate(_LATEX)
    if escaped.startswith(("[", "*")):  # at a row's start, the line break before it would swallow that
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
