"""The commands that score: `evaluate`, `score` and `compare`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.cli.arguments import (
    add_bootstrap,
    add_format,
    add_overrides,
    add_own_scoring,
    add_run,
    add_scoring,
    add_systems,
    chosen_metrics,
    chosen_run,
    chosen_scorer,
    flag_overrides,
    named_systems,
    print_notes,
    refuse_with_pretrained,
    user_path,
)
from avdialog.errors import UserError

if TYPE_CHECKING:
    from avdialog.scoring.statistics import Scored


def evaluate_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--videos", type=user_path, metavar="DIR", help="the video files, for --pretrained")
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the test set (default: the run's)")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="default: test")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: a folder in the run")
    parser.add_argument("--blind", action="store_true", help="score again with each input taken away")
    parser.add_argument(
        "--picture", action="append", default=[], metavar="VIDEO", help="draw this example in the report"
    )
    add_scoring(parser, required=False)
    add_overrides(parser)


def evaluate_command(args: Namespace) -> None:
    """Answer a split's questions with a run or a pretrained model, and score them.

    example, in the demo's folder:
      avdialog evaluate --run models/mixer --dstc 10 --no-meteor
    """
    from avdialog.config.load import change_settings, load_settings

    flags = {name: f"dataset.{name}" for name in ("dstc", "references", "extra_references", "durations")}
    overrides = ["dataset.test=null"] * bool(args.dstc) + flag_overrides(args, **flags)
    if args.dstc and args.split != "test":
        raise UserError(f"--dstc picks a test set, and cannot go with --split {args.split}.")
    if bool(args.pretrained) != bool(args.videos):
        raise UserError("--pretrained and --videos go together. A run reads features, which `avdialog extract` makes.")
    from avdialog.evaluation.evaluate import evaluate_assistant
    from avdialog.inference.assistants import Assistant, PretrainedAssistant, RunAssistant

    assistant: Assistant
    if args.pretrained:
        refuse_with_pretrained(args, "checkpoint", "blind", "picture")
        assistant = PretrainedAssistant(args.pretrained, load_settings("pretrained", overrides), args.videos)
    else:
        run = chosen_run(args)
        assistant = RunAssistant(run, change_settings(run.settings, overrides), args.checkpoint)
    options = not args.no_meteor, args.blind, args.picture, args.checkpoint
    folder, summary = evaluate_assistant(assistant, args.split, args.out, *options)
    if summary:
        print_summary(summary, args.json)
    if (folder / "answers.json").exists():
        print(f"The answers and report.html are in {folder}.", file=sys.stderr)


def score_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", type=user_path, metavar="ANSWERS", help="answers in the official format")
    add_scoring(parser)
    add_own_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def score_command(args: Namespace) -> None:
    """Score a file of answers as the organisers do.

    example, in the demo's folder:
      avdialog score models/mixer/dstc7/answers.json --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor
    """
    from avdialog.files.text import read_json

    answers = read_json(args.answers)
    scored = chosen_scorer(args, answers).score(answers, args.answers, not args.no_meteor)
    scored.add_metrics(chosen_metrics(args))
    print_summary(scored.summary(args.seed), args.json, args.format)


def compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", nargs="*", type=user_path, metavar="ANSWERS", help="a file or a run for each system")
    parser.add_argument(
        "--on", metavar="NAME", help="the runs' evaluation, such as dstc7 (default: the one they share)"
    )
    add_systems(parser, "ANSWERS", "a named system, with a file or a run for each seed; may be repeated")
    parser.add_argument("--published", action="store_true", help="add the published results, marked as such")
    parser.add_argument("--all-metrics", action="store_true", help="show BLEU-1 to BLEU-3 too")
    add_scoring(parser, required=False)
    add_own_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def compare_command(args: Namespace) -> None:
    """Compare systems' answers, with paired significance.

    example, in the demo's folder:
      avdialog compare models/mixer/dstc7/answers.json --system again models/mixer/dstc7/answers.json \\
        --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor --format latex
    """
    from avdialog.files.text import read_json
    from avdialog.report.tables import comparison_records, comparison_table, render, whole_video_note
    from avdialog.scoring.statistics import compare

    files = _systems(args)
    if (args.task or args.floor_from) and not args.references:
        raise UserError("--task and --floor-from go with --references.")
    paths = [path for theirs in files.values() for path in theirs]
    evaluations, own = _evaluations(paths, args.on), chosen_metrics(args)
    first = evaluations[paths[0]] / "answers.json" if paths[0] in evaluations else paths[0]
    scorer = args.references and chosen_scorer(args, read_json(first))

    def scored(path: Path) -> "Scored":
        if path in evaluations:
            from avdialog.report.runs import rescore

            return rescore(evaluations[path], not args.no_meteor, scorer)
        if not scorer:
            raise UserError(f"{path} is no run or evaluation, so it needs --references.")
        return scorer.score(read_json(path), path, not args.no_meteor)

    systems = {name: [scored(path).add_metrics(own) for path in theirs] for name, theirs in files.items()}
    comparison = compare(systems, args.seed, args.published)
    if args.json:
        print(json.dumps(comparison, indent=1))
        return
    results = list(comparison["systems"].values())
    metrics = [m for m in results[0]["scores"] if args.all_metrics or m not in ("Bleu_1", "Bleu_2", "Bleu_3")]
    print(render((comparison_records if args.format == "csv" else comparison_table)(comparison, metrics), args.format))
    legend = "Scores are x 100, with 95% paired bootstrap intervals in brackets"
    legend += ", and the standard deviation over runs after the mean." if any(r["runs"] > 1 for r in results) else "."
    signatures = dict.fromkeys(signature for result in results for signature in result["signatures"])
    whole_video = whole_video_note(results[0] | next(iter(systems.values()))[0].extras) if "IoU-1" in metrics else None
    print_notes([legend, whole_video, *(f"Signature: {signature}" for signature in signatures)], args.format)


def _evaluations(paths: list[Path], name: str | None) -> dict[Path, Path]:
    """The evaluation's folder for each path that is one, or its file of answers, or a run."""
    found = {path: path for path in paths if (path / "answers.json").is_file()}
    found |= {
        path: path.parent for path in paths if path.name == "answers.json" and path.with_name("report.html").exists()
    }
    if folders := [path for path in paths if path.is_dir() and path not in found]:
        shared = _shared_evaluation(folders, name)
        found |= {folder: folder / shared for folder in folders}
    return found


