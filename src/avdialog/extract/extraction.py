"""Running extractors on many videos, into a folder of features."""

import heapq
import itertools
import logging
import os
import queue
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from avdialog.config.settings import ExtractorSettings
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
from avdialog.errors import UserError, some_of
from avdialog.extract.decode import VideoFile, import_av
from avdialog.extract.encoders import Extractor
from avdialog.extract.pictures import Clips, Differences, Frames, Objects
from avdialog.extract.sound import Sound, Speech
from avdialog.extract.towers import AudioTower, Tower
from avdialog.files.atomic import remove_temporary_files
from avdialog.files.videos import RENAME_ADVICE, is_same_video, video_id, video_key
from avdialog.progress import progress_bar
from avdialog.runtime.execution import computing

log = logging.getLogger(__name__)

# Making all extractors' inputs from one decoding of each video, in threads that run ahead of the device.

T = TypeVar("T")
Input = tuple[str, Any]  # an extractor's name, and one of its inputs

MOST_WORKERS = 16
MOST_WAITING = 96  # the inputs of one video that may wait for the device: all of a short one's


def inputs_of(video: VideoFile, extractors: Mapping[str, Extractor]) -> Iterator[Input]:
    """Every extractor's inputs, each in their order. No more than one input's frames or sound are held."""
    yield from _picture_inputs(video, extractors)
    rates = {extractor.sound_rate for extractor in extractors.values() if extractor.sound_rate}
    for rate in sorted(rates):
        listening = {name: extractor for name, extractor in extractors.items() if extractor.sound_rate == rate}
        yield from _sound_inputs(video, listening, rate)


def _picture_inputs(video: VideoFile, extractors: Mapping[str, Extractor]) -> Iterator[Input]:
    frames_in_input = {}
    wanted = []  # the time of each picture, and the name of the extractor that wants it
    for name, extractor in extractors.items():
        times = extractor.frame_times(video)
        if times is not None:
            frames_in_input[name] = times.shape[1]
            wanted += [(time, name) for time in times.ravel().tolist()]
    if not wanted:
        return
    wanted.sort()

    gathered = defaultdict(list)
    for (_, name), picture in zip(wanted, video.pictures([time for time, _ in wanted]), strict=True):
        gathered[name].append(picture)
        if len(gathered[name]) == frames_in_input[name]:
            yield name, extractors[name].from_pictures(gathered.pop(name))


def _sound_inputs(video: VideoFile, extractors: Mapping[str, Extractor], rate: int) -> Iterator[Input]:
    def timed_windows(name: str, pieces: Iterable[np.ndarray]) -> Iterator[tuple[int, str, np.ndarray]]:
        end = 0
        for window in extractors[name].windows(video, pieces):
            end += len(window)
            yield end, name, window

    copies = itertools.tee(video.sound(rate), len(extractors))
    # In the order of their ends, so that no extractor falls behind and makes the sound pile up.
    for _, name, window in heapq.merge(*map(timed_windows, extractors, copies), key=lambda timed: timed[0]):
        made = extractors[name].from_sound(video, window)
        if made is not None:
            yield name, made


@contextmanager
def running_ahead(sources: Iterable[Iterator[T]], workers: int | None = None) -> Iterator[Iterator[Iterator[T]]]:
    """The same iterators in the same order, of which the next few are run by threads. Each must be read to its end.

    Threads, as FFmpeg and Pillow work outside Python's lock, and processes would have to copy every frame.
    """
    workers = workers or min(usable_cores(), MOST_WORKERS)
    stopped = threading.Event()

    def started(threads: ThreadPoolExecutor) -> Iterator[Iterator[T]]:
        ahead: deque[Iterator[T]] = deque()
        for source in sources:
            ahead.append(_in_thread(source, threads, stopped))
            if len(ahead) > 2 * workers:  # so that no thread waits for one slow video
                yield ahead.popleft()
        yield from ahead

    threads = ThreadPoolExecutor(workers)
    try:
        yield started(threads)
    finally:
        stopped.set()
        threads.shutdown(cancel_futures=True)


def _in_thread(source: Iterator[T], threads: ThreadPoolExecutor, stopped: threading.Event) -> Iterator[T]:
    waiting: queue.Queue[Any] = queue.Queue(MOST_WAITING)
    end = object()

    def put(item: Any) -> None:
        while not stopped.is_set():
            with suppress(queue.Full):
                return waiting.put(item, timeout=0.1)

    def fill() -> None:
        try:
            for item in itertools.takewhile(lambda _: not stopped.is_set(), source):
                put(item)
        finally:
            put(end)

    def drain() -> Iterator[T]:
        while (item := waiting.get()) is not end:
            yield item
        filling.result()  # raises what the source did

    filling = threads.submit(fill)
    return drain()


