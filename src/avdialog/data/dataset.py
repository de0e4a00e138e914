"""A split's examples, made from its store when they are asked for."""

import logging
import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from avdialog.data.batch import CELLS, IGNORED, Example, span_targets
from avdialog.data.layout import Layout
from avdialog.data.store import Store, StreamMedia, make_timeline
from avdialog.data.stretches import MORE_FRAMES, clip_of, too_few_frames
from avdialog.dialog.messages import PREVIOUS_ANSWER, right_reply, shuffled
from avdialog.dialog.question import STILL_SECONDS, Question, Timeline
from avdialog.dialog.time import warn_of_sparse_frames, without_the_future
from avdialog.dialog.turns import Dialog
from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.tasks.task import Task, asked_turns, reply_forms

log = logging.getLogger(__name__)

DialogTurn = tuple[int, int]  # the index of a dialog in the store, and of a turn in that dialog


class DialogDataset:
    """The examples of one split."""

    def __init__(
        self, store: Store, layout: Layout, task: Task, excluded: Set[str] = frozenset(), one_pass: bool = True
    ) -> None:
        """`excluded` videos are not trained on. With `one_pass` an example may ask several turns."""
        self.learns_spans = layout.settings.train.spans and task.split != "test"
        self.drops_history = layout.input.history_drop_rate > 0 and task.split == "train"
        turn_by_turn = task.split == "test" or self.learns_spans or self.drops_history
        self.one_pass = one_pass and layout.one_pass and not turn_by_turn
        self.store = store
        self.layout = layout
        self.task = task
        self.settings = task.settings
        self.split = task.split
        self.source = task.source
        if self.learns_spans:
            self.require("spans")
        layout.vocabulary.remember(store.dialogs)

        self.turns = self._select(list(asked_turns(store.dialogs, task, excluded)))
        if not self.turns:
            raise UserError(f"{self.source} has no turn to use for the {self.split} split.")
        if layout.settings.video_stream and layout.settings.pretrained.ask_for_form:
            task.forms = reply_forms(task, self.dialogs())
        self.items = self._group_turns()
        self.lengths, self.cut_count = self._measure()

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, rng: np.random.Generator | None = None) -> Example:
        question, answer = self.question(index, rng)
        _, (*earlier_turns, turn) = self.items[index]
        try:
            example = self.layout.example(question, answer and right_reply(question, answer), earlier_turns, rng)
        except UserError as error:
            raise UserError(f"{self.source}, video {question.dialog.video}, turn {turn + 1}: {error}.") from error
        return replace(example, targets=self.targets(index, rng))

    def question(self, index: int, rng: np.random.Generator | None = None) -> tuple[Question, str | None]:
        """An example's last question and its answer. With `rng`, it is varied as in training."""
        dialog, turns = self.items[index]
        question, answer = self._question_and_answer(dialog, turns[-1])
        if rng and question.is_lettered and self.layout.input.shuffle_options:
            question = shuffled(question, rng)
        may_lose_history = self.drops_history and PREVIOUS_ANSWER not in question.text
        if rng and may_lose_history and rng.random() < self.layout.input.history_drop_rate:
            question = replace(question, dialog=replace(question.dialog, turns=(question.dialog.last,)))
        return question, answer

    def dialog(self, index: int) -> Dialog:
        """An example's dialog, up to its last answer."""
        dialog, turns = self.items[index]
        return self.store.dialogs[dialog].until(turns[-1])

    def targets(self, index: int, rng: np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """What the model's own losses need beside an example's labels. With `rng`, spans are shifted as in training."""
        if not self.learns_spans:
            return {}
        dialog = self.dialog(index)
        clip = clip_of(dialog)
        start = self.store.stretches[clip].start if clip in self.store.stretches else 0
        spans = [(first - start, last - start) for first, last in dialog.last.spans]
        shift = self._span_shift(clip, rng) if rng else 0
        return span_targets(spans, self.duration(clip) if spans else 0, shift)

    def _span_shift(self, clip: str, rng: np.random.Generator) -> int:
        """A random number of cells; 0 for a clip with no timed rows, in which the head could not see a shift."""
        settings = self.layout.settings
        most = round(settings.train.span_shift * CELLS)
        streams = zip(settings.streams.values(), self.store.extents[clip], strict=True)
        has_timed_rows = any(stream.timed and extent.kept_rows for stream, extent in streams)
        return int(rng.integers(-most, most + 1)) if most and has_timed_rows else 0

    def duration(self, clip: str) -> float:
        """The seconds of a clip whose time spans are trained on."""
        timeline = self.timeline(clip)
        if timeline is None:
            raise UserError(
                f"{self.source}: time spans need the length of the video {clip}. "
                "Name a table of each video's seconds with dataset.durations."
            )
        return timeline.duration

    def timeline(self, clip: str) -> Timeline | None:
        """When a clip's rows are; None if its duration is not known."""
        extents = self.store.extents[clip]
        stretch = self.store.stretches.get(clip)
        return make_timeline(
            list(self.layout.settings.streams.values()),
            [extent.kept_rows for extent in extents],
            [extent.original_rows for extent in extents],
            max(stretch.seconds, STILL_SECONDS) if stretch else self.task.listed_seconds.get(video_key(clip)),
            self.store.timelines.get(clip),
        )

    @property
    def has_spans(self) -> bool:
        return any(dialog.last.spans for dialog in self.dialogs())

    def warn_of_sparse_frames(self) -> int:
        """Say for how many questions the model sees too few frames of too long a stretch, and give that number."""
        store = self.store
        by_clip = {clip: too_few_frames(store.media(clip), self.layout.settings, store.origins) for clip in self.clips}
        return warn_of_sparse_frames([by_clip[clip_of(dialog)] for dialog in self.dialogs()], MORE_FRAMES, self.source)

    def require(self, field: str) -> None:
        """Refuse to train on the turns' `spans` or `rejected` if the file has some that were not read."""
        if field in self.task.unread:
            raise UserError(self.task.unread[field])

    @cached_property
    def videos(self) -> list[str]:
        return list(dict.fromkeys(self.store.dialogs[dialog].video for dialog, _ in self.turns))

    @cached_property
    def clips(self) -> list[str]:
        """What its questions are given: whole videos, or stretches of them."""
        return list(dict.fromkeys(map(clip_of, self.dialogs())))

    def video_of(self, index: int) -> str:
        """An example's video."""
        dialog, _ = self.items[index]
        return self.store.dialogs[dialog].video

    def dialogs(self) -> list[Dialog]:
        """For each turn that is asked, its dialog up to it."""
        return [self.store.dialogs[dialog].until(turn) for dialog, turn in self.turns]

    def answers(self) -> list[str]:
        return [self.store.dialogs[dialog].turns[turn].answer or "" for dialog, turn in self.turns]

    def question_of(self, dialog: Dialog, wants_span: bool = False) -> Question:
        """The last turn of one of the store's dialogs, with the media and the transcript of its time."""
        clip = clip_of(dialog)
        if clip not in self.store.extents:  # such as the scene of an earlier turn, which own history answers too
            raise UserError(f"{self.source}: a turn is about {dialog.video}, which has no features in this split.")
        if clip in self.store.transcripts:
            dialog = replace(dialog, caption=self.store.transcripts[clip])
        media = self._media(clip, wants_span)
        return self.task.question(dialog, media, self.layout.settings.decode.choices, wants_span)

    def asking_for_span(self, question: Question) -> Question:
        """One of its questions, made to ask for a time span too."""
        return replace(question, media=self._media(clip_of(question.dialog), with_timeline=True), wants_span=True)

    def _media(self, clip: str, with_timeline: bool) -> StreamMedia:
        return self.store.media(clip, self.timeline(clip) if with_timeline else None)

    def _question_and_answer(self, dialog_index: int, turn: int) -> tuple[Question, str | None]:
        dialog = self.store.dialogs[dialog_index].until(turn)
        question = self.question_of(dialog)
        if self.split == "test":  # a test file may hold its answers, which no model may see
            return question, None
        return question, dialog.last.answer

    def _fits(self, dialog: int, turn: int, limit: int) -> bool:
        question, answer = self._question_and_answer(dialog, turn)
        return self.layout.fits(question, answer and right_reply(question, answer), limit)

    def _select(self, turns: list[DialogTurn]) -> list[DialogTurn]:
        """The turns that the settings keep. A test split keeps all."""
        if self.split == "test":
            return turns
        turns = self._readable(turns)

        longest = self.settings.drop_longer_than
        if longest:
            kept = [(dialog, turn) for dialog, turn in turns if self._fits(dialog, turn, longest)]
            log.info("%s: drop_longer_than dropped %d of %d turns.", self.split, len(turns) - len(kept), len(turns))
            turns = kept

        most = self.settings.max_examples if self.split == "train" else self.settings.max_val_examples
        if most and most < len(turns):
            log.info("%s: kept the first %d turns and dropped %d.", self.split, most, len(turns) - most)
        return turns[:most]

    def _readable(self, turns: list[DialogTurn]) -> list[DialogTurn]:
        """The turns with features. Training replaces each of the others by a readable one; validation leaves it out."""
        dialogs = self.store.dialogs
        good = [(dialog, turn) for dialog, turn in turns if clip_of(dialogs[dialog].until(turn)) in self.store.extents]
        lost = len(turns) - len(good)
        if lost:
            fate = "replaced by others" if self.split == "train" else "left out"
            log.warning(
                "%s: %d of %d %s turns are unreadable, and %s.", self.source, lost, len(turns), self.split, fate
            )
        if self.split != "train" or not good:
            return good
        replacements = np.random.default_rng(0).choice(len(good), lost, replace=lost > len(good))
        return good + [good[index] for index in replacements]

    def _group_turns(self) -> list[tuple[int, list[int]]]:
        """Each example's dialog and the turns that it asks: one, or with `one_pass` as many as fit."""
        items: list[tuple[int, list[int]]] = []
        for dialog, turn in self.turns:
            if items and self._can_join(items[-1], dialog, turn):
                _, turns = items[-1]
                turns.append(turn)
            else:
                items.append((dialog, [turn]))
        return items

    def _can_join(self, item: tuple[int, list[int]], dialog: int, turn: int) -> bool:
        if not self.one_pass:
            return False
        its_dialog, its_turns = item
        if dialog != its_dialog or turn <= its_turns[-1]:
            return False
        if self._introduction(dialog, turn) != self._introduction(dialog, its_turns[-1]):
            return False
        if len(without_the_future(self.store.dialogs[dialog].until(turn)).turns) <= turn:  # it lacks some history
            return False
        return self._fits(dialog, turn, self.layout.max_length)

    def _introduction(self, dialog: int, turn: int) -> tuple[str, bool, bool]:
        """A question's clip, and whether it has options, and a form of reply. Each changes how a prompt begins."""
        asked = self.store.dialogs[dialog].until(turn)
        return clip_of(asked), bool(asked.last.options), asked.last.question in self.task.forms

    def _measure(self) -> tuple[np.ndarray, int]:
        """Each example's length, and how many are cut. Laying them all out now stops early if one cannot be."""
        lengths = np.empty(len(self), np.int64)
        cut_count = 0
        for index in range(len(self)):
            example = self.example(index)
            lengths[index] = len(example.ids)
            cut_count += example.cut
            labels = len(example.labels) - example.labels.count(IGNORED)
            if labels > self.layout.positions:
                raise UserError(
                    f"{self.source} has an answer of {labels} tokens; the model can write {self.layout.positions}."
                )
        if cut_count:
            message = "%s: %d of %d turns are cut to input.max_length, %d positions."
            log.info(message, self.source, cut_count, len(self.turns), self.layout.max_length)
        return lengths, cut_count


def stream_rows(datasets: Sequence[DialogDataset], stream: int) -> np.ndarray:
    """A stream's rows in the datasets' videos, or in an evenly spread sample of them if they are many."""
    most_videos = 2000
    most_rows = 10**5
    videos = [dataset.store.rows(clip)[stream] for dataset in datasets for clip in dataset.clips]
    present = [rows for rows in videos if len(rows)] or videos
    row_count = sum(len(rows) for rows in present)
    stride = math.ceil(max(len(present) / most_videos, row_count / most_rows))
    return np.concatenate(present[::stride])
