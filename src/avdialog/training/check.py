"""Looking over a set-up without training or writing anything: files, overlap, disk, memory and time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from avdialog.config.settings import Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.preprocess import Source, present_splits
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Extent, Store
from avdialog.errors import UserError, some_of
from avdialog.evaluation.scoring import SplitScorer
from avdialog.extract.extraction import Extraction
from avdialog.files.videos import video_key
from avdialog.inference.readers.streams import questions_of
from avdialog.models.build import ModelSpec
from avdialog.runs.run import Run, Videos
from avdialog.scoring.meteor import why_unavailable
from avdialog.training.callbacks import own_callbacks
from avdialog.training.counting import without_weights
from avdialog.training.data import TrainingSources
from avdialog.training.estimate import WeightCounts, as_size, count_weights, estimate_run
from avdialog.training.objectives import make_objective

Level = Literal["ok", "note", "problem"]


class Finding(NamedTuple):
    """One line of the check's report."""

    level: Level
    text: str


class DryStore(Store):
    """A store that is never written. It has read every feature file, and gives zeros in place of their rows."""

    def __init__(self, source: Source) -> None:
        self.dialogs = source.dialogs
        self.widths = {name: stream.width for name, stream in source.settings.streams.items()}
        self.extents = {}
        self.origins = {}
        self.timelines = {}
        for video, kept in source.read_videos():
            lengths = zip(kept.rows, kept.original_lengths, strict=True)
            self.extents[video] = [Extent(0, len(rows), original) for rows, original in lengths]
            self.origins |= kept.origins
            if kept.timeline:
                self.timelines[video] = kept.timeline

    def rows(self, video: str) -> list[np.ndarray]:
        shapes = zip(self.extents[video], self.widths.values(), strict=True)
        return [np.broadcast_to(np.float32(0), (extent.kept_rows, width)) for extent, width in shapes]

    @property
    def size(self) -> int:
        return sum(rows.nbytes for video in self.extents for rows in self.rows(video))


class DryStores:
    """The dry stores that have been opened. A file that serves two splits is read once."""

    def __init__(self) -> None:
        self.stores: dict[tuple[Path, str, str], DryStore] = {}

    def open(self, source: Source) -> DryStore:
        key = source.path, source.task.file_split, source.dataset.model_dump_json()
        if key not in self.stores:
            self.stores[key] = DryStore(source)
        return self.stores[key]

    @property
    def size(self) -> int:
        return sum(store.size for store in self.stores.values())


def check(settings: Settings, download: bool = False, measure: bool = True) -> Iterator[Finding]:
    """Go through all that `train` would, on dry stores, and then through the test splits."""
    stores = DryStores()
    problems: list[Finding] = []
    sources = None
    with _noting(problems):
        sources = TrainingSources(settings)
    with _noting(problems):
        spec = ModelSpec(settings)
        if download:
            _download(spec)
        weights = count_weights(spec)
        cached = "; all that it needs is cached" if download else ""
        origin = "" if settings.backbone.pretrained else "'s architecture, from random weights"
        yield Finding("ok", f"{settings.backbone.name}{origin}: {weights.trained:,} weights to train{cached}.")
        if sources:
            data = sources.open(spec.layout, stores.open)
    if problems:
        yield from problems
        return

    datasets = [*data.training, *data.validation.values()]
    for task in present_splits(settings, "test"):
        with _noting(problems, "problem" if task.exists() else "note"):
            source = Source(settings, task)
            source.check_extracted()
            dataset = DialogDataset(stores.open(source), spec.layout, task)
            datasets.append(dataset)
            if not SplitScorer(task, questions_of(dataset, settings).dialogs).dry_run():
                text = f"{task.source} has no references beside it, so no scores; docs/data.md says where to get them."
                yield Finding("note", text)
    for dataset in datasets:
        yield from _describe(dataset, settings, data.videos.training)

    yield _disk("stores", stores.size, settings.processed)
    yield _disk("run", _run_bytes(weights, settings.train.keep_epochs), settings.runs)
    with _noting(problems):
        if settings.train.init_from:
            Run(settings.train.init_from).checkpoint(settings.train.init_checkpoint)
        own_callbacks(settings)
        make_objective(without_weights(spec), settings, StepSampler(data.training, settings))
        if measure:
            for fits, text in estimate_run(spec, data):
                yield Finding("ok" if fits else "note", text)
    no_meteor = why_unavailable()
    if no_meteor:
        yield Finding("note", no_meteor)
    yield from problems


@contextmanager
def _noting(findings: list[Finding], level: Level = "problem") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        findings.append(Finding(level, str(error)))


def _download(spec: ModelSpec) -> None:
    if spec.settings.backbone.pretrained:
        spec.download()
    for name in spec.settings.extract:
        Extraction(spec.settings.extractors, torch.device("meta")).load(name)


def _describe(dataset: DialogDataset, settings: Settings, trained_on: Videos) -> Iterator[Finding]:
    videos = dataset.videos
    parts = [f"{dataset.split}, {dataset.source}: {len(dataset.turns):,} turns of {len(videos):,} videos"]
    for index, (name, stream) in enumerate(settings.streams.items()):
        lengths = [dataset.store.extents[video][index].original_rows for video in videos]
        present = [length for length in lengths if length]
        if present:
            parts.append(f"{name} {min(present)} to {max(present)} rows of {stream.width} in {len(present)}")
    yield Finding("ok", "; ".join(parts) + ".")

    if dataset.cut_count:
        text = f"{dataset.source}: {dataset.cut_count} of {len(dataset.turns)} turns will be cut to input.max_length."
        yield Finding("note", text)
    shared = [video for video in videos if video_key(video) in trained_on]
    if shared and dataset.split != "train":  # by design or with the user's leave, as a leak has been refused
        text = f"{len(shared)} videos of {dataset.source} are also in the training data: {some_of(shared)}."
        yield Finding("note", text)


def _run_bytes(weights: WeightCounts, kept_epochs: int) -> int:
    """`last` holds the weights and two moments, and is written beside its older self; `best` and kept epochs once."""
    last = weights.saved + 2 * weights.trained
    return 4 * (2 * last + (1 + kept_epochs) * weights.saved)


def _disk(what: str, needed: int, folder: Path) -> Finding:
    folder_or_parents = [folder.resolve(), *folder.resolve().parents]
    free = shutil.disk_usage(next(path for path in folder_or_parents if path.exists())).free
    text = f"Disk for the {what}: {as_size(needed)} in {folder}, which has {as_size(free)} free."
    return Finding("ok" if needed < free else "problem", text)
