"""The `demo` command."""

import shlex
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from avdialog.cli.arguments import user_path
from avdialog.errors import UserError

if TYPE_CHECKING:
    from avdialog.demo.corpus import Topic

COMMANDS = [
    "data/preprocess.py --model mixer",
    "train.py --model mixer",
    "evaluate.py --run models/mixer --dstc 7 --blind --no-meteor",
]


def demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: demo, demo-video or clips")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--video", action="store_true", help="start from mp4 files; downloads two small encoders")
    kind.add_argument("--clips", action="store_true", help="only write mp4 files and their dialogs, for docs/paper.md")


def demo_command(args: Namespace) -> None:
    """Train and score a small model on a synthetic corpus, with no download.

    example:
      avdialog demo --out demo
    """
    from avdialog.demo import clips, corpus
    from avdialog.demo.setup import make_demo_workspace

    if args.clips:
        folder = args.out or Path("clips")
        clips.write_clips(folder)
        print(f"{folder} has synthetic clips and their dialogs. Scores on them say nothing about real videos.")
        return
    folder = args.out or Path("demo-video" if args.video else "demo")
    print(f"Making a synthetic corpus in {folder}. Its scores say nothing about real videos.", flush=True)
    make_demo_workspace(folder, args.video)
    if args.video:
        _run(["-m", "avdialog", "extract", "data/videos"], folder)
    for command in COMMANDS:
        _run(command.split(), folder)
    topics = clips.TOPICS if args.video else corpus.TOPICS
    _print_examples(folder, topics.values())
    if args.video:
        _chat_about_new_clip(folder)
    print(f"\nOpen {folder / 'models/mixer/dstc7/report.html'}. In {folder}, the usual commands work.")


def _chat_about_new_clip(folder: Path) -> None:
    from avdialog.demo import clips

    description = "a {colour} {shape} moves {movement}, to a {tone} tone".format(**clips.NEW_FACTS)
    print(f"\nA clip that is in no split: {description}.")
    arguments = ["-m", "avdialog", "chat", "--run", "models/mixer", "--video", clips.NEW_CLIP]
    for topic in clips.TOPICS.values():
        arguments += ["--question", topic.question]
    _run(arguments, folder)


def _run(arguments: list[str], folder: Path) -> None:
    command = f"python {shlex.join(arguments)}"
    print(f"\n$ {command}", flush=True)
    if subprocess.run([sys.executable, *arguments], cwd=folder).returncode:
        raise UserError(f"The demo stopped at `{command}`.")


def _print_examples(folder: Path, topics: Iterable["Topic"]) -> None:
    from avdialog.report.tables import Table, render
    from avdialog.tasks import score

    references = folder / "data/raw/test_set4DSTC7-AVSD_multiref.json"
    items = score(folder / "models/mixer/dstc7/answers.json", references, meteor=False).items
    rows = []
    for topic in topics:
        asked = [item for item in items if item.question == topic.question]
        exact = sum(item.answer in item.references for item in asked)
        rows.append([topic.question, asked[0].answer, topic.source, f"{exact} of {len(asked)}"])
    print(f"\n{render(Table(['question', 'an answer', 'decided by', 'exactly right'], rows))}")
    exact = sum(item.answer in item.references for item in items)
    print(f"Exactly right: {exact} of {len(items)} held-out questions ({exact / len(items):.1%}).")
