"""One value in place of a list of them, as the public functions allow."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

Value = TypeVar("Value")
OneOrMore: TypeAlias = Value | Iterable[Value]


def as_list(values: Any) -> list[Any]:
    """The values in a list. A text, a path, a run, a dictionary or a named tuple, such as a judge, is one value."""
    is_one = isinstance(values, str | os.PathLike | Mapping) or hasattr(values, "_fields")
    return list(values) if isinstance(values, Iterable) and not is_one else [values]
