"""Reading videos as a trained run does: as streams of features, from a store, from a folder, or extracted at once."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from avdialog.config.settings import ExtractorSettings, Hearing, Settings
from avdialog.data.arrays import as_rows
from avdialog.data.dataset import DialogDataset, open_split
from avdialog.data.extracted import TRANSCRIPT, Stream, describe_origin, is_same_origin
from avdialog.data.features import Features, Problems, keep_rows, with_transcripts
from avdialog.data.store import Source, StreamMedia, make_timeline
from avdialog.dialog.question import Question, make_question
from avdialog.dialog.time import Stretch
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction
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
        dataset = open_split(source, self.spec.layout)
        check_origins(self.run, dataset.store.origins | source.transcribed_by, self.settings.dataset.features)
        if source.split == "val" and source.dataset.holdout:
            check_held_out(self.run, dataset.videos, source.dataset)
        asked = questions_of(dataset, self.settings)
        asked.files.update(source.features.recorded_files(dataset.videos))
        durations = {}  # those that a model is told, and that the features do not record
        for question in asked.questions:
            timeline = question.media.timeline()
            if timeline and question.dialog.video not in dataset.store.timelines:
                durations[question.dialog.video] = timeline.duration
        content = split_data_id(source.task, asked.dialogs, [dataset.store.manifest.features, durations])
        return asked._replace(fingerprint=content, videos=identify(dataset.videos, source.features))

    def open(self, video: Path, dialog: Dialog) -> Opened:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        if self.features:
            dataset = self.settings.dataset.model_copy(update={"features": self.features})
            features = Features(self.settings.streams, dataset, for_test=True, video_files={dialog.video: str(video)})
            streams, transcript = self._read(features, dialog)
            recorded = features.recorded_files([dialog.video]).get(dialog.video)
            file = _if_readable(video if is_on_disk(video) else recorded)
        else:
            file = VideoFile(video, or_sound=True)
            streams, transcript = self._extract(file)
        kept = keep_rows(streams, self.settings)
        if self.features:
            check_origins(self.run, kept.origins, self.features)

        warnings = []
        if transcript is not None:
            dialog = replace(dialog, caption=dialog.caption or transcript)
        elif self.run.saw_captions and not (dialog.caption or dialog.summary):
            warnings.append(f"{self.run.name} was trained with captions, and answers worse with none.")
        warnings += self._gaps(dialog.video, file, kept.original_lengths)

        timeline = make_timeline(
            list(self.settings.streams.values()),
            [len(rows) for rows in kept.rows],
            kept.original_lengths,
            self._listed_duration(dialog.video),
            kept.timeline,
        )
        rows = dict(zip(self.settings.streams, kept.rows, strict=True))
        seconds = kept.timeline.duration if kept.timeline else 0
        media = StreamMedia(rows, Stretch(0, seconds), timeline)
        caption = dialog.caption
        return Opened(lambda asked: make_question(replace(asked, caption=caption), media, wants_span=True), warnings)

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

    def _extract(self, file: VideoFile) -> tuple[list[Stream], str | None]:
        """Each stream of a video file, and its transcript if the run reads one."""
        names = list(self.extraction.settings)
        if not file.has_pictures:
            names = [name for name in names if name in (*self.sound_streams, TRANSCRIPT)]
        made = self.extraction.extract_streams(names, file)
        streams = []
        for name, stream in self.settings.streams.items():
            rows, record = made.get(name, (np.empty(0), None))
            streams.append(Stream(as_rows(rows, f"The extractor of {name}", name, stream), record))
        _, speech = made.get(TRANSCRIPT, (None, None))
        transcript = speech.text if speech else None
        if not file.has_pictures:
            check_is_heard(file, self.hearing, transcript)
        return streams, transcript

    def _read(self, features: Features, dialog: Dialog) -> tuple[list[Stream], str | None]:
        """The same, from a folder of features."""
        problems = Problems()
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1, self.settings.extract))
        features.check_extracted(list(features.video_files), self.settings.extract)
        if not self.settings.dataset.transcripts:
            return streams, None
        (transcribed,), origins = with_transcripts([dialog], features)
        check_origins(self.run, origins, features.root)
        return streams, transcribed.caption


def _if_readable(path: Path | None) -> VideoFile | None:
    """The file, where it is only wanted for warnings."""
    with suppress(UserError):
        return VideoFile(path, or_sound=True) if path else None
    return None


def questions_of(dataset: DialogDataset, settings: Settings) -> QuestionSet:
    """A dataset's questions with their streams, and with their timelines if time spans are wanted or were learned."""
    wants_spans = dataset.task.wants_spans and any(stream.timed for stream in settings.streams.values())
    wants_spans = wants_spans or settings.train.spans
    timelines = {video: dataset.timeline(video) for video in dataset.videos} if wants_spans else {}
    unknown = [video for video, timeline in timelines.items() if timeline is None]
    if unknown:  # spans for the others alone would give too low an IoU
        message = "%d videos have no known duration (%s), so no answer has a time span. Use --durations."
        log.warning(message, len(unknown), some_of(unknown))
        timelines = {}

    dialogs = dataset.dialogs()
    questions = []
    for dialog in dialogs:
        media = dataset.store.media(dialog.video, timelines.get(dialog.video))
        questions.append(dataset.task.question(dialog, media, settings.decode.choices, wants_spans))
    return QuestionSet(questions, dialogs, {}, dataset)


def timed_questions(asked: QuestionSet) -> dict[int, Question]:
    """By index, the questions whose video can be played from a time span, made to ask for one."""
    dataset = asked.dataset
    assert dataset is not None
    timed = {}
    for index, question in enumerate(asked.questions):
        video = question.dialog.video
        if question.wants_span or not (video in asked.files or dataset.store.timelines.get(video)):
            continue
        media = dataset.store.media(video, dataset.timeline(video))
        timed[index] = replace(question, media=media, wants_span=True)
    return timed


def extractors_of(run: Run, settings: Settings) -> dict[str, ExtractorSettings]:
    """The extractors that made a run's training features, whatever the presets say today."""
    names = [name for name in settings.streams if settings.dataset.has_stream(name)]
    if settings.dataset.transcripts:
        names.append(TRANSCRIPT)
    return {name: _extractor(run, settings, name) for name in names}


def check_extractors(run: Run, extraction: Extraction) -> None:
    """Refuse models whose files are not those that made the run's training features."""
    for name in extraction.settings:
        trained_on = run.origins.get(name)
        if trained_on and trained_on.weights and not is_same_origin(trained_on, extraction.origin(name)):
            raise UserError(
                f"{run.folder} was trained on {describe_origin(trained_on)}, but that model has other weights or "
                f"another configuration now. extract.{name}.model can name a folder that has the earlier ones."
            )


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
    made_with = {key: value for key, value in origin.as_json().items() if key != "weights"}
    if named is None:
        return ExtractorSettings(**made_with)

    trained_with = run.settings.extractors.get(name)
    overridden = {key: value for key, value in named if key in made_with and value != getattr(trained_with, key, None)}
    for key, value in overridden.items():
        if Path(str(value)).name != Path(str(made_with[key])).name:
            raise UserError(
                f"{run.folder} was trained on {describe_origin(origin)}. Of extract.{name}, only batch_size and "
                "precision can change, and the folder that holds a model of that name."
            )
    return ExtractorSettings(
        **made_with | overridden, **named.model_dump(include={"batch_size", "precision", "speech_detector"})
    )
