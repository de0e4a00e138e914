"""What a part of the GPU's check is given, and what it gives."""

from collections.abc import Sequence
from typing import NamedTuple


class Setup(NamedTuple):
    """Where the parts run."""

    device: str
    overrides: Sequence[str] = ()  # for the measurements

    @property
    def is_tiny(self) -> bool:
        """On a CPU, the measurements only try their own code."""
        return self.device == "cpu"


class Row(NamedTuple):
    """A line of the table."""

    what: str
    result: str
    aim: str = ""
    details: str = ""


class NotRun(Exception):
    """The part does not apply to this device."""
