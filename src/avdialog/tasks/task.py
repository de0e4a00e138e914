"""A task: one split of a benchmark, which of its turns are asked, and in what form."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from avdialog.config.plugins import plugin
from avdialog.config.settings import Choices, DatasetSettings, Settings, Split
from avdialog.dialog.agenda import first_dialogs
from avdialog.dialog.question import Answer, Media, Question, make_question
from avdialog.dialog.time import with_history_timed, with_times_read
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.videos import video_key
from avdialog.scoring.exact import is_exact_match
from avdialog.scoring.replies import is_yes_or_no, truth_of
from avdialog.scoring.scored import Item
from avdialog.scoring.spans import read_durations
from avdialog.tasks.avsd_format import UNDISCLOSED
from avdialog.tasks.pairing import NO_ANSWER, QUESTION_TYPES, References, Scorer, item_of, question_type
from avdialog.tasks.table_columns import TIMES

log = logging.getLogger(__name__)

FeatureLoader = Callable[[], Mapping[str, Any]]  # gives one video's arrays by stream, when they are needed

NAME_A_SPLIT = {
    "train": "Name one with dataset.train.",
    "val": "Name one with dataset.val, or hold videos out with dataset.holdout=0.1.",
    "test": "Name one with dataset.test, or evaluate with --split val.",
}
WITHOUT_SOUND = 'To go without the sound files, set dataset.columns.sound="".'


class Task(ABC):
    """One split of a benchmark. A subclass says how its dialogs are read, and its answers written and scored."""

    metrics: tuple[str, ...]  # those that can pick the best checkpoint
    wants_spans = False  # whether an answer comes with a time span
    has_majority_baseline = False
    usual_choices: Choices = "likelihood"  # unless `decode.choices` is set
    usual_form: ClassVar[str] = ""  # what to say after each question, if the benchmark wants no sentences
    shares_videos: ClassVar[bool] = False  # whether its splits have videos in common by design
    settings_in_name: tuple[str, ...] = ("dataset.name",)  # those that the name of an evaluation's folder tells
    corrupt_videos: ClassVar[tuple[str, ...]] = ()  # those that cannot be read in its official download
    where_to_get: ClassVar[str] = ""  # for the message about a missing file
    without_judge: ClassVar[str] = ""  # the warning for that, if the benchmark's own score is a judge's

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        self.settings = settings
        self.split = split
        self.file_split: Split = "train" if split == "val" and settings.holdout else split
        self.source = settings.source(split)
        self.forms: dict[str, str] = {}  # its `reply_forms`, for a model that is told them
        self.unread: dict[str, str] = {}  # why the turns lack their `spans` or `rejected`, for a run that needs those
        self.features: dict[str, FeatureLoader] = {}  # by video, if the split's own files hold them
        self.sound_files: dict[str, str] = {}  # by the key of each video whose sound is in a file of its own
        self.untransformed: list[Dialog] = []  # its dialogs as they were last read
        self.ignores_times = False  # whether its file has times that the settings switch off; known once it is read
        self.limit: int | None = None  # to give only its first so many dialogs
        self.before_limit: list[Dialog] = []  # with a limit, all of them, as they were last read
        self.name: str = split  # of an evaluation's folder
        if settings.name:
            self.name = settings.name if split == "test" else f"{settings.name}-{split}"

    @abstractmethod
    def read(self, source: Path) -> Iterable[Dialog]:
        """The dialogs of the split's file."""

    @abstractmethod
    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        """The answers to the dialogs' last turns, in the official format."""

    @abstractmethod
    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        """The scorer of answers to the dialogs' last turns: by `references`, or else by the dialogs' own answers."""

    @classmethod
    @abstractmethod
    def open_scorer(cls, references: References) -> Scorer:
        """The scorer for a file of references, with no split at hand."""

    @property
    def references(self) -> Path | None:
        """The split's file of references, if it has one beside its dialogs."""
        return self.settings.references if self.split == "test" else None

    def question(self, dialog: Dialog, media: Media, choices: Choices | None, wants_span: bool = False) -> Question:
        """The dialog's last turn as this benchmark asks it."""
        choices = choices or self.usual_choices
        return make_question(dialog, media, choices=choices, forms=self.forms, wants_span=wants_span)

    def majority_answers(self, dialogs: Sequence[Dialog]) -> dict[str, Any]:
        """The commonest answer to each kind of question, if the benchmark has a majority baseline."""
        return {}

    def video_file(self, video: str) -> str:
        """The video's file as the split names it, if its dialogs hold only the name."""
        return video

    def caveats(self, settings: Settings) -> list[str]:
        """What the signature must say of how a model was asked."""
        caveats = [f"limit:{self.limit}:not-comparable-with-papers"] if self.limit else []
        return caveats + (["times-ignored"] if self.ignores_times else [])

    def exists(self) -> bool:
        return self.source is not None and self.source.exists()

    def editions(self) -> list["Task"]:
        """This split, and its other editions."""
        return [self]

    def durations_table(self) -> Path | None:
        """The table of the videos' seconds that the settings name, or else the folder of those beside the dialogs."""
        if self.settings.durations:
            return self.settings.durations
        folder = (self.source or Path()).parent
        return folder if any(folder.glob("duration*.csv")) else None

    @cached_property
    def listed_seconds(self) -> dict[str, float]:
        """That table's seconds, by each video's key."""
        table = self.durations_table()
        return read_durations(table) if table else {}

    def dialogs(self) -> list[Dialog]:
        """The split's dialogs, after `dataset.transform` and any `limit`."""
        if self.source is None:
            raise UserError(f"There is no {self.split} split. {NAME_A_SPLIT[self.split]}")
        if self.where_to_get and not self.source.exists():
            raise UserError(
                f"The {self.split} questions {self.source} do not exist. {self.where_to_get} See docs/benchmarks.md. "
                "To try avdialog with no data, run `avdialog demo`."
            )
        dialogs = [_checked(dialog, self.settings.reader) for dialog in self.read(self.source)]
        dialogs = [_with_times_read(self._without_ignored_times(dialog)) for dialog in dialogs]
        self.untransformed = dialogs
        if self.settings.transform:
            dialogs = self._transformed(dialogs, self.settings.transform)
        if not dialogs:
            raise UserError(f"{self.source} holds no dialogs.")
        dialogs = [with_history_timed(dialog) if _is_timed(dialog) else dialog for dialog in dialogs]
        if self.limit is None:
            return dialogs
        self.before_limit = dialogs
        with_questions = dict.fromkeys(index for index, _ in asked_turns(dialogs, self))
        return first_dialogs([dialogs[index] for index in with_questions], self.limit)

    def _without_ignored_times(self, dialog: Dialog) -> Dialog:
        ignored: dict[str, Any] = {name: None for name in TIMES if getattr(self.settings.columns, name) == ""}
        if not any(getattr(turn, name) not in (None, "") for turn in dialog.turns for name in ignored):
            return dialog
        self.ignores_times = True
        return replace(dialog, turns=tuple(turn._replace(**ignored) for turn in dialog.turns))

    def _transformed(self, dialogs: list[Dialog], path: str) -> list[Dialog]:
        transform = plugin("dataset.transform", path)
        kept = []
        for dialog in dialogs:
            changed = transform(dialog)
            if changed is not None:
                kept.append(_with_times_read(_with_facts_of(dialog, _checked(changed, path))))
        if len(kept) < len(dialogs):
            log.info(
                "%s dropped %d of the %d dialogs of %s.", path, len(dialogs) - len(kept), len(dialogs), self.source
            )
        return kept


