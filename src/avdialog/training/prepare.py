"""What comes before training: video files become features, and features and dialogs become stores."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from avdialog.config.settings import ExtractorSettings, Settings, Split
from avdialog.data import store
from avdialog.errors import UserError, some_of, suggestion
from avdialog.files.videos import find_named, find_videos, video_name
from avdialog.lists import OneOrMore, as_list
from avdialog.runs.run import Run, as_run, check_overrides, check_trusted
from avdialog.tasks import corrupt_videos

if TYPE_CHECKING:
    from avdialog.extract.extraction import Outcome

log = logging.getLogger(__name__)


class VideosFailed(UserError):
    """Some videos could not be extracted. All the others were."""

    def __init__(self, message: str, outcome: "Outcome") -> None:
        super().__init__(message)
        self.outcome = outcome


def extract_features(
    videos: str | Path | Iterable[str | Path],
    settings: Settings | None = None,
    *,
    run: Run | str | Path | None = None,
    out: str | Path | None = None,
    streams: OneOrMore[str] = (),
    only_in_dialogs: bool = False,
    shard: tuple[int, int] = (0, 1),
    workers: int | None = None,
    trust_code: bool = False,
) -> "Outcome":
    """Turn video files, or folders of them, into features: by the settings' extractors, or as a `run` had them.

    With `only_in_dialogs`, just the videos that the dataset asks about are extracted, under its names for them.
    """
    from avdialog.extract.extraction import Extraction, extract_to_files
    from avdialog.inference.stream_loader import check_extractors, extractors_of
    from avdialog.runtime.devices import best_device

    streams = as_list(streams or ())
    part, parts = shard
    if not 0 <= part < parts:
        raise UserError(f"A shard is (I, N) with I from 0 to N-1, and not {shard}.")
    trained = as_run(run, trust_code) if run else None
    if trained:
        settings = settings or trained.settings
        check_trusted(trained, settings)
        check_overrides(trained, settings)
        extractors = extractors_of(trained, settings)
    elif settings:
        extractors = settings.extractors
    else:
        raise UserError("Extraction needs settings, such as load_settings('mixer_video'), or a run.")

    extraction = Extraction(_chosen(extractors, streams), best_device(settings.cpu))
    places = [Path(place).expanduser() for place in ([videos] if isinstance(videos, str | Path) else videos)]
    found = _videos_in_dialogs(places, settings) if only_in_dialogs else find_videos(places)
    ours = dict(sorted(found.items())[part::parts])
    if trained:
        check_extractors(trained, extraction)
    outcome = extract_to_files(extraction, ours, Path(out or settings.dataset.features).expanduser(), workers)
    _report_failures(outcome, len(ours), settings)
    return outcome


def _chosen(extractors: Mapping[str, ExtractorSettings], names: Sequence[str]) -> Mapping[str, ExtractorSettings]:
    """Those of the extractors that are named, or all."""
    if not extractors:
        raise UserError("This model names no extractors under `extract`; mixer_video does.")
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in extractors:
            hint = suggestion(name, extractors)
            raise UserError(f"There is no extractor named {name}.{hint} There are: {', '.join(extractors)}.")
    return {name: extractors[name] for name in names or extractors}


def _videos_in_dialogs(places: list[Path], settings: Settings) -> dict[str, Path]:
    names = {video_name(dialog.video) for task in store.present_splits(settings) for dialog in task.dialogs()}
    found = find_named(places, names)
    dataset = settings.dataset.name or "the dataset"
    if not found:
        raise UserError(f"None of the {len(names)} videos of {dataset} is in {some_of(places)}.")
    if len(found) < len(names):
        log.warning("%d of the %d videos of %s are not there.", len(names) - len(found), len(names), dataset)
    return found


def _report_failures(outcome: "Outcome", video_count: int, settings: Settings) -> None:
    """Raise for the videos that failed. Those that are corrupt in a benchmark's own download get a warning."""
    known = corrupt_videos(settings.dataset)
    unexpected = []
    for video, message in outcome.failures.items():
        if video in known:
            log.warning("%s It is corrupt in the benchmark's own download, so it has no features.", message)
        else:
            unexpected.append(message)
    if unexpected:
        raise VideosFailed("\n  ".join([f"{len(unexpected)} of {video_count} videos failed:", *unexpected]), outcome)


class Stored(NamedTuple):
    """One file of dialogs, and the store that was made of it."""

    split: Split
    source: Path
    dialogs: int
    folder: Path


def preprocess(settings: Settings, split: Split | None = None) -> list[Stored]:
    """Store a split's dialogs and features as training reads them; by default, of every split whose file is there."""
    from avdialog.extract.stretches import open_store

    if split not in (None, *get_args(Split)):
        raise UserError(f"There is no split named {split!r}. There are: {', '.join(get_args(Split))}.")
    stores = store.preprocess(settings, split, open_store)
    return [Stored(source.split, source.path, len(made.dialogs), made.folder) for source, made in stores]
