"""Looking over a set-up without training or writing anything."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from avdialog.config.load import change_settings
from avdialog.config.settings import Settings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Rounding
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import Stream
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Extent, Source, Store, present_splits
from avdialog.data.stretches import WholeVideo
from avdialog.dialog.time import Stretch
from avdialog.errors import UserError, counted, first_line, some_of
from avdialog.extract.extraction import Extraction
from avdialog.files.videos import video_key
from avdialog.inference.stream_loader import questions_of
from avdialog.models.build import ModelSpec
from avdialog.runs.run import Run, Videos
from avdialog.runtime.devices import free_memory, start_accelerator, synchronize
from avdialog.runtime.execution import choose_precision, reusing_freed_memory
from avdialog.runtime.memory import fits_batch
from avdialog.scoring.meteor import why_unavailable
from avdialog.tasks.score import scorer_of, try_scoring
from avdialog.training.callbacks import own_callbacks
from avdialog.training.counting import UNCOMPILED, peak_bytes, without_weights
from avdialog.training.examples import TrainingData, TrainingSources
from avdialog.training.module_check import check_modules
from avdialog.training.objectives import make_objective, objective_class
from avdialog.training.start import check_losses
from avdialog.training.step import Trainer, can_recompute

# How much memory a run will take, by counting, and how much time, from a few steps with random weights.

USABLE_SHARE = 0.9  # of the free memory; the rest is for workspaces and fragmentation
LARGE_BATCH = 128  # no larger one is counted unless it is asked for, as its examples take real memory


class WeightCounts(NamedTuple):
    """How many numbers a model has."""

    total: int
    trained: int
    saved: int  # in a checkpoint


class Memory(NamedTuple):
    """The bytes of a step at some batch sizes, from 1 up.

    Nothing is said of larger ones: a small batch's peak may be the optimiser's, which does not grow with the batch.
    """

    sizes: list[int]
    peaks: list[int]

    def of(self, size: int) -> int:
        return int(np.interp(size, self.sizes, self.peaks))

    def largest_batch(self, available: float) -> int:
        fitting = [size for size in range(1, self.sizes[-1] + 1) if self.of(size) <= available]
        return max(fitting, default=0)


class Forecast(NamedTuple):
    """A sentence on memory or time."""

    fits: bool
    text: str


RECOMPUTING = Forecast(True, "No batch fits with its activations kept, so the layers will be computed twice.")
RECOMPUTING_ON_A_CPU = Forecast(
    False,
    "No batch fits with its activations kept, and a CPU that runs out of memory may end the process. "
    "Set train.checkpoint_activations=true, as what follows assumes.",
)


def count_weights(spec: ModelSpec) -> WeightCounts:
    weights = list(without_weights(spec.unquantised()).parameters())
    total = sum(weight.numel() for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    return WeightCounts(total, trained, trained if spec.settings.backbone.pretrained else total)


def estimate_run(spec: ModelSpec, data: TrainingData) -> Iterator[Forecast]:
    """A step's memory and the batch that fits, and then the run's time."""
    settings = spec.settings
    accelerator = start_accelerator(settings.cpu)
    device = accelerator.device
    sampler = StepSampler(data.training, settings)
    size = sampler.largest_share if fits_batch(settings.train, device) else sampler.batch_size
    smallest = 1 if fits_batch(settings.train, device) else size
    may_recompute = settings.train.checkpoint_activations == "auto" and can_recompute(without_weights(spec))
    free = free_memory(device)
    try:
        memory = _count_memory(spec, settings, data, accelerator, size)
        recomputes = may_recompute and memory.of(smallest) > USABLE_SHARE * free
        if recomputes:
            size = smallest
            settings = change_settings(settings, ["train.checkpoint_activations=true"])
            memory = _count_memory(spec, settings, data, accelerator, size)
    except UserError:
        raise
    except Exception as error:  # a plugin may need real values, for its shapes or its own checks
        yield Forecast(False, f"Memory cannot be counted for this model: {first_line(error)}")
        size = sampler.batch_size
    else:
        fitting = memory.largest_batch(USABLE_SHARE * free)
        if fits_batch(settings.train, device):
            size = max(1, min(size, fitting))
        precision = choose_precision(settings.train.precision, device)
        if recomputes:
            yield RECOMPUTING_ON_A_CPU if device.type == "cpu" else RECOMPUTING
        room = f"at least {fitting}" if fitting == memory.sizes[-1] else f"about {fitting}"
        yield Forecast(
            size <= fitting,
            f"Memory: about {as_size(memory.of(size))} of tensors for a batch of {size} long examples, in {precision}. "
            f"The {_name_of(device)} has {as_size(free)} free, which fits a batch of {room}.",
        )
        if not fitting:
            return
        size = min(size, fitting)
        if device.type == "cpu":  # a large model's time grows with the batch there, so a part of one tells it
            size = min(size, max(4, memory.largest_batch(memory.of(1) + 10**9)))

    if objective_class(settings).makes_examples:
        yield Forecast(True, f"Time is not estimated for train.objective = {settings.train.objective}.")
        return
    model = spec.build(pretrained=False)
    check_losses(model, data, settings)
    trainer = Trainer(model, change_settings(settings, UNCOMPILED), sampler, accelerator)
    seconds = _seconds_per_step(trainer, size)
    yield Forecast(
        True,
        f"Time: about {_as_duration(seconds * len(sampler))} for {counted(len(sampler), 'step')} on one "
        f"{_name_of(device)}, at {sampler.effective_batch / seconds:,.1f} examples a second, without validation "
        f"(timed uncompiled, on a batch of {size}).",
    )


def _name_of(device: torch.device) -> str:
    return "GPU" if device.type == "cuda" else "CPU"


def _count_memory(
    spec: ModelSpec, settings: Settings, data: TrainingData, accelerator: Accelerator, size: int
) -> Memory:
    """A step's memory, from counts for one example, for this batch size, and for a whole step."""
    dataset = max(data.training, key=lambda dataset: dataset.lengths.max())
    sampler = StepSampler(data.training, settings)
    sizes = sorted({1, size, min(sampler.largest_share, LARGE_BATCH)})
    longest = int(dataset.lengths.argmax())
    return Memory(sizes, peak_bytes(spec, settings, sampler, accelerator, dataset, longest, sizes))


