"""The settings under which a run of an earlier release behaves as it did then."""

from typing import Any

from avdialog.config.load import change_settings
from avdialog.config.settings import DatasetSettings, Settings
from avdialog.tasks import reader_of


def as_in_format(settings: Settings, version: int) -> Settings:
    """The settings with the behaviour of runs in that format, wherever today's defaults differ from it."""
    if version < 3:
        settings = _as_in_format_2(settings)
    if version < 2:
        settings = _as_in_format_1(settings)
    return settings


def for_other_questions(settings: Settings, trained_with: Settings, version: int) -> Settings:
    """An older run reads no options in its own tables. It does in other ones, or if `decode.choices` asks for that."""
    dataset = settings.dataset
    own_files = [trained_with.dataset.source(split) for split in ("val", "test")]
    is_as_trained = [dataset.source(split) for split in ("val", "test")] == own_files and not settings.decode.choices
    if version >= 3 or is_as_trained:
        return settings
    unset = {name: None for name in ("options", "id", "type") if getattr(dataset.columns, name) == ""}
    return settings.model_copy(update={"dataset": _with_columns(dataset, unset)})


def _as_in_format_2(settings: Settings) -> Settings:
    mixture = {name: _without_options(dataset) for name, dataset in settings.mixture.items()}
    changes: dict[str, Any] = {"dataset": _without_options(settings.dataset), "mixture": mixture}
    # A video-language model trained in one pass even if its template spaces an answered turn otherwise.
    if settings.video_stream and settings.input.one_pass:
        changes["input"] = settings.input.model_copy(update={"one_pass": "loose"})
    return settings.model_copy(update=changes)


def _without_options(dataset: DatasetSettings) -> DatasetSettings:
    """Before format 3, a table's options, ids and types were not read."""
    if "table" not in (reader_of(dataset, "train"), reader_of(dataset, "val"), reader_of(dataset, "test")):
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
