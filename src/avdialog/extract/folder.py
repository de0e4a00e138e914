"""Extracting many videos into a folder of features: what is missing, and nothing over another video's."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from avdialog.errors import UserError, some_of
from avdialog.extract.extraction import Extraction, Made
from avdialog.extract.video import import_av
from avdialog.files.atomic import remove_temporary_files
from avdialog.files.extracted import (
    TRANSCRIPT,
    Origin,
    describe_origin,
    is_same_origin,
    path_for_record,
    read_record,
    recorded_video,
    write_extracted,
)
from avdialog.files.videos import RENAME_ADVICE, is_same_video, video_id, video_key
from avdialog.progress import progress_bar

log = logging.getLogger(__name__)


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
