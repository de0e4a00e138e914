"""The commands that prepare a workspace and its data: `init`, `extract`, `preprocess` and `demo`."""

import re
import shlex
import subprocess
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from avdialog.cli.arguments import (
    add_benchmark,
    add_preset,
    add_trust,
    chosen_run,
    preset_settings,
    user_path,
    whole_number,
)
from avdialog.errors import UserError, counted
from avdialog.workspace import write_workspace

if TYPE_CHECKING:
    from avdialog.demo.corpus import Topic
    from avdialog.extract.extraction import Outcome


def init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=user_path, default=".", metavar="DIR", help="default: the current folder")


def init_command(args: Namespace) -> None:
    """Write the presets, scripts, docs and folders for working outside a checkout.

    example:
      avdialog init --out my-experiments
    """
    written = write_workspace(args.out)
    if not written:
        print("Everything is there already.")
        return
    names = sorted({path.relative_to(args.out).parts[0] for path in written})
    print(f"Wrote {counted(len(written), 'file')} to {args.out.resolve()}: {', '.join(names)}")
    print("docs/data.md says where AVSD's files go, and docs/paper.md is the tutorial.")


def extract_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("videos", nargs="+", metavar="VIDEO_OR_FOLDER")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: the setting dataset.features")
    parser.add_argument("--streams", metavar="A,B", help="only these of the preset's extractors")
    parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="part I of N, from 0 to N-1")
    parser.add_argument(
        "--workers",
        type=partial(whole_number, least=1),
        metavar="N",
        help="videos decoded at once (default: one a core)",
    )
    parser.add_argument("--run", type=user_path, metavar="DIR", help="extract as for this run, in place of a preset")
    add_trust(parser)
    add_preset(parser, default="mixer_video")
    add_benchmark(parser)


def extract_command(args: Namespace) -> None:
    """Turn video files into the streams that training reads, and a transcript.

    example, in the video demo's folder:
      avdialog extract new_clip.mp4 --out my_features --streams appearance,sound
    """
    from avdialog.config.load import change_settings

    places, args.overrides = _places_and_overrides(args.videos + args.overrides)
    run = chosen_run(args) if args.run else None
    settings = change_settings(run.settings, args.overrides, benchmark=args.benchmark) if run else preset_settings(args)
    out = args.out or settings.dataset.features

    from avdialog.training.prepare import VideosFailed, extract_features

    try:
        outcome = extract_features(
            places,
            settings,
            run=run,
            out=out,
            streams=re.split(r"\s*,\s*", args.streams) if args.streams else (),
            only_in_dialogs=bool(args.benchmark),
            shard=args.shard,
            workers=args.workers,
        )
    except VideosFailed as error:
        _print_outcome(error.outcome, out)
        raise
    _print_outcome(outcome, out)


def _print_outcome(outcome: "Outcome", out: Path) -> None:
    print(f"{out}: {outcome.extracted} extracted, {outcome.skipped} done before, {len(outcome.failures)} failed.")
    for name, count in outcome.empty.items():
        print(f"{name} is empty for {count} of them.")


def _places_and_overrides(words: list[str]) -> tuple[list[Path], list[str]]:
    """The files and folders, and the settings. Both are positional arguments, so argparse cannot tell them apart."""
    places = []
    overrides = []
    for word in words:
        if "=" in word and not user_path(word).exists():
            overrides.append(word)
        else:
            places.append(user_path(word))
    if not places:
        raise UserError("Name a video file, or a folder of them.")
    return places, overrides


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


def preprocess_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    add_benchmark(parser)
    parser.add_argument("--split", choices=["train", "val", "test"], help="default: every split whose file is there")
    published = parser.add_argument_group("flags of the published script")
    published.add_argument("--log_dir", metavar="DIR", help="where to write; the setting `processed`")
    published.add_argument("--add_state_tokens", nargs="?", const="true", metavar="BOOL", help="`input.state_tokens`")
    published.add_argument(
        "--log_dataset", nargs="?", const="true", metavar="BOOL", help="accepted; a store is always written"
    )


def preprocess_command(args: Namespace) -> None:
    """Store the dialogs, and each video's features once, as training reads them.

    example, in the demo's folder:
      avdialog preprocess --model mixer --split train
    """
    for flag in ("add_state_tokens", "log_dataset"):  # a bare flag takes the setting that follows it for its value
        if "=" in (getattr(args, flag) or ""):
            args.overrides.append(getattr(args, flag))
            setattr(args, flag, "true")
    settings = preset_settings(args, log_dir="processed", add_state_tokens="input.state_tokens")

    from avdialog.training.prepare import preprocess

    for stored in preprocess(settings, args.split):
        print(f"{stored.split}: {stored.dialogs:,} dialogs of {stored.source} are in {stored.folder}")


# The demo.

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
        print(f"Wrote synthetic clips to {folder / 'videos'}, and their dialogs to train.json and test.json beside it.")
        print("Scores on them say nothing about real videos.")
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
    from avdialog.report.render import Table, render
    from avdialog.tasks.score import score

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
