"""The examples that a run trains and validates on, from every dataset of its mixture."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from avdialog.config.settings import Settings
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import OriginCheck, Origins
from avdialog.data.features import Features, check_no_shared_features
from avdialog.data.layout import Layout
from avdialog.data.sampler import StepSampler, effective_batch
from avdialog.data.store import Source, Store, data_id, training_tasks
from avdialog.dialog.time import no_times
from avdialog.errors import UserError, some_of
from avdialog.extract.encoders import model_files_id
from avdialog.extract.extraction import KINDS
from avdialog.extract.stretches import open_store
from avdialog.files.formats import fingerprint
from avdialog.inference.generator import MOST_CANDIDATES
from avdialog.runs.leaks import ALLOW, chosen_on, identify, is_same_file, overlap, trained_on
from avdialog.runs.run import Run, SeenVideos, Videos
from avdialog.tasks import get_task
from avdialog.tasks.own_metrics import own_metrics
from avdialog.tasks.task import Task, held_out_videos, names_a_video
from avdialog.training.freezing import check_frozen_weights
from avdialog.training.objectives import objective_class, warn_of_unread_settings
from avdialog.training.objectives.grpo import rewards_need_spans

log = logging.getLogger(__name__)

SPAN_METRICS = ["IoU-1", "IoU-2"]
WHERE_SPANS_ARE = "`reason` in dialogs, or dataset.columns.span in a table"
NO_SPANS = f"train.spans needs training answers with time spans ({WHERE_SPANS_ARE}), and there are none."
LEAST_ANSWER_ROOM = 128  # other questions than the training ones may need longer answers


class TrainingData(NamedTuple):
    """The examples of every dataset in a run's mixture."""

    training: list[DialogDataset]
    validation: dict[str, DialogDataset]  # by the dataset's name
    origins: Origins
    videos: SeenVideos

    @property
    def datasets(self) -> list[DialogDataset]:
        return [*self.training, *self.validation.values()]

    @property
    def has_captions(self) -> bool:
        return any(dialog.caption or dialog.summary for dataset in self.training for dialog in dataset.store.dialogs)

    def answers(self) -> list[str]:
        return [answer for dataset in self.training for answer in dataset.answers()]

    def answer_sets(self) -> dict[str, Any]:
        """The majority baseline's answers and the closed set. By reader, as a mixture's tasks have other answers."""
        by_reader: dict[str, list[DialogDataset]] = {}
        for dataset in self.training:
            by_reader.setdefault(dataset.settings.reader, []).append(dataset)
        sets = {}
        for reader, datasets in by_reader.items():
            answers = sorted({answer for dataset in datasets for answer in dataset.answers()})
            sets[reader] = {
                "commonest": datasets[0].task.majority_answers(datasets[0].dialogs()),
                "closed_set": answers if len(answers) <= MOST_CANDIDATES else None,
            }
        return sets

    def plan(self, sampler: StepSampler) -> str:
        """The id of the training data, and of the steps that it is cut into."""
        ids = [_dataset_id(dataset) for dataset in self.training]
        return fingerprint([ids, len(sampler), sampler.effective_batch])

    def validation_id(self) -> str:
        return fingerprint({name: _dataset_id(dataset) for name, dataset in self.validation.items()})


def _dataset_id(dataset: DialogDataset) -> str:
    durations = []
    if dataset.learns_spans or rewards_need_spans(dataset.layout.settings):
        timelines = map(dataset.timeline, dataset.clips)
        durations = [timeline and timeline.duration for timeline in timelines]
    return data_id(dataset.store.dialogs, dataset.store.manifest.features, durations)


def _check_tower_weights(origins: Origins, settings: Settings) -> None:
    """Refuse tokens that the backbone's towers made when they had other weights than the run would begin with."""
    for name in settings.native_streams:
        origin = origins.get(name)
        tower = settings.extractors[name]
        if not (origin and origin.weights) or tower.model != settings.backbone.name:
            continue
        if model_files_id(tower.model, KINDS[tower.kind].more_files) not in (None, origin.weights):
            raise UserError(
                f"The stream {name} was extracted when {tower.model} had other weights or another configuration. "
                "Extract it again, into another folder or after deleting it."
            )


def _may_have_spans(source: Source) -> bool:
    """True also if they could not be read, which is reported with its cause later."""
    return "spans" in source.task.unread or any(turn.spans for dialog in source.dialogs for turn in dialog.turns)


