"""A split's examples, made from its store when they are asked for, and the videos that are held out of training."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence, Set

import numpy as np

from avdialog.data.batch import IGNORED, Example
from avdialog.data.layout import Layout
from avdialog.data.preprocess import Source
from avdialog.data.store import Store
from avdialog.data.vocabulary import TokenDialog
from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.tasks.avsd_format import UNDISCLOSED
from avdialog.tasks.base import Dialog, Task, names_a_video

log = logging.getLogger(__name__)


class DialogDataset:
    """The examples of one split."""

    def __init__(self, store: Store, layout: Layout, task: Task, excluded: Set[str] = frozenset()) -> None:
        self.store, self.layout, self.task = store, layout, task
        self.settings, self.split, self.source = task.settings, task.split, task.source
        self.turns = self._limited(list(asked_turns(store.dialogs, task, excluded)))  # (dialog, turn) pairs
        if not self.turns:
            raise UserError(f"{self.source} has no turn to use for the {self.split} split.")
        self.items = self._items()  # (dialog, turns) pairs: what one example asks
        self.lengths = self._measure()

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, rng: np.random.Generator | None = None) -> Example:
        return self._encode(*self.items[index], rng)

    @property
    def videos(self) -> list[str]:
        return list(dict.fromkeys(self.store.dialogs[dialog].video for dialog, _ in self.turns))

    def dialogs(self) -> list[Dialog]:
        """For each turn that is asked, its dialog up to it."""
        return [self.store.dialogs[dialog].until(turn) for dialog, turn in self.turns]

    def answers(self) -> list[str]:
        return [self.store.dialogs[dialog].turns[turn].answer or "" for dialog, turn in self.turns]

    def _rows(self, dialog: int) -> list[np.ndarray]:
        return self.store.rows(self.store.dialogs[dialog].video)

    def _tokens(self, dialog: int) -> TokenDialog:
        return self.store.tokens[dialog]._replace(seconds=self.store.seconds(self.store.dialogs[dialog].video))

    def _encode(self, dialog: int, turns: list[int], rng: np.random.Generator | None = None) -> Example:
        tokens = self._tokens(dialog).asking(turns[0]) if self.split == "test" else self._tokens(dialog)
        try:
            return self.layout.encode(tokens, turns, self._rows(dialog), rng)
        except UserError as error:
            place = f"{self.source}, video {self.store.dialogs[dialog].video}, turn {turns[-1] + 1}"
            raise UserError(f"{place}: {error}.") from error

    def _limited(self, turns: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if self.split == "test":
            return turns
        turns = self._readable(turns)
        if longest := self.settings.drop_longer_than:
            kept = [(dialog, turn) for dialog, turn in turns if self._uncut_length(dialog, turn) <= longest]
            log.info("%s: drop_longer_than dropped %d of %d turns.", self.split, len(turns) - len(kept), len(turns))
            turns = kept
        most = self.settings.max_examples if self.split == "train" else self.settings.max_val_examples
        if most and most < len(turns):
            log.info("%s: kept the first %d turns and dropped %d.", self.split, most, len(turns) - most)
        return turns[:most]

    def _readable(self, turns: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """The turns with features. Training replaces each of the others by a readable one; validation leaves it out."""
        good = [turn for turn in turns if self.store.dialogs[turn[0]].video in self.store.extents]
        lost = len(turns) - len(good)
        if lost:
            fate = "replaced by others" if self.split == "train" else "left out"
            log.warning(
                "%s: %d of %d %s turns are unreadable, and %s.", self.source, lost, len(turns), self.split, fate
            )
        if self.split != "train" or not good:
            return good
        return good + [good[index] for index in np.random.default_rng(0).choice(len(good), lost, lost > len(good))]

    def _uncut_length(self, dialog: int, turn: int) -> int:
        tokens, layout = self._tokens(dialog), self.layout
        return layout.arrange(tokens, layout.first_round(turn), [turn], self._rows(dialog), layout.caption(tokens))[1]

    def _items(self) -> list[tuple[int, list[int]]]:
        items: list[tuple[int, list[int]]] = []
        for dialog, turn in self.turns:
            follows = self.layout.one_pass and self.split != "test" and items and items[-1][0] == dialog
            if follows and items[-1][1][-1] < turn and self._uncut_length(dialog, turn) <= self.layout.input.max_length:
                items[-1][1].append(turn)
            else:
                items.append((dialog, [turn]))
        return items

    def _measure(self) -> np.ndarray:
        """Each example's length. Laying them all out now stops the command early if one cannot be."""
        lengths = np.empty(len(self), np.int64)
        self.cut_count = 0
        for index in range(len(self)):
            example = self.example(index)
            lengths[index] = len(example.ids)
            self.cut_count += example.cut
            if (count := len(example.labels) - example.labels.count(IGNORED)) > self.layout.positions:
                raise UserError(
                    f"{self.source} has an answer of {count} tokens; the model can write {self.layout.positions}."
                )
        if self.cut_count:
            log.info("%s: %d of %d turns are cut to input.max_length.", self.source, self.cut_count, len(self.turns))
        return lengths


