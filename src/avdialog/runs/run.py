"""A run folder, which describes itself and can be moved.

run.json                format, resolved settings, the features' origins, versions and the git commit
backbone/               the backbone's configuration and the tokenizer
training_answers.json   for consensus decoding's n-gram weights
answer_sets.json        by reader: the commonest answers, for a floor, and all of them if they are a closed set
training_videos.json    so that no evaluation takes one of them for unseen
<name>.safetensors      checkpoints: best, last, epoch-N, average
finished                guards a run whose last checkpoint has been deleted to save space
"""

import logging
import re
import subprocess
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

from avdialog import __version__
from avdialog.config.hocon import Layer, flatten
from avdialog.config.load import change_settings, resolve
from avdialog.config.settings import DatasetSettings, Settings
from avdialog.data.features import Origins
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import is_locked, read_lines, replacing, write_json
from avdialog.files.extracted import TRANSCRIPT, describe_origin
from avdialog.files.formats import read_stamped, stamp
from avdialog.files.hub import download_folder
from avdialog.files.text import read_json
from avdialog.files.videos import video_key
from avdialog.models.build import Blueprint
from avdialog.models.mst_mixer import Model
from avdialog.runs.weights import load_strictly, read_progress, read_tensors, write_checkpoint
from avdialog.tasks.base import names_a_video

log = logging.getLogger(__name__)


FINISHED = "finished"
EXPORTED_FILES = ["*.json", "best.safetensors", "backbone/*"]


