"""Giving questions their media: what every loader does, and how a pretrained model's reads video files."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from avdialog.config.settings import Choices, Hearing, Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import TRANSCRIPT
from avdialog.data.store import Source, data_id
from avdialog.dialog.question import Media, Question, make_question
from avdialog.dialog.time import stretch_of
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import VideoFile
from avdialog.files.formats import content_id
from avdialog.files.videos import check_is_file, find_named, find_sounds, is_picture, video_id, video_key
from avdialog.inference.file_media import Excerpt, FileMedia, FileReader, NoVideo, Recording
from avdialog.runs.run import Videos
from avdialog.tasks.task import Task, asked_dialogs, reply_forms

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


class FileLoader(MediaLoader):
    """A pretrained model's loader. A split's videos are in the folder `videos`; with None, it gives text alone."""

    def __init__(
        self, settings: Settings, videos: Path | None, can_hear: bool = False, has_likelihood: bool = False
    ) -> None:
        self.settings = settings
        self.videos = videos
        self.choices = _choices(settings, has_likelihood)
        self.hearing = _hearing(settings, can_hear)
        self.reader = FileReader(settings)

    def load(self) -> None:
        if self.settings.video_stream:
            self.reader.extraction.load(self.settings.video_stream)

    def split(self, task: Task) -> QuestionSet:
        source = Source(self.settings, task)
        dialogs = asked_dialogs(source.dialogs, task)
        if source.dataset.transcripts and any(turn.is_timed for dialog in dialogs for turn in dialog.turns):
            raise UserError(
                f"{source.path} has times, and a whole video's transcript would tell of what follows a question. "
                "In place of dataset.transcripts, set pretrained.sound=transcript, which transcribes each stretch."
            )
        if source.split == "val":
            dialogs = dialogs[: source.dataset.max_val_examples]
        if self.settings.pretrained.ask_for_form:
            task.forms = reply_forms(task, dialogs)
        if self.videos is None:
            return self._text_alone(task, dialogs)
        return self._with_files(self.videos, source, dialogs)

    def _text_alone(self, task: Task, dialogs: list[Dialog]) -> QuestionSet:
        def question(dialog: Dialog) -> Question:
            stretch = stretch_of(dialog, math.inf, self.settings.input.window)
            return task.question(dialog, NoVideo(stretch), self.choices)

        content = split_data_id(task, dialogs, None)
        return QuestionSet(list(map(question, dialogs)), dialogs, {}, fingerprint=content, question=question)

    def _with_files(self, folder: Path, source: Source, dialogs: list[Dialog]) -> QuestionSet:
        task = source.task
        videos = [dialog.video for dialog in dialogs]
        if self.settings.decode.history == "own":  # earlier turns are answered too, and may be about other videos
            videos += [turn.video for dialog in dialogs for turn in dialog.turns if turn.video]
        recordings = self._find(folder, list(dict.fromkeys(videos)), source)
        sounds = self._find_sounds(folder, list(recordings), task)
        if not sounds and all(is_picture(recording.path.name) for recording in recordings.values()):
            self.hearing = "none"  # so no server need hear, and no test is deaf

        def question(dialog: Dialog) -> Question:
            recording = recordings[dialog.video]
            media = self._media(dialog, recording, sounds.get(dialog.video, recording), asked_about=dialog.video)
            return task.question(dialog, media, self.choices)

        files = {video: recording.path for video, recording in recordings.items()}
        sound_recordings = {f"the sound of {video}": recording for video, recording in sounds.items()}
        content = split_data_id(task, dialogs, self._id_of(recordings | sound_recordings))
        return QuestionSet(list(map(question, dialogs)), dialogs, files, fingerprint=content, question=question)

    def _id_of(self, recordings: dict[str, Recording]) -> list[object]:
        """The videos' content, and any other model than the one that answers which turns them into its input."""
        names = [TRANSCRIPT] if self.hearing == "transcript" else []
        tower = self.settings.video_stream
        if tower and self.settings.extract[tower].model:
            names.append(tower)
        extractors = [self.reader.extraction.origin(name).without_place() for name in names]
        return [{video: recording.id for video, recording in recordings.items()}, extractors]

    def open(self, video: Path, dialog: Dialog) -> Opened:
        recording = Recording(video, video_id(video))
        file = self.reader.file(recording)  # one that cannot be read is refused now, not at the first question
        picture = recording if file.has_pictures else None
        whole = self._media(replace(dialog, turns=()), picture, recording)
        if not file.has_pictures:
            check_is_heard(file, self.hearing, whole.transcript())
        warnings = what_is_not_seen(file, dialog.video) + what_is_not_heard(file, dialog.video, self.hearing)

        def question(asked: Dialog) -> Question:
            return make_question(asked, self._media(asked, picture, recording), wants_span=True)

        return Opened(question, warnings, whole)

    def _media(self, dialog: Dialog, picture: Recording | None, sound: Recording, asked_about: str = "") -> FileMedia:
        """What the dialog's last turn is given, or if it has none, the whole video."""
        stretch = None
        if dialog.turns and dialog.last.is_timed:
            seconds = max(self.reader.seconds(recording) for recording in (picture, sound) if recording)
            stretch = stretch_of(dialog, seconds, self.settings.input.window)
        seen: Excerpt | None = None
        if picture and self.settings.pretrained.frames:
            seen = self.reader.planned(picture, stretch, asked_about)
        return FileMedia(self.reader, self.hearing, seen, self.reader.planned(sound, stretch, asked_about), stretch)

    def _find(self, folder: Path, videos: list[str], source: Source) -> dict[str, Recording]:
        files = find_named([folder], videos)
        missing = [video for video in videos if video not in files]
        if missing:
            raise UserError(
                f"{folder} lacks {len(missing)} of the {len(videos)} videos of {source.path}: {some_of(missing)}."
            )
        recordings = {}
        for video in videos:
            path = files[video]
            check_is_file(source.task.video_file(video), path)
            recording = recordings[video] = Recording(path, video_id(path))
            is_read = self.hearing != "none" or self.settings.pretrained.frames > 0
            if is_read and not is_picture(path.name):
                self.reader.file(recording).check_pictures()
                self._check_sound(recording)
        return recordings

    def _find_sounds(self, folder: Path, videos: list[str], task: Task) -> dict[str, Recording]:
        """The sound of those videos that have it in a file of its own. It takes the place of any in the video."""
        named = {video: task.sound_files[video_key(video)] for video in videos if video_key(video) in task.sound_files}
        if named and self.hearing == "none":
            log.warning("This model hears nothing, so it is not given the sound files %s.", some_of(named.values(), 3))
            return {}
        sounds = {}
        for video, path in find_sounds(folder, named).items():
            sounds[video] = Recording(path, video_id(path))
            self._check_sound(sounds[video])
        return sounds

    def _check_sound(self, recording: Recording) -> None:
        if self.hearing != "none":
            self.reader.file(recording).check_sound()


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
