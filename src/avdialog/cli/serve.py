"""Serve a page, to this machine alone, on which to upload a video and ask about it.

example, in the video demo's folder:
  avdialog serve --run models/mixer
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_assistant, chosen_assistant
from avdialog.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=7860, help="default: 7860")
    parser.add_argument("--max-upload", type=float, default=200, metavar="MB", help="default: 200")
    add_assistant(parser)


def execute(args: Namespace) -> None:
    if not 0 < args.port < 65536:
        raise UserError(f"--port must be from 1 to 65535, not {args.port}.")
    if not 0 < args.max_upload < 1e6:
        raise UserError(f"--max-upload must be a number of megabytes above 0, not {args.max_upload:g}.")

    from avdialog.app.page import serve

    serve(lambda: chosen_assistant(args), args.port, round(args.max_upload * 1e6))