def _checked(dialog: object, maker: str) -> Dialog:
    """A dialog that the user's code may have made, with a video that is text and turns that are `Turn`s."""
    if not isinstance(dialog, Dialog):
        raise UserError(f"{maker} must give avdialog.Dialog objects, not {type(dialog).__name__}.")
    return replace(dialog, video=str(dialog.video), turns=tuple(Turn(*turn) for turn in dialog.turns))


def _is_timed(dialog: Dialog) -> bool:
    return any(turn.is_timed for turn in dialog.turns)


def _with_times_read(dialog: Dialog) -> Dialog:
    """The dialog with its times as seconds, as the user's code may give them in any form."""
    if not _is_timed(dialog):
        return dialog
    numbered = enumerate(dialog.turns, 1)
    turns = [with_times_read(turn, f"The video {dialog.video}, turn {number}") for number, turn in numbered]
    return replace(dialog, turns=tuple(turns))


def _with_facts_of(original: Dialog, changed: Dialog) -> Dialog:
    """A transformed dialog, in which a turn that was made anew from its texts has the original turn's other fields."""
    if all(turn.is_plain for turn in original.turns):
        return changed
    origins = [_origin(changed, index, original) for index in range(len(changed.turns))]
    lost = [turn for turn in original.turns if turn not in origins]
    turns = []
    for turn, origin in zip(changed.turns, origins, strict=True):
        if turn.is_plain and origin:
            turn = origin._replace(question=turn.question, answer=turn.answer, id=turn.id or origin.id)
        elif turn.is_plain and any(_has_targets(each) for each in lost):
            raise UserError(
                f"dataset.transform: the turn {turn.question!r} of {changed.video} cannot be traced to one that was "
                "read, so options, references or spans would be lost. Keep its id, or make it with turn._replace(…)."
            )
        if origin and not turn.is_timed:
            turn = turn._replace(time=origin.time, start=origin.start, end=origin.end)
        elif not turn.is_timed and any(each.is_timed for each in lost):
            raise UserError(
                f"dataset.transform: the turn {turn.question!r} of {changed.video} cannot be traced to one that was "
                "read, so its time would be lost. Keep its id, or make it with turn._replace(…)."
            )
        if _right_option_has_moved(turn):
            raise UserError(
                f"dataset.transform has moved the right option of {turn.question!r}, which is scored by its number. "
                "To shuffle options in training, set input.shuffle_options=true."
            )
        turns.append(turn)
    return replace(changed, turns=tuple(turns))


