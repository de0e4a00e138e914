"""Scoring a pretrained video-language model on a split, from the videos themselves."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from avdialog.config.settings import Settings, Split
from avdialog.data.dataset import asked_turns
from avdialog.data.preprocess import Source
from avdialog.errors import UserError, some_of
from avdialog.evaluation.answerer import Answer, Listener, Question
from avdialog.evaluation.answering import answer_all
from avdialog.evaluation.evaluate import Evaluation, answering_choices
from avdialog.evaluation.exam import Exam
from avdialog.evaluation.report import write_report
from avdialog.evaluation.results import write_answers
from avdialog.evaluation.video_language import VideoLanguageModel
from avdialog.extract.finding import find_videos, fingerprint_of
from avdialog.extract.video import VideoFile
from avdialog.files.atomic import locked_by_first_process, write_json
from avdialog.files.dialogs import video_key
from avdialog.files.formats import fingerprint
from avdialog.models.devices import start_accelerator


class FromFiles:
    """An `Answerer` that opens each video when its question comes, as all their frames would not fit in memory."""

    def __init__(self, model: VideoLanguageModel, files: Mapping[str, Path]) -> None:
        self.model, self.files = model, files

    def answer(self, questions: Sequence[Question], listener: Listener | None = None) -> list[Answer]:
        answers: list[Answer] = []
        for about, theirs in groupby(
            (question.dialog for question in questions), lambda d: replace(d, turns=(), first_asked=0)
        ):
            watched = self.model.watch(VideoFile(self.files[about.video]), about)
            for dialog in theirs:
                answers += self.model.answer([watched._replace(dialog=replace(watched.dialog, turns=dialog.turns))])
                if listener:
                    listener({len(answers) - 1: answers[-1]})
        return answers


def evaluate_pretrained(
    name: str, videos: Path, settings: Settings, *, split: Split = "test", out: Path | None = None, meteor: bool = True
) -> Evaluation:
    dialogs = Source(settings, settings.dataset, split).dialogs
    turns = list(asked_turns(dialogs, settings.dataset, split))
    most = settings.dataset.max_val_examples if split == "val" else None
    exam = Exam([(dialogs[dialog], turn) for dialog, turn in turns[:most]], settings.dataset, split)
    exam.check_references()
    files = _files_of(exam, videos)
    choices = [name, answering_choices(settings), settings.model_dump(include={"extract"})]
    short_name = Path(name).name
    out = out or settings.runs / f"pretrained-{short_name}" / f"{exam.name}-{fingerprint(choices, 6)}"
    task = fingerprint([choices, [q.dialog for q in exam.questions], list(map(fingerprint_of, files.values()))])

    with locked_by_first_process(out):
        accelerator = start_accelerator(settings.cpu)
        answerer = FromFiles(VideoLanguageModel(name, settings, accelerator.device), files)
        notes = out / f".unfinished-{task}"
        answers = answer_all(answerer, exam.questions, accelerator, notes)
        if not accelerator.is_main_process:
            return Evaluation(out, None)
        scored, summary = write_answers(out, exam, answers, meteor), None
        if scored:
            summary = scored.summary() | {"pretrained": name, "frames": settings.pretrained.frames}
            write_json(out / "scores.json", summary)
        write_report(out / "report.html", short_name, exam, answers, scored, summary)
        shutil.rmtree(notes, ignore_errors=True)
    return Evaluation(out, summary)


def _files_of(exam: Exam, folder: Path) -> dict[str, Path]:
    found = {video_key(video): path for video, path in find_videos([folder]).items()}
    wanted = dict.fromkeys(question.dialog.video for question in exam.questions)
    if missing := [video for video in wanted if video_key(video) not in found]:
        raise UserError(
            f"{folder} lacks {len(missing)} of the {len(wanted)} videos of {exam.source}: {some_of(missing)}."
        )
    return {video: found[video_key(video)] for video in wanted}
