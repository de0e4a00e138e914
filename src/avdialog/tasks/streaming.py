"""Benchmarks whose questions are asked while a video plays. Each file becomes a table, and is read as any other."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from avdialog.config.settings import ColumnSettings
from avdialog.errors import UserError
from avdialog.files.text import as_text, read_json
from avdialog.files.videos import name_by_path, video_key, video_name
from avdialog.scoring.replies import LETTERS
from avdialog.tasks.questions import entries
from avdialog.tasks.table import TableTask
from avdialog.tasks.table_columns import TIMES
from avdialog.tasks.table_source import Cells, SourceTable

SERVED_JUDGE = "--judge NAME --judge-url URL"


class StreamingTask(TableTask):
    """A list of videos, each with a list of timed questions. A question's id is its number in the file, from 0."""

    questions_key: ClassVar[str]  # of an entry's questions
    time_key: ClassVar[str]  # of a question's time

    @abstractmethod
    def rows(self, content: Any, place: str) -> list[Cells]:
        """A row for each question: its `dialog`, `video`, `question`, `answer`, `time`, and any `type` or `options`."""

    def select(self, rows: list[Cells]) -> tuple[list[Cells], list[str]]:
        """The rows as they are asked, and what the signature must say of that."""
        return rows, []

    @classmethod
    def recognises(cls, content: Any) -> bool:
        entry = _first(_first(content))
        question = _first(entry.get(cls.questions_key)) if isinstance(entry, dict) else None
        return isinstance(question, dict) and cls.time_key in question

    def open(self, source: Path) -> SourceTable:
        numbered = enumerate(self.rows(read_json(source), str(source)))
        rows, marks = self.select([{"id": number} | row for number, row in numbered])
        if not rows:
            raise UserError(f"{source} holds no questions that can be asked.")
        switched_off: dict[str, Any] = {name: "" for name in TIMES if getattr(self.settings.columns, name) == ""}
        columns = ColumnSettings(video="video", id="id", type="type", dialog="dialog", **switched_off)
        option_columns = ["options"] if "options" in rows[0] else []
        return SourceTable(rows, columns, None, option_columns, is_text=False, marks=marks)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


class StreamingBenchTask(StreamingTask):
    """StreamingBench (Lin et al., 2024). In its sequential file, each list of entries is a dialog."""

    questions_key = "questions"
    time_key = "time_stamp"  # an entry's `time` is a rough stretch, which need not hold it
    where_to_get = "The GitHub repository THUNLP-MT/StreamingBench has the questions, and links to the videos."

    # Minutes and seconds that stand in the place of hours and minutes, as their entries' `time` shows.
    MISTYPED: ClassVar[dict[tuple[str, str], str]] = {
        ("sample_32_Anomaly_Context_Understanding", "00:21:00"): "00:00:21",
        ("sample_32_Anomaly_Context_Understanding", "05:11:00"): "00:05:11",
    }

    def rows(self, content: Any, place: str) -> list[Cells]:
        if not (isinstance(content, list) and content and isinstance(content[0], list)):
            return self._rows_of(content, place, dialog=None)
        rows = []
        for number, dialog in enumerate(content, 1):
            rows += self._rows_of(dialog, f"{place}, dialog {number}", number)
        return rows

    def _rows_of(self, content: Any, place: str, dialog: int | None) -> list[Cells]:
        rows = []
        keys = "question", "time_stamp", "options"
        for here, entry in entries(content, place, "video_path", "questions"):
            for there, asked in entries(entry["questions"], here, *keys, name="question"):
                row = {
                    "dialog": dialog,
                    "video": as_text(entry["video_path"], f"{here}: video_path"),
                    "question": asked["question"],
                    "options": _four_options(asked["options"], f"{there}: options"),
                    "answer": asked.get("answer"),
                    "time": as_text(asked["time_stamp"], f"{there}: time_stamp"),
                    "type": asked.get("task_type"),
                }
                rows.append(row)
        return rows

    def select(self, rows: list[Cells]) -> tuple[list[Cells], list[str]]:
        mended = [self.MISTYPED.get((video_name(row["video"]), row["time"])) for row in rows]
        count = len(rows) - mended.count(None)
        rows = [row | {"time": time or row["time"]} for row, time in zip(rows, mended, strict=True)]
        return rows, [f"mistyped-times-mended:{count}"] if count else []


