"""A run folder, which describes itself and can be moved.

run.json                its `RunRecord`: the resolved settings, and fingerprints of all else that shaped it
backbone/               the backbone's configuration and the tokenizer
code/                   a copy of the user's code for the model and the dataset, as it was trained with
training_answers.json   for consensus decoding's n-gram weights
answer_sets.json        by reader: the majority baseline's answers, and all answers if they are a closed set
training_videos.json    so that no evaluation takes one of them for unseen
seen_videos.json        their files' fingerprints, and the videos that choose checkpoints
metrics.jsonl           what each step logged
<name>.safetensors      checkpoints: best, last, epoch-N, average
finished                guards a run whose last checkpoint has been deleted to save space
"""

import logging
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from avdialog import __version__
from avdialog.config.carried import folder_of, has_module, is_carried, open_package, top_level
from avdialog.config.experiment import experiment_id
from avdialog.config.plugins import code_fingerprint, is_own_code, is_torch_optimizer
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import MODEL_CODE, DatasetSettings, Settings
from avdialog.data.extracted import TRANSCRIPT, Origin, describe_origin, is_same_origin
from avdialog.errors import UserError, some_of
from avdialog.files.atomic import is_locked, read_lines, replacing, write_json
from avdialog.files.formats import VERSIONS
from avdialog.files.hub import download_folder
from avdialog.files.text import read_own_json
from avdialog.files.videos import video_key
from avdialog.lists import OneOrMore, as_list
from avdialog.migrate import code_fingerprint_in_format, for_a_new_run
from avdialog.runs.run_records import Progress, RunRecord, read_checkpoint_record

if TYPE_CHECKING:
    from avdialog.models.build import ModelSpec
    from avdialog.models.mst_mixer import Model

log = logging.getLogger(__name__)

FINISHED = "finished"
KEPT_CODE = "code"
EXPORTED_FILES = ["*.json", "*.py", "best.safetensors", "backbone/*"]
ONLY_IN_TRAINING = ("optim.", "train.", "callbacks.", "rewards.")  # how the settings begin that answering never imports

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

        self.record = RunRecord.read(self.folder / "run.json")
        self.settings = self.record.settings
        self.is_export = self.record.exported
        self.trusted = False  # whether any code that it names may be imported, and not only the user's own

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        """A run serves wherever its folder would."""
        return str(self.folder)

    @property
    def name(self) -> str:
        return self.results.resolve().name

    def trust_code(self) -> "Run":
        """Allow the run to import the code that its settings name, which may lie in its folder."""
        self.trusted = True
        _open_its_code(self)
        return self

    def continued_settings(self) -> Settings:
        """The settings of a new run that goes on from this one's last weights, with a new schedule and order."""
        settings = for_a_new_run(self.settings, self.record.began_in_format, self.folder)
        check_trusted(self, settings, to_train=True)
        changes: dict[str, Any] = {
            "init_from": self.folder,
            "init_checkpoint": "last" if "last" in self.checkpoints else None,
        }
        if settings.train.freeze_steps:  # those steps are over
            changes |= {"freeze": (), "freeze_steps": None}
        train = settings.train.model_copy(update=changes)
        return settings.model_copy(update={"train": train, "seed": (settings.seed + 1) % 2**32})

    # Its model. Only these methods need torch.

    def load(self, checkpoint: str | None = None) -> "Model":
        """The model with a checkpoint's weights, on the CPU and in evaluation mode."""
        from avdialog.runs.weights import load_model

        check_trusted(self, self.settings)
        warn_of_changed_model_code(self)
        return load_model(self.record, self.checkpoint(checkpoint), self.model_spec())

    def model_spec(self, settings: Settings | None = None) -> "ModelSpec":
        """The model without its weights, from the run's own copy of the configuration and tokenizer."""
        from avdialog.models.build import ModelSpec

        settings = settings or self.settings
        if settings.backbone.family:  # which even a model without weights imports
            check_trusted(self, settings)
        spec = ModelSpec(settings, self.folder / "backbone", auto_dtype=self.record.backbone_dtype)
        spec.layout.answer_room = self.record.answer_room
        return spec

    def average(self, names: OneOrMore[str] | None = None) -> Path:
        """Write the mean of some checkpoints, by default of the kept epochs, as the checkpoint `average`."""
        from avdialog.runs.weights import write_average

        names = as_list(names or [name for name in self.checkpoints if name.startswith("epoch-")])
        if len(names) < 2:
            raise UserError(
                f"Averaging needs two or more checkpoints; {self.folder} has {', '.join(self.checkpoints)}. "
                "Name them, or train with train.keep_epochs."
            )
        write_average(self.path("average"), [self.checkpoint(name) for name in names])
        return self.path("average")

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

    def progress(self) -> Progress | None:
        """How far training had got at the last checkpoint, or at any other if that one is gone."""
        names = self.checkpoints
        if not names:
            return None
        return read_checkpoint_record(self.path("last" if "last" in names else names[0])).progress

    def unfinished(self) -> str | None:
        """How far training got, in words, if it has not ended."""
        if self.is_export or (self.folder / FINISHED).exists():
            return self.record.unfinished
        progress = self.progress()
        if progress is None or progress.finished:
            return None
        if progress.total_steps:
            return f"step {progress.step} of {progress.total_steps}"
        return f"step {progress.step}"

    @property
    def state(self) -> str:
        if self.is_export:
            return "exported"
        if self.record.imported_from:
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
        return self.record.origins

    @property
    def saw_captions(self) -> bool:
        return self.settings.input.caption != "none" and self.record.saw_captions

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
        return {video_key(name): fingerprints.get(name) for name in names}

    def validation_videos(self) -> tuple[Videos, Videos] | None:
        """The videos that pick its best checkpoint, and those that picked its first weights, if it recorded them."""
        seen = self._recorded("seen_videos.json")
        return seen and (seen["validation"], seen["inherited"])

    def _recorded(self, name: str) -> Any:
        path = self.folder / name
        return read_own_json(path) if path.exists() else None


