"""A pretrained model's media, which are read from video files when a question needs them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from avdialog.config.settings import Hearing, Settings
from avdialog.data.extracted import TRANSCRIPT
from avdialog.dialog.question import Media
from avdialog.dialog.time import Stretch, sparse_frames
from avdialog.errors import UserError
from avdialog.extract.decode import Video, VideoFile
from avdialog.extract.extraction import KINDS, Extraction
from avdialog.extract.playback import MOST_SOUND_BYTES, Playback, VideoStretch
from avdialog.extract.towers import BaselineTower
from avdialog.files.videos import is_picture
from avdialog.runtime.devices import best_device

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

KEPT_VIDEOS = 8  # all of a split's would not fit in memory
NAME_THE_VIDEOS = "Name their folder with --videos."


class Recording(NamedTuple):
    """A video file. With its id, so that a new file at the same path is no hit in a cache."""

    path: Path
    id: str


class Excerpt(NamedTuple):
    """What a question gets of a file."""

    recording: Recording
    stretch: Stretch | None = None  # None for all of it
    asked_about: str = ""  # the video that the question names. All questions about one share a playback.


class FileReader:
    """Reads excerpts of files, and keeps the latest."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        shown = settings.extract[settings.video_stream] if settings.video_stream else settings.pretrained
        self.most_frames = shown.frames
        self.fps = shown.fps

        requests = batch = KEPT_VIDEOS
        if settings.decode.history == "own":  # the dialogs that are answered side by side take turns
            requests = max(KEPT_VIDEOS, 2 * settings.pretrained.requests)
            batch = max(requests, 2 * settings.decode.fixed_batch_size)
        self.file = lru_cache(KEPT_VIDEOS)(self._file)
        self._seconds: dict[Recording, float] = {}  # of every file that has been opened, as opening reads all of it
        self.has_sound_track = lru_cache(None)(self._has_sound_track)
        self.frames = _keeping(self._frames, requests)
        self.sound = _keeping(self._sound, requests)
        self.tokens = _keeping(self._tokens, batch)
        self.transcript = lru_cache(None)(self._transcript)

        self._most_playbacks = batch
        self._plans: dict[Excerpt, set[Stretch]] = defaultdict(set)  # these two by an excerpt without its stretch
        self._playbacks: OrderedDict[Excerpt, Playback] = OrderedDict()  # the latest comes last
        self._showing: Playback | None = None  # the one that gave the latest pictures

    @cached_property
    def extraction(self) -> Extraction:
        """In the precision of the answers, so that those do not depend on the device."""
        extractors = self.settings.extractors
        for name, extractor in extractors.items():
            if extractor.precision == "auto":
                extractors[name] = extractor.model_copy(update={"precision": self.settings.decode.precision})
        return Extraction(extractors, best_device(self.settings.cpu), KINDS | {"tower": BaselineTower})

    def planned(self, recording: Recording, stretch: Stretch | None, asked_about: str) -> Excerpt:
        """The excerpt. A split's is known before any is read, so that one decoding can serve them all."""
        if stretch is None:
            return Excerpt(recording)
        if asked_about:
            self._plans[Excerpt(recording, None, asked_about)].add(stretch)
        return Excerpt(recording, stretch, asked_about)

    def seconds(self, recording: Recording) -> float:
        if recording not in self._seconds:
            self.file(recording)
        return self._seconds[recording]

    def _file(self, recording: Recording) -> VideoFile:
        file = VideoFile(recording.path, or_sound=True)
        self._seconds[recording] = round(file.seconds, 3)  # as a record of features has it
        return file

    def _has_sound_track(self, recording: Recording) -> bool:
        return next(self.file(recording).sound(rate=16000), None) is not None

    def _frames(self, excerpt: Excerpt, most: int) -> list["Image"]:
        self._look_at(excerpt)
        video = self._video(excerpt)
        pictures = list(video.pictures(video.frame_times(most, self.fps)))
        return [picture.resize(pictures[0].size) for picture in pictures]  # a video's size may change midway

    def _tokens(self, excerpt: Excerpt) -> np.ndarray:
        """What a backbone's vision tower makes of the video."""
        assert self.settings.video_stream
        self._look_at(excerpt)
        rows, _ = self.extraction.extract(self.settings.video_stream, self._video(excerpt))
        return rows.astype(np.float32)

    def _sound(self, excerpt: Excerpt, rate: int) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *self._video(excerpt).sound(rate)])

    def _transcript(self, excerpt: Excerpt) -> str:
        _, record = self.extraction.extract(TRANSCRIPT, self._video(excerpt))
        return record.text or ""

    def _video(self, excerpt: Excerpt) -> Video:
        if excerpt.stretch is None:
            return self.file(excerpt.recording)
        return VideoStretch(self._playback(excerpt), excerpt.stretch)

    def _look_at(self, excerpt: Excerpt) -> None:
        """Only one playback at a time keeps pictures."""
        playback = None if excerpt.stretch is None else self._playback(excerpt)
        if self._showing and self._showing is not playback:
            self._showing.pause()
        self._showing = playback

    def _playback(self, excerpt: Excerpt) -> Playback:
        key = excerpt._replace(stretch=None)
        playback = self._playbacks.pop(key, None)
        if playback is None:
            playback = Playback(self.file(excerpt.recording))
            for stretch in self._plans[key]:
                video = VideoStretch(playback, stretch)
                video.plan(video.frame_times(self.most_frames, self.fps))
        while len(self._playbacks) >= self._most_playbacks or self._sound_bytes() > MOST_SOUND_BYTES:
            self._playbacks.popitem(last=False)
        self._playbacks[key] = playback
        return playback

    def _sound_bytes(self) -> int:
        return sum(playback.sound_bytes for playback in self._playbacks.values())


