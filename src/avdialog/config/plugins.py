"""Settings that name a built-in part, or the user's own by its dotted path."""

import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avdialog.errors import UserError


def plugin(setting: str, name: str, built_in: Mapping[str, Any]) -> Any:
    found = built_in.get(name, name)
    if not isinstance(found, str):
        return found
    if "." not in found and ":" not in found:
        choices = "".join(f"{choice}, " for choice in built_in)
        raise UserError(f"{setting} = {name!r}: expected {choices}a dotted path such as my_module.my_idea.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as for `python train.py`, also for the `avdialog` command
    try:
        return pkgutil.resolve_name(found)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{setting} = {name!r} cannot be imported: {error}.") from error
