"""The table for a paper: systems as rows, with their seeds averaged, and benchmarks as columns."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError, some_of, suggestion
from avdialog.lists import OneOrMore, as_list
from avdialog.report.compare import (
    Paths,
    comparison_records,
    leak_mark,
    quoted_label,
    quoted_rows,
    signature_notes,
    two_seeds_notes,
    untested_notes,
)
from avdialog.report.groups import check_grouping, group_labels, group_notes, group_title, lacks_grouping, with_groups
from avdialog.report.labels import label_notes, short_name
from avdialog.report.paper_columns import Column, find_columns
from avdialog.report.paper_rows import Row, find_rows
from avdialog.report.render import Table, as_markdown, bracketed, dialog_notes, label_of, points, render
from avdialog.runs.evaluations import is_one_seed, with_meteor
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.dialogs import DIALOG_SCORES
from avdialog.scoring.error_bars import SIGNIFICANT

log = logging.getLogger(__name__)

# What stands beside each mean, and how the legend says so.
ERRORS = {
    "intervals": "Scores are × 100, with 95% intervals over videos, and over seeds where a row has several.",
    "deviation": "Scores are × 100: the mean, and where a row has several runs, their standard deviation.",
    "none": "Scores are × 100, and means where a row has several runs.",
}
DAGGER = "A dagger marks p < 0.05 against a column's first row."
DAGGER_IN_GROUPS = "A dagger marks p < 0.05 against a column's first row of the same group."

NO_RESULTS: dict[str, Any] = {"systems": {}, "floor": {}, "published": {}}  # of a group that a column lacks


class PaperTable(NamedTuple):
    """The systems' results in each column."""

    results: dict[str, dict[str, Any]]  # each column's comparison, as `compare --json` prints one
    metrics: dict[str, list[str]]  # those that each column shows
    rows: dict[str, Row]  # by their names in the results
    settings: list[str]  # those that have a column
    notes: list[str]  # how to read the table, and its signatures
    errors: str  # one of `ERRORS`
    latex_names: Collection[str]  # the rows whose names are LaTeX, and not text
    by: str | None = None  # what groups the questions, if each system has a line for each group

    def __repr__(self) -> str:
        """The table with its notes."""
        return "\n".join([self.render(), "", *self.notes])

    def _repr_markdown_(self) -> str:
        """The same, as a notebook shows it."""
        return "\n\n".join([self.render("markdown"), *map(as_markdown, self.notes)])

    def render(self, style: str = "text") -> str:
        """The table as `text`, `markdown`, `latex` or `csv`."""
        make_table = _records if style == "csv" else _for_reading
        return render(_by_group(self, make_table) if self.by else make_table(self), style)

    def wide(self) -> "PaperTable":
        """A table by turn or by type with one line for each system: a column for each group, and one for all."""
        if not self.by:
            return self
        results = {}
        metrics = {}
        for name, comparison in self.results.items():
            prefix = f"{name} " if len(self.results) > 1 else ""
            groups = comparison["groups"]
            titled = {f"turn {label}" if self.by == "turn" else label: groups[label] for label in groups}
            overall = "overall" if "all" in titled else "all"
            for title, part in (titled | {overall: comparison}).items():
                results[prefix + title] = part
                metrics[prefix + title] = self.metrics[name]
        return self._replace(results=results, metrics=metrics, by=None)


def table(
    runs: Paths = (),
    systems: Mapping[str, Paths] | None = None,
    *,
    on: OneOrMore[str] = (),
    metrics: OneOrMore[str] = (),
    published: bool = False,
    errors: str = "intervals",
    latex_names: OneOrMore[str] = (),
    by: str | None = None,
    settings: OneOrMore[str] = (),
) -> PaperTable:
    """The table of `runs`, baselines, evaluations or folders of them, and of named `systems`; by default, of models/.

    `by` is `turn` or `type`, for the scores on each such group of questions.
    Each of the `settings` gets a column, and `all` stands for those in which the rows differ.
    """
    check_options(errors, by, published)
    on = as_list(on or ())
    metrics = as_list(metrics)
    latex_names = as_list(latex_names)
    places = [Path(path) for path in as_list(runs)]
    if not (places or systems):
        places = [Path("models")]
    named = {name: [Path(path) for path in as_list(paths)] for name, paths in (systems or {}).items()}
    rows, settings = find_rows(places, named, as_list(settings))
    columns = find_columns(rows, on, settings)

    _check_measured(columns, metrics)
    results = {}
    main_metrics = {}
    for name, column in columns.items():
        results[name], main_metrics[name] = _compare_column(column, "METEOR" in metrics, published, by)
    if by:
        results = _only_with_groups(results, by, are_asked_for=bool(on))
    rows = [row for row in rows if any(row.name in columns[name].cells for name in results)]
    names = dict.fromkeys(str(row.label) for row in rows)
    for name in latex_names:
        if name not in names:
            raise UserError(f"No row is named {name}. The rows are: {', '.join(names)}.")
    shown = _shown_metrics(results, main_metrics, metrics)
    every_metric = list(dict.fromkeys(metric for theirs in shown.values() for metric in theirs))
    if by == "type" and DIALOG_SCORES.keys() & set(every_metric):
        raise UserError("A dialog has questions of several types, so a score of dialogs cannot go with --by type.")
    labels = [label for row in rows for label in (row.label, *row.values.values())]
    labels += [columns[name].label for name in results]
    notes = _notes(results, every_metric, errors, by, label_notes(labels))
    return PaperTable(results, shown, {row.name: row for row in rows}, settings, notes, errors, latex_names, by)


