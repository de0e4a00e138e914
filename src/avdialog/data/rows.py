"""The rows of one video that a model reads, for a store and for a conversation alike."""

from typing import NamedTuple

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.arrays import align, resample
from avdialog.data.origins import Origins
from avdialog.files.extracted import Stream


class Timeline(NamedTuple):
    duration: float
    row_times: list[list[float] | None]  # for each stream, the second that each kept row stands for


class VideoRows(NamedTuple):
    rows: list[np.ndarray]
    original_lengths: list[int]
    timeline: Timeline | None  # as far as `extract` recorded it
    origins: Origins  # of the streams that the video has


def keep_rows(streams: list[Stream], settings: Settings) -> VideoRows:
    kept = align([rows for rows, _ in streams], settings.input.rows, settings.input.alignment)
    times = [
        resample(np.array(record.times), len(rows)).tolist() if record and record.times else None
        for (_, record), rows in zip(streams, kept, strict=True)
    ]
    duration = next((record.seconds for _, record in streams if record), None)
    origins = {
        name: record.origin if record else None
        for name, (rows, record) in zip(settings.streams, streams, strict=True)
        if record or len(rows)
    }
    return VideoRows(kept, [len(rows) for rows, _ in streams], Timeline(duration, times) if duration else None, origins)