# The code that a run names


def check_trusted(run: Run, settings: Settings, to_train: bool = False) -> None:
    """Refuse to import code that the run names, unless it is the user's own or has been allowed."""
    if run.trusted:
        _open_its_code(run)  # again, as another copy of the export may have been opened since
    theirs = run.settings.named_code().values()
    foreign = []
    for setting, path in settings.named_code().items():
        is_imported = to_train or not setting.startswith(ONLY_IN_TRAINING)
        if is_imported and path in theirs and not _may_import_or_explain(run, path):
            foreign.append(f"{setting} = {path}")
    if foreign:
        raise UserError(
            f"{run.folder} names code to import that is not known to be your own: {', '.join(foreign)}. "
            "If you trust it, give --trust-code. In Python, give trust_code=True, or call the Run's trust_code()."
        )


def _open_its_code(run: Run) -> None:
    """Let the code in a run's folder be imported."""
    folder = run.folder.resolve()
    for path in run.settings.named_code().values():
        if not has_module(folder, path):
            continue
        if is_carried(path):
            open_package(folder / top_level(path))
        elif str(folder) not in sys.path:  # a file that was copied there by hand comes before any other of its name
            sys.path.insert(0, str(folder))


def needs_no_more_trust(run: Run, settings: Settings) -> bool:
    """Whether all the code that a run names is allowed already: by trust in its folder, or by the user's settings."""
    folder = run.folder.resolve()

    def is_allowed(path: str) -> bool:
        is_named = path in settings.named_code().values()
        if not has_module(folder, path):
            return is_named
        if is_carried(path):
            return folder_of(top_level(path)) == folder / top_level(path)
        return is_named and str(folder) in sys.path

    return all(map(is_allowed, run.settings.named_code().values()))


def _may_import_or_explain(run: Run, path: str) -> bool:
    try:
        return may_import(run, path)
    except UserError as error:
        if not has_module(run.folder / KEPT_CODE, path):
            raise
        raise UserError(f"{error} Or export {run.folder}, which has a copy: an export answers anywhere.") from error


def may_import(run: Run, path: str) -> bool:
    """Whether the run is trusted, or the code is the user's own. Raises if that is not at hand."""
    if run.trusted or path in ("avdialog.LibraryModel", "avdialog.CausalModel"):
        return True
    if run.is_export or run.results != run.folder:  # it was made to be handed over
        return False
    return is_torch_optimizer(path) or is_own_code(path, run.folder.resolve())


