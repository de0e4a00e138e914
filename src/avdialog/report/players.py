"""The video files that a page plays. It links to them by relative paths, and does not hold them."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from avdialog.errors import some_of
from avdialog.files.videos import find_among, is_on_disk, is_picture, video_key
from avdialog.runs.evaluations import Evaluation, way_from
from avdialog.scoring.spans import Span

log = logging.getLogger(__name__)


class Player(NamedTuple):
    """How a page shows one file."""

    source: str  # its address from the page
    element: str  # the HTML element for it


class Players:
    """The files of these videos, for a page in `page_folder`: those in `videos`, or else where evaluations saw them."""

    def __init__(
        self, page_folder: Path, names: Sequence[str], evaluations: Iterable[Evaluation], videos: Path | None
    ) -> None:
        known = [pair for evaluation in evaluations for pair in _files_of(evaluation).items()]
        if videos:
            known += find_among(videos, names).items()
        self.files = {video_key(video): way_from(page_folder, file) for video, file in known if is_on_disk(file)}

        gone = {video_key(video): file for video, file in known if video_key(video) not in self.files}
        self.moved_note = ""
        if gone:
            count = f"{len(gone)} of the {len(gone) + len(self.files)} videos"
            self.moved_note = f"{count} have moved or been deleted, and cannot be played"
            log.warning("%s: %s. Name their folder with --videos.", self.moved_note, some_of(gone.values(), 3))

    def of(self, video: str, span: Span | None = None) -> Player | None:
        """None if the video's file is not at hand."""
        file = self.files.get(video_key(video))
        if file is None:
            return None
        address = "./" + quote(file.as_posix())
        if is_picture(file.name) or file.suffix.lower() == ".gif":  # browsers play a GIF only as a picture
            return Player(address, "img")
        if span:
            address += f"#t={span[0]:.2f},{span[1]:.2f}"  # a player starts and pauses at these times
        return Player(address, "video")


def _files_of(evaluation: Evaluation) -> dict[str, Path]:
    details = evaluation.details()
    ways = details.videos if details else {}
    return {video: (evaluation.folder / way).resolve() for video, way in ways.items()}
