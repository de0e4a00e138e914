"""What training starts from: its data, a new model, or an earlier run that it may go on with."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from avdialog.config.aliases import RENAMED
from avdialog.config.hocon import flatten
from avdialog.config.load import override_layer
from avdialog.config.settings import FREE_ON_RESUME, Settings
from avdialog.data.dataset import DialogDataset, held_out_anywhere, stream_rows
from avdialog.data.features import OriginCheck, Origins, check_no_shared_features
from avdialog.data.layout import Layout
from avdialog.data.preprocess import Source, training_tasks
from avdialog.data.sampler import StepSampler, effective_batch
from avdialog.data.store import Store
from avdialog.data.vocabulary import Vocabulary
from avdialog.errors import UserError, some_of, suggestion
from avdialog.files.formats import fingerprint
from avdialog.files.videos import video_key
from avdialog.inference.answerer import MOST_CANDIDATES
from avdialog.models.build import Blueprint
from avdialog.models.mst_mixer import GENERATION, Model
from avdialog.runs.run import FINISHED, Run, as_in_version_1, check_free, is_run
from avdialog.runs.transfer import start_from
from avdialog.runs.weights import read_progress
from avdialog.tasks import own_metrics
from avdialog.tasks.base import names_a_video
from avdialog.training.state import Progress

log = logging.getLogger(__name__)


class TrainingData(NamedTuple):
    """The examples of every dataset in a run's mixture."""

    training: list[DialogDataset]
    validation: dict[str, DialogDataset]
    origins: Origins
    videos: list[str]  # the keys of all that the weights will have been trained on

    @property
    def has_captions(self) -> bool:
        return any(dialog.caption or dialog.summary for data in self.training for dialog in data.store.dialogs)

    def answers(self) -> list[str]:
        return [answer for dataset in self.training for answer in dataset.answers()]

    def answer_sets(self) -> dict[str, Any]:
        """By reader, as a mixture's tasks have answers of different kinds."""
        sets: dict[str, Any] = {}
        for data in self.training:
            found = sets.setdefault(
                data.settings.reader, {"commonest": data.task.commonest(data.dialogs()), "closed_set": []}
            )
            found["closed_set"] = sorted({*found["closed_set"], *data.answers()})
        return {
            name: s | {"closed_set": None} if len(s["closed_set"]) > MOST_CANDIDATES else s for name, s in sets.items()
        }

    def plan(self, sampler: StepSampler) -> str:
        """A fingerprint of the training examples and the number of steps."""
        return fingerprint(
            [[data.store.manifest["checksums"] for data in self.training], len(sampler), sampler.effective_batch]
        )

    def validation_fingerprint(self) -> str:
        return fingerprint({name: data.store.manifest["checksums"] for name, data in self.validation.items()})


class TrainingSources:
    """The dialogs that a run trains and validates on. Reading them needs no model, so their faults are found first."""

    def __init__(self, settings: Settings) -> None:
        effective_batch(settings.train, int(os.environ.get("WORLD_SIZE", 1)))
        self.settings = settings
        self.training = [Source(settings, task) for task in training_tasks(settings, "train").values()]
        self.validation = {name: Source(settings, task) for name, task in training_tasks(settings, "val").items()}
        check_no_shared_features(source.features for source in [*self.training, *self.validation.values()])
        if "dataset" not in self.validation and (settings.train.select_by != GENERATION or settings.train.patience):
            raise UserError("train.select_by and train.patience need dataset.val or dataset.holdout.")
        criterion, own = settings.train.select_by, own_metrics(settings.metrics)
        if criterion != GENERATION and criterion not in (metrics := [*self.validation["dataset"].task.metrics, *own]):
            raise UserError(f"train.select_by: this dataset has no {criterion}, but {', '.join(metrics)}.")

    def open(self, layout: Layout, store: Callable[[Source, Vocabulary], Store] = Source.store) -> TrainingData:
        """Lay out the examples, from stores that are preprocessed first if need be."""
        held_out, found = held_out_anywhere(self.training), OriginCheck()

        def dataset(source: Source) -> DialogDataset:
            opened = DialogDataset(store(source, layout.vocabulary), layout, source.task, held_out)
            found.add(str(source.path), opened.store.origins | source.transcribed_by)
            return opened

        training, validation = [*map(dataset, self.training)], {n: dataset(s) for n, s in self.validation.items()}
        videos = {video_key(video) for data in training for video in data.videos if names_a_video(video)}
        if parent := self.settings.train.init_from:
            if (recorded := Run(parent).training_videos()) is None:
                log.warning("%s does not record its training videos. Make sure that none is held out here.", parent)
            inherited = {video_key(video) for video in recorded or ()}
            if seen := sorted(inherited & held_out):
                raise UserError(
                    f"train.init_from: {parent} was trained on {len(seen)} held-out videos: {some_of(seen)}."
                )
            videos |= inherited
        data = TrainingData(training, validation, found.origins, sorted(videos))
        reader = self.settings.dataset.reader
        if self.settings.decode.method == "choose" and not data.answer_sets()[reader]["closed_set"]:
            raise UserError(
                f"decode.method = choose needs a closed set of at most {MOST_CANDIDATES:,} training answers."
            )
        return data


