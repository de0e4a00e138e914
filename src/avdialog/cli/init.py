"""Write the presets, scripts and folders for working outside a checkout.

example:
  avdialog init --out my-experiments
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import user_path
from avdialog.workspace import write_workspace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=user_path, default=".", metavar="DIR", help="default: the current folder")


def execute(args: Namespace) -> None:
    print("\n".join(map(str, write_workspace(args.out))) or "Everything is there already.")
