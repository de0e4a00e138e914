"""AVSD: the dialogs of DSTC7, 8 and 10, and any other dialogs that are answered and scored in its way."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Settings, Split
from avdialog.dialog.question import Answer
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.tables import find_column, is_table
from avdialog.files.text import as_text, read_json
from avdialog.files.videos import video_key
from avdialog.scoring.spans import read_durations
from avdialog.tasks.avsd_format import UNDISCLOSED, Entry, dialog_entries, format_dialogs, named_items, parse_spans
from avdialog.tasks.avsd_scores import EDITIONS, AvsdScorer
from avdialog.tasks.pairing import NO_ANSWER, References, Scorer
from avdialog.tasks.table_cells import type_text
from avdialog.tasks.table_columns import TIMES
from avdialog.tasks.task import NAME_A_SPLIT, Task
from avdialog.tasks.times import TimeReader, with_times

log = logging.getLogger(__name__)

REPOSITORIES = {  # the organisers', by edition. The first also has the training and validation dialogs.
    7: "hudaAlamri/DSTC7-Audio-Visual-Scene-Aware-Dialog-AVSD-Challenge",
    8: "dialogtekgeek/DSTC8-AVSD_official",
    10: "dialogtekgeek/AVSD-DSTC10_Official",
}


class DialogTask(Task):
    """Dialogs from any reader function, answered in AVSD's layout and scored by its metrics."""

    metrics: tuple[str, ...] = ("CIDEr", "Bleu_4", "ROUGE_L", "Exact")
    dstc: int | None = None  # the edition whose rules apply, if the split is one

    def __init__(self, settings: DatasetSettings, split: Split, reader: Any = None) -> None:
        super().__init__(settings, split)
        self.reader = reader

    def read(self, source: Path) -> Iterable[Dialog]:
        return self.reader(source, self.file_split, self.settings)

    def exists(self) -> bool:
        """Any source but AVSD's default files counts, as it may be a dataset's name instead of a file."""
        return super().exists() or (self.source is not None and not self.has_default_source)

    @property
    def has_default_source(self) -> bool:
        return self.source == DatasetSettings(dstc=self.settings.dstc).source(self.file_split)

    def format_answers(self, dialogs: Sequence[Dialog], answers: Sequence[Answer]) -> Any:
        return format_dialogs(dialogs, answers)

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        if self.references:
            durations = self.durations_table()
            return AvsdScorer.open(References(file=self.references, reader="avsd", dstc=self.dstc, durations=durations))
        durations = self.settings.durations if any(dialog.last.spans for dialog in dialogs) else None
        if durations and not {video_key(dialog.video) for dialog in dialogs} <= read_durations(durations).keys():
            durations = None  # they only give the whole video's score to compare with
        own = References(file=None, reader="avsd", durations=durations)
        return AvsdScorer(own, named_items(dialogs, [NO_ANSWER] * len(dialogs)), self.source or Path())

    @classmethod
    def open_scorer(cls, references: References) -> Scorer:
        return AvsdScorer.open(references)


