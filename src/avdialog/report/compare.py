"""Comparing systems on one split, from their files of answers, their evaluations or their runs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.errors import UserError
from avdialog.lists import OneOrMore, as_list
from avdialog.report.groups import check_grouping, group_notes, group_title, lacks_grouping, with_groups
from avdialog.report.render import (
    MAJORITY_BASELINES,
    Table,
    as_markdown,
    bracketed,
    dialog_notes,
    label_of,
    points,
    render,
    scale_of,
    whole_video_note,
)
from avdialog.runs.evaluations import (
    ANSWERS,
    DETAILS,
    REPORT,
    Evaluation,
    by_split,
    each_once,
    is_baseline,
    is_current,
    is_one_seed,
    name_with_checkpoint,
    with_meteor,
)
from avdialog.runs.run import Run, is_run
from avdialog.scoring.comparison import FEW_VIDEOS, FEWEST_VIDEOS, ONE_SEED, check_same_questions, compare_scores
from avdialog.scoring.scored import Metric, Scored
from avdialog.tasks.pairing import References, Scorer
from avdialog.tasks.score import open_scorer, read_answers

log = logging.getLogger(__name__)

Paths = OneOrMore[str | Path | Run]
Sources = dict[Path, Evaluation | None]  # a system's paths, each with its evaluation unless it is a bare file

MINOR_METRICS = ("Bleu_1", "Bleu_2", "Bleu_3")
CSV_PARTS = ["", " low", " high", " spread", " difference", " difference low", " difference high", " p"]
WHY_UNTESTED = {
    FEW_VIDEOS: f"A difference on fewer than {FEWEST_VIDEOS} videos is not tested, as no test is reliable on so few.",
    ONE_SEED: (
        "A difference is not tested where either side is a single trained seed: the luck of training is then unknown, "
        "and the intervals cover only the choice of test videos. Train each system with three seeds or more."
    ),
}
TWO_SEEDS = "An interval over two seeds is very wide, or too narrow if they happen to agree. Train three or more."
ONLY_THESE_ANSWERS = (
    "Where a system is one file of answers, p is about those very answers on other videos. "
    "It does not cover the luck of training, so it cannot show that a method is better."
)


class Comparison(NamedTuple):
    """Each system's scores, and its differences from the first."""

    results: dict[str, Any]  # as `compare --json` prints them
    notes: list[str]  # how to read them, and their signatures
    scored: dict[str, list[Scored]]  # each system's table of questions, for each of its runs
    evaluations: list[Evaluation]  # those that the tables were read from

    def __repr__(self) -> str:
        """The table with its notes."""
        return "\n".join([self.render(), "", *self.notes])

    def _repr_markdown_(self) -> str:
        """The same, as a notebook shows it."""
        return "\n\n".join([self.render("markdown"), *map(as_markdown, self.notes)])

    def render(self, style: str = "text", all_metrics: bool = False) -> str:
        """The table as `text`, `markdown`, `latex` or `csv`."""
        return render(self.table(style == "csv", all_metrics), style)

    def table(self, as_records: bool = False, all_metrics: bool = False) -> Table:
        metrics = [metric for metric in _metrics_of(self.results) if all_metrics or metric not in MINOR_METRICS]
        make_table = comparison_records if as_records else comparison_table
        if "groups" not in self.results:
            return make_table(self.results, metrics)

        header = ["system", group_title([self.results]), "n", *make_table(self.results, metrics).header[1:]]
        rows: list[list[str]] = []
        rules = set()
        for label, group in self.results["groups"].items():
            rules.add(len(rows))
            count = str(max(group["questions"].values(), default=0))
            rows += [[system, label, count, *cells] for system, *cells in make_table(group, metrics).rows]
        return Table(header, rows, rules=rules, text_columns=2)


def _metrics_of(results: dict[str, Any]) -> list[str]:
    """Those that the comparison has, or if it has groups, any of them."""
    metrics = list(next(iter(results["systems"].values()))["scores"])
    if "groups" not in results:
        return metrics
    return [metric for metric in metrics if any(metric in group["questions"] for group in results["groups"].values())]


