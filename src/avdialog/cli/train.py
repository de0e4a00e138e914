"""The commands that make runs: `check`, `train`, `average` and `import-checkpoint`."""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_preset, preset_settings, user_path
from avdialog.errors import UserError


def check_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    parser.add_argument("--download", action="store_true", help="also cache its models, for nodes that are offline")
    parser.add_argument("--no-measure", action="store_true", help="run no steps to measure memory and time")


def check_command(args: Namespace) -> None:
    """Look over a set-up without training: files, shapes, cuts, overlap, disk, memory and time.

    example, in the demo's folder:
      avdialog check --model mixer
    """
    settings = preset_settings(args)

    from avdialog.training.check import check

    problems = []
    for level, text in check(settings, args.download, not args.no_measure):
        if level == "problem":
            problems.append(text)
        else:
            print(f"{level:4}  {text}", flush=True)
    if problems:
        raise UserError("\n".join([f"The check found {len(problems)} problem{'s' * (len(problems) > 1)}.", *problems]))
    print("Ready to train.")


def train_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    parser.add_argument("--tag", metavar="NAME", help="the run's name (default: the preset's, and a hash of overrides)")
    parser.add_argument("--wandb_mode", choices=["offline", "online", "disabled"], help="default: offline")
    parser.add_argument("--wandb_project", metavar="NAME", help="default: avdialog")


def train_command(args: Namespace) -> None:
    """Train a model, or resume its training.

    example, in the demo's folder:
      avdialog train --model mixer --tag short train.max_steps=5
    """
    settings = preset_settings(args, wandb_mode="wandb.mode", wandb_project="wandb.project")

    from avdialog.training.loop import train
    from avdialog.training.setup import default_tag

    print(train(settings, args.tag or default_tag(args.model, args.overrides, settings)).folder)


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
    from avdialog.runs.run import Run, average

    print(average(Run(args.run), args.checkpoints))


def import_checkpoint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=user_path, metavar="CKPT", help="the .ckpt file")
    parser.add_argument("--model-config", type=user_path, required=True, metavar="JSON", help="its model's JSON file")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the run to make")


def import_checkpoint_command(args: Namespace) -> None:
    """Turn a checkpoint of the published MST-MIXER program into a run.

    example, with the authors' two files at hand:
      avdialog import-checkpoint epoch_best.ckpt --model-config bart_config.json --out models/published
    """
    from avdialog.compat.checkpoint import import_checkpoint

    print(import_checkpoint(args.checkpoint, args.model_config, args.out).folder)
