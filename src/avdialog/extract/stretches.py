"""Extracting the stretches that a split's questions are given, as their whole videos were extracted.

What is made is kept, so an interrupted command goes on where it was, and the stores of all splits and runs read
it there:

<processed>/stretches/<the id of a video and an extractor>/<start>-<end>.npz
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from avdialog.config.settings import Settings
from avdialog.data.arrays import Location, as_rows, read_array
from avdialog.data.extracted import FeaturesRecord, Origin, Stream, read_record, write_extracted
from avdialog.data.store import Source, Store
from avdialog.data.stretches import WholeVideo
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction, Made, extractor_of
from avdialog.extract.playback import Playback
from avdialog.files.formats import fingerprint
from avdialog.files.videos import is_on_disk, is_same_video, video_id
from avdialog.runtime.devices import best_device


def open_store(source: Source) -> Store:
    """The split's store. If it must be written, the stretches of its questions are extracted for it."""
    return source.store(KeptStretches(source.settings).extract)


class StretchExtractor:
    """Extracts stretches of videos with the models that made their whole features, which it loads once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._extractions: dict[tuple[tuple[str, Origin], ...], Extraction] = {}

    def extract(self, video: WholeVideo, stretches: Sequence[Stretch]) -> Iterator[dict[str, Stream]]:
        for made in self._made(video, stretches):
            yield {name: as_stream(name, rows, record, self.settings) for name, (rows, record) in made.items()}

    def _made(self, video: WholeVideo, stretches: Sequence[Stretch]) -> Iterator[Made]:
        playback = Playback(VideoFile(file_of(video), or_sound=True))
        extraction = self._extraction(video)
        return extraction.extract_stretches(list(video.records), playback, stretches, self.settings.input.rows)

    def _extraction(self, video: WholeVideo) -> Extraction:
        origins = {name: record.origin for name, record in video.records.items()}
        key = tuple(origins.items())
        if key not in self._extractions:
            extractors = {}
            for name, origin in origins.items():
                named = self.settings.extractors.get(name)
                if named and Path(named.model).name == Path(origin.model).name:  # its folder may have moved
                    origin = origin.at(named.model)
                extractors[name] = extractor_of(origin, named)
            extraction = Extraction(extractors, best_device(self.settings.cpu))
            extraction.check_weights(origins, f"the video {video.name}")
            self._extractions[key] = extraction
        return self._extractions[key]


class KeptStretches(StretchExtractor):
    """The same through files, so that only what is missing is extracted."""

    def extract(self, video: WholeVideo, stretches: Sequence[Stretch]) -> Iterator[dict[str, Stream]]:
        files = {stretch: self._files(video, stretch) for stretch in stretches}
        missing = [stretch for stretch in stretches if not all(map(Path.exists, files[stretch].values()))]
        if missing:
            for stretch, made in zip(missing, self._made(video, missing), strict=True):
                for name, (rows, record) in made.items():
                    if not files[stretch][name].exists():  # a run may be reading it, and new rows may round otherwise
                        write_extracted(files[stretch][name], rows, record)
        for stretch in stretches:
            yield {name: self._read(name, path) for name, path in files[stretch].items()}

    def _read(self, name: str, path: Path) -> Stream:
        record = read_record(path)
        if record is None:
            raise UserError(f"{path} is damaged. Delete it, and it is made again.")
        array = read_array(Location(path), "rows")
        stream = as_stream(name, array, record, self.settings)
        return stream._replace(file=path) if stream.rows.shape == array.shape else stream

    def _files(self, video: WholeVideo, stretch: Stretch) -> dict[str, Path]:
        file_name = f"{stretch.start}-{stretch.end}{'-now' if stretch.ends_now else ''}.npz"
        files = {}
        for name, record in video.records.items():
            made_from = fingerprint([record.source, record.origin.as_json(), self.settings.input.rows], 16)
            files[name] = self.settings.processed / "stretches" / made_from / file_name
        return files


def as_stream(name: str, rows: np.ndarray, record: FeaturesRecord | None, settings: Settings) -> Stream:
    """What an extractor gave, checked as a file of features would be. A transcript has no rows to check."""
    if name in settings.streams:
        rows = as_rows(rows, f"The extractor of {name}", name, settings.streams[name])
    return Stream(rows, record)


def file_of(video: WholeVideo) -> Path:
    """The video's file, if it is still the one that its features were made from."""
    why = f"Questions about {video.name} have times, so their features are extracted from the video itself"
    if video.file is None or not is_on_disk(video.file):
        raise UserError(
            f"{why}, which is not at {video.file or 'any known place'}. "
            "Run `avdialog extract` on the videos again, which only notes where they are now."
        )
    source = video_id(video.file)
    if not all(is_same_video(source, record.source) for record in video.records.values()):
        raise UserError(f"{why}, but {video.file} has changed. Run `avdialog extract` on it again.")
    return video.file
