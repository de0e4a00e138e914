"""What a conversation is told of a file's missing pictures or sound, whichever kind of model reads it."""

from avdialog.config.settings import Hearing
from avdialog.errors import UserError
from avdialog.extract.video import VideoFile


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
