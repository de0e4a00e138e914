"""Reading videos as a trained run does: as streams of features, from a store, from a folder, or extracted at once."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from avdialog.config.settings import ExtractorSettings, Settings
from avdialog.data.arrays import as_rows
from avdialog.data.dataset import DialogDataset, open_split
from avdialog.data.features import Features, Problems, keep_rows, with_transcripts
from avdialog.data.preprocess import Source
from avdialog.data.stream_media import StreamMedia, make_timeline
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import TRANSCRIPT, Stream, describe_origin
from avdialog.files.formats import fingerprint
from avdialog.files.videos import video_key
from avdialog.inference.readers.base import Opened, QuestionSet, Reader
from avdialog.models.build import ModelSpec
from avdialog.runs.checks import check_origins
from avdialog.runs.leaks import check_held_out, identify
from avdialog.runs.loading import model_spec
from avdialog.runs.run import Run
from avdialog.runtime.devices import best_device
from avdialog.scoring.spans import read_durations
from avdialog.tasks import get_task

log = logging.getLogger(__name__)


class StreamReader(Reader):
    """A run's reader. In a conversation it extracts the streams as for training, or reads the folder `features`."""

    def __init__(self, run: Run, settings: Settings, features: Path | None = None) -> None:
        self.run = run
        self.settings = settings
        self.features = features

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.run, self.settings)

    @cached_property
    def extraction(self) -> Extraction:
        extractors = {} if self.features else extractors_of(self.run, self.settings)
        return Extraction(extractors, best_device(self.settings.cpu))

    def load(self) -> None:
        _ = self.extraction

    def split(self, source: Source) -> QuestionSet:
        source.check_extracted()
        dataset = open_split(source, self.spec.layout)
        check_origins(self.run, dataset.store.origins | source.transcribed_by, self.settings.dataset.features)
        if source.split == "val" and source.dataset.holdout:
            check_held_out(self.run, dataset.videos, source.dataset)
        asked = questions_of(dataset, self.settings)
        asked.files.update(source.features.video_files_on_disk(dataset.videos))
        options = [question.options for question in asked.questions]
        content = fingerprint([dataset.store.manifest["checksums"], options])
        return asked._replace(fingerprint=content, videos=identify(dataset.videos, source.features))

    def open(self, video: Path, dialog: Dialog) -> Opened:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        if self.features:
            streams, transcript = self._read(video, dialog, self.features)
        else:
            streams, transcript = self._extract(video)
        kept = keep_rows(streams, self.settings)
        if self.features:
            check_origins(self.run, kept.origins, self.features)

        warnings = []
        if transcript is not None:
            dialog = replace(dialog, caption=dialog.caption or transcript)
        elif self.run.saw_captions and not (dialog.caption or dialog.summary):
            warnings.append(f"{self.run.name} was trained with captions, and answers worse with none.")
        for name, length in zip(self.settings.streams, kept.original_lengths, strict=True):
            if self.settings.dataset.has_stream(name) and not length:
                warnings.append(f"{dialog.video} has no rows of {name}, so any answer about that is a guess.")

        timeline = make_timeline(
            list(self.settings.streams.values()),
            [len(rows) for rows in kept.rows],
            kept.original_lengths,
            self._listed_duration(dialog.video),
            kept.timeline,
        )
        rows = dict(zip(self.settings.streams, kept.rows, strict=True))
        seconds = kept.timeline.duration if kept.timeline else 0
        return Opened(dialog, StreamMedia(rows, seconds, timeline), warnings)

    def _listed_duration(self, video: str) -> float | None:
        """A video's seconds from the benchmark's table, for features that do not record them."""
        if not self.features:
            return None
        table = get_task(self.settings.dataset, "test").durations_table()
        if not (table and table.exists()):
            return None
        return read_durations(table).get(video_key(video))

    def _extract(self, path: Path) -> tuple[list[Stream], str | None]:
        """Each stream of a video file, and its transcript if the run reads one."""
        made = self.extraction.extract_streams(list(self.extraction.settings), VideoFile(path))
        streams = []
        for name, stream in self.settings.streams.items():
            rows, record = made.get(name, (np.empty(0), None))
            streams.append(Stream(as_rows(rows, f"The extractor of {name}", name, stream), record))
        if TRANSCRIPT not in made:
            return streams, None
        _, record = made[TRANSCRIPT]
        return streams, record.text

    def _read(self, video: Path, dialog: Dialog, folder: Path) -> tuple[list[Stream], str | None]:
        """The same, from a folder of features."""
        dataset = self.settings.dataset.model_copy(update={"features": folder})
        video_files = {dialog.video: str(video)}
        features = Features(self.settings.streams, dataset, for_test=True, video_files=video_files)
        problems = Problems()
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1, self.settings.extract))
        features.check_extracted([dialog.video], self.settings.extract)
        if not dataset.transcripts:
            return streams, None
        (transcribed,), origins = with_transcripts([dialog], folder, video_files)
        check_origins(self.run, origins, folder)
        return streams, transcribed.caption


def questions_of(dataset: DialogDataset, settings: Settings) -> QuestionSet:
    """A dataset's questions with their streams, and with their timelines if time spans are wanted or were learned."""
    wants_spans = dataset.task.wants_spans and any(stream.timed for stream in settings.streams.values())
    wants_spans = wants_spans or settings.train.spans
    timelines = {video: dataset.timeline(video) for video in dataset.videos} if wants_spans else {}
    unknown = [video for video, timeline in timelines.items() if timeline is None]
    if unknown:
        message = "%d videos have no known duration, so no time span (%s). Use --durations."
        log.warning(message, len(unknown), some_of(unknown))

    dialogs = dataset.dialogs()
    questions = []
    for dialog in dialogs:
        media = dataset.store.media(dialog.video, timelines.get(dialog.video))
        questions.append(dataset.task.question(dialog, media, settings.decode.choices, wants_spans))
    return QuestionSet(questions, dialogs, {}, dataset)


def extractors_of(run: Run, settings: Settings) -> dict[str, ExtractorSettings]:
    """The extractors that made a run's training features, whatever the presets say today."""
    names = [name for name in settings.streams if settings.dataset.has_stream(name)]
    if settings.dataset.transcripts:
        names.append(TRANSCRIPT)
    return {name: _extractor(run, settings, name) for name in names}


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
        return ExtractorSettings(**origin)

    trained_with = run.settings.extractors.get(name)
    overridden = {key: value for key, value in named if key in origin and value != getattr(trained_with, key, None)}
    for key, value in overridden.items():
        if Path(str(value)).name != Path(str(origin[key])).name:
            raise UserError(
                f"{run.folder} was trained on {describe_origin(origin)}. Of extract.{name}, only batch_size and "
                "precision can change, and the folder that holds a model of that name."
            )
    return ExtractorSettings(
        **origin | overridden, **named.model_dump(include={"batch_size", "precision", "speech_detector"})
    )
