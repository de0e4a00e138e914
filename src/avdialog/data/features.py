"""Each video's streams: finding their files, reading them, keeping the rows that a model reads, and their origins."""

import glob
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from avdialog.config.settings import DatasetSettings, Settings, StreamSettings
from avdialog.data.arrays import (
    ARRAY_SUFFIXES,
    HDF5_SUFFIXES,
    Location,
    align,
    as_rows,
    open_hdf5,
    read_array,
    resample,
)
from avdialog.dialog.media import Timeline
from avdialog.errors import UserError, some_of
from avdialog.files.extracted import TRANSCRIPT, Origin, Stream, describe_origin, read_record
from avdialog.files.videos import PICTURE_SUFFIXES, video_key
from avdialog.tasks.base import Dialog, names_a_video

log = logging.getLogger(__name__)


Origins = dict[str, Origin | None]  # by stream; None for features from elsewhere


class StreamFiles:
    """The files of one stream. A video is taken from the first place that has it."""

    def __init__(self, name: str, stream: StreamSettings, root: Path, for_test: bool) -> None:
        self.name = name
        self.stream = stream
        before, _, after = stream.pattern.partition("{video}")
        suffixes = "|".join(map(re.escape, ARRAY_SUFFIXES))
        self._file_name = re.compile(f"{re.escape(before)}(.+?){re.escape(after)}(?i:{suffixes})?")
        self.places = self._places(root, for_test)
        self._found: dict[str, list[tuple[Path, str, Location]]] = {}
        for place in self.places:
            for video, location in self._list(place):
                self._found.setdefault(video_key(video), []).append((place, video, location))

    def find(self, video: str) -> Location | None:
        if video not in self._found and video.lower().endswith(PICTURE_SUFFIXES):
            video = PureWindowsPath(video).stem
        found = self._found.get(video_key(video), [])
        found = [entry for entry in found if entry[1] == video] or found
        rivals = [location for place, _, location in found if place == found[0][0]]
        if len(rivals) > 1:
            raise UserError(f"The video {video} has two files of {self.name}: {rivals[0]} and {rivals[1]}.")
        return rivals[0] if rivals else None

    def _places(self, root: Path, for_test: bool) -> list[Path]:
        def named(pattern: str | None) -> list[Path]:
            if not pattern:
                return []
            path = str(Path(pattern.replace("{features}", str(root))).expanduser())
            matches = sorted(map(Path, glob.glob("*".join(map(glob.escape, path.split("*"))))))  # noqa: PTH207
            if not matches:
                log.info("%s, named for the stream %s, does not exist.", path, self.name)
            return matches

        def usual(*endings: str) -> list[Path]:
            return [root / f"{self.name}{ending}{suffix}" for ending in endings for suffix in ("", *HDF5_SUFFIXES)]

        main, test = named(self.stream.path), named(self.stream.test_path)
        if for_test:
            places = [*test, *main, *usual("_testset", "", "_all")]
        else:
            places = [*main, *test, *usual("", "_all", "_testset")]
        return [place for place in dict.fromkeys(places) if place.exists()]

    def _list(self, place: Path) -> Iterator[tuple[str, Location]]:
        if place.is_dir():
            for path in sorted(place.glob("/".join("*" for _ in self.stream.pattern.split("/")))):
                match = self._file_name.fullmatch(path.relative_to(place).as_posix())
                is_array = path.suffix.lower() in ARRAY_SUFFIXES or path.suffix == Path(self.stream.pattern).suffix
                if match and path.suffix and is_array:
                    yield match[1], Location(path)
            return
        with open_hdf5(place) as file:
            if "ids" in file and "feat" in file:
                for index, video in enumerate(file["ids"][()].tolist()):
                    yield video.decode() if isinstance(video, bytes) else str(video), Location(place, index)
            else:
                yield from ((m[1], Location(place, key)) for key in file if (m := self._file_name.fullmatch(key)))


class Features:
    """The streams of one dataset's videos, read one video at a time."""

    def __init__(self, streams: dict[str, StreamSettings], dataset: DatasetSettings, for_test: bool) -> None:
        self.streams = streams
        self.root = dataset.features
        self.files = {
            name: StreamFiles(name, stream, dataset.features, for_test)
            for name, stream in streams.items()
            if dataset.has_stream(name)
        }

    def signature(self, dialog: Dialog) -> list[tuple[str, int, int] | None]:
        """The names, sizes and times of a video's files."""
        locations = [None if dialog.features else files.find(dialog.video) for files in self.files.values()]
        return [location and _file_signature(location) for location in locations]

    def read(self, dialog: Dialog, problems: "Problems", any_width: bool = False) -> list[Stream]:
        """Every stream's rows; none for a stream that is absent or has a problem."""
        carried = dialog.features() if dialog.features and self.files else None
        streams = []
        for name, stream in self.streams.items():
            rows, record = np.empty((0, stream.width), np.float32), None
            if name in self.files:
                try:
                    if carried is not None:
                        array, place = np.asarray(carried.get(name, rows)), f"{name} of video {dialog.video}"
                    else:
                        location = self.files[name].find(dialog.video)
                        array, place = read_array(location, stream.key) if location else rows, str(location)
                        record = read_record(location.path) if location else None
                    if any_width and array.size:
                        stream = stream.model_copy(update={"width": np.atleast_1d(array.squeeze()).shape[-1]})
                    rows = as_rows(array, place, name, stream)
                    if record and record.times is not None and len(record.times) != len(rows):
                        raise UserError(f"{place} is damaged: it has {len(rows)} rows and {len(record.times)} times.")
                    if not len(rows) and not stream.optional:
                        problems.missing.setdefault(name, []).append(dialog.video)
                except UserError as error:
                    problems.broken.append(str(error))
            streams.append(Stream(rows, record))
        return streams

    def describe(self, problems: "Problems", video_count: int, extractors: Collection[str] = ()) -> str:
        if any(not any(map(names_a_video, videos)) for videos in problems.missing.values()):
            return "No column is known to name the videos. Say which does, with dataset.columns.video."
        lines = []
        for name, videos in problems.missing.items():
            places = ", ".join(map(str, self.files[name].places)) or f"{self.root / name}, which does not exist"
            advice = (
                f"To mask the stream for them, set streams.{name}.optional=true."
                if len(videos) < video_count
                else f"Are these the right videos? streams.{name}.path and .test_path name other folders."
            )
            lines.append(
                f"{name}: {len(videos)} of {video_count} videos have a missing or empty file ({some_of(videos)}). "
                f"Looked in {places}. {advice}"
            )
        if problems.missing.keys() & extractors:
            lines.append(
                "A video's name must be its file's. `avdialog extract VIDEOS` makes the features, "
                "given the same --model or --run."
            )
        elif problems.missing:
            lines.append("docs/data.md says where to get features; the presets mixer_text and bart_text need none.")
        if problems.broken:
            lines.append(f"{len(problems.broken)} feature files cannot be used:")
            lines.extend(f"  {message}" for message in problems.broken[:10])
        return "\n".join(lines)


