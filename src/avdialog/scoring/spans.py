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

Span = tuple[float, float]  # its start and end, in seconds

MAX_SECONDS = 86_400
_INSTANT_SECONDS = 0.1

_VIDEO_COLUMNS = ("video", "video_id", "id", "name")
_SECONDS_COLUMNS = ("duration", "seconds", "length")
_SEPARATORS = " \t,;"
# A name, a separator and a number. A comma is a decimal mark only in quotes, or where it is not also the separator.
_DURATION = re.compile(
    r""""?([^,;\t"]+?)\s*"?"""
    r"""(?:[\s;]+"?|[\s,;]+"|[\s,;]+(?!.*,))"""
    r"""(-?\d+(?:[.,]\d*)?(?:[eE][-+]?\d+)?)"?"""
)


def span_statistics(predicted: Sequence[Sequence[Span]], gold: Sequence[Sequence[Span]]) -> dict[str, Statistic]:
    """The two scores, from each question's predicted and gold spans.

    IoU-1 is the mean, over all gold spans, of the best IoU with a predicted span of the same question.
    IoU-2 is the mean, over the questions with gold spans, of the IoU of all instants that either side covers.
    """
    summed_ious = []
    instant_ious = []
    for predicted_spans, gold_spans in zip(predicted, gold, strict=True):
        summed_ious.append(sum(_best_iou(span, predicted_spans) for span in gold_spans))
        instant_ious.append(_instant_iou(predicted_spans, gold_spans))
    return {
        "IoU-1": mean_of(summed_ious, [len(spans) for spans in gold]),
        "IoU-2": mean_of(instant_ious, [bool(spans) for spans in gold]),
    }


def _best_iou(span: Span, others: Sequence[Span]) -> float:
    return max((_iou(span, other) for other in others), default=0)


def _iou(first: Span, second: Span) -> float:
    """Intersection over union, in the official program's arithmetic."""
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    if overlap <= 0:
        return 0
    enclosing = max(first[1], second[1]) - min(first[0], second[0])
    summed_lengths = first[1] - first[0] + second[1] - second[0]
    return overlap / (min(enclosing, summed_lengths) + 1e-8)


def _instant_iou(predicted: Sequence[Span], gold: Sequence[Span]) -> float:
    if not predicted or not gold:
        return 0.0
    starts, ends = zip(*predicted, *gold, strict=True)
    # Dividing by 0.1 rounds as the official program does; multiplying by 10 would not.
    instants = np.arange(int(min(starts) / _INSTANT_SECONDS), int(max(ends) / _INSTANT_SECONDS)) * _INSTANT_SECONDS
    in_predicted = _covered(instants, predicted)
    in_gold = _covered(instants, gold)
    return (in_predicted & in_gold).sum() / ((in_predicted | in_gold).sum() + 1e-8)


def _covered(instants: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Whether each instant lies in any of the spans."""
    return np.any([(start <= instants) & (instants < end) for start, end in spans], axis=0)


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by `video_key`, from lines of a name and a number. A folder stands for its `duration*.csv` files."""
    if not path.is_dir():
        return _read_duration_file(path)
    files = sorted(path.glob("duration*.csv"))
    if not files:
        raise UserError(f"{path} holds no duration*.csv.")
    durations = {}
    for file in files:
        durations.update(read_durations(file))
    return durations


def _read_duration_file(path: Path) -> dict[str, float]:
    durations: dict[str, float] = {}
    for number, line in enumerate(_name_and_seconds_lines(path), 1):
        row = _DURATION.fullmatch(line[:1000].strip(_SEPARATORS))
        if not row:
            is_blank = not line.strip(_SEPARATORS)
            is_heading = not durations and number <= 10
            if is_blank or is_heading:
                continue
            raise UserError(f"{path}, line {number}: expected a video and its seconds, not {line[:80]!r}.")
        name, text = row.groups()
        seconds = float(text.replace(",", "."))
        if not 0 < seconds <= MAX_SECONDS:
            raise UserError(f"{path}, line {number}: {text} is not between 0 and {MAX_SECONDS} seconds.")
        video = video_key(Path(name).stem)
        if video in durations and durations[video] != seconds:
            raise UserError(f"{path}, line {number}: {name} has two different durations.")
        durations[video] = seconds
    if not durations:
        raise UserError(f"{path} must have two columns: a video and its seconds.")
    return durations


def _name_and_seconds_lines(path: Path) -> list[str]:
    """The file's lines. If its header names a video and a seconds column, each row is reduced to those two."""
    lines = read_text(path).splitlines()
    if not lines:
        return []
    header = re.split(r'[,;\t" ]*[,;\t][,;\t" ]*', lines[0].strip('" ').lower())
    video_columns = [name for name in _VIDEO_COLUMNS if name in header]
    seconds_columns = [name for name in _SECONDS_COLUMNS if name in header]
    if not video_columns or not seconds_columns:
        return lines
    video = video_columns[0]
    seconds = seconds_columns[0]
    rows = [f"{row[video]}\t{row[seconds]}" for row in read_table(path, [video, seconds])]
    return [lines[0], *rows]
