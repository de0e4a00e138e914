"""Models that a video can be shown to: a trained run, or a pretrained video-language model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from avdialog.app.conversation import Conversation
from avdialog.config.settings import ExtractorSettings, Settings
from avdialog.data.arrays import as_rows
from avdialog.data.dialog import Dialog
from avdialog.data.features import Features, Problems
from avdialog.data.rows import keep_rows
from avdialog.data.transcripts import with_transcripts
from avdialog.errors import UserError
from avdialog.evaluation.answerer import Question
from avdialog.evaluation.evaluate import load_answerer
from avdialog.evaluation.evidence import timeline
from avdialog.evaluation.exam import durations_table
from avdialog.evaluation.video_language import VideoLanguageModel
from avdialog.extract.extraction import Extraction
from avdialog.extract.finding import SUFFIXES
from avdialog.extract.video import VideoFile
from avdialog.files.dialogs import video_key
from avdialog.files.extracted import TRANSCRIPT, Stream, describe_origin
from avdialog.files.text import as_text
from avdialog.models.devices import best_device
from avdialog.models.run import Run
from avdialog.scoring.spans import read_durations

log = logging.getLogger(__name__)


class Assistant(Protocol):
    def open(self, video: str | Path, *, caption: str = "", summary: str = "") -> Conversation: ...


class RunAssistant:
    def __init__(self, run: Run, settings: Settings, checkpoint: str | None, features: Path | None) -> None:
        self.run, self.settings, self.features = run, settings, features
        dataset, device = settings.dataset, best_device(settings.cpu)
        self.streams = [name for name in settings.streams if dataset.has_stream(name)]
        names = [] if features else self.streams + [TRANSCRIPT] * dataset.transcripts
        self.extraction = Extraction({name: self._extractor(name) for name in names}, device)
        table = durations_table(dataset.source("test") or Path(), dataset)
        self.durations = read_durations(table) if features and table and table.exists() else {}
        self.answerer = load_answerer(run, run.blueprint(settings), checkpoint)
        self.answerer.model.to(device)

    def open(self, video: str | Path, *, caption: str = "", summary: str = "") -> Conversation:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        path = Path(video).expanduser()
        name = path.stem if path.suffix.lower() in SUFFIXES else path.name
        dialog = _described(name, caption, summary, self.settings)
        streams, said = self._read(dialog, self.features) if self.features else self._extract(path)
        if said is not None:
            dialog = replace(dialog, caption=dialog.caption or said)
        elif self.run.saw_captions and not (dialog.caption or dialog.summary):
            log.warning("%s was trained with captions, and answers worse with none.", self.run.folder)
        rows, lengths, recorded, origins = keep_rows(streams, self.settings)
        if self.features:
            self.run.check_origins(origins, self.features)
        for stream, length in zip(self.settings.streams, lengths, strict=True):
            if stream in self.streams and not length:
                log.warning("%s has no rows of %s, so the model goes without.", name, stream)
        kept, duration = list(map(len, rows)), self.durations.get(video_key(name))
        times = timeline(list(self.settings.streams.values()), kept, lengths, duration, recorded)
        return Conversation(self.answerer, Question(dialog, rows, times))

    def _extractor(self, name: str) -> ExtractorSettings:
        """The one that made the training features, whatever the presets say today."""
        origin, named = self.run.origins.get(name), self.settings.extract.get(name)
        if origin is None and name == TRANSCRIPT:
            return named or ExtractorSettings(kind="speech", model="openai/whisper-tiny")
        if origin is None:
            raise UserError(
                f"{self.run.folder} was trained on {describe_origin(None)} as its stream {name}, so it cannot "
                f"read a video file. Give it a folder of such features with --features: DIR/{name}/VIDEO.npy."
            )
        before = self.run.settings.extract.get(name)
        changes = {key: value for key, value in named or () if key in origin and value != getattr(before, key, None)}
        if any(Path(str(value)).name != Path(str(origin[key])).name for key, value in changes.items()):
            raise UserError(
                f"{self.run.folder} was trained on {describe_origin(origin)}. Of extract.{name}, only batch_size "
                "can change, and the folder that holds a model of that name."
            )
        return ExtractorSettings(**origin | changes, **({"batch_size": named.batch_size} if named else {}))

    def _extract(self, path: Path) -> tuple[list[Stream], str | None]:
        file = VideoFile(path)
        made = {name: self.extraction.extract(name, file) for name in self.extraction.settings}
        streams = []
        for name, stream in self.settings.streams.items():
            rows, record = made.get(name, (np.empty(0), None))
            streams.append(Stream(as_rows(rows, f"The extractor of {name}", name, stream), record))
        return streams, made[TRANSCRIPT][1].text if TRANSCRIPT in made else None

    def _read(self, dialog: Dialog, folder: Path) -> tuple[list[Stream], str | None]:
        dataset, problems = self.settings.dataset.model_copy(update={"features": folder}), Problems()
        features = Features(self.settings.streams, dataset, for_test=True)
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1))
        if not dataset.transcripts:
            return streams, None
        (transcribed,), origins = with_transcripts([dialog], folder)
        self.run.check_origins(origins, folder)
        return streams, transcribed.caption


class PretrainedAssistant:
    def __init__(self, name: str, settings: Settings) -> None:
        self.settings = settings
        self.model = VideoLanguageModel(name, settings, best_device(settings.cpu))

    def open(self, video: str | Path, *, caption: str = "", summary: str = "") -> Conversation:
        path = Path(video).expanduser()
        dialog = _described(path.stem, caption, summary, self.settings)
        return Conversation(self.model, self.model.watch(VideoFile(path), dialog))


def _described(video: str, caption: str, summary: str, settings: Settings) -> Dialog:
    given = {"caption": caption, "summary": summary}
    for unread in (name for name, text in given.items() if text and name not in settings.input.read_of(*given)):
        log.warning("With input.caption = %s, the %s is not read.", settings.input.caption, unread)
    return Dialog(video, (), as_text(caption, "The caption").strip(), as_text(summary, "The summary").strip())
