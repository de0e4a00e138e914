"""The `avdialog` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import argparse
import importlib
import inspect
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from avdialog import __version__
from avdialog.errors import Interrupted, UserError, place_in_plugin

# By the job that they do, each command's module. It has the functions NAME_arguments and NAME_command, and the
# latter's docstring is the help.
GROUPS = {
    "main commands": {"demo": "prepare", "preprocess": "prepare", "train": "train", "evaluate": "scores"},
    "talk about a video": {"chat": "chat", "serve": "chat"},
    "set up your own data": {"init": "prepare", "extract": "prepare", "check": "train"},
    "experiments and tables": {"sweep": "sweep", "runs": "runs", "table": "runs", "compare": "scores"},
    "scores and ratings": {"score": "scores", "report": "scores", "sheets": "scores", "correlate": "scores"},
    "checkpoints": {"export": "runs", "average": "runs", "import-checkpoint": "train"},
}
COMMANDS = {name: module for group in GROUPS.values() for name, module in group.items()}


class _StoreOnce(argparse.Action):
    """Store a flag's value. Of a flag that is given twice, argparse would silently keep the last."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(args).setdefault("given", set())
        if flag and self.dest in given:
            raise UserError(f"{flag} is given twice, and takes one value.")
        given.add(self.dest)
        setattr(args, self.dest, value)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avdialog",
        usage="avdialog COMMAND [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="`avdialog COMMAND --help` has its options, and an example. To begin, run: avdialog demo",
    )
    parser.add_argument("--version", action="version", version=f"avdialog {__version__}")
    commands = parser.add_subparsers(
        prog="avdialog", metavar="COMMAND", dest="command", required=True, help=argparse.SUPPRESS
    )
    summaries = {}
    for name, module_name in COMMANDS.items():
        module = importlib.import_module(f"avdialog.cli.{module_name}")
        prefix = name.replace("-", "_")
        add_arguments = getattr(module, f"{prefix}_arguments")
        execute = getattr(module, f"{prefix}_command")
        summary, _, example = (inspect.getdoc(execute) or "").partition("\n\n")
        summaries[name] = summary
        command = commands.add_parser(
            name,
            description=summary,
            epilog=example,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.register("action", None, _StoreOnce)  # the default action of its flags
        add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show the stack of any error")
        command.set_defaults(execute=execute, parser=command)
    parser.description = _overview(summaries)
    return parser


def _overview(summaries: dict[str, str]) -> str:
    """The commands in their groups, which argparse would list as one."""
    width = max(map(len, summaries))
    lines = ["Audio-visual dialog: train, answer and score."]
    for title, names in GROUPS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {name:{width}}  {summaries[name]}" for name in names]
    return "\n".join(lines)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    if not any(word.startswith("--judge-url") for word in arguments):  # then --judge takes no name, whatever follows
        arguments = ["--judge=" if word == "--judge" else word for word in arguments]
    args, rest = make_parser().parse_known_args(arguments or ["--help"])
    if not rest:
        return args
    # Overrides may come between the flags, and argparse leaves all but their first group over.
    if not hasattr(args, "overrides") or any(word.startswith("-") for word in rest):
        hint = ". A served judge needs --judge-url" if getattr(args, "judge", None) == "" else ""
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    args.overrides += rest
    return args


def run(arguments: Sequence[str]) -> int:
    """Run a command in this process, and give its exit code."""
    _set_up_output()
    try:
        args = parse(arguments)
        args.execute(args)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        return 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        message = _message(error)
        if message is None:
            raise
        if "--traceback" in arguments:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            print(message, file=sys.stderr)
            return 128 + signal.SIGINT
        print(f"error: {message}{place_in_plugin(error)}", file=sys.stderr)
        return 2
    return 0


def _message(error: BaseException) -> str | None:
    """What to tell the user, or None for a fault in the code, which gets its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, OSError):  # a full disk or a closed folder, wherever it is met
        return f"{error.filename or 'A file'}: {error.strerror or error}."
    if type(error).__name__ == "OutOfMemoryError":  # torch's, which is not imported here
        remedy = (
            "Set train.batch_size, train.checkpoint_activations and decode.batch_size to auto, or under FSDP lower the "
            "first. If they are, not even one example fits: see Memory in docs/training.md."
        )
        return f"The GPU is out of memory. {remedy} With its --tag, a run resumes."
    return str(error) if isinstance(error, UserError) else None


def main(command: str | None = None) -> None:
    """Run the command line. Scripts such as `train.py` name their `command`."""
    arguments = sys.argv[1:]
    if command:
        arguments = [command, *arguments]
    sys.exit(run(arguments))


class _Messages(logging.Handler):
    """Prints log messages on standard error, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not set to UTF-8
    log = logging.getLogger("avdialog")
    log.handlers = [_Messages()]
    is_first_process = os.environ.get("RANK", "0") == "0"
    log.setLevel(logging.INFO if is_first_process else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
