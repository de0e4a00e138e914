"""Turn a checkpoint of the published MST-MIXER program into a run.

example, with the authors' two files at hand:
  avdialog import-checkpoint epoch_best.ckpt --model-config bart_config.json --out models/published
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import user_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=user_path, metavar="CKPT", help="the .ckpt file")
    parser.add_argument("--model-config", type=user_path, required=True, metavar="JSON", help="its model's JSON file")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the run to make")


def execute(args: Namespace) -> None:
    from avdialog.published.checkpoint import import_checkpoint

    print(import_checkpoint(args.checkpoint, args.model_config, args.out).folder)
