"""The commands that score: `evaluate`, `report`, `score`, `compare`, `correlate` and `sheets`."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from avdialog.cli.arguments import (
    add_benchmark,
    add_bootstrap,
    add_format,
    add_judge,
    add_overrides,
    add_own_metrics,
    add_own_scoring,
    add_run,
    add_scoring,
    add_systems,
    chosen_judge,
    chosen_metrics,
    chosen_options,
    chosen_references,
    chosen_run_if_any,
    flag_overrides,
    named_systems,
    print_notes,
    user_path,
)
from avdialog.errors import UserError, counted

if TYPE_CHECKING:
    from avdialog.runs.evaluations import Evaluation, EvaluationRecord

log = logging.getLogger(__name__)

SHOWN_ANSWERS = 5  # by a trial with --limit


def evaluate_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--videos", type=user_path, metavar="DIR", help="the video files: for --pretrained, --answerer or the report"
    )
    add_benchmark(parser)
    parser.add_argument("--dstc", type=int, choices=[7, 8, 10], help="the test set (default: the run's)")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="default: test")
    parser.add_argument("--limit", type=int, metavar="N", help="try only the first N dialogs")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: a folder in the run")
    parser.add_argument("--blind", action="store_true", help="score again with each input taken away")
    parser.add_argument(
        "--picture", action="append", default=[], metavar="VIDEO", help="draw this example in the report"
    )
    parser.add_argument("--no-report", action="store_true", help="draw no report.html; `avdialog report` can later")
    add_scoring(parser, required=False)
    add_judge(parser)
    add_overrides(parser)


def evaluate_command(args: Namespace) -> None:
    """Answer a split's questions with a run, a pretrained model or your own function, and score them.

    example, in the demo's folder:
      avdialog evaluate --run models/mixer --dstc 10 --no-meteor
    """
    if args.dstc and args.split != "test":
        raise UserError(f"--dstc picks a test set, and cannot go with --split {args.split}.")
    flags = {name: f"dataset.{name}" for name in ("dstc", "references", "extra_references", "durations")}
    overrides = flag_overrides(args, **flags)
    if args.dstc:  # the edition's file, and not one that the run names
        overrides.insert(0, "dataset.test=null")
    run = chosen_run_if_any(args, overrides)

    from avdialog.evaluation.evaluate import evaluate  # only now, as it takes seconds to import
    from avdialog.runs.evaluations import Evaluation

    folder, summary = evaluate(
        run,
        pretrained=args.pretrained,
        url=args.url,
        answerer=args.answerer,
        options=chosen_options(args),
        benchmark=args.benchmark,
        overrides=overrides,
        split=args.split,
        limit=args.limit,
        checkpoint=args.checkpoint,
        out=args.out,
        blind=args.blind,
        meteor=not args.no_meteor,
        pictured=args.picture,
        report=not args.no_report,
        metrics=chosen_judge(args),
        videos=args.videos,
    )
    if args.limit and log.isEnabledFor(logging.INFO):  # under a launcher, in the first process alone
        _log_first_answers(Evaluation(folder))
    if summary and args.json:
        print(json.dumps(summary, indent=1))
    elif summary:
        print_evaluation(Evaluation(folder).record)
    if (folder / "answers.json").exists():
        print(f"The answers {'' if args.no_report else 'and report.html '}are in {folder}.", file=sys.stderr)


def _log_first_answers(evaluation: "Evaluation") -> None:
    details = evaluation.details()
    if details:
        for reply in details.asked[:SHOWN_ANSWERS]:
            log.info("  %r -> %r", reply.question, reply.answer)


def report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("evaluation", type=user_path, metavar="DIR", help="the folder that `evaluate` wrote")
    parser.add_argument("--videos", type=user_path, metavar="DIR", help="the video files, to play in the report")


def report_command(args: Namespace) -> None:
    """Draw an evaluation's report.html from its record, with no model.

    example, in the demo's folder:
      avdialog report models/mixer/dstc7
    """
    from avdialog.report.html import write_report
    from avdialog.runs.evaluations import Evaluation

    print(write_report(Evaluation(args.evaluation), args.videos))


def score_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "answers", type=user_path, metavar="ANSWERS", help="in the official format, or for a table by id"
    )
    parser.add_argument("--per-question", type=user_path, metavar="FILE", help="write each one's values as JSON lines")
    add_scoring(parser)
    add_own_scoring(parser)
    add_own_metrics(parser)
    add_bootstrap(parser)
    add_format(parser)


def score_command(args: Namespace) -> None:
    """Score a file of answers as the organisers do.

    example, in the demo's folder:
      avdialog score models/mixer/dstc7/answers.json --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor
    """
    from avdialog.files.atomic import write_lines
    from avdialog.report.render import render, score_notes, score_table
    from avdialog.tasks.score import open_scorer, read_answers

    _refuse_to_overwrite(args.per_question, [args.answers, args.references])
    answers = read_answers(args.answers)
    scorer = open_scorer(chosen_references(args), answers)
    scored = scorer.score(answers, args.answers, not args.no_meteor, chosen_metrics(args))
    if args.per_question:
        write_lines(args.per_question, scored.per_question())
    summary = scored.summarise(args.seed)
    if args.json:
        print(json.dumps(summary.as_json(), indent=1))
    else:
        print(render(score_table(summary), args.format))
        print_notes([*score_notes(summary), f"Signature: {summary.signature}"], args.format)


def _refuse_to_overwrite(output: Path | None, inputs: list[Path | None]) -> None:
    if output and any(path and path.resolve() == output.resolve() for path in inputs):
        raise UserError(f"{output} is one of this command's inputs. Name another file to write.")


def compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", nargs="*", type=user_path, metavar="ANSWERS", help="a file or a run for each system")
    parser.add_argument(
        "--on", metavar="NAME", help="the runs' evaluation, such as dstc7 (default: the one they share)"
    )
    add_systems(parser, "ANSWERS", "a named system, with a file or a run for each seed; may be repeated")
    parser.add_argument("--published", action="store_true", help="add the published results, marked as such")
    parser.add_argument("--by", choices=["turn", "type"], help="compare on each turn, or each type of question")
    parser.add_argument("--all-metrics", action="store_true", help="show BLEU-1 to BLEU-3 too")
    parser.add_argument("--html", type=user_path, metavar="FILE", help="write a page of where two systems differ")
    parser.add_argument("--videos", type=user_path, metavar="DIR", help="the video files, to play on that page")
    add_scoring(parser, required=False)
    add_own_scoring(parser)
    add_own_metrics(parser)
    add_bootstrap(parser)
    add_format(parser)


def compare_command(args: Namespace) -> None:
    """Compare systems' answers, with paired significance.

    example, in the demo's folder:
      avdialog compare models/mixer/dstc7/answers.json --system again models/mixer/dstc7/answers.json \\
        --references data/raw/test_set4DSTC7-AVSD_multiref.json --no-meteor --format latex
    """
    from avdialog.report.compare import compare, name_systems

    if not args.references and any([args.task, args.floor_from, args.benchmark, args.column, args.answer_style]):
        raise UserError("--task and --floor-from go with --references, as do the flags that say how to read a table.")
    systems = name_systems(args.answers, named_systems(args))
    if args.html and len(systems) != 2:
        raise UserError(f"--html shows where two systems differ, and {len(systems)} are named.")
    if args.videos and not args.html:
        raise UserError("--videos goes with --html, whose page plays them.")
    _refuse_to_overwrite(args.html, [*(Path(path) for paths in systems.values() for path in paths), args.references])
    comparison = compare(
        systems,
        chosen_references(args) if args.references else None,
        on=args.on,
        meteor=not args.no_meteor,
        published=args.published,
        seed=args.seed,
        metrics=chosen_metrics(args),
        by=args.by,
    )
    if args.html:
        from avdialog.report.differences import write_differences

        write_differences(args.html, comparison, args.videos)
    if args.json:
        print(json.dumps(comparison.results, indent=1))
    else:
        print(comparison.render(args.format, args.all_metrics))
        print_notes(comparison.notes, args.format)
    if args.html:
        print(f"The page of differences is {args.html}.", file=sys.stderr)


def print_evaluation(record: "EvaluationRecord") -> None:
    from avdialog.report.render import blind_tables, evaluation_notes, render, score_table

    print(render(score_table(record)))
    notes = evaluation_notes(record)
    if record.unfinished:
        notes.append(f"The run is unfinished: its training stopped after {record.unfinished}.")
    if record.limit:
        notes.append(f"These scores cover at most the first {counted(record.limit, 'dialog')}.")
    if record.gen_loss is not None:
        losses = {"gen_loss": record.gen_loss} | record.auxiliary_losses
        notes.append(", ".join(f"{name} {value:.4g}" for name, value in losses.items()))
    print_notes([*notes, f"Signature: {record.signature}"], "text")
    for table in blind_tables(record):
        print(f"\n{render(table)}")


# People's ratings.


def correlate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", type=user_path, metavar="TABLE", help="questions, answers, references and ratings")
    parser.add_argument("--one-reference", action="store_true", help="give the metrics only each question's first")
    parser.add_argument("--no-meteor", action="store_true", help="leave METEOR out; it takes Java and a few seconds")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_own_metrics(parser)
    add_format(parser)


def correlate_command(args: Namespace) -> None:
    """Give each metric's correlation with people's ratings of answers.

    example, with a table of rated answers at hand:
      avdialog correlate rated.csv --no-meteor
    """
    from avdialog.ratings import correlate, correlation_table, read_rated
    from avdialog.report.render import render

    rated = read_rated(args.table)
    results = correlate(rated, chosen_metrics(args), not args.no_meteor, 1 if args.one_reference else None)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    print(render(correlation_table(results), args.format))
    print_notes(
        ["Correlations over single answers, with 95% bootstrap intervals over videos or questions."], args.format
    )


def sheets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("answers", nargs="*", type=user_path, metavar="ANSWERS", help="a file or a run for each system")
    add_systems(parser, "ANSWERS", "a named system; may be repeated")
    direction = parser.add_mutually_exclusive_group(required=True)
    direction.add_argument("--out", type=user_path, metavar="DIR", help="write sheets into this new folder")
    direction.add_argument("--read", type=user_path, metavar="DIR", help="read the filled sheets of that folder")
    parser.add_argument("--on", metavar="NAME", help="the runs' evaluation, such as dstc7")
    parser.add_argument("--questions", type=int, default=100, metavar="N", help="drawn at random (default: 100)")
    parser.add_argument("--raters", type=int, default=3, metavar="N", help="default: 3")
    add_scoring(parser, required=False)
    add_own_scoring(parser)
    add_bootstrap(parser)
    add_format(parser)


def sheets_command(args: Namespace) -> None:
    """Write blinded sheets of systems' answers for people to rate, or read the filled sheets.

    example, in the demo's folder:
      avdialog sheets models/mixer/dstc7 --out to-rate --questions 10
    """
    if args.read:
        _print_ratings(args)
        return
    from avdialog.ratings import write_sheets
    from avdialog.report.compare import name_systems, score_systems

    if args.questions < 1 or not 1 <= args.raters <= 1000:
        raise UserError("--questions must be at least 1, and --raters from 1 to 1,000.")
    references = chosen_references(args) if args.references else None
    systems = score_systems(name_systems(args.answers, named_systems(args)), references, args.on, meteor=False)
    for name, runs in systems.items():
        if len(runs) > 1:
            raise UserError(f"People rate one run of each system, and {name} has {len(runs)}.")
    write_sheets(args.out, {name: runs[0] for name, runs in systems.items()}, args.questions, args.raters, args.seed)
    print(f"Give each rater instructions.txt and one file of {args.out / 'sheets'}, but not key.json.")


def _print_ratings(args: Namespace) -> None:
    from avdialog.ratings import read_sheets
    from avdialog.report.compare import comparison_table, untested_notes
    from avdialog.report.render import render

    results = read_sheets(args.read)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    print(render(comparison_table(results | {"floor": {}, "published": {}}, ["Rating"]), args.format))
    alpha = "cannot be told" if results["alpha"] is None else f"is {results['alpha']:.2f}"
    notes = [
        f"Mean ratings from 1 to 5 of {results['questions']} questions, with 95% intervals over videos.",
        "A p is about these answers and raters on other videos, and does not cover the luck of training.",
        *untested_notes([results]),
        f"The raters' agreement, as Krippendorff's alpha, {alpha}. Filled sheets: {', '.join(results['raters'])}.",
        f"{args.read / 'rated.csv'} has each answer's mean, for `avdialog correlate`.",
    ]
    print_notes(notes, args.format)
