"""What a model may read of a video."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

STILL_SECONDS = 0.1  # a still picture, or a video of one frame, lasts no longer


class Timeline(NamedTuple):
    """A video's length, and when its rows are."""

    duration: float
    row_times: list[list[float] | None]  # for each stream, the second that each kept row stands for

    @property
    def is_still(self) -> bool:
        """Whether there is only one moment, and so no time span to give."""
        return self.duration <= STILL_SECONDS


class Media(ABC):
    """A video's sight and sound. Each part is loaded when it is asked for, and is empty if the video lacks it."""

    is_file = False  # whether the model is given the video itself, and not features that were made from it

    @property
    @abstractmethod
    def inputs(self) -> list[str]:
        """The names of the parts that a blind test can take away."""

    @abstractmethod
    def replaced(self, inputs: Collection[str], other: "Media | None") -> "Media":
        """The media with these inputs taken from another video, or with None, left out."""

    def streams(self) -> list[np.ndarray]:
        """Each stream's rows [rows, width], in the order of the settings."""
        return []

    def seconds(self) -> float:
        """The video's length for a prompt that states it, or 0 if that is not known."""
        return 0

    def timeline(self) -> Timeline | None:
        """When the streams' rows are, if that is known."""
        return None

    def frames(self, count: int) -> list["Image"]:
        """So many frames, spread evenly over the video."""
        return []

    def sound(self, rate: int) -> np.ndarray:
        """The whole sound track as mono float32 samples, for a model that hears. Otherwise there are none."""
        return np.empty(0, np.float32)

    def transcript(self) -> str:
        """What is said in the video."""
        return ""
