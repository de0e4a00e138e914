"""Compare systems' answers, with paired significance.

example, in the demo's folder:
  avdialog compare models/mixer/dstc7/answers.json --system again models/mixer/dstc7/answers.json \\
    --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor --format latex
"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from avdialog.cli.arguments import add_bootstrap, add_format, add_scoring, user_path
from avdialog.cli.output import print_notes
from avdialog.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", nargs="*", type=user_path, metavar="ANSWERS", help="one file for each system")
    parser.add_argument(
        "--system",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "ANSWERS"),
        help="a named system, with one file for each seed; may be repeated",
    )
    parser.add_argument("--published", action="store_true", help="add the published results, marked as such")
    parser.add_argument("--all-metrics", action="store_true", help="show BLEU-1 to BLEU-3 too")
    add_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def execute(args: Namespace) -> None:
    from avdialog.files.text import read_json
    from avdialog.scoring.compare import compare, comparison_records, comparison_table
    from avdialog.scoring.score import open_references
    from avdialog.scoring.tables import render, whole_video_note

    files = _systems(args)
    scorer = open_references(args.references, args.dstc, args.durations, args.extra_references)
    systems = {
        name: [scorer.score(read_json(p), p, not args.no_meteor) for p in paths] for name, paths in files.items()
    }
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


def _systems(args: Namespace) -> dict[str, list[Path]]:
    named = list(zip(_short_names(args.answers), ([path] for path in args.answers), strict=True))
    for name, *paths in args.system:
        if not paths:
            raise UserError(f"--system {name} needs a name and then one or more files of answers.")
        named.append((name, [user_path(path) for path in paths]))
    if not named:
        raise UserError("Give the files of answers to compare.")
    systems: dict[str, list[Path]] = {}
    for name, paths in named:
        while name in systems:
            name += " (again)"
        systems[name] = paths
    return systems


def _short_names(paths: list[Path]) -> list[str]:
    """What tells the paths apart: models/a/dstc7/answers.json and models/b/dstc7/answers.json are a and b."""
    parts = [
        list(path.with_name(path.name.removesuffix(".gz").removesuffix(".json") or "answers").parts) for path in paths
    ]
    for end in (0, -1):
        while parts and all(len(each) > 1 and each[end] == parts[0][end] for each in parts):
            for each in parts:
                each.pop(end)
    return [str(Path(*each)) for each in parts]
