"""Running extractors on many videos, into a folder of features."""

import hashlib
import itertools
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from avdialog.config.settings import TOWERS, ExtractorSettings
from avdialog.data.arrays import Location, read_array
from avdialog.data.extracted import (
    TRANSCRIPT,
    FeaturesRecord,
    Origin,
    describe_origin,
    is_same_origin,
    path_for_record,
    read_record,
    recorded_video,
    write_extracted,
)
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import Video, VideoFile, import_av
from avdialog.extract.encoders import Extractor
from avdialog.extract.inputs import Input, inputs_of, running_ahead
from avdialog.extract.pictures import Clips, Differences, Frames, Objects
from avdialog.extract.playback import Playback, VideoStretch
from avdialog.extract.sound import Sound, Speech
from avdialog.extract.towers import AudioTower, Tower
from avdialog.files.atomic import remove_temporary_files
from avdialog.files.videos import RENAME_ADVICE, is_on_disk, is_same_video, video_id, video_key
from avdialog.progress import progress_bar
from avdialog.runtime.execution import computing

log = logging.getLogger(__name__)

# Running extractors on videos, in batches that span them.

MOST_UNFINISHED = 64  # videos that wait for a batch to fill, as a rare sound's may not
MOST_REMEMBERED = 1024  # each extractor's latest outputs, for stretches that overlap
HELPERS = 3  # threads that resize a stretch's frames: unlike videos, stretches cannot be decoded side by side

KINDS: dict[str, type[Extractor]] = {
    "frames": Frames,
    "differences": Differences,
    "clips": Clips,
    "objects": Objects,
    "sound": Sound,
    "speech": Speech,
    "tower": Tower,
    "audio_tower": AudioTower,
}

Made = dict[str, tuple[np.ndarray, FeaturesRecord]]  # a video's features and their record, by stream


@dataclass
class _Video:
    """A video on its way through the extractors."""

    source: Path | Video
    names: Sequence[str]  # of the extractors
    file: Video | None = None
    id: str = ""
    outputs: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    waiting: int = 0  # its inputs that wait for a batch to fill
    error: UserError | None = None


class _Waiting(NamedTuple):
    """An input in a batch that is still to fill."""

    input: Any
    wanted_by: list[tuple[_Video, int]]  # each video that has it, and its place among that one's outputs


_Batch = dict[bytes | int, _Waiting]  # by the input's hash if its output is to be remembered, and else by its number


