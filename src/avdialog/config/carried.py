"""Importing the code that an export carries, apart from all other code.

An export has its author's files, unchanged, in a folder such as `code_0123456789ab/`, which is named by their content.
Its settings name `code_0123456789ab.ideas.Memory`, so that no other `ideas.py` can be taken for that one.
"""

import builtins
import re
import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


def top_level(path: str) -> str:
    """The first name of a dotted path."""
    return re.split("[.:]", path)[0]


def is_carried(path: str) -> bool:
    return bool(re.fullmatch("code_[0-9a-f]{12}", top_level(path)))


def open_package(folder: Path) -> None:
    """Let the carried code in this folder be imported, by the folder's name."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if folder_of(folder.name) == folder:
        return
    # Another copy of the export may have been edited, or be gone.
    for name in [name for name in sys.modules if top_level(name) == folder.name]:
        del sys.modules[name]
    spec = ModuleSpec(folder.name, None)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[folder.name] = module_from_spec(spec)


def folder_of(package: str) -> Path | None:
    """Where a carried package is, if it has been opened."""
    return Path(sys.modules[package].__path__[0]) if package in sys.modules else None


class _Finder:
    """Finds a carried package's files as usual, and has `_Loader` run them."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if path and is_carried(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Run the very source that the user could read, with no cached bytecode, and with imports of its own."""
        own_import = partial(_import, top_level(self.name))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


def _import(
    package: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """The `import` statement of a carried file, to which `helper` means the `helper.py` that came with it."""
    folder = folder_of(package)
    if level or not folder or not has_module(folder, name):
        return __import__(name, globals, locals, fromlist, level)
    module = __import__(f"{package}.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"{package}.{top_level(name)}"]


def has_module(folder: Path, path: str) -> bool:
    """Whether the dotted path begins with the name of one of the folder's files or packages."""
    name = top_level(path)
    return (folder / f"{name}.py").is_file() or any((folder / name).rglob("*.py"))
