"""Video files: finding them, naming them, and telling which is which. A still picture counts as a video.

A video's name is its file's name without the folder and extension, and its features are stored under that name.
So one name must stand for one file: wherever two files of one name meet, they are refused.
"""

import logging
import os
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from avdialog.errors import UserError, some_of
from avdialog.files.formats import content_id

log = logging.getLogger(__name__)


VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".3gp", ".mkv", ".webm", ".avi", ".mpg"),
    *(".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".ogv", ".gif"),
)
PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".ico", ".jp2", ".ppm", ".pgm"),
    *(".heic", ".heif"),  # listed to be refused: FFmpeg would read one tile of such a picture as a video
)
SOUND_SUFFIXES = (".wav", ".mp3", ".flac", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".aif", ".aiff", ".amr")
RENAME_ADVICE = "Give each file a name of its own, such as train_0.mp4 and val_0.mp4."
FOLDER_MARK = "__"  # stands for a slash in a name, which must also do as a file's

_END_BYTES = 1 << 16


def is_picture(file: str) -> bool:
    return file.lower().endswith(PICTURE_SUFFIXES)


def is_sound(file: str) -> bool:
    return file.lower().endswith(SOUND_SUFFIXES)


def is_file_name(text: str) -> bool:
    """Whether the text names a video's or a picture's file, such as `clips/a.mp4`, and is not a bare name."""
    return text.lower().endswith(VIDEO_SUFFIXES + PICTURE_SUFFIXES)


def is_on_disk(file: str | Path) -> bool:
    return os.path.isfile(file)  # noqa: PTH113  # unlike Path.is_file, it does not raise for text that is too long


def video_name(file: str) -> str:
    """The name that features are found by: `a` for `clips/a.mp4`, for `pictures/a.jpg` and for `a`."""
    if is_file_name(file):
        return _as_path(file).stem
    return file


def video_key(video: str) -> str:
    """The key that is the same for every spelling of a video's name."""
    name = unicodedata.normalize("NFC", video_name(video))  # macOS may store an accent apart from its letter
    if name.isdigit():
        return name.lstrip("0")  # an id such as 00607 loses its zeros when it is saved as a number
    return name


def are_different_files(first: str, second: str, same_root: bool = False) -> bool:
    """Whether two spellings of one name are known to mean different videos.

    Files that are on disk are told by their content, and others by their paths. Unless both paths start at the
    `same_root`, one may be the end of the other: `clips/0.mp4` can be `/data/clips/0.mp4`.
    """
    if first == second or not is_file_name(first) or not is_file_name(second):
        return False
    if is_on_disk(first) and is_on_disk(second):
        return content_id(Path(first)) != content_id(Path(second))
    first_parts = _parts_of(first)
    second_parts = _parts_of(second)
    if same_root:
        return first_parts != second_parts
    shared = min(len(first_parts), len(second_parts))
    return first_parts[-shared:] != second_parts[-shared:]


def name_clash(first: object, second: object) -> str:
    """The message for two files of one name."""
    return f"{first} and {second} have one name, so their features would too. {RENAME_ADVICE}"


def check_is_file(named: str, found: Path) -> None:
    """Refuse a file that was found by a video's name, if the dialogs name another file that is on disk too."""
    if is_on_disk(named) and are_different_files(named, str(found)):
        raise UserError(f"The dialogs name {named}, but {found} is another file of that name. {RENAME_ADVICE}")


def _as_path(file: str) -> PurePosixPath:
    return PurePosixPath(file.replace("\\", "/"))  # a table may have been written on Windows


def _parts_of(file: str) -> tuple[str, ...]:
    path = _as_path(file)
    return (*path.parent.parts, path.stem, path.suffix.lower())


def name_by_path(file: str) -> str:
    """A name for a video that only its folders tell from others: `trip__day_1__0` for `trip/day_1/0.mp4`."""
    path = _as_path(file)
    folders = [folder for folder in path.parent.parts if folder.strip("/.")]  # not the root, nor `..`
    return FOLDER_MARK.join([*folders, path.stem])


def find_videos(places: Iterable[Path]) -> dict[str, Path]:
    """The given files and the videos at any depth in the given folders, by name."""
    by_key: dict[str, list[Path]] = defaultdict(list)
    for path in _videos_at(places):
        by_key[video_key(path.stem)].append(path)
    return {paths[0].stem: _only_file(paths) for paths in by_key.values()}


