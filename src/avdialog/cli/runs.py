"""The commands about runs that exist: `runs`, `table`, `average` and `export`."""

import json
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.cli.arguments import add_format, add_systems, add_trust, named_systems, print_notes, user_path
from avdialog.errors import UserError, counted

if TYPE_CHECKING:
    from avdialog.report.paper import PaperTable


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
    from avdialog.report.listing import list_runs, runs_table
    from avdialog.report.render import render

    described = list_runs(args.runs)
    if args.json:
        print(json.dumps(described, indent=1))
    elif args.csv:
        print(render(runs_table(described), "csv"))
    else:
        _print_runs(described)


def _print_runs(described: list[dict[str, Any]]) -> None:
    """With as many of the differing settings as fit the terminal's width. Two presets can differ in a hundred."""
    from avdialog.report.listing import runs_table
    from avdialog.report.render import render

    def lines_with(settings: int) -> list[str]:
        return render(runs_table(described, settings)).splitlines()

    width = shutil.get_terminal_size(fallback=(120, 0)).columns
    differing = len(described[0]["settings"])
    shown = 0
    while shown < differing and max(map(len, lines_with(shown + 1))) <= width:
        shown += 1
    print(*lines_with(shown), sep="\n")
    if shown < differing:
        hidden = counted(differing - shown, "differing setting")
        print(f"There is no room for {hidden}. Name fewer runs, or see all with --csv or --json.")


def table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", type=user_path, metavar="DIR", help="runs, evaluations, or folders of runs (default: models)"
    )
    add_systems(parser, "RUN", "a named row, of runs with several seeds or on several benchmarks; may be repeated")
    parser.add_argument("--latex-name", action="append", default=[], metavar="NAME", help="a row whose name is LaTeX")
    parser.add_argument("--on", action="append", metavar="NAME", help="a column, such as dstc7 (default: all)")
    parser.add_argument(
        "--setting",
        action="append",
        default=[],
        metavar="NAME",
        help="give a setting a column, such as optim.lr; all: each in which the rows differ",
    )
    add_table_options(parser)


def add_table_options(parser: ArgumentParser) -> None:
    parser.add_argument("--metric", action="append", metavar="NAME", help="such as BLEU-4 (default: the main one)")
    parser.add_argument(
        "--errors", choices=["intervals", "deviation", "none"], default="intervals", help="beside each mean"
    )
    parser.add_argument("--by", choices=["turn", "type"], help="score each turn, or each type of question")
    parser.add_argument("--wide", action="store_true", help="with --by: a column for each, and not a line")
    parser.add_argument("--published", action="store_true", help="add the published results, marked as such")
    add_format(parser)


def table_options(args: Namespace) -> dict[str, Any]:
    if args.wide and not args.by:  # now, and not after a sweep
        raise UserError("--wide puts turns or types side by side, so it needs --by.")
    return {"metrics": args.metric or (), "errors": args.errors, "by": args.by, "published": args.published}


def table_command(args: Namespace) -> None:
    """Make a paper's table of evaluated runs, with seeds averaged, intervals and significance.

    example, in the demo's folder:
      avdialog table models/mixer --metric CIDEr --metric Exact --format latex
    """
    from avdialog.report.paper import table

    systems: dict[str, list[Path]] = {}
    for name, paths in named_systems(args):  # a name that is given again gets more runs
        systems.setdefault(name, []).extend(paths)
    made = table(
        args.runs, systems, on=args.on or (), latex_names=args.latex_name, settings=args.setting, **table_options(args)
    )
    print_table(made, args)


def print_table(table: "PaperTable | None", args: Namespace) -> None:
    if table:
        print((table.wide() if args.wide else table).render(args.format))
        print_notes(table.notes, args.format)


def export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--run", type=user_path, required=True, metavar="DIR", help="the run")
    parser.add_argument("--checkpoint", metavar="NAME", help="best (the default), last, average or epoch-N")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the folder to make")
    add_trust(parser)


def export_command(args: Namespace) -> None:
    """Write a folder to share, with a run's weights, tokenizer, settings and code, and a model card.

    example, in the demo's folder:
      avdialog export --run models/mixer --out my-model
    """
    from avdialog.report.export import export
    from avdialog.runs.evaluations import named_run

    print(export(named_run(args.run), args.out, args.checkpoint, trust_code=args.trust_code))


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
    from avdialog.runs.evaluations import named_run

    print(named_run(args.run).average(args.checkpoints))
