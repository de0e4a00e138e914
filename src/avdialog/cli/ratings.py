"""The commands about people's ratings: `correlate` and `sheets`."""

import json
from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import (
    add_bootstrap,
    add_format,
    add_own_metrics,
    add_own_scoring,
    add_scoring,
    add_systems,
    chosen_metrics,
    chosen_references,
    named_systems,
    print_notes,
    user_path,
)
from avdialog.errors import UserError


def correlate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", type=user_path, metavar="TABLE", help="questions, answers, references and ratings")
    parser.add_argument("--one-reference", action="store_true", help="give the metrics only each question's first")
    parser.add_argument("--no-meteor", action="store_true", help="leave METEOR out; it takes Java and a few seconds")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_own_metrics(parser)
    add_format(parser)


def correlate_command(args: Namespace) -> None:
    """Give each metric's correlation with people's ratings of answers.

    example, with a table of rated answers at hand:
      avdialog correlate rated.csv --no-meteor
    """
    from avdialog.ratings.correlation import correlate, correlation_table, read_rated
    from avdialog.report.tables import render

    rated = read_rated(args.table)
    results = correlate(rated, chosen_metrics(args), not args.no_meteor, 1 if args.one_reference else None)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    print(render(correlation_table(results), args.format))
    print_notes(
        ["Correlations over single answers, with 95% bootstrap intervals over videos or questions."], args.format
    )


def sheets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", nargs="*", type=user_path, metavar="ANSWERS", help="a file or a run for each system")
    add_systems(parser, "ANSWERS", "a named system; may be repeated")
    direction = parser.add_mutually_exclusive_group(required=True)
    direction.add_argument("--out", type=user_path, metavar="DIR", help="write sheets into this new folder")
    direction.add_argument("--read", type=user_path, metavar="DIR", help="read the filled sheets of that folder")
    parser.add_argument("--on", metavar="NAME", help="the runs' evaluation, such as dstc7")
    parser.add_argument("--questions", type=int, default=100, metavar="N", help="drawn at random (default: 100)")
    parser.add_argument("--raters", type=int, default=3, metavar="N", help="default: 3")
    add_scoring(parser, required=False)
    add_own_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def sheets_command(args: Namespace) -> None:
    """Write blinded sheets of systems' answers for people to rate, or read the filled sheets.

    example, in the demo's folder:
      avdialog sheets models/mixer/dstc7 --out to-rate --questions 10
    """
    if args.read:
        _print_ratings(args)
        return
    from avdialog.ratings.sheets import write_sheets
    from avdialog.report.comparison import name_systems, score_systems

    if args.questions < 1 or not 1 <= args.raters <= 1000:
        raise UserError("--questions must be at least 1, and --raters from 1 to 1,000.")
    references = chosen_references(args) if args.references else None
    systems = score_systems(name_systems(args.answers, named_systems(args)), references, args.on, meteor=False)
    for name, runs in systems.items():
        if len(runs) > 1:
            raise UserError(f"People rate one run of each system, and {name} has {len(runs)}.")
    write_sheets(args.out, {name: runs[0] for name, runs in systems.items()}, args.questions, args.raters, args.seed)
    print(f"Give each rater instructions.txt and one file of {args.out / 'sheets'}, but not key.json.")


def _print_ratings(args: Namespace) -> None:
    from avdialog.ratings.sheets import read_sheets
    from avdialog.report.comparison import comparison_table, untested_notes
    from avdialog.report.tables import render

    results = read_sheets(args.read)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    print(render(comparison_table(results | {"floor": {}, "published": {}}, ["Rating"]), args.format))
    alpha = "cannot be told" if results["alpha"] is None else f"is {results['alpha']:.2f}"
    notes = [
        f"Mean ratings from 1 to 5 of {results['questions']} questions, with 95% intervals over videos.",
        "A p is about these answers and raters on other videos, and does not cover the luck of training.",
        *untested_notes([results]),
        f"The raters' agreement, as Krippendorff's alpha, {alpha}. Filled sheets: {', '.join(results['raters'])}.",
        f"{args.read / 'rated.csv'} has each answer's mean, for `avdialog correlate`.",
    ]
    print_notes(notes, args.format)
