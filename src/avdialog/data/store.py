"""A split's store: its dialogs, and each clip's rows once, ready for any model.

A clip is what a question is given: a whole video, or for a question with a time, a stretch of one. A video model's
tokens and a stretch's rows stay in the files that they were extracted to, and the store only points to them.
"""

import logging
import pickle
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
from pydantic import Field

from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import Settings, Split, StreamSettings
from avdialog.data.arrays import LazyRows, checksum, resample, row_indices
from avdialog.data.extracted import OriginCheck, Origins, Stream, check_towers
from avdialog.data.features import (
    Features,
    Problems,
    Transcripts,
    VideoRows,
    check_no_shared_features,
    keep_rows,
    read_transcripts,
)
from avdialog.data.stretches import (
    ExtractStretches,
    clips_by_video,
    duration_from_row_rate,
    read_stretches,
    whole_video,
)
from avdialog.dialog.question import Media, Timeline
from avdialog.dialog.time import Stretch
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import locked, remove_temporary_files, replacing, write_json
from avdialog.files.formats import NewerFormatError, file_state, fingerprint, read_pickle
from avdialog.files.text import read_own_json
from avdialog.files.videos import video_key
from avdialog.progress import progress_bar
from avdialog.records import Record
from avdialog.tasks import get_task
from avdialog.tasks.task import WITHOUT_SOUND, Task

log = logging.getLogger(__name__)

# A video as the streams that a trained run reads, and when their rows are.


class StreamMedia(Media):
    """Rows of features by stream. Those of a store are read only when they are used."""

    def __init__(
        self, rows: Mapping[str, np.ndarray], stretch: Stretch | None = None, timeline: Timeline | None = None
    ) -> None:
        self._rows = rows
        self._stretch = stretch or Stretch(0, 0)
        self._timeline = timeline

    @property
    def inputs(self) -> list[str]:
        return list(self._rows)

    def replaced(self, inputs: Collection[str], other: Media | None) -> "StreamMedia":
        rows = dict(self._rows)
        replacements = dict(zip(other.inputs, other.streams(), strict=True)) if other else {}
        for name in inputs:
            if len(replacements.get(name, ())):
                # As many rows as before, so that only their content changes.
                rows[name] = resample(replacements[name], len(rows[name]))
            else:
                rows[name] = rows[name][:0]
        return StreamMedia(rows, self._stretch, self._timeline)

    def streams(self) -> list[np.ndarray]:
        return list(self._rows.values())

    def stretch(self) -> Stretch:
        return self._stretch

    def timeline(self) -> Timeline | None:
        return self._timeline


def make_timeline(
    streams: Sequence[StreamSettings],
    kept: Sequence[int],
    original: Sequence[int],
    duration: float | None,
    recorded: Timeline | None = None,
) -> Timeline | None:
    """When a video's rows are, given how many each stream has `kept` of its `original` ones.

    Times that `extract` `recorded` come first. Other rows are spread evenly over the video's `duration`.
    """
    if recorded:
        duration = recorded.duration
    elif not duration:
        duration = duration_from_row_rate(streams, original)
    if not duration:
        return None

    row_times: list[list[float] | None] = []
    for index, stream in enumerate(streams):
        if not stream.timed or not kept[index]:
            row_times.append(None)
        elif recorded and recorded.row_times[index]:
            row_times.append(recorded.row_times[index])
        else:
            middles = row_indices(original[index], kept[index]) + 0.5
            row_times.append((middles / original[index] * duration).tolist())
    return Timeline(duration, row_times)


# The store's files.
#
# store-<hash>/manifest.json   a `Manifest`
# store-<hash>/dialogs.pkl     built-in types only
# store-<hash>/<stream>.f32    little-endian float32 rows, one clip after another, but for those that stay elsewhere
# store-<hash>/checked.json    the files' sizes and times when their checksums last held; optional

MANIFEST = "manifest.json"
DIALOGS = "dialogs.pkl"
CHECKED = "checked.json"