def _four_options(listed: Any, place: str) -> list[str]:
    """The options A to D. Some have no letter or have it twice, and a few are broken in two, stray or swapped."""
    if not isinstance(listed, list):
        raise UserError(f"{place} must be a list.")
    texts = [as_text(text, place).strip() for text in listed]
    letters = [re.match(r"([A-Z])\.\s*(\1\.\s*)?", text) for text in texts]
    if letters and letters[0] and sum(map(bool, letters)) > 1:  # one alone may be an initial, as in A.Lebrun
        options: list[tuple[str, str]] = []
        for text, letter in zip(texts, letters, strict=True):
            if letter:
                options.append((letter[1], text[letter.end() :]))
            else:  # the rest of a broken line
                options[-1] = (options[-1][0], f"{options[-1][1]} {text}".strip())
        if len(dict(options)) == len(options):  # where a letter comes twice, the order tells which is meant
            options.sort()
        texts = [text for _, text in options]
    return [f"{letter}. {text}" if text else "" for letter, text in zip(LETTERS[:4], texts, strict=False)]


class OmniMmiTask(StreamingTask):
    """OmniMMI's multi-turn tasks (Wang et al., 2025). A question is asked at the end of the stretch that answers it."""

    questions_key = "qa"
    time_key = "timestamp"
    where_to_get = "The GitHub repository OmniMMI/OmniMMI links to the questions and the videos."
    without_judge = (
        "OmniMMI's score is the share of dialogs that a judge finds right throughout, and no judge is named. "
        f"Add {SERVED_JUDGE} for Dialog_Judge_accuracy, or --judge alone for Dialog_Correct."
    )

    @classmethod
    def recognises(cls, content: Any) -> bool:
        return super().recognises(content) and " -- " in str(_first(_first(_first(content))["qa"])["timestamp"])

    def rows(self, content: Any, place: str) -> list[Cells]:
        rows = []
        for dialog, (here, entry) in enumerate(entries(content, place, "video", "qa")):
            for there, asked in entries(entry["qa"], here, "question", "timestamp", name="question"):
                # Its start would tell a model where the answer is.
                stretch = re.fullmatch(r"\S+ *-- *(\S+)", as_text(asked["timestamp"], f"{there}: timestamp").strip())
                if not stretch:
                    raise UserError(f'{there}: the timestamp must be a start and an end, such as "36.0 -- 40.0".')
                row = {
                    "dialog": dialog,
                    "video": entry["video"],
                    "question": asked["question"],
                    "answer": asked.get("answer"),
                    "time": stretch[1],
                }
                rows.append(row)
        return rows


class PhoStreamTask(StreamingTask):
    """PhoStream (Lu et al., 2026). Its videos go by their paths, as the files' names repeat across folders."""

    questions_key = "verified_responses"
    time_key = "timestamp_question"
    where_to_get = "The GitHub repository Lucky-Lance/PhoStream links to the questions and the videos."
    without_judge = (
        "PhoStream's score is a judge's 0 to 5, times 20, and no judge is named. "
        f"Add {SERVED_JUDGE} for Judge_score, which is on such a scale."
    )

    def rows(self, content: Any, place: str) -> list[Cells]:
        rows = []
        paths: dict[str, str] = {}  # by the video's key
        keys = "user_query", "timestamp_question", "time_type"
        for dialog, (here, entry) in enumerate(entries(content, place, "video_path", "verified_responses")):
            path = as_text(entry["video_path"], f"{here}: video_path")
            video = name_by_path(path)
            if paths.setdefault(video_key(video), path) != path:
                raise UserError(f"{here}: {path} and {paths[video_key(video)]} would both be named {video}.")
            for _, asked in entries(entry["verified_responses"], here, *keys, name="question"):
                row = {
                    "dialog": dialog,
                    "video": video,
                    "question": asked["user_query"],
                    "answer": asked.get("response"),
                    "time": asked["timestamp_question"],
                    "type": asked["time_type"],
                }
                rows.append(row)
        return rows

    def select(self, rows: list[Cells]) -> tuple[list[Cells], list[str]]:
        """A `forward` question waits for its answer to show. As history, that answer would tell of the future."""
        asked = [row for row in rows if str(row["type"]).strip().lower() != "forward"]
        left_out = [f"forward-questions-left-out:{len(rows) - len(asked)}"] if len(asked) < len(rows) else []
        return asked, [*left_out, "judge-scale:ours"]
