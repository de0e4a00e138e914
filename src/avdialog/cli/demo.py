"""Train and score a small model on a synthetic corpus, with no download.

example:
  avdialog demo --out demo
"""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from avdialog.cli.arguments import user_path
from avdialog.errors import UserError

COMMANDS = [
    "data/preprocess.py --model mixer",
    "train.py --model mixer",
    "evaluate.py --run models/mixer --dstc 7 --blind --no-meteor",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=user_path, default="demo", metavar="DIR", help="the workspace (default: demo)")


def execute(args: Namespace) -> None:
    from avdialog.demo.setup import make_demo_workspace

    print(f"Making a synthetic corpus in {args.out}. Its scores say nothing about real videos.", flush=True)
    make_demo_workspace(args.out)
    for command in COMMANDS:
        print(f"\n$ python {command}", flush=True)
        if subprocess.run([sys.executable, *command.split()], cwd=args.out).returncode:
            raise UserError(f"The demo stopped at `python {command}`.")
    _print_examples(args.out)
    print(f"\nOpen {args.out / 'models/mixer/dstc7/report.html'}. In {args.out}, the usual commands work.")


def _print_examples(folder: Path) -> None:
    from avdialog.demo.corpus import TOPICS
    from avdialog.scoring.score import score
    from avdialog.scoring.tables import Table, render

    references = folder / "data/raw/test_set4DSTC7-AVSD_multiref.json"
    items = score(folder / "models/mixer/dstc7/answers.json", references, meteor=False).items
    rows = []
    for topic in TOPICS.values():
        asked = [item for item in items if item.question == topic.question]
        exact = sum(item.answer in item.references for item in asked)
        rows.append([topic.question, asked[0].answer, topic.source, f"{exact} of {len(asked)}"])
    print(f"\n{render(Table(['question', 'an answer', 'decided by', 'exactly right'], rows))}")
    exact = sum(item.answer in item.references for item in items)
    print(f"Exactly right: {exact} of {len(items)} held-out questions ({exact / len(items):.1%}).")