def new_model(blueprint: Blueprint, data: TrainingData) -> Model:
    """The model before its first step, with the statistics of the streams that it standardises."""
    settings, model = blueprint.settings, blueprint.build()
    for index, projection in enumerate(model.projections):
        if projection.standardize and len(rows := stream_rows(data.training, index)):
            projection.fit(torch.from_numpy(rows))
    if settings.train.init_from:
        start_from(model, settings, data.origins, Run(settings.train.init_from))
    return model


@torch.no_grad()
def check_losses(model: Model, data: TrainingData, settings: Settings) -> None:
    """Try the user's losses once, and refuse a weight for a loss that nothing returns, which would do nothing."""
    if (custom := settings.loss_weights.keys() - Settings().loss_weights.keys()) or settings.losses:
        dataset = data.training[0]
        losses = model(model.layout.collate([dataset.example(0), dataset.example(len(dataset) - 1)])).losses
        for name in sorted(custom - losses.keys()):
            hint = suggestion(name, losses) or f" It has: {', '.join(losses)}."
            raise UserError(f"loss_weights.{name}: the model has no such loss.{hint}")


def default_tag(preset: str, overrides: Sequence[str], settings: Settings) -> str:
    """The preset's name and a hash of the overrides, so that the same command resumes and another is another run."""
    released = {name: alias for alias, name in RENAMED.items()}  # a renamed setting keeps its runs' tags
    changes = {released.get(key, key): value for key, value in flatten(override_layer(overrides).values).items()}
    tag = f"{preset}-{fingerprint(changes, 6)}" if changes else preset
    if changes and is_run(settings.runs / tag) and _order(Run(settings.runs / tag).settings) != _order(settings):
        return f"{tag}-{fingerprint(_order(settings), 6)}"  # the first hash is blind to it
    return tag


def _order(settings: Settings) -> dict[str, list[str]]:
    return {"the order of streams": list(settings.streams), "the order of mixture": list(settings.mixture)}


def earlier_run(folder: Path, settings: Settings) -> tuple[Settings, Run | None, Progress | None]:
    """The settings to go on with, the run that is in the folder if any, and how far it is."""
    if not is_run(folder):
        check_free(folder)
        return settings, None, None
    run = Run(folder)
    if run.description["version"] == 1:  # it goes on as it began
        settings = as_in_version_1(settings)
    before, now = (flatten(each.model_dump(mode="json")) | _order(each) for each in (run.settings, settings))
    changed = [key for key in before | now if before.get(key) != now.get(key) and not key.startswith(FREE_ON_RESUME)]
    if changed or "imported_from" in run.description:
        differences = some_of(f"{key} was {before.get(key)}" for key in changed) or "it was imported"
        raise UserError(f"{folder} is a run with other settings ({differences}). Give another --tag.")
    if not run.path("last").exists():
        if (folder / FINISHED).exists():
            raise UserError(f"{folder} is finished, though last.safetensors is gone. Give another --tag.")
        return settings, run, None
    return settings, run, Progress(**read_progress(run.path("last")))


def check_same_data(folder: Path, progress: Progress, fresh: Progress) -> None:
    """Refuse to resume on other data, and fill in what an earlier release did not record."""
    if progress.plan != fresh.plan:
        raise UserError(f"{folder} began with other training data or another effective batch. Give another --tag.")
    if progress.validation not in (None, fresh.validation):
        raise UserError(
            f"{folder} began with other validation data, which picks its best checkpoint. Give another --tag."
        )
    progress.validation, progress.total_steps = fresh.validation, fresh.total_steps
