"""Making a split's store, or finding it made and still true."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avdialog.config.scopes import Scope, values_in
from avdialog.config.settings import Settings, Split
from avdialog.data.features import Features, Problems, VideoRows, check_no_shared_features, keep_rows, with_transcripts
from avdialog.data.origins import OriginCheck, Origins, check_towers
from avdialog.data.store import MANIFEST, Manifest, Store, check_store, data_id, write_store
from avdialog.errors import UserError
from avdialog.files.atomic import locked, remove_temporary_files, replacing
from avdialog.files.formats import NewerFormatError, fingerprint
from avdialog.progress import progress_bar
from avdialog.tasks import get_task
from avdialog.tasks.base import Task

log = logging.getLogger(__name__)


class Source:
    """A split's dialogs and feature files."""

    def __init__(self, settings: Settings, split: Split | Task) -> None:
        """Read a split of `settings.dataset`, or any task."""
        self.task = split if isinstance(split, Task) else get_task(settings.dataset, split)
        self.settings = settings
        self.dataset = self.task.settings
        self.split = self.task.split
        self.path = self.task.source or Path()
        self.dialogs = self.task.dialogs()
        video_files = {dialog.video: self.task.video_file(dialog.video) for dialog in self.dialogs}
        self.features = Features(settings.streams, self.dataset, self.split == "test", video_files, self.task.features)
        self.transcribed_by: Origins = {}
        if self.dataset.transcripts:
            self.dialogs, self.transcribed_by = with_transcripts(self.dialogs, self.features)
        self.videos = {dialog.video: dialog for dialog in self.dialogs}

    def check_extracted(self) -> None:
        """Refuse videos whose optional streams are absent for another reason than that they have none."""
        videos = [video for video in self.videos if video not in self.task.features]
        readable = [video for video in videos if video not in self.task.corrupt_videos]
        self.features.check_extracted(readable, self.settings.extract)

    def read_videos(self) -> Iterator[tuple[str, VideoRows]]:
        """Each readable video's aligned rows. At the end, raise for all the others at once."""
        problems = Problems()
        origins = OriginCheck()
        unreadable = 0
        for video, dialog in progress_bar(f"Reading {self.split}", "video", self.videos.items()):
            known = len(problems)
            streams = self.features.read(dialog, problems)
            if len(problems) > known:
                unreadable += 1
                continue
            kept = keep_rows(streams, self.settings)
            origins.add(f"the video {video}", kept.origins)
            yield video, kept._replace(origins=origins.origins)  # with weights, if any video so far has them
        if unreadable:
            report = f"The features of {self.path} are not all usable.\n"
            report += self.features.describe(problems, len(self.videos), self.settings.extract)
            if self.task.file_split != "train" or unreadable > self.dataset.max_unreadable * len(self.videos):
                raise UserError(report)
            log.warning(report)
        absent = [name for name, files in self.features.files.items() if not files.places]
        if absent and not self.task.features:
            raise UserError(
                f"{self.features.root / absent[0]} does not exist, so no video of {self.path} has the stream "
                f"{absent[0]}. To go without it, set streams.{absent[0]}=null."
            )

    def store(self) -> Store:
        """The split's store, written now unless it is there and up to date."""
        shape = self._shape()
        states = [self.features.state(dialog) for dialog in self.videos.values()]
        inputs = data_id(self.dialogs, states)
        folder = self.settings.processed / f"store-{fingerprint(shape)}"
        if not _is_current(folder, inputs, announce=True):
            with locked(folder, wait=True):
                if not _is_current(folder, inputs, announce=False):  # another process may have made it
                    self._write(folder, shape, inputs)

        store = Store(folder)
        check_towers(store.origins, self.settings)  # it may have been written for another backbone
        for name, masked in store.absent_counts().items():
            if masked and name in self.features.files:
                level = logging.WARNING if masked == len(store.extents) else logging.INFO
                log.log(level, "%s: %s is masked for %d of %d videos.", self.path, name, masked, len(store.extents))
        return store

    def _shape(self) -> dict[str, Any]:
        """All that decides a store's content, apart from what its files hold. Its hash names the store."""
        settings = self.settings
        dataset = values_in(self.dataset, Scope.STORE)
        if self.split == "test" and self.dataset.may_test_all_turns:
            dataset["test_turns"] = self.dataset.test_turns
        streams = []
        for name, stream in settings.streams.items():
            values = values_in(stream, Scope.STORE)
            del values["token"]  # that is the model's
            streams.append([name, values])
        return {
            "source": str(self.path),
            "split": self.task.file_split,
            "dataset": dataset,
            "streams": streams,
            "input": values_in(settings.input, Scope.STORE),
            "kept_whole": settings.native_streams,
        }

    def _write(self, folder: Path, shape: dict[str, Any], inputs: str) -> None:
        widths = {name: stream.width for name, stream in self.settings.streams.items()}
        remove_temporary_files(folder.parent, folder.name)
        with replacing(folder) as temporary:
            write_store(temporary, self.dialogs, self.read_videos(), widths, shape, inputs)
            shutil.rmtree(folder, ignore_errors=True)


def _is_current(folder: Path, inputs: str, announce: bool) -> bool:
    if not folder.exists():
        return False
    try:
        if Manifest.read(folder / MANIFEST).inputs != inputs:
            raise UserError("its inputs have changed.")
        check_store(folder)
    except NewerFormatError:
        raise
    except UserError as error:
        if announce:
            log.info("Rebuilding %s: %s", folder, error)
        return False
    return True


def training_tasks(settings: Settings, split: Split) -> dict[str, Task]:
    """The training or validation split of each dataset that has one, by the dataset's name."""
    tasks = {name: get_task(dataset, split) for name, dataset in settings.datasets.items()}
    return {name: task for name, task in tasks.items() if task.source}


def present_splits(settings: Settings, only: Split | None = None) -> list[Task]:
    """The named split, or every one whose file is there, with each edition of the test split as one of its own."""
    splits: list[Split] = ["train", "val"]
    tasks = [get_task(dataset, split) for dataset in settings.datasets.values() for split in splits]
    tasks += get_task(settings.dataset, "test").editions()
    wanted = [task for task in tasks if only in (None, task.split)]
    present = [task for task in wanted if task.exists()]
    absent = [str(task.source) for task in wanted if task.source and not task.exists()]
    if present and absent:
        log.info("Leaving out what does not exist: %s.", ", ".join(dict.fromkeys(absent)))
    return present or wanted[:1]  # with nothing there, reading the first says what to do


def preprocess(settings: Settings, split: Split | None = None) -> Iterator[tuple[Source, Store]]:
    sources = [Source(settings, task) for task in present_splits(settings, split)]
    check_no_shared_features(source.features for source in sources)
    for source in sources:
        source.check_extracted()
        yield source, source.store()
