"""DSTC10's scores for the time spans that support an answer."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from avdialog.errors import UserError
from avdialog.files.tables import read_table
from avdialog.files.text import read_text
from avdialog.files.videos import video_key
from avdialog.scoring.statistics import Statistic, mean_of

Span = tuple[float, float]

# A comma is a decimal mark only in quotes, or where it is not also the separator.
_COLUMNS = ("video", "video_id", "id", "name"), ("duration", "seconds", "length")
_DURATION = re.compile(
    r""""?([^,;\t"]+?)\s*"?(?:[\s;]+"?|[\s,;]+"|[\s,;]+(?!.*,))(-?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?)"?"""
)
MAX_SECONDS = 86_400


def span_statistics(predicted: Sequence[Sequence[Span]], gold: Sequence[Sequence[Span]]) -> dict[str, Statistic]:
    pairs = list(zip(predicted, gold, strict=True))
    best = [sum(max((_iou(span, other) for other in ours), default=0) for span in theirs) for ours, theirs in pairs]
    return {
        "IoU-1": mean_of(best, [len(theirs) for theirs in gold]),
        "IoU-2": mean_of([_instant_iou(*pair) for pair in pairs], [bool(theirs) for theirs in gold]),
    }


def _iou(first: Span, second: Span) -> float:
    overlap = max(0, min(first[1], second[1]) - max(first[0], second[0]))
    enclosing = max(first[1], second[1]) - min(first[0], second[0])
    return overlap and overlap / (min(enclosing, first[1] - first[0] + second[1] - second[0]) + 1e-8)


def _instant_iou(predicted: Sequence[Span], gold: Sequence[Span]) -> float:
    if not predicted or not gold:
        return 0.0
    starts, ends = zip(*predicted, *gold, strict=True)
    instants = np.arange(int(min(starts) / 0.1), int(max(ends) / 0.1)) * 0.1  # multiplying by 10 gives other digits
    ours, theirs = (
        np.any([(start <= instants) & (instants < end) for start, end in spans], axis=0) for spans in (predicted, gold)
    )
    return (ours & theirs).sum() / ((ours | theirs).sum() + 1e-8)


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by `video_key`, from lines of a name and a number. A folder stands for its `duration*.csv` files."""
    if path.is_dir():
        tables = [read_durations(table) for table in sorted(path.glob("duration*.csv"))]
        if not tables:
            raise UserError(f"{path} holds no duration*.csv.")
        return {video: seconds for table in tables for video, seconds in table.items()}
    durations: dict[str, float] = {}
    lines = read_text(path).splitlines()
    header = re.split(r'[,;\t" ]*[,;\t][,;\t" ]*', "".join(lines[:1]).strip('" ').lower())
    named = [next(filter(header.__contains__, names), "") for names in _COLUMNS]
    if all(named):  # in any order, and among others
        lines[1:] = ("\t".join(row[name] for name in named) for row in read_table(path, named))
    for number, line in enumerate(lines, 1):
        row = _DURATION.fullmatch(line[:1000].strip(" \t,;"))
        if not row:
            if line.strip(" \t,;") and (durations or number > 10):  # else it is blank, or a heading
                raise UserError(f"{path}, line {number}: expected a video and its seconds, not {line[:80]!r}.")
            continue
        name, text = row.groups()
        seconds = float(text.replace(",", "."))
        if not 0 < seconds <= MAX_SECONDS:
            raise UserError(f"{path}, line {number}: {text} is not between 0 and {MAX_SECONDS} seconds.")
        if durations.setdefault(video_key(Path(name).stem), seconds) != seconds:
            raise UserError(f"{path}, line {number}: {name} has two different durations.")
    if not durations:
        raise UserError(f"{path} must have two columns: a video and its seconds.")
    return durations
