"""Plugins: importing the user's own parts, telling when their code has changed, and knowing whose it is."""

import ast
import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from avdialog.config.carried import is_carried, top_level
from avdialog.config.notebook import NotebookCode, home_of
from avdialog.config.source_files import (
    LIBRARIES,
    files_along,
    fingerprint_of_file,
    imported_files,
    is_installed,
    parsed,
    place_of,
    sources_of,
)
from avdialog.config.value_id import MAIN
from avdialog.errors import PLUGIN_PACKAGES, UserError, suggestion
from avdialog.files.formats import fingerprint

# Settings that name a built-in part, or the user's own by its dotted path, with options of its own.


def plugin(setting: str, name: str, built_in: Mapping[str, Any] | None = None) -> Any:
    """The built-in part of that name, or the object at that dotted path."""
    built_in = built_in or {}
    found = built_in.get(name, name)
    if not isinstance(found, str):
        return found
    if "." not in found and ":" not in found:
        choices = "".join(f"{choice}, " for choice in built_in)
        raise UserError(f"{setting} = {name!r}: expected {choices}a dotted path such as my_module.my_idea.")
    import_from_current_folder()
    # Errors will name their place in this package. Not in ours or a library's, which most errors pass through.
    if name not in built_in and not found.startswith(LIBRARIES):
        PLUGIN_PACKAGES.add(top_level(found))
    try:
        return pkgutil.resolve_name(found)
    except (ImportError, AttributeError, ValueError) as error:
        message = f"{setting} = {name!r} cannot be imported: {error}."
        if top_level(found) == MAIN:
            message += " It is defined in a notebook or a script, which must define it again to use it."
        elif is_carried(found):
            message += " It came with an export, which must be trusted first."
        elif isinstance(error, ModuleNotFoundError) and found.startswith(str(error.name)):
            message += " Put its file in the current folder, or install it."
        raise UserError(message) from error


def dotted_path(setting: str, code: Any) -> str:
    """The path by which a class or function is found again."""
    name = getattr(code, "__qualname__", None)
    if name is None:
        raise UserError(
            f"{setting} takes a class or function itself, and not a {type(code).__name__} object. "
            f"Its arguments are settings too: {setting}.OPTION."
        )
    module = code.__module__
    if f"{module}.".startswith(LIBRARIES):
        module = home_of(code) or module
    with suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(f"{module}:{name}") == code:
            return f"{module}.{name}"
    raise UserError(
        f"{setting}: {name} cannot be found by its name. Define it with `def` or `class` at the top level of a file "
        "or a cell, and give its latest definition."
    )


def import_from_current_folder() -> None:
    """Let the current folder's files be imported: as for `python train.py`, also for the `avdialog` command."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def with_options(setting: str, function: Any, options: Mapping[str, Any], positional: int, **offered: Any) -> Any:
    """A function or class with the user's options bound, after checking them against its signature.

    The caller will pass its first `positional` arguments. Each value in `offered` is bound too, if the function has
    a parameter of that name.
    """
    if not callable(function):
        raise UserError(f"{setting} must name a function or a class, not a {type(function).__name__}.")
    parameters = list(inspect.signature(function).parameters.values())
    named = {}
    for parameter in parameters[positional:]:
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            named[parameter.name] = parameter
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    # A module with no constructor of its own shows nn.Module's **kwargs, which accepts nothing.
    inherits_constructor = "torch.nn" in getattr(function.__init__, "__module__", "")

    bound = {name: value for name, value in offered.items() if name in named}
    for name, value in options.items():
        if name in named:
            bound[name] = _converted(f"{setting}.{name}", named[name], value)
        elif has_kwargs and not inherits_constructor:
            bound[name] = value
        else:
            hint = suggestion(name, named) or f" It takes: {', '.join(named) or 'none'}."
            raise UserError(f"{setting}.{name}: {getattr(function, '__name__', setting)} has no such parameter.{hint}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in bound:
            raise UserError(f"{setting}.{name} must be set, as that parameter has no default.")
    return partial(function, **bound) if bound else function


def _converted(setting: str, parameter: inspect.Parameter, value: Any) -> Any:
    """The value converted to the parameter's type: that of its annotation, or else that of its default."""
    kind = parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        by_default = {bool: bool, int: int | float, float: float, str: str}  # `scale=1` may be meant for any number
        kind = by_default.get(type(parameter.default), Any)
    try:
        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        return TypeAdapter(kind, config=config).validate_python(value)
    except PydanticUserError:  # a type that it cannot check
        return value
    except ValidationError as error:
        raise UserError(f"{setting} = {value!r}: {error.errors()[0]['msg']}.") from None


