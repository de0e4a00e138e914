"""The commands that converse about a video: `chat` and `serve`."""

import logging
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from unicodedata import east_asian_width

from avdialog.cli.arguments import add_assistant, chosen_assistant, user_path
from avdialog.errors import LoggedWarnings, UserError

log = logging.getLogger(__name__)

CLEAR_LINE = "\x1b[K"


def chat_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--video", type=user_path, required=True, metavar="FILE", help="with --features, its name")
    parser.add_argument("--question", action="append", metavar="TEXT", help="repeat it for more; default: from input")
    parser.add_argument("--caption", default="", metavar="TEXT", help="what the video shows")
    parser.add_argument("--summary", default="", metavar="TEXT", help="AVSD's second description")
    add_assistant(parser)


def chat_command(args: Namespace) -> None:
    """Ask a run, or a pretrained model, about a video.

    example, in the video demo's folder:
      avdialog chat --run models/mixer --video new_clip.mp4 --question "What colour is it?"
    """
    if not args.features and not args.video.is_file():  # before a model is loaded
        raise UserError(f"{args.video} is not a file.")
    shown = LoggedWarnings("avdialog")
    conversation = chosen_assistant(args).open(args.video, caption=args.caption, summary=args.summary)
    _show_new_warnings(conversation.warnings, shown)
    interactive = not args.question and sys.stdin.isatty()
    questions = args.question or _input_lines(interactive)
    for question in questions:
        try:
            with _live_line() as show:
                answer = conversation.ask(question, show)
        except UserError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
            continue
        _show_new_warnings(conversation.warnings, shown)
        print(" ".join(answer.text.split()), flush=True)  # one line for each answer
        if answer.truncated:
            print("  (cut off at the length limit, decode.max_length)", file=sys.stderr)
        if answer.span:
            start, end = answer.span
            print(f"  (attended to {start:.1f} to {end:.1f} s)", file=sys.stderr)


@contextmanager
def _live_line() -> Iterator[Callable[[str], None] | None]:
    """At a terminal, a function that shows the end of a growing text on one line, which is then cleared."""
    if not sys.stdout.isatty():
        yield None
        return

    def show(text: str) -> None:
        room = shutil.get_terminal_size().columns - 1  # a line that wraps could not be cleared
        line = "".join(filter(str.isprintable, " ".join(text.split())))
        while sum(2 if east_asian_width(character) in "WF" else 1 for character in line) > room:
            line = line[1:]
        print(f"\r{CLEAR_LINE}{line}", end="", flush=True)

    try:
        yield show
    finally:
        show("")


def _show_new_warnings(warnings: list[str], shown: LoggedWarnings) -> None:
    """Show each warning once, whether or not the conversation has logged it too."""
    for warning in warnings:
        if warning not in shown.messages:
            log.warning("%s", warning)


def _input_lines(interactive: bool) -> Iterator[str]:
    """The lines of standard input that are not blank. At a terminal, each is prompted for."""
    prompt = ""
    if interactive:
        prompt = "> "
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its line editing
        print("Ask a question. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = input(prompt)
        except EOFError:
            return
        line = line.strip().removeprefix("\N{BYTE ORDER MARK}")
        if line:
            yield line


def serve_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=7860, help="default: 7860")
    parser.add_argument("--max-upload", type=float, default=200, metavar="MB", help="default: 200")
    add_assistant(parser)


def serve_command(args: Namespace) -> None:
    """Serve a page, to this machine alone, on which to upload a video and ask about it.

    example, in the video demo's folder:
      avdialog serve --run models/mixer
    """
    if not 0 < args.port < 65536:
        raise UserError(f"--port must be from 1 to 65535, not {args.port}.")
    if not 0 < args.max_upload < 1e6:
        raise UserError(f"--max-upload must be a number of megabytes above 0, not {args.max_upload:g}.")

    from avdialog.app.page import serve

    serve(lambda: chosen_assistant(args), args.port, max_upload_bytes=round(args.max_upload * 1e6))