def usable_cores() -> int:
    """Those that this process may use: on a cluster, far fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


# Running extractors on videos, in batches that span them.

MOST_UNFINISHED = 64  # videos that wait for a batch to fill, as a rare sound's may not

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

    source: Path | VideoFile
    names: Sequence[str]  # of the extractors
    file: VideoFile | None = None
    id: str = ""
    outputs: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    waiting: int = 0  # its inputs that wait for a batch to fill
    error: UserError | None = None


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

    def extract(self, name: str, video: VideoFile) -> tuple[np.ndarray, FeaturesRecord]:
        """One stream's features of a video, and their record."""
        return self.extract_streams([name], video)[name]

    def extract_streams(self, names: Sequence[str], video: VideoFile) -> Made:
        (made,) = self.extract_videos([(video, names)])
        if isinstance(made, UserError):
            raise made
        return made

    def extract_videos(
        self, jobs: Sequence[tuple[Path | VideoFile, Sequence[str]]], workers: int | None = None
    ) -> Generator[Made | UserError, None, None]:
        """The named streams of each video, or what went wrong with it, in order.

        Batches are filled in that order too, so the result does not depend on which worker is quickest.
        """
        for name in {name: None for _, names in jobs for name in names}:
            self.load(name)
        videos, to_read = itertools.tee(_Video(source, names) for source, names in jobs)
        unfinished: deque[_Video] = deque()
        batches: dict[str, list[tuple[_Video, Any]]] = defaultdict(list)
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
        video.file = video.source if isinstance(video.source, VideoFile) else VideoFile(video.source)
        video.id = video_id(video.file.path)  # before it is read, so that a change meanwhile is noticed later
        listens = any(self.settings[name].kind in ("sound", "speech", "audio_tower") for name in video.names)
        if listens and isinstance(video.source, Path):  # a conversation has opened its file, and gives a warning
            video.file.check_sound()
        try:
            yield from inputs_of(video.file, {name: self.load(name) for name in video.names})
        except (ValueError, RuntimeError) as error:
            raise UserError(f"Extracting failed on {video.file.path}: {error}") from error

    def _add_to_batches(self, video: _Video, inputs: Iterator[Input], batches: dict[str, list[Any]]) -> None:
        try:
            for name, each in inputs:
                video.waiting += 1
                batches[name].append((video, each))
                if len(batches[name]) == self.load(name).batch_size:
                    self._encode(name, batches.pop(name))
        except UserError as error:
            video.error = error

    def _encode(self, name: str, batch: list[tuple[_Video, Any]]) -> None:
        """Give each video the output for its input, or an error."""
        extractor = self.load(name)
        videos = [video for video, _ in batch]
        for video in videos:
            video.waiting -= 1
        try:
            with torch.inference_mode(), computing(self.device, extractor.precision, cpu_speedups=False):
                outputs = extractor.encode([each for _, each in batch])
        except (ValueError, RuntimeError) as error:  # such as a size or a number of frames that the model refuses
            for video in videos:
                video.error = _failure(name, video, error)
            return
        for video, output in zip(videos, outputs, strict=True):
            video.outputs[name].append(output)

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
        targets = _missing_files(origins, name, source, out)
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


def _missing_files(origins: Mapping[str, Origin], video: str, source: str, out: Path) -> dict[str, Path]:
    """The files of a video that are absent or out of date, by stream."""
    targets = {}
    for stream, origin in origins.items():
        suffix = "json" if stream == TRANSCRIPT else "npz"
        target = out / stream / f"{video}.{suffix}"
        if not _is_done(target, origin, source):
            targets[stream] = target
    return targets


def _is_done(target: Path, origin: Origin, source: str) -> bool:
    if not target.exists() or not target.stat().st_size:
        return False
    record = read_record(target)
    if record is None or not is_same_origin(record.origin, origin):
        found = "no record of its origin" if record is None else describe_origin(record.origin)
        raise UserError(f"{target} holds {found}, not {describe_origin(origin)}. Give another --out, or delete it.")
    if not is_same_video(record.source, source):
        log.warning("%s has changed since %s was made, which is made again.", recorded_video(target, record), target)
        return False
    return True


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
