"""The interface of an answerer: all that `evaluate`, `chat` and `serve` see of a model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers import AutoConfig

from avdialog.config.load import load_settings, with_its_benchmark
from avdialog.config.scopes import Change, Scope, diff
from avdialog.config.settings import DatasetSettings, ExtractorSettings, Settings
from avdialog.dialog.question import Answer, Listener, Media, Question, TextListener, Trace
from avdialog.dialog.time import warn_of_sparse_frames
from avdialog.extract.encoders import model_files_id
from avdialog.files.hub import from_pretrained, hub_revision
from avdialog.inference.loaders import MediaLoader, QuestionSet
from avdialog.runs.evaluations import Identity
from avdialog.runs.run import Run
from avdialog.tasks import get_task
from avdialog.tasks.table_columns import TIMES
from avdialog.tasks.task import Task, asked_dialogs

log = logging.getLogger(__name__)

# Beside its weights and its configuration, these shape a model's answers.
TEXT_FILES = ("*token*", "vocab*", "merges.txt", "chat_template*", "*processor_config.json", "generation_config.json")


@dataclass(frozen=True)
class ModelChoice:
    """The model that a command names: a run, a pretrained model by its name, or a function of the user's."""

    settings: Settings
    run: Run | None = None
    checkpoint: str | None = None
    features: Path | None = None  # where a run finds a video's features in a conversation, instead of extracting them
    name: str = ""
    url: str = ""  # of the server that has the model of that name
    videos: Path | None = None  # where any model but a run finds a split's videos
    function: str | Callable[..., Any] | None = None  # itself, or its dotted path
    options: Mapping[str, Any] = field(default_factory=dict)  # of that function

    @cached_property
    def config(self) -> Any:
        """A pretrained model's configuration."""
        return from_pretrained(AutoConfig.from_pretrained, self.name)


class Answerer(ABC):
    """A model, with the loader that gives its questions their media."""

    settings: Settings
    identity: Identity
    loader: MediaLoader
    run: Run | None = None  # None for any other model
    more_frames = ""  # how to give it more, where it has too few

    @abstractmethod
    def __init__(self, choice: ModelChoice) -> None:
        """Check what can be checked without the weights."""

    @classmethod
    @abstractmethod
    def accepts(cls, choice: ModelChoice) -> bool:
        """Whether the model is of this kind."""

    @abstractmethod
    def load(self) -> None:
        """Load the model, onto this process's device. It is called once, before any answer."""

    @abstractmethod
    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        """One answer for each question. `listener` is called with them, by index, as they are made."""

    @property
    def name(self) -> str:
        """The model's name, for titles."""
        return self.run.name if self.run else Path(self.identity.pretrained or "").name

    @property
    def defaults(self) -> Settings:
        """The model's own settings, from which an evaluation's changes are counted."""
        return self.run.settings if self.run else load_settings("pretrained")

    # A kind of model may offer more.

    @property
    def dialogs_at_once(self) -> int:
        """How many dialogs the loaded model should be given side by side, where it answers on its own history."""
        return self.settings.decode.fixed_batch_size

    def answer_aloud(self, question: Question, on_text: TextListener) -> Answer:
        """One answer, whose text is given to `on_text` as it grows, if this kind of model can tell."""
        (answer,) = self.answer([question])
        return answer

    def too_few_frames(self, media: Media) -> str:
        """Words for what the model sees of these media, if it misses most of them, and else none."""
        return ""

    def caveats(self, asked: QuestionSet) -> list[str]:
        """What the signature of these questions' scores must say."""
        seen = [self.too_few_frames(question.media) for question in asked.questions]
        sparse = warn_of_sparse_frames(seen, self.more_frames)
        return [f"sparse-frames:{sparse}"] if sparse else []

    def finish(self) -> None:  # noqa: B027
        """It is called when an evaluation ends, also by an error."""

    def has_seen(self, asked: QuestionSet) -> bool:
        """Whether the model is known to have been trained on some of these videos."""
        return False

    def limits(self, media: Media) -> list[str]:
        """What a conversation should be told that the loaded model misses of a video, such as its sound's end."""
        seen = self.too_few_frames(media)
        return [f"This model sees only {seen}, and misses most of what happens. {self.more_frames}"] if seen else []

    def caveats_of_answers(self, answers: Sequence[Answer]) -> list[str]:
        """What the signature must also say, now that the model is loaded and has given these answers."""
        return []

    def losses(self, asked: QuestionSet, accelerator: Accelerator) -> dict[str, float]:
        """The losses on the split's own answers."""
        return {}

    def with_spans(self, asked: QuestionSet, answers: list[Answer]) -> list[Answer]:
        """The answers with time spans for the report, where the benchmark asked for none."""
        return answers

    def traces(self, asked: QuestionSet, answers: dict[int, Answer]) -> list[Trace]:
        """What the model looked at for these answers, which are given by their questions' indices."""
        return []