def _seconds_per_step(trainer: Trainer, batch_size: int) -> float:
    sampler = trainer.sampler
    seconds = []
    with reusing_freed_memory(trainer.cpu_speedups):
        for step in range(3):
            examples = sampler.examples(step)
            chosen = [examples[index] for index in row_indices(len(examples), batch_size)]
            batch = trainer.model.layout.collate(chosen, Rounding()).to(trainer.device)
            passes = _seconds(trainer.device, partial(trainer.compute_gradients, [batch], step))
            update = _seconds(trainer.device, partial(trainer.update, step))
            seconds.append(passes * sampler.effective_batch / batch_size + update)
    return min(seconds[1:])  # the first step builds kernels and the optimiser's state


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _as_duration(seconds: float) -> str:
    if seconds >= 7200:
        count, unit = seconds / 3600, "hours"
    elif seconds >= 120:
        count, unit = seconds / 60, "minutes"
    else:
        count, unit = seconds, "seconds"
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.1f} {unit}"


def as_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


# The check itself: files, overlap, disk, memory and time.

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
        self.stretches = {}
        self.transcripts = {}
        self.size = 0  # the bytes that it would write
        for clip, kept in source.read_clips(_as_the_whole_video):
            self.size += sum(rows.nbytes for rows, file in zip(kept.rows, kept.files, strict=True) if not file)
            lengths = zip(kept.rows, kept.original_lengths, strict=True)
            self.extents[clip] = [Extent(0, len(rows), original) for rows, original in lengths]
            self.origins |= kept.origins
            if kept.timeline:
                self.timelines[clip] = kept.timeline
            if kept.stretch:
                self.stretches[clip] = kept.stretch

    def rows(self, clip: str) -> list[np.ndarray]:
        shapes = zip(self.extents[clip], self.widths.values(), strict=True)
        return [np.broadcast_to(np.float32(0), (extent.kept_rows, width)) for extent, width in shapes]


