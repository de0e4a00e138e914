"""Any table as a task: each row is a question or a conversation about a video or a picture."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.text import as_text
from avdialog.files.videos import (
    are_different_files,
    is_file_name,
    is_on_disk,
    is_picture,
    name_clash,
    video_key,
    video_name,
)
from avdialog.tasks.avsd import DialogTask
from avdialog.tasks.base import names_a_video
from avdialog.tasks.table_cells import answer_text, as_list, parse_container, question_text
from avdialog.tasks.table_chat import Chat, read_chat
from avdialog.tasks.table_source import Row, Table, open_table

log = logging.getLogger(__name__)

_LOOKS_LIKE_A_LIST = re.compile(r"""\[\s*(['"]|-?[\d.]+[, ])""")


class TableTask(DialogTask):
    """A table with a question or a conversation on each row, scored against its own answers."""

    def __init__(self, settings: DatasetSettings, split: Split) -> None:
        super().__init__(settings, split)
        if self.file_split != "train" and self.has_default_source:
            self.source = None  # AVSD's files are no tables
        self._video_files: dict[str, str] = {}
        self._further_answers: dict[str, list[str]] = {}

    def read(self, source: Path) -> Iterator[Dialog]:
        table = open_table(source, self.file_split, self.settings)
        if self.settings.holdout and self.file_split == "train" and not table.columns.video:
            log.warning("%s: rows are held out, not videos. Name any video column with dataset.columns.video.", source)
        reader = _RowReader(table, source, self.file_split)
        dialogs = reader.read_all()
        self._video_files = reader.video_files
        self._further_answers = reader.further_answers
        if self._further_answers and self.settings.transform:
            log.warning(
                "%s has several references for a question. dataset.transform gets only the first, "
                "and must keep the turn's id for the others to count.",
                source,
            )
        return iter(dialogs)

    def video_file(self, video: str) -> str:
        return self._video_files.get(video_key(video), video)

    def own_answers(self, dialog: Dialog) -> list[str]:
        return super().own_answers(dialog) + self._further_answers.get(dialog.turns[-1].id, [])


class _RowReader:
    """One pass over a table's rows, which makes its dialogs and keeps what a dialog has no place for."""

    def __init__(self, table: Table, source: Path, split: Split) -> None:
        self.table = table
        self.columns = table.columns
        self.source = source
        self.split = split
        self.video_files: dict[str, str] = {}  # by the video's key
        self.further_answers: dict[str, list[str]] = {}  # the references after the first, by the turn's id
        self._stretches: dict[str, set[tuple[Any, ...]]] = defaultdict(set)  # by the video's key
        self._stretch_columns = dict.fromkeys(table.stretch_columns)
        self._doubts: dict[str, list[str]] = defaultdict(list)  # each warning's rows

    def read_all(self) -> list[Dialog]:
        dialogs: dict[str | int, Dialog] = {}
        unanswered = []
        for number, row in enumerate(self.table.rows, 1):
            dialog = self._dialog(row, number)
            if dialog.turns[-1].answer is None:
                unanswered.append(f"row {number} ({dialog.video})")
            key = self._dialog_key(row, number, dialog.video)
            if key in dialogs:
                dialog = self._joined(dialogs[key], dialog, number)
            dialogs[key] = dialog

        if self.split == "test" and 0 < len(unanswered) < len(self.table.rows):
            log.warning("%s has no answer in %s.", self.source, some_of(unanswered))
        for doubt, rows in self._doubts.items():
            log.warning("%s, %s: %s.", self.source, some_of(rows), doubt)
        self._warn_of_stretches()
        return list(dialogs.values())

    def _place(self, number: int, column: str | None = None) -> str:
        place = f"{self.source}, row {number}"
        return f"{place}: {column}" if column else place

    def _doubt(self, number: int, doubt: str) -> None:
        self._doubts[doubt].append(f"row {number}")

    def _dialog(self, row: Row, number: int) -> Dialog:
        place = self._place(number)
        chat = Chat()
        if self.columns.messages:
            chat = read_chat(as_list(row.get(self.columns.messages), place), place)
            turns = chat.turns
            first_asked = len(turns) - 1 if self.split == "test" else 0
        else:
            rounds = as_list(_cell(row, self.columns.history), place)
            turns = [_earlier_turn(entry, place) for entry in rounds]
            turns.append(self._asked_turn(row, number))
            first_asked = len(rounds)
        caption = self._text(row, self.columns.caption, number)

        file = self._file(row, chat, number)
        video = f"row{number}"  # stands in where the table has no videos
        if file:
            video = video_name(file)
            self._note_file(file, place)
            self._note_stretch(video, row, chat)
        return Dialog(video, tuple(turns), caption or chat.system, first_asked=first_asked)

    def _text(self, row: Row, column: str | None, number: int) -> str:
        """The question or the caption."""
        text = question_text(_cell(row, column), self._place(number, column))
        self._check_is_text(text, column, number)
        return text

    def _check_is_text(self, text: str, column: str | None, number: int) -> None:
        """Warn of text that a data frame may have meant as something else."""
        if _LOOKS_LIKE_A_LIST.match(text):
            self._doubt(number, f"the cell in {column} looks like a list, but is read as one text")
        if text == "nan" and self.table.is_text:
            self._doubt(number, f'"nan" in {column} is read as text; for a blank, leave the cell empty')

    def _asked_turn(self, row: Row, number: int) -> Turn:
        question = self._text(row, self.columns.question, number)
        answers = self._answers(_cell(row, self.columns.answer), number)
        if not answers:
            return Turn(question, None if self.split == "test" else "")
        if len(answers) == 1:
            return Turn(question, answers[0])
        turn_id = f"row {number}"
        self.further_answers[turn_id] = answers[1:]
        return Turn(question, answers[0], turn_id)

    def _answers(self, cell: Any, number: int) -> list[str]:
        """The references in a cell: none if it is blank, and several if it is a list."""
        if isinstance(cell, str) and self.table.is_text:
            cell = _list_of_texts(cell)
        if isinstance(cell, str):
            self._check_is_text(cell, self.columns.answer, number)
        values = cell if isinstance(cell, list) else [cell]
        answers = [answer_text(value, self._place(number, self.columns.answer)) for value in values]
        return [answer for answer in answers if answer]

    def _file(self, row: Row, chat: Chat, number: int) -> str:
        """The row's video as it is written, or else its picture. Empty if the table has neither."""
        if self.columns.video == "":
            return ""
        video_place = self._place(number, self.columns.video or "the video")
        picture_place = self._place(number, self.table.picture_column or "the picture")
        videos = _files_in(_cell(row, self.columns.video), video_place) or _files_in(chat.videos, video_place)
        pictures = _files_in(_cell(row, self.table.picture_column), picture_place)
        pictures = pictures or _files_in(chat.pictures, picture_place)

        if videos and any(video_key(picture) != video_key(videos[0]) for picture in pictures):
            self._doubt(number, "there is both a video and a picture, and only the video is used")
        files = videos or pictures
        if len(files) > 1:
            raise _several_files_error(files, video_place if videos else picture_place)
        if files:
            return files[0]
        if self.columns.video:
            raise UserError(
                f"{video_place} is empty. Each row needs a video or a picture; "
                'if the table has none at all, set dataset.columns.video="".'
            )
        return ""

    def _note_file(self, file: str, place: str) -> None:
        """Remember which file a name stands for, and refuse a second one."""
        if not is_file_name(file):
            return
        if is_on_disk(self.source.parent / file):  # its path may start at the table's folder
            file = str(self.source.parent / file)
        first = self.video_files.setdefault(video_key(file), file)
        if are_different_files(first, file, same_root=True):
            raise UserError(f"{place}: {name_clash(file, first)}")

    def _note_stretch(self, video: str, row: Row, chat: Chat) -> None:
        self._stretch_columns |= dict.fromkeys(chat.stretch)
        times = [row.get(column) for column in self.table.stretch_columns] + list(chat.stretch.values())
        self._stretches[video_key(video)].add(tuple(_comparable_time(time) for time in times))

    def _warn_of_stretches(self) -> None:
        """One stretch for each video means that the clips are cut already. Several cannot be."""
        keys = [key for key, stretches in self._stretches.items() if len(stretches) > 1]
        if keys:
            log.warning(
                "%s: %d videos have several stretches in %s (%s). They are not cut, so each row gets the whole video. "
                "Cut each stretch into a file of its own, and name that.",
                self.source,
                len(keys),
                " and ".join(self._stretch_columns),
                some_of(self.video_files.get(key, key or "0") for key in keys),
            )

    def _dialog_key(self, row: Row, number: int, video: str) -> str | int:
        """What the rows of one dialog have in common. A row's number is a key that no other has."""
        column = self.columns.dialog
        if column is None:
            return number
        if column == self.columns.video:
            return video_key(video)
        return as_text(row.get(column), self._place(number, column)).strip() or number

    def _joined(self, earlier: Dialog, later: Dialog, number: int) -> Dialog:
        """The earlier dialog, continued by one more row."""
        place = self._place(number)
        if names_a_video(later.video) and video_key(later.video) != video_key(earlier.video):
            raise UserError(f"{place} is about {later.video}, but its dialog began about {earlier.video}.")
        history = later.turns[:-1]
        if self.columns.messages:
            new_turns = later.turns[_count_repeated(earlier.turns, history) :]
        else:
            new_turns = later.turns[-1:]
            if not {turn.question for turn in history} <= {turn.question for turn in earlier.turns}:
                self._doubt(number, "the history differs from the dialog's earlier rows, which are used in its place")
        return replace(earlier, turns=earlier.turns + new_turns, caption=earlier.caption or later.caption)


def _cell(row: Row, column: str | None) -> Any:
    return row.get(column) if column else None


def _list_of_texts(cell: str) -> list[Any] | str:
    """The list that a cell spells, or else the cell. A list of numbers, such as a time span, may be one answer."""
    items = parse_container(cell)
    if isinstance(items, list):
        has_text = any(isinstance(item, str) for item in items)
        is_blank = all(item is None for item in items)
        if has_text or is_blank:
            return items
    return cell


def _earlier_turn(entry: Any, place: str) -> Turn:
    if isinstance(entry, dict) and {"question", "answer"} <= entry.keys():
        entry = [entry["question"], entry["answer"]]
    if not isinstance(entry, list) or len(entry) != 2:
        raise UserError(f"{place}: a round of history must be [question, answer], or an object with those keys.")
    question, answer = entry
    if isinstance(answer, list):  # of several references, the first was said
        answer = answer[0] if answer else None
    return Turn(question_text(question, place), answer_text(answer, place))


def _count_repeated(earlier: tuple[Turn, ...], history: tuple[Turn, ...]) -> int:
    """How many of the history's first turns repeat the end of the earlier ones."""
    for count in range(min(len(earlier), len(history)), 0, -1):
        pairs = zip(earlier[-count:], history[:count], strict=True)
        if all(old.question == new.question and old.answer in (new.answer, None) for old, new in pairs):
            return count
    return 0


def _files_in(cell: Any, place: str) -> list[str]:
    """The different names or paths in a cell: one, a list of them, or a Hugging Face dataset's `Video` or `Image`."""
    if isinstance(cell, str):
        parsed = parse_container(cell)
        if parsed is not None:
            cell = parsed
    if isinstance(cell, dict):
        cell = cell.get("path") or cell.get("url")
    if not isinstance(cell, list):
        file = as_text(cell, place).strip()
        return [file] if file else []
    files = []
    for item in cell:
        files += _files_in(item, place)
    return list(dict.fromkeys(files))


def _several_files_error(files: list[str], place: str) -> UserError:
    if all(is_picture(file) for file in files):
        return UserError(
            f"{place} is a list of frames or pictures ({some_of(files, 3)}), and a dialog is about one file. "
            "Make a video of them, and name that."
        )
    return UserError(f"{place} names {len(files)} videos, and a dialog is about one.")


def _comparable_time(cell: Any) -> float | str:
    """A start or end, so that 3 equals 3.0. Text such as 0:03 stays text."""
    text = "" if cell is None else str(cell).strip()
    if re.fullmatch(r"\d+(\.\d*)?", text):
        return float(text)
    return text
