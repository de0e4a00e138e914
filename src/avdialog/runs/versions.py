"""The settings under which a run of an earlier release behaves as it did then."""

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


def as_read_in_format(settings: Settings, version: int) -> Settings:
    """For resuming: tables are read as they were then, without options or types, so that the examples stay the same."""
    if version >= 3:
        return settings

    def plain(dataset: DatasetSettings) -> DatasetSettings:
        if "table" not in (reader_of(dataset, "train"), reader_of(dataset, "val")):
            return dataset
        return dataset.model_copy(update={"columns": dataset.columns.model_copy(update={"options": "", "type": ""})})

    mixture = {name: plain(dataset) for name, dataset in settings.mixture.items()}
    return settings.model_copy(update={"dataset": plain(settings.dataset), "mixture": mixture})


def _as_in_format_2(settings: Settings) -> Settings:
    """A video-language model trained in one pass even if its template spaces an answered turn otherwise."""
    if not (settings.video_stream and settings.input.one_pass):
        return settings
    return settings.model_copy(update={"input": settings.input.model_copy(update={"one_pass": "loose"})})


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
    return dataset.model_copy(update={"columns": dataset.columns.model_copy(update={"video": ""})})