def _origin(changed: Dialog, index: int, original: Dialog) -> Turn | None:
    """The turn that a transformed one was made from: that with its id, or else its question, or else its place."""
    turn = changed.turns[index]
    same_id = [each for each in original.turns if turn.id and each.id == turn.id]
    same = same_id or [each for each in original.turns if each.question == turn.question]
    if len(same) == 1:
        return same[0]
    return original.turns[index] if len(original.turns) == len(changed.turns) else None


def _right_option_has_moved(turn: Turn) -> bool:
    places = [number for number, option in enumerate(turn.options) if option == turn.answer]
    return turn.option is not None and bool(places) and turn.option not in places


def _has_targets(turn: Turn) -> bool:
    return bool(turn.options or turn.other_answers or turn.spans or turn.rejected)


def names_a_video(video: str) -> bool:
    """False for the stand-in that a table with no video column gives each row."""
    return not re.fullmatch(r"row\d+", video)


# Which turns of a split are asked, and which videos are held out of training.


def asked_turns(dialogs: list[Dialog], task: Task, excluded: Set[str] = frozenset()) -> Iterator[tuple[int, int]]:
    """The split's questions, as indices of a dialog and of its turn. `excluded` videos are not trained on."""
    split = task.split
    held_out = set() if split == "test" else held_out_videos(task.before_limit or dialogs, task.settings.holdout)
    blank = 0
    for index, dialog in enumerate(dialogs):
        # The videos of its history count too, as a model would read those answers.
        keys = [video_key(turn.video or dialog.video) for turn in dialog.turns]
        if split == "train" and any(key in held_out or key in excluded for key in keys):
            continue
        if split == "val" and held_out and keys[-1] not in held_out:
            continue
        for turn in range(dialog.first_asked, len(dialog.turns)):
            question, answer, *_ = dialog.turns[turn]
            if split != "test" and answer is None:
                raise UserError(
                    f"{task.source}: the answer of video {dialog.video}, turn {turn + 1}, is absent or {UNDISCLOSED}. "
                    "Never train or validate on a test file."
                )
            is_last = turn == len(dialog.turns) - 1
            if (question and answer) or (split == "test" and (question or is_last)):
                yield index, turn
            else:
                blank += 1
    if blank:
        log.info("%s: %d turns with a blank question or answer serve as history only.", task.source, blank)


