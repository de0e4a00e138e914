"""Each video's features: finding their files, reading them, and resampling them for a model."""

import glob
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avdialog.config.settings import DatasetSettings, Settings, StreamSettings
from avdialog.data.arrays import (
    ARRAY_SUFFIXES,
    HDF5_SUFFIXES,
    Location,
    align,
    as_rows,
    checksum,
    open_hdf5,
    read_array,
    resample,
)
from avdialog.data.extracted import (
    TRANSCRIPT,
    FeaturesRecord,
    OriginCheck,
    Origins,
    Stream,
    check_made_from,
    check_one_version,
    check_towers,
    find_on_disk,
    read_record,
    recorded_video,
)
from avdialog.data.missing import MissingFeatures, where_to_put
from avdialog.dialog.question import Timeline
from avdialog.dialog.time import Stretch
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError, some_of
from avdialog.files.formats import file_state, fingerprint
from avdialog.files.videos import are_different_files, is_file_name, name_clash, video_key, video_name
from avdialog.tasks.task import FeatureLoader

log = logging.getLogger(__name__)

FEW_VIDEOS = 3  # so few may all be silent by chance


class _Entry(NamedTuple):
    """One video's features in a folder or an HDF5 file."""

    place: Path  # that folder or file
    video: str  # the name as it is spelled there
    location: Location


class StreamFiles:
    """The files of one stream. A video is taken from the first place that has it."""

    def __init__(self, name: str, stream: StreamSettings, root: Path, for_test: bool) -> None:
        self.name = name
        self.stream = stream
        before, _, after = stream.pattern.partition("{video}")
        suffixes = "|".join(map(re.escape, ARRAY_SUFFIXES))
        self._file_name = re.compile(f"{re.escape(before)}(.+?){re.escape(after)}(?i:{suffixes})?")

        self.places = self._places(root, for_test)
        self._entries: dict[str, list[_Entry]] = {}
        for place in self.places:
            entries = self._list_folder(place) if place.is_dir() else self._list_hdf5(place)
            for entry in entries:
                self._entries.setdefault(video_key(entry.video), []).append(entry)

    def find(self, video: str) -> Location | None:
        entries = _closest_spelling(video, self._entries.get(video_key(video), []))
        if not entries:
            return None
        locations = [entry.location for entry in entries if entry.place == entries[0].place]
        if len(locations) > 1:
            raise UserError(f"The video {video} has two files of {self.name}: {locations[0]} and {locations[1]}.")
        return locations[0]

    def has(self, video: str) -> bool:
        return video_key(video) in self._entries

    def _places(self, root: Path, for_test: bool) -> list[Path]:
        """The folders and HDF5 files to look in, in order: those that the settings name, then the usual ones."""
        main = self._named_places(self.stream.path, root)
        test = self._named_places(self.stream.test_path, root)
        if for_test:
            places = test + main
            endings = ["_testset", "", "_all"]
        else:
            places = main + test
            endings = ["", "_all", "_testset"]
        for ending in endings:
            for suffix in ("", *HDF5_SUFFIXES):
                places.append(root / f"{self.name}{ending}{suffix}")
        return [place for place in dict.fromkeys(places) if place.exists()]

    def _named_places(self, setting: str | None, root: Path) -> list[Path]:
        if not setting:
            return []
        path = str(Path(setting.replace("{features}", str(root))).expanduser())
        pattern = "*".join(glob.escape(part) for part in path.split("*"))  # `*` is the only wildcard
        matches = sorted(Path(match) for match in glob.glob(pattern))  # noqa: PTH207
        if not matches:
            log.info("%s, named for the stream %s, does not exist.", path, self.name)
        return matches

    def _list_folder(self, folder: Path) -> Iterator[_Entry]:
        depth = self.stream.pattern.count("/")  # a pattern may have folders, as `{video}/rgb.npy` does
        pattern_suffix = Path(self.stream.pattern).suffix
        for path in sorted(folder.glob("*/" * depth + "*")):
            match = self._file_name.fullmatch(path.relative_to(folder).as_posix())
            is_array = path.suffix.lower() in ARRAY_SUFFIXES or path.suffix == pattern_suffix
            if match and path.suffix and is_array:
                yield _Entry(folder, match[1], Location(path))

    def _list_hdf5(self, path: Path) -> Iterator[_Entry]:
        with open_hdf5(path) as file:
            if "ids" in file and "feat" in file:  # NExT-QA's layout: one array for all videos
                for index, video in enumerate(file["ids"][()].tolist()):
                    name = video.decode() if isinstance(video, bytes) else str(video)
                    yield _Entry(path, name, Location(path, index))
                return
            for key in file:
                match = self._file_name.fullmatch(key)
                if match:
                    yield _Entry(path, match[1], Location(path, key))