class Extraction:
    """Named extractors. Each model is loaded when it is first needed."""

    def __init__(
        self, settings: Mapping[str, ExtractorSettings], device: torch.device, kinds: Mapping[str, Any] = KINDS
    ) -> None:
        self.settings = settings
        self.kinds = kinds
        self.device = device
        self._loaded: dict[str, Extractor] = {}
        self._origins: dict[str, Origin] = {}
        self._remembered: dict[str, OrderedDict[bytes | int, Any]] = defaultdict(OrderedDict)  # by the input's hash

    def load(self, name: str) -> Extractor:
        if name not in self._loaded:
            settings = self.settings[name]
            extractor = self.kinds[settings.kind](settings, self.device)
            shaping = settings.model_dump(include={"kind", "model", *extractor.shaped_by})
            self._origins[name] = Origin(**shaping, weights=extractor.weights_id())  # now, as the files may change
            self._loaded[name] = extractor
        return self._loaded[name]

    def origin(self, name: str) -> Origin:
        """What makes a stream. Its model is loaded, as only then are all its files at hand."""
        self.load(name)
        return self._origins[name]

    def check_weights(self, origins: Mapping[str, Origin | None], owner: object) -> None:
        """Refuse models whose files are no longer those that made the features of `owner`, a run or a video."""
        for name in self.settings:
            origin = origins.get(name)
            if origin and origin.weights and not is_same_origin(origin, self.origin(name)):
                raise UserError(
                    f"The stream {name} of {owner} has {describe_origin(origin)}, but that model has other weights or "
                    f"another configuration now. extract.{name}.model can name a folder that has the earlier ones."
                )

    def extract(self, name: str, video: Video) -> tuple[np.ndarray, FeaturesRecord]:
        """One stream's features of a video, and their record."""
        return self.extract_streams([name], video)[name]

    def extract_streams(self, names: Sequence[str], video: Video) -> Made:
        (made,) = self.extract_videos([(video, names)])
        if isinstance(made, UserError):
            raise made
        return made

    def extract_stretches(
        self, names: Sequence[str], playback: Playback, stretches: Sequence[Stretch], most_rows: int | None = None
    ) -> Iterator[Made]:
        """The named streams of each stretch, as if it were a video of its own. It is quickest in order of their ends.

        Only the `most_rows` that resampling would keep are made, but all of a tower's tokens.
        """
        videos = [VideoStretch(playback, stretch, most_rows) for stretch in stretches]
        for video in videos[1:]:  # no other is read before the first
            all_times = [self.load(name).frame_times(video) for name in names]
            video.plan([time for times in all_times if times is not None for time in times.ravel()])
        with closing(self.extract_videos([(video, names) for video in videos], workers=1)) as results:
            for made in results:
                if isinstance(made, UserError):
                    raise made
                yield made

    def extract_videos(
        self, jobs: Sequence[tuple[Path | Video, Sequence[str]]], workers: int | None = None
    ) -> Generator[Made | UserError, None, None]:
        """The named streams of each video, or what went wrong with it, in order.

        Batches are filled in that order too, so the result does not depend on which worker is quickest.
        """
        for name in {name: None for _, names in jobs for name in names}:
            self.load(name)
        videos, to_read = itertools.tee(_Video(source, names) for source, names in jobs)
        unfinished: deque[_Video] = deque()
        batches: dict[str, _Batch] = defaultdict(dict)
        with running_ahead(map(self._inputs, to_read), workers) as all_inputs:
            for number, (video, inputs) in enumerate(zip(videos, all_inputs, strict=True), 1):
                unfinished.append(video)
                self._add_to_batches(video, inputs, batches)
                if number == len(jobs) or len(unfinished) > MOST_UNFINISHED:
                    for name in list(batches):
                        self._encode(name, batches.pop(name))
                while unfinished and not unfinished[0].waiting:
                    yield self._finish(unfinished.popleft())

    def _inputs(self, video: _Video) -> Iterator[Input]:
        if isinstance(video.source, Path):
            video.file = VideoFile(video.source)
            # A conversation has opened its file itself, and gives a warning.
            if any(self.settings[name].kind in ("sound", "speech", "audio_tower") for name in video.names):
                video.file.check_sound()
        else:
            video.file = video.source
        video.id = video.file.file_id()  # before it is read, so that a change meanwhile is noticed later
        helpers = HELPERS if isinstance(video.file, VideoStretch) else 0
        try:
            yield from inputs_of(video.file, {name: self.load(name) for name in video.names}, helpers)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"Extracting failed on {video.file.path}: {error}") from error

    def _add_to_batches(self, video: _Video, inputs: Iterator[Input], batches: dict[str, _Batch]) -> None:
        try:
            for name, each in inputs:
                may_recur = isinstance(video.source, VideoStretch) and self.settings[name].kind not in TOWERS
                key = _hash_of(each) if may_recur else len(batches.get(name, ()))
                outputs = video.outputs[name]
                outputs.append(self._remembered[name].get(key))
                if outputs[-1] is None:
                    video.waiting += 1
                    batches[name].setdefault(key, _Waiting(each, [])).wanted_by.append((video, len(outputs) - 1))
                    if len(batches[name]) == self.load(name).batch_size:
                        self._encode(name, batches.pop(name))
        except UserError as error:
            video.error = error

    def _encode(self, name: str, batch: _Batch) -> None:
        """Give each video the output for its input, or an error."""
        extractor = self.load(name)
        videos = [video for waiting in batch.values() for video, _ in waiting.wanted_by]
        for video in videos:
            video.waiting -= 1
        try:
            with torch.inference_mode(), computing(self.device, extractor.precision, cpu_speedups=False):
                outputs = extractor.encode([waiting.input for waiting in batch.values()])
        except (ValueError, RuntimeError) as error:  # such as a size or a number of frames that the model refuses
            for video in videos:
                video.error = _failure(name, video, error)
            return
        remembered = self._remembered[name]
        for (key, waiting), output in zip(batch.items(), outputs, strict=True):
            for video, place in waiting.wanted_by:
                video.outputs[name][place] = output
            if isinstance(key, bytes):
                remembered[key] = output
        while len(remembered) > MOST_REMEMBERED:
            remembered.popitem(last=False)

    def _finish(self, video: _Video) -> Made | UserError:
        if video.error:
            return video.error
        assert video.file is not None
        made = {}
        for name in video.names:
            extractor = self.load(name)
            features = extractor.finish(video.file, video.outputs.pop(name, []))
            if extractor.precision == "float16" and not np.isfinite(features.rows).all():
                return UserError(
                    f"extract.{name} overflows on {video.file.path}. Set extract.{name}.precision=float32."
                )
            record = FeaturesRecord(
                origin=self.origin(name),
                source=video.id,
                file=None,
                seconds=round(video.file.seconds, 3),
                times=None if features.times is None else features.times.round(3).tolist(),
                text=features.text,
            )
            made[name] = features.rows, record
        return made


