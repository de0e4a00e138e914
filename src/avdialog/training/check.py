"""Looking over a set-up without training or writing anything: files, overlap, disk, memory and time."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from avdialog.config.load import change_settings
from avdialog.config.settings import Settings
from avdialog.data.arrays import row_indices
from avdialog.data.batch import Example
from avdialog.data.dataset import DialogDataset
from avdialog.data.preprocess import Source, present_splits
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Store
from avdialog.data.vocabulary import Vocabulary
from avdialog.errors import UserError, some_of
from avdialog.evaluation.splits import SplitScorer
from avdialog.extract.extraction import Extraction
from avdialog.files.videos import video_key
from avdialog.inference.answerer import questions_of
from avdialog.models.build import Blueprint
from avdialog.runs.run import Run
from avdialog.runtime.cpu import reusing_freed_memory
from avdialog.runtime.devices import free_memory, start_accelerator, synchronize
from avdialog.scoring.meteor import why_unavailable
from avdialog.training.callbacks import own_callbacks
from avdialog.training.setup import TrainingData, TrainingSources, check_losses
from avdialog.training.step import Trainer


class Finding(NamedTuple):
    level: str  # "ok", "note" or "problem"
    text: str


class DryStore(Store):
    """A store that is never written. It has read every feature file, and gives zeros in place of their rows."""

    def __init__(self, source: Source, vocabulary: Vocabulary) -> None:
        self.dialogs, self.tokens = source.dialogs, [*map(vocabulary.encode_dialog, source.dialogs)]
        self.widths = {name: stream.width for name, stream in source.settings.streams.items()}
        self.extents, self.origins, self.timelines = {}, {}, {}
        for video, found in source.read_videos():
            self.extents[video] = [
                (0, len(rows), n) for rows, n in zip(found.rows, found.original_lengths, strict=True)
            ]
            self.origins |= found.origins
            self.timelines |= {video: found.timeline} if found.timeline else {}

    def rows(self, video: str) -> list[np.ndarray]:
        shapes = zip(self.extents[video], self.widths.values(), strict=True)
        return [np.broadcast_to(np.float32(0), (count, width)) for (_, count, _), width in shapes]

    @property
    def size(self) -> int:
        return sum(rows.nbytes for video in self.extents for rows in self.rows(video))


def check(settings: Settings, download: bool = False, measure: bool = True) -> Iterator[Finding]:
    """Go through all that `train` would, on dry stores, and then through the test splits."""
    stores: dict[tuple[Path, str], DryStore] = {}

    def store(source: Source, vocabulary: Vocabulary) -> DryStore:
        key = source.path, source.task.file_split + source.dataset.model_dump_json()
        return stores.get(key) or stores.setdefault(key, DryStore(source, vocabulary))

    sources = blueprint = data = None
    problems: list[Finding] = []
    with _noting(problems):
        sources = TrainingSources(settings)
    with _noting(problems):
        blueprint = Blueprint(settings)
        if download:
            blueprint.build()
            for name in settings.extract:
                Extraction(settings.extractors, torch.device("cpu")).load(name)
        with torch.device("meta"):
            weights = list(blueprint.build(pretrained=False).parameters())
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        yield Finding(
            "ok", f"{settings.backbone.name}: {trained:,} weights to train{'; all that it needs is cached' * download}."
        )
        data = sources and sources.open(blueprint.layout, store)
    if not (blueprint and data) or problems:
        yield from problems
        return

    datasets = [*data.training, *data.validation.values()]
    for task in present_splits(settings, "test"):
        with _noting(problems, "problem" if task.exists() else "note"):
            datasets.append(DialogDataset(store(Source(settings, task), blueprint.vocabulary), blueprint.layout, task))
            if not SplitScorer(task, questions_of(datasets[-1], settings).dialogs).dry_run():
                yield Finding(
                    "note",
                    f"{task.source} has no references beside it, so no scores; docs/data.md says where to get them.",
                )
    for dataset in datasets:
        yield from _describe(dataset, settings, set(data.videos))

    # `last` holds the weights and two moments, and is written beside its older self; `best` and kept epochs once.
    sizes = sum(each.size for each in stores.values()), 4 * trained * (7 + settings.train.keep_epochs)
    for what, size, folder in zip(("stores", "run"), sizes, (settings.processed, settings.runs), strict=True):
        free = shutil.disk_usage(next(path for path in (folder / "x").resolve().parents if path.exists())).free
        yield Finding(
            "ok" if size < free else "problem",
            f"Disk for the {what}: {_size(size)} in {folder}, which has {_size(free)} free.",
        )
    with _noting(problems):
        if settings.train.init_from:
            Run(settings.train.init_from).checkpoint(settings.train.init_checkpoint)
        own_callbacks(settings)
        if measure:
            # Each weight that trains also has a gradient, two moments, and a half-precision copy with its gradient.
            yield from plan_run(blueprint, data, 4 * sum(map(torch.numel, weights)) + 16 * trained)
    if reason := why_unavailable():
        yield Finding("note", reason)
    yield from problems


@contextmanager
def _noting(findings: list[Finding], level: str = "problem") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        findings.append(Finding(level, str(error)))


def _describe(dataset: DialogDataset, settings: Settings, trained_on: set[str]) -> Iterator[Finding]:
    videos, shapes = dataset.videos, ""
    for index, (name, stream) in enumerate(settings.streams.items()):
        if lengths := [length for video in videos if (length := dataset.store.extents[video][index][2])]:
            shapes += f"; {name} {min(lengths)} to {max(lengths)} rows of {stream.width} in {len(lengths)}"
    yield Finding(
        "ok", f"{dataset.split}, {dataset.source}: {len(dataset.turns):,} turns of {len(videos):,} videos{shapes}."
    )
    if dataset.cut_count:
        yield Finding(
            "note",
            f"{dataset.source}: {dataset.cut_count} of {len(dataset.turns)} turns will be cut to input.max_length.",
        )
    if dataset.split != "train" and (shared := [video for video in videos if video_key(video) in trained_on]):
        text = f"{len(shared)} videos of {dataset.source} are also in the training data: {some_of(shared)}."
        yield Finding("problem" if dataset.split == "test" and not dataset.task.shares_videos else "note", text)


def plan_run(blueprint: Blueprint, data: TrainingData, fixed_bytes: int) -> Iterator[Finding]:
    """A step's memory, the batch that fits and the run's time, from a few steps with random weights on this device."""
    settings = blueprint.settings
    accelerator = start_accelerator(settings.cpu)
    device, free = accelerator.device, free_memory(accelerator.device)
    if fixed_bytes > free:
        yield Finding(
            "note",
            f"The weights and optimiser need {_size(fixed_bytes)}, and this {device.type} has {_size(free)} free.",
        )
        return
    eager = change_settings(settings, ["train.compile=false", "train.cuda_graphs=false"])
    model, sampler = blueprint.build(pretrained=False), StepSampler(data.training, settings)
    check_losses(model, data, settings)
    trainer = Trainer(model, eager, sampler, accelerator)

    candidates = [dataset.example(int(dataset.lengths.argmax())) for dataset in data.training]
    longest = max(candidates, key=lambda example: len(example.ids))
    per_example = max(1, _activation_bytes(trainer, [longest] * 2) - _activation_bytes(trainer, [longest]))
    fitting = int(0.8 * (free - fixed_bytes) / per_example)  # the rest is for temporaries and fragmentation
    if trainer.fits_batch:
        sampler.batch_size = max(1, min(sampler.batch_size, fitting))
    batch_size = sampler.batch_size
    yield Finding(
        "ok" if batch_size <= fitting else "note",
        f"Memory: about {_size(fixed_bytes + batch_size * per_example)} for a batch of {batch_size}, "
        f"of the longest examples and in {trainer.precision}. "
        f"This {device.type} has {_size(free)} free, which fits a batch of about {fitting:,}.",
    )
    if not fitting:
        return

    # On a CPU, a large model's time grows with the batch, so a part of one tells it.
    size = min(batch_size, fitting, max(4, 10**9 // per_example) if device.type == "cpu" else batch_size)
    seconds = []
    with reusing_freed_memory(trainer.cpu_speedups):
        for step in range(3):
            examples = sampler.examples(step)
            batch = model.layout.collate([examples[index] for index in row_indices(len(examples), size)], training=True)
            batch = batch.to(device)
            passes = _seconds(device, partial(trainer.compute_gradients, [batch], step))
            seconds.append(passes * sampler.effective_batch / size + _seconds(device, partial(trainer.update, step)))
    step_seconds = min(seconds[1:])  # the first builds kernels and the optimiser's state
    yield Finding(
        "ok",
        f"Time: about {_duration(step_seconds * len(sampler))} for {len(sampler):,} steps on one {device.type}, "
        f"at {sampler.effective_batch / step_seconds:,.1f} examples a second in batches of {size}, "
        "uncompiled and without validation.",
    )


def _activation_bytes(trainer: Trainer, examples: list[Example]) -> int:
    """The bytes that a forward pass keeps for the backward pass."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = trainer.model.layout.collate(examples, training=True).to(trainer.device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), trainer.computing():
        trainer.model.train()(batch)
    return sum(sizes.values())


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _duration(seconds: float) -> str:
    unit, length = ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 120 else ("seconds", 1)
    return f"{seconds / length:,.0f} {unit}" if seconds >= 10 * length else f"{seconds / length:.1f} {unit}"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
