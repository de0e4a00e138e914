"""Running extractors on videos, in batches that span them."""

import itertools
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avdialog.config.settings import ExtractorSettings
from avdialog.errors import UserError
from avdialog.extract.encoders import Extractor
from avdialog.extract.pictures import Clips, Differences, Frames, Objects
from avdialog.extract.reading import Input, inputs_of, running_ahead
from avdialog.extract.sound import Sound, Speech
from avdialog.extract.towers import AudioTower, Tower
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import FeaturesRecord, Origin
from avdialog.files.videos import video_id
from avdialog.runtime.execution import computing

MOST_UNFINISHED = 64  # videos that wait for a batch to fill, as a rare sound's may not

KINDS: dict[str, type[Extractor]] = {
    "frames": Frames,
    "differences": Differences,
    "clips": Clips,
    "objects": Objects,
    "sound": Sound,
    "speech": Speech,
    "tower": Tower,
    "audio_tower": AudioTower,
}

Made = dict[str, tuple[np.ndarray, FeaturesRecord]]  # a video's features and their record, by stream


@dataclass
class _Video:
    """A video on its way through the extractors."""

    source: Path | VideoFile
    names: Sequence[str]  # of the extractors
    file: VideoFile | None = None
    id: str = ""
    outputs: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    waiting: int = 0  # its inputs that wait for a batch to fill
    error: UserError | None = None


class Extraction:
    """Named extractors. Each model is loaded when it is first needed."""

    def __init__(
        self, settings: Mapping[str, ExtractorSettings], device: torch.device, kinds: Mapping[str, Any] = KINDS
    ) -> None:
        self.settings = settings
        self.kinds = kinds
        self.device = device
        self._loaded: dict[str, Extractor] = {}
        self._origins: dict[str, Origin] = {}

    def load(self, name: str) -> Extractor:
        if name not in self._loaded:
            settings = self.settings[name]
            extractor = self.kinds[settings.kind](settings, self.device)
            shaping = settings.model_dump(include={"kind", "model", *extractor.shaped_by})
            self._origins[name] = Origin(**shaping, weights=extractor.weights_id())  # now, as the files may change
            self._loaded[name] = extractor
        return self._loaded[name]

    def origin(self, name: str) -> Origin:
        """What makes a stream. Its model is loaded, as only then are all its files at hand."""
        self.load(name)
        return self._origins[name]

    def extract(self, name: str, video: VideoFile) -> tuple[np.ndarray, FeaturesRecord]:
        """One stream's features of a video, and their record."""
        return self.extract_streams([name], video)[name]

    def extract_streams(self, names: Sequence[str], video: VideoFile) -> Made:
        (made,) = self.extract_videos([(video, names)])
        if isinstance(made, UserError):
            raise made
        return made

    def extract_videos(
        self, jobs: Sequence[tuple[Path | VideoFile, Sequence[str]]], workers: int | None = None
    ) -> Generator[Made | UserError, None, None]:
        """The named streams of each video, or what went wrong with it, in order.

        Batches are filled in that order too, so the result does not depend on which worker is quickest.
        """
        for name in {name: None for _, names in jobs for name in names}:
            self.load(name)
        videos, to_read = itertools.tee(_Video(source, names) for source, names in jobs)
        unfinished: deque[_Video] = deque()
        batches: dict[str, list[tuple[_Video, Any]]] = defaultdict(list)
        with running_ahead(map(self._inputs, to_read), workers) as all_inputs:
            for number, (video, inputs) in enumerate(zip(videos, all_inputs, strict=True), 1):
                unfinished.append(video)
                self._add_to_batches(video, inputs, batches)
                if number == len(jobs) or len(unfinished) > MOST_UNFINISHED:
                    for name in list(batches):
                        self._encode(name, batches.pop(name))
                while unfinished and not unfinished[0].waiting:
                    yield self._finish(unfinished.popleft())

    def _inputs(self, video: _Video) -> Iterator[Input]:
        video.file = video.source if isinstance(video.source, VideoFile) else VideoFile(video.source)
        video.id = video_id(video.file.path)  # before it is read, so that a change meanwhile is noticed later
        listens = any(self.settings[name].kind in ("sound", "speech", "audio_tower") for name in video.names)
        if listens and isinstance(video.source, Path):  # a conversation has opened its file, and gives a warning
            video.file.check_sound()
        try:
            yield from inputs_of(video.file, {name: self.load(name) for name in video.names})
        except (ValueError, RuntimeError) as error:
            raise UserError(f"Extracting failed on {video.file.path}: {error}") from error

    def _add_to_batches(self, video: _Video, inputs: Iterator[Input], batches: dict[str, list[Any]]) -> None:
        try:
            for name, each in inputs:
                video.waiting += 1
                batches[name].append((video, each))
                if len(batches[name]) == self.load(name).batch_size:
                    self._encode(name, batches.pop(name))
        except UserError as error:
            video.error = error

    def _encode(self, name: str, batch: list[tuple[_Video, Any]]) -> None:
        """Give each video the output for its input, or an error."""
        extractor = self.load(name)
        videos = [video for video, _ in batch]
        for video in videos:
            video.waiting -= 1
        try:
            with torch.inference_mode(), computing(self.device, extractor.precision, cpu_speedups=False):
                outputs = extractor.encode([each for _, each in batch])
        except (ValueError, RuntimeError) as error:  # such as a size or a number of frames that the model refuses
            for video in videos:
                video.error = _failure(name, video, error)
            return
        for video, output in zip(videos, outputs, strict=True):
            video.outputs[name].append(output)

    def _finish(self, video: _Video) -> Made | UserError:
        if video.error:
            return video.error
        assert video.file is not None
        made = {}
        for name in video.names:
            extractor = self.load(name)
            features = extractor.finish(video.file, video.outputs.pop(name, []))
            if extractor.precision == "float16" and not np.isfinite(features.rows).all():
                return UserError(
                    f"extract.{name} overflows on {video.file.path}. Set extract.{name}.precision=float32."
                )
            record = FeaturesRecord(
                origin=self.origin(name),
                source=video.id,
                file=None,
                seconds=round(video.file.seconds, 3),
                times=None if features.times is None else features.times.round(3).tolist(),
                text=features.text,
            )
            made[name] = features.rows, record
        return made


def _failure(name: str, video: _Video, error: Exception) -> UserError:
    assert video.file is not None
    if isinstance(error, torch.OutOfMemoryError):
        return UserError(f"The GPU is out of memory. Lower extract.{name}.batch_size.")
    return UserError(f"extract.{name} failed on {video.file.path}: {error}")
