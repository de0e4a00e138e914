"""Which of the code that a run names may be imported unasked: only the user's own, whatever the run says of itself."""

import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from avdialog.config.code import is_installed
from avdialog.config.plugins import import_from_current_folder, plugin


def is_torch_optimizer(path: str) -> bool:
    return bool(re.fullmatch(r"torch\.optim[.:][A-Z]\w*", path))


def is_own_code(path: str, run_folder: Path) -> bool:
    """Whether the code is defined among the user's own files: those that are neither installed nor came with the run.

    A library's would let a run call anything, such as `os.system`, with options of its choice.
    """
    import_from_current_folder()  # or a folder there would join a package only once that is imported
    package = re.split("[.:]", path)[0]
    if not all(_is_own_place(place, run_folder) for place in _places(package)):
        return False
    found = plugin(path, path)  # if it is nowhere, this says so
    defined_in = getattr(found, "__module__", None) or ""  # `ideas.os.system` is in no file of the user's
    places = _places(defined_in.partition(".")[0])
    return bool(places) and all(_is_own_place(place, run_folder) for place in places)


def _places(package: str) -> list[Path]:
    """The file or the folders that importing a top-level name would run. Looking for them runs nothing."""
    if package in sys.modules and not sys.modules[package].__spec__:  # the user's own script or notebook
        return [Path(getattr(sys.modules[package], "__file__", None) or f"{package}.py").resolve()]
    spec = find_spec(package) if package.isidentifier() else None
    if spec is None:
        return []
    if not (spec.has_location or spec.submodule_search_locations):  # built into Python
        return [Path(sysconfig.get_path("stdlib")).resolve()]
    return [Path(place).resolve() for place in spec.submodule_search_locations or [str(spec.origin)]]


def _is_own_place(place: Path, run_folder: Path) -> bool:
    is_ours = place == Path(__file__).resolve().parents[1]
    came_with_run = place.is_relative_to(run_folder) or run_folder.is_relative_to(place)
    return not (is_installed(place) or is_ours or came_with_run)