def _check_spans(data: TrainingData, settings: Settings) -> None:
    turns = [(dataset, index) for dataset in data.training for index in range(len(dataset))]
    given = sum(bool(dataset.dialog(index).last.spans) for dataset, index in turns)
    usable = sum(bool(dataset.targets(index)["span_ious"].any()) for dataset, index in turns)
    if not given:
        raise UserError(NO_SPANS)
    problem = f"The time spans of {given - usable} answers are empty, reversed or past their video's end"
    if not usable:
        raise UserError(f"{problem}, and there are no others. Are they in seconds?")
    if usable < given:
        log.warning("%s, and are left out.", problem)
    log.info("%d of %d training answers have a time span.", usable, len(turns))
    if settings.train.select_by in SPAN_METRICS and not data.validation["dataset"].has_spans:
        raise UserError(
            f"train.select_by = {settings.train.select_by} needs validation answers with spans ({WHERE_SPANS_ARE})."
        )


class TrainingSources:
    """The dialogs that a run trains and validates on. Reading them needs no model, so their faults are found first."""

    def __init__(self, settings: Settings, resuming: bool = False) -> None:
        if settings.dataset.train is None:
            name = settings.dataset.name or "The dataset"
            raise UserError(f"{name} has no training split. Name one with dataset.train.")
        effective_batch(settings.train, int(os.environ.get("WORLD_SIZE", 1)))
        self.settings = settings
        self.resuming = resuming
        self.objective = objective_class(settings)
        warn_of_unread_settings(settings)
        self.training = [Source(settings, task) for task in training_tasks(settings, "train").values()]
        self.validation = {name: Source(settings, task) for name, task in training_tasks(settings, "val").items()}
        check_no_shared_features(source.features for source in [*self.training, *self.validation.values()])
        if settings.train.spans and not any(map(_may_have_spans, self.training)):
            # Now, as their columns may have been taken for stretches, which take long to make.
            raise UserError(NO_SPANS)
        self._check_selection()
        check_frozen_weights(settings)
        if not settings.extract:  # downloaded features; extracted ones depend on the backbone, which comes first
            for source in self.training:
                source.check_has_streams()

    def open(self, layout: Layout, store: Callable[[Source], Store] = open_store) -> TrainingData:
        """Lay out the examples, from stores that are preprocessed first if need be."""
        if not self.resuming:  # a stopped run goes on as it began
            for source in [*self.training, *self.validation.values()]:
                source.check_extracted()
        held_out = self._held_out()
        origins = OriginCheck()

        def examples_of(source: Source) -> DialogDataset:
            one_pass = source.split != "train" or not self.objective.makes_examples
            dataset = DialogDataset(store(source), layout, source.task, held_out, one_pass)
            origins.add(str(source.path), dataset.store.origins | source.transcribed_by)
            return dataset

        training = [examples_of(source) for source in self.training]
        validation = {name: examples_of(source) for name, source in self.validation.items()}
        if not self.resuming:
            _check_tower_weights(origins.origins, self.settings)
        data = TrainingData(training, validation, origins.origins, self._seen_videos(training, validation, held_out))
        longest_answer = max(len(layout.answer_ids(answer)) for answer in set(data.answers()))
        layout.answer_room = max(LEAST_ANSWER_ROOM, 2 * longest_answer)
        is_timed = any(dataset.store.stretches for dataset in training)
        if self.settings.input.window and not (is_timed or self.resuming):
            raise UserError(f"input.window is set, but {no_times(training[0].source)}")
        for dataset in training:
            dataset.warn_of_sparse_frames()
        if self.settings.train.spans:
            _check_spans(data, self.settings)

        reader = self.settings.dataset.reader
        if self.settings.decode.method == "choose" and not data.answer_sets()[reader]["closed_set"]:
            raise UserError(
                f"decode.method = choose needs a closed set of at most {MOST_CANDIDATES:,} training answers."
            )
        return data

    def _check_selection(self) -> None:
        """Refuse a way to pick the best checkpoint that validation cannot follow."""
        train = self.settings.train
        own_metrics(self.settings.metrics)  # one that cannot be imported fails now
        if "dataset" not in self.validation and (train.patience or train.selects_by_score):
            raise UserError("train.select_by and train.patience need dataset.val or dataset.holdout.")
        if train.patience and not train.criterion:
            raise UserError(f"With train.objective = {train.objective}, train.patience needs train.select_by.")
        if not (train.select_by and train.selects_by_score):
            return
        metrics = [*self.validation["dataset"].task.metrics, *self.settings.metrics]
        if train.spans:
            metrics += SPAN_METRICS
        is_part_of_own = train.select_by.startswith(tuple(f"{name}_" for name in self.settings.metrics))
        if train.select_by not in metrics and not is_part_of_own:
            raise UserError(f"train.select_by: this dataset has no {train.select_by}, but {', '.join(metrics)}.")

    def _held_out(self) -> set[str]:
        """The videos that any dataset of the mixture holds out, and that none may therefore train on."""
        videos = set()
        for source in self.training:
            videos |= held_out_videos(source.dialogs, source.dataset.holdout)
        return set(filter(names_a_video, videos))

    def _seen_videos(
        self, training: list[DialogDataset], validation: dict[str, DialogDataset], held_out: set[str]
    ) -> SeenVideos:
        """The videos that will shape the weights, of which none may score them."""
        if self.resuming:  # a stopped run has recorded them, and its parent may be gone
            return SeenVideos({}, {}, {})
        learned, inherited = self._seen_by_parent(held_out)
        for source, dataset in zip(self.training, training, strict=True):
            learned |= identify(dataset.videos, source.features)
        scoring = {}
        for name, source in self.validation.items():
            scoring[name] = Scoring(source.task, identify(validation[name].videos, source.features))
        choosing = scoring["dataset"].videos if "dataset" in scoring and self.settings.train.criterion else {}

        tasks = [source.task for source in self.training]
        check_no_leaks(self.settings, tasks, learned, list(scoring.values()), inherited | choosing)
        return SeenVideos(learned, choosing, inherited)

    def _seen_by_parent(self, held_out: set[str]) -> tuple[Videos, Videos]:
        """The videos that the weights of `train.init_from` were trained on, and those that they were chosen on."""
        train = self.settings.train
        if not train.init_from:
            return {}, {}
        parent = Run(train.init_from)
        videos = trained_on(parent)
        seen = sorted(held_out.intersection(videos))
        if seen:
            raise UserError(
                f"train.init_from: {parent.folder} was trained on {len(seen)} held-out videos: {some_of(seen)}."
            )
        return videos, chosen_on(parent, parent.checkpoint(train.init_checkpoint).stem)


