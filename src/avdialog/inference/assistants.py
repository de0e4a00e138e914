"""A trained run or a pretrained model behind one interface, which evaluations and conversations both use."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from avdialog.config.load import change_settings, load_settings
from avdialog.config.settings import DatasetSettings, ExtractorSettings, Settings
from avdialog.data.arrays import as_rows
from avdialog.data.dataset import asked_turns, open_split
from avdialog.data.features import Features, Problems, keep_rows, with_transcripts
from avdialog.data.preprocess import Source
from avdialog.errors import UserError, some_of
from avdialog.extract.extraction import Extraction
from avdialog.extract.video import VideoFile
from avdialog.files.extracted import TRANSCRIPT, Stream, describe_origin
from avdialog.files.text import as_text
from avdialog.files.videos import check_is_file, find_videos, fingerprint_of, video_key, video_name
from avdialog.inference.answerer import (
    Answerer,
    ModelAnswerer,
    Question,
    QuestionSet,
    needed_answers,
    questions_of,
    timeline,
)
from avdialog.inference.pretrained import load_untrained
from avdialog.models.build import Blueprint
from avdialog.runs.run import Run
from avdialog.runtime.devices import best_device
from avdialog.scoring.spans import read_durations
from avdialog.tasks import get_task
from avdialog.tasks.base import Answer, Dialog, Task, Turn

log = logging.getLogger(__name__)


class Conversation:
    """Questions about one video, each asked with the earlier ones as its history."""

    def __init__(self, answerer: Answerer, about: Question) -> None:
        """`about` is all that the answerer reads but the turns."""
        self._answerer, self._about = answerer, about
        self.history: list[Turn] = []
        self.warnings: list[str] = []  # what limits the answers, such as a video with no sound

    def ask(self, question: str) -> Answer:
        turn = Turn(as_text(question, "The question").strip())
        if not turn.question:
            raise UserError("The question is empty.")
        dialog = replace(self._about.dialog, turns=(*(Turn(*earlier) for earlier in self.history), turn))
        (answer,) = self._answerer.answer([self._about._replace(dialog=dialog)])
        self.history.append(turn._replace(answer=answer.text))
        return answer


class Assistant(ABC):
    """A model together with the way that it reads a video."""

    def __init__(self, name: str, settings: Settings, folder: Path, defaults: Settings | None) -> None:
        """`folder` is where evaluations go, and `defaults` the settings of those whose folder has no hash."""
        self.name, self.settings, self.folder, self.defaults = name, settings, folder, defaults
        self.facts: dict[str, Any] = {}  # what `scores.json` says of the model

    def open(self, video: str | Path, *, caption: str = "", summary: str = "") -> Conversation:
        """Begin a conversation about a video."""
        path, texts = Path(video).expanduser(), {"caption": caption, "summary": summary}
        warnings = [
            f"With input.caption = {self.settings.input.caption}, the {name} is not read."
            for name, text in texts.items()
            if text and name not in self.settings.input.descriptions(*texts)
        ]
        caption, summary = (as_text(text, f"The {name}").strip() for name, text in texts.items())
        dialog = Dialog(video_name(path.name), (), caption, summary)
        conversation = Conversation(self.answerer, self.look(path, dialog, warnings))
        conversation.warnings = warnings
        for warning in warnings:
            log.warning("%s", warning)
        return conversation

    @property
    def reads_caption(self) -> bool:
        return "caption" in self.settings.input.descriptions("caption", "summary")

    @cached_property
    def answerer(self) -> Answerer:
        return self.load(best_device(self.settings.cpu))

    @abstractmethod
    def load(self, device: torch.device) -> Answerer:
        """Load the model."""

    @abstractmethod
    def look(self, video: Path, dialog: Dialog, warnings: list[str]) -> Question:
        """All that the model reads of one video. What the user should know is added to `warnings`."""

    @abstractmethod
    def questions(self, source: Source) -> QuestionSet:
        """A split's questions, with all that the model reads of their videos."""

    @abstractmethod
    def inputs(self, asked: QuestionSet) -> Any:
        """Something to hash that changes when the weights or the questions' files do."""

    def marks(self, asked: QuestionSet) -> list[str]:
        """The caveats that belong in the signature of these questions' scores."""
        return []

    def commonest(self, task: Task) -> dict[str, Any] | None:
        """The commonest training answers of the task, for its floor, if they can be had."""
        training = get_task(task.settings, "train")
        has_floor = type(task).commonest is not Task.commonest
        if not (has_floor and training.exists()) or training.source == DatasetSettings().train:
            return None
        dialogs = training.dialogs()
        return training.commonest([dialogs[dialog].until(turn) for dialog, turn in asked_turns(dialogs, training)])


