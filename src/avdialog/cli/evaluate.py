"""Answer a split's questions with a run or a pretrained model, and score them.

example, in the demo's folder:
  avdialog evaluate --run models/mixer --dstc 10 --no-meteor
"""

import sys
from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import (
    add_overrides,
    add_run,
    add_scoring,
    chosen_run,
    flag_overrides,
    refuse_with_pretrained,
    user_path,
)
from avdialog.cli.output import print_summary
from avdialog.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--videos", type=user_path, metavar="DIR", help="the video files, for --pretrained")
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the test set (default: the run's)")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="default: test")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: a folder in the run")
    parser.add_argument("--blind", action="store_true", help="score again with each input taken away")
    parser.add_argument(
        "--picture", action="append", default=[], metavar="VIDEO", help="draw this example in the report"
    )
    add_scoring(parser, required=False)
    add_overrides(parser)


def execute(args: Namespace) -> None:
    from avdialog.published.settings import change_settings, load_settings

    flags = {name: f"dataset.{name}" for name in ("dstc", "references", "extra_references", "durations")}
    overrides = ["dataset.test=null"] * bool(args.dstc) + flag_overrides(args, **flags)
    options = {"split": args.split, "out": args.out, "meteor": not args.no_meteor}
    if bool(args.pretrained) != bool(args.videos):
        raise UserError("--pretrained and --videos go together. A run reads features, which `avdialog extract` makes.")
    if args.pretrained:
        from avdialog.evaluation.baseline import evaluate_pretrained

        refuse_with_pretrained(args, "checkpoint", "blind", "picture")
        folder, summary = evaluate_pretrained(
            args.pretrained, args.videos, load_settings("pretrained", overrides), **options
        )
    else:
        from avdialog.evaluation.evaluate import evaluate

        run = chosen_run(args)
        settings = change_settings(run.settings, overrides)
        folder, summary = evaluate(
            run, settings, checkpoint=args.checkpoint, blind=args.blind, pictured=args.picture, **options
        )
    if summary:
        print_summary(summary, args.json)
    if (folder / "answers.json").exists():
        print(f"The answers and report.html are in {folder}.", file=sys.stderr)