class Manifest(Record):
    """What a store holds, and what it was made from."""

    format = "store"

    shaped_by: dict[str, Any]  # the settings that decide its content. Their hash names its folder.
    inputs: str  # a hash of the dialogs and of their files' states: while that holds, the store is up to date
    widths: dict[str, int]  # by stream
    origins: Origins
    features: str  # the id of all its videos' features, as they were before resampling
    checksums: dict[str, int]  # of its own files
    elsewhere: dict[str, list[int] | None] = Field(default_factory=dict)  # the states of other files that it reads


class Extent(NamedTuple):
    """Where one clip's rows of a stream are: in the store's file of that stream, or else in a `file` of their own."""

    first_row: int
    kept_rows: int
    original_rows: int  # in the video's own file of features
    file: str | None = None
    checksum: int = 0  # of the rows in that file


class Store:
    """An open store. No rows are read until they are used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder / MANIFEST)
        self.widths = self.manifest.widths
        self.origins = self.manifest.origins
        content = read_pickle(folder / DIALOGS)
        self.dialogs = [
            Dialog(video, tuple(Turn(*turn) for turn in turns), caption, summary, first_asked)
            for video, turns, caption, summary, first_asked in content["dialogs"]
        ]
        self.extents = {clip: [Extent(*each) for each in streams] for clip, streams in content["extents"].items()}
        self.timelines = {clip: Timeline(*recorded) for clip, recorded in content["timelines"].items()}
        # Only the clips of questions with times have these.
        self.stretches = {clip: Stretch(*stretch) for clip, stretch in content.get("stretches", {}).items()}
        self.transcripts: dict[str, str] = content.get("transcripts", {})

    def __reduce__(self) -> tuple[Callable[[Path, str], "Store"], tuple[Path, str]]:
        """A worker process maps the arrays again, instead of copying them."""
        return _opened_again, (self.folder, self.manifest.features)

    def media(self, clip: str, timeline: Timeline | None = None) -> StreamMedia:
        rows = dict(zip(self.widths, self.rows(clip), strict=True))
        seconds = self.timelines[clip].duration if clip in self.timelines else 0
        return StreamMedia(rows, self.stretches.get(clip, Stretch(0, seconds)), timeline)

    def rows(self, clip: str) -> list[np.ndarray]:
        """The clip's rows of each stream."""
        rows = []
        for array, extent in zip(self._arrays, self.extents[clip], strict=True):
            if extent.file:
                shape = extent.kept_rows, array.shape[1]
                rows.append(cast(np.ndarray, LazyRows(Path(extent.file), shape, extent.checksum)))
            else:
                rows.append(array[extent.first_row : extent.first_row + extent.kept_rows])
        return rows

    def absent_counts(self) -> dict[str, int]:
        """How many clips lack each stream."""
        counts = {}
        for index, name in enumerate(self.widths):
            counts[name] = sum(extents[index].kept_rows == 0 for extents in self.extents.values())
        return counts

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        arrays = []
        for name, width in self.widths.items():
            path = self.folder / f"{name}.f32"
            flat = np.memmap(path, "<f4", "r") if path.stat().st_size else np.empty(0, "<f4")
            arrays.append(np.asarray(flat).reshape(-1, width))
        return arrays


def _opened_again(folder: Path, features: str) -> Store:
    store = Store(folder)
    if store.manifest.features != features:
        raise UserError(f"{folder} has been rebuilt from other features since this command began.")
    return store


def as_built_in_types(dialog: Dialog) -> tuple[object, ...]:
    """A dialog as it is pickled and hashed."""
    return dialog.video, [tuple(turn) for turn in dialog.turns], dialog.caption, dialog.summary, dialog.first_asked


def data_id(dialogs: Iterable[Dialog], *beside: object) -> str:
    """The id of what a model is shown or scored against: the dialogs, and the content of all that is `beside` them."""
    return fingerprint([[as_built_in_types(dialog) for dialog in dialogs], *beside])


