"""A video as the streams that a trained run reads, and when their rows are."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from avdialog.config.settings import StreamSettings
from avdialog.data.arrays import resample, row_indices
from avdialog.dialog.media import Media, Timeline


class StreamMedia(Media):
    """Rows of features by stream. Those of a store are memory-mapped, and so are read only when they are used."""

    def __init__(self, rows: Mapping[str, np.ndarray], seconds: float = 0, timeline: Timeline | None = None) -> None:
        self._rows = rows
        self._seconds = seconds
        self._timeline = timeline

    @property
    def inputs(self) -> list[str]:
        return list(self._rows)

    def replaced(self, inputs: Collection[str], other: Media | None) -> "StreamMedia":
        rows = dict(self._rows)
        replacements = dict(zip(other.inputs, other.streams(), strict=True)) if other else {}
        for name in inputs:
            if len(replacements.get(name, ())):
                # As many rows as before, so that only their content changes.
                rows[name] = resample(replacements[name], len(rows[name]))
            else:
                rows[name] = rows[name][:0]
        return StreamMedia(rows, self._seconds, self._timeline)

    def streams(self) -> list[np.ndarray]:
        return list(self._rows.values())

    def seconds(self) -> float:
        return self._seconds

    def timeline(self) -> Timeline | None:
        return self._timeline


def make_timeline(
    streams: Sequence[StreamSettings],
    kept: Sequence[int],
    original: Sequence[int],
    duration: float | None,
    recorded: Timeline | None = None,
) -> Timeline | None:
    """When a video's rows are, given how many each stream has `kept` of its `original` ones.

    Times that `extract` `recorded` come first. Other rows are spread evenly over the video's `duration`.
    """
    if recorded:
        duration = recorded.duration
    elif not duration:
        duration = _duration_from_row_rate(streams, original)
    if not duration:
        return None

    row_times: list[list[float] | None] = []
    for index, stream in enumerate(streams):
        if not stream.timed or not kept[index]:
            row_times.append(None)
        elif recorded and recorded.row_times[index]:
            row_times.append(recorded.row_times[index])
        else:
            middles = row_indices(original[index], kept[index]) + 0.5
            row_times.append((middles / original[index] * duration).tolist())
    return Timeline(duration, row_times)


def _duration_from_row_rate(streams: Sequence[StreamSettings], lengths: Sequence[int]) -> float | None:
    for stream, length in zip(streams, lengths, strict=True):
        if length and stream.row_seconds:
            return length * stream.row_seconds
    return None