def find_named(places: Iterable[Path], videos: Iterable[str]) -> dict[str, Path]:
    """The files of those of the videos that are there: by their names, or by `name_by_path` of their paths' ends."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    by_path: dict[str, list[Path]] = defaultdict(list)
    for path in _videos_at(places):
        by_name[video_key(path.stem)].append(path)
        name = path.stem
        for folder in reversed(path.absolute().parent.parts):
            name = f"{folder}{FOLDER_MARK}{name}"
            by_path[video_key(name)].append(path)
    found = {video: by_name[video_key(video)] or by_path[video_key(video)] for video in videos}
    return {video: _only_file(paths) for video, paths in found.items() if paths}


def find_among(folder: Path, videos: Iterable[str]) -> dict[str, Path]:
    """The files of those of the videos that the folder has, which must be some."""
    found = find_named([folder], videos)
    if not found:
        raise UserError(f"{folder} has none of these questions' videos.")
    return found


def _videos_at(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        yield from _videos_in(place) if place.is_dir() else [place]


def _only_file(paths: list[Path]) -> Path:
    """The file that all these paths lead to."""
    first, *others = paths
    for other in others:
        if other.resolve() != first.resolve():
            raise UserError(name_clash(first, other))
    return first


def find_sounds(folder: Path, named: dict[str, str]) -> dict[str, Path]:
    """Each video's sound file: where its table says, or else the only one at any depth in the folder that ends so."""
    by_name = defaultdict(list)
    if not all(map(is_on_disk, named.values())):
        for path in _files_in(folder, visited=set()):
            by_name[path.name].append(path)
    found = {}
    for video, file in named.items():
        paths = [Path(file)] if is_on_disk(file) else by_name[_as_path(file).name]
        if len(paths) > 1:
            paths = [path for path in paths if path.match(str(_as_path(file)))] or paths
        if len(paths) != 1:
            raise UserError(f"The sound of {video} is {file}, but {folder} has {len(paths)} files of that name.")
        found[video] = paths[0]
    return found


def _videos_in(folder: Path) -> list[Path]:
    """The folder's videos and pictures. Beside videos, a picture that shares its name is a thumbnail or a frame."""
    files = list(_files_in(folder, visited=set()))
    media = [path for path in files if is_file_name(path.name)]
    if not media:
        raise UserError(f"{folder} holds no videos or pictures ({' '.join(VIDEO_SUFFIXES + PICTURE_SUFFIXES)}).")
    others = [path.name for path in files if not is_file_name(path.name)]
    if others:
        log.info("%s: not taken for videos, by their extension: %s.", folder, some_of(others))
    if all(is_picture(path.name) for path in media):
        return media

    name_counts = Counter(video_key(path.stem) for path in media)
    taken = []
    left_out = []
    for path in media:
        if is_picture(path.name) and name_counts[video_key(path.stem)] > 1:
            left_out.append(path)
        else:
            taken.append(path)
    if left_out:
        log.warning("%s: left out pictures that have another file's name: %s.", folder, some_of(left_out))
    return taken


def _files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """The files at any depth, except hidden ones. Unlike `rglob`, it follows links to folders, each once."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files_in(path, visited)


def video_id(path: Path) -> str:
    """The id of a file's content, as `size-ends-whole`: its size, a checksum of both ends, and a hash of all of it.

    A record may have only the first two parts, so compare ids with `is_same_video` or `among_videos`.
    """
    whole = content_id(path)
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _END_BYTES))
        tail = file.read()
    return f"{size}-{zlib.crc32(head + tail):08x}-{whole}"


def is_same_video(first: str, second: str) -> bool:
    """Whether two ids are of one content, as far as both tell."""
    return bool(among_videos([first], [second]))


def among_videos(ids: Iterable[str], others: Iterable[str]) -> set[str]:
    """Those of the ids that are of the same content as one of the others."""
    known = set(others)
    known_ends = {_size_and_ends(other) for other in known}
    return {each for each in ids if each in known or each in known_ends or _size_and_ends(each) in known}


def _size_and_ends(video: str) -> str:
    return "-".join(video.split("-")[:2])