class Run:
    """A training run: its settings, its tokenizer and its checkpoints."""

    def __init__(self, folder: str | Path) -> None:
        """Open a run's folder, an exported one, or an exported one on the Hugging Face hub by its name."""
        self.folder = self.results = Path(folder).expanduser()  # `results` is where its evaluations go
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(folder)) and not self.folder.parent.exists():
            self.folder = download_folder(str(folder), EXPORTED_FILES)
            self.results = Path("models", str(folder).replace("/", "--"))
        if not is_run(self.folder):
            cause = "it has no run.json" if self.folder.exists() else "it does not exist"
            beside = f" Beside it are {some_of(others)}." if (others := runs_in(self.folder.parent)) else ""
            raise UserError(f"{self.folder} is not a run: {cause}.{beside}")
        self.description = read_stamped(self.folder / "run.json", "run")
        if not isinstance(self.description.get("settings"), dict):
            raise UserError(f"{self.folder / 'run.json'} has no settings.")
        self.settings = resolve([Layer(str(self.folder / "run.json"), self.description["settings"])])
        self.trusted = self.folder == self.results and not self.description.get("exported")
        if self.description["version"] == 1:
            self.settings = as_in_version_1(self.settings)

    @classmethod
    def create(
        cls,
        folder: Path,
        blueprint: Blueprint,
        answers: Sequence[str] = (),
        videos: Sequence[str] | None = None,
        answer_sets: dict[str, Any] | None = None,
        **facts: Any,
    ) -> "Run":
        check_free(folder)
        description = {
            **stamp("run"),
            "settings": blueprint.settings.model_dump(mode="json"),
            "versions": {"avdialog": __version__} | {name: version(name) for name in ("torch", "transformers")},
            "git_commit": _git_commit(),
            **facts,
        }
        with replacing(folder) as draft:
            blueprint.save(draft / "backbone")
            write_json(draft / "run.json", description)
            write_json(draft / "training_answers.json", answers)
            write_json(draft / "training_videos.json", videos)
            write_json(draft / "answer_sets.json", answer_sets)
        return cls(folder)

    @property
    def origins(self) -> Origins:
        return self.description.get("origins", {})

    @property
    def saw_captions(self) -> bool:
        return self.settings.input.caption != "none" and self.description.get("saw_captions", True)

    def check_origins(self, found: Origins, place: object) -> None:
        """Refuse features of another origin: at the same width, their answers would look right and mean nothing."""
        for name, origin in found.items():
            # A run that was trained on captions may be given any transcript in their place.
            own = self.origins.get(name, origin if name == TRANSCRIPT else None)
            if own and origin and self.description.get("exported") and own["model"] == Path(origin["model"]).name:
                own = own | {"model": origin["model"]}  # an export keeps only the name of a model's folder
            if origin != own:
                raise UserError(
                    f"{self.folder} was trained on {describe_origin(self.origins.get(name))} as its stream {name}, "
                    f"but {place} has {describe_origin(origin)}. Give it features that were made the same way."
                )

    def training_answers(self) -> list[str]:
        return self._recorded("training_answers.json") or []

    def answers_of(self, dataset: DatasetSettings) -> dict[str, Any]:
        """The `commonest` training answers and the `closed_set` of them in the datasets with this one's reader."""
        return (self._recorded("answer_sets.json") or {}).get(dataset.reader, {})

    def training_videos(self) -> list[str] | None:
        """The keys of the videos that the weights were trained on, if the run recorded them."""
        return self._recorded("training_videos.json")

    def _recorded(self, name: str) -> Any:
        return read_json(self.folder / name) if (self.folder / name).exists() else None

    def trained_on(self, videos: Iterable[str]) -> list[str]:
        """Those of the videos that the run is known to have been trained on."""
        known = {video_key(video) for video in self.training_videos() or ()}  # 0.2.0 recorded pictures' paths
        return [video for video in videos if video_key(video) in known]

    def check_held_out(self, videos: list[str], dataset: DatasetSettings) -> None:
        """Refuse to score videos as held out if the run may have been trained on them."""
        own = self.settings.dataset
        unrecorded = self.training_videos() is None or not all(map(names_a_video, videos))
        other_share = dataset.holdout != own.holdout and dataset.train.resolve() == own.train.resolve()
        if self.trained_on(videos) or (unrecorded and other_share and "imported_from" not in self.description):
            raise UserError(
                f"{self.folder} was trained on videos that dataset.holdout = {dataset.holdout:g} holds out of "
                f"{dataset.train}. It was trained with dataset.holdout = {own.holdout:g} on {own.train}."
            )

    def check_overrides(self, settings: Settings) -> None:
        """Refuse changed settings that a trained model cannot follow, and name those that only training reads."""
        before, now = (flatten(each.model_dump(mode="json")) for each in (self.settings, settings))
        changed = [key for key in before | now if before.get(key) != now.get(key)]
        # A LoRA run loads its backbone by name, and that may have moved.
        fixed = ["backbone.pretrained", *["backbone.name"] * (not self.settings.backbone.lora.rank)]
        if key := next((key for key in changed if key in fixed), None):
            raise UserError(
                f"{self.folder} has its own weights, from {key} = {before[key]}, so that setting cannot change."
            )
        if list(settings.streams) != list(self.settings.streams):
            raise UserError(
                f"{self.folder} was trained on the streams {', '.join(self.settings.streams) or '(none)'}. "
                "To mask some, name the others in dataset.streams."
            )
        unread = ("optim.", "train.", "mixture.", "loss_weights.", "callbacks.")
        if unused := [key for key in changed if key.startswith(unread) and key != "train.batch_size"]:
            log.warning("Only training reads these settings, so they change nothing here: %s.", some_of(unused))

    def unfinished(self) -> str | None:
        """How far training got, in words, if it has not ended."""
        if (self.folder / FINISHED).exists() or not self.checkpoints or self.description.get("exported"):
            return self.description.get("unfinished")
        progress = read_progress(self.path("last") if "last" in self.checkpoints else self.path(self.checkpoints[0]))
        if progress.get("finished", True):
            return None
        return f"step {progress['step']}" + (f" of {progress['total_steps']}" if progress.get("total_steps") else "")

    def trust_code(self) -> "Run":
        """Allow an exported run to import the code that its settings name."""
        self.trusted = True
        return self

    def check_trusted(self, settings: Settings) -> None:
        """Refuse to import code that someone else's run names, unless it has been allowed."""
        theirs = self.settings.named_code()
        code = [f"{key} = {path}" for key, path in settings.named_code().items() if path in theirs.values()]
        if code and not self.trusted:
            raise UserError(
                f"{self.folder} names code to import: {', '.join(code)}. If you trust it, give --trust-code."
            )

    def continued(self) -> Settings:
        """The settings of a new run that goes on from this one's last weights, with a new schedule and order."""
        self.check_trusted(self.settings)
        start = {"init_from": self.folder, "init_checkpoint": "last" if "last" in self.checkpoints else None}
        thawed = {"freeze": (), "freeze_steps": None} if self.settings.train.freeze_steps else {}
        train = self.settings.train.model_copy(update=start | thawed)
        return self.settings.model_copy(update={"train": train, "seed": (self.settings.seed + 1) % 2**32})

    @property
    def state(self) -> str:
        if self.description.get("exported") or "imported_from" in self.description:
            return "exported" if self.description.get("exported") else "imported"
        if is_locked(self.folder):
            return "running"
        finished = (self.folder / FINISHED).exists() or (self.checkpoints and not self.unfinished())
        return "finished" if finished else "stopped"

    def evaluations(self) -> dict[str, dict[str, Any]]:
        """The content of each evaluation's `scores.json`, by its folder's name."""
        return {path.parent.name: read_stamped(path, "scores") for path in sorted(self.results.glob("*/scores.json"))}

    def path(self, checkpoint: str) -> Path:
        return self.folder / f"{checkpoint}.safetensors"

    @property
    def checkpoints(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def checkpoint(self, name: str | None = None) -> Path:
        """A checkpoint's file: by default the best, or the last if nothing has been validated."""
        names = self.checkpoints
        name = name or ("last" if "last" in names and "best" not in names else "best")
        if name not in names:
            raise UserError(f"{self.folder} has no checkpoint named {name}. It has: {', '.join(names) or 'none yet'}.")
        return self.path(name)

    def blueprint(self, settings: Settings | None = None) -> Blueprint:
        return Blueprint(settings or self.settings, self.folder / "backbone")

    def load(self, checkpoint: str | None = None, blueprint: Blueprint | None = None, float64: bool = False) -> Model:
        """The model with a checkpoint's weights, on the CPU and in evaluation mode."""
        path = self.checkpoint(checkpoint)
        blueprint = blueprint or self.blueprint()
        self.check_trusted(blueprint.settings)
        backbone = self.settings.backbone
        # A LoRA run holds only what it trained.
        model = blueprint.build(pretrained=backbone.pretrained and backbone.lora.rank > 0)
        load_strictly(model.double() if float64 else model, read_tensors(path), path)
        model.step = read_progress(path).get("step", 0)
        return model


def as_in_version_1(settings: Settings) -> Settings:
    """The settings with the behaviour of runs in format 1, wherever today's defaults differ from it."""
    overrides = [
        f"streams.{name}.{key}=false" for name in settings.streams for key in ("standardize", "time_embedding")
    ]
    changed = change_settings(settings, [*overrides, "input.exact_template=false"])

    def by_row(dataset: DatasetSettings) -> DatasetSettings:  # no video column was looked for
        if dataset.reader != "table" or dataset.columns.video is not None:
            return dataset
        return dataset.model_copy(update={"columns": dataset.columns.model_copy(update={"video": ""})})

    mixture = {name: by_row(dataset) for name, dataset in settings.mixture.items()}
    datasets = {"dataset": by_row(settings.dataset), "mixture": mixture}
    return settings.model_copy(update={"streams": changed.streams, "input": changed.input, **datasets})


def average(run: Run, names: list[str] | None = None) -> Path:
    """Write the mean of some checkpoints, by default of the kept epochs, as the checkpoint `average`."""
    names = names or [name for name in run.checkpoints if name.startswith("epoch-")]
    if len(names) < 2:
        raise UserError(
            f"Averaging needs two or more checkpoints; {run.folder} has {', '.join(run.checkpoints)}. "
            "Name them, or train with train.keep_epochs."
        )
    total: dict[str, Tensor] = {}
    for name in names:
        tensors = read_tensors(run.checkpoint(name))
        total = {key: total.get(key, 0) + tensor.double() for key, tensor in tensors.items()}
    mean = {key: (tensor / len(names)).to(tensors[key].dtype) for key, tensor in total.items()}
    write_checkpoint(run.path("average"), mean, {"mean_of": names})
    return run.path("average")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The metrics of each step that a run has logged."""
    return read_lines(folder / "metrics.jsonl")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def check_free(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty. Choose another name.")


def runs_in(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob("[!.]*/run.json"))


def named_run(folder: Path) -> Run:
    """The run in the folder. A preset's name also stands for its only run, whose tag ends in a hash of overrides."""
    hashed = [run for run in runs_in(folder.parent) if re.fullmatch(re.escape(folder.name) + "-[0-9a-f]{6}", run.name)]
    if folder.exists() or len(hashed) != 1:
        return Run(folder)
    log.info("Using %s, the only run of %s.", hashed[0], folder.name)
    return Run(hashed[0])


def only_run(root: Path) -> Run:
    folders = runs_in(root)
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
