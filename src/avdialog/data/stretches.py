"""The features that a question with a time is given: those of its stretch of the video, and of nothing later.

A whole video's rows know what follows them: Whisper reads 30 seconds both ways, and a tower's frames are spread over
all of it. So a stretch's features are extracted anew, from that stretch alone. Only features from another program,
which we cannot run, are cut by their rows' times.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avdialog.config.settings import Settings, StreamSettings
from avdialog.data.extracted import TRANSCRIPT, FeaturesRecord, Origins, Stream, recorded_video
from avdialog.data.features import Features, Transcripts, VideoRows, keep_rows
from avdialog.dialog.question import Media
from avdialog.dialog.time import Stretch, sparse_frames, stretch_of
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.formats import fingerprint
from avdialog.files.videos import is_on_disk

PICTURE_KINDS = ("frames", "differences", "clips")  # the extractors that make a row for each moment that they see
MORE_FRAMES = "Set input.window, or train with more input.rows, or more frames for a tower."


def clip_of(dialog: Dialog) -> str:
    """A name for what the dialog's last turn is given. With no time, it is the video's."""
    turn = dialog.last
    if not turn.is_timed:
        return dialog.video
    return f"{dialog.video} at {turn.time}, from {turn.start} to {turn.end}"


def clips_by_video(dialogs: Iterable[Dialog]) -> dict[str, dict[str, Dialog]]:
    """Each video's clips, with a dialog that ends in each. History counts too, as a model may have to answer it."""
    clips: dict[str, dict[str, Dialog]] = {}
    for dialog in dialogs:
        its_clips = clips.setdefault(dialog.video, {})
        if not any(turn.is_timed for turn in dialog.turns):
            its_clips.setdefault(dialog.video, dialog)
            continue
        for asked in map(dialog.until, range(len(dialog.turns))):
            its_clips.setdefault(clip_of(asked), asked)
    return clips


class WholeVideo(NamedTuple):
    """All of one video's features."""

    name: str
    streams: dict[str, Stream]  # with its transcript, for a model that reads that
    file: Path | None  # where `extract` found the video
    listed_seconds: float | None  # from the benchmark's table of durations

    @property
    def records(self) -> dict[str, FeaturesRecord]:
        """Those of the streams that `extract` made."""
        return {name: stream.record for name, stream in self.streams.items() if stream.record}


def whole_video(
    name: str, streams: list[Stream], features: Features, transcripts: Transcripts, seconds: float | None
) -> WholeVideo:
    """A video's `streams`, as they were read from a folder of features, with what else is known of it."""
    by_name = dict(zip(features.streams, streams, strict=True))
    files = [recorded_video(path, record) for path, record in features.records(name)]
    if name in transcripts:
        path, record = transcripts[name]
        by_name[TRANSCRIPT] = Stream(np.empty(0), record)
        files.append(recorded_video(path, record))
    known = [file for file in files if file]
    return WholeVideo(name, by_name, next(filter(is_on_disk, known), known[0] if known else None), seconds)


# Gives each stretch's features, of the streams that `extract` made.
ExtractStretches = Callable[[WholeVideo, Sequence[Stretch]], Iterable[Mapping[str, Stream]]]


def read_stretches(
    video: WholeVideo, clips: Mapping[str, Dialog], settings: Settings, extract: ExtractStretches | None
) -> Iterator[tuple[str, VideoRows]]:
    """The rows for each of these clips, whose dialogs end in turns that have times."""
    seconds = _length(video, settings)
    clips_of: dict[Stretch, list[str]] = {}
    for clip, dialog in clips.items():
        clips_of.setdefault(stretch_of(dialog, seconds, settings.input.window), []).append(clip)
    stretches = sorted(clips_of, key=lambda stretch: (stretch.end, stretch.start))

    all_made: Iterable[Mapping[str, Stream]] = [{}] * len(stretches)
    if video.records:
        assert extract, "a whole video's rows would tell of what follows a question"
        all_made = extract(video, stretches)
    for stretch, made in zip(stretches, all_made, strict=True):
        streams = dict(made)
        for name in settings.streams.keys() - made.keys():
            streams[name] = _cut(video.streams[name].rows, name, settings.streams[name], stretch, seconds)
        kept = rows_and_transcript(streams, stretch, settings)
        for clip in clips_of[stretch]:
            yield clip, kept


def rows_and_transcript(streams: Mapping[str, Stream], stretch: Stretch | None, settings: Settings) -> VideoRows:
    """What a model reads of a stretch's streams, or with None of a whole video's."""
    kept = keep_rows([streams[name] for name in settings.streams], settings, stretch)
    speech = streams[TRANSCRIPT].record if TRANSCRIPT in streams else None
    transcript = (speech.text or "") if speech else None
    return kept._replace(transcript=transcript, id=fingerprint([kept.id, stretch, transcript]))


def _length(video: WholeVideo, settings: Settings) -> float:
    """The video's seconds. They do not matter to a model that reads none of it."""
    for record in video.records.values():
        return record.seconds
    lengths = [len(video.streams[name].rows) for name in settings.streams]
    seconds = video.listed_seconds or duration_from_row_rate(list(settings.streams.values()), lengths)
    if any(lengths) and not seconds:
        raise UserError(
            f"Questions about {video.name} have times, but its features do not say when their rows are. Give a stream "
            "its streams.NAME.row_seconds, or name a table of each video's seconds with dataset.durations."
        )
    return seconds or math.inf


def duration_from_row_rate(streams: Sequence[StreamSettings], lengths: Sequence[int]) -> float | None:
    for stream, length in zip(streams, lengths, strict=True):
        if length and stream.row_seconds:
            return length * stream.row_seconds
    return None


def _cut(rows: np.ndarray, name: str, stream: StreamSettings, stretch: Stretch, seconds: float) -> Stream:
    """Of another program's rows, those whose middles are in the stretch and that have ended by its end."""
    if not len(rows):
        return Stream(rows)
    if not stream.timed:
        raise UserError(
            f"The rows of {name} have no order in time, so they would tell of what follows a question's time. "
            "Go without that stream: name the others in dataset.streams."
        )
    step = stream.row_seconds or seconds / len(rows)
    first = math.ceil(round(stretch.start / step - 0.5, 6))
    after = math.floor(round(stretch.end / step, 6))
    return Stream(rows[first:after])


def too_few_frames(media: Media, settings: Settings, origins: Origins) -> str:
    """Words for a stretch of which a run sees so few moments that it misses most, and else none."""
    counts = [0]
    for name, rows in zip(settings.streams, media.streams(), strict=True):
        origin = origins.get(name)
        if origin and origin.kind in PICTURE_KINDS:
            counts.append(len(rows))
        elif name == settings.video_stream and len(rows):
            tower = settings.extract[name]
            counts.append(len(media.stretch().frame_times(tower.frames, tower.fps)))
    return sparse_frames(media.stretch(), max(counts))
