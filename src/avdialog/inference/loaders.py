"""Giving questions their media: what every loader does, and how a pretrained model's reads video files."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from avdialog.config.settings import Choices, Hearing, Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import TRANSCRIPT
from avdialog.data.store import Source, data_id
from avdialog.dialog.question import Media, Question, make_question
from avdialog.dialog.time import Stretch
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import KINDS, Extraction
from avdialog.extract.towers import BaselineTower
from avdialog.files.formats import content_id
from avdialog.files.videos import check_is_file, find_sounds, find_videos, is_picture, video_id, video_key
from avdialog.runs.run import Videos
from avdialog.runtime.devices import best_device
from avdialog.tasks.task import Task, asked_dialogs, reply_forms

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


class QuestionSet(NamedTuple):
    """The questions of a split."""

    questions: list[Question]
    dialogs: list[Dialog]  # for each, its dialog up to the split's own answer
    files: dict[str, Path]  # of those videos whose file is known
    dataset: DialogDataset | None = None  # if they come from a store
    fingerprint: str = ""  # the id of its data: all that a model is shown or scored against
    videos: Videos = {}  # to look for among those that a run has seen  # noqa: RUF012
    question: Callable[[Dialog], Question] | None = None  # of any turn of those dialogs, also one that is not scored


def split_data_id(task: Task, dialogs: list[Dialog], media: object) -> str:
    """The id of a split's data. `media` stands for the content of its videos or features."""
    files = [task.references, task.settings.extra_references] if task.split == "test" else []
    references = [content_id(path) for path in files if path and path.is_file()]
    return data_id(dialogs, references, media)


class Opened(NamedTuple):
    """A video that a conversation can begin on."""

    question: Callable[[Dialog], Question]  # the conversation's last turn, with the media of its time
    warnings: list[str]  # what limits the answers, such as a video with no sound
    whole: Media | None = None  # the whole video's, where they cost nothing until they are read


class MediaLoader(ABC):
    """How one kind of model reads videos."""

    def load(self) -> None:  # noqa: B027
        """Prepare now what would otherwise be prepared on first use, so that a fault shows at once."""

    @abstractmethod
    def split(self, task: Task) -> QuestionSet:
        """A split's questions."""

    @abstractmethod
    def open(self, video: Path, dialog: Dialog) -> Opened:
        """One video, for a conversation."""


# What a conversation is told of a file's missing pictures or sound, whichever kind of model reads it.


def check_is_heard(file: VideoFile, hearing: Hearing, transcript: str | None) -> None:
    """Refuse a file with no pictures if the model would get nothing of its sound either."""
    if not file.has_sound():
        raise UserError(f"{file.path} has no pictures and no sound.")
    if hearing == "none":
        raise UserError(f"{file.path} is sound with no pictures, and this model hears nothing.")
    if hearing == "transcript" and not transcript:
        raise UserError(f"{file.path} is sound with no pictures and no speech, and this model hears only speech.")


def what_is_not_seen(file: VideoFile, name: str) -> list[str]:
    if file.has_pictures:
        return []
    return [f"{name} is sound with no pictures, so any answer about what can be seen is a guess."]


def what_is_not_heard(file: VideoFile, name: str, hearing: Hearing) -> list[str]:
    if not file.has_sound():
        return [f"{name} has no sound, so any answer about that is a guess."]
    if hearing == "audio":
        return []
    if hearing == "transcript":
        return ["This model hears only speech, as a transcript, so any answer about other sounds is a guess."]
    return ["This model hears nothing, so any answer about the sound is a guess."]


# Reading videos as a pretrained model does: from their files, when a question needs them.

KEPT_VIDEOS = 8  # all of a split's would not fit in memory


class Clip(NamedTuple):
    """A video file. With its id, so that a new file at the same path is no hit in a cache."""

    path: Path
    id: str


class FileLoader(MediaLoader):
    """A pretrained model's loader. A split's videos are in the folder `videos`."""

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

    def split(self, task: Task) -> QuestionSet:
        source = Source(self.settings, task)
        dialogs = asked_dialogs(source.dialogs, task)
        if source.split == "val":
            dialogs = dialogs[: source.dataset.max_val_examples]
        videos = [dialog.video for dialog in dialogs]
        if self.settings.decode.history == "own":  # earlier turns are answered too, and may be about other videos
            videos += [turn.video for dialog in dialogs for turn in dialog.turns if turn.video]
        clips = self._find(list(dict.fromkeys(videos)), source)
        sounds = self._find_sounds(list(clips), task)
        if not sounds and all(is_picture(clip.path.name) for clip in clips.values()):
            self.hearing = "none"  # so no server need hear, and no test is deaf
        if self.settings.pretrained.ask_for_form:
            task.forms = reply_forms(task, dialogs)

        def question(dialog: Dialog) -> Question:
            media = self._media(clips[dialog.video])
            if dialog.video in sounds:
                media = replace(media, sound_track=sounds[dialog.video])
            return task.question(dialog, media, self.choices)

        files = {video: clip.path for video, clip in clips.items()}
        sound_clips = {f"the sound of {video}": clip for video, clip in sounds.items()}
        content = split_data_id(task, dialogs, self._id_of(clips | sound_clips))
        return QuestionSet(list(map(question, dialogs)), dialogs, files, fingerprint=content, question=question)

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
        media = self._media(clip, file.has_pictures)
        return Opened(lambda asked: make_question(asked, media, wants_span=True), warnings, media)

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

    def _find_sounds(self, videos: list[str], task: Task) -> dict[str, Clip]:
        """The sound of those videos that have it in a file of its own. It takes the place of any in the video."""
        named = {video: task.sound_files[video_key(video)] for video in videos if video_key(video) in task.sound_files}
        if named and self.hearing == "none":
            log.warning("This model hears nothing, so it is not given the sound files %s.", some_of(named.values(), 3))
            return {}
        sounds = {}
        for video, path in find_sounds(self.videos, named).items():
            VideoFile(path, or_sound=True).check_sound()
            sounds[video] = Clip(path, video_id(path))
        return sounds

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

    loader: FileLoader
    picture: Clip | None
    sound_track: Clip | None

    is_file = True

    @property
    def inputs(self) -> list[str]:
        is_given = {"picture": self.loader.settings.pretrained.frames > 0, "sound": self.loader.hearing != "none"}
        return [name for name in is_given if is_given[name]]

    def replaced(self, inputs: Collection[str], other: Media | None) -> "FileMedia":
        source = other if isinstance(other, FileMedia) else FileMedia(self.loader, None, None)
        picture = source.picture if "picture" in inputs else self.picture
        sound_track = source.sound_track if "sound" in inputs else self.sound_track
        return FileMedia(self.loader, picture, sound_track)

    def streams(self) -> list[np.ndarray]:
        if self.picture is None:
            return [np.empty((0, stream.width), np.float32) for stream in self.loader.settings.streams.values()]
        return [self.loader.tokens(self.picture)]

    def stretch(self) -> Stretch:
        return Stretch(0, self.loader.seconds(self.picture) if self.picture else 0)

    def frames(self, count: int) -> list["Image"]:
        return self.loader.frames(self.picture, count) if self.picture else []

    def sound(self, rate: int) -> np.ndarray:
        return self.loader.sound(self.sound_track, rate) if self.sound_track else super().sound(rate)

    def transcript(self) -> str:
        return self.loader.transcript(self.sound_track) if self.sound_track else ""
