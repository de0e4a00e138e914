"""Ask a run, or a pretrained model, about a video.

example, in the video demo's folder:
  avdialog chat --run models/mixer --video new_clip.mp4 --question "What colour is it?"
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress

from avdialog.cli.arguments import add_assistant, chosen_assistant, user_path
from avdialog.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--video", type=user_path, required=True, metavar="FILE", help="with --features, its name")
    parser.add_argument("--question", action="append", metavar="TEXT", help="repeat it for more; default: from input")
    parser.add_argument("--caption", default="", metavar="TEXT", help="what the video shows")
    parser.add_argument("--summary", default="", metavar="TEXT", help="AVSD's second description")
    add_assistant(parser)


def execute(args: Namespace) -> None:
    if not args.features and not args.video.is_file():  # before a model is loaded
        raise UserError(f"{args.video} is not a file.")
    conversation = chosen_assistant(args)[0].open(args.video, caption=args.caption, summary=args.summary)
    typed = not args.question and sys.stdin.isatty()
    for question in args.question or _lines(typed):
        try:
            text, span = conversation.ask(question)
        except UserError as error:
            if not typed:
                raise
            print(f"error: {error}", file=sys.stderr)
            continue
        print(" ".join(text.split()), flush=True)
        if span:
            print(f"  (attended to {span[0]:.1f} to {span[1]:.1f} s)", file=sys.stderr)


def _lines(typed: bool) -> Iterator[str]:
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its line editing
        print("Ask a question. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " if typed else "").strip().removeprefix("\ufeff"):
                yield line
