"""The commands that make runs: `check`, `train` and `import-checkpoint`."""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_benchmark, add_preset, add_trust, flag_overrides, preset_settings, user_path
from avdialog.errors import UserError


def check_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    add_benchmark(parser)
    parser.add_argument("--download", action="store_true", help="also cache its models, for nodes that are offline")
    parser.add_argument("--no-measure", action="store_true", help="run no steps to measure memory and time")


def check_command(args: Namespace) -> None:
    """Look over a set-up without training: files, shapes, cuts, overlap, disk, memory and time.

    example, in the demo's folder:
      avdialog check --model mixer
    """
    settings = preset_settings(args)

    from avdialog.training.dry_run import check

    check(settings, download=args.download, measure=not args.no_measure)


def train_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    add_benchmark(parser)
    parser.add_argument("--tag", metavar="NAME", help="the run's name (default: the preset's, and the overrides)")
    parser.add_argument(
        "--continue-from", type=user_path, metavar="RUN", help="go on from a run's last weights and settings"
    )
    add_trust(parser)
    parser.add_argument("--wandb_mode", choices=["offline", "online", "disabled"], help="default: offline")
    parser.add_argument("--wandb_project", metavar="NAME", help="default: avdialog")


def train_command(args: Namespace) -> None:
    """Train a model, or resume its training.

    example, in the demo's folder:
      avdialog train --model mixer --tag short train.max_steps=5
    """
    from avdialog.config.hocon import flatten
    from avdialog.config.load import override_layer, with_benchmark
    from avdialog.runs.run import as_run

    flags = {"wandb_mode": "wandb.mode", "wandb_project": "wandb.project"}
    if args.continue_from:
        if args.given & {"model", "config"}:
            raise UserError(
                "--continue-from takes its settings from the run, so it cannot go with --model or --config."
            )
        run = as_run(args.continue_from, args.trust_code)
        settings = with_benchmark(run.continued_settings(), args.benchmark, flag_overrides(args, **flags))
        name = f"{run.name}-continued"
    else:
        settings = preset_settings(args, **flags)
        name = args.model
        if args.trust_code and settings.train.init_from:
            as_run(settings.train.init_from, trust_code=True)
    if args.benchmark:
        name += f"-{args.benchmark}"

    from avdialog.runs.names import default_tag
    from avdialog.training.loop import train

    tag = args.tag or default_tag(name, args.overrides, settings)
    given = flatten(override_layer(args.overrides).values)
    print(train(settings, tag, given).folder)


def import_checkpoint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=user_path, metavar="CKPT", help="the .ckpt file")
    parser.add_argument("--model-config", type=user_path, required=True, metavar="JSON", help="its model's JSON file")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the run to make")


def import_checkpoint_command(args: Namespace) -> None:
    """Turn a checkpoint of the published MST-MIXER program into a run.

    example, with the authors' two files at hand:
      avdialog import-checkpoint epoch_best.ckpt --model-config bart_config.json --out models/published
    """
    from avdialog.published.checkpoint import import_checkpoint

    print(import_checkpoint(args.checkpoint, args.model_config, args.out).folder)
