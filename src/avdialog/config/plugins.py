"""Plugins: settings that name a built-in part, or the user's own by its dotted path, with options of its own."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from avdialog.errors import PLUGIN_PACKAGES, UserError, suggestion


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
    # Errors will name their place in this package. Not in torch or transformers, which most errors pass through.
    if name not in built_in and not found.startswith(("torch.", "transformers.")):
        PLUGIN_PACKAGES.add(re.split("[.:]", found)[0])
    try:
        return pkgutil.resolve_name(found)
    except (ImportError, AttributeError, ValueError) as error:
        message = f"{setting} = {name!r} cannot be imported: {error}."
        if isinstance(error, ModuleNotFoundError) and found.startswith(str(error.name)):
            message += " Put its file in the current folder, or install it."
        raise UserError(message) from error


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