def extractor_of(origin: Origin, named: ExtractorSettings | None) -> ExtractorSettings:
    """The extractor that makes features of this origin. Of `named` it has only the settings that shape nothing."""
    values = {key: value for key, value in origin.as_json().items() if key != "weights"}
    if named:
        values |= named.model_dump(include={"batch_size", "precision", "speech_detector"})
    return ExtractorSettings(**values)


def _hash_of(value: Any) -> bytes:
    """Of an extractor's input: an array, a number, or a tuple of those."""
    digest = hashlib.sha1(usedforsecurity=False)
    for part in value if isinstance(value, tuple) else [value]:
        array = np.ascontiguousarray(part)
        digest.update(repr(array.shape).encode())
        digest.update(array.data)
    return digest.digest()


def _failure(name: str, video: _Video, error: Exception) -> UserError:
    assert video.file is not None
    if isinstance(error, torch.OutOfMemoryError):
        return UserError(f"The GPU is out of memory. Lower extract.{name}.batch_size.")
    return UserError(f"extract.{name} failed on {video.file.path}: {error}")


# A folder of features gets what is missing, and nothing over another video's.


class Outcome(NamedTuple):
    """The counts of an `extract` command."""

    extracted: int
    skipped: int  # as all their files were there
    empty: Counter[str]  # for each stream, the extracted videos in which it found nothing
    failures: dict[str, str]  # what went wrong, by the video's name


class _Job(NamedTuple):
    """What is still to be extracted from one video."""

    name: str
    path: Path
    source: str  # the video's id
    targets: dict[str, Path]  # the files to write, by stream