# Refusing, before training, splits that have videos in common.


class Scoring(NamedTuple):
    """A split that a model will be scored on."""

    task: Task
    videos: Videos


def check_no_leaks(
    settings: Settings, training: list[Task], trained_on: Videos, validation: list[Scoring], chosen_on: Videos
) -> None:
    """No split that scores the run may have its training videos, and no test split those that choose its checkpoint."""
    choosing = get_task(settings.dataset, "val")
    problems = []
    for task, videos in [*validation, *_test_splits(settings)]:
        seen = [] if task.shares_videos else overlap(videos, trained_on)
        chosen = [] if task.shares_videos or task.split != "test" else overlap(videos, chosen_on)
        split = f"the {task.split} split {task.source}"
        if seen:
            problems.append(f"{len(seen)} videos of {split} are also in the training data: {some_of(seen)}.")
        elif any(is_same_file(task, other) for other in training):
            problems.append(f"The run would train on {split}.")
        if chosen:
            problems.append(f"{len(chosen)} videos of {split} would also choose the checkpoint: {some_of(chosen)}.")
        elif task.split == "test" and settings.train.criterion and is_same_file(task, choosing):
            problems.append(f"The checkpoint would be chosen on {split}.")
    if problems and not any(dataset.allow_overlap for dataset in settings.datasets.values()):
        advice = "Give each split videos of its own; dataset.holdout=0.1 validates on a part of the training file."
        sources = [str(task.source) for task in training]
        if settings.train.init_from:
            sources.append(f"all that {settings.train.init_from} was trained on")
        problems.append(f"The training data is {' and '.join(sources)}.")
        raise UserError("\n".join([*problems, f"{advice} {ALLOW}"]))
    for problem in problems:
        log.warning("%s", problem)


def _test_splits(settings: Settings) -> Iterator[Scoring]:
    """Those that can be read now. `evaluate` checks any other when it comes to it."""
    tasks = get_task(settings.dataset, "test").editions()
    tasks += [get_task(dataset, "test") for dataset in settings.mixture.values() if dataset.test]
    for task in tasks:
        if not task.exists():
            continue
        try:
            videos = [dialog.video for dialog in task.dialogs()]
            yield Scoring(task, identify(videos, Features(settings.streams, task.settings, for_test=True)))
        except Exception as error:  # a user's reader may fail in any way, as on AVSD's default file
            log.info("The test split is not looked over for leaks now: %s", error)