def _shared_evaluation(folders: list[Path], asked: str | None) -> str:
    """The evaluation that was asked for, or else the only one that all the runs have."""
    from avdialog.runs.run import Run

    have = {path: sorted(each.parent.name for each in Run(path).folder.glob("*/answers.json")) for path in folders}
    shared = [name for name in ([asked] if asked else have[folders[0]]) if all(name in each for each in have.values())]
    if not shared:
        found = "; ".join(f"{folder} has {', '.join(names) or 'none'}" for folder, names in have.items())
        raise UserError(f"The runs do not share {asked or 'any evaluation'}: {found}. Run `avdialog evaluate`.")
    if len(shared) > 1:
        raise UserError(f"The runs share several evaluations. Choose one with --on: {', '.join(shared)}.")
    return shared[0]


def _systems(args: Namespace) -> dict[str, list[Path]]:
    named = list(zip(_short_names(args.answers), ([path] for path in args.answers), strict=True))
    named += named_systems(args)
    if not named:
        raise UserError("Give the files of answers to compare.")
    systems: dict[str, list[Path]] = {}
    for name, paths in named:
        while name in systems:
            name += " (again)"
        systems[name] = paths
    return systems


def _short_names(paths: list[Path]) -> list[str]:
    """The parts that tell paths apart: models/a/dstc7/answers.json and models/b/dstc7/answers.json are a and b."""
    parts = [
        list(path.with_name(path.name.removesuffix(".gz").removesuffix(".json") or "answers").parts) for path in paths
    ]
    for end in (0, -1):
        while parts and all(len(each) > 1 and each[end] == parts[0][end] for each in parts):
            for each in parts:
                each.pop(end)
    return [str(Path(*each)) for each in parts]


def print_summary(summary: dict[str, Any], as_json: bool, style: str = "text") -> None:
    from avdialog.report.tables import blind_tables, render, score_table, whole_video_note

    if as_json:
        print(json.dumps(summary, indent=1))
        return
    print(render(score_table(summary), style))
    losses = ", ".join(f"{name} {value:.4g}" for name, value in summary.get("losses", {}).items())
    stopped = summary.get("unfinished")
    unfinished = stopped and f"The run is unfinished: its training stopped after {stopped}."
    print_notes([unfinished, whole_video_note(summary), losses, f"Signature: {summary['signature']}"], style)
    for table in blind_tables(summary["blind"]) if "blind" in summary else []:
        print(f"\n{render(table, style)}")