def _as_the_whole_video(video: WholeVideo, stretches: Sequence[Stretch]) -> Iterator[dict[str, Stream]]:
    """Stand-ins for the stretches' features, which would take long to extract: about as many of the whole's rows."""
    for stretch in stretches:
        streams = {}
        for name, record in video.records.items():
            origin = record.origin
            rows = video.streams[name].rows
            if origin.seconds:
                rows = rows[: max(1, round(stretch.seconds / origin.seconds))]
            elif origin.kind == "audio_tower":
                rows = rows[: round(len(rows) * stretch.seconds / record.seconds)]
            streams[name] = Stream(rows, record.model_copy(update={"seconds": stretch.seconds, "times": None}))
        yield streams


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


def check(settings: Settings, *, download: bool = False, measure: bool = True) -> None:
    """Look over a set-up without training. Print what is found as it comes, and then raise for any problems."""
    problems = []
    for level, text in _findings(settings, download, measure):
        if level == "problem":
            problems.append(text)
        else:
            print(f"{level:4}  {text}", flush=True)
    if problems:
        count = counted(len(problems), "problem")
        raise UserError("\n".join([f"The check found {count}.", *problems]))
    print("Ready to train.")


def _findings(settings: Settings, download: bool, measure: bool) -> Iterator[Finding]:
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
        if settings.backbone.config and origin:
            origin += " and with backbone.config's changes"
        yield Finding("ok", f"{settings.backbone.label}{origin}: {weights.trained:,} weights to train{cached}.")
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
            dialogs = questions_of(dataset, settings).dialogs
            scorer = scorer_of(task, dialogs)
            if scorer:
                try_scoring(task, scorer, dialogs)
            else:
                text = f"{task.source} has no references beside it, so no scores; docs/data.md says where to get them."
                yield Finding("note", text)
    for dataset in datasets:
        yield from _describe(dataset, settings, data.videos.training)

    yield _disk("cached data", stores.size, settings.processed)
    yield _disk("run", _run_bytes(weights, settings.train.keep_epochs), settings.runs)
    with _noting(problems):
        if settings.train.init_from:
            Run(settings.train.init_from).checkpoint(settings.train.init_checkpoint)
        own_callbacks(settings)
        check_modules(spec, data.datasets)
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
    clips = dataset.clips
    contents = f"{counted(len(dataset.turns), 'turn')} of {counted(len(videos), 'video')}"
    if len(clips) > len(videos):
        contents += f", asked of {len(clips):,} stretches"
        contents += " (each is extracted when it is first used)" if settings.extract else ""
    if len(dataset) < len(dataset.turns):
        contents += f", which make {counted(len(dataset), 'example')}"
    yield Finding("ok", f"{dataset.split}, {dataset.source}: {contents}.")
    for index, (name, stream) in enumerate(settings.streams.items()):
        lengths = [dataset.store.extents[clip][index].original_rows for clip in clips]
        if any(lengths):
            yield Finding("ok", f"  {name}: {_describe_rows(lengths, stream.width)}.")

    if dataset.cut_count:
        text = f"{dataset.source}: {dataset.cut_count} of {len(dataset.turns)} turns will be cut to input.max_length."
        yield Finding("note", text)
    shared = [video for video in videos if video_key(video) in trained_on]
    if shared and dataset.split != "train":  # by design or with the user's leave, as a leak has been refused
        text = f"{len(shared)} videos of {dataset.source} are also in the training data: {some_of(shared)}."
        yield Finding("note", text)


def _describe_rows(lengths: list[int], width: int) -> str:
    present = [length for length in lengths if length]
    rows = counted(max(present), "row")
    if min(present) < max(present):
        rows = f"{min(present)} to {rows}"
    absent = len(lengths) - len(present)
    return f"{rows} of {width} features" + (f", and masked for {absent} of {len(lengths)}" if absent else "")


def _run_bytes(weights: WeightCounts, kept_epochs: int) -> int:
    """`last` holds the weights and two moments, and is written beside its older self; `best` and kept epochs once."""
    last = weights.saved + 2 * weights.trained
    return 4 * (2 * last + (1 + kept_epochs) * weights.saved)


def _disk(what: str, needed: int, folder: Path) -> Finding:
    folder_or_parents = [folder.resolve(), *folder.resolve().parents]
    free = shutil.disk_usage(next(path for path in folder_or_parents if path.exists())).free
    text = f"Disk for the {what}: {as_size(needed)} in {folder}, which has {as_size(free)} free."
    return Finding("ok" if needed < free else "problem", text)