def write_store(
    folder: Path,
    dialogs: list[Dialog],
    clips: Iterable[tuple[str, VideoRows]],
    widths: dict[str, int],
    shaped_by: dict[str, Any],
    inputs: str,
) -> None:
    """Write a store, with one clip's rows in memory at a time."""
    folder.mkdir()
    extents: dict[str, list[Extent]] = {}
    timelines = {}
    stretches = {}
    transcripts = {}
    features_ids = {}
    origins = Origins()
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.f32").open("wb")) for name in widths]
        for clip, kept in clips:
            features_ids[clip] = kept.id
            origins |= kept.origins
            if kept.timeline:
                timelines[clip] = tuple(kept.timeline)
            if kept.stretch:
                stretches[clip] = tuple(kept.stretch)
            if kept.transcript is not None:
                transcripts[clip] = kept.transcript
            streams = zip(files, kept.rows, kept.original_lengths, kept.files, strict=True)
            extents[clip] = [_add_rows(*stream) for stream in streams]
    content = {
        "dialogs": [as_built_in_types(dialog) for dialog in dialogs],
        "extents": {clip: [tuple(extent) for extent in streams] for clip, streams in extents.items()},
        "timelines": timelines,
        "stretches": stretches,
        "transcripts": transcripts,
    }
    with (folder / DIALOGS).open("wb") as file:
        pickle.dump(content, file, protocol=5)

    elsewhere = [extent.file for streams in extents.values() for extent in streams if extent.file]
    manifest = Manifest(
        shaped_by=shaped_by,
        inputs=inputs,
        widths=widths,
        origins=origins,
        features=fingerprint(features_ids),
        checksums={path.name: _file_checksum(path) for path in sorted(folder.iterdir())},
        elsewhere={file: file_state(Path(file)) for file in elsewhere},
    )
    manifest.write(folder / MANIFEST)
    write_json(folder / CHECKED, _states_of(folder, manifest.checksums))


def _add_rows(store_file: IO[bytes], rows: np.ndarray, original_length: int, own_file: Path | None) -> Extent:
    """Write the rows, unless they have a file of their own."""
    if own_file:
        return Extent(0, len(rows), original_length, str(own_file), checksum(rows))
    first_row = store_file.tell() // (4 * rows.shape[1])  # a float32 has 4 bytes
    store_file.write(rows.astype("<f4", copy=False).tobytes())
    return Extent(first_row, len(rows), original_length)


def check_store(folder: Path) -> None:
    """Raise unless the store is whole. Unchanged files are not read again."""
    manifest = Manifest.read(folder / MANIFEST)
    for file, state in manifest.elsewhere.items():
        if file_state(Path(file)) != state:
            raise UserError(f"{file} has changed or is gone.")
    names = [DIALOGS, *(f"{stream}.f32" for stream in manifest.widths)]
    states = _states_of(folder, names)
    with suppress(UserError):
        if read_own_json(folder / CHECKED) == states:
            return
    for name in names:
        if states[name] is None or _file_checksum(folder / name) != manifest.checksums.get(name):
            raise UserError(f"{name} is damaged.")
    with suppress(OSError, UserError):  # a store that is read-only is checked at every start
        write_json(folder / CHECKED, states)


def _states_of(folder: Path, names: Iterable[str]) -> dict[str, list[int] | None]:
    return {name: file_state(folder / name) for name in [MANIFEST, *names]}


def _file_checksum(path: Path) -> int:
    so_far = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            so_far = zlib.crc32(block, so_far)
    return so_far


# Making a split's store, or finding it made and still true.


