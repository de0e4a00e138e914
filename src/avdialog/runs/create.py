"""Making a run's folder."""

import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from avdialog import __version__
from avdialog.config.code import code_fingerprint
from avdialog.config.experiment import experiment_id
from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json
from avdialog.files.formats import VERSIONS
from avdialog.runs.checkpoints import RunRecord
from avdialog.runs.run import Run, Videos

if TYPE_CHECKING:
    from avdialog.models.build import ModelSpec


class SeenVideos(NamedTuple):
    """The videos that shape a run's weights."""

    training: Videos
    validation: Videos  # those that pick its best checkpoint
    inherited: Videos  # those that picked the checkpoint that it starts from

    def write(self, folder: Path) -> None:
        write_json(folder / "training_videos.json", sorted(self.training))
        write_json(folder / "seen_videos.json", self._asdict())


def new_record(spec: "ModelSpec") -> RunRecord:
    """The record of a model, with nothing yet of its training."""
    return RunRecord(
        settings=spec.settings,
        experiment="",
        versions={"avdialog": __version__, "torch": version("torch"), "transformers": version("transformers")},
        git_commit=_git_commit(),
        began_in_format=VERSIONS["run"],
        imported_from=None,
        exported=False,
        unfinished=None,
        plan=None,
        validation=None,
        total_steps=None,
        origins={},
        saw_captions=True,
        answer_room=spec.layout.answer_room,
        backbone_checksum=None,
        backbone_revision=None,
        backbone_dtype=spec.dtype,
        parent=None,
        code={setting: code_fingerprint(path) for setting, path in spec.settings.named_code().items()},
        processes=None,
    )


def write_with_experiment(folder: Path, record: RunRecord) -> None:
    """Work out the run's experiment, and write run.json. The folder must have its copy of the backbone."""
    record.experiment = experiment_id(record.settings, dict(record), folder)
    record.write(folder / "run.json")


def create_run(folder: Path, spec: "ModelSpec", imported_from: str | None = None) -> Run:
    """A run with no checkpoint yet, for weights that were trained elsewhere."""
    check_free(folder)
    record = new_record(spec)
    record.imported_from = imported_from
    with replacing(folder) as temporary:
        spec.save(temporary / "backbone")
        write_with_experiment(temporary, record)
    return Run(folder)


def check_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty. Choose another name.")


def _git_commit() -> str | None:
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
