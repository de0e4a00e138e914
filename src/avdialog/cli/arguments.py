"""Arguments and output that several commands share."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.errors import UserError

if TYPE_CHECKING:
    from avdialog.config.settings import Settings
    from avdialog.inference.assistants import Assistant
    from avdialog.runs.run import Run
    from avdialog.tasks.base import Scorer


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change (docs/settings.md)")


def add_preset(parser: ArgumentParser, default: str = "mixer") -> None:
    parser.add_argument("--model", default=default, metavar="NAME", help=f"the preset (default: {default})")
    parser.add_argument("--config", type=user_path, metavar="FILE", help="a HOCON file that holds the preset")
    add_overrides(parser)


def flag_overrides(args: Namespace, **settings: str) -> list[str]:
    """The command's overrides, and as overrides too those of its flags that stand for settings."""
    given = {setting: getattr(args, flag) for flag, setting in settings.items() if getattr(args, flag) is not None}
    if given:
        from avdialog.config.hocon import flatten, parse_override
        from avdialog.config.load import override_layer

        overridden = flatten(override_layer(args.overrides).values)
        for setting, value in given.items():
            flagged = flatten(parse_override(f"{setting}={value}")).get(setting)
            if (other := overridden.get(setting, flagged)) != flagged:
                raise UserError(f"A flag sets {setting} to {value}, and an override to {other}. Give one of them.")
    return [*(f"{setting}={value}" for setting, value in given.items()), *args.overrides]


def preset_settings(args: Namespace, **flags: str) -> "Settings":
    from avdialog.config.load import load_settings

    return load_settings(args.model, flag_overrides(args, **flags), args.config)


def add_scoring(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--references", type=user_path, required=required, metavar="FILE", help="of any benchmark")
    parser.add_argument("--extra-references", type=user_path, metavar="FILE", help="NExT-QA's second test references")
    parser.add_argument("--durations", type=user_path, metavar="FILE", help="a table of the videos' seconds")
    parser.add_argument("--no-meteor", action="store_true", help="leave METEOR out; it takes Java and a few seconds")
    parser.add_argument("--json", action="store_true", help="print JSON, on the official scale")


def add_bootstrap(parser: ArgumentParser) -> None:
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the edition's rules, for references of your own")
    parser.add_argument("--seed", type=_seed, default=0, help="seeds the bootstrap (default: 0)")


def add_own_scoring(parser: ArgumentParser) -> None:
    parser.add_argument("--task", metavar="PATH", help="the dotted path of your own task, which the references are of")
    parser.add_argument("--own-metric", action="append", default=[], metavar="NAME=PATH", help="a metric of your own")
    parser.add_argument("--floor-from", type=user_path, metavar="FILE", help="the training split, for the floor")


def chosen_scorer(args: Namespace, answers: Any) -> "Scorer":
    from avdialog.tasks import open_references
    from avdialog.tasks.questions import QuestionScorer, commonest_answers

    scorer = open_references(args.references, args.dstc, args.durations, args.extra_references, answers, args.task)
    if args.floor_from:
        if not isinstance(scorer, QuestionScorer):
            raise UserError(f"--floor-from: the benchmark of {args.references} has no floor.")
        training = QuestionScorer(scorer.task, args.floor_from).references
        scorer.references_used["commonest"] = commonest_answers(training.values())
    return scorer


def chosen_metrics(args: Namespace) -> dict[str, Any]:
    from avdialog.config.load import from_layers
    from avdialog.tasks import own_metrics

    overrides = [f"metrics.{each}" for each in args.own_metric]
    return own_metrics(from_layers([], overrides).metrics) if overrides else {}


def add_systems(parser: ArgumentParser, metavar: str, text: str) -> None:
    parser.add_argument("--system", nargs="+", action="append", default=[], metavar=("NAME", metavar), help=text)


def named_systems(args: Namespace) -> list[tuple[str, list[Path]]]:
    if bare := [name for name, *paths in args.system if not paths]:
        raise UserError(f"--system {bare[0]} needs a name and then one or more runs or files of answers.")
    return [(name, [*map(user_path, paths)]) for name, *paths in args.system]


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=["text", "markdown", "latex", "csv"], default="text", help="default: text")


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def add_run(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--run",
        type=user_path,
        metavar="DIR",
        help="a folder or a Hugging Face name (default: the only run in models/)",
    )
    choice.add_argument("--pretrained", metavar="NAME", help="a video-language model, in place of a run")
    parser.add_argument("--checkpoint", metavar="NAME", help="best (the default), last, average or epoch-N")
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="let an exported run import the code that it names")


def chosen_run(args: Namespace) -> "Run":
    from avdialog.config.load import override_layer
    from avdialog.runs.run import named_run, only_run

    runs = user_path(str(override_layer(args.overrides).values.get("runs", "models")))
    run = named_run(args.run) if args.run else only_run(runs)
    return run.trust_code() if args.trust_code else run


def refuse_with_pretrained(args: Namespace, *flags: str) -> None:
    if given := [flag for flag in flags if getattr(args, flag)]:
        raise UserError(f"--{given[0]} is for a trained run, and cannot go with --pretrained.")


def add_assistant(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--features", type=user_path, metavar="DIR", help="read the video's features from this folder")
    parser.add_argument("--transcribe", action="store_true", help="let the speech stand in for the caption")
    add_overrides(parser)


def chosen_assistant(args: Namespace) -> "Assistant":
    from avdialog.inference.assistants import load_pretrained, load_run

    if args.pretrained:
        refuse_with_pretrained(args, "checkpoint", "features", "transcribe")
        return load_pretrained(args.pretrained, args.overrides)
    options = {"checkpoint": args.checkpoint, "features": args.features, "transcribe": args.transcribe}
    return load_run(chosen_run(args), args.overrides, **options)


def print_notes(notes: list[str | None], style: str) -> None:
    """Print notes under a table, in a way that does not spoil it for pasting."""
    for note in filter(None, notes):
        line = {"latex": f"% {note}", "markdown": f"\n{note}"}.get(style, note)
        print(line, file=sys.stderr if style == "csv" else sys.stdout)