def asked_dialogs(dialogs: list[Dialog], task: Task) -> list[Dialog]:
    """For each question of the split, its dialog up to it."""
    return [dialogs[index].until(turn) for index, turn in asked_turns(dialogs, task)]


def held_out_videos(dialogs: list[Dialog], holdout: float) -> set[str]:
    """The keys of the videos whose names hash lowest, so that neither the seed nor the file's order matters."""
    if not holdout:
        return set()
    names = {video_key(name): name for name in sorted({dialog.video for dialog in dialogs})}
    videos = sorted(names, key=lambda key: hashlib.sha256(names[key].encode()).digest())
    wanted = holdout * len(videos) if holdout < 1 else holdout
    count = max(1, round(wanted))
    if count >= len(videos):
        raise UserError(f"dataset.holdout = {holdout:g} leaves none of the {len(videos)} videos to train on.")
    return set(videos[:count])


# Which form of reply a question wants, such as yes or no. A model that is not told answers in a sentence.

YES_OR_NO = "Reply with yes or no."
TRUE_OR_FALSE = "Reply with true or false."


def reply_forms(task: Task, dialogs: Sequence[Dialog]) -> dict[str, str]:
    """What to say after each of the dialogs' last questions that wants a form, by the question's text.

    Yes or no is asked for where most answers are just that: in the split, in the question's type, or among the
    questions that are worded so. Elsewhere a bare yes is one person's way to answer, and to ask for it would give the
    reference away.
    """
    if task.before_limit:  # a few dialogs are asked just as they would be among all
        dialogs = asked_dialogs(task.before_limit, task)
    open_dialogs = [dialog for dialog in dialogs if not dialog.last.options]
    questions = [dialog.last.question for dialog in open_dialogs]
    items = _with_references(task, open_dialogs)
    if not items and all(map(_is_worded_as_yes_or_no, questions)):  # a test file that withholds its answers
        return dict.fromkeys(questions, YES_OR_NO)

    groups: dict[object, list[Item]] = defaultdict(list)
    for item in items:
        kind = item.kind or question_type(item.question)
        for name in ("the split", ("type", kind), ("wording", _is_worded_as_yes_or_no(item.question))):
            groups[name].append(item)
    forms = dict.fromkeys(questions, task.usual_form) if task.usual_form else {}
    for group in groups.values():
        if is_yes_or_no([item.references for item in group]):
            forms |= {item.question: _form_of(item) for item in group if truth_of(item.references) is not None}
    return forms


def _is_worded_as_yes_or_no(question: str) -> bool:
    return bool(re.search(QUESTION_TYPES["yes or no"], question.lower())) and " or " not in question


def _form_of(item: Item) -> str:
    says_true_or_false = any(is_exact_match(item.references[0], word) for word in ("true", "false"))
    return TRUE_OR_FALSE if says_true_or_false else YES_OR_NO


def _with_references(task: Task, dialogs: Sequence[Dialog]) -> list[Item]:
    """The questions that have references: in a file of their own, or else in the dialogs."""
    if task.references and dialogs:
        scorer = task.scorer(dialogs)
        return scorer.pair(scorer.items_of(dialogs, [NO_ANSWER] * len(dialogs)), task.references).items
    return [item_of(dialog) for dialog in dialogs if dialog.last.answer]
