"""The code of a class or function that a notebook defines, or the script that is running.

Neither can be imported again, and both hold much else. So a file's text is put together from the definition, and
from the imports, constants and other definitions that it uses.
"""

import __future__

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

from avdialog.config.value_id import MAIN, bare_repr, value_id, with_inner

LONGEST_CONSTANT = 1000  # in characters; a longer value is data, which is not for an export to pass on
CHANGING_METHODS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear")


class NotebookCode:
    """Some of the notebook's names, with all that they use."""

    def __init__(self, names: Iterable[str]) -> None:
        self._notebook = vars(sys.modules[MAIN])
        self._seen: set[str] = set()
        self._imports: set[str] = set()
        self._definitions: dict[str, str] = {}  # each after those that its `def` or `class` statement needs
        self._variables: list[str] = []
        self.unknown: dict[str, Any] = {}  # what `source` lacks, with whatever tells of a change to it
        for name in names:
            self._add(name)
        constants = self._constants()
        imports = sorted(self._imports, key=lambda line: ("__future__" not in line, line))
        parts = ["\n".join(imports), "\n".join(constants), *self._definitions.values()]
        self.source = "\n\n\n".join(filter(None, parts)) + "\n"
        self._compare_with_what_runs()

    def _add(self, name: str) -> None:
        if name in self._seen or name not in self._notebook or _is_special(name):
            return
        self._seen.add(name)
        value = self._notebook[name]
        if _is_defined_here(value):
            self._add_definition(name, value)
        elif inspect.ismodule(value):
            self._imports.add(f"import {_as_named(value, name)}")
        elif callable(value) and (home := home_of(value)):
            self._imports.add(f"from {home} import {_as_named(value, name)}")
        else:
            self._variables.append(name)

    def _add_definition(self, name: str, value: Any) -> None:
        own_name = value.__name__
        if own_name != name and self._notebook.get(own_name) is value:
            self._add(own_name)
            self._definitions[name] = f"{name} = {own_name}"
            return
        running = [code for function in _functions_of(value) for code in with_inner(function.__code__)]
        source = _source_of(name, value)
        if source is None:
            self.unknown[name] = [_described(value), [code.co_code.hex() for code in running]]
            for used in _names(running, "LOAD_GLOBAL"):
                self._add(used)
            return

        flags = __future__.annotations.compiler_flag
        if any(code.co_flags & flags for code in running):
            self._imports.add("from __future__ import annotations")
        compiled = list(with_inner(compile(source, name, "exec")))
        its_own = _names(compiled, "STORE_NAME")
        for used in _names(compiled, "LOAD_NAME"):  # as the statement runs: base classes, decorators and defaults
            if used not in its_own:
                self._add(used)
        self._definitions[name] = source
        for used in _names(compiled, "LOAD_GLOBAL"):  # when its functions are called
            self._add(used)
        self._imports |= {f"import {module}" for module in _submodules(source, self._notebook)}

    def _constants(self) -> list[str]:
        """Assignments of the variables that are short, plain values. The others are unknown."""
        changing = set(_changed_variables("\n".join(self._definitions.values())))
        assignments = []
        for name in self._variables:
            value = self._notebook[name]
            if name in changing:
                self.unknown[name] = None  # a list that it fills, say, is no part of its code
            elif _is_constant(value):
                assignments.append(f"{name} = {_described(value)}")
            else:
                self.unknown[name] = value_id(value)
        return assignments

    def _compare_with_what_runs(self) -> None:
        """A class may be older than its base class or a default's constant, or have been patched since."""
        rebuilt: dict[str, Any] = {"__name__": MAIN}
        if not self.unknown:
            with suppress(Exception):  # then its names are missing below
                exec(self.source, rebuilt)
        running = {name: _described(self._notebook[name]) for name in self._definitions}
        self.outdated = {name: each for name, each in running.items() if each != _described(rebuilt.get(name))}

    def why_not_alone(self) -> str:
        """Why `source` would not do what the notebook's code does, and the remedy. Empty if it would."""
        without_source = [name for name in self.unknown if name not in self._variables]
        if without_source:
            return f"Python has no source of {', '.join(without_source)}. Define that in a file or a plain cell"
        if self.unknown:
            return f"it uses the variable {', '.join(self.unknown)}. Make that an option, or define it inside the code"
        if self.outdated:
            return f"{', '.join(self.outdated)} is not what its source would give now. Run its cell again"
        return ""


