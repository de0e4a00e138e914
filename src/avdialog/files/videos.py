"""Video files: finding them, matching their names, and telling whether one has changed."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from avdialog.errors import UserError, some_of

log = logging.getLogger(__name__)


VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".3gp", ".mkv", ".webm", ".avi", ".mpg"),
    *(".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".ogv", ".gif"),
)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def video_name(path: str) -> str:
    """The name that features are found by: a video file's name, without its folder and extension."""
    return PureWindowsPath(path).stem if path.lower().endswith(VIDEO_SUFFIXES) else path


def video_key(video: str) -> str:
    """The key that videos are matched by: an id such as 00607 loses its zeros when it is saved as a number."""
    return video.lstrip("0") if video.isdigit() else video


def find_videos(places: Iterable[Path]) -> dict[str, Path]:
    """The given files and the videos at any depth in the given folders, by name."""
    videos: dict[str, Path] = {}
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        for path in _videos_in(place) if place.is_dir() else [place]:
            if videos.setdefault(path.stem, path).resolve() != path.resolve():
                raise UserError(f"{videos[path.stem]} and {path} have one name, so their features would too.")
    return videos


def _videos_in(folder: Path) -> list[Path]:
    """Its videos, or if it has none its pictures: beside videos, those would be thumbnails."""
    files = list(_files_in(folder, set()))
    suffixes = VIDEO_SUFFIXES if any(path.suffix.lower() in VIDEO_SUFFIXES for path in files) else PICTURE_SUFFIXES
    if others := [path.name for path in files if path.suffix.lower() not in suffixes]:
        log.info("%s: not taken for videos, by their extension: %s.", folder, some_of(others))
    if len(others) == len(files):
        raise UserError(f"{folder} holds no videos or pictures ({' '.join(VIDEO_SUFFIXES + PICTURE_SUFFIXES)}).")
    return [path for path in files if path.suffix.lower() in suffixes]


def _files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """The files at any depth, except hidden ones. Unlike `rglob`, it follows links to folders, each once."""
    visited.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files_in(path, visited)


def fingerprint_of(path: Path) -> str:
    """A cheap fingerprint of a file, the same for a copy: its size and a checksum of both ends."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(1 << 16)
            file.seek(max(0, size - (1 << 16)))
            return f"{size}-{zlib.crc32(head + file.read()):08x}"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def is_picture(file: str) -> bool:
    return file.lower().endswith(PICTURE_SUFFIXES)
