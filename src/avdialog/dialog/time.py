"""When a question is asked, and so which stretch of its video, and which earlier turns, a model may be given."""

import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, counted
from avdialog.scoring.spans import MAX_SECONDS

log = logging.getLogger(__name__)

JUST_BEFORE = 1e-4  # a frame that begins at the very moment of a question belongs to what follows it

# Annotations are rounded, and copies of a video differ a little in length. A time within this of the end is the end.
GRACE_SECONDS = 5
GRACE_SHARE = 0.05

SPARSE_SECONDS = 20  # with more between two frames, a model misses most of what happens

_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
_SECONDS = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?s?")


def read_time(value: object, place: str) -> float | None:
    """The seconds of a number, `M:SS` or `H:MM:SS`, each with or without a fraction. None for a blank."""
    text = "" if value is None else unicodedata.normalize("NFKC", str(value)).strip()
    if not text:
        return None
    seconds = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value) if value <= MAX_SECONDS else math.inf  # a whole number may be too large for a float
    elif clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = clock.groups("0")
        seconds = 3600 * float(hours) + 60 * float(minutes) + float(rest.replace(",", "."))
    elif number := _SECONDS.fullmatch(text):
        seconds = float(number[1])
    if not 0 <= seconds <= MAX_SECONDS:
        raise UserError(f"{place}: {text[:40]!r} is no time. Give seconds up to {MAX_SECONDS}, M:SS or H:MM:SS.")
    return seconds


def as_clock(seconds: float) -> str:
    """Such as 0:07, 12:30.5 or 1:02:03."""
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    rest_text = f"{rest:06.3f}".rstrip("0").rstrip(".")
    return f"{hours}:{minutes:02}:{rest_text}" if hours else f"{minutes}:{rest_text}"


def with_times_read(turn: Turn, place: str) -> Turn:
    """The turn with its times as seconds, if they can be read and are in order."""
    time = read_time(turn.time, f"{place}: time")
    start = read_time(turn.start, f"{place}: start")
    end = read_time(turn.end, f"{place}: end")
    for name, limit in (("end", end), ("time", time)):
        if start is not None and limit is not None and start > limit:
            raise UserError(f"{place}: start, {as_clock(start)}, lies after {name}, {as_clock(limit)}.")
    return turn._replace(time=time, start=start, end=end)


def with_history_timed(dialog: Dialog) -> Dialog:
    """The dialog in which history that comes without times, as a table's does, is no later than the next timed turn.

    A turn that is asked and has no time is about the whole video, and so stays as it is.
    """
    turns = list(dialog.turns)
    next_time = None
    for index, turn in reversed(list(enumerate(turns))):
        if turn.time is not None:
            next_time = turn.time
        if index < dialog.first_asked and not turn.is_timed:
            turns[index] = turn._replace(time=next_time)
    return replace(dialog, turns=tuple(turns))


def without_the_future(dialog: Dialog) -> Dialog:
    """The dialog without the earlier turns that knew more of the video than its last may, as after a jump back."""
    *history, asked = dialog.turns
    if asked.time is None:
        return dialog
    kept = [turn for turn in history if _known_until(turn) <= asked.time]
    return replace(dialog, turns=(*kept, asked), first_asked=len(kept))


def _known_until(turn: Turn) -> float:
    """A question may tell of anything up to when it is asked, whatever it is about."""
    return next(limit for limit in (turn.time, turn.end, math.inf) if limit is not None)


class Stretch(NamedTuple):
    """The seconds of a video that a model is given, from `start` up to just before `end`."""

    start: float
    end: float
    ends_now: bool = False  # whether the question is asked at its end

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def frame_times(self, most: int, fps: float | None = None) -> np.ndarray:
        """The times in the video of so many evenly spread frames, or of `fps` a second if that makes fewer.

        Each is the middle of an equal part. Where the question is asked now it is the end, so the last is the present.
        """
        recorded_seconds = round(self.seconds, 3)  # so that a record of features gives the same count
        count = most if fps is None else min(most, max(1, round(recorded_seconds * fps)))
        if not self.ends_now:
            return self.start + (np.arange(count) + 0.5) / count * self.seconds
        ends = self.start + (np.arange(count) + 1) / count * self.seconds
        return np.maximum(ends - JUST_BEFORE, self.start)


def stretch_of(dialog: Dialog, seconds: float, window: float | None) -> Stretch:
    """What the dialog's last turn is given of a video of so many seconds. With no time, that is all of it."""
    turn = dialog.last
    for name in ("time", "start", "end"):
        value = getattr(turn, name)
        if value is not None and value > seconds + max(GRACE_SECONDS, GRACE_SHARE * seconds):
            advice = f' If the videos are cut to their stretches already, set dataset.columns.{name}="".'
            which = f" It asks {turn.question!r}." if turn.question else ""
            raise UserError(
                f"{dialog.video} lasts {as_clock(seconds)}, and a question's {name}, {as_clock(value)}, lies far past "
                f"its end.{which}{'' if name == 'time' else advice}"
            )

    end = min(limit for limit in (turn.time, turn.end, seconds) if limit is not None)
    start = 0.0
    if turn.start is not None:
        start = min(turn.start, end)
    elif turn.is_timed and window is not None:
        start = max(0.0, end - window)
    is_about_the_past = turn.time is None or (turn.end is not None and turn.end < turn.time)
    return Stretch(round(start, 6), end, ends_now=not is_about_the_past)


def no_times(source: object) -> str:
    """Words for a split to which a window cannot apply."""
    return (
        f"no question of {source} has a time, so each would get its whole video. "
        "Name the column or key that has the times with dataset.columns.time, or set input.window=null."
    )


def sparse_frames(stretch: Stretch, frames: int) -> str:
    """Words for so few frames of so long a stretch that the model misses most of it, and else none."""
    if not frames or stretch.seconds <= SPARSE_SECONDS * frames:
        return ""
    return f"{counted(frames, 'frame')} of {as_clock(round(stretch.seconds))} minutes"


def warn_of_sparse_frames(seen: Sequence[str], advice: str, source: object = None) -> int:
    """Say for how many questions a model sees too few frames, and give that number. `seen` has each one's words."""
    sparse = [words for words in seen if words]
    if sparse:
        questions = f"{len(seen)} questions of {source}" if source else f"{len(seen)} questions"
        message = "For %d of the %s the model misses most of the video, as it sees only %s. %s"
        log.warning(message, len(sparse), questions, sparse[0], advice)
    return len(sparse)