class Problems:
    """What is wrong with a split's features, gathered so that all is reported at once."""

    def __init__(self) -> None:
        self.missing: dict[str, list[str]] = {}
        self.broken: list[str] = []

    def __len__(self) -> int:
        return len(self.broken) + sum(map(len, self.missing.values()))


def _file_signature(location: Location) -> tuple[str, int, int] | None:
    try:
        status = location.path.stat()
    except OSError:  # a dangling link; reading reports it
        return None
    return f"{location.path.parent.name}/{location.path.name}", status.st_size, status.st_mtime_ns


class VideoRows(NamedTuple):
    """The rows of one video that a model reads."""

    rows: list[np.ndarray]
    original_lengths: list[int]
    timeline: Timeline | None  # as far as `extract` recorded it
    origins: Origins  # of the streams that the video has


def keep_rows(streams: list[Stream], settings: Settings) -> VideoRows:
    """Resample a video's streams to the rows that a model reads, for a store and a conversation alike."""
    is_video = [name == settings.video_stream for name in settings.streams]  # a backbone's own tokens are kept whole
    others = [rows[:0] if whole else rows for (rows, _), whole in zip(streams, is_video, strict=True)]
    kept = align(others, settings.input.rows, settings.input.alignment)
    if settings.video_stream:
        kept[is_video.index(True)] = streams[is_video.index(True)].rows
    times = [
        resample(np.array(record.times), len(rows)).tolist() if record and record.times else None
        for (_, record), rows in zip(streams, kept, strict=True)
    ]
    duration = next((record.seconds for _, record in streams if record), None)
    origins = {
        name: record.origin if record else None
        for name, (rows, record) in zip(settings.streams, streams, strict=True)
        if record or len(rows)
    }
    if settings.video_stream in origins:
        _check_tower(origins[settings.video_stream], settings)
    return VideoRows(kept, [len(rows) for rows, _ in streams], Timeline(duration, times) if duration else None, origins)


def tower_origin(settings: Settings) -> Origin | None:
    """What the tokens of a video-language backbone must have been made by, with the model by its last name."""
    if not settings.video_stream:
        return None
    tower = settings.extractors[settings.video_stream]
    return tower.model_dump(include={"kind", "frames", "size", "pool"}) | {"model": Path(tower.model).name}


def _check_tower(found: Origin | None, settings: Settings) -> None:
    """Refuse other tokens, for which the prompt would state the wrong frames, or which the backbone cannot read."""
    if not found or found | {"model": Path(found["model"]).name} != tower_origin(settings):
        raise UserError(
            f"The stream {settings.video_stream} holds {describe_origin(found)}, and the settings ask for "
            f"{describe_origin(tower_origin(settings))}. Give `extract` the same settings as `train`."
        )


class OriginCheck:
    """A check that no stream mixes features of two origins."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._first_seen: dict[str, str] = {}

    def add(self, place: str, origins: Origins) -> None:
        for name, origin in origins.items():
            first = self._first_seen.setdefault(name, place)
            if self.origins.setdefault(name, origin) != origin:
                raise UserError(
                    f"The stream {name} mixes two kinds of features: {first} has "
                    f"{describe_origin(self.origins[name])}, and {place} has {describe_origin(origin)}."
                )


def with_transcripts(dialogs: list[Dialog], features: Path) -> tuple[list[Dialog], Origins]:
    """The dialogs with each video's transcript in place of its caption, and what made the transcripts."""
    folder = features / TRANSCRIPT
    files = {video_key(path.stem): path for path in folder.glob("[!.]*.json")}
    videos = dict.fromkeys(dialog.video for dialog in dialogs)
    if missing := [video for video in videos if video_key(video) not in files]:
        raise UserError(
            f"{folder} has no transcript of {len(missing)} of {len(videos)} videos ({some_of(missing)}). "
            "`avdialog extract --streams transcript` makes them."
        )
    records = {video: record for video in videos if (record := read_record(files[video_key(video)]))}
    found = OriginCheck()
    for video, record in records.items():
        found.add(f"the video {video}", {TRANSCRIPT: record.origin})
    changed = [replace(dialog, caption=records[dialog.video].text or "", summary="") for dialog in dialogs]
    return changed, found.origins
