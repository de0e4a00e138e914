"""Tokenise the dialogs, and store each video's features once.

example, in the demo's folder:
  avdialog preprocess --model mixer --split train
"""

from argparse import ArgumentParser, Namespace

from avdialog.cli.arguments import add_preset, preset_settings


def add_arguments(parser: ArgumentParser) -> None:
    add_preset(parser)
    parser.add_argument("--split", choices=["train", "val", "test"], help="default: every split whose file is there")
    published = parser.add_argument_group("flags of the published script")
    published.add_argument("--log_dir", metavar="DIR", help="where to write; the setting `processed`")
    published.add_argument("--add_state_tokens", nargs="?", const="true", metavar="BOOL", help="`input.state_tokens`")
    published.add_argument(
        "--log_dataset", nargs="?", const="true", metavar="BOOL", help="accepted; a store is always written"
    )


def execute(args: Namespace) -> None:
    for flag in ("add_state_tokens", "log_dataset"):  # a bare flag takes the setting that follows it for its value
        if "=" in (getattr(args, flag) or ""):
            args.overrides.append(getattr(args, flag))
            setattr(args, flag, "true")
    settings = preset_settings(args, log_dir="processed", add_state_tokens="input.state_tokens")

    from avdialog.data.preprocess import preprocess

    for source, store in preprocess(settings, args.split):
        print(f"{source.split}: {len(store.dialogs):,} dialogs of {source.path} are in {store.folder}")
