"""Looking over a set-up without training or writing anything."""

import shutil
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch

from avdialog.config.settings import Settings, Split
from avdialog.data.dataset import held_out_videos
from avdialog.data.preprocess import Source, present_splits
from avdialog.errors import UserError, some_of
from avdialog.evaluation.exam import Exam
from avdialog.extract.extraction import Extraction
from avdialog.files.dialogs import video_key
from avdialog.models.build import Blueprint
from avdialog.scoring.meteor import why_unavailable


class Finding(NamedTuple):
    level: str  # "ok", "note" or "problem"
    text: str


def check(settings: Settings, download: bool = False) -> Iterator[Finding]:
    blueprint, weights_bytes = None, 0
    try:
        blueprint = Blueprint(settings)
        if download:
            blueprint.build()
            for name in settings.extract:
                Extraction(settings.extract, torch.device("cpu")).load(name)
        weights_bytes = _weights_bytes(blueprint)
        cached = "; all that it needs is cached" if download else ""
        yield Finding("ok", f"{settings.backbone.name}: {weights_bytes // 4:,} weights to train{cached}.")
    except UserError as error:
        yield Finding("problem", str(error))

    splits: list[Split] = ["train", "val"]
    needed = [(dataset, split) for dataset in settings.datasets.values() for split in splits if dataset.source(split)]
    sources: list[Source] = []
    store_bytes = 0
    for dataset, split in needed + present_splits(settings, "test"):
        try:
            source = Source(settings, dataset, split)
            sources.append(source)
            if source.split == source.file_split:
                store_bytes += yield from _check_source(source, blueprint)
        except UserError as error:
            absent_test = split == "test" and not (dataset.source("test") or dataset.train).exists()
            yield Finding("note" if absent_test else "problem", str(error))
    yield from _check_overlap(sources)

    # `last` holds the weights and two moments, and is written beside its older self; `best` and kept epochs once.
    run_bytes = weights_bytes * (7 + settings.train.keep_epochs)
    for what, size, folder in (("stores", store_bytes, settings.processed), ("run", run_bytes, settings.runs)):
        free = shutil.disk_usage(next(path for path in (folder / "x").resolve().parents if path.exists())).free
        yield Finding(
            "ok" if size < free else "problem",
            f"Disk for the {what}: {_size(size)} in {folder}, which has {_size(free)} free.",
        )
    if reason := why_unavailable():
        yield Finding("note", reason)


def _check_source(source: Source, blueprint: Blueprint | None) -> Generator[Finding, None, int]:
    """Gives the bytes that its store takes."""
    settings = source.settings
    kept: dict[str, list[Any]] = {}
    lengths: list[list[int]] = [[] for _ in settings.streams]
    for video, (rows, original_lengths, *_) in source.read_videos():
        kept[video] = [range(len(stream)) for stream in rows]  # the layout only counts rows
        for known, length in zip(lengths, original_lengths, strict=True):
            known += [length] * (length > 0)
    asked = [(dialog, turn) for dialog in source.dialogs for turn in range(dialog.first_asked, len(dialog.turns))]
    shapes = "".join(
        f"; {name} {min(known)} to {max(known)} rows of {stream.width} in {len(known)}"
        for (name, stream), known in zip(settings.streams.items(), lengths, strict=True)
        if known
    )
    yield Finding(
        "ok", f"{source.split}, {source.path}: {len(asked):,} turns of {len(source.videos):,} videos{shapes}."
    )

    if blueprint:
        cut = 0
        for dialog in (dialog for dialog in source.dialogs if dialog.video in kept):
            ids = blueprint.vocabulary.encode_dialog(dialog)
            for turn in range(dialog.first_asked, len(dialog.turns)):
                try:
                    cut += blueprint.layout.encode(ids, [turn], kept[dialog.video]).cut
                except UserError as error:
                    raise UserError(f"{source.path}, video {dialog.video}, turn {turn + 1}: {error}.") from error
        if cut:
            yield Finding("note", f"{source.path}: {cut} of {len(asked)} turns will be cut to input.max_length.")
    if source.split != "test" and any(dialog.turns[turn].answer is None for dialog, turn in asked):
        yield Finding("problem", f"{source.path} has undisclosed answers. Never train or validate on a test file.")
    if source.split == "test":
        exam = Exam(asked, source.dataset, "test")
        exam.check_references()
        if exam.scorer is None:
            yield Finding(
                "note", f"{source.path} has no references beside it, so no scores; docs/data.md says where to get them."
            )
    widths = [stream.width for stream in settings.streams.values()]
    return sum(4 * len(rows) * width for streams in kept.values() for rows, width in zip(streams, widths, strict=True))


def _check_overlap(sources: list[Source]) -> Iterator[Finding]:
    trained: set[str] = set()
    for source in (source for source in sources if source.split == "train"):
        trained |= set(map(video_key, source.videos.keys() - held_out_videos(source.dialogs, source.dataset.holdout)))
    for source in (source for source in sources if source.file_split != "train"):
        named = source.dataset.reader != "table" or source.dataset.columns.video
        if named and (shared := [video for video in source.videos if video_key(video) in trained]):
            level = "problem" if source.split == "test" else "note"
            yield Finding(
                level, f"{len(shared)} videos of {source.path} are also in the training data: {some_of(shared)}."
            )


def _weights_bytes(blueprint: Blueprint) -> int:
    with torch.device("meta"):
        model = blueprint.build(pretrained=False)
    return 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
