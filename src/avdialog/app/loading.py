"""The two ways to begin a conversation."""

from collections.abc import Sequence
from pathlib import Path

from avdialog.app.assistants import Assistant, PretrainedAssistant, RunAssistant
from avdialog.models.run import Run
from avdialog.published.settings import change_settings, load_settings


def load_run(
    folder: str | Path,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | None = None,
    features: str | Path | None = None,
    transcribe: bool = False,
) -> Assistant:
    """It extracts from each video as for training, or with `features` reads the video's files in that folder."""
    run = Run(folder)
    settings = change_settings(change_settings(run.settings, overrides), ["dataset.transcripts=true"] * transcribe)
    return RunAssistant(run, settings, checkpoint, Path(features).expanduser() if features else None)


def load_pretrained(name: str, overrides: Sequence[str] = ()) -> Assistant:
    return PretrainedAssistant(name, load_settings("pretrained", overrides))
