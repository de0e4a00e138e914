"""Reading videos as a pretrained model does: from their files, when a question needs them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from avdialog.config.settings import Choices, Hearing, Settings
from avdialog.data.preprocess import Source
from avdialog.dialog.media import Media
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.extract.extraction import KINDS, Extraction
from avdialog.extract.towers import BaselineTower
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import TRANSCRIPT
from avdialog.files.videos import check_is_file, find_videos, is_picture, video_id, video_key
from avdialog.inference.readers.base import Opened, QuestionSet, Reader, questions_id
from avdialog.inference.readers.gaps import check_is_heard, what_is_not_heard, what_is_not_seen
from avdialog.runtime.devices import best_device
from avdialog.tasks.reply_forms import reply_forms
from avdialog.tasks.splits import asked_dialogs

if TYPE_CHECKING:
    from PIL.Image import Image

KEPT_VIDEOS = 8  # all of a split's would not fit in memory


class Clip(NamedTuple):
    """A video file. With its id, so that a new file at the same path is no hit in a cache."""

    path: Path
    id: str


class FileReader(Reader):
    """A pretrained model's reader. A split's videos are in the folder `videos`."""

    def __init__(
        self, settings: Settings, videos: Path | None, can_hear: bool = False, has_likelihood: bool = False
    ) -> None:
        self.settings = settings
        self.videos = videos or Path()
        self.choices = _choices(settings, has_likelihood)
        self.hearing = _hearing(settings, can_hear)
        self.seconds = lru_cache(None)(self._seconds)
        self.sound = lru_cache(KEPT_VIDEOS)(self._sound)
        self.frames = lru_cache(KEPT_VIDEOS)(self._frames)
        self.tokens = lru_cache(KEPT_VIDEOS)(self._tokens)
        self.transcript = lru_cache(None)(self._transcript)

    @cached_property
    def extraction(self) -> Extraction:
        """In the precision of the answers, so that those do not depend on the device."""
        extractors = self.settings.extractors
        for name, extractor in extractors.items():
            if extractor.precision == "auto":
                extractors[name] = extractor.model_copy(update={"precision": self.settings.decode.precision})
        return Extraction(extractors, best_device(self.settings.cpu), KINDS | {"tower": BaselineTower})

    def load(self) -> None:
        if self.settings.video_stream:
            self.extraction.load(self.settings.video_stream)

    def split(self, source: Source) -> QuestionSet:
        dialogs = asked_dialogs(source.dialogs, source.task)
        if source.split == "val":
            dialogs = dialogs[: source.dataset.max_val_examples]
        clips = self._find(list(dict.fromkeys(dialog.video for dialog in dialogs)), source)
        if all(is_picture(clip.path.name) for clip in clips.values()):  # so no server need hear, and no test is deaf
            self.hearing = "none"
        if self.settings.pretrained.ask_for_form:
            source.task.forms = reply_forms(source.task, dialogs)
        questions = []
        for dialog in dialogs:
            questions.append(source.task.question(dialog, self._media(clips[dialog.video]), self.choices))
        files = {video: clip.path for video, clip in clips.items()}
        content = questions_id(source.task, dialogs, self._id_of(clips))
        return QuestionSet(questions, dialogs, files, fingerprint=content)

    def _id_of(self, clips: dict[str, Clip]) -> list[object]:
        """The videos' content, and any other model than the one that answers which turns them into its input."""
        names = [TRANSCRIPT] if self.hearing == "transcript" else []
        tower = self.settings.video_stream
        if tower and self.settings.extract[tower].model:
            names.append(tower)
        extractors = [self.extraction.origin(name).without_place() for name in names]
        return [{video: clip.id for video, clip in clips.items()}, extractors]

    def open(self, video: Path, dialog: Dialog) -> Opened:
        file = VideoFile(video, or_sound=True)  # one that cannot be read is refused now, not at the first question
        clip = Clip(video, video_id(video))
        if not file.has_pictures:
            check_is_heard(file, self.hearing, self.transcript(clip))
        warnings = what_is_not_seen(file, dialog.video) + what_is_not_heard(file, dialog.video, self.hearing)
        return Opened(dialog, self._media(clip, file.has_pictures), warnings)

    def _media(self, clip: Clip, has_pictures: bool = True) -> "FileMedia":
        is_seen = has_pictures and self.settings.pretrained.frames > 0
        return FileMedia(self, clip if is_seen else None, clip)

    def _find(self, videos: list[str], source: Source) -> dict[str, Clip]:
        files = {video_key(name): path for name, path in find_videos([self.videos]).items()}
        missing = [video for video in videos if video_key(video) not in files]
        if missing:
            raise UserError(
                f"{self.videos} lacks {len(missing)} of the {len(videos)} videos of {source.path}: {some_of(missing)}."
            )
        clips = {}
        for video in videos:
            path = files[video_key(video)]
            check_is_file(source.task.video_file(video), path)
            if self.hearing != "none" and not is_picture(path.name):
                VideoFile(path).check_sound()
            clips[video] = Clip(path, video_id(path))
        return clips

    def _seconds(self, clip: Clip) -> float:
        return round(VideoFile(clip.path).seconds, 3)  # as a record of features has it

    def _frames(self, clip: Clip, count: int) -> list["Image"]:
        video = VideoFile(clip.path)
        pictures = list(video.pictures(video.even_times(count)))
        return [picture.resize(pictures[0].size) for picture in pictures]  # a video's size may change midway

    def _tokens(self, clip: Clip) -> np.ndarray:
        """What a backbone's vision tower makes of the video."""
        assert self.settings.video_stream
        rows, _ = self.extraction.extract(self.settings.video_stream, VideoFile(clip.path))
        return rows.astype(np.float32)

    def _sound(self, clip: Clip, rate: int) -> np.ndarray:
        pieces = VideoFile(clip.path, or_sound=True).sound(rate) if self.hearing == "audio" else []
        return np.concatenate([np.empty(0, np.float32), *pieces])

    def _transcript(self, clip: Clip) -> str:
        if self.hearing != "transcript":
            return ""
        _, record = self.extraction.extract(TRANSCRIPT, VideoFile(clip.path, or_sound=True))
        return record.text or ""


