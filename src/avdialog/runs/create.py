"""Making a run's folder."""

import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from avdialog import __version__
from avdialog.errors import UserError
from avdialog.files.atomic import replacing, write_json
from avdialog.files.formats import stamp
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


def create_run(
    folder: Path,
    spec: "ModelSpec",
    answers: Sequence[str] = (),
    videos: SeenVideos | None = None,
    answer_sets: dict[str, Any] | None = None,
    **facts: Any,
) -> Run:
    """A run with no checkpoint yet. `facts` go into its run.json."""
    check_free(folder)
    description = {
        **stamp("run"),
        "settings": spec.settings.model_dump(mode="json"),
        "versions": {"avdialog": __version__, "torch": version("torch"), "transformers": version("transformers")},
        "git_commit": _git_commit(),
        **facts,
    }
    with replacing(folder) as temporary:
        spec.save(temporary / "backbone")
        write_json(temporary / "run.json", description)
        write_training_data(temporary, answers, videos, answer_sets)
    return Run(folder)


def update_description(run: Run, **facts: Any) -> None:
    """Change some entries of a run's run.json."""
    write_json(run.folder / "run.json", run.description | facts)


def write_training_data(
    folder: Path, answers: Sequence[str], videos: SeenVideos | None, answer_sets: dict[str, Any] | None
) -> None:
    write_json(folder / "training_answers.json", answers)
    write_json(folder / "answer_sets.json", answer_sets)
    if videos:
        videos.write(folder)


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
