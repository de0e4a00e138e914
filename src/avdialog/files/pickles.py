"""Unpickling that can call nothing but what it is given."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avdialog.errors import UserError


def read_pickle(path: Path, allowed: Mapping[str, Any] | None = None) -> Any:
    """Built-in types only, and the `module.name` entries of `allowed`."""

    class AllowListUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allowed is None or f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
            return allowed[f"{module}.{name}"]

    try:
        with path.open("rb") as file:
            return AllowListUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"Cannot read the pickle {path}: {error or type(error).__name__}.") from error