def pretrained_identity(choice: ModelChoice) -> Identity:
    """The identity of a local baseline. Its weights are told by the hub's revision, or by the files in its folder."""
    weights = hub_revision(choice.name) or model_files_id(choice.name, TEXT_FILES)
    return baseline_identity(choice, weights)


def _shapes_the_prompt(setting: str) -> bool:
    """False for the settings that only say which questions are asked, and where their files are."""
    if not setting.startswith("dataset."):
        return setting not in ("decode.choices", "decode.history")  # a table has a column for each protocol
    what_is_read = ("transform", "transcripts", "columns.caption", "columns.history", "columns.dialog")
    return setting.removeprefix("dataset.") in what_is_read


def _is_new_extractors_default(setting: str, change: Change) -> bool:
    """An extractor that the user adds differs in all its settings, though the user gave only a few."""
    if not setting.startswith("extract.") or change.before is not None:
        return False
    declared = ExtractorSettings.model_fields.get(setting.rpartition(".")[2])
    return declared is not None and change.after == declared.default


def baseline_identity(choice: ModelChoice, weights: str | None) -> Identity:
    defaults = with_its_benchmark(load_settings("pretrained"), choice.settings)
    changes = diff(defaults, choice.settings, Scope.ANSWERS)
    asked_with = {
        setting: change.after
        for setting, change in changes.items()
        if _shapes_the_prompt(setting) and not _is_new_extractors_default(setting, change)
    }
    for extractor in defaults.extract.keys() - choice.settings.extract.keys():
        block = f"extract.{extractor}"
        asked_with = {setting: value for setting, value in asked_with.items() if not setting.startswith(f"{block}.")}
        asked_with[block] = None
    name = choice.name if choice.url else Path(choice.name).as_posix()  # ./model/ is model
    return Identity(weights=weights, pretrained=name, served=bool(choice.url), asked_with=asked_with)


# The training split's answers, for the majority baseline and for the ways of decoding that need them.


def training_split(dataset: DatasetSettings, original: DatasetSettings) -> Task | None:
    """The dataset's training split, or None if it has none.

    To test on another benchmark, users name its reader and its test file. The training file is then still the
    `original` one, which that reader cannot read.
    """
    if dataset.train == original.train:  # its times are read as they were, whatever those of the test file
        times = {name: getattr(original.columns, name) for name in TIMES}
        dataset = dataset.model_copy(update={"columns": dataset.columns.model_copy(update=times)})
    read_otherwise = (dataset.reader, dataset.columns) != (original.reader, original.columns)
    if dataset.train is None or (dataset.train == original.train and read_otherwise):
        return None
    return get_task(dataset, "train")


def answers_to_decode_with(
    settings: Settings, original: DatasetSettings, recorded: Sequence[str] = ()
) -> Sequence[str]:
    """The training answers, if the way of decoding needs them: those that a run recorded, or else `dataset.train`'s."""
    if not settings.decode.needs_training_answers:
        return ()
    if recorded:
        return recorded
    task = training_split(settings.dataset, original)
    if task is None:
        return ()
    log.info("decode.method = %s takes the training answers from %s.", settings.decode.method, task.source)
    return [dialog.last.answer or "" for dialog in asked_dialogs(task.dialogs(), task)]