def check_options(errors: str, by: str | None, published: bool) -> None:
    check_grouping(by, published)
    if errors not in ERRORS:
        raise UserError(f"errors must be one of {', '.join(ERRORS)}, not {errors!r}.")


def _notes(
    results: dict[str, Any], metrics: Sequence[str], errors: str, by: str | None, on_labels: list[str]
) -> list[str]:
    comparisons = list(results.values())
    notes = [f"{ERRORS[errors]} {DAGGER_IN_GROUPS if by else DAGGER}", *untested_notes(comparisons, metrics)]
    if errors == "intervals":
        notes += two_seeds_notes(comparisons)
    notes += group_notes(results, metrics) if by else dialog_notes(metrics)
    own = [name for name, each in results.items() if next(iter(each["systems"].values()))["history"] == "own"]
    if own:
        notes.append(f"Own history in {', '.join(own)}: the earlier turns had the model's own answers.")
    return notes + on_labels + signature_notes(comparisons)


def _only_with_groups(results: dict[str, Any], by: str, are_asked_for: bool) -> dict[str, Any]:
    """The columns whose benchmarks have the grouping. One that was asked for must."""
    lacking = [name for name, comparison in results.items() if not comparison["groups"]]
    if lacking and (are_asked_for or len(lacking) == len(results)):
        raise lacks_grouping(", ".join(lacking), by)
    if lacking:
        log.warning("Left out, as they have no scores by %s: %s.", by, ", ".join(lacking))
    return {name: comparison for name, comparison in results.items() if name not in lacking}


def _check_measured(columns: Mapping[str, Column], metrics: Sequence[str]) -> None:
    """Refuse a judge's or the user's metric, or a score of dialogs, that only some evaluations of a column have."""
    for column in columns.values():
        evaluations = [evaluation for cell in column.cells.values() for evaluation in cell]
        signed = {name for evaluation in evaluations for name in evaluation.record.metric_signatures}
        of_dialogs = {name for evaluation in evaluations for name in evaluation.record.scores if name in DIALOG_SCORES}
        for name in signed | of_dialogs:
            lacking = [each.folder for each in evaluations if name not in each.record.scores]
            if lacking and {name, label_of(name)} & set(metrics):
                raise UserError(f"{name} was not measured in {some_of(lacking)}. Evaluate that again with it.")


def _compare_column(column: Column, meteor: bool, published: bool, by: str | None) -> tuple[dict[str, Any], str]:
    """A column's comparison, and its main metric."""
    scored = {}
    for system, cell in column.cells.items():
        scored[system] = [with_meteor(evaluation.scored(), meteor) for evaluation in cell]
    first = next(iter(scored.values()))[0]
    one_seed = [system for system, cell in column.cells.items() if is_one_seed(cell)]
    results = compare_scores(scored, published=published and bool(first.published), one_seed=one_seed)
    if by:
        results = with_groups(results, scored, by, one_seed=one_seed)
    return results, first.main_metric


def _shown_metrics(results: dict[str, Any], main: dict[str, str], asked: Sequence[str]) -> dict[str, list[str]]:
    """For each column, those of the asked metrics that it has, or else its main one."""
    shown = {}
    known: dict[str, str] = {}
    for name, comparison in results.items():
        scores = next(iter(comparison["systems"].values()))["scores"]
        spellings = {spelling: metric for metric in scores for spelling in (label_of(metric), metric)}
        found = [spellings[metric] for metric in asked if metric in spellings]
        shown[name] = list(dict.fromkeys(found)) or [main[name]]
        known |= spellings
    for metric in asked:
        if metric not in known:
            there = ", ".join(dict.fromkeys(map(label_of, known.values())))
            raise UserError(f"These evaluations have no metric {metric}.{suggestion(metric, known)} They have {there}.")
    return shown


