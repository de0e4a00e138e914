"""A table's rows as dialogs."""

import logging
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Split
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError, some_of
from avdialog.files.tables import find_column
from avdialog.files.text import as_text
from avdialog.files.videos import (
    are_different_files,
    is_file_name,
    is_on_disk,
    is_picture,
    is_sound,
    name_clash,
    video_key,
    video_name,
)
from avdialog.scoring.spans import Span
from avdialog.tasks.pairing import one_spelling
from avdialog.tasks.questions import as_id
from avdialog.tasks.table_cells import (
    Chat,
    answer_text,
    as_list,
    is_plain,
    last_reply,
    parse_container,
    question_text,
    read_chat,
    read_spans,
    type_text,
)
from avdialog.tasks.table_choices import ChoiceReader, Doubts
from avdialog.tasks.table_columns import DURATION_COLUMNS, SOUND_COLUMNS
from avdialog.tasks.table_source import Cells, SourceTable
from avdialog.tasks.task import WITHOUT_SOUND, names_a_video
from avdialog.tasks.times import TimeReader, with_times, with_times_of_row

log = logging.getLogger(__name__)

_LOOKS_LIKE_A_LIST = re.compile(r"""\[\s*(['"]|-?[\d.]+[, ])""")
_CUT_LIST = re.compile(r"""\[\s*['"](?:[^\]]*$|.*['"],?\s+\.\.\.)""", re.DOTALL)  # `['a', 'b` or `['a' ... 'z']`
EMBEDDED = "embedded.wav"  # stands for samples that a dataset holds itself, with no file's name
MOST_DURATION_CLASSES = 8  # more are lengths, such as `97s`
ONE_TIME = "the row's time is that of its last question"
TIME_EACH = 'Give each user message a "time". If all come at the same, name its column with dataset.columns.end.'


