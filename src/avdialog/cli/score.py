"""Score a file of answers as the organisers do.

example, in the demo's folder:
  avdialog score models/mixer/dstc7/answers.json --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_bootstrap, add_format, add_scoring, user_path
from avdialog.cli.output import print_summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", type=user_path, metavar="ANSWERS", help="answers in the official format")
    add_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def execute(args: Namespace) -> None:
    from avdialog.scoring.score import score

    scored = score(
        args.answers,
        args.references,
        meteor=not args.no_meteor,
        dstc=args.dstc,
        durations=args.durations,
        extra_references=args.extra_references,
    )
    print_summary(scored.summary(args.seed), args.json, args.format)