def asked_turns(dialogs: list[Dialog], task: Task, excluded: Set[str] = frozenset()) -> Iterator[tuple[int, int]]:
    """The split's questions, as indices of a dialog and of its turn. `excluded` videos are not trained on."""
    split, blank = task.split, 0
    held_out = held_out_videos(dialogs, task.settings.holdout if split != "test" else 0)
    for index, dialog in enumerate(dialogs):
        keys = [*map(video_key, task.videos_of(dialog))]  # of its history too, whose answers a model would read
        if split == "train" and any(key in held_out or key in excluded for key in keys):
            continue
        if split == "val" and held_out and keys[-1] not in held_out:
            continue
        for turn in range(dialog.first_asked, len(dialog.turns)):
            question, answer, _ = dialog.turns[turn]
            if split != "test" and answer is None:
                raise UserError(
                    f"{task.source}: the answer of video {dialog.video}, turn {turn + 1}, is absent or {UNDISCLOSED}. "
                    "Never train or validate on a test file."
                )
            if split == "test" or (question and answer):
                yield index, turn
            else:
                blank += 1
    if blank:
        log.info("%s: %d turns with a blank question or answer serve as history only.", task.source, blank)


def held_out_videos(dialogs: list[Dialog], holdout: float) -> set[str]:
    """The keys of the videos whose names hash lowest, so that neither the seed nor the file's order matters."""
    if not holdout:
        return set()
    names = {video_key(name): name for name in sorted({dialog.video for dialog in dialogs})}
    videos = sorted(names, key=lambda key: hashlib.sha256(names[key].encode()).digest())
    count = max(1, round(holdout * len(videos) if holdout < 1 else holdout))
    if count >= len(videos):
        raise UserError(f"dataset.holdout = {holdout:g} leaves none of the {len(videos)} videos to train on.")
    return set(videos[:count])


def held_out_anywhere(sources: Iterable[Source]) -> set[str]:
    """The videos that any dataset of a mixture holds out, and that none may therefore train on."""
    held_out = (held_out_videos(source.dialogs, source.task.settings.holdout) for source in sources)
    return set(filter(names_a_video, set().union(*held_out)))


def open_split(source: Source, layout: Layout, excluded: Set[str] = frozenset()) -> DialogDataset:
    """The split's examples, preprocessed first if need be."""
    return DialogDataset(source.store(layout.vocabulary), layout, source.task, excluded)


def stream_rows(
    datasets: Sequence[DialogDataset], stream: int, most_videos: int = 2000, most_rows: int = 10**5
) -> np.ndarray:
    """A stream's rows in the datasets' videos, or in as many of them as the limits allow, evenly spread."""
    videos = [dataset.store.rows(video)[stream] for dataset in datasets for video in dataset.videos]
    present = [rows for rows in videos if len(rows)] or videos
    return np.concatenate(present[:: math.ceil(max(len(present) / most_videos, sum(map(len, present)) / most_rows))])
