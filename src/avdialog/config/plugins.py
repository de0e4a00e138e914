"""Settings that name a built-in part, or the user's own by its dotted path."""

import pkgutil
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avdialog.errors import PLUGIN_PACKAGES, UserError


def plugin(setting: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """The built-in part of that name, or the object at that dotted path."""
    found = built_in.get(name, name)
    if not isinstance(found, str):
        return found
    if "." not in found and ":" not in found:
        choices = "".join(f"{choice}, " for choice in built_in)
        raise UserError(f"{setting} = {name!r}: expected {choices}a dotted path such as my_module.my_idea.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as for `python train.py`, also for the `avdialog` command
    if name not in built_in:
        PLUGIN_PACKAGES.add(re.split("[.:]", found)[0])
    try:
        return pkgutil.resolve_name(found)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{setting} = {name!r} cannot be imported: {error}.") from error
