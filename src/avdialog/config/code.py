"""A fingerprint of a plugin's code: of its file, and of the files beside it that it imports."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from avdialog.config.plugins import plugin
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint

LIBRARIES = ("avdialog.", "torch.", "transformers.")  # a run records their versions instead


def code_fingerprint(path: str) -> str | None:
    """A hash of the code behind a dotted path, without its comments and layout. Code with no file has none."""
    if path.startswith(LIBRARIES):
        return None
    plugin(path, path)
    module = path.partition(":")[0]
    while module not in sys.modules:
        module = module.rpartition(".")[0]
    file = Path(getattr(sys.modules[module], "__file__", None) or "")
    if file.suffix != ".py":
        return None

    as_module = file.parent if file.stem == "__init__" else file
    root = as_module.parents[module.count(".")]  # the folder that it was imported from
    sources = {}
    waiting = [file]
    while waiting:
        file = waiting.pop()
        tree = _parsed(file)
        sources[file] = ast.unparse(tree)
        if not is_installed(root):  # or every library would be beside it
            waiting += [other for other in _imported_files(tree, file, root) if other not in sources]
    return fingerprint(list(sources.values()))


def is_installed(place: Path) -> bool:
    """Whether a file or folder is part of Python, or of an installed package."""
    in_python = place.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError) as error:
        raise UserError(f"Cannot read the plugin's file {file}: {error}.") from error


def _imported_files(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that the file's import statements name, with their packages' own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _files_along(start, f"{node.module or ''}.{alias.name}")


def _files_along(place: Path, dotted: str) -> Iterator[Path]:
    if f"{dotted}.".startswith(LIBRARIES):
        return
    for name in dotted.split("."):
        place = place / name
        candidates = [place / "__init__.py", place.parent / f"{name}.py"]
        yield from filter(Path.is_file, candidates)
