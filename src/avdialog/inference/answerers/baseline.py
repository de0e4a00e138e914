"""What all pretrained and served models share: they get frames of video files, and say where those are too few."""

import logging

from avdialog.dialog.question import Media
from avdialog.inference.answerers.answerer import Answerer
from avdialog.inference.file_media import FileMedia
from avdialog.inference.loaders import FileLoader, QuestionSet

log = logging.getLogger(__name__)


class BaselineAnswerer(Answerer):
    """A model that is evaluated with no training."""

    loader: FileLoader
    more_frames = "Raise pretrained.frames and any pretrained.fps, or for questions with a time, set input.window."

    def caveats(self, asked: QuestionSet) -> list[str]:
        pretrained = self.settings.pretrained
        if pretrained.fps and pretrained.frames == self.defaults.pretrained.frames:
            log.warning("With pretrained.fps, the most frames are still pretrained.frames = %d.", pretrained.frames)
        return super().caveats(asked)

    def too_few_frames(self, media: Media) -> str:
        return as_files(media).too_few_frames()


def as_files(media: Media) -> FileMedia:
    """The media, which a baseline's own loader has made."""
    assert isinstance(media, FileMedia)
    return media