def extract_to_files(
    extraction: Extraction, videos: Mapping[str, Path], out: Path, workers: int | None = None
) -> Outcome:
    """Extract what is not there yet. A video that cannot be read is noted, and the others go on."""
    import_av()  # if it is missing, say so once and not for each file
    failures = {}
    sources = {}
    for name, path in progress_bar("Looking over", "video", videos.items()):
        try:
            sources[name] = video_id(path)
        except UserError as error:
            failures[name] = str(error)
    _check_names_are_free(videos, sources, out)

    origins = {stream: extraction.origin(stream) for stream in extraction.settings}
    jobs = []
    for name, source in sources.items():
        targets = _missing_files(origins, name, videos[name], source, out)
        if targets:
            jobs.append(_Job(name, videos[name], source, targets))
    for stream in extraction.settings:
        file_names = [job.targets[stream].name for job in jobs if stream in job.targets]
        if file_names:
            remove_temporary_files(out / stream, *file_names)

    extracted = 0
    empty = Counter[str]()
    with closing(extraction.extract_videos([(job.path, list(job.targets)) for job in jobs], workers)) as results:
        for job, made in zip(progress_bar("Extracting", "video", jobs, keep=bool(jobs)), results, strict=True):
            if isinstance(made, UserError):
                failures[job.name] = str(made)
                continue
            # The name may have been taken meanwhile: by another command, or by `A` where that is the same file as `a`.
            clash = _find_clash(job.path, job.source, job.targets.values())
            if clash:
                failures[job.name] = f"{clash} has the name of another video. {RENAME_ADVICE}"
                continue
            _write(job, made)
            empty.update(stream for stream, (rows, record) in made.items() if not len(rows) and not record.text)
            extracted += 1
    return Outcome(extracted, len(sources) - len(jobs), empty, failures)


def _write(job: _Job, made: Made) -> None:
    for stream, (rows, record) in made.items():
        target = job.targets[stream]
        write_extracted(target, rows, record.model_copy(update={"file": path_for_record(job.path, target)}))


def _missing_files(origins: Mapping[str, Origin], name: str, video: Path, source: str, out: Path) -> dict[str, Path]:
    """The files of a video that are absent or out of date, by stream."""
    targets = {}
    for stream, origin in origins.items():
        suffix = "json" if stream == TRANSCRIPT else "npz"
        target = out / stream / f"{name}.{suffix}"
        if not _is_done(target, origin, video, source):
            targets[stream] = target
    return targets


def _is_done(target: Path, origin: Origin, video: Path, source: str) -> bool:
    if not target.exists() or not target.stat().st_size:
        return False
    record = read_record(target)
    if record is None or not is_same_origin(record.origin, origin):
        found = "no record of its origin" if record is None else describe_origin(record.origin)
        raise UserError(f"{target} holds {found}, not {describe_origin(origin)}. Give another --out, or delete it.")
    if not is_same_video(record.source, source):
        log.warning("%s has changed since %s was made, which is made again.", recorded_video(target, record), target)
        return False
    _note_new_place(target, record, video)
    return True


def _note_new_place(target: Path, record: FeaturesRecord, video: Path) -> None:
    """Let the record of a video that has moved say where it is now, as questions with a time need the file."""
    recorded = recorded_video(target, record)
    if recorded and is_on_disk(recorded):
        return
    rows = np.empty(0) if target.suffix == ".json" else read_array(Location(target), "rows")
    write_extracted(target, rows, record.model_copy(update={"file": path_for_record(video, target)}))


def _check_names_are_free(videos: Mapping[str, Path], sources: Mapping[str, str], out: Path) -> None:
    """Refuse videos whose names are taken, in any stream of `out`, by the features of other files."""
    stored = defaultdict(list)
    for path in [*out.glob("*/*.npz"), *out.glob(f"{TRANSCRIPT}/*.json")]:
        stored[video_key(path.stem)].append(path)
    clashes = []
    for name, source in sources.items():
        clash = _find_clash(videos[name], source, stored[video_key(name)])
        if clash:
            clashes.append(clash)
    if clashes:
        raise UserError(
            f"{len(clashes)} of {len(videos)} videos have the name of another: {some_of(clashes, 3)}. "
            f"Nothing was extracted. {RENAME_ADVICE} If these files replace the others, delete the old features first."
        )


def _find_clash(video: Path, source: str, features_files: Iterable[Path]) -> str | None:
    """Words for the first of the files that was made from another video. A copy or an edit in place is no other."""
    for features_file in features_files:
        try:
            record = read_record(features_file)
        except UserError:  # absent or damaged, and so no video's
            continue
        if record is None or is_same_video(record.source, source):
            continue
        made_from = recorded_video(features_file, record)
        if made_from != video.resolve():
            return f"{video} (as {features_file} was made from {made_from or 'another file'})"
    return None
