"""The user's source files: which of them a module runs, and a fingerprint of their code."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from avdialog.config.carried import is_carried
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint

LIBRARIES = ("avdialog.", "torch.", "transformers.")  # a run records their versions instead


def fingerprint_of_file(file: Path, root: Path) -> str:
    """A hash of a file that is imported from the folder `root`, and of those there that it imports."""
    return fingerprint(list(sources_of([file], root).values()))


def place_of(path: str) -> tuple[Path, Path] | None:
    """The file of a dotted path that has been imported, and the folder that it was imported from."""
    module = path.partition(":")[0]
    while module not in sys.modules:
        module = module.rpartition(".")[0]
    file = Path(getattr(sys.modules[module], "__file__", None) or "")
    if file.suffix != ".py":
        return None
    as_module = file.parent if file.stem == "__init__" else file
    own_name = module.partition(".")[2] if is_carried(module) else module
    return file, as_module.parents[own_name.count(".")]


def sources_of(first: Iterable[Path], root: Path) -> dict[Path, str]:
    """The bare code of these files, and of those under `root` that they import."""
    sources = {}
    waiting = list(first)
    while waiting:
        file = waiting.pop()
        tree = parsed(file)
        sources[file] = ast.unparse(tree)
        if not is_installed(root):  # or every library would be beside it
            waiting += [other for other in imported_files(tree, file, root) if other not in sources]
    return sources


def is_installed(place: Path) -> bool:
    """Whether a file or folder is part of Python, or of an installed package."""
    in_python = place.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


def parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError) as error:
        raise UserError(f"Cannot read the plugin's file {file}: {error}.") from error


def imported_files(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that the file's import statements name, with their packages' own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from files_along(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from files_along(start, f"{node.module or ''}.{alias.name}")


def files_along(place: Path, dotted: str) -> Iterator[Path]:
    if f"{dotted}.".startswith(LIBRARIES):
        return
    for name in dotted.split("."):
        place = place / name
        candidates = [place / "__init__.py", place.parent / f"{name}.py"]
        yield from filter(Path.is_file, candidates)
