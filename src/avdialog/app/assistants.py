"""Models that a video can be shown to: a trained run, or a pretrained video-language model."""

import logging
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
from avdialog.evaluation.video_language import VideoLanguageModel
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import SUFFIXES, VideoFile
from avdialog.files.extracted import TRANSCRIPT, Stream, describe_origin
from avdialog.files.text import as_text
from avdialog.models.devices import best_device
from avdialog.models.run import Run

log = logging.getLogger(__name__)


class Assistant(Protocol):
    def open(self, video: str | Path, *, caption: str = "") -> Conversation: ...


class RunAssistant:
    def __init__(
        self, run: Run, settings: Settings, checkpoint: str | None, features: Path | None, transcribe: bool
    ) -> None:
        self.run, self.settings, self.features = run, settings, features
        self.transcribes = transcribe or settings.dataset.transcripts
        if transcribe and settings.input.caption == "none":
            raise UserError(f"{run.folder} reads no caption, so a transcript cannot stand in for one.")
        device = best_device(settings.cpu)
        self.extraction = Extraction({} if features else self._extractors(), device)
        self.answerer = load_answerer(run, run.blueprint(settings), checkpoint)
        self.answerer.model.to(device)

    def open(self, video: str | Path, *, caption: str = "") -> Conversation:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        path = Path(video).expanduser()
        name = path.stem if path.suffix.lower() in SUFFIXES else path.name
        dialog, streams = self._read(name, self.features) if self.features else self._extract(name, path)
        if caption := as_text(caption, "The caption").strip():
            dialog = _captioned(name, caption, self.settings)
        elif not self.transcribes and self.settings.input.caption != "none" and self.run.saw_captions:
            log.warning("%s was trained with captions, and answers worse with none.", self.run.folder)
        rows, lengths, recorded, origins = keep_rows(streams, self.settings)
        self.run.check_origins(origins, self.features or path)
        times = timeline(list(self.settings.streams.values()), list(map(len, rows)), lengths, None, recorded)
        return Conversation(self.answerer, Question(dialog, rows, times))

    def _extractors(self) -> dict[str, ExtractorSettings]:
        """Those that made the training features, whatever the presets say today."""
        origins, named = self.run.origins, self.settings.extract
        extractors = {}
        for name in self._used_streams() + [TRANSCRIPT] * self.transcribes:
            if origin := origins.get(name):
                batching = {"batch_size": named[name].batch_size} if name in named else {}
                extractors[name] = ExtractorSettings(**origin, **batching)
            elif name == TRANSCRIPT:
                extractors[name] = named.get(name, ExtractorSettings(kind="speech", model="openai/whisper-tiny"))
            else:
                raise UserError(
                    f"{self.run.folder} was trained on {describe_origin(None)} as its stream {name}, so it cannot "
                    f"read a video file. Give it a folder of such features with --features: DIR/{name}/VIDEO.npy."
                )
        return extractors

    def _used_streams(self) -> list[str]:
        chosen = self.settings.dataset.streams
        return [name for name in self.settings.streams if chosen is None or name in chosen]

    def _extract(self, name: str, path: Path) -> tuple[Dialog, list[Stream]]:
        file = VideoFile(path)
        made = {stream: self.extraction.extract(stream, file) for stream in self.extraction.settings}
        streams = []
        for stream, settings in self.settings.streams.items():
            rows, record = made.get(stream, (np.empty(0), None))
            streams.append(Stream(as_rows(rows, f"The extractor of {stream}", stream, settings), record))
            if stream in made and not len(rows):
                log.info("%s gives no rows of %s, so the model goes without.", path.name, stream)
        said = made[TRANSCRIPT][1].text if self.transcribes else None
        return _captioned(name, said or "", self.settings), streams

    def _read(self, name: str, folder: Path) -> tuple[Dialog, list[Stream]]:
        dialog, problems = Dialog(name, ()), Problems()
        dataset = self.settings.dataset.model_copy(update={"features": folder})
        features = Features(self.settings.streams, dataset, for_test=True)
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1))
        if self.transcribes:
            dialog = _captioned(name, with_transcripts([dialog], folder)[0][0].caption, self.settings)
        return dialog, streams


class PretrainedAssistant:
    def __init__(self, name: str, settings: Settings) -> None:
        self.settings = settings
        self.model = VideoLanguageModel(name, settings, best_device(settings.cpu))

    def open(self, video: str | Path, *, caption: str = "") -> Conversation:
        path = Path(video).expanduser()
        dialog = _captioned(path.stem, as_text(caption, "The caption").strip(), self.settings)
        return Conversation(self.model, self.model.watch(VideoFile(path), dialog))


def _captioned(video: str, text: str, settings: Settings) -> Dialog:
    """With `text` in whichever of caption and summary the model reads."""
    return Dialog(video, (), summary=text) if settings.input.caption == "sum" else Dialog(video, (), caption=text)
