"""Running extractors on one video, or on many whose results are kept in files."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from avdialog.config.settings import ExtractorSettings
from avdialog.errors import UserError
from avdialog.extract.encoders import Extractor
from avdialog.extract.pictures import Clips, Differences, Frames, Objects, Tower
from avdialog.extract.sound import Sound, Speech
from avdialog.extract.video import VideoFile, import_av
from avdialog.files.atomic import remove_temporary_files
from avdialog.files.extracted import TRANSCRIPT, Origin, Record, describe_origin, read_record, write_extracted
from avdialog.files.videos import fingerprint_of
from avdialog.progress import progress_bar

log = logging.getLogger(__name__)

KINDS: dict[str, type[Extractor]] = {
    "frames": Frames,
    "differences": Differences,
    "clips": Clips,
    "objects": Objects,
    "sound": Sound,
    "speech": Speech,
    "tower": Tower,
}


def origin_of(settings: ExtractorSettings) -> Origin:
    return settings.model_dump(include={"kind", "model", *KINDS[settings.kind].shaped_by})


class Extraction:
    """Named extractors. Each model is loaded when it is first needed."""

    def __init__(self, settings: Mapping[str, ExtractorSettings], device: torch.device) -> None:
        self.settings, self.device = settings, device
        self._loaded: dict[str, Extractor] = {}

    def load(self, name: str) -> Extractor:
        if name not in self._loaded:
            self._loaded[name] = KINDS[self.settings[name].kind](self.settings[name], self.device)
        return self._loaded[name]

    def extract(self, name: str, video: VideoFile) -> tuple[np.ndarray, Record]:
        extractor = self.load(name)
        try:
            with torch.inference_mode():
                rows, times, text = extractor.extract(video)
        except torch.OutOfMemoryError as error:
            raise UserError(f"The GPU is out of memory. Lower extract.{name}.batch_size.") from error
        except (ValueError, RuntimeError) as error:  # such as a size or a number of frames that the model refuses
            raise UserError(f"extract.{name} failed on {video.path}: {error}") from error
        seconds = None if times is None else times.round(3).tolist()
        origin = origin_of(extractor.settings)
        return rows, Record(origin, fingerprint_of(video.path), round(video.seconds, 3), seconds, text)


class Outcome(NamedTuple):
    """The counts of an `extract` command."""

    extracted: int
    skipped: int  # as all their files were there
    empty: Counter[str]  # for each stream, the extracted videos in which it found nothing
    failures: list[str]


def extract_to_files(extraction: Extraction, videos: Mapping[str, Path], out: Path) -> Outcome:
    """Extract what is not there yet. A video that cannot be read is noted, and the others go on."""
    import_av()  # once, and not as the fault of each file
    work, failures = {}, []
    for video, path in videos.items():
        try:
            source = fingerprint_of(path)
        except UserError as error:
            failures.append(str(error))
            continue
        targets = {
            name: out / name / f"{video}.{'json' if name == TRANSCRIPT else 'npz'}" for name in extraction.settings
        }
        work[path] = {n: t for n, t in targets.items() if not _is_done(t, origin_of(extraction.settings[n]), source)}
    wanted = {path: targets for path, targets in work.items() if targets}
    for name in {name for targets in wanted.values() for name in targets}:
        extraction.load(name)  # a wrong model stops the command before any work
        remove_temporary_files(out / name, *(targets[name].name for targets in wanted.values() if name in targets))

    extracted, empty = 0, Counter[str]()
    for path, targets in progress_bar("Extracting", "video", wanted.items(), keep=bool(wanted)):
        try:
            file = VideoFile(path)
            results = {name: extraction.extract(name, file) for name in targets}
        except UserError as error:
            failures.append(str(error))
            continue
        for name, (rows, record) in results.items():
            write_extracted(targets[name], rows, record)
            empty[name] += not len(rows) and not record.text
        extracted += 1
    return Outcome(extracted, len(work) - len(wanted), +empty, failures)


def _is_done(target: Path, origin: Origin, source: str) -> bool:
    if not target.exists() or not target.stat().st_size:
        return False
    record = read_record(target)
    if record is None or record.origin != origin:
        found = "no record of its origin" if record is None else describe_origin(record.origin)
        raise UserError(f"{target} holds {found}, not {describe_origin(origin)}. Give another --out, or delete it.")
    if record.source != source:
        log.info("%s was made from another file of that name, and is made again.", target)
    return record.source == source