def _closest_spelling(video: str, entries: list[_Entry]) -> list[_Entry]:
    """Of the entries with a video's key, those that spell it the same, if any do: `7` is not `007` if both exist."""
    for spelling in (video, video_name(video)):
        same = [entry for entry in entries if entry.video == spelling]
        if same:
            return same
    return entries


class Features:
    """The streams of one dataset's videos, read one video at a time."""

    def __init__(
        self,
        streams: dict[str, StreamSettings],
        dataset: DatasetSettings,
        for_test: bool,
        video_files: Mapping[str, str] = {},
        carried: Mapping[str, FeatureLoader] = {},
    ) -> None:
        """`video_files` has each video's file as the dialogs name it, so that no other's features are read for it."""
        self.streams = streams
        self.root = dataset.features
        self.for_test = for_test
        self.video_files = video_files
        self.carried = carried  # by video, the features that the dialogs' own files hold
        self.files: dict[str, StreamFiles] = {}
        for name, stream in streams.items():
            if dataset.has_stream(name):
                self.files[name] = StreamFiles(name, stream, dataset.features, for_test)
        check_no_shared_features([self])

    def state(self, dialog: Dialog) -> list[object]:
        """What changes whenever reading the video's features might give something else."""
        if not self.files:
            return []
        if dialog.video in self.carried:  # they may come from any file, so only their content tells
            return [(name, _array_checksum(np.asarray(array))) for name, array in self.carried[dialog.video]().items()]
        locations = [files.find(dialog.video) for files in self.files.values()]
        state: list[object] = [location and (str(location), file_state(location.path)) for location in locations]
        file = self.file_of(dialog.video)
        if is_file_name(file):  # reading checks that the features are this file's
            found = find_on_disk(file, near=self.recorded_files([dialog.video]).get(dialog.video))
            state += [file, found and file_state(found)]
        return state

    def file_of(self, video: str) -> str:
        """The video's file as the dialogs name it, or else its bare name."""
        return self.video_files.get(video, video)

    def read(self, dialog: Dialog, problems: "Problems", any_width: bool = False) -> list[Stream]:
        """Each stream's features of the dialog's video. A stream that is absent or has a problem has no rows."""
        carried = None
        if dialog.video in self.carried and self.files:
            carried = self.carried[dialog.video]()

        streams = []
        records = {}
        for name, settings in self.streams.items():
            absent = Stream(np.empty((0, settings.width), np.float32))
            if name not in self.files:
                streams.append(absent)
                continue
            try:
                stream, location = self._read_stream(name, dialog.video, carried, any_width)
            except UserError as error:
                problems.broken.append(str(error))
                streams.append(absent)
                continue
            if location and stream.record:
                records[location.path] = stream.record
            if not len(stream.rows) and not settings.optional:
                problems.missing.setdefault(name, []).append(dialog.video)
            streams.append(stream)

        # No share of such files is tolerated, so they are not among the problems.
        for path, record in records.items():
            check_made_from(path, record, self.file_of(dialog.video))
        check_one_version(records)
        return streams

    def records(self, video: str) -> Iterator[tuple[Path, FeaturesRecord]]:
        """The video's files of features that `extract` wrote, each with its record."""
        for files in self.files.values():
            location = files.find(video)
            record = None
            with suppress(UserError):  # a damaged file is reported when its rows are read
                record = read_record(location.path) if location else None
            if location and record:
                yield location.path, record

    def recorded_files(self, videos: Iterable[str]) -> dict[str, Path]:
        """The files that the videos' features were extracted from, where those are recorded. They may be gone."""
        files = {video: recorded_video(path, record) for video, path, record in self._first_records(videos)}
        return {video: file for video, file in files.items() if file}

    def video_ids(self, videos: Iterable[str]) -> dict[str, str]:
        """The ids of those files."""
        return {video: record.source for video, _, record in self._first_records(videos)}

    def _first_records(self, videos: Iterable[str]) -> Iterator[tuple[str, Path, FeaturesRecord]]:
        for video in videos:
            for path, record in self.records(video):
                yield video, path, record
                break

    def _read_stream(
        self, name: str, video: str, carried: Mapping[str, np.ndarray] | None, any_width: bool
    ) -> tuple[Stream, Location | None]:
        settings = self.streams[name]
        location = self.files[name].find(video) if carried is None else None
        array = np.empty(0)
        record = None
        place = f"{name} of video {video}"
        if location:
            array = read_array(location, settings.key)
            record = read_record(location.path)
            place = str(location)
        elif carried is not None and name in carried:
            array = np.asarray(carried[name])

        if any_width and array.size:
            width = np.atleast_1d(array.squeeze()).shape[-1]
            settings = settings.model_copy(update={"width": width})
        rows = as_rows(array, place, name, settings)
        if record and record.times is not None and len(record.times) != len(rows):
            raise UserError(f"{place} is damaged: it has {len(rows)} rows and {len(record.times)} times.")
        is_as_extracted = record is not None and rows.shape == array.shape
        return Stream(rows, record, location.path if location and is_as_extracted else None), location

    def check_extracted(self, videos: Collection[str], extracted: Collection[str]) -> None:
        """Refuse to take features that are not there for a video's silence. A required stream is checked in reading.

        For a video with nothing in it, `extract` writes an empty file of the `extracted` streams. Other programs may
        write none, but then not for all videos, nor for all streams of one.
        """
        required = [files for files in self.files.values() if not files.stream.optional]
        videos = [video for video in videos if all(files.has(video) for files in required)]
        optional = {name: files for name, files in self.files.items() if files.stream.optional and files.places}
        for name, files in optional.items():
            missing = [video for video in videos if not files.has(video)]
            if missing and name in extracted:
                raise UserError(
                    f"{name} was never extracted from {len(missing)} of {len(videos)} videos ({some_of(missing)}). "
                    "`avdialog extract VIDEOS` does that, given the same --model or --run. If another program makes "
                    f"the stream, and no file for a video that lacks it, set extract.{name}=null."
                )
            if len(missing) == len(videos) > FEW_VIDEOS:
                others = ", ".join(other for other in self.files if other != name)
                raise UserError(
                    f"None of the {len(videos)} videos has a file of {name} in {some_of(files.places)}. "
                    f"{where_to_put(name, self.root, self.for_test)} "
                    f'To go without the stream, add "dataset.streams=[{others}]".'
                )
        if optional and len(optional) == len(self.files):
            without = [video for video in videos if not any(files.has(video) for files in optional.values())]
            if without:
                raise UserError(
                    f"{len(without)} of {len(videos)} videos have no features at all in {self.root}: "
                    f"{some_of(without)}. For a video that has none, write an empty file."
                )

    def without_files(self, videos: Collection[str]) -> "Problems":
        """The videos that have no file of a required stream. No file is read."""
        problems = Problems()
        for name, files in self.files.items():
            missing = [video for video in videos if not files.has(video)]
            if missing and not files.stream.optional:
                problems.missing[name] = missing
        return problems

    def describe(self, problems: "Problems", video_count: int, extractors: Collection[str] = ()) -> str:
        """The problems in words, with what to do about them."""
        lines = []
        if problems.missing:
            places = {name: files.places for name, files in self.files.items()}
            missing = MissingFeatures(problems.missing, video_count, self.root, places, self.for_test)
            lines.append(missing.describe(extractors))
        if problems.broken:
            lines.append(f"{len(problems.broken)} feature files cannot be used:")
            lines.extend(f"  {message}" for message in problems.broken[:10])
        return "\n".join(lines)


