"""Arguments that several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avdialog.config.settings import Settings


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change (docs/settings.md)")


def add_preset(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="mixer", metavar="NAME", help="the preset (default: mixer)")
    parser.add_argument("--config", type=user_path, metavar="FILE", help="a HOCON file that holds the preset")
    add_overrides(parser)


def flag_overrides(args: Namespace, **settings: str) -> list[str]:
    """The command's overrides, and as overrides too those of its flags that stand for settings."""
    given = {setting: getattr(args, flag) for flag, setting in settings.items() if getattr(args, flag) is not None}
    return [*(f"{setting}={value}" for setting, value in given.items()), *args.overrides]


def preset_settings(args: Namespace, **flags: str) -> "Settings":
    from avdialog.published.settings import load_settings

    return load_settings(args.model, flag_overrides(args, **flags), args.config)
