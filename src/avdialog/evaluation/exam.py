"""A split as questions to answer, with its benchmark's answer format and references."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings, Settings, Split
from avdialog.data.dataset import DialogDataset
from avdialog.data.dialog import Dialog
from avdialog.errors import UserError, some_of
from avdialog.evaluation.answerer import Answer, Question
from avdialog.evaluation.evidence import timeline
from avdialog.files.dialogs import video_key
from avdialog.scoring.avsd import AvsdScorer
from avdialog.scoring.nextqa import NextQaScorer
from avdialog.scoring.score import Scorer, open_references
from avdialog.scoring.scored import Scored
from avdialog.scoring.spans import read_durations

log = logging.getLogger(__name__)


class Exam:
    def __init__(self, asked: list[tuple[Dialog, int]], settings: DatasetSettings, split: Split) -> None:
        self.settings, self.split = settings, split
        self.source = settings.source(split) or Path()
        self.questions = [Question(dialog.asking(turn), []) for dialog, turn in asked]
        self.own_answers = [dialog.turns[turn].answer for dialog, turn in asked]
        self.durations = durations_table(self.source, settings)
        self.is_dstc = split == "test" and settings.reader in ("avsd", "turn_pickles")
        self.name = f"dstc{settings.dstc}" if self.is_dstc and not settings.test else split

    @classmethod
    def of(cls, dataset: DialogDataset, settings: Settings) -> "Exam":
        store = dataset.store
        exam = cls([(store.dialogs[dialog], turn) for dialog, turn in dataset.turns], dataset.settings, dataset.split)
        streams = list(settings.streams.values())
        wants_spans = exam.is_dstc and dataset.settings.dstc == 10 and any(stream.timed for stream in streams)
        durations = read_durations(exam.durations) if wants_spans and exam.durations else {}
        for index, (dialog, _, _) in enumerate(exam.questions):
            times = None
            if wants_spans:
                kept, original = ([extent[part] for extent in store.extents[dialog.video]] for part in (1, 2))
                duration = durations.get(video_key(dialog.video))
                times = timeline(streams, kept, original, duration, store.timelines.get(dialog.video))
            exam.questions[index] = Question(dialog, store.rows(dialog.video), times)
        if wants_spans and (unknown := [q.dialog.video for q in exam.questions if q.timeline is None]):
            log.warning(
                "%d videos have no known duration, so no time span (%s). Use --durations.",
                len(unknown),
                some_of(unknown),
            )
        return exam

    def submission(self, answers: Sequence[Answer]) -> Any:
        """The answers in the benchmark's official format."""
        if self.settings.reader == "nextqa":
            by_video: dict[str, dict[str, str]] = {}
            for (dialog, _, _), answer in zip(self.questions, answers, strict=True):
                by_video.setdefault(dialog.video, {})[dialog.turns[-1].id] = answer.text
            return by_video
        dialogs = []
        seen: Counter[tuple[str, int]] = Counter()
        for (dialog, _, _), answer in zip(self.questions, answers, strict=True):
            turns: list[dict[str, Any]] = [{"question": turn.question, "answer": turn.answer} for turn in dialog.turns]
            turns[-1]["answer"] = answer.text
            if answer.span:
                turns[-1]["reason"] = [{"timestamp": list(answer.span), "sentence": ""}]
            # Outside DSTC, one video may have several dialogs, which the format tells apart by name alone.
            repeat = seen[dialog.video, len(turns)]
            seen[dialog.video, len(turns)] += 1
            dialogs.append({"image_id": f"{dialog.video}#{repeat}" if repeat else dialog.video, "dialog": turns})
        return {"dialogs": dialogs}

    @cached_property
    def references_file(self) -> Path | None:
        settings = self.settings
        if self.split != "test" or settings.references or not self.is_dstc:
            return settings.references if self.split == "test" else None
        folders = [self.source.parent, *sorted(self.source.parent.glob("dstc*avsd_eval/data"))]
        found = [path for folder in folders for path in sorted(folder.glob("[!.]*multiref*.json*"))]
        stem = self.source.name.partition(".")[0]
        named = [path for path in found if path.name.startswith(f"{stem}_")]
        edition = re.compile(rf"dstc{settings.dstc}\D", re.IGNORECASE)
        own_file = settings.reader == "avsd" and settings.test and not edition.search(self.source.name)
        return next(iter(named or [path for path in found if edition.search(path.name) and not own_file]), None)

    @cached_property
    def own_references(self) -> Any:
        """The split's own answers in the official format, where those are what it is scored against."""
        if (
            self.references_file
            or None in self.own_answers
            or not any(self.own_answers)
            or self.settings.reader == "nextqa"
        ):
            return None
        return self.submission([Answer(answer or "") for answer in self.own_answers])

    @cached_property
    def scorer(self) -> Scorer | None:
        settings, for_test = self.settings, self.split == "test"
        if settings.reader == "nextqa":
            path = self.references_file or self.source
            asked = {(question.dialog.video, question.dialog.turns[-1].id) for question in self.questions}
            rows = [row for row in NextQaScorer.read(path) if (row["video"], row["qid"]) in asked]
            return NextQaScorer(rows, path, settings.extra_references if for_test else None)
        if self.references_file:
            dstc = settings.dstc if self.name.startswith("dstc") else None
            return open_references(self.references_file, dstc, self.durations)
        return AvsdScorer(self.own_references, self.source) if self.own_references else None

    def check_references(self) -> None:
        """Find out now, not after an hour of answering, whether the references fit."""
        if self.scorer:
            self.score([Answer("")] * len(self.questions), meteor=False)

    def score(self, answers: Sequence[Answer], meteor: bool) -> Scored:
        if self.scorer is None:
            raise UserError(f"There are no references for {self.source}. Name them with --references.")
        return self.scorer.score(self.submission(answers), self.source, meteor)


def durations_table(source: Path, settings: DatasetSettings) -> Path | None:
    """The one that the settings name, or else those beside the dialogs."""
    return settings.durations or (source.parent if any(source.parent.glob("duration*.csv")) else None)