class Source:
    """A split's dialogs and feature files."""

    def __init__(self, settings: Settings, split: Split | Task) -> None:
        """Read a split of `settings.dataset`, or any task."""
        self.task = split if isinstance(split, Task) else get_task(settings.dataset, split)
        self.settings = settings
        self.dataset = self.task.settings
        self.split = self.task.split
        self.path = self.task.source or Path()
        self.dialogs = self.task.dialogs()
        video_files = {dialog.video: self.task.video_file(dialog.video) for dialog in self.dialogs}
        self.features = Features(settings.streams, self.dataset, self.split == "test", video_files, self.task.features)
        self.transcripts: Transcripts = {}
        self.transcribed_by: Origins = {}
        if self.dataset.transcripts:
            self.transcripts, self.transcribed_by = read_transcripts(video_files, self.features)
            self.dialogs = list(map(self._with_transcript, self.dialogs))
        self.videos = {dialog.video: dialog for dialog in self.dialogs}

    @property
    def has_times(self) -> bool:
        return any(turn.is_timed for dialog in self.dialogs for turn in dialog.turns)

    def _with_transcript(self, dialog: Dialog) -> Dialog:
        _, record = self.transcripts[dialog.video]
        return replace(dialog, caption=record.text or "", summary="")

    def check_extracted(self) -> None:
        """Refuse videos whose optional streams are absent for another reason than that they have none."""
        videos = [video for video in self.videos if video not in self.task.features]
        readable = [video for video in videos if video not in self.task.corrupt_videos]
        self.features.check_extracted(readable, self.settings.extract)

    def read_clips(
        self, extract: ExtractStretches | None = None, verb: str = "Reading"
    ) -> Iterator[tuple[str, VideoRows]]:
        """The aligned rows of each readable video's clips. At the end, raise for all the others at once.

        `verb` is for the progress bar.
        """
        self.check_has_streams()
        clips = clips_by_video(self.dialogs)
        problems = Problems()
        origins = OriginCheck()
        unreadable = 0
        for video, dialog in progress_bar(f"{verb} {self.split}", "video", self.videos.items()):
            known = len(problems)
            streams = self.features.read(dialog, problems)
            if len(problems) > known:
                unreadable += 1
                continue
            for clip, kept in self._rows_of(video, streams, clips[video], extract):
                origins.add(f"the video {video}", kept.origins)
                yield clip, kept._replace(origins=origins.origins)  # with weights, if any video so far has them
        if unreadable:
            report = self._report(problems)
            if self.task.file_split != "train" or unreadable > self.dataset.max_unreadable * len(self.videos):
                raise UserError(report)
            log.warning(report)

    def check_has_streams(self) -> None:
        """Refuse a stream that no video has, before the other streams' files take minutes to read."""
        if self.task.features:
            return
        problems = self.features.without_files(self.videos)
        if any(len(videos) == len(self.videos) for videos in problems.missing.values()):
            raise UserError(self._report(problems))
        absent = [name for name, files in self.features.files.items() if not files.places]
        if absent:
            raise UserError(
                f"{self.features.root / absent[0]} does not exist, so no video of {self.path} has the stream "
                f"{absent[0]}. Put its files there, or to go without it, add `streams.{absent[0]}=null`."
            )

    def _report(self, problems: Problems) -> str:
        described = self.features.describe(problems, len(self.videos), self.settings.extract)
        return f"The features of {self.path} are not all usable.\n{described}"

    def _rows_of(
        self, video: str, streams: list[Stream], clips: dict[str, Dialog], extract: ExtractStretches | None
    ) -> Iterator[tuple[str, VideoRows]]:
        if video in clips:
            yield video, keep_rows(streams, self.settings)
        timed = {clip: dialog for clip, dialog in clips.items() if clip != video}
        if timed:
            whole = whole_video(
                video, streams, self.features, self.transcripts, self.task.listed_seconds.get(video_key(video))
            )
            yield from read_stretches(whole, timed, self.settings, extract)

    def store(self, extract: ExtractStretches | None = None) -> Store:
        """The split's store, written now unless it is there and up to date. Questions with times need `extract`."""
        if self.task.sound_files:
            raise UserError(
                f"{self.path} has its sound in files of their own ({some_of(self.task.sound_files.values(), 3)}), "
                f"which only a --pretrained model is given. Features are made from the videos alone. {WITHOUT_SOUND}"
            )
        shape = self._shape()
        states = [self.features.state(dialog) for dialog in self.videos.values()]
        if self.has_times:
            # These decide what a stretch holds.
            states.append([self.task.listed_seconds, [record.as_json() for _, record in self.transcripts.values()]])
        inputs = data_id(self.dialogs, states)
        folder = self.settings.processed / f"store-{fingerprint(shape)}"
        if not _is_current(folder, inputs, announce=True):
            with locked(folder, wait=True):
                if not _is_current(folder, inputs, announce=False):  # another process may have made it
                    self._write(folder, shape, inputs, extract)

        store = Store(folder)
        check_towers(store.origins, self.settings)  # it may have been written for another backbone
        for name, masked in store.absent_counts().items():
            if masked and name in self.features.files:
                level = logging.WARNING if masked == len(store.extents) else logging.INFO
                log.log(level, "%s: %s is masked for %d of %d videos.", self.path, name, masked, len(store.extents))
        return store

    def _shape(self) -> dict[str, Any]:
        """All that decides a store's content, apart from what its files hold. Its hash names the store."""
        settings = self.settings
        dataset = values_in(self.dataset, Scope.STORE)
        if self.split == "test" and self.dataset.may_test_all_turns:
            dataset["test_turns"] = self.dataset.test_turns
        if self.task.limit:  # so that it never takes the place of the whole split's
            dataset["limit"] = self.task.limit
        streams = []
        for name, stream in settings.streams.items():
            values = values_in(stream, Scope.STORE)
            del values["token"]  # that is the model's
            streams.append([name, values])
        return {
            "source": str(self.path),
            "split": self.task.file_split,
            "dataset": dataset,
            "streams": streams,
            "input": values_in(settings.input, Scope.STORE),
            "kept_whole": settings.native_streams,
        }

    def _write(self, folder: Path, shape: dict[str, Any], inputs: str, extract: ExtractStretches | None) -> None:
        widths = {name: stream.width for name, stream in self.settings.streams.items()}
        verb = "Extracting the stretches of" if self.has_times and self.settings.extract else "Reading"
        remove_temporary_files(folder.parent, folder.name)
        with replacing(folder) as temporary:
            write_store(temporary, self.dialogs, self.read_clips(extract, verb), widths, shape, inputs)
            shutil.rmtree(folder, ignore_errors=True)


