"""The command `sweep`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from avdialog.cli.arguments import add_benchmark, add_judge, add_preset, chosen_judge
from avdialog.cli.runs import add_table_options, print_table, table_options
from avdialog.errors import UserError

QUOTED_OR_ONE_CHARACTER = re.compile(r'"(?:\\.|[^"\\])*"|“[^”]*”|.', re.DOTALL)


def sweep_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    add_benchmark(parser)
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a setting and its values, or model=A,B for presets; may be repeated",
    )
    parser.add_argument("--seeds", nargs="+", default=[], metavar="N", help="a run for each (default: the preset's)")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="default: val, which is for choosing")
    parser.add_argument("--tag", metavar="NAME", help="begins the runs' names (default: the preset's, and overrides)")
    parser.add_argument("--job", type=_job, metavar="I/N", help="do only the I-th of N shares, as in an array job")
    add_judge(parser)
    add_table_options(parser)


def sweep_command(args: Namespace) -> None:
    """Train and evaluate every combination of some values and seeds, and make their table.

    example, in the demo's folder:
      avdialog sweep --vary mixer.kind=mst,none --seeds 1 2 train.max_steps=2
    """
    vary = varied_values(args.vary)
    if "model" in vary and "model" in getattr(args, "given", ()):
        raise UserError("--vary model names the presets, so it cannot go with --model.")
    overrides = [*(word for word in args.seeds if "=" in word), *args.overrides]  # those that follow the seeds
    seeds = [_seed(text) for word in args.seeds if "=" not in word for text in word.split(",")]

    from avdialog.training.sweep import SweepError, sweep

    try:
        made = sweep(
            args.model,
            vary,
            seeds=seeds,
            overrides=overrides,
            benchmark=args.benchmark,
            config=args.config,
            tag=args.tag,
            split=args.split,
            judges=chosen_judge(args),
            job=args.job,
            **table_options(args),
        )
    except SweepError as error:
        print_table(error.table, args)
        raise
    print_table(made, args)
    if args.job:
        print("This job's share is done. The same command without --job prints the table.")


def varied_values(flags: list[str]) -> dict[str, list[Any]]:
    """`optim.lr=1e-4,3e-4` as `{"optim.lr": [0.0001, 0.0003]}`."""
    from avdialog.config.hocon import parse_override

    vary: dict[str, list[Any]] = {}
    for flag in flags:
        name, _, text = flag.partition("=")
        name = name.strip()
        parts = _split_at_commas(text)
        if not all(parts):
            raise UserError(f"--vary takes a setting and its values, such as optim.lr=1e-4,3e-4, and not {flag!r}.")
        if name in vary:
            raise UserError(f"--vary {name} is given twice. Give all of its values at once, with commas between.")
        vary[name] = []
        for part in parts:
            value = parse_override(f"{name}={part}")
            for key in name.split("."):
                value = value[key]
            vary[name].append(value)
    return vary


def _split_at_commas(text: str) -> list[str]:
    """A comma inside brackets or quotation marks belongs to its value."""
    parts = [""]
    depth = 0
    for piece in QUOTED_OR_ONE_CHARACTER.findall(text):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise UserError(f"--seeds takes whole numbers from 0 up, and not {text!r}.")
    return int(text)


def _job(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise ArgumentTypeError(f"{text!r} is not a job's number and the number of jobs, such as 2/8")
    return int(index), int(count)
