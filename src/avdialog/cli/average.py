"""Average some of a run's checkpoints into the checkpoint `average`.

example, in the demo's folder:
  avdialog average --run models/mixer best last
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import user_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--run", type=user_path, required=True, metavar="DIR", help="the run")
    parser.add_argument(
        "checkpoints", nargs="*", metavar="NAME", help="default: the epochs that train.keep_epochs kept"
    )


def execute(args: Namespace) -> None:
    from avdialog.models.run import Run
    from avdialog.training.checkpoints import average

    print(average(Run(args.run), args.checkpoints))
