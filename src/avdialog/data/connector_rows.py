"""A user's connector: building it, and finding how many positions it makes of a stream's rows."""

from functools import cached_property
from typing import Any

import torch

from avdialog.config.plugins import plugin, with_options
from avdialog.config.settings import StreamSettings
from avdialog.errors import UserError

BUILT_IN = ("linear", "mlp")  # these keep the number of rows


def build_custom_connector(name: str, stream: StreamSettings, width: int) -> Any:
    setting = f"streams.{name}.projection"
    found = plugin(setting, stream.projection, dict.fromkeys(BUILT_IN))
    module = with_options(setting, found, stream.projection_options, positional=2)(stream.width, width)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{setting} = {stream.projection!r} must name a torch module.")
    return module


class PositionCounts:
    """The positions that a user's connector gives for each number of rows. A layout must know before the model runs."""

    def __init__(self, name: str, stream: StreamSettings, width: int) -> None:
        self.name = name
        self.stream = stream
        self.width = width
        self._known = {0: 0}

    def __getitem__(self, rows: int) -> int:
        if rows not in self._known:
            self._known[rows] = self._try(rows)
        return self._known[rows]

    @cached_property
    def _module(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # a copy of its own, whose weights do not matter
            return build_custom_connector(self.name, self.stream, self.width).eval()

    @torch.no_grad()
    def _try(self, rows: int) -> int:
        shape = tuple(self._module(torch.zeros(1, rows, self.stream.width)).shape)
        if len(shape) != 3 or shape[0] != 1 or shape[1] == 0 or shape[2] != self.width:
            raise UserError(
                f"streams.{self.name}.projection must turn [videos, {rows}, {self.stream.width}] into "
                f"[videos, one or more, {self.width}], and for one video gave {list(shape)}"
            )
        return shape[1]