def _by_group(paper: PaperTable, make_table: Callable[[PaperTable], Table]) -> Table:
    """Each group's table, one under another, with the group's name and size after each system's name and settings."""
    comparisons = list(paper.results.values())
    sizes = _group_sizes(paper, group_labels(comparisons))
    rows: list[list[str]] = []
    bold: set[tuple[int, int]] = set()
    latex_rows: set[int] = set()
    rules = set()
    lead = 1 + len(paper.settings)
    for label in group_labels(comparisons):
        results = {name: each["groups"].get(label, NO_RESULTS) for name, each in paper.results.items()}
        part = make_table(paper._replace(results=results))
        added = [label, *(theirs[label] for theirs in sizes.values())]
        latex_rows |= {len(rows) + row for row in part.latex_names}
        bold |= {(len(rows) + row, len(added) + column) for row, column in part.bold}
        if len(paper.rows) > 1:  # one system alone needs no line after each row
            rules.add(len(rows))
        rows += [[*cells[:lead], *added, *cells[lead:]] for cells in part.rows]
    titles = make_table(paper).header
    header = [*titles[:lead], group_title(comparisons), *sizes, *titles[lead:]]
    return Table(header, rows, bold, latex_rows, rules, text_columns=lead + 1)


def _group_sizes(paper: PaperTable, labels: Sequence[str]) -> dict[str, dict[str, str]]:
    """By its title, each column that counts the groups' questions. One is enough if all scores are of as many."""
    sizes = {}
    for name, comparison in paper.results.items():
        for metric in paper.metrics[name]:
            counts = {label: group["questions"].get(metric, 0) for label, group in comparison["groups"].items()}
            sizes[name, metric] = {label: str(counts.get(label, 0)) for label in labels}
    first = next(iter(sizes.values()))
    if all(theirs == first for theirs in sizes.values()):
        return {"n": first}
    if all(theirs == sizes[name, paper.metrics[name][0]] for (name, _), theirs in sizes.items()):
        return {f"{name} n": theirs for (name, _), theirs in sizes.items()}
    return {f"{name} {label_of(metric)} n": theirs for (name, metric), theirs in sizes.items()}


def _for_reading(paper: PaperTable) -> Table:
    """Each column's best system is bold unless all tie, and † marks p < 0.05 against its first."""
    columns = [(name, metric) for name in paper.results for metric in paper.metrics[name]]
    rows: list[list[str]] = []
    bold = set()
    for system, row in paper.rows.items():
        counts = {each["systems"][system]["runs"] for each in paper.results.values() if system in each["systems"]}
        label = row.label
        if len(counts) == 1 and max(counts) > 1:
            label = label.adding(f"{max(counts)} {'seeds' if row.are_seeds else 'runs'}")
        cells = [str(label), *map(str, row.values.values())]
        for name, metric in columns:
            systems = paper.results[name]["systems"]
            if system not in systems or metric not in systems[system]["scores"]:
                cells.append("–")
                continue
            scores = [each["scores"][metric] for each in systems.values()]
            if systems[system]["scores"][metric] == max(scores) > min(scores):
                bold.add((len(rows), len(cells)))
            cells.append(_cell(systems[system], metric, paper.errors, with_count=len(counts) > 1))
        rows.append(cells)

    quoted = {name: quoted_rows(comparison) for name, comparison in paper.results.items()}
    for key in dict.fromkeys(key for theirs in quoted.values() for key in theirs):
        values = [quoted[name].get(key, {}).get(metric) for name, metric in columns]
        cells = ["–" if value is None else points(value) for value in values]
        rows.append([quoted_label(*key), *["–"] * len(paper.settings), *cells])
    latex_rows = {index for index, row in enumerate(paper.rows.values()) if str(row.label) in paper.latex_names}
    return Table(
        ["system", *map(short_name, paper.settings), *(f"{name} {label_of(metric)}" for name, metric in columns)],
        rows,
        bold,
        latex_rows,
        rules={len(paper.rows)},
        text_columns=1 + len(paper.settings),
    )


def _cell(result: dict[str, Any], metric: str, errors: str, with_count: bool) -> str:
    text = points(result["scores"][metric], metric=metric)
    if errors == "intervals":
        text += f" {bracketed(result['intervals'][metric], metric=metric)}"
    if errors == "deviation" and "spread" in result:
        text += f" ± {points(result['spread'][metric], metric=metric)}"
    p = result["difference"][metric]["p"] if "difference" in result else None
    if p is not None and p < SIGNIFICANT:
        text += "†"
    if with_count:
        text += f" (n={result['runs']})"
    return text + leak_mark(result)


def _records(paper: PaperTable) -> Table:
    """The same table for a spreadsheet, with one number in each cell."""
    header = []
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for name, comparison in paper.results.items():
        records = comparison_records(comparison, paper.metrics[name])
        columns = [f"{name} {column}" for column in records.header[2:]]
        header += columns
        for system, source, *cells in records.rows:
            rows.setdefault((system, source), {}).update(zip(columns, cells, strict=True))
    lines = []
    for (system, source), by_column in rows.items():
        lead = [system, *[""] * len(paper.settings)]
        if source.startswith("measured"):
            lead = [str(paper.rows[system].label), *map(str, paper.rows[system].values.values())]
        lines.append([*lead, source, *(by_column.get(column, "") for column in header)])
    return Table(["system", *paper.settings, "source", *header], lines)
