"""A run folder, which describes itself and can be moved.

run.json                format, resolved settings, versions, the git commit, and fingerprints of all else that shaped it
backbone/               the backbone's configuration and the tokenizer
training_answers.json   for consensus decoding's n-gram weights
answer_sets.json        by reader: the majority baseline's answers, and all answers if they are a closed set
training_videos.json    so that no evaluation takes one of them for unseen
seen_videos.json        their files' fingerprints, and the videos that choose checkpoints
metrics.jsonl           what each step logged
<name>.safetensors      checkpoints: best, last, epoch-N, average
finished                guards a run whose last checkpoint has been deleted to save space
"""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avdialog.config.hocon import Layer
from avdialog.config.load import resolve
from avdialog.config.settings import DatasetSettings
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import is_locked, read_lines
from avdialog.files.extracted import Origin
from avdialog.files.formats import read_stamped
from avdialog.files.hub import download_folder
from avdialog.files.text import read_json
from avdialog.files.videos import video_key
from avdialog.runs.checkpoints import read_progress
from avdialog.runs.versions import as_in_format

if TYPE_CHECKING:
    from avdialog.models.build import ModelSpec
    from avdialog.models.mst_mixer import Model

FINISHED = "finished"
EXPORTED_FILES = ["*.json", "*.py", "best.safetensors", "backbone/*"]

Videos = dict[str, str | None]  # by each one's key, the fingerprint of its file, if that is known


class Run:
    """A training run's folder: its settings, its records and its checkpoints."""

    def __init__(self, folder: str | Path) -> None:
        """Open a run's folder, an exported one, or an exported one on the Hugging Face hub by its name."""
        self.folder = Path(folder).expanduser()
        self.results = self.folder  # where its evaluations go
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(folder)) and not self.folder.parent.exists()
        if is_hub_name:
            self.folder = download_folder(str(folder), EXPORTED_FILES)
            self.results = Path("models", str(folder).replace("/", "--"))
        if not is_run(self.folder):
            raise _not_a_run(self.folder)

        path = self.folder / "run.json"
        self.description = read_stamped(path, "run")
        if not isinstance(self.description.get("settings"), dict):
            raise UserError(f"{path} has no settings.")
        settings = resolve([Layer(str(path), self.description["settings"])])
        self.settings = as_in_format(settings, self.description["version"])
        self.is_export = bool(self.description.get("exported"))
        self.trusted = False  # whether any code that it names may be imported, and not only the user's own

    @property
    def name(self) -> str:
        return self.results.resolve().name

    def trust_code(self) -> "Run":
        """Allow the run to import the code that its settings name, which may lie in its folder."""
        folder = str(self.folder.resolve())
        if not self.trusted and folder not in sys.path:
            sys.path.insert(0, folder)  # its own file comes before any other of that name
        self.trusted = True
        return self

    def load(
        self, checkpoint: str | None = None, blueprint: "ModelSpec | None" = None, float64: bool = False
    ) -> "Model":
        """The model with a checkpoint's weights, on the CPU and in evaluation mode."""
        from avdialog.runs.checks import warn_of_changed_model_code
        from avdialog.runs.loading import load_model

        warn_of_changed_model_code(self)
        return load_model(self, checkpoint, blueprint, float64)

    @property
    def backbone_dtype(self) -> str:
        """The type that its backbone had in training."""
        return self.description.get("backbone_dtype", "float32")

    # Checkpoints

    @property
    def checkpoints(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def path(self, checkpoint: str) -> Path:
        return self.folder / f"{checkpoint}.safetensors"

    def checkpoint(self, name: str | None = None) -> Path:
        """A checkpoint's file: by default the best, or the last if nothing has been validated."""
        names = self.checkpoints
        if not name:
            name = "last" if "last" in names and "best" not in names else "best"
        if name not in names:
            raise UserError(f"{self.folder} has no checkpoint named {name}. It has: {', '.join(names) or 'none yet'}.")
        return self.path(name)

    def progress(self) -> dict[str, Any]:
        """How far training had got at the last checkpoint, or at any other if that one is gone."""
        names = self.checkpoints
        if not names:
            return {}
        return read_progress(self.path("last" if "last" in names else names[0]))

    def unfinished(self) -> str | None:
        """How far training got, in words, if it has not ended."""
        if self.is_export or (self.folder / FINISHED).exists():
            return self.description.get("unfinished")
        progress = self.progress()
        if progress.get("finished", True):
            return None
        if progress.get("total_steps"):
            return f"step {progress['step']} of {progress['total_steps']}"
        return f"step {progress['step']}"

    @property
    def state(self) -> str:
        if self.is_export:
            return "exported"
        if "imported_from" in self.description:
            return "imported"
        if is_locked(self.folder):
            return "running"
        if (self.folder / FINISHED).exists() or (self.checkpoints and not self.unfinished()):
            return "finished"
        return "stopped"

    # What it recorded of its training data

    @property
    def origins(self) -> dict[str, Origin | None]:
        """What made each stream's features."""
        return self.description.get("origins", {})

    @property
    def saw_captions(self) -> bool:
        return self.settings.input.caption != "none" and self.description.get("saw_captions", True)

    def training_answers(self) -> list[str]:
        return self._recorded("training_answers.json") or []

    def answers_of(self, dataset: DatasetSettings) -> dict[str, Any]:
        """The `commonest` training answers and the `closed_set` of them, in the datasets with this one's reader."""
        by_reader = self._recorded("answer_sets.json") or {}
        return by_reader.get(dataset.reader, {})

    def training_videos(self) -> Videos | None:
        """The videos that the weights were trained on, if the run recorded them."""
        names = self._recorded("training_videos.json")
        if names is None:
            return None
        fingerprints = (self._recorded("seen_videos.json") or {}).get("training", {})
        return {video_key(name): fingerprints.get(name) for name in names}  # 0.2.0 recorded pictures' paths

    def validation_videos(self) -> tuple[Videos, Videos] | None:
        """The videos that pick its best checkpoint, and those that picked its first weights, if it recorded them."""
        seen = self._recorded("seen_videos.json")
        return seen and (seen["validation"], seen["inherited"])

    def _recorded(self, name: str) -> Any:
        path = self.folder / name
        return read_json(path) if path.exists() else None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The metrics of each step that a run has logged."""
    return read_lines(folder / "metrics.jsonl")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def runs_in(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob("[!.]*/run.json"))


def _not_a_run(folder: Path) -> UserError:
    cause = "it has no run.json" if folder.exists() else "it does not exist"
    others = runs_in(folder.parent)
    beside = f" Beside it are {some_of(others)}." if others else ""
    return UserError(f"{folder} is not a run: {cause}.{beside}")