def home_of(code: Any) -> str | None:
    """The outermost module that has a class or function by its name: for `torch.optim.sgd.SGD`, `torch.optim`."""
    name = getattr(code, "__name__", "")
    modules = accumulate(str(getattr(code, "__module__", "")).split("."), "{}.{}".format)
    return next((module for module in modules if getattr(sys.modules.get(module), name, None) is code), None)


def _as_named(imported: Any, name: str) -> str:
    return name if imported.__name__ == name else f"{imported.__name__} as {name}"


def _is_defined_here(value: Any) -> bool:
    is_code = inspect.isclass(value) or (callable(value) and inspect.isfunction(inspect.unwrap(value)))
    return is_code and value.__module__ == MAIN


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_constant(value: Any) -> bool:
    text = repr(value)
    try:
        return len(text) <= LONGEST_CONSTANT and ast.literal_eval(text) == value
    except (ValueError, SyntaxError):
        return False


# A definition's source. `inspect.getsource` cannot find a notebook's classes, but their methods know their cell.


def _source_of(name: str, value: Any) -> str | None:
    places = [(each.__code__.co_filename, each.__code__.co_firstlineno) for each in _functions_of(value)]
    cells = [("".join(linecache.getlines(file)), line) for file, line in places]
    if inspect.isclass(value) and not any(cell for cell, _ in cells):  # it has no method that was typed
        notebook = vars(sys.modules[MAIN])
        texts = notebook.get("_ih") or ["".join(linecache.getlines(notebook.get("__file__", "")))]  # IPython's inputs
        cells = [(text, 0) for text in reversed(texts)]
    for cell, line in cells:
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(cell)):
                if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name != name:
                    continue
                first = min(each.lineno for each in [node, *node.decorator_list])
                last = node.end_lineno or first
                if not line or first <= line <= last:
                    return ast.unparse(node) if node.col_offset else "\n".join(cell.split("\n")[first - 1 : last])
    return None


def _functions_of(value: Any) -> list[FunctionType]:
    """The notebook's function, or its class's own methods, without their decorators."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = map(_undecorated, members)
    return [each for each in functions if isinstance(each, FunctionType) and each.__module__ == MAIN]


def _undecorated(member: Any) -> Any:
    member = member.fget if isinstance(member, property) else member
    return inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else member


def _names(codes: list[CodeType], operation: str) -> list[str]:
    return [each.argval for code in codes for each in dis.get_instructions(code) if each.opname == operation]


def _submodules(source: str, notebook: dict[str, Any]) -> Iterator[str]:
    """The modules that the source reaches through their packages, as after `import scipy.signal`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            package, _, rest = ast.unparse(node).partition(".")
            with suppress(AttributeError):
                found = attrgetter(rest)(notebook[package]) if inspect.ismodule(notebook.get(package)) else None
                if inspect.ismodule(found) and found.__name__ == f"{package}.{rest}":
                    yield found.__name__


def _changed_variables(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Subscript | ast.Attribute):
            is_changed = isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in CHANGING_METHODS
            if is_changed and isinstance(node.value, ast.Name):
                yield node.value.id


def _described(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """What can be told of an object without its source. `inside` has the ids of those that hold it."""
    value = _undecorated(value)
    if id(value) in inside:
        return None
    inside = (*inside, id(value))
    if inspect.isclass(value) and value.__module__ == MAIN:
        members = [pair for each in value.__mro__ if each.__module__ == MAIN for pair in vars(each).items()]
        return [(name, _described(each, inside)) for name, each in members if callable(each) or not _is_special(name)]
    if isinstance(value, FunctionType) and value.__module__ == MAIN:
        codes = list(with_inner(value.__code__))
        parts = [each for code in codes for each in (code.co_names, *code.co_consts) if not isinstance(each, CodeType)]
        parts += [value.__defaults__, value.__kwdefaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        return [_described(part, inside) for part in parts]
    if isinstance(value, set | frozenset) and value:  # whose order differs between processes
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    if hasattr(value, "tolist") and not inspect.isclass(value):  # an array's `repr` leaves most of it out
        return value.tolist()
    return repr(value) if _is_constant(value) else bare_repr(value)