def check_no_shared_features(splits: Iterable[Features]) -> None:
    """Refuse two video files, of one split or of several, that would be read from the same features."""
    claims: dict[Location, list[str]] = {}  # the video files that each place in a features file would stand for
    for features in splits:
        for video, file in features.video_files.items():
            if not is_file_name(file):
                continue
            for stream_files in features.files.values():
                location = stream_files.find(video)
                if location:
                    claims.setdefault(location, []).append(file)
    for files in claims.values():
        for first, second in itertools.combinations(files, 2):
            if are_different_files(first, second):
                raise UserError(name_clash(first, second))


class Problems:
    """What is wrong with a split's features, gathered so that all is reported at once."""

    def __init__(self) -> None:
        self.missing: dict[str, list[str]] = {}  # the videos that lack each stream
        self.broken: list[str] = []  # a message for each file that cannot be used

    def __len__(self) -> int:
        return len(self.broken) + sum(len(videos) for videos in self.missing.values())


def _array_checksum(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, array.dtype.name, checksum(array)


class VideoRows(NamedTuple):
    """The features of one video that a model reads, for each stream."""

    rows: list[np.ndarray]
    original_lengths: list[int]  # the numbers of rows before resampling
    files: list[Path | None]  # where a store reads the rows; None for those that it must hold itself
    timeline: Timeline | None  # as far as `extract` recorded it
    origins: Origins  # of the streams that the video has
    id: str  # of the features' content before resampling, so that it is the same for any model
    # For a question with a time: the stretch that the rows are of, and what is said in it, if a model reads that.
    stretch: Stretch | None = None
    transcript: str | None = None


def keep_rows(streams: list[Stream], settings: Settings, stretch: Stretch | None = None) -> VideoRows:
    """Resample a video's or a stretch's streams to the rows that a model reads, in a store or a conversation."""
    by_name = dict(zip(settings.streams, streams, strict=True))
    # A video-language backbone's tokens are kept whole, and do not count as the shortest stream.
    resampled_names = [name for name in by_name if name not in settings.native_streams]
    resampled = align([by_name[name].rows for name in resampled_names], settings.input.rows, settings.input.alignment)
    kept = {name: stream.rows for name, stream in by_name.items()}
    kept.update(zip(resampled_names, resampled, strict=True))

    # Tokens and stretches are many, so they stay in their files. A video's few other rows load faster from a store.
    files = []
    for name, stream in by_name.items():
        is_large = stretch is not None or name in settings.native_streams
        files.append(stream.file if is_large and 0 < len(kept[name]) == len(stream.rows) else None)

    origins: Origins = {}
    for name, stream in by_name.items():
        if stream.record:
            origins[name] = stream.record.origin
        elif len(stream.rows):
            origins[name] = None
    check_towers(origins, settings)

    rows = list(kept.values())
    timeline = _recorded_timeline([stream.record for stream in streams], rows)
    lengths = [len(stream.rows) for stream in streams]
    return VideoRows(rows, lengths, files, timeline, origins, _features_id(by_name), stretch)


def _features_id(streams: Mapping[str, Stream]) -> str:
    content = {}
    for name, (rows, record, _) in streams.items():
        content[name] = [_array_checksum(rows), record and (record.seconds, record.times)]
    return fingerprint(content)


def _recorded_timeline(records: list[FeaturesRecord | None], kept_rows: list[np.ndarray]) -> Timeline | None:
    durations = [record.seconds for record in records if record]
    if not durations or not durations[0]:
        return None
    row_times: list[list[float] | None] = []
    for record, rows in zip(records, kept_rows, strict=True):
        if record and record.times:
            row_times.append(resample(np.array(record.times), len(rows)).tolist())
        else:
            row_times.append(None)
    return Timeline(durations[0], row_times)


Transcripts = dict[str, tuple[Path, FeaturesRecord]]  # by video: its file, and the record that holds the text


def read_transcripts(videos: Collection[str], features: Features) -> tuple[Transcripts, Origins]:
    """The videos' transcripts, and what made them."""
    folder = features.root / TRANSCRIPT
    entries: dict[str, list[_Entry]] = {}
    for path in sorted(folder.glob("[!.]*.json")):
        entries.setdefault(video_key(path.stem), []).append(_Entry(folder, path.stem, Location(path)))
    missing = [video for video in videos if video_key(video) not in entries]
    if missing:
        raise UserError(
            f"{folder} has no transcript of {len(missing)} of {len(videos)} videos ({some_of(missing)}). "
            "`avdialog extract --streams transcript` makes them."
        )

    transcripts = {}
    origin_check = OriginCheck()
    for video in videos:
        path = _closest_spelling(video, entries[video_key(video)])[0].location.path
        record = FeaturesRecord.read(path)
        check_made_from(path, record, features.file_of(video))
        check_one_version({path: record} | dict(features.records(video)))
        origin_check.add(f"the video {video}", {TRANSCRIPT: record.origin})
        transcripts[video] = path, record
    return transcripts, origin_check.origins
