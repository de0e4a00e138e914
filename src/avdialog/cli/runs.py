"""The commands about runs that exist: `runs`, `table`, `average` and `export`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from avdialog.cli.arguments import add_format, add_systems, named_systems, print_notes, user_path
from avdialog.errors import UserError, suggestion

if TYPE_CHECKING:
    from avdialog.runs.run import Run

SHOWN_SETTINGS = 6  # in a terminal; two presets can differ in a hundred


def runs_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", type=user_path, metavar="DIR", help="runs, or folders of them (default: models)"
    )
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print JSON, on the official scale")
    style.add_argument("--csv", action="store_true", help="print CSV, with scores × 100 as in the table")


def runs_command(args: Namespace) -> None:
    """List runs: their state, progress and scores, and the settings in which they differ.

    example, in the demo's folder:
      avdialog runs
    """
    from avdialog.report.runs import describe_runs, runs_table
    from avdialog.report.tables import render

    described = describe_runs(_runs(args.runs))
    if args.json:
        print(json.dumps(described, indent=1))
    elif args.csv:
        print(render(runs_table(described), "csv"))
    else:
        print(render(runs_table(described, SHOWN_SETTINGS)))
        if (hidden := len(described[0]["settings"]) - SHOWN_SETTINGS) > 0:
            print(f"{hidden} more of the settings differ. Name fewer runs, or see all with --csv or --json.")


def _runs(places: list[Path]) -> list["Run"]:
    from avdialog.runs.run import Run, runs_in

    return [Run(folder) for place in places or [Path("models")] for folder in runs_in(place) or [place]]


def table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", type=user_path, metavar="DIR", help="runs, or folders of them (default: models)"
    )
    add_systems(parser, "RUN", "a named row, of runs with several seeds or on several benchmarks; may be repeated")
    parser.add_argument("--on", action="append", metavar="NAME", help="a column, such as dstc7 (default: all)")
    parser.add_argument("--metric", action="append", metavar="NAME", help="such as BLEU-4 (default: the main one)")
    parser.add_argument("--published", action="store_true", help="add the published results, marked as such")
    add_format(parser)


def table_command(args: Namespace) -> None:
    """Make a paper's table of evaluated runs, with seeds averaged, intervals and significance.

    example, in the demo's folder:
      avdialog table models/mixer --metric CIDEr --metric Exact --format latex
    """
    from avdialog.report.runs import by_seed, paper_records, paper_table, rescore, table_columns
    from avdialog.report.tables import label_of, render
    from avdialog.scoring.statistics import compare

    systems = by_seed(_runs(args.runs)) if args.runs or not args.system else {}
    systems |= {name: _runs(folders) for name, folders in named_systems(args)}
    asked, comparisons, metrics, known = args.metric or [], {}, {}, dict[str, str]()
    for name, column in table_columns(systems, args.on or []).items():
        scored = {system: [rescore(path, "METEOR" in asked) for path in paths] for system, paths in column.items()}
        first = next(iter(scored.values()))[0]
        comparisons[name] = compare(scored, published=args.published and bool(first.published))
        shared = next(iter(comparisons[name]["systems"].values()))["scores"]
        names = {spelling: metric for metric in shared for spelling in (label_of(metric), metric)}
        metrics[name] = [*dict.fromkeys(names[metric] for metric in asked if metric in names)] or [first.main_metric]
        known |= names
    if unknown := [metric for metric in asked if metric not in known]:
        there = ", ".join(dict.fromkeys(map(label_of, known.values())))
        raise UserError(
            f"These evaluations have no metric {unknown[0]}.{suggestion(unknown[0], known)} They have {there}."
        )
    if args.format == "csv":
        print(render(paper_records(comparisons, metrics), "csv"))
    else:
        print(render(paper_table([*systems], comparisons, metrics), args.format))
    results = [system for each in comparisons.values() for system in each["systems"].values()]
    signatures = dict.fromkeys(signature for result in results for signature in result["signatures"])
    legend = (
        "Scores are x 100, with 95% bootstrap intervals over videos, and over seeds where a row has several. "
        "A dagger marks p < 0.05 against a column's first row."
    )
    print_notes([legend, *(f"Signature: {signature}" for signature in signatures)], args.format)


def export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--run", type=user_path, required=True, metavar="DIR", help="the run")
    parser.add_argument("--checkpoint", metavar="NAME", help="best (the default), last, average or epoch-N")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the folder to make")


def export_command(args: Namespace) -> None:
    """Write a folder to share, with a run's weights, tokenizer and settings and a model card.

    example, in the demo's folder:
      avdialog export --run models/mixer --out my-model
    """
    from avdialog.report.export import export
    from avdialog.runs.run import named_run

    print(export(named_run(args.run), args.out, args.checkpoint))


def average_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--run", type=user_path, required=True, metavar="DIR", help="the run")
    parser.add_argument(
        "checkpoints", nargs="*", metavar="NAME", help="default: the epochs that train.keep_epochs kept"
    )


def average_command(args: Namespace) -> None:
    """Average some of a run's checkpoints into the checkpoint `average`.

    example, in the demo's folder:
      avdialog average --run models/mixer best last
    """
    from avdialog.runs.run import average, named_run

    print(average(named_run(args.run), args.checkpoints))
