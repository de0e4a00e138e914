"""A run folder, which describes itself and can be moved.

run.json                format, resolved settings, the features' origins, versions and the git commit
backbone/               the backbone's configuration and the tokenizer
training_answers.json   for consensus decoding's n-gram weights
<name>.safetensors      checkpoints: best, last, epoch-N, average
"""

import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

from avdialog import __version__
from avdialog.config.presets import Layer
from avdialog.config.resolve import resolve
from avdialog.config.settings import Settings
from avdialog.data.origins import Origins
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import replacing, write_json
from avdialog.files.extracted import TRANSCRIPT, describe_origin
from avdialog.files.formats import read_stamped, stamp
from avdialog.files.text import read_json
from avdialog.models.build import Blueprint
from avdialog.models.model import Model
from avdialog.models.weights import load_strictly, read_tensors


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if not is_run(self.folder):
            cause = "it has no run.json" if self.folder.exists() else "it does not exist"
            beside = f" Beside it are {some_of(others)}." if (others := _runs_in(self.folder.parent)) else ""
            raise UserError(f"{self.folder} is not a run: {cause}.{beside}")
        self.description = read_stamped(self.folder / "run.json", "run")
        if not isinstance(self.description.get("settings"), dict):
            raise UserError(f"{self.folder / 'run.json'} has no settings.")
        self.settings = resolve([Layer(str(self.folder / "run.json"), self.description["settings"])])

    @classmethod
    def create(cls, folder: Path, blueprint: Blueprint, training_answers: list[str], **facts: Any) -> "Run":
        check_free(folder)
        description = {
            **stamp("run"),
            "settings": blueprint.settings.model_dump(mode="json"),
            "versions": {"avdialog": __version__} | {name: version(name) for name in ("torch", "transformers")},
            "git_commit": _git_commit(),
            **facts,
        }
        with replacing(folder) as draft:
            blueprint.config.save_pretrained(draft / "backbone")
            blueprint.vocabulary.tokenizer.save_pretrained(draft / "backbone")
            write_json(draft / "run.json", description)
            write_json(draft / "training_answers.json", training_answers)
        return cls(folder)

    @property
    def origins(self) -> Origins:
        return self.description.get("origins", {})

    @property
    def saw_captions(self) -> bool:
        return self.settings.input.caption != "none" and self.description.get("saw_captions", True)

    def check_origins(self, found: Origins, place: object) -> None:
        """Other features of the same width would give answers that look right and mean nothing."""
        for name, origin in found.items():
            # A run that was trained on captions may be given any transcript in their place.
            if origin != self.origins.get(name, origin if name == TRANSCRIPT else None):
                raise UserError(
                    f"{self.folder} was trained on {describe_origin(self.origins.get(name))} as its stream {name}, "
                    f"but {place} has {describe_origin(origin)}. Give it features that were made the same way."
                )

    def training_answers(self) -> list[str]:
        path = self.folder / "training_answers.json"
        return read_json(path) if path.exists() else []

    def path(self, checkpoint: str) -> Path:
        return self.folder / f"{checkpoint}.safetensors"

    @property
    def checkpoints(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def checkpoint(self, name: str | None = None) -> Path:
        """By default the best, or the last if nothing has been validated."""
        names = self.checkpoints
        name = name or ("last" if "last" in names and "best" not in names else "best")
        if name not in names:
            raise UserError(f"{self.folder} has no checkpoint named {name}. It has: {', '.join(names) or 'none yet'}.")
        return self.path(name)

    def blueprint(self, settings: Settings | None = None) -> Blueprint:
        return Blueprint(settings or self.settings, self.folder / "backbone")

    def load(self, checkpoint: str | None = None, blueprint: Blueprint | None = None, float64: bool = False) -> Model:
        path = self.checkpoint(checkpoint)
        blueprint = blueprint or self.blueprint()
        if list(blueprint.settings.streams) != list(self.settings.streams):
            raise UserError(
                f"{self.folder} was trained on the streams {', '.join(self.settings.streams) or '(none)'}. "
                "To mask some, name the others in dataset.streams."
            )
        backbone = self.settings.backbone
        # A LoRA run holds only what it trained.
        model = blueprint.build(pretrained=backbone.pretrained and backbone.lora.rank > 0)
        load_strictly(model.double() if float64 else model, read_tensors(path), path)
        return model


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def check_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty. Choose another name.")


def _runs_in(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob("[!.]*/run.json"))


def only_run(root: Path) -> Run:
    folders = _runs_in(root)
    if not folders:
        raise UserError(f"There is no run in {root}. Train one, name one with --run, or try `avdialog demo`.")
    if len(folders) > 1:
        raise UserError(f"There are several runs; choose one with --run: {some_of(folders, 30)}.")
    return Run(folders[0])


def _git_commit() -> str | None:
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
