"""Reading videos as a trained run does: as streams of features, from a store, from a folder, or extracted at once."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from avdialog.config.settings import ExtractorSettings, Hearing, Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import TRANSCRIPT, describe_origin
from avdialog.data.features import Features, Problems, VideoRows, keep_rows, read_transcripts
from avdialog.data.store import Source, StreamMedia, make_timeline
from avdialog.data.stretches import WholeVideo, clip_of, read_stretches, rows_and_transcript, whole_video
from avdialog.dialog.question import Question, make_question
from avdialog.dialog.time import Stretch, stretch_of
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction, extractor_of
from avdialog.extract.playback import Playback
from avdialog.extract.stretches import StretchExtractor, as_stream, open_store
from avdialog.files.videos import is_on_disk, video_key
from avdialog.inference.loaders import (
    MediaLoader,
    Opened,
    QuestionSet,
    check_is_heard,
    split_data_id,
    what_is_not_heard,
    what_is_not_seen,
)
from avdialog.models.build import ModelSpec
from avdialog.runs.leaks import check_held_out, identify
from avdialog.runs.run import Run, check_origins
from avdialog.runtime.devices import best_device
from avdialog.scoring.spans import read_durations
from avdialog.tasks import get_task
from avdialog.tasks.task import Task

log = logging.getLogger(__name__)

SPANS_IN_REPORT = 100  # each takes a pass of its own, so spans for all answers would double an evaluation's time

KEPT_CLIPS = 4  # of a conversation, whose next question is often asked at the same time
LONG_SECONDS = 60
SOUND_KINDS = ("sound", "audio_tower")  # the extractors whose rows are of the sound


class StreamLoader(MediaLoader):
    """A run's loader. In a conversation it extracts the streams as for training, or reads the folder `features`."""

    def __init__(self, run: Run, settings: Settings, features: Path | None = None) -> None:
        self.run = run
        self.settings = settings
        self.features = features

    @cached_property
    def spec(self) -> ModelSpec:
        return self.run.model_spec(self.settings)

    @cached_property
    def extraction(self) -> Extraction:
        extractors = {} if self.features else extractors_of(self.run, self.settings)
        extraction = Extraction(extractors, best_device(self.settings.cpu))
        check_extractors(self.run, extraction)
        return extraction

    @cached_property
    def sound_streams(self) -> list[str]:
        """The streams that hold the sound, or that may, as features from elsewhere do not say what they are."""
        origins = {name: self.run.origins.get(name) for name in self.settings.streams}
        return [name for name, origin in origins.items() if origin is None or origin.kind in SOUND_KINDS]

    @property
    def hearing(self) -> Hearing:
        if any(map(self.settings.dataset.has_stream, self.sound_streams)):
            return "audio"
        return "transcript" if self.settings.dataset.transcripts else "none"

    def load(self) -> None:
        _ = self.extraction

    def split(self, task: Task) -> QuestionSet:
        source = Source(self.settings, task)
        source.check_extracted()
        dataset = DialogDataset(open_store(source), self.spec.layout, source.task)
        check_origins(self.run, dataset.store.origins | source.transcribed_by, self.settings.dataset.features)
        if source.split == "val" and source.dataset.holdout:
            check_held_out(self.run, dataset.videos, source.dataset)
        asked = questions_of(dataset, self.settings)
        asked.files.update(source.features.recorded_files(dataset.videos))
        durations = {}  # those that a model is told, and that the features do not record
        for question in asked.questions:
            timeline = question.media.timeline()
            clip = clip_of(question.dialog)
            if timeline and clip not in dataset.store.timelines:
                durations[clip] = timeline.duration
        content = split_data_id(source.task, asked.dialogs, [dataset.store.manifest.features, durations])
        return asked._replace(fingerprint=content, videos=identify(dataset.videos, source.features))

    def open(self, video: Path, dialog: Dialog) -> Opened:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        if self.features:
            whole = self._read(video, dialog, self.features)
            file = _if_readable(video if is_on_disk(video) else whole.file)
            whole = whole._replace(file=file.path) if file else whole
            read = partial(self._from_features, whole)
        else:
            file = VideoFile(video, or_sound=True)
            read = partial(self._from_file, Playback(file))

        @lru_cache(KEPT_CLIPS)
        def rows_at(time: float | None, start: float | None, end: float | None) -> VideoRows:
            return read(dialog.with_last(Turn("", time=time, start=start, end=end)))

        def question(asked: Dialog) -> Question:
            turn = asked.last
            kept = rows_at(turn.time, turn.start, turn.end)
            asked = replace(asked, caption=asked.caption or kept.transcript or "")
            return make_question(asked, self._media(kept, dialog.video), wants_span=True)

        warnings = []
        if self.run.saw_captions and not (dialog.caption or dialog.summary or self.settings.dataset.transcripts):
            warnings.append(f"{self.run.name} was trained with captions, and answers worse with none.")
        lengths = [1] * len(self.settings.streams)  # as far as is known, it has every stream
        if not self._waits_for_a_time(file):
            lengths = rows_at(None, None, None).original_lengths
        return Opened(question, warnings + self._gaps(dialog.video, file, lengths))

    def _waits_for_a_time(self, file: VideoFile | None) -> bool:
        """Whether to extract nothing before a question, as only a stretch of the video is likely to be needed."""
        if self.features or not (file and file.has_pictures):
            return False
        return file.seconds > (self.settings.input.window or LONG_SECONDS)

    def _media(self, kept: VideoRows, video: str) -> StreamMedia:
        timeline = make_timeline(
            list(self.settings.streams.values()),
            [len(rows) for rows in kept.rows],
            kept.original_lengths,
            kept.stretch.seconds if kept.stretch else self._listed_duration(video),
            kept.timeline,
        )
        stretch = kept.stretch or Stretch(0, kept.timeline.duration if kept.timeline else 0)
        return StreamMedia(dict(zip(self.settings.streams, kept.rows, strict=True)), stretch, timeline)

    def _gaps(self, video: str, file: VideoFile | None, lengths: list[int]) -> list[str]:
        """What the model lacks of a video whose streams have so many rows. Each lack is said once."""
        pairs = zip(self.settings.streams, lengths, strict=True)
        empty = [name for name, length in pairs if self.settings.dataset.has_stream(name) and not length]
        empty_sound = [name for name in empty if name in self.sound_streams]
        warnings = what_is_not_seen(file, video) if file else []
        for name in empty_sound if warnings else empty:
            warnings.append(f"{video} has no rows of {name}, so any answer about that is a guess.")
        if file and not empty_sound:  # a muted track has rows
            warnings += what_is_not_heard(file, video, self.hearing)
        return warnings

    def _listed_duration(self, video: str) -> float | None:
        """A video's seconds from the benchmark's table, for features that do not record them."""
        if not self.features:
            return None
        table = get_task(self.settings.dataset, "test").durations_table()
        if not (table and table.exists()):
            return None
        return read_durations(table).get(video_key(video))

    def _from_file(self, playback: Playback, dialog: Dialog) -> VideoRows:
        """The rows and the transcript for a dialog's last turn, extracted now."""
        file = playback.file
        names = list(self.extraction.settings)
        if not file.has_pictures:
            names = [name for name in names if name in (*self.sound_streams, TRANSCRIPT)]
        stretch = None
        if dialog.last.is_timed:
            stretch = stretch_of(dialog, round(file.seconds, 3), self.settings.input.window)
            (made,) = self.extraction.extract_stretches(names, playback, [stretch], self.settings.input.rows)
        else:
            made = self.extraction.extract_streams(names, file)

        streams = {}
        for name in [*self.settings.streams, TRANSCRIPT]:
            rows, record = made.get(name, (np.empty(0), None))
            streams[name] = as_stream(name, rows, record, self.settings)
        kept = rows_and_transcript(streams, stretch, self.settings)
        if not (file.has_pictures or stretch):
            check_is_heard(file, self.hearing, kept.transcript)
        return kept

    def _from_features(self, whole: WholeVideo, dialog: Dialog) -> VideoRows:
        """The same, from a folder of features."""
        if not dialog.last.is_timed:
            return rows_and_transcript(whole.streams, None, self.settings)
        ((_, kept),) = read_stretches(whole, {clip_of(dialog): dialog}, self.settings, self._stretches.extract)
        return kept

    @cached_property
    def _stretches(self) -> StretchExtractor:
        return StretchExtractor(self.settings)

    def _read(self, video: Path, dialog: Dialog, folder: Path) -> WholeVideo:
        dataset = self.settings.dataset.model_copy(update={"features": folder})
        features = Features(self.settings.streams, dataset, for_test=True, video_files={dialog.video: str(video)})
        problems = Problems()
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1, self.settings.extract))
        features.check_extracted([dialog.video], self.settings.extract)
        transcripts, transcribed_by = read_transcripts([dialog.video], features) if dataset.transcripts else ({}, {})
        check_origins(self.run, transcribed_by | keep_rows(streams, self.settings).origins, folder)
        return whole_video(dialog.video, streams, features, transcripts, self._listed_duration(dialog.video))