class AvsdTask(DialogTask):
    """Dialog files in the organisers' layout. In a test file with references only the last turn is asked."""

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        super().__init__(settings, split)
        self.wants_spans = split == "test" and settings.dstc == 10
        self.skips_answered_turns = False  # known once the file is read
        if split == "test" and not settings.test:
            self.dstc = settings.dstc
            self.name = f"dstc{self.dstc}-1ref" if settings.one_reference else f"dstc{self.dstc}"
            self.settings_in_name = ("dataset.name", "dataset.dstc", "dataset.one_reference")

    def read(self, source: Path) -> Iterable[Dialog]:
        if self.dstc and self.settings.train and is_table(self.settings.train) and not source.exists():
            raise UserError(f"There is no test split. {NAME_A_SPLIT['test']}")
        dialogs = list(self._read_file(source))
        if self.split != "test" or self._tests_all_turns(dialogs):
            return dialogs
        self.skips_answered_turns = not self.references and _has_all_turns_to_test(dialogs)
        return map(last_turn_only, dialogs)

    def _read_file(self, source: Path) -> Iterator[Dialog]:
        split = self.file_split
        if not source.exists():
            raise UserError(f"The {split} dialogs {source} do not exist. {self._without_file()}")
        blank = 0
        dialogs = list(dialog_entries(read_json(source), source))
        self._check_named_times(dialogs, source)
        times = TimeReader(self.settings.columns)
        for place, video, fields, entries in dialogs:
            turns = [self._turn(entry, times, f"{place}, turn {number}") for number, entry in enumerate(entries, 1)]
            spoken = tuple(turn for turn in turns if turn.question or turn.answer != "")
            blank += len(turns) - len(spoken)
            if any(turn.answer is None for turn in spoken[:-1]):
                raise UserError(f"{place}: only the last answer can be {UNDISCLOSED}.")
            if split == "test" and not (spoken and spoken[-1].question):
                raise UserError(f"{place} does not end with a question.")
            caption = _text(fields, "caption", place)
            summary = _text(fields, "summary", place)
            if spoken:
                yield Dialog(video, spoken, caption, summary)
        self.ignores_times = times.has_ignored
        if blank:
            log.info("%s: left out %d turns that have neither question nor answer.", source, blank)

    def _without_file(self) -> str:
        """What a user can do whose file of dialogs is missing."""
        other_dialogs = NAME_A_SPLIT[self.file_split]
        if not self.has_default_source:
            return other_dialogs
        repository = REPOSITORIES[self.settings.dstc if self.split == "test" else 7]
        return (
            f"Download that file by the link in the GitHub repository {repository}; docs/data.md lists all downloads.\n"
            f"Do you have another file? {other_dialogs}\n"
            "To try avdialog with no data, run `avdialog demo`."
        )

    def _check_named_times(self, dialogs: Sequence[Entry], source: Path) -> None:
        """Refuse a misspelled name, under which no time would be found. AVSD's own files have none."""
        keys = list({key for dialog in dialogs for turn in dialog.turns for key in turn})
        for kind in TIMES:
            named = getattr(self.settings.columns, kind)
            if named and not find_column(keys, named) and not self.has_default_source:
                raise UserError(f'{source}: no turn has "{named}", which dataset.columns.{kind} names.')

    def _turn(self, entry: dict[str, Any], times: TimeReader, place: str) -> Turn:
        if entry and "question" not in entry:
            raise UserError(f'{place} has no "question"; its keys are {", ".join(entry)}.')
        if isinstance(entry.get("answer"), list):
            raise UserError(f"{place} has a list of answers: this is a file of references, not of dialogs.")
        question = _text(entry, "question", place)
        answer = _text(entry, "answer", place)
        try:
            spans = parse_spans(entry.get("reason") or [], place)
        except UserError as error:  # only training on spans needs them to be readable
            self.unread.setdefault("spans", str(error))
            spans = ()
        named = self.settings.columns.type
        kind = "" if named == "" else type_text(entry.get(named or "type", entry.get("type")), f"{place}: type")
        turn = Turn(question, None if answer == UNDISCLOSED else answer, spans=spans, kind=kind)
        return with_times(turn, times.read(entry, place), place)

    def caveats(self, settings: Settings) -> list[str]:
        return super().caveats(settings) + (["last-turns-only"] if self.skips_answered_turns else [])

    def _tests_all_turns(self, dialogs: list[Dialog]) -> bool:
        if not self.settings.may_test_all_turns or self.references:
            return False
        return self.settings.test_turns == "all" or _has_all_turns_to_test(dialogs)

    def exists(self) -> bool:
        return Task.exists(self)

    def editions(self) -> list[Task]:
        tasks: list[Task] = [self]
        for dstc in EDITIONS:
            if self.dstc not in (None, dstc):
                tasks.append(type(self)(self.settings.model_copy(update={"dstc": dstc}), "test"))
        return tasks

    @property
    def references(self) -> Path | None:
        """The file that the settings name, or else one beside the test file or in the organisers' package there."""
        wants_all_turns = self.settings.may_test_all_turns and self.settings.test_turns == "all"
        if self.split != "test" or wants_all_turns or self.source is None:
            return super().references
        folders = [self.source.parent, *sorted(self.source.parent.glob("dstc*avsd_eval/data"))]
        if self.settings.one_reference:
            return self._one_reference(self.source, folders)
        return self.settings.references or self._six_references(self.source, folders)

    def _one_reference(self, source: Path, folders: list[Path]) -> Path:
        named = self.settings.references
        if named and "multiref" not in named.name:
            return named
        candidates = [folder / f"lbl_{source.name}" for folder in folders]
        return next(filter(Path.exists, candidates), candidates[0])

    def _six_references(self, source: Path, folders: list[Path]) -> Path | None:
        """The file that is named like the test file, or else like its edition."""
        candidates = [path for folder in folders for path in sorted(folder.glob("[!.]*multiref*.json*"))]
        stem = source.name.partition(".")[0]
        for path in candidates:
            if path.name.startswith(f"{stem}_"):
                return path
        edition = re.compile(rf"dstc{self.settings.dstc}\D", re.IGNORECASE)
        is_its_test_file = edition.search(source.name) and not source.name.startswith(("train", "valid"))
        is_users_own = self.settings.test and not source.is_dir() and not is_its_test_file
        if is_users_own:
            return None
        return next((path for path in candidates if edition.search(path.name)), None)

    def scorer(self, dialogs: Sequence[Dialog]) -> Scorer:
        scorer = super().scorer(dialogs)
        if self.settings.one_reference and isinstance(scorer, AvsdScorer) and scorer.most > 1:
            raise UserError(f"dataset.one_reference is set, but {scorer.path} has {scorer.most} for a question.")
        return scorer


def last_turn_only(dialog: Dialog) -> Dialog:
    return replace(dialog, first_asked=len(dialog.turns) - 1)


def _has_all_turns_to_test(dialogs: Sequence[Dialog]) -> bool:
    withholds_answers = any(dialog.last.answer is None for dialog in dialogs)
    return not (withholds_answers or ends_at_each_turn(dialogs))


def ends_at_each_turn(dialogs: Sequence[Dialog]) -> bool:
    """Whether the file has a dialog for each question already: all that go on are there one turn shorter too."""
    asked = [(dialog.video, *(turn.question for turn in dialog.turns)) for dialog in dialogs]
    known = set(asked)
    return all(questions[:-1] in known for questions in asked if len(questions) > 2)


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    return as_text(fields.get(key), f"{place}: {key}").strip()
