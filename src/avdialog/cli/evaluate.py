"""Answer a split's questions with a run, and score them.

example, in the demo's folder:
  avdialog evaluate --run models/mixer --dstc 10 --no-meteor
"""

import sys
from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_overrides, add_scoring, flag_overrides, user_path
from avdialog.cli.output import print_summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--run", type=user_path, metavar="DIR", help="default: the only run in models/")
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the test set (default: the run's)")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="default: test")
    parser.add_argument("--checkpoint", metavar="NAME", help="best (the default), last, average or epoch-N")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: a folder in the run")
    parser.add_argument("--blind", action="store_true", help="score again with each input taken away")
    parser.add_argument(
        "--picture", action="append", default=[], metavar="VIDEO", help="draw this example in the report"
    )
    add_scoring(parser, required=False)
    add_overrides(parser)


def execute(args: Namespace) -> None:
    from avdialog.evaluation.evaluate import evaluate
    from avdialog.models.run import Run, only_run
    from avdialog.published.settings import change_settings, override_layer

    flags = {name: f"dataset.{name}" for name in ("dstc", "references", "extra_references", "durations")}
    overrides = ["dataset.test=null"] * bool(args.dstc) + flag_overrides(args, **flags)
    run = (
        Run(args.run) if args.run else only_run(user_path(str(override_layer(overrides).values.get("runs", "models"))))
    )
    folder, summary = evaluate(
        run,
        change_settings(run.settings, overrides),
        split=args.split,
        checkpoint=args.checkpoint,
        out=args.out,
        blind=args.blind,
        meteor=not args.no_meteor,
        pictured=args.picture,
    )
    if summary:
        print_summary(summary, args.json)
    if (folder / "answers.json").exists():
        print(f"The answers and report.html are in {folder}.", file=sys.stderr)