def _choices(settings: Settings, has_likelihood: bool) -> Choices | None:
    """How the model chooses among options; None leaves that to the benchmark."""
    wanted = settings.decode.choices
    if has_likelihood:
        return wanted
    if wanted == "likelihood":
        raise UserError("This model gives no likelihoods, so decode.choices must be letter or circular.")
    return wanted or "letter"


def _hearing(settings: Settings, can_hear: bool) -> Hearing:
    """What a model is given of the sound: as much of what `pretrained.sound` asks for as it can take."""
    wanted = settings.pretrained.sound
    if wanted == "audio" and can_hear:
        return "audio"
    if wanted != "none" and TRANSCRIPT in settings.extract:
        return "transcript"
    if wanted == "transcript":
        raise UserError("pretrained.sound = transcript needs extract.transcript, which is null.")
    return "none"


@dataclass(frozen=True)
class FileMedia(Media):
    """A video's picture and sound. In a blind test, one of them is absent or comes from another file."""

    reader: FileReader
    picture: Clip | None
    sound_track: Clip | None

    is_file = True

    @property
    def inputs(self) -> list[str]:
        is_given = {"picture": self.reader.settings.pretrained.frames > 0, "sound": self.reader.hearing != "none"}
        return [name for name in is_given if is_given[name]]

    def replaced(self, inputs: Collection[str], other: Media | None) -> "FileMedia":
        source = other if isinstance(other, FileMedia) else FileMedia(self.reader, None, None)
        picture = source.picture if "picture" in inputs else self.picture
        sound_track = source.sound_track if "sound" in inputs else self.sound_track
        return FileMedia(self.reader, picture, sound_track)

    def streams(self) -> list[np.ndarray]:
        if self.picture is None:
            return [np.empty((0, stream.width), np.float32) for stream in self.reader.settings.streams.values()]
        return [self.reader.tokens(self.picture)]

    def seconds(self) -> float:
        return self.reader.seconds(self.picture) if self.picture else 0

    def frames(self, count: int) -> list["Image"]:
        return self.reader.frames(self.picture, count) if self.picture else []

    def sound(self, rate: int) -> np.ndarray:
        return self.reader.sound(self.sound_track, rate) if self.sound_track else super().sound(rate)

    def transcript(self) -> str:
        return self.reader.transcript(self.sound_track) if self.sound_track else ""
