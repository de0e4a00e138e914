"""Conversations about a video, with a trained run or a pretrained model."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avdialog.config.load import Overrides, change_settings
from avdialog.dialog.messages import answer_from
from avdialog.dialog.question import Answer, TextListener
from avdialog.dialog.time import with_times_read
from avdialog.dialog.turns import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.text import as_text
from avdialog.files.videos import video_name
from avdialog.inference.answerers import open_answerer
from avdialog.inference.answerers.answerer import Answerer, ModelChoice
from avdialog.inference.choosing import choose_model
from avdialog.inference.loaders import Opened
from avdialog.runs.run import Run, as_run

log = logging.getLogger(__name__)

FUTURE_LEFT_OUT = (
    "A question with a time is not given the rounds that were asked later in the video, or about all of it."
)


class Conversation:
    """Questions about one video, each asked with the earlier ones as its history."""

    def __init__(self, answerer: Answerer, dialog: Dialog, about: Opened) -> None:
        self._answerer = answerer
        self._dialog = dialog  # with no turn
        self._about = about
        self.history: list[Turn] = []
        self.warnings = about.warnings  # what limits the answers, such as a video with no sound

    def ask(
        self,
        question: str,
        on_text: TextListener | None = None,
        *,
        time: float | str | None = None,
        start: float | str | None = None,
        end: float | str | None = None,
    ) -> Answer:
        """Ask about the whole video, or at a `time` in it, or about its stretch from `start` to `end`.

        Times are seconds, or text such as "1:23". Nothing of the video after `time` reaches the model.
        `on_text` is given the answer's text as it grows. A beam search may take words back.
        """
        turn = Turn(as_text(question, "The question").strip())
        if not turn.question:
            raise UserError("The question is empty.")
        times: dict[str, Any] = {"time": time, "start": start, "end": end}  # any text in them is not yet read
        turn = with_times_read(turn._replace(**times), "The question")
        # A program may have put plain tuples there, or times as text.
        history = [with_times_read(Turn(*earlier), "The history") for earlier in self.history]

        asked = self._about.question(replace(self._dialog, turns=(*history, turn)))
        for warning in self._answerer.limits(asked.media):
            self._warn_once(warning)
        if len(asked.dialog.turns[:-1]) < len(history):
            self._warn_once(FUTURE_LEFT_OUT)

        answer = self._answerer.answer_aloud(asked, on_text) if on_text else self._answerer.answer([asked])[0]
        if answer.failure:
            raise UserError(f"No answer could be had: {answer.failure}.")
        answer = answer_from(asked, [answer])
        self.history.append(turn._replace(answer=answer.text))
        return answer

    def _warn_once(self, warning: str) -> None:
        """Other numbers make no new warning, or each later moment of a long video would bring its own."""
        if _without_numbers(warning) not in map(_without_numbers, self.warnings):
            self.warnings.append(warning)
            log.warning("%s", warning)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d[\d:.]*", "", text)


class Assistant:
    """A loaded model, which opens conversations."""

    def __init__(self, answerer: Answerer) -> None:
        answerer.loader.load()
        answerer.load()
        self.answerer = answerer
        self.name = answerer.name
        self.settings = answerer.settings

    @property
    def reads_caption(self) -> bool:
        run = self.answerer.run
        return self.settings.input.reads_caption and (run is None or run.saw_captions)

    def open(self, video: str | Path, *, caption: str = "", summary: str = "") -> Conversation:
        """Begin a conversation about a video."""
        reads = self.settings.input
        warnings = []
        if caption and not reads.reads_caption:
            warnings.append(f"With input.caption = {reads.caption}, the caption is not read.")
        if summary and not reads.reads_summary:
            warnings.append(f"With input.caption = {reads.caption}, the summary is not read.")

        path = Path(video).expanduser()
        caption = as_text(caption, "The caption").strip()
        summary = as_text(summary, "The summary").strip()
        dialog = Dialog(video_name(path.name), (), caption, summary)
        opened = self.answerer.loader.open(path, dialog)
        warnings += opened.warnings
        if opened.whole and reads.window is None:  # with a window, the whole may never be asked about
            warnings += self.answerer.limits(opened.whole)
        for warning in warnings:
            log.warning("%s", warning)
        return Conversation(self.answerer, dialog, opened._replace(warnings=warnings))


def load_run(
    folder: str | Path | Run,
    overrides: Overrides = (),
    *,
    checkpoint: str | None = None,
    features: str | Path | None = None,
    transcribe: bool = False,
    trust_code: bool = False,
) -> Assistant:
    """A run to converse with. It extracts from each video as for training, or reads the video's files in `features`."""
    run = as_run(folder, trust_code)
    settings = change_settings(run.settings, overrides)
    if transcribe:
        settings = change_settings(settings, ["dataset.transcripts=true"])
    features = Path(features).expanduser() if features else None
    return Assistant(open_answerer(ModelChoice(settings, run, checkpoint, features)))


def load_pretrained(
    name: str | Callable[..., Any],
    overrides: Overrides = (),
    *,
    url: str = "",
    options: Mapping[str, Any] | None = None,
) -> Assistant:
    """A video-language model to converse with: run here, served at `url`, or a function of yours with its `options`."""
    pretrained, function = (None, name) if callable(name) else (name, None)
    choice = choose_model(pretrained=pretrained, url=url, function=function, options=options, overrides=overrides)
    return Assistant(open_answerer(choice))
