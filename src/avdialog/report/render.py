"""Tables and notes as text, Markdown, LaTeX or CSV. Scores are shown × 100."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

from tabulate import tabulate

from avdialog.runs.evaluations import EvaluationRecord
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.scored import Summary

LABELS = {
    "ROUGE_L": "ROUGE-L",
    "Judge_accuracy": "judged right",
    "Dialog_Judge_accuracy": "dialogs judged right",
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
    text_columns: int = 1  # how many of the first columns hold names, which are aligned to the left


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
        return _booktabs(header, rows, table.rules, table.text_columns)
    left = len(header) if style == "text" else table.text_columns
    alignment = ["left"] * left + ["right"] * (len(header) - left)
    layout = {"text": "plain", "markdown": "pipe"}[style]
    return tabulate(rows, header, layout, disable_numparse=True, colalign=alignment if rows else None)


def _booktabs(header: list[str], rows: list[list[str]], rules: Set[int], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: list[str]) -> str:
        return " & ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + r" \\"

    alignment = "l" * text_columns + "r" * (len(header) - text_columns)
    lines = [r"\begin{tabular}{" + alignment + "}", r"\toprule", line(header)]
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


# One evaluation's scores as tables and notes.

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
    for label, value in summary.breakdown.items():
        rows.append([label, points(value), ""])
    return Table(["metric", "score", "95% interval"], rows)


def score_notes(summary: Summary) -> list[str]:
    """How many replies or verdicts could not be parsed, what guessing the whole video scores, and of dialogs."""
    notes = []
    if summary.replies:
        unparsed, total = summary.replies["unparsed"], summary.replies["total"]
        notes.append(f"{unparsed} of {total} replies could not be parsed, and count as wrong.")
    for name, count in summary.without_value.items():
        notes.append(f"{count} answers got no value of {label_of(name)}, and are left out of it.")
    if "IoU-1" in summary.scores:
        notes.append(whole_video_note(summary.whole_video, summary.whole_video_quoted))
    notes += dialog_notes(summary.scores)
    if summary.dialogs.get("unanswered"):
        unanswered, total = summary.dialogs["unanswered"], summary.dialogs["total"]
        notes.append(f"{unanswered} of {total} dialogs have an unanswered turn, and are left out of scores of dialogs.")
    return notes


def dialog_notes(metrics: Iterable[str]) -> list[str]:
    """What the scores of whole dialogs are, if any is among the metrics."""
    labels = [label_of(metric) for metric in metrics if metric in DIALOG_SCORES]
    return [f"{', '.join(labels)}: the share of dialogs in which every scored turn is right."] if labels else []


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