def compare(
    systems: Mapping[str, Paths] | Paths,
    references: str | Path | References | None = None,
    *,
    on: str | None = None,
    meteor: bool = True,
    published: bool = False,
    seed: int = 0,
    metrics: OneOrMore[Metric] = (),
    by: str | None = None,
) -> Comparison:
    """Compare systems: one path each, or by name, a path for each of their seeds. `by` is `turn` or `type`."""
    check_grouping(by, published)
    metrics = as_list(metrics)
    sources = _find_sources(systems, on)
    scored = _score_sources(sources, references, meteor)
    for runs in scored.values():
        for run in runs:
            for metric in metrics:
                if metric.signature not in run.metric_signatures.values():  # its evaluation has not measured that
                    run.add(metric)
    evaluations = {name: list(filter(None, theirs.values())) for name, theirs in sources.items()}
    one_seed = [
        name for name in sources if len(evaluations[name]) == len(sources[name]) and is_one_seed(evaluations[name])
    ]
    results = compare_scores(scored, seed, published, one_seed)
    if by:
        results = with_groups(results, scored, by, seed, one_seed)
        if not results["groups"]:
            raise lacks_grouping("these answers", by)
    has_bare_file = any(list(theirs.values()) == [None] for theirs in sources.values())
    notes = _notes(results, next(iter(scored.values()))[0], has_bare_file)
    return Comparison(results, notes, scored, list(chain(*evaluations.values())))


def score_systems(
    systems: Mapping[str, Paths] | Paths, references: str | Path | References | None, on: str | None, meteor: bool
) -> dict[str, list[Scored]]:
    """Each system's table of questions, for each of its paths."""
    return _score_sources(_find_sources(systems, on), references, meteor)


def _find_sources(systems: Mapping[str, Paths] | Paths, on: str | None) -> dict[str, Sources]:
    if not isinstance(systems, Mapping):
        systems = name_systems([Path(path) for path in as_list(systems)])
    if not systems:
        raise UserError("Give the files of answers to compare.")
    paths = {name: each_once(map(Path, as_list(theirs))) for name, theirs in systems.items()}
    evaluations = _find_evaluations([path for theirs in paths.values() for path in theirs], on)
    sources = {}
    for name, theirs in paths.items():
        sources[name] = {path: evaluations.get(path) for path in _without_repeats(name, theirs, evaluations)}
    return sources


def _score_sources(
    sources: dict[str, Sources], references: str | Path | References | None, meteor: bool
) -> dict[str, list[Scored]]:
    scorer = None
    if references:
        path, evaluation = next(source for theirs in sources.values() for source in theirs.items())
        first = evaluation.folder / ANSWERS if evaluation else path
        named = references if isinstance(references, References) else References(file=references)
        scorer = open_scorer(named, read_answers(first))
    scored: dict[str, list[Scored]] = {}
    for name, theirs in sources.items():
        scored[name] = []
        for path, evaluation in theirs.items():
            run = _score(path, evaluation, scorer, meteor)
            scored[name].append(run)
            meteor = meteor and "METEOR" in run.statistics  # if one lacks it, it cannot be compared
    everyone = [run for runs in scored.values() for run in runs]
    check_same_questions(everyone)
    return scored


def name_systems(paths: Sequence[Path], named: Sequence[tuple[str, Paths]] = ()) -> dict[str, list[Path]]:
    """A system for each path, and then the named ones. No two get the same name."""
    unnamed = [(name, [path]) for name, path in zip(_short_names(paths), paths, strict=True)]
    systems: dict[str, list[Path]] = {}
    for name, theirs in [*unnamed, *named]:
        while name in systems:
            name += " (again)"
        systems[name] = [Path(path) for path in as_list(theirs)]
    return systems


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The parts that tell paths apart: models/a/dstc7/answers.json and models/b/dstc7/answers.json are a and b."""
    parts = []
    for path in paths:
        stem = path.name.removesuffix(".gz").removesuffix(".json") or "answers"
        parts.append([*path.parent.parts, stem])
    for end in (0, -1):
        while parts and all(len(each) > 1 and each[end] == parts[0][end] for each in parts):
            for each in parts:
                each.pop(end)
    return [str(Path(*each)) for each in parts]


def _score(path: Path, evaluation: Evaluation | None, scorer: Scorer | None, meteor: bool) -> Scored:
    if evaluation:
        return with_meteor(evaluation.scored(scorer), meteor)
    if not scorer:
        raise UserError(f"{path} is no run or evaluation, so it needs --references.")
    return scorer.score(read_answers(path), path, meteor)


def _without_repeats(system: str, paths: list[Path], evaluations: dict[Path, Evaluation]) -> list[Path]:
    """The paths, but for those that lead to the same evaluation of the same weights as an earlier one."""
    kept: dict[Any, Path] = {}
    for path in paths:
        evaluation = evaluations.get(path)
        key = evaluation.measurement() if evaluation else path
        if key in kept:
            log.warning(
                "%s counts once in %s, as %s has the same answers of the same weights.", kept[key], system, path
            )
        kept.setdefault(key, path)
    return list(kept.values())


def _find_evaluations(paths: list[Path], asked: str | None) -> dict[Path, Evaluation]:
    """The evaluation for each path that is one, or is its file of answers, or a run, or a baseline's folder."""
    found = {}
    for path in paths:
        if (path / ANSWERS).is_file():
            found[path] = Evaluation(path)
        elif path.name == ANSWERS and any(path.with_name(name).exists() for name in (DETAILS, REPORT)):
            found[path] = Evaluation(path.parent)
    for evaluation in found.values():
        if _is_out_of_date(evaluation):
            log.warning("%s is of weights that its run no longer has.", evaluation.folder)

    offered = {path: _evaluations_by_name(path) for path in paths if path.is_dir() and path not in found}
    if not offered:
        return found
    shared = _shared_name(offered, asked)
    for folder, theirs in offered.items():
        found[folder] = Evaluation(theirs[shared])
        if _is_out_of_date(found[folder]):
            raise UserError(f"{theirs[shared]} is of weights that {folder} no longer has. Evaluate it again.")
        if is_run(folder) and found[folder].has_scores and name_with_checkpoint(found[folder], Run(folder)) != shared:
            log.warning("%s is of the checkpoint %s.", theirs[shared], found[folder].record.checkpoint)
    return found