def _if_readable(path: Path | None) -> VideoFile | None:
    """The file, where it is only wanted for warnings."""
    with suppress(UserError):
        return VideoFile(path, or_sound=True) if path else None
    return None


def questions_of(dataset: DialogDataset, settings: Settings) -> QuestionSet:
    """A dataset's questions with their streams, and with their timelines if time spans are wanted or were learned."""
    wants_spans = dataset.task.wants_spans and any(stream.timed for stream in settings.streams.values())
    wants_spans = wants_spans or settings.train.spans
    unknown = [clip for clip in dataset.clips if dataset.timeline(clip) is None] if wants_spans else []
    if unknown:  # spans for the others alone would give too low an IoU
        message = "%d videos have no known duration (%s), so no answer has a time span. Use --durations."
        log.warning(message, len(unknown), some_of(unknown))

    question = partial(dataset.question_of, wants_span=wants_spans and not unknown)
    dialogs = dataset.dialogs()
    return QuestionSet(list(map(question, dialogs)), dialogs, {}, dataset, question=question)


def timed_questions(asked: QuestionSet) -> dict[int, Question]:
    """By index, the first questions whose video can be played from a time span, made to ask for one."""
    dataset = asked.dataset
    assert dataset is not None
    timed = {}
    for index, question in enumerate(asked.questions):
        clip = clip_of(question.dialog)
        if question.wants_span or not (question.dialog.video in asked.files or dataset.store.timelines.get(clip)):
            continue
        timed[index] = dataset.asking_for_span(question)
        if len(timed) == SPANS_IN_REPORT:
            break
    return timed