def changed_code(run: Run, settings: Mapping[str, str]) -> list[str]:
    """Those of the settings, given with their dotted paths, whose code is not what the run was trained with."""
    changed = []
    for setting, path in settings.items():
        recorded = run.record.code.get(setting)
        with suppress(UserError):  # the code is not at hand, which only what runs it needs to refuse
            if recorded and code_fingerprint_in_format(path, run.record.began_in_format) not in (None, recorded):
                changed.append(setting)
    return changed


def warn_of_changed_model_code(run: Run) -> None:
    """Say if the code of the run's model is not what its weights were trained with."""
    for setting, path in run.settings.named_code().items():
        with suppress(UserError):  # the code is not at hand
            # A fingerprint imports the code.
            if setting.startswith(MODEL_CODE) and may_import(run, path) and changed_code(run, {setting: path}):
                log.warning("The code of %s has changed since %s was trained.", setting, run.folder)


# Folders


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The metrics of each step that a run has logged."""
    return read_lines(folder / "metrics.jsonl")


def as_run(run: Run | str | Path, trust_code: bool = False) -> Run:
    """The run that a function of the API is given, as itself or by its folder or its name on the hub."""
    opened = run if isinstance(run, Run) else Run(run)
    return opened.trust_code() if trust_code else opened


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def runs_in(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob("[!.]*/run.json"))


def _not_a_run(folder: Path) -> UserError:
    cause = "it has no run.json" if folder.exists() else "it does not exist"
    others = runs_in(folder.parent)
    beside = f" Beside it are {some_of(others)}." if others else ""
    if set("*?") & set(folder.name):
        beside += " Only a shell expands a pattern: in Python, give sorted(Path().glob(pattern))."
    return UserError(f"{folder} is not a run: {cause}.{beside}")


# Making a run's folder.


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
    record.experiment = experiment_id(record.settings, record.model_dump(mode="json"), folder)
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


# What must hold before a run is used: settings that it can follow, and features that suit it.


def check_overrides(run: Run, settings: Settings) -> None:
    """Refuse changed settings that a trained model cannot follow, and name those that only training reads."""
    changes = diff(run.settings, settings, Scope.ANSWERS | Scope.SCORES)
    fixed = ["backbone.pretrained"]
    if not run.settings.backbone.lora.rank:  # a LoRA run loads its backbone by name, and that may have moved
        fixed.append("backbone.name")
    for name in fixed:
        if name in changes:
            raise UserError(
                f"{run.folder} has its own weights, from {name} = {changes[name].before}, so that cannot change."
            )
    if list(settings.streams) != list(run.settings.streams):
        raise UserError(
            f"{run.folder} was trained on the streams {', '.join(run.settings.streams) or '(none)'}. "
            "To mask some, name the others in dataset.streams."
        )
    if "dataset.val" in changes and settings.dataset.val and settings.dataset.holdout:
        raise UserError(f"{run.folder} validates on held-out videos. To use dataset.val, add dataset.holdout=0.")
    # The CPU speed-ups change rounding, which only training amplifies, but answering uses them too.
    unused = diff(run.settings, settings, Scope.LEARNING).keys() - changes.keys() - {"cpu_speedups"}
    if unused:
        log.warning("Only training reads these settings, so they change nothing here: %s.", some_of(sorted(unused)))


def check_origins(run: Run, found: Mapping[str, Origin | None], place: object) -> None:
    """Refuse features of another origin: at the same width, their answers would look right and mean nothing."""
    for name, origin in found.items():
        if name == TRANSCRIPT and name not in run.origins:
            continue  # a run that was trained on captions may be given any transcript in their place
        expected = run.origins.get(name)
        if run.is_export and expected and origin and expected.model == Path(origin.model).name:
            expected = expected.at(origin.model)  # an export keeps only the name of a model's folder
        if not is_same_origin(origin, expected):
            raise UserError(
                f"{run.folder} was trained on {describe_origin(run.origins.get(name))} as its stream {name}, "
                f"but {place} has {describe_origin(origin)}. Give it features that were made the same way."
            )
