"""The commands that converse about a video: `chat` and `serve`."""

import logging
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from unicodedata import east_asian_width

from avdialog.cli.arguments import add_assistant, chosen_assistant, user_path
from avdialog.errors import LoggedWarnings, UserError

if TYPE_CHECKING:
    from avdialog.dialog.question import Answer

log = logging.getLogger(__name__)

CLEAR_LINE = "\x1b[K"

# How a line begins that gives a time. Neither "3:30 is what the clock shows?" nor "@anna is who?" gives one.
TIME_MARK = re.compile(r"\s*@\s*(all(?!\S)|[-+.]?\d\S*)\s*", re.IGNORECASE)
HINT = """Ask a question. Ctrl-D ends the conversation.
Begin a line with @1:23 to ask at that moment of the video from then on, or with @all to ask about all of it."""


def chat_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--video", type=user_path, required=True, metavar="FILE", help="with --features, its name")
    parser.add_argument("--question", action="append", metavar="TEXT", help="repeat it for more; default: from input")
    parser.add_argument(
        "--time",
        metavar="T",
        help="ask at this moment of the video, in seconds or as M:SS; default: about all of it. A question that begins "
        "with @1:23, or with @all, changes that for itself and those that follow",
    )
    parser.add_argument("--caption", default="", metavar="TEXT", help="what the video shows")
    parser.add_argument("--summary", default="", metavar="TEXT", help="AVSD's second description")
    add_assistant(parser)


def chat_command(args: Namespace) -> None:
    """Ask a run, a pretrained model or your own function about a video.

    example, in the video demo's folder:
      avdialog chat --run models/mixer --video new_clip.mp4 --question "What colour is it?"
    """
    from avdialog.dialog.time import as_clock, read_time

    if not args.features and not args.video.is_file():  # before a model is loaded
        raise UserError(f"{args.video} is not a file.")
    time = read_time(args.time, "--time")
    for line in args.question or []:  # a time that cannot be read is refused now too
        _time_and_question(line, time)
    shown = LoggedWarnings("avdialog")
    conversation = chosen_assistant(args).open(args.video, caption=args.caption, summary=args.summary)
    _show_new_warnings(conversation.warnings, shown)
    interactive = not args.question and sys.stdin.isatty()

    def prompt() -> str:
        return "> " if time is None else f"at {as_clock(time)}> "

    for line in args.question or _input_lines(prompt if interactive else None):
        try:
            time, question = _time_and_question(line, time)
            if question is None:
                continue
            with _live_line() as show:
                answer = conversation.ask(question, show, time=time)
        except UserError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
            continue
        _show_new_warnings(conversation.warnings, shown)
        _show_answer(answer, is_timed=time is not None)


def _time_and_question(line: str, time: float | None) -> tuple[float | None, str | None]:
    """A line's own time, or else the `time` in force, and its question. A line that only gives a time has none."""
    from avdialog.dialog.time import read_time

    mark = TIME_MARK.match(line)
    if not mark:
        return time, line
    time = None if mark[1].lower() == "all" else read_time(mark[1], "After @")
    return time, line[mark.end() :] or None


def _show_answer(answer: "Answer", is_timed: bool) -> None:
    from avdialog.dialog.time import as_clock

    print(" ".join(answer.text.split()), flush=True)  # one line for each answer
    if answer.truncated:
        print("  (cut off at the length limit, decode.max_length)", file=sys.stderr)
    if answer.span:
        start, end = (round(seconds, 1) for seconds in answer.span)
        span = f"{as_clock(start)} to {as_clock(end)}" if is_timed else f"{start:.1f} to {end:.1f} s"
        print(f"  (attended to {span})", file=sys.stderr)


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


def _input_lines(prompt: Callable[[], str] | None) -> Iterator[str]:
    """The lines of standard input that are not blank. At a terminal, each is asked for with what `prompt` gives."""
    if prompt:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` its line editing
        print(HINT, file=sys.stderr)
    while True:
        try:
            line = input(prompt() if prompt else "")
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
