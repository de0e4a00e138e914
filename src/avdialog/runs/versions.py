"""The settings under which a run of an earlier release behaves as it did then."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from avdialog.config.load import change_settings
from avdialog.config.scopes import Change, Scope, diff
from avdialog.config.settings import GENERATION_LOSS, DatasetSettings, Settings, TrainSettings
from avdialog.tasks import reader_of

log = logging.getLogger(__name__)

# The settings whose defaults, or values in a preset, were others before format 4, each with today's.
NEW_DEFAULTS: dict[str, Any] = {
    "input.alignment": "per_stream",
    "input.history": None,
    "input.max_length": None,
    "decode.beams": 1,
    "decode.max_length": None,
    "decode.length_reward": 0,
    "train.select_by": None,
    "dataset.test_turns": None,
}
# What the preset `mixer_clips` had then, and has today.
NEW_IN_MIXER_CLIPS = {
    "streams.appearance.dropout": Change(0.3, 0.7),
    "streams.sound.dropout": Change(0.2, 0.8),
    "loss_weights.elbo_local": Change(100, 1),
    "loss_weights.elbo_global": Change(100, 1),
    "optim.backbone_lr": Change(1e-3, 2e-3),
    "optim.lr": Change(2e-3, 3e-4),
}
NO_REWARD = 1e-30  # asks for the published search, and changes no score in it


def as_it_began(settings: Settings, began_with: Settings, version: int, given: Collection[str]) -> Settings:
    """A command's settings for the stored run that it began: with that run's values where only a default has changed.

    `given` names those that the command sets itself.
    """
    overrides = []
    for name, change in diff(began_with, settings, Scope.ALL).items():
        has_new_default = name in NEW_DEFAULTS and change.after == NEW_DEFAULTS[name]
        is_our_change = has_new_default or change == NEW_IN_MIXER_CLIPS.get(name)
        if version < 4 and is_our_change and name not in given:
            overrides.append(f"{name}={json.dumps(change.before)}")
    if overrides:
        log.warning("The run goes on with the defaults that it began with: %s.", ", ".join(overrides))
        settings = change_settings(settings, overrides)
    return as_in_format(settings, version)


def as_in_format(settings: Settings, version: int) -> Settings:
    """The settings with the behaviour of runs in that format, wherever today's defaults differ from it."""
    if version < 4:
        settings = _as_in_format_3(settings)
    if version < 3:
        settings = _as_in_format_2(settings)
    if version < 2:
        settings = _as_in_format_1(settings)
    return settings


def for_other_questions(settings: Settings, trained_with: Settings, version: int) -> Settings:
    """An older run reads its own tables as it did then, and any other as a new run would.

    Before format 3 it reads no options in its own, unless `decode.choices` asks for that.
    """
    dataset = settings.dataset
    own_files = [trained_with.dataset.source(split) for split in ("val", "test")]
    is_own = [dataset.source(split) for split in ("val", "test")] == own_files
    if trained_with.dataset.guess and not is_own:
        dataset = dataset.model_copy(update={"guess": False})
    if version < 3 and (settings.decode.choices or not is_own):
        unset = {name: None for name in ("options", "id", "type") if getattr(dataset.columns, name) == ""}
        dataset = _with_columns(dataset, unset)
    return settings.model_copy(update={"dataset": dataset})


def for_a_new_run(settings: Settings, version: int, is_bart: bool) -> Settings:
    """A stored run's settings for a run that goes on from it, without the old defaults that would spoil that one."""
    if version >= 4:
        return settings
    overrides = ["dataset.guess=false", "pretrained.ask_for_form=true"]
    overrides.append(f"train.span_shift={TrainSettings().span_shift}")
    if settings.train.select_by == GENERATION_LOSS:
        overrides.append("train.select_by=null")
    is_published_recipe = is_bart and settings.input.alignment == "shortest"
    if settings.decode.length_reward in (0.3, NO_REWARD) and not is_published_recipe:
        overrides.append("decode.length_reward=0")
    if settings.decode.max_length in (20, 24, 48) and not is_published_recipe:  # the presets' limits
        overrides.append("decode.max_length=null")
    return change_settings(settings, overrides)


