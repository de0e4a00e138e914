"""Train a model, or resume its training.

example, in the demo's folder:
  avdialog train --model mixer --tag short train.max_steps=5
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_preset, preset_settings


def add_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    parser.add_argument("--tag", metavar="NAME", help="the run's name (default: the preset's, and a hash of overrides)")
    parser.add_argument("--wandb_mode", choices=["offline", "online", "disabled"], help="default: offline")
    parser.add_argument("--wandb_project", metavar="NAME", help="default: avdialog")


def execute(args: Namespace) -> None:
    settings = preset_settings(args, wandb_mode="wandb.mode", wandb_project="wandb.project")

    from avdialog.published.settings import override_layer
    from avdialog.training.start import default_tag, train

    print(train(settings, args.tag or default_tag(args.model, override_layer(args.overrides).values)).folder)
