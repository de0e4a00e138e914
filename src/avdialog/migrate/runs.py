"""Older runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

MIGRATIONS: dict[str, Callable[[dict[str, Any], Path], dict[str, Any]]] = {}