def extractors_of(run: Run, settings: Settings) -> dict[str, ExtractorSettings]:
    """The extractors that made a run's training features, whatever the presets say today."""
    names = [name for name in settings.streams if settings.dataset.has_stream(name)]
    if settings.dataset.transcripts:
        names.append(TRANSCRIPT)
    return {name: _extractor(run, settings, name) for name in names}


def check_extractors(run: Run, extraction: Extraction) -> None:
    """Refuse models whose files are not those that made the run's training features."""
    extraction.check_weights(run.origins, run.folder)


def _extractor(run: Run, settings: Settings, name: str) -> ExtractorSettings:
    origin = run.origins.get(name)
    named = settings.extractors.get(name)
    if origin is None and name == TRANSCRIPT:
        return named or ExtractorSettings(kind="speech", model="openai/whisper-tiny")
    if origin is None:
        raise UserError(
            f"{run.folder} was trained on {describe_origin(None)} as its stream {name}, so it cannot "
            f"read a video file. Give it a folder of such features with --features: DIR/{name}/VIDEO.npy."
        )
    if named is None:
        return extractor_of(origin, None)

    made_with = origin.as_json()
    trained_with = run.settings.extractors.get(name)
    overridden = {key: value for key, value in named if key in made_with and value != getattr(trained_with, key, None)}
    for key, value in overridden.items():
        if Path(str(value)).name != Path(str(made_with[key])).name:
            raise UserError(
                f"{run.folder} was trained on {describe_origin(origin)}. Of extract.{name}, only batch_size and "
                "precision can change, and the folder that holds a model of that name."
            )
    return extractor_of(origin.at(overridden.get("model", origin.model)), named)
