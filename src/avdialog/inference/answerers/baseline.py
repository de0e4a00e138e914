"""What all pretrained and served models share: they get frames of video files, and say where those are too few."""

import logging

from avdialog.dialog.question import Media
from avdialog.inference.answerers.answerer import Answerer
from avdialog.inference.file_media import FileMedia
from avdialog.inference.loaders import FileLoader, QuestionSet

log = logging.getLogger(__name__)

MORE_FRAMES = "Raise pretrained.frames and any pretrained.fps, or for questions with a time, set input.window."


class BaselineAnswerer(Answerer):
    """A model that is evaluated with no training."""

    loader: FileLoader

    def caveats(self, asked: QuestionSet) -> list[str]:
        pretrained = self.settings.pretrained
        if pretrained.fps and pretrained.frames == self.defaults.pretrained.frames:
            log.warning("With pretrained.fps, the most frames are still pretrained.frames = %d.", pretrained.frames)
        seen = [as_files(question.media).too_few_frames() for question in asked.questions]
        sparse = [words for words in seen if words]
        if not sparse:
            return []
        message = "For %d of the %d questions the model misses most of the video, as it sees only %s. %s"
        log.warning(message, len(sparse), len(seen), sparse[0], MORE_FRAMES)
        return [f"sparse-frames:{len(sparse)}"]

    def limits(self, media: Media) -> list[str]:
        seen = as_files(media).too_few_frames()
        return [f"This model sees only {seen}, and misses most of what happens. {MORE_FRAMES}"] if seen else []


def as_files(media: Media) -> FileMedia:
    """The media, which a baseline's own loader has made."""
    assert isinstance(media, FileMedia)
    return media