def _is_out_of_date(evaluation: Evaluation) -> bool:
    run = evaluation.folder.parent
    if not (evaluation.has_scores and evaluation.record.checkpoint and is_run(run)):
        return False
    return not is_current(evaluation.record, Run(run))


def _evaluations_by_name(folder: Path) -> dict[str, Path]:
    """A run's evaluations by their folders' names. A baseline's go by their split, unless several share it."""
    if not is_baseline(folder):
        return {path.parent.name: path.parent for path in sorted(Run(folder).results.glob(f"*/{ANSWERS}"))}
    return {name: evaluation.folder for name, evaluation in by_split(folder).items()}


def _shared_name(offered: dict[Path, dict[str, Path]], asked: str | None) -> str:
    """The evaluation that was asked for, or else the only one that all have."""
    candidates = [asked] if asked else list(next(iter(offered.values())))
    shared = [name for name in candidates if all(name in theirs for theirs in offered.values())]
    if not shared:
        found = "; ".join(f"{folder} has {', '.join(theirs) or 'none'}" for folder, theirs in offered.items())
        raise UserError(
            f"The runs do not share {asked or 'any evaluation'}: {found}. "
            "Run `avdialog evaluate`, or name the evaluations' own folders. "
            "One whose name ends with a hash was made with other settings, which its scores.json lists."
        )
    if len(shared) > 1:
        raise UserError(f"The runs share several evaluations. Choose one with --on: {', '.join(shared)}.")
    return shared[0]


def _notes(results: dict[str, Any], first: Scored, has_bare_file: bool) -> list[str]:
    systems = list(results["systems"].values())
    legend = "Scores are × 100, with 95% intervals over videos in brackets."
    if any(system["runs"] > 1 for system in systems):
        legend += " With several runs, they are over seeds too, and the standard deviation follows the mean."
    notes = [legend, *untested_notes([results]), *two_seeds_notes([results])]
    if "groups" in results:
        notes += group_notes({"": results}, _metrics_of(results))
    else:
        notes += dialog_notes(_metrics_of(results))
    own = _with_own_history(results)
    if own:
        notes.append(
            f"The histories differ: in {', '.join(own)}, the earlier turns had the model's own answers, "
            "and not the dataset's. A difference includes what that costs."
        )
    if has_bare_file and any(each["p"] is not None for each in _differences(results)):
        notes.append(ONLY_THESE_ANSWERS)
    if "IoU-1" in systems[0]["scores"]:
        notes.append(whole_video_note(first.extras.get("whole_video"), first.extras.get("whole_video_quoted")))
    return notes + signature_notes([results])


def _with_own_history(results: dict[str, Any]) -> list[str]:
    """The systems that had their own history, if others had not."""
    own = [name for name, system in results["systems"].items() if system["history"] == "own"]
    return own if len(own) < len(results["systems"]) else []


def untested_notes(comparisons: Sequence[dict[str, Any]], metrics: Collection[str] | None = None) -> list[str]:
    """Why differences in the metrics, or in any, have no p."""
    reasons = {each.get("untested") for results in comparisons for each in _differences(results, metrics)}
    return [note for reason, note in WHY_UNTESTED.items() if reason in reasons]


def two_seeds_notes(comparisons: Sequence[dict[str, Any]]) -> list[str]:
    has_two = any(system["runs"] == 2 for results in comparisons for system in results["systems"].values())
    return [TWO_SEEDS] if has_two else []


def _differences(results: dict[str, Any], metrics: Collection[str] | None = None) -> list[dict[str, Any]]:
    """Those that its table shows: of its groups, if it has any."""
    if "groups" in results:
        return [each for group in results["groups"].values() for each in _differences(group, metrics)]
    found = []
    for system in results["systems"].values():
        found += [each for name, each in system.get("difference", {}).items() if metrics is None or name in metrics]
    return found