class RowReader:
    """One pass over a table's rows, which makes its dialogs."""

    def __init__(
        self, table: SourceTable, source: Path, split: Split, settings: DatasetSettings, with_ids: bool
    ) -> None:
        """Without `with_ids`, a turn that is only a question and an answer has its `row` instead of an id."""
        self.settings = settings
        self.with_ids = with_ids
        self.table = table
        self.columns = table.columns
        self.source = source
        self.split = split
        self.video_files: dict[str, str] = {}  # by the video's key
        self.times = TimeReader(table.columns)
        self.untimed_chats: list[int] = []  # the rows whose earlier turns are not asked, as only the last has a time
        self.sound_files: dict[str, str] = {}  # by the video's key; empty for a video that has its own sound
        self.flawed: list[Dialog] = []  # the rows that are left out, without their answers
        self.durations: dict[str, str] = {}  # by the row's id, where the table sorts videos into such as short and long
        self.doubts = Doubts(source, settings.guess, len(table.rows))
        self.choices = ChoiceReader(table, split, settings, self.doubts)

    def read_all(self) -> list[Dialog]:
        rows = dict(enumerate(self.table.rows, 1))
        asked = {number: self._dialog(row, number) for number, row in rows.items()}
        turns = self.choices.read(asked)
        kinds = one_spelling(turn.kind for turn in turns.values())
        ids = self._ids(has_options=any(turn.options for turn in turns.values()))
        self.durations = self._duration_classes(ids)

        dialogs: dict[str | int, Dialog] = {}
        unanswered = []
        for (number, row), kind, row_id in zip(rows.items(), kinds, ids, strict=True):
            turn = turns[number]._replace(kind=kind)
            has_id = self.with_ids or not turn.is_plain
            turn = turn._replace(id=row_id) if has_id else turn._replace(row=number - 1)
            dialog = asked[number].with_last(turn)
            if number in self.doubts.flaws:
                self.flawed.append(dialog.with_last(turn._replace(id=row_id, answer=None)))
                continue
            if turn.answer is None:
                unanswered.append(f"row {number} ({dialog.video})")
            key = self._dialog_key(row, number, dialog.video)
            if key in dialogs:
                dialog = self._joined(dialogs[key], dialog, number)
            dialogs[key] = dialog

        if self.split == "test" and 0 < len(unanswered) < len(self.table.rows):
            log.warning("%s has no answer in %s.", self.source, some_of(unanswered))
        self.doubts.warn()
        self._tell_of_times(turns)
        return list(dialogs.values())

    def _place(self, number: int, column: str | None = None) -> str:
        place = f"{self.source}, row {number}"
        return f"{place}: {column}" if column else place

    def _ids(self, has_options: bool) -> list[str]:
        """Each row's id, or else its number from 0."""
        numbers = [str(number) for number in range(len(self.table.rows))]
        column = self.columns.id
        if not column:
            return numbers
        cells = [row.get(column) for row in self.table.rows]
        ids = [
            as_id(cell, self._place(number, column)) if is_plain(cell) else "" for number, cell in enumerate(cells, 1)
        ]
        if "" not in ids and len(set(ids)) == len(ids):
            return ids
        problem = f"{self.source}: some ids in {column} are blank or repeated"
        if self.settings.columns.id:
            raise UserError(f'{problem}. To number the rows from 0 instead, set dataset.columns.id="".')
        if self.split != "train" and (self.with_ids or has_options):
            log.warning("%s, so answers go by the rows' numbers, from 0.", problem)
        return numbers

    def _duration_classes(self, ids: list[str]) -> dict[str, str]:
        column = find_column(list(self.table.rows[0]), *DURATION_COLUMNS)
        classes = one_spelling(str(_cell(row, column) or "").strip() for row in self.table.rows)
        are_words = all(any(map(str.isalpha, each)) for each in classes if each)
        if not are_words or len(set(classes)) > MOST_DURATION_CLASSES:
            return {}
        return {row_id: each for row_id, each in zip(ids, classes, strict=True) if each}

    def _rejected(self, row: Cells, number: int) -> str:
        rejected = self._answers(_cell(row, self.columns.rejected), number, self.columns.rejected)
        if len(rejected) > 1:
            raise UserError(f"{self._place(number, self.columns.rejected)} has several answers. Give each a row.")
        return "".join(rejected)

    def _spans(self, row: Cells, number: int) -> tuple[Span, ...]:
        place = self._place(number, self.columns.span or self.columns.span_start)
        if self.columns.span_start:
            return read_spans([_cell(row, self.columns.span_start), _cell(row, self.columns.span_end)], place)
        cell = _cell(row, self.columns.span)
        if isinstance(cell, str):
            parsed = parse_container(cell)
            cell = cell.strip() if parsed is None else parsed
        return read_spans(cell if isinstance(cell, list) else [cell], place)

    def _dialog(self, row: Cells, number: int) -> Dialog:
        place = self._place(number)
        # A row of JSON may lack a named column, for which no other must stand in.
        times = self.times.read(dict.fromkeys(filter(None, self.times.named.values())) | row, place)
        chat = Chat()
        if self.columns.messages:
            chat = read_chat(as_list(row.get(self.columns.messages), place), self.times, place)
            turns = chat.turns
            answers = []
            is_prompt = turns[-1].answer is None
            if is_prompt:  # the answer may have a column of its own
                answers = self._answers(_cell(row, self.columns.answer), number, self.columns.answer)
                turns[-1] = turns[-1]._replace(answer=answers[0] if answers else None)
            tests_all = self.settings.may_test_all_turns and (self.settings.test_turns == "all" or not is_prompt)
            is_test_of_last = self.split == "test" and not tests_all
            asks_only_the_last = is_test_of_last or _cell(row, self.columns.rejected)
            # An earlier question came at some time before the row's, so it would be shown what followed it.
            if "time" in times and not asks_only_the_last and any(map(_lacks_time, turns[:-1])):
                self.untimed_chats.append(number)
                asks_only_the_last = True
            first_asked = len(turns) - 1 if asks_only_the_last else 0
        else:
            rounds = as_list(_cell(row, self.columns.history), place)
            turns = [_earlier_turn(entry, self.times, place) for entry in rounds]
            question = self._text(row, self.columns.question, number)
            answers = self._answers(_cell(row, self.columns.answer), number, self.columns.answer)
            no_answer = None if self.split == "test" else ""
            turns.append(Turn(question, answers[0] if answers else no_answer))
            first_asked = len(rounds)
        turns = with_times_of_row(turns, times, place)
        turns[-1] = turns[-1]._replace(
            other_answers=tuple(answers[1:]),
            spans=self._spans(row, number),
            rejected=self._rejected(row, number),
            kind=type_text(_cell(row, self.columns.type), self._place(number, self.columns.type)),
        )
        caption = self._text(row, self.columns.caption, number)

        file = self._file(row, chat, number)
        video = f"row{number}"  # stands in where the table has no videos
        if file:
            file = self.settings.video_pattern.replace("{video}", file)
            video = video_name(file)
            self._note_file(file, place)
        if self.settings.columns.sound != "" and number not in self.doubts.flaws:
            self._note_sound(video, row, chat, number)
        return Dialog(video, tuple(turns), caption or chat.system, first_asked=first_asked)

    def _text(self, row: Cells, column: str | None, number: int) -> str:
        """The question or the caption."""
        text = question_text(_cell(row, column), self._place(number, column))
        self._check_is_text(text, column, number)
        return text

    def _check_is_text(self, text: str, column: str | None, number: int) -> None:
        """Refuse, or warn of, text that a data frame may have meant as something else."""
        is_list = f"the cell in {column} looks like a list, but is read as one text"
        if column == self.columns.answer and self.table.is_text and _CUT_LIST.match(text):
            self.doubts.refuse(number, is_list, "Write the whole list, or save the table as JSON lines.")
        elif _LOOKS_LIKE_A_LIST.match(text):
            self.doubts.note(number, is_list)
        if text == "nan" and self.table.is_text:
            doubt = f'"nan" in {column} may be a word or a blank'
            if doubt in self.doubts.rows:  # as a word, it seldom comes twice
                self.doubts.refuse(number, doubt, "Leave blank cells empty, or save the table as JSON lines.")
            else:
                self.doubts.note(number, doubt)

    def _answers(self, cell: Any, number: int, column: str | None) -> list[str]:
        """The references in a cell: none if it is blank, and several if it is a list."""
        cell = last_reply(cell, self._place(number, column))
        if isinstance(cell, str) and self.table.is_text:
            cell = _list_of_texts(cell)
        if isinstance(cell, str):
            self._check_is_text(cell, column, number)
        values = cell if isinstance(cell, list) else [cell]
        answers = [answer_text(value, self._place(number, column)) for value in values]
        return [answer for answer in answers if answer]

    def _file(self, row: Cells, chat: Chat, number: int) -> str:
        """The row's video as it is written, or else its picture. Empty if the table has neither."""
        if self.columns.video == "":
            return ""
        video_place = self._place(number, self.columns.video or "the video")
        picture_place = self._place(number, self.table.picture_column or "the picture")
        videos = _files_in(_cell(row, self.columns.video), video_place) or _files_in(chat.videos, video_place)
        pictures = _files_in(_cell(row, self.table.picture_column), picture_place)
        pictures = pictures or _files_in(chat.pictures, picture_place)

        files = videos or pictures
        if len(files) > 1:
            raise _several_files_error(files, video_place if videos else picture_place)
        has_both = videos and any(video_key(picture) != video_key(videos[0]) for picture in pictures)
        if has_both and not self.settings.columns.video:
            self.doubts.refuse(
                number,
                "there is both a video and a picture, and a dialog is about one file",
                "Name the column to use with dataset.columns.video.",
            )
        if files:
            return files[0]
        if self.columns.video:
            self.doubts.leave_out(
                number,
                f"{video_place} is empty. Each row needs a video or a picture; "
                'if the table has none at all, set dataset.columns.video="".',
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

    def _note_sound(self, video: str, row: Cells, chat: Chat, number: int) -> None:
        """Remember the file of a video's sound. Refuse sound that no model could be given."""
        place = self._place(number)
        files = [file for file in self._sounds(row, chat, place) if not _is_the_video(file, video)]
        if self.settings.guess:
            if files:
                self.doubts.note(number, "the sound is in a file of its own, which no model is given")
            return
        if EMBEDDED in files:
            raise UserError(f"{place} holds its sound, and names no file of it. Save it as one. {WITHOUT_SOUND}")
        if files and not names_a_video(video):
            raise UserError(f"{place} has the sound {files[0]}, but no video or picture. {WITHOUT_SOUND}")
        for file in files or [""]:
            if file and is_on_disk(self.source.parent / file):
                file = str(self.source.parent / file)
            first = self.sound_files.setdefault(video_key(video), file)
            if first != file:
                raise UserError(
                    f"{place}: {video} has two sounds, {first or 'its own'} and {file or 'its own'}. "
                    f"Give each a copy of the video or picture with a name of its own. {WITHOUT_SOUND}"
                )

    def _sounds(self, row: Cells, chat: Chat, place: str) -> list[str]:
        """The row's sound files. A column that is not named is told by its files, as `audio` may hold a description."""
        files = _sound_files_in(chat.sounds, place)
        if self.columns.sound:
            return files + _sound_files_in([row.get(self.columns.sound)], place)
        for column, cell in row.items():
            if column in self._sound_columns and not isinstance(cell, bool):
                files += [file for file in _sound_files_in([cell], place) if is_sound(file) or is_file_name(file)]
        return files

    @cached_property
    def _sound_columns(self) -> set[str]:
        """Those with a usual name, and any other that holds a sound file's name."""
        read_columns = [name for _, name in self.columns]
        found = set()
        for row in self.table.rows:
            found |= {column for column, cell in row.items() if isinstance(cell, str) and is_sound(cell)}
        header = dict.fromkeys(column for row in self.table.rows for column in row)
        found |= {column for column in header if find_column(SOUND_COLUMNS, column)}
        return found.difference(read_columns)

    def _tell_of_times(self, turns: dict[int, Turn]) -> None:
        found = [f"{key} as its {kind}" for kind, key in self.times.keys_read.items()]
        if found and self.times.keys_read != {"time": "time"}:
            log.info("%s: a question gets only a stretch of its video, with %s.", self.source, " and ".join(found))
        untimed = [f"row {number}" for number, turn in turns.items() if not turn.is_timed]
        if 0 < len(untimed) < len(turns):
            log.warning("%s has no time in %s, which may then be given the whole video.", self.source, some_of(untimed))
        if self.untimed_chats:
            rows = some_of([f"row {number}" for number in self.untimed_chats])
            log.warning("%s, %s: %s, so the others are history only. %s", self.source, rows, ONE_TIME, TIME_EACH)

    def _dialog_key(self, row: Cells, number: int, video: str) -> str | int:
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
            if number in self.untimed_chats:
                if len(new_turns) > 1:
                    raise UserError(f"{place} adds {len(new_turns)} turns to its dialog, but {ONE_TIME}. {TIME_EACH}")
                self.untimed_chats.remove(number)  # the earlier rows have given the others their times
        else:
            new_turns = later.turns[-1:]
            if not {turn.question for turn in history} <= {turn.question for turn in earlier.turns}:
                self.doubts.refuse(
                    number,
                    "the history differs from the dialog's earlier rows",
                    "Name only one of dataset.columns.history and dataset.columns.dialog.",
                )
        return replace(earlier, turns=earlier.turns + new_turns, caption=earlier.caption or later.caption)


def _cell(row: Cells, column: str | None) -> Any:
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


def _lacks_time(turn: Turn) -> bool:
    return turn.time is None and turn.end is None


def _earlier_turn(entry: Any, reader: TimeReader, place: str) -> Turn:
    times = {}
    if isinstance(entry, dict) and {"question", "answer"} <= entry.keys():
        times = reader.read(entry, f"{place}, in its history")
        entry = [entry["question"], entry["answer"]]
    if not isinstance(entry, list) or len(entry) != 2:
        raise UserError(f"{place}: a round of history must be [question, answer], or an object with those keys.")
    question, answer = entry
    if isinstance(answer, list):  # of several references, the first was said
        answer = answer[0] if answer else None
    return with_times(Turn(question_text(question, place), answer_text(answer, place)), times, place)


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


def _sound_files_in(cells: list[Any], place: str) -> list[str]:
    is_embedded = any(isinstance(cell, dict) and not _files_in(cell, place) for cell in cells)
    return [EMBEDDED] if is_embedded else _files_in(cells, place)


def _is_the_video(sound: str, video: str) -> bool:
    return is_file_name(sound) and video_key(sound) == video_key(video)


def _several_files_error(files: list[str], place: str) -> UserError:
    if all(is_picture(file) for file in files):
        return UserError(
            f"{place} is a list of frames or pictures ({some_of(files, 3)}), and a dialog is about one file. "
            "Make a video of them, and name that."
        )
    return UserError(f"{place} names {len(files)} videos, and a dialog is about one.")
