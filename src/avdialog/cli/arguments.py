"""Arguments and output that several commands share."""

import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.errors import UserError

if TYPE_CHECKING:
    from avdialog.config.settings import Settings
    from avdialog.inference.conversation import Assistant
    from avdialog.runs.run import Run
    from avdialog.scoring.scored import Metric
    from avdialog.tasks.pairing import References

log = logging.getLogger(__name__)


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
    for setting, value in given.items():
        _refuse_contradiction(args.overrides, setting, value)
    return [*(f"{setting}={value}" for setting, value in given.items()), *args.overrides]


def _refuse_contradiction(overrides: list[str], setting: str, value: Any) -> None:
    from avdialog.config.hocon import flatten, parse_override
    from avdialog.config.load import override_layer

    by_flag = flatten(parse_override(f"{setting}={value}")).get(setting)
    by_override = flatten(override_layer(overrides).values).get(setting, by_flag)
    if by_override != by_flag:
        raise UserError(f"A flag sets {setting} to {value}, and an override to {by_override}. Give one of them.")


def preset_settings(args: Namespace, **flags: str) -> "Settings":
    from avdialog.config.load import load_settings, with_benchmark

    overrides = flag_overrides(args, **flags)
    if not getattr(args, "benchmark", None):
        return load_settings(args.model, overrides, args.config)
    return with_benchmark(load_settings(args.model, config=args.config), args.benchmark, overrides, args.config)


def add_scoring(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--references", type=user_path, required=required, metavar="FILE", help="of any benchmark")
    parser.add_argument("--extra-references", type=user_path, metavar="FILE", help="NExT-QA's second test references")
    parser.add_argument("--durations", type=user_path, metavar="FILE", help="a table of the videos' seconds")
    parser.add_argument("--no-meteor", action="store_true", help="leave METEOR out; it takes Java and a few seconds")
    parser.add_argument("--json", action="store_true", help="print JSON, on the official scale")


def add_judge(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--judge", metavar="[NAME]", help="add Correct by small local models, or a served judge's scores"
    )
    parser.add_argument("--judge-url", default="", metavar="URL", help="the server that has the judge NAME")
    parser.add_argument("--judge-setting", action="append", default=[], metavar="KEY=VALUE", help="as pretrained.KEY")


def chosen_judge(args: Namespace) -> list["Metric"]:
    if args.judge is None and not args.judge_url:
        return []
    from avdialog.judges import judge

    return [judge(args.judge or "", args.judge_url, [f"pretrained.{setting}" for setting in args.judge_setting])]


def add_own_metrics(parser: ArgumentParser) -> None:
    parser.add_argument("--own-metric", action="append", default=[], metavar="NAME=PATH", help="a metric of your own")
    add_judge(parser)


def add_benchmark(parser: ArgumentParser) -> None:
    parser.add_argument("--benchmark", metavar="PRESET", help="take data and protocol from it, such as daily_omni")


def add_bootstrap(parser: ArgumentParser) -> None:
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the edition's rules, for references of your own")
    parser.add_argument("--seed", type=whole_number, default=0, help="seeds the bootstrap (default: 0)")


def add_own_scoring(parser: ArgumentParser) -> None:
    parser.add_argument("--task", metavar="PATH", help="the dotted path of your own task, which the references are of")
    add_benchmark(parser)
    parser.add_argument("--column", action="append", default=[], metavar="WHAT=NAME", help="as dataset.columns.WHAT")
    parser.add_argument("--answer-style", metavar="STYLE", help="as dataset.answer_style")
    parser.add_argument(
        "--floor-from", type=user_path, metavar="FILE", help="the training split, for the majority baseline"
    )


def chosen_references(args: Namespace) -> "References":
    from avdialog.tasks.pairing import References

    _warn_without_judge(args)
    return References(
        file=args.references,
        reader=args.task,
        dstc=args.dstc,
        durations=args.durations,
        extra_references=args.extra_references,
        training=args.floor_from,
        dataset=_table_settings(args),
    )


def _warn_without_judge(args: Namespace) -> None:
    from avdialog.config.load import load_settings
    from avdialog.tasks import TASKS

    if args.benchmark and getattr(args, "judge", "") is None:  # `sheets` takes no judge
        warning = getattr(TASKS.get(load_settings(args.benchmark).dataset.reader), "without_judge", "")
        if warning:
            log.warning("%s", warning)


def _table_settings(args: Namespace) -> dict[str, Any] | None:
    """How to read a table of references, if any flag says so."""
    from avdialog.config.load import change_settings, from_layers, load_settings
    from avdialog.tasks.table import how_to_read

    overrides = [f"dataset.columns.{column}" for column in args.column]
    if args.answer_style:
        overrides.append(f"dataset.answer_style={args.answer_style}")
    if not (overrides or args.benchmark):
        return None
    settings = load_settings(args.benchmark) if args.benchmark else from_layers([])
    return how_to_read(change_settings(settings, overrides).dataset)


def chosen_metrics(args: Namespace) -> list["Metric"]:
    from avdialog.config.load import from_layers
    from avdialog.tasks.own_metrics import own_metrics

    settings = from_layers([], [f"metrics.{each}" for each in args.own_metric])
    return own_metrics(settings.metrics) + chosen_judge(args)


def add_systems(parser: ArgumentParser, metavar: str, text: str) -> None:
    parser.add_argument("--system", nargs="+", action="append", default=[], metavar=("NAME", metavar), help=text)


def named_systems(args: Namespace) -> list[tuple[str, list[Path]]]:
    systems = []
    for name, *paths in args.system:
        if not paths:
            raise UserError(f"--system {name} needs a name and then one or more runs or files of answers.")
        systems.append((name, [user_path(path) for path in paths]))
    return systems


def add_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=["text", "markdown", "latex", "csv"], default="text", help="default: text")


def whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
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
    choice.add_argument("--answerer", metavar="PATH", help="a function of yours that answers, such as my_model.answer")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="for that function")
    parser.add_argument("--url", default="", help="a server of OpenAI's chat protocol that has the --pretrained model")
    parser.add_argument("--checkpoint", metavar="NAME", help="best (the default), last, average or epoch-N")
    add_trust(parser)


def add_trust(parser: ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="let a run import code that is not your own")


def chosen_run(args: Namespace) -> "Run":
    from avdialog.config.load import override_layer
    from avdialog.runs.evaluations import named_run, only_run

    runs = user_path(str(override_layer(args.overrides).values.get("runs", "models")))
    run = named_run(args.run) if args.run else only_run(runs)
    return run.trust_code() if args.trust_code else run


def chosen_run_if_any(args: Namespace, overrides: list[str]) -> "Run | None":
    """None where the flags name another kind of model. A mistyped override is refused now, before torch is imported."""
    from avdialog.config.load import load_settings, with_benchmark

    run = None if args.pretrained or args.url or args.answerer or args.option else chosen_run(args)
    with_benchmark(run.settings if run else load_settings("pretrained"), getattr(args, "benchmark", None), overrides)
    return run


def chosen_options(args: Namespace) -> dict[str, Any]:
    """Those of the --answerer."""
    from avdialog.config.hocon import merge, parse_override

    options: dict[str, Any] = {}
    for option in args.option:
        options = merge(options, parse_override(option))
    return options


def add_assistant(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--features", type=user_path, metavar="DIR", help="read the video's features from this folder")
    parser.add_argument("--transcribe", action="store_true", help="let the speech stand in for the caption")
    add_overrides(parser)


def chosen_assistant(args: Namespace) -> "Assistant":
    overrides = [*args.overrides, "dataset.transcripts=true"] if args.transcribe else args.overrides
    if args.transcribe and (args.pretrained or args.answerer):
        raise UserError("--transcribe is for a trained run, and cannot go with --pretrained or --answerer.")
    run = chosen_run_if_any(args, overrides)

    from avdialog.inference.answerers import open_answerer  # only now, as it takes seconds to import
    from avdialog.inference.choosing import choose_model
    from avdialog.inference.conversation import Assistant

    choice = choose_model(
        run,
        pretrained=args.pretrained,
        url=args.url,
        function=args.answerer,
        options=chosen_options(args),
        overrides=overrides,
        checkpoint=args.checkpoint,
        features=args.features,
    )
    return Assistant(open_answerer(choice))


def print_notes(notes: Iterable[str | None], style: str) -> None:
    """Print notes under a table, in a way that does not spoil it for pasting."""
    from avdialog.report.render import as_markdown

    for note in filter(None, notes):
        note = " ".join(note.split())  # a second line would be no comment in LaTeX
        line = {"latex": f"% {note}", "markdown": f"\n{as_markdown(note)}"}.get(style, note)
        print(line, file=sys.stderr if style == "csv" else sys.stdout)