def signature_notes(comparisons: Sequence[dict[str, Any]]) -> list[str]:
    """Each signature once, with the names of its rows unless all of a column's have it."""
    notes = []
    for results in comparisons:
        rows: dict[str, list[str]] = {}
        for name, system in results["systems"].items():
            for signature in system["signatures"]:
                rows.setdefault(signature, []).append(name)
        for signature, names in rows.items():
            whose = f" (of {', '.join(names)})" if len(names) < len(results["systems"]) else ""
            notes.append(f"Signature: {signature}{whose}")
    return list(dict.fromkeys(notes))


def leak_mark(system: dict[str, Any]) -> str:
    """What follows a system that was trained on what scores it. A table is pasted without its signatures."""
    return " (leak)" if system["leaked"] else ""


def _marks(results: dict[str, Any], name: str) -> str:
    own = " (own history)" if name in _with_own_history(results) else ""
    return own + leak_mark(results["systems"][name])


def quoted_rows(results: dict[str, Any]) -> dict[tuple[str, str], dict[str, float]]:
    """The scores that are no system's, by their name and source: the majority baseline's, and published ones."""
    rows = {}
    if results["floor"]:
        rows[MAJORITY_BASELINES[results["floor_from"]], "floor"] = results["floor"]
    for name, scores in results["published"].items():
        rows[name, "published"] = scores
    return rows


def quoted_label(name: str, source: str) -> str:
    return f"{name}, published" if source == "published" else name


def comparison_table(results: dict[str, Any], metrics: Sequence[str]) -> Table:
    """A comparison for reading: a row for each system, then one for each difference from the first."""
    systems = results["systems"]
    rows = []
    for name, system in systems.items():
        label = f"{name} ({system['runs']} runs)" if system["runs"] > 1 else name
        rows.append([label + _marks(results, name), *(_score_cell(system, metric) for metric in metrics)])
    first, *others = systems
    for name in others:
        rows.append([f"{name} − {first}", *(_difference_cell(systems[name], metric) for metric in metrics)])
    rules = {len(systems), len(rows)}
    for (name, source), scores in quoted_rows(results).items():
        cells = [points(scores[metric]) if metric in scores else "–" for metric in metrics]
        rows.append([quoted_label(name, source), *cells])
    return Table(["system", *map(label_of, metrics)], rows, rules=rules)


def _score_cell(system: dict[str, Any], metric: str) -> str:
    if metric not in system["scores"]:  # no question of its group has a part in it
        return "–"
    cell = points(system["scores"][metric], metric=metric)
    if "spread" in system:
        cell += f" ± {points(system['spread'][metric], metric=metric)}"
    return f"{cell} {bracketed(system['intervals'][metric], metric=metric)}"


def _difference_cell(system: dict[str, Any], metric: str) -> str:
    if metric not in system["scores"]:
        return "–"
    difference = system["difference"][metric]
    cell = f"{points(difference['value'], '+', metric)} {bracketed(difference['interval'], '+', metric)}"
    p = difference["p"]
    if p is None:
        return cell
    return f"{cell} p<0.001" if p < 0.001 else f"{cell} p={p:.3f}"


def comparison_records(results: dict[str, Any], metrics: Sequence[str]) -> Table:
    """A comparison for a spreadsheet: a row for each system, with one number in each cell."""
    rows = []
    for name, system in results["systems"].items():
        row = [name, "measured" + _marks(results, name), str(system["runs"])]
        for metric in metrics:
            row += _number_cells(system, metric)
        rows.append(row)
    for (name, source), scores in quoted_rows(results).items():
        row = [name, source, ""]
        for metric in metrics:
            row += [_number(scores.get(metric)), *[""] * (len(CSV_PARTS) - 1)]
        rows.append(row)
    columns = [label_of(metric) + part for metric in metrics for part in CSV_PARTS]
    return Table(["system", "source", "runs", *columns], rows)


def _number_cells(system: dict[str, Any], metric: str) -> list[str]:
    """A cell for each of `CSV_PARTS`."""
    if metric not in system["scores"]:
        return [""] * len(CSV_PARTS)
    values = [system["scores"][metric], *system["intervals"][metric], system.get("spread", {}).get(metric)]
    scale = scale_of(metric)
    cells = [_number(value, scale) for value in values]
    if "difference" not in system:
        return [*cells, "", "", "", ""]
    difference = system["difference"][metric]
    low, high = difference["interval"]
    return [*cells, *(_number(value, scale) for value in (difference["value"], low, high)), _number(difference["p"], 1)]


def _number(value: float | None, scale: int = 100) -> str:
    return "" if value is None else f"{round(scale * value, 4):g}"