class RunAssistant(Assistant):
    """A trained run. It extracts a video's streams as for training, or reads them from the folder `features`."""

    def __init__(
        self, run: Run, settings: Settings, checkpoint: str | None = None, features: Path | None = None
    ) -> None:
        super().__init__(run.results.resolve().name, settings, run.results, run.settings)
        run.check_trusted(settings)
        run.check_overrides(settings)
        self.run, self.features, self.weights = run, features, run.checkpoint(checkpoint)
        self.streams = [name for name in settings.streams if settings.dataset.has_stream(name)]
        self.facts = {"checkpoint": self.weights.stem, "decode": settings.decode.model_dump()}
        if unfinished := run.unfinished():
            log.warning("%s is unfinished: its training stopped after %s.", run.folder, unfinished)
            self.facts["unfinished"] = unfinished

    @property
    def reads_caption(self) -> bool:
        return super().reads_caption and self.run.saw_captions

    @cached_property
    def blueprint(self) -> Blueprint:
        return self.run.blueprint(self.settings)

    @cached_property
    def extraction(self) -> Extraction:
        names = [] if self.features else self.streams + [TRANSCRIPT] * self.settings.dataset.transcripts
        return Extraction({name: self._extractor(name) for name in names}, best_device(self.settings.cpu))

    def load(self, device: torch.device) -> ModelAnswerer:
        settings, run = self.settings, self.run
        recorded = run.training_answers()
        if settings.decode.method == "choose":  # among this dataset's answers, and no other's
            recorded = run.answers_of(settings.dataset).get("closed_set") or []
        answers = needed_answers(settings, recorded)
        return ModelAnswerer(run.load(self.weights.stem, self.blueprint).to(device), settings, answers)

    def commonest(self, task: Task) -> dict[str, Any] | None:
        return self.run.answers_of(task.settings).get("commonest") or super().commonest(task)

    def questions(self, source: Source) -> QuestionSet:
        dataset = open_split(source, self.blueprint.layout)
        self.run.check_origins(dataset.store.origins | source.transcribed_by, self.settings.dataset.features)
        if source.split == "val" and source.dataset.holdout:
            self.run.check_held_out(dataset.videos, source.dataset)
        return questions_of(dataset, self.settings)

    def inputs(self, asked: QuestionSet) -> Any:
        status = self.weights.stat()
        store = asked.dataset and asked.dataset.store.manifest["inputs"]
        return [self.weights.name, status.st_size, status.st_mtime_ns, store]

    def marks(self, asked: QuestionSet) -> list[str]:
        assert asked.dataset is not None
        run, store, marks = self.run, asked.dataset.store, ["unfinished"] * ("unfinished" in self.facts)
        has_captions = self.settings.input.caption != "none" and any(d.caption or d.summary for d in asked.dialogs)
        if run.saw_captions and not has_captions:
            log.warning(
                "%s was trained with captions and is tested without, which lowers its scores. "
                "For DSTC10, train with input.caption=none, as the preset mixer_dstc10 does.",
                run.folder,
            )
            marks.append("trained-with-captions-tested-without")
        if run.training_videos() is None:
            log.info("%s does not record its training videos, so an overlap with these would go unmarked.", run.folder)
        elif seen := run.trained_on(asked.dataset.videos):
            level = logging.INFO if asked.dataset.task.shares_videos else logging.WARNING
            log.log(level, "%s was trained on %d of these videos: %s.", run.folder, len(seen), some_of(seen))
            marks += [f"trained-on-videos:{len(seen)}"] * (level == logging.WARNING)
        return marks + [f"no-{name}" for name, count in store.absent_counts().items() if count == len(store.extents)]

    def look(self, video: Path, dialog: Dialog, warnings: list[str]) -> Question:
        """With a folder of features, only the video's name counts, and its file need not exist."""
        streams, said = self._read(dialog, video, self.features) if self.features else self._extract(video)
        if said is not None:
            dialog = replace(dialog, caption=dialog.caption or said)
        elif self.run.saw_captions and not (dialog.caption or dialog.summary):
            warnings.append(f"{self.name} was trained with captions, and answers worse with none.")
        rows, lengths, recorded, origins = keep_rows(streams, self.settings)
        if self.features:
            self.run.check_origins(origins, self.features)
        for stream, length in zip(self.settings.streams, lengths, strict=True):
            if stream in self.streams and not length:
                warnings.append(f"{dialog.video} has no rows of {stream}, so any answer about that is a guess.")
        table = get_task(self.settings.dataset, "test").durations_table() if self.features else None
        duration = read_durations(table).get(video_key(dialog.video)) if table and table.exists() else None
        when = timeline([*self.settings.streams.values()], [*map(len, rows)], lengths, duration, recorded)
        return Question(dialog, rows, when, seconds=recorded.duration if recorded else 0)

    def _extractor(self, name: str) -> ExtractorSettings:
        """The extractor that made the training features, whatever the presets say today."""
        origin, named = self.run.origins.get(name), self.settings.extractors.get(name)
        if origin is None and name == TRANSCRIPT:
            return named or ExtractorSettings(kind="speech", model="openai/whisper-tiny")
        if origin is None:
            raise UserError(
                f"{self.run.folder} was trained on {describe_origin(None)} as its stream {name}, so it cannot "
                f"read a video file. Give it a folder of such features with --features: DIR/{name}/VIDEO.npy."
            )
        before = self.run.settings.extractors.get(name)
        changes = {key: value for key, value in named or () if key in origin and value != getattr(before, key, None)}
        if any(Path(str(value)).name != Path(str(origin[key])).name for key, value in changes.items()):
            raise UserError(
                f"{self.run.folder} was trained on {describe_origin(origin)}. Of extract.{name}, only batch_size "
                "can change, and the folder that holds a model of that name."
            )
        free = named.model_dump(include={"batch_size", "speech_detector"}) if named else {}
        return ExtractorSettings(**origin | changes, **free)

    def _extract(self, path: Path) -> tuple[list[Stream], str | None]:
        file = VideoFile(path)
        made = {name: self.extraction.extract(name, file) for name in self.extraction.settings}
        streams = []
        for name, stream in self.settings.streams.items():
            rows, record = made.get(name, (np.empty(0), None))
            streams.append(Stream(as_rows(rows, f"The extractor of {name}", name, stream), record))
        return streams, made[TRANSCRIPT][1].text if TRANSCRIPT in made else None

    def _read(self, dialog: Dialog, video: Path, folder: Path) -> tuple[list[Stream], str | None]:
        dataset, problems = self.settings.dataset.model_copy(update={"features": folder}), Problems()
        video_files = {dialog.video: str(video)}
        features = Features(self.settings.streams, dataset, for_test=True, video_files=video_files)
        streams = features.read(dialog, problems)
        if problems:
            raise UserError(features.describe(problems, 1, self.settings.extract))
        if not dataset.transcripts:
            return streams, None
        (transcribed,), origins = with_transcripts([dialog], folder, video_files)
        self.run.check_origins(origins, folder)
        return streams, transcribed.caption


