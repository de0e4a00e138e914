"""The `avdialog` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from avdialog import __version__
from avdialog.errors import Interrupted, UserError

COMMANDS = [
    "demo",
    "init",
    "extract",
    "check",
    "preprocess",
    "train",
    "evaluate",
    "chat",
    "serve",
    "score",
    "compare",
    "average",
    "import-checkpoint",
]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avdialog",
        description="Audio-visual dialog: train, answer and score.",
        epilog="example: avdialog demo",
    )
    parser.add_argument("--version", action="version", version=f"avdialog {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"avdialog.cli.{name.replace('-', '_')}")
        summary, _, example = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=example,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    args, rest = make_parser().parse_known_args(arguments)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # settings may come between the flags
        args.overrides += rest
    return args


def run(arguments: Sequence[str]) -> int:
    """Run a command in this process, and give its exit code."""
    args = parse(arguments)
    _set_up_output()
    try:
        args.execute(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a full disk or a closed folder, wherever it is met
        print(f"error: {error.filename or 'A file'}: {error.strerror or error}.", file=sys.stderr)
        return 2
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here
            raise
        remedy = "Lower train.batch_size or decode.batch_size, or set train.checkpoint_activations=true."
        print(f"error: The GPU is out of memory. {remedy} With its --tag, a run resumes.", file=sys.stderr)
        return 2
    return 0


def main(command: str | None = None) -> None:
    sys.exit(run([command, *sys.argv[1:]] if command else sys.argv[1:]))


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not set to UTF-8
    log = logging.getLogger("avdialog")
    log.handlers = [_Messages()]
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