def _is_current(folder: Path, inputs: str, announce: bool) -> bool:
    if not folder.exists():
        return False
    try:
        if Manifest.read(folder / MANIFEST).inputs != inputs:
            raise UserError("its inputs have changed.")
        check_store(folder)
    except NewerFormatError:
        raise
    except UserError as error:
        if announce:
            log.info("Rebuilding %s: %s", folder, error)
        return False
    return True


def training_tasks(settings: Settings, split: Split) -> dict[str, Task]:
    """The training or validation split of each dataset that has one, by the dataset's name."""
    tasks = {name: get_task(dataset, split) for name, dataset in settings.datasets.items()}
    return {name: task for name, task in tasks.items() if task.source}


def present_splits(settings: Settings, only: Split | None = None) -> list[Task]:
    """The named split, or every one whose file is there, with each edition of the test split as one of its own."""
    splits: list[Split] = ["train", "val"]
    tasks = [get_task(dataset, split) for dataset in settings.datasets.values() for split in splits]
    tasks += get_task(settings.dataset, "test").editions()
    wanted = [task for task in tasks if only in (None, task.split)]
    present = [task for task in wanted if task.exists()]
    absent = [str(task.source) for task in wanted if task.source and not task.exists()]
    if present and absent:
        log.info("Leaving out what does not exist: %s.", ", ".join(dict.fromkeys(absent)))
    return present or wanted[:1]  # with nothing there, reading the first says what to do


def preprocess(
    settings: Settings, split: Split | None = None, store: Callable[[Source], Store] = Source.store
) -> Iterator[tuple[Source, Store]]:
    sources = [Source(settings, task) for task in present_splits(settings, split)]
    check_no_shared_features(source.features for source in sources)
    for source in sources:
        source.check_extracted()
        yield source, store(source)