class PretrainedAssistant(Assistant):
    """A pretrained video-language model. It reads the video files themselves, for a split from the folder `videos`."""

    def __init__(self, model: str, settings: Settings, videos: Path = Path()) -> None:
        super().__init__(Path(model).name, settings, settings.runs / f"pretrained-{Path(model).name}", None)
        self.model, self.videos = model, videos
        self.facts = {"pretrained": model, "frames": settings.pretrained.frames}

    def load(self, device: torch.device) -> Answerer:
        return load_untrained(self.model, self.settings, device)

    def look(self, video: Path, dialog: Dialog, warnings: list[str]) -> Question:
        VideoFile(video)  # a file that cannot be read is refused now, not at the first question
        return Question(dialog, [], file=video)

    def questions(self, source: Source) -> QuestionSet:
        turns = list(asked_turns(source.dialogs, source.task))
        most = source.dataset.max_val_examples if source.split == "val" else None
        dialogs = [source.dialogs[dialog].until(turn) for dialog, turn in turns[:most]]
        files = {video_key(video): path for video, path in find_videos([self.videos]).items()}
        wanted = dict.fromkeys(dialog.video for dialog in dialogs)
        if missing := [video for video in wanted if video_key(video) not in files]:
            raise UserError(
                f"{self.videos} lacks {len(missing)} of the {len(wanted)} videos of {source.path}: {some_of(missing)}."
            )
        for video in wanted:
            check_is_file(source.task.video_file(video), files[video_key(video)])
        questions = [
            Question(d.asking(d.first_asked), [], file=files[video_key(d.video)], options=source.task.options(d))
            for d in dialogs
        ]
        return QuestionSet(questions, dialogs)

    def inputs(self, asked: QuestionSet) -> Any:
        files = dict.fromkeys(question.file for question in asked.questions if question.file)
        return [self.model, [question.dialog for question in asked.questions], [*map(fingerprint_of, files)]]


def load_run(
    folder: str | Path | Run,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | None = None,
    features: str | Path | None = None,
    transcribe: bool = False,
) -> Assistant:
    """A run to converse with. It extracts from each video as for training, or reads the video's files in `features`."""
    run = folder if isinstance(folder, Run) else Run(folder)
    settings = change_settings(change_settings(run.settings, overrides), ["dataset.transcripts=true"] * transcribe)
    assistant = RunAssistant(run, settings, checkpoint, Path(features).expanduser() if features else None)
    _ = assistant.extraction, assistant.answerer  # so that what cannot be loaded fails now
    return assistant


def load_pretrained(name: str, overrides: Sequence[str] = ()) -> Assistant:
    """A pretrained video-language model to converse with."""
    assistant = PretrainedAssistant(name, load_settings("pretrained", overrides))
    _ = assistant.answerer
    return assistant