# A fingerprint of a plugin's code: of its file, and of the files beside it that it imports.


def code_fingerprint(path: str) -> str | None:
    """A hash of the code behind a dotted path, without its comments and layout. Compiled code has none."""
    if path.startswith(LIBRARIES):
        return None
    plugin(path, path)
    name = name_in_notebook(path)
    if name:
        code = NotebookCode([name])
        beside = [ast.unparse(parsed(file)) for file in files_of_notebook(code.source).values()]
        return fingerprint([ast.unparse(ast.parse(code.source)), beside, code.unknown, code.outdated])
    place = place_of(path)
    return fingerprint_of_file(*place) if place else None


def name_in_notebook(path: str) -> str | None:
    """`Memory` for `__main__.Memory`: a notebook's name, or one of the script that is running."""
    module, name, *_ = *re.split("[.:]", path), None
    return name if module == MAIN else None


def files_of(path: str) -> dict[str, Path]:
    """The user's files that importing a dotted path runs, by their paths from the folder that they are found in."""
    plugin(path, path)
    place = None if name_in_notebook(path) else place_of(path)
    if not place:
        return {}
    file, root = place
    return _own_files([*files_along(root, path.partition(":")[0]), file], root)


def files_of_notebook(source: str) -> dict[str, Path]:
    """The same for code from a notebook, which imports from the current folder, or a script from its own."""
    script = getattr(sys.modules[MAIN], "__file__", None)
    root = Path(script).absolute().parent if script else Path.cwd()
    return _own_files(imported_files(ast.parse(source), root / f"{MAIN}.py", root), root)


def _own_files(first: Iterable[Path], root: Path) -> dict[str, Path]:
    files = {}
    for file in sources_of(first, root):
        name = file.relative_to(root)
        # `import evaluate` may mean a library, although a workspace has a file of that name.
        if not any(map(is_installed, _places(name.parts[0].removesuffix(".py")))):
            files[name.as_posix()] = file
    return files


_AS_IMPORTED: dict[Path, tuple[Any, str]] = {}  # a file's `__spec__`, which a reload replaces, and its code then


def refuse_edited_since_import(paths: Iterable[str]) -> None:
    """Refuse files that have changed since an earlier call. Python still runs their old code, and not what they say."""
    if "IPython.extensions.autoreload" in sys.modules:  # it brings modules up to date in place
        return
    for path in paths:
        if path.startswith(LIBRARIES) or is_carried(path):
            continue
        for name, file in files_of(path).items():
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            spec = getattr(sys.modules.get(module), "__spec__", None)
            source = ast.unparse(parsed(file))
            known_spec, known_source = _AS_IMPORTED.get(file, (None, source))
            if spec and spec is known_spec and source != known_source:
                raise UserError(
                    f"{file} has changed since Python imported it, so its old code would run. "
                    f"Start Python again, or use importlib.reload on {module} and on what imports it."
                )
            _AS_IMPORTED[file] = spec, source


# Which of the code that a run names may be imported unasked: only the user's own, whatever the run says of itself.


def is_torch_optimizer(path: str) -> bool:
    return bool(re.fullmatch(r"torch\.optim[.:][A-Z]\w*", path))


def is_own_code(path: str, run_folder: Path) -> bool:
    """Whether the code is defined among the user's own files: those that are neither installed nor came with the run.

    A library's would let a run call anything, such as `os.system`, with options of its choice.
    """
    import_from_current_folder()  # or a folder there would join a package only once that is imported
    if is_carried(path) or not all(_is_own_place(place, run_folder) for place in _places(top_level(path))):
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
