"""Look over a set-up without training: files, shapes, cuts, overlap and disk.

example, in the demo's folder:
  avdialog check --model mixer
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_preset, preset_settings
from avdialog.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    parser.add_argument("--download", action="store_true", help="also cache its models, for nodes that are offline")


def execute(args: Namespace) -> None:
    settings = preset_settings(args)

    from avdialog.evaluation.check import check

    problems = []
    for level, text in check(settings, args.download):
        if level == "problem":
            problems.append(text)
        else:
            print(f"{level:4}  {text}", flush=True)
    if problems:
        raise UserError("\n".join([f"The check found {len(problems)} problem{'s' * (len(problems) > 1)}.", *problems]))
    print("Ready to train.")