def for_another_test_file(settings: Settings, version: int, given: Mapping[str, Any]) -> list[str]:
    """The overrides that keep an old run's default of last turns from a test file that the command names."""
    is_another = given.get("dataset.test") not in (None, str(settings.dataset.test))
    return ["dataset.test_turns=null"] if version < 4 and is_another and settings.dataset.test_turns == "last" else []


def _as_in_format_3(settings: Settings) -> Settings:
    changes: dict[str, Any] = {}
    if settings.decode.length_reward == 0:  # the search was always the published one
        changes["decode"] = settings.decode.model_copy(update={"length_reward": NO_REWARD})
    if settings.video_stream:
        changes["pretrained"] = settings.pretrained.model_copy(update={"ask_for_form": False})
    train: dict[str, Any] = {"span_shift": 0.0} if settings.train.spans else {}
    if settings.train.objective == "supervised" and settings.train.select_by == GENERATION_LOSS:  # as it is today
        train["select_by"] = None
    changes["train"] = settings.train.model_copy(update=train)
    changes["dataset"] = _dataset_in_format_3(settings.dataset)
    changes["mixture"] = {name: _dataset_in_format_3(dataset) for name, dataset in settings.mixture.items()}
    return settings.model_copy(update=changes)


def _dataset_in_format_3(dataset: DatasetSettings) -> DatasetSettings:
    changes: dict[str, Any] = {"guess": _has_table(dataset)}
    has_own_dialogs = dataset.test is not None and dataset.reader in ("avsd", "table")
    if dataset.test_turns == "last" and not has_own_dialogs:  # the default, which made no difference there
        changes["test_turns"] = None
    return dataset.model_copy(update=changes)


def _has_table(dataset: DatasetSettings) -> bool:
    return "table" in (reader_of(dataset, "train"), reader_of(dataset, "val"), reader_of(dataset, "test"))


def _as_in_format_2(settings: Settings) -> Settings:
    mixture = {name: _without_options(dataset) for name, dataset in settings.mixture.items()}
    changes: dict[str, Any] = {"dataset": _without_options(settings.dataset), "mixture": mixture}
    # A video-language model trained in one pass even if its template spaces an answered turn otherwise.
    if settings.video_stream and settings.input.one_pass:
        changes["input"] = settings.input.model_copy(update={"one_pass": "loose"})
    return settings.model_copy(update=changes)


def _without_options(dataset: DatasetSettings) -> DatasetSettings:
    """Before format 3, a table's options, ids and types were not read."""
    if not _has_table(dataset):
        return dataset
    return _with_columns(
        dataset, {name: "" for name in ("options", "id", "type") if getattr(dataset.columns, name) is None}
    )


def _with_columns(dataset: DatasetSettings, columns: dict[str, Any]) -> DatasetSettings:
    return dataset.model_copy(update={"columns": dataset.columns.model_copy(update=columns)})


def _as_in_format_1(settings: Settings) -> Settings:
    overrides = ["input.exact_template=false"]
    for name in settings.streams:
        overrides += [f"streams.{name}.standardize=false", f"streams.{name}.time_embedding=false"]
    changed = change_settings(settings, overrides)
    return settings.model_copy(
        update={
            "streams": changed.streams,
            "input": changed.input,
            "dataset": _without_video_column(settings.dataset),
            "mixture": {name: _without_video_column(dataset) for name, dataset in settings.mixture.items()},
        }
    )


def _without_video_column(dataset: DatasetSettings) -> DatasetSettings:
    """In format 1, a table's video column was not looked for by its usual names."""
    if dataset.reader != "table" or dataset.columns.video is not None:
        return dataset
    return _with_columns(dataset, {"video": ""})