def _keeping(read: Callable[..., T], videos: int) -> Callable[..., T]:
    """`read`, with the results for so many whole videos kept, and for one stretch, as few questions share theirs."""
    of_videos = lru_cache(videos)(read)
    of_stretch = lru_cache(1)(read)
    return lambda excerpt, *more: (of_videos if excerpt.stretch is None else of_stretch)(excerpt, *more)


@dataclass(frozen=True)
class FileMedia(Media):
    """A video's picture and sound. In a blind test, one of them is absent or comes from another file."""

    reader: FileReader
    hearing: Hearing
    picture: Excerpt | None
    sound_track: Excerpt | None
    timed: Stretch | None = None  # the stretch of a question that has a time

    is_file = True

    @property
    def inputs(self) -> list[str]:
        is_given = {"picture": self.reader.settings.pretrained.frames > 0, "sound": self.hearing != "none"}
        return [name for name in is_given if is_given[name]]

    def replaced(self, inputs: Collection[str], other: Media | None) -> "FileMedia":
        theirs = other if isinstance(other, FileMedia) else replace(self, picture=None, sound_track=None)
        picture = self._taken(theirs.picture, theirs) if "picture" in inputs else self.picture
        sound_track = self._taken(theirs.sound_track, theirs) if "sound" in inputs else self.sound_track
        return replace(self, picture=picture, sound_track=sound_track)

    def _taken(self, excerpt: Excerpt | None, other: "FileMedia") -> Excerpt | None:
        """The same seconds of another video's file, or if it is shorter, as many at its end.

        If it has not so many, its last picture stays and it falls silent, so that only the input's content changes.
        """
        if excerpt is None or self.timed is None:
            return excerpt and Excerpt(excerpt.recording)
        seconds = max(self.reader.seconds(each.recording) for each in (other.picture, other.sound_track) if each)
        stretch = self.timed
        if stretch.end > seconds:
            length = round(stretch.seconds, 6)
            start = round(max(0, seconds - length), 6)
            stretch = stretch._replace(start=start, end=start + length)
        own = self.picture or self.sound_track
        return self.reader.planned(excerpt.recording, stretch, own.asked_about if own else "")

    def last(self, seconds: float) -> "FileMedia":
        """The media of a question with a time, cut to its last seconds."""
        assert self.timed

        def shortened(stretch: Stretch) -> Stretch:
            return stretch._replace(start=max(stretch.start, stretch.end - seconds))

        def cut(excerpt: Excerpt | None) -> Excerpt | None:
            return excerpt._replace(stretch=shortened(excerpt.stretch)) if excerpt and excerpt.stretch else None

        return replace(self, picture=cut(self.picture), sound_track=cut(self.sound_track), timed=shortened(self.timed))

    def streams(self) -> list[np.ndarray]:
        if self.picture is None:
            return [np.empty((0, stream.width), np.float32) for stream in self.reader.settings.streams.values()]
        return [self.reader.tokens(self.picture)]

    def stretch(self) -> Stretch:
        return self.timed or Stretch(0, self.reader.seconds(self.picture.recording) if self.picture else 0)

    def frames(self, count: int) -> list["Image"]:
        return self.reader.frames(self.picture, count) if self.picture else []

    def sound(self, rate: int) -> np.ndarray:
        if self.sound_track is None or self.hearing != "audio":
            return super().sound(rate)
        return self.reader.sound(self.sound_track, rate)

    def transcript(self) -> str:
        if self.sound_track is None or self.hearing != "transcript":
            return ""
        return self.reader.transcript(self.sound_track)

    def file(self) -> Path | None:
        if self.timed or self.picture is None:
            return None
        path = self.picture.recording.path
        has_its_sound = self.sound_track == self.picture and self.hearing != "none"
        return path if has_its_sound or is_picture(path.name) else None

    def too_few_frames(self) -> str:
        """Words for so few frames of so long a stretch that a model misses most of it, and else none."""
        if self.picture is None or is_picture(self.picture.recording.path.name):
            return ""
        stretch = self.stretch()
        return sparse_frames(stretch, len(stretch.frame_times(self.reader.most_frames, self.reader.fps)))

    def has_more_sound_than(self, seconds: float, rate: int) -> bool:
        """Only a long video that is given whole is decoded to find that out."""
        if self.sound_track is None or is_picture(self.sound_track.recording.path.name):
            return False
        recording = self.sound_track.recording
        if self.timed:
            return round(self.timed.seconds, 3) > seconds and self.reader.has_sound_track(recording)
        return self.reader.seconds(recording) > seconds and len(self.sound(rate)) > seconds * rate


@dataclass(frozen=True)
class NoVideo(Media):
    """The media where no video files are named. To ask for them is an error, or a model would be blind unnoticed."""

    asked_about: Stretch

    @property
    def inputs(self) -> list[str]:
        return []

    def replaced(self, inputs: Collection[str], other: Media | None) -> "NoVideo":
        return self

    def stretch(self) -> Stretch:
        return self.asked_about

    def frames(self, count: int) -> list["Image"]:
        raise UserError(f"A question's frames need the video files. {NAME_THE_VIDEOS}")

    def sound(self, rate: int) -> np.ndarray:
        raise UserError(f"A question's sound needs the video files. {NAME_THE_VIDEOS}")

    def file(self) -> Path | None:
        raise UserError(f"A question has no file without the video files. {NAME_THE_VIDEOS}")
